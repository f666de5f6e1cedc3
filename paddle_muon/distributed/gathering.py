"""Work on things of which every rank has a shard: each goes whole to one rank, and its result is shared out again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from .. import internals
from .transport import Transport


def on_one_rank_each(
    transport: Transport, shards: Tensor, work: Callable[[Tensor, slice], Tensor], result_shape: Sequence[int]
) -> Tensor:
    """Takes this rank's fp32 `shards` as [count, ...], and returns its shards of the results as [count, *result_shape].

    `work` gets all ranks' shards of some of the things, as [ranks, some, ...], and which those are. It returns their
    results likewise.
    """
    (count, *shape), ranks = shards.shape, transport.size
    each = -(-count // ranks)
    own = slice(transport.rank * each, min((transport.rank + 1) * each, count))
    received = _exchange(transport, _padded(shards, 0, each * ranks)).reshape([ranks, each, *shape])
    del shards
    if own.start < own.stop:
        some = own.stop - own.start
        results = _padded(work(received if some == each else received[:, :some].contiguous(), own), 1, each)
    else:
        results = paddle.zeros([ranks, each, *result_shape], "float32")
    del received
    returned = internals.span(_exchange(transport, results), 0, count * math.prod(result_shape))
    return internals.shaped(returned, [count, *result_shape])


def _exchange(transport: Transport, parts: Tensor) -> Tensor:
    outgoing = internals.flat(parts)
    incoming = paddle.empty_like(outgoing)
    transport.all_to_all(incoming, outgoing).wait()
    return incoming


def _padded(x: Tensor, axis: int, length: int) -> Tensor:
    """Filled up with zeros, since only an all-to-all of equal parts is safe on every kind of card."""
    missing = [length - size if number == axis else size for number, size in enumerate(x.shape)]
    return paddle.concat([x, paddle.zeros(missing, x.dtype)], axis) if missing[axis] else x
