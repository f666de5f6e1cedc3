"""Runs the product kernel with the tile that is fastest for each shape.

Triton's own autotuner times with PyTorch, so this one uses the host's clock. It may run a product many times:
each run writes only its own new output.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from ..base import Array
from . import product_kernel
from .launch import Launcher, interpreting


class Tile(NamedTuple):
    rows: int
    cols: int
    """A multiple of `rows`."""
    depth: int
    warps: int
    stages: int


class Product(NamedTuple):
    """[blocks, rows, depth] times [blocks, depth, cols], after any transposing."""

    blocks: int
    rows: int
    cols: int
    depth: int
    transpose_a: bool = False
    transpose_b: bool = False
    mirror: bool = False

    def tiles(self, tile: Tile) -> int:
        """How many tiles of each block are computed."""
        across = -(-self.cols // tile.cols)
        if self.mirror:
            return across * (across + 1) // 2 * (tile.cols // tile.rows)
        return -(-self.rows // tile.rows) * across


def candidates(dtype: str, major: int) -> tuple[Tile, ...]:
    """The tiles to try on a device of compute capability `major`."""
    if dtype == "float32":
        # One depth for all: the three tf32 products are combined once per tile of depth.
        return Tile(128, 128, 32, 8, 3), Tile(64, 64, 32, 4, 3)
    if major < 9:
        return Tile(128, 128, 32, 4, 4), Tile(128, 256, 32, 8, 3), Tile(64, 64, 64, 4, 4)
    return Tile(128, 128, 64, 4, 3), Tile(128, 256, 64, 8, 3), Tile(64, 64, 64, 4, 4)


class Multiplier:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._framework = framework = launch.framework
        self._major = framework.capability(framework.device())[0]
        self._fastest: dict[tuple[Product, str, bool], Tile] = {}

    def __call__(
        self, product: Product, a: Array, b: Array, alpha: float = 1.0, c: Array = None, beta: float = 0.0
    ) -> Array:
        """alpha A B + beta C, as a new array."""
        dtype = self._framework.dtype(a)
        out = self._framework.empty((product.blocks, product.rows, product.cols), dtype)
        pointers = [None if x is None else self._launch.pointer(x.contiguous()) for x in (a, b, c, out)]

        def run(tile: Tile) -> None:
            self._run(product, tile, pointers, float(alpha), float(beta))

        key = (product, dtype, c is None)
        if key not in self._fastest:
            self._fastest[key] = self._tune(run, candidates(dtype, self._major))
        run(self._fastest[key])
        return out

    def _run(self, product: Product, tile: Tile, pointers: list[Any], alpha: float, beta: float) -> None:
        a, b, c, out = pointers
        blocks, rows, cols, depth, transpose_a, transpose_b, mirror = product
        # The copy engine needs every row to start on a multiple of 16 bytes.
        described = self._major >= 9 and all(
            x.address % 16 == 0 and x.array.shape[2] * x.dtype.itemsize % 16 == 0 for x in (a, b)
        )
        if described:
            a = _describe(a, (tile.rows, tile.depth), transpose_a)
            b = _describe(b, (tile.depth, tile.cols), transpose_b)
        tiles = product.tiles(tile)
        self._launch(
            product_kernel.product, blocks * tiles, a, b, c, out, alpha, beta, rows, cols, depth, tiles,
            transpose_a, transpose_b, mirror, described, tile.rows, tile.cols, tile.depth,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _tune(self, run: Callable[[Tile], None], tiles: tuple[Tile, ...]) -> Tile:
        if interpreting():
            return tiles[0]
        seconds = dict.fromkeys(tiles, math.inf)
        # Taking turns spreads changes of the clock rate over all tiles. The first round also compiles.
        for repeats in (1, 4, 4, 4):
            for tile in tiles:
                seconds[tile] = min(seconds[tile], self._time(run, tile, repeats))
        return min(tiles, key=seconds.__getitem__)

    def _time(self, run: Callable[[Tile], None], tile: Tile, repeats: int) -> float:
        self._framework.synchronize()
        start = time.perf_counter()
        try:
            for _ in range(repeats):
                run(tile)
        except OutOfResources:
            # Cards of one generation differ in shared memory.
            return math.inf
        self._framework.synchronize()
        return (time.perf_counter() - start) / repeats


def _describe(pointer: Any, tile: tuple[int, int], transposed: bool) -> TensorDescriptor:
    blocks, rows, cols = pointer.array.shape
    stored = tile[::-1] if transposed else tile
    return TensorDescriptor(pointer, [blocks, rows, cols], [rows * cols, cols, 1], [1, *stored])
