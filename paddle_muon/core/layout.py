"""The one description of how a tensor is cut into blocks.

A `BlockView` picks a tensor's elements by strides. Reading through it cuts the tensor, and writing through it joins the
result, so every backend handles every layout with one copy and no loop over heads.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

Dims = tuple[tuple[int, int], ...]
"""(size, stride) pairs, outermost first, that together act as one axis."""

Side = Literal["rows", "cols"]

_WIDEST_CELL = 1 << 14  # A longer sum in fp32 would drift.


def extent(dims: Dims) -> int:
    return math.prod(size for size, _ in dims)


def block_offsets(dims: Dims) -> np.ndarray:
    """The offset of each position along these axes, outermost first."""
    offsets = np.zeros(1, np.int64)
    for size, stride in dims:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets


def compact(dims: Dims) -> Dims:
    """The same index sequence in the fewest dimensions."""
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return tuple(merged)


@dataclass(frozen=True)
class BlockView:
    """A strided view of some equal-shaped blocks of a tensor. Rows are a block's fan-in and columns its fan-out."""

    offset: int
    batch: Dims
    rows: Dims
    cols: Dims
    split: Side | None = None
    """The side of each block that continues on the other tensor-parallel ranks."""

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return extent(self.batch), extent(self.rows), extent(self.cols)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def dims(self) -> Dims:
        """All axes of the view, compacted. It has `size` elements, in [block, row, column] order."""
        return compact(self.batch + self.rows + self.cols) or ((1, 1),)

    def block_shape(self, degree: int) -> tuple[int, int]:
        """Fan-in and fan-out of a whole block, over `degree` tensor-parallel ranks."""
        _, rows, cols = self.shape
        return rows * (degree if self.split == "rows" else 1), cols * (degree if self.split == "cols" else 1)

    def repeated(self, count: int, stride: int) -> BlockView:
        return replace(self, batch=compact(((count, stride), *self.batch)))

    def chunks(self, limit: int) -> Iterator[BlockView]:
        """The same blocks, in order, in views of at most `limit` blocks."""
        if extent(self.batch) <= limit:
            yield self
            return
        (size, stride), inner = self.batch[0], self.batch[1:]
        step = max(1, limit // extent(inner))
        for start in range(0, size, step):
            batch = compact(((min(step, size - start), stride), *inner))
            yield from replace(self, offset=self.offset + start * stride, batch=batch).chunks(limit)


def slice_view(length: int) -> BlockView:
    """A flat slice as one block. The kernels work best on long rows."""
    width = math.gcd(length, 128)
    return BlockView(0, (), ((length // width, width),), ((width, 1),))


@dataclass(frozen=True)
class Layout:
    """A tensor as `units` consecutive, independent slices (its experts), each covered by `views`."""

    views: tuple[BlockView, ...]
    units: int = 1
    degree: int = 1
    """The number of tensor-parallel ranks that share the tensor."""
    callback: Callback | None = None

    @cached_property
    def unit_size(self) -> int:
        return sum(view.size for view in self.views)

    @cached_property
    def least_aspect(self) -> int:
        """Each block is at least so many times as long as it is wide."""
        return min((max(shape) // max(1, min(shape)) for shape in self.unit_blocks()), default=1) or 1

    def cell_width(self, length: int) -> int:
        """Cut into cells of so many elements, the flattened tensor's slices of `length` have no cell in two blocks."""
        numbers = [length, self.unit_size]
        for view in self.views:
            inner = compact(tuple(sorted(view.rows + view.cols, key=lambda axis: -axis[1])))
            numbers.append(next((size for size, stride in inner if stride == 1), 1))
            numbers += [view.offset, *(stride for size, stride in (*view.batch, *inner) if size > 1 and stride > 1)]
        common = math.gcd(*numbers)
        return next(width for width in range(min(common, _WIDEST_CELL), 0, -1) if common % width == 0)

    def unit_blocks(self) -> Counter[tuple[int, int]]:
        """How many whole blocks of each (fan-in, fan-out) one unit has."""
        if self.callback:
            return Counter(self.callback.blocks)
        blocks: Counter[tuple[int, int]] = Counter()
        for view in self.views:
            blocks[view.block_shape(self.degree)] += view.shape[0]
        return blocks


@dataclass(frozen=True)
class Callback:
    """A user's `split_concat_func`, which cuts the tensor itself, and the blocks that it was seen to cut."""

    function: Callable[..., Any]
    shape: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...]
