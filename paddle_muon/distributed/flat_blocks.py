"""Measures and scales Muon's blocks, while each rank holds a flat slice of their tensor."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..core.layout import Layout
from ..params.storage import FlatSlice
from .transport import Transport


class FlatBlocks:
    """The `BlockShards` of some like parameters' slices. Those are [parameters, cells, width]; results, [..., blocks].

    A cell lies within one block, so the indices that are kept here have one entry for each cell.
    """

    def __init__(self, layout: Layout, cut: FlatSlice, tensor_peers: Transport) -> None:
        self._ranks, self._tensor_peers = cut.transport, tensor_peers
        width = layout.cell_width(cut.length)
        self.cells = (cut.length // width, width)
        is_split = [bool(view.split) for view in layout.views for _ in range(view.shape[0])] * layout.units
        self._is_split = paddle.to_tensor(is_split) if any(is_split) else None
        starts = np.arange(cut.start, cut.start + cut.length, width)
        blocks = _block_numbers(layout, starts.clip(max=layout.units * layout.unit_size - 1))  # With the padding.
        self._block_of = paddle.to_tensor(blocks, "int32")
        # Blocks of which this rank has equally many cells are measured together.
        lengths = np.bincount(blocks, minlength=len(is_split))
        self._by_length = paddle.to_tensor(np.lexsort((blocks, lengths[blocks])), "int32")
        self._kinds = np.transpose(np.unique(lengths, return_counts=True)).tolist()
        self._in_order = paddle.to_tensor(np.argsort(np.argsort(lengths, kind="stable")), "int32")

    def norms(self, x: Tensor, order: float) -> Tensor:
        (count, cells, width), start, norms = x.shape, 0, []
        by_cell = memory.shaped(kernels.row_norms(memory.shaped(x, [count * cells, width]), order), [count, cells])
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
        return memory.shaped(paddle.gather(values, self._block_of, 1), [values.shape[0], self.cells[0], 1])


def _block_numbers(layout: Layout, elements: np.ndarray) -> np.ndarray:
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
