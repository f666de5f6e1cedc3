"""Orthogonalises blocks that tensor parallelism has cut. Doing so shard by shard would be another function."""

from __future__ import annotations

import math
from typing import Any, Protocol

import paddle
from paddle import Tensor

from ..backends.base import TINY, Array
from ..backends.paddle_ops import block_norms
from ..core.layout import Side
from ..ortho.methods import Orthogonalizer
from .reshard import Deal
from .transport import Transport


class BlockShards(Protocol):
    """This rank's shards of some blocks."""

    def norms(self, x: Tensor, order: float) -> Tensor:
        """Of each block's shard."""

    def combine(self, values: Tensor, *, maximum: bool = False) -> Tensor:
        """Sums numbers for each block over the ranks that share it, or takes their maximum. It may do so in place."""

    def expand(self, values: Tensor) -> Tensor:
        """From a number for each block, a tensor that broadcasts against the shards."""


def normalize(x: Tensor, active: Tensor, shards: BlockShards) -> Tensor:
    """Divides each block of `x` by its whole norm, so that half precision can carry it at any magnitude.

    A block whose `active` is zero on every rank becomes zero. Returns the norms.
    """
    tiny = paddle.full([], TINY, "float32")
    largest, active = shards.combine(paddle.stack([shards.norms(x, math.inf), active]), maximum=True).unbind()
    # Dividing by the largest entry first keeps the squares inside fp32's range.
    x.divide_(shards.expand(paddle.maximum(largest, tiny)))
    norms = shards.combine(shards.norms(x, 2.0) ** 2).sqrt()
    x.multiply_(shards.expand((active > 0).astype("float32") / paddle.maximum(norms, tiny)))
    return norms * largest


class TensorPeers:
    """The `Peers` of a rule, and the `BlockShards` of its [blocks, rows, cols]."""

    def __init__(self, transport: Transport, ortho: Orthogonalizer) -> None:
        self._transport = transport
        self._ortho = ortho
        self._deals: dict[Any, Deal] = {}
        self.degree = transport.size

    def norms(self, x: Tensor, order: float) -> Tensor:
        return block_norms(x, order)

    def combine(self, values: Tensor, *, maximum: bool = False) -> Tensor:
        self._transport.all_reduce(values, maximum=maximum).wait()
        return values

    def expand(self, values: Tensor) -> Tensor:
        return values

    def total(self, x: Array) -> Array:
        backend = self._ortho.backend
        return backend.view(self.combine(backend.tensor(x).clone()))

    def normalize(self, x: Array, active: Array) -> Array:
        backend = self._ortho.backend
        normalize(tensor := backend.tensor(x), backend.tensor(active), self)
        return backend.view(tensor)

    def orthogonalize(self, x: Array, split: Side, sized: bool) -> Array:
        ortho, backend = self._ortho, self._ortho.backend
        deal = self._deal(tuple(x.shape), 1 if split == "rows" else 2)
        blocks = deal.gather(backend.tensor(x), ortho.input_dtype)
        if deal.own:
            blocks = backend.tensor(ortho.of_normalized(backend.view(blocks), sized))
        return backend.view(deal.scatter(blocks, ortho.dtype))

    def _deal(self, shard_shape: tuple[int, ...], axis: int) -> Deal:
        if (shard_shape, axis) not in self._deals:
            shape = list(shard_shape)
            shape[axis] *= self.degree
            self._deals[shard_shape, axis] = Deal(self._transport, shape, axis, shard_shape[axis])
        return self._deals[shard_shape, axis]
