"""Orthogonalises blocks that tensor parallelism has cut. Doing so shard by shard would be another function."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .. import internals
from ..backends.base import Array
from ..layout import Side
from ..ortho.methods import Orthogonalizer
from .transport import Transport


class TensorPeers:
    """Sends each block's shards to one rank, different ranks taking different blocks, and returns the results."""

    def __init__(self, transport: Transport, ortho: Orthogonalizer) -> None:
        self._transport = transport
        self._ortho = ortho
        self.degree = transport.size

    def orthogonalize(self, x: Array, split: Side, fade: Array) -> Array:
        backend, degree = self._ortho.backend, self.degree
        count, rows, cols = x.shape
        each = -(-count // degree)
        shards = self._exchange(_padded(backend.tensor(x), each * degree)).reshape([degree, each, rows, cols])
        first = self._transport.rank * each
        own = min(each, count - first)
        if own > 0:
            axis = 1 if split == "rows" else 2
            whole = paddle.concat([shards[rank, :own] for rank in range(degree)], axis)
            whole = self._ortho(backend.view(whole), None, fade[first : first + own])
            whole = backend.tensor(backend.cast(whole, "float32"))
            shards = paddle.stack(paddle.split(_padded(whole, each), degree, axis))
        returned = internals.span(self._exchange(shards), 0, count * rows * cols)
        return backend.view(returned.reshape([count, rows, cols]))

    def _exchange(self, blocks: Tensor) -> Tensor:
        outgoing = internals.flat(blocks)
        incoming = paddle.empty_like(outgoing)
        self._transport.all_to_all(incoming, outgoing).wait()
        return incoming

    def total(self, x: Array) -> Array:
        backend = self._ortho.backend
        tensor = backend.tensor(x).clone()
        self._transport.all_reduce(tensor).wait()
        return backend.view(tensor)


def _padded(blocks: Tensor, count: int) -> Tensor:
    """Filled up with zero blocks, since only an all-to-all of equal parts is safe on every kind of card."""
    missing = count - blocks.shape[0]
    return paddle.concat([blocks, paddle.zeros([missing, *blocks.shape[1:]], blocks.dtype)]) if missing else blocks
