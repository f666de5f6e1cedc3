"""Orthogonalisation: matrices in, matrices out. Nothing here imports Paddle."""
