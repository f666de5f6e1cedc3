"""Measures and scales Muon's blocks, while each rank holds a flat slice of their tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..backends.paddle_ops import block_norms
from ..core.layout import Layout
from ..params.storage import FlatSlice
from .transport import Transport


class FlatBlocks:
    """The `BlockShards` of some like parameters' slices. Numbers for their cells are [parameters, cells].

    A cell lies within one block, so the indices that are kept here have one entry for each cell.
    """

    def __init__(self, layout: Layout, cut: FlatSlice, tensor_peers: Transport) -> None:
        self._ranks, self._tensor_peers = cut.transport, tensor_peers
        self.width = width = layout.cell_width(cut.length)
        self._cells = cut.length // width
        is_split = [bool(view.split) for view in layout.views for _ in range(view.shape[0])] * layout.units
        self._is_split = paddle.to_tensor(is_split) if any(is_split) else None
        starts = np.arange(cut.start, cut.start + cut.length, width)
        blocks = block_numbers(layout, starts.clip(max=layout.units * layout.unit_size - 1))  # With the padding.
        self._block_of = paddle.to_tensor(blocks, "int32")
        # Blocks of which this rank has equally many cells are measured together.
        lengths = np.bincount(blocks, minlength=len(is_split))
        self._by_length = paddle.to_tensor(np.lexsort((blocks, lengths[blocks])), "int32")
        self._kinds = np.transpose(np.unique(lengths, return_counts=True)).tolist()
        self._in_order = paddle.to_tensor(np.argsort(np.argsort(lengths, kind="stable")), "int32")

    def _in_cells(self, slices: Tensor) -> Tensor:
        """As blocks of one row."""
        return memory.shaped(slices, [math.prod(slices.shape) // self.width, 1, self.width])

    def by_parameter(self, values: Tensor) -> Tensor:
        """From [parameters * cells, 1, 1]."""
        return memory.shaped(values, [values.shape[0] // self._cells, self._cells])

    def measure(self, slices: Sequence[Tensor], order: float) -> Tensor:
        """The norms of their cells."""
        return self.by_parameter(memory.joined([block_norms(memory.fp32(self._in_cells(x)), order) for x in slices]))

    def whole_norms(self, slices: Sequence[Tensor]) -> Tensor:
        """Of the blocks, as [parameters, blocks]. They may overflow or underflow."""
        return self.combine(self.norms(self.measure(slices, 2.0), 2.0) ** 2).sqrt()

    def norms(self, by_cell: Tensor, order: float) -> Tensor:
        count, start, norms = by_cell.shape[0], 0, []
        for length, blocks in self._kinds:
            if length:
                rows = paddle.gather(by_cell, memory.span(self._by_length, start, start + blocks * length), 1)
                found = kernels.row_norms(memory.shaped(rows, [count * blocks, length]), order)
            else:
                found = paddle.zeros([count * blocks], "float32")
            norms.append(memory.shaped(found, [count, blocks]))
            start += blocks * length
        return paddle.gather(paddle.concat(norms, 1), self._in_order, 1)

    def combine(self, values: Tensor, *, maximum: bool = False) -> Tensor:
        self._ranks.all_reduce(values, maximum=maximum).wait()
        if self._is_split is None:
            return values
        with_peers = values.clone()
        self._tensor_peers.all_reduce(with_peers, maximum=maximum).wait()
        return paddle.where(paddle.tile(self._is_split, [*values.shape[:-1], 1]), with_peers, values)

    def expand(self, values: Tensor) -> Tensor:
        return paddle.gather(values, self._block_of, 1)


def block_numbers(layout: Layout, elements: np.ndarray) -> np.ndarray:
    """Blocks are numbered by unit, then by view."""
    units, within = np.divmod(elements, layout.unit_size)
    numbers, first = np.zeros_like(elements), 0
    for view in layout.views:
        rest, block, is_inside = within - view.offset, np.zeros_like(elements), within >= view.offset
        sizes = [size for size, _ in view.batch]
        axes = [(*axis, int(np.prod(sizes[number + 1 :]))) for number, axis in enumerate(view.batch)]
        axes += [(*axis, 0) for axis in view.rows + view.cols]
        for size, stride, blocks in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1]):
            index, rest = np.divmod(rest, stride)
            is_inside &= index < size
            block += index * blocks
        numbers = np.where(is_inside & (rest == 0), first + block, numbers)
        first += view.shape[0]
    return units * first + numbers
