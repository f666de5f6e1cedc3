"""Backends: the few primitives that the methods and rules are written in."""
