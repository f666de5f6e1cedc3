"""The largest inputs that are accepted. docs/limits.md lists them."""

from __future__ import annotations

NS_STEPS = 100
NAME_LETTERS = 4096
COUNT = 2**62
"""Of steps, and of a tensor's elements."""
DIMENSIONS = 32
MANIFEST_BYTES = 256 << 20
EXTRA_DEPTH = 64
ARRAY_HEADER_BYTES = 256 << 10
NUMBER = 1e38
"""Of any setting. The arithmetic is in fp32."""
LEAST_EPSILON = 1e-32
"""A smaller one underflows in AdamW's bias correction, and a zero gradient then gives 0 / 0."""


def require_within(what: str, found: int, most: int, way_out: str) -> None:
    if found > most:
        shown = f"{found:,}" if found < 10**30 else "over 10^30"
        raise ValueError(f"{what}: {shown}, where the limit is {most:,}. {way_out}")
