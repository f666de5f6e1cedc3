"""Fused GPU kernels. Only `backend` imports Paddle, and it imports Triton when it is constructed."""
