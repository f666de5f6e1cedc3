"""Orthogonalises blocks that tensor parallelism has cut. Doing so shard by shard would be another function."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..backends.base import Array
from ..layout import Side
from ..ortho import Orthogonalizer
from .transport import Pending, Transport


class TensorPeers:
    """Gathers each block to one rank, different ranks taking different blocks, and scatters the result."""

    def __init__(self, transport: Transport, ortho: Orthogonalizer) -> None:
        self._transport = transport
        self._ortho = ortho
        self.degree = transport.size

    def orthogonalize(self, x: Array, split: Side) -> Array:
        backend, transport = self._ortho.backend, self._transport
        axis = 1 if split == "rows" else 2
        local = backend.tensor(x)
        count = local.shape[0]
        bounds = [-(-count * rank // self.degree) for rank in range(self.degree + 1)]
        shares = {rank: local[lo:hi].clone() for rank, (lo, hi) in enumerate(zip(bounds, bounds[1:])) if lo < hi}
        own = shares.get(transport.rank)
        shards: list[Tensor] = [] if own is None else [paddle.empty_like(own) for _ in range(self.degree)]

        pending = Pending()
        for root, share in shares.items():
            pending.add(transport.gather(share, shards if root == transport.rank else None, root))
        pending.wait()
        if shards:
            whole = self._ortho(backend.view(paddle.concat(shards, axis)))
            whole = backend.tensor(backend.cast(whole, "float32"))
            shards = [shard.contiguous() for shard in paddle.split(whole, self.degree, axis)]
        for root, share in shares.items():
            pending.add(transport.scatter(share, shards if root == transport.rank else None, root))
        pending.wait()
        return backend.view(paddle.concat(list(shares.values())))

    def total(self, x: Array) -> Array:
        backend = self._ortho.backend
        tensor = backend.tensor(x).clone()
        self._transport.all_reduce(tensor).wait()
        return backend.view(tensor)
