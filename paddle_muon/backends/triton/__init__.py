"""Fused GPU kernels. `trial` decides whether a card may use them, and imports no Triton. `backend` is the adapter."""
