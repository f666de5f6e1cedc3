"""Counts what a GPU would feel in a step: FLOPs, bytes moved, kernel launches, host syncs and temporary memory.

python tools/simulated_device python tools/counting.py
"""

from __future__ import annotations

import sys

import contenders
import shapes
from simulated_device import counters


def main() -> None:
    if not counters.ACTIVE:
        sys.exit(__doc__)
    print(f"{'':34}{'GFLOP':>8}{'MiB moved':>11}{'launches':>10}{'products':>10}{'syncs':>7}{'temporary MiB':>15}")
    for layers in (4, 40):
        rows = shapes.decoder(128, layers)
        entrants = {
            'backend="paddle"': contenders.Ours(rows, backend="paddle"),
            "plain Paddle loop": contenders.PaddleLoop(rows),
        }
        for name, contender in entrants.items():
            contender.step()
            with counters.counted() as counts:
                contender.step()
            print(
                f"{f'{name}, {layers} layers':34}{counts['flops'] / 1e9:8.1f}{counts['bytes'] / 2**20:11.0f}"
                f"{counts.launches:10}{counts.products:10}{counts['syncs']:7}{counts['temporary_bytes'] / 2**20:15.1f}"
            )


if __name__ == "__main__":
    main()
