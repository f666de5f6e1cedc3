"""Orthogonalises blocks that tensor parallelism has cut. Doing so shard by shard would be another function."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..backends.base import Array
from ..layout import Side
from ..ortho.methods import Orthogonalizer
from .gathering import on_one_rank_each
from .transport import Transport


class TensorPeers:
    """Sends each block's shards to one rank, different ranks taking different blocks, and returns the results."""

    def __init__(self, transport: Transport, ortho: Orthogonalizer) -> None:
        self._transport = transport
        self._ortho = ortho
        self.degree = transport.size

    def orthogonalize(self, x: Array, split: Side, fade: Array) -> Array:
        backend, axis = self._ortho.backend, 1 if split == "rows" else 2

        def on_whole_blocks(shards: Tensor, own: slice) -> Tensor:
            whole = self._ortho(backend.view(paddle.concat(shards.unbind(), axis)), None, fade[own])
            return paddle.stack(paddle.split(backend.tensor(backend.cast(whole, "float32")), self.degree, axis))

        return backend.view(on_one_rank_each(self._transport, backend.tensor(x), on_whole_blocks, x.shape[1:]))

    def total(self, x: Array) -> Array:
        backend = self._ortho.backend
        tensor = backend.tensor(x).clone()
        self._transport.all_reduce(tensor).wait()
        return backend.view(tensor)
