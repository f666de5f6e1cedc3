"""Which rank orthogonalises which blocks, of tensors that every rank stores a flat slice of. It is pure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.layout import BlockView, Dims, Layout, compact
from .buckets import fill
from .reshard import Piece

_GRAIN = 32  # Small blocks go in bundles of up to this fraction of a rank's work, since each bundle costs launches.


@dataclass(frozen=True)
class Bundle:
    """Consecutive blocks of one of a layout's views. They travel in the order in which they are stored."""

    tensor: int
    view_number: int
    first: int
    view: BlockView
    cost: float

    @cached_property
    def _axes(self) -> Dims:
        view = self.view
        axes = (axis for axis in view.batch + view.rows + view.cols if axis[0] > 1)
        return tuple(sorted(axes, key=lambda axis: -axis[1]))

    @cached_property
    def piece(self) -> Piece:
        """Where its elements lie in the flattened tensor."""
        shape, strides = zip(*(compact(self._axes) or ((1, 1),)))
        return Piece(self.tensor, self.view.offset, shape, strides)

    def packed(self, offset: int) -> BlockView:
        """Its blocks, once its elements lie end to end from `offset`."""
        sizes = [size for size, _ in self._axes]
        strides = {axis: math.prod(sizes[number + 1 :]) for number, axis in enumerate(self._axes)}
        view = self.view
        batch, rows, cols = (
            tuple((axis[0], strides.get(axis, 1)) for axis in dims) for dims in (view.batch, view.rows, view.cols)
        )
        return replace(view, offset=offset, batch=batch, rows=rows, cols=cols)


Round = list[list[Bundle]]
"""For each rank, what it orthogonalises between two all-to-alls."""


def holders(piece: Piece, length: int) -> range:
    """The ranks from the one that stores its first element to the one that stores its last."""
    last = piece.offset + sum((size - 1) * stride for size, stride in zip(piece.shape, piece.strides))
    return range(piece.offset // length, last // length + 1)


def edges(piece: Piece, length: int) -> np.ndarray:
    """How many of its elements come before each holder's slice, and then all of them. Its strides must descend."""
    ranks = holders(piece, length)
    rest = np.maximum(np.arange(ranks.start, ranks.stop + 1) * length - piece.offset, 0)
    before, inner = np.zeros_like(rest), piece.size
    for size, stride in zip(piece.shape, piece.strides):
        inner //= size
        index = np.minimum(rest // stride, size - 1)
        before += index * inner
        rest -= index * stride
    return before + (rest > 0)


def deal_blocks(
    layouts: Sequence[Layout], lengths: Sequence[int], ranks: int, cost: Callable[[int, int], float], limit: int
) -> list[Round]:
    """The most expensive bundle first, to a rank that stores it if one has room, and else to the one with least work.

    Args:
        lengths: Of a rank's slice of each tensor.
        cost: Of a block, from its fan-in and fan-out.
        limit: The most elements that a rank takes in a round, unless one block has more.
    """
    costs = [[_block_cost(layout, view, cost) for view in layout.views] for layout in layouts]
    level = sum(
        layout.units * view.shape[0] * each / ranks
        for layout, by_view in zip(layouts, costs)
        for view, each in zip(layout.views, by_view)
    )
    bundles = []
    for tensor, (layout, length) in enumerate(zip(layouts, lengths)):
        for number, (unit, each) in enumerate(zip(layout.views, costs[tensor])):
            blocks, rows, cols = unit.shape
            stored_together = blocks * max(1, length // layout.unit_size)
            room = min(int(level / _GRAIN / each), limit // (rows * cols), stored_together)
            first = 0
            for view in unit.repeated(layout.units, layout.unit_size).chunks(max(room, _sharers(layout, unit))):
                bundles.append(Bundle(tensor, number, first, view, view.shape[0] * each))
                first += view.shape[0]

    loads = np.zeros(ranks)
    dealt: list[list[Bundle]] = [[] for _ in range(ranks)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.cost):
        near = holders(bundle.piece, lengths[bundle.tensor])
        rank = near.start + int(loads[near.start : near.stop].argmin())
        if loads[rank] + bundle.cost > level * (1 + 1e-9):
            rank = int(loads.argmin())
        loads[rank] += bundle.cost
        dealt[rank].append(bundle)

    rounds: list[Round] = []
    for rank, own in enumerate(dealt):
        for number, bundle in zip(fill([bundle.view.size for bundle in own], limit), own):
            if number == len(rounds):
                rounds.append([[] for _ in range(ranks)])
            rounds[number][rank].append(bundle)
    return rounds


def _sharers(layout: Layout, view: BlockView) -> int:
    """Tensor-parallel ranks share out the blocks that they have cut, so each needs one."""
    return layout.degree if view.split else 1


def _block_cost(layout: Layout, view: BlockView, cost: Callable[[int, int], float]) -> float:
    return max(cost(*view.block_shape(layout.degree)), 1.0) / _sharers(layout, view)
