"""Orthogonalises blocks that tensor parallelism has cut. Doing so shard by shard would be another function."""

from __future__ import annotations

import math
from typing import Any, Protocol

import paddle
from paddle import Tensor

from .._paddle import memory
from ..backends.base import TINY, Array, Coefficient
from ..core.layout import Side
from ..ortho.methods import Orthogonalizer
from .reshard import Deal
from .transport import Transport


class BlockShards(Protocol):
    """This rank's shards of some blocks. A shard consists of cells."""

    def norms(self, by_cell: Tensor, order: float) -> Tensor:
        """Of each block's shard, from those of the cells."""

    def combine(self, values: Tensor, *, maximum: bool = False) -> Tensor:
        """Sums numbers for each block over the ranks that share it, or takes their maximum. It may do so in place."""

    def expand(self, values: Tensor) -> Tensor:
        """From a number for each block, one for each cell."""


def inverse_norms(norms: Tensor, active: Tensor, shards: BlockShards) -> tuple[Tensor, Tensor]:
    """From the cells' norms, each cell's factor that normalises its whole block, and each block's norm.

    The factor is zero if `active` is, in all of the block's cells on every rank.
    """
    tiny = paddle.full([], TINY, "float32")
    own = paddle.stack([shards.norms(each, math.inf) for each in (norms, active)])
    largest, active = shards.combine(own, maximum=True).unbind()
    largest = paddle.maximum(largest, tiny)  # Dividing by it first keeps the squares inside fp32's range.
    whole = shards.combine(shards.norms(norms / shards.expand(largest), 2.0) ** 2).sqrt() * largest
    return shards.expand((active > 0).astype("float32") / paddle.maximum(whole, tiny)), whole


class TensorPeers:
    """The `Peers` of a rule, and the `BlockShards` of its blocks. Each shard is one cell."""

    def __init__(self, transport: Transport, ortho: Orthogonalizer) -> None:
        self._transport = transport
        self._ortho = ortho
        self._deals: dict[Any, Deal] = {}
        self.degree = transport.size

    def norms(self, by_cell: Tensor, order: float) -> Tensor:
        return by_cell

    def combine(self, values: Tensor, *, maximum: bool = False) -> Tensor:
        self._transport.all_reduce(values, maximum=maximum).wait()
        return values

    def expand(self, values: Tensor) -> Tensor:
        return values

    def total(self, x: Array) -> Array:
        backend = self._ortho.backend
        return backend.view(self.combine(backend.tensor(x).clone()))

    def whole_norms(self, norms: Array) -> Array:
        own = self._ortho.backend.tensor(norms)
        return self._ortho.backend.view(inverse_norms(own, own, self)[1])

    def orthogonalize(self, x: Array, active: Array, split: Side, sized: bool) -> tuple[Array, Coefficient]:
        backend = self._ortho.backend
        factors, _ = inverse_norms(backend.tensor(backend.safe_norms(x)), backend.tensor(active), self)
        return self.of_normalized(backend.scaled(x, backend.view(factors), self._ortho.input_dtype), split, sized)

    def of_normalized(self, x: Array, split: Side, sized: bool) -> tuple[Array, Coefficient]:
        ortho, backend = self._ortho, self._ortho.backend
        deal = self._deal(tuple(x.shape), 1 if split == "rows" else 2)
        blocks = deal.gather(backend.tensor(x), ortho.input_dtype)
        gains = paddle.zeros([x.shape[0]], "float32") if sized else None
        if deal.own:
            result, own = ortho.of_normalized(backend.view(blocks), sized)
            blocks = backend.tensor(result)
            if gains is not None:
                memory.write(memory.span(gains, deal.own.start, deal.own.stop), backend.tensor(own))
        update = backend.view(deal.scatter(blocks, ortho.dtype))
        return update, 1.0 if gains is None else backend.view(memory.shaped(self.combine(gains), [x.shape[0], 1, 1]))

    def _deal(self, shard_shape: tuple[int, ...], axis: int) -> Deal:
        if (shard_shape, axis) not in self._deals:
            shape = list(shard_shape)
            shape[axis] *= self.degree
            self._deals[shard_shape, axis] = Deal(self._transport, shape, axis, shard_shape[axis])
        return self._deals[shard_shape, axis]
