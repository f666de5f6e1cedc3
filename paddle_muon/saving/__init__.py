"""Saved state: state dicts, and the manifest and parts of a checkpoint."""
