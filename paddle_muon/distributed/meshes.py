"""Reads how auto-parallel has laid a tensor over its mesh, and routes its shards to flat ranges and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._paddle import memory
from .reshard import Box, Piece, Reshard, boxes_of
from .transport import Transport

Ranges = Mapping[int, tuple[int, int]]
"""By rank, the elements of the flattened tensor that it owns."""

_REPLICATED, _SUMMED, _AVERAGED = -1, -2, -3


@dataclass(frozen=True)
class MeshLayout:
    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    ranks: tuple[int, ...]
    axes: tuple[int, ...]
    """For each of the mesh's dimensions, the axis that it shards, or one of the negative constants."""

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> MeshLayout:
        """A plain tensor counts as replicated on all ranks."""
        if not tensor.is_dist():
            size = dist.get_world_size()
            return cls(tuple(tensor.shape), (size,), tuple(range(size)), (_REPLICATED,))
        mesh, axes = tensor.process_mesh, [_axis(each) for each in tensor.placements]
        sharded = [axis for axis in axes if axis is not None and axis >= 0]
        if None in axes or len(set(sharded)) < len(sharded):
            raise NotImplementedError(
                f"{name} has the placements {tensor.placements}. Muon follows Replicate, a plain Shard of another axis "
                "for each dimension of the mesh, and for gradients a Partial sum or mean. Reshard it to those."
            )
        padded: Any = (*axes, *[_REPLICATED] * (len(mesh.shape) - len(axes)))
        return cls(tuple(tensor.shape), tuple(mesh.shape), tuple(mesh.process_ids), padded)

    @property
    def is_partial(self) -> bool:
        return min(self.axes) < _REPLICATED

    @property
    def factor(self) -> float:
        """What turns the sum of the ranks' partial values into the tensor."""
        return 1 / math.prod(size for size, axis in zip(self.mesh, self.axes) if axis == _AVERAGED)

    @functools.lru_cache(maxsize=1 << 16)  # noqa: B019 Equal layouts share the answer.
    def position(self, rank: int) -> tuple[Box, tuple[int, ...], int, int]:
        """The rank's box, which values it has, and which of how many ranks with those values it is."""
        box, values, replica, replicas = [range(size) for size in self.shape], [], 0, 1
        for at, size, axis in zip(np.unravel_index(self.ranks.index(rank), self.mesh), self.mesh, self.axes):
            if axis >= 0:  # As Paddle cuts an axis: the last ranks get what is left.
                each = -(-self.shape[axis] // size)
                box[axis] = box[axis][at * each : (at + 1) * each]
            if axis == _REPLICATED:
                replica, replicas = replica * size + int(at), replicas * size
            else:
                values.append(int(at))
        return tuple(box), tuple(values), replica, replicas


def _axis(placement: Any) -> int | None:
    if placement.is_shard():
        return placement.get_dim() if getattr(placement, "get_split_factor", lambda: 1)() == 1 else None
    if placement.is_partial():
        return {dist.ReduceType.kRedSum: _SUMMED, dist.ReduceType.kRedAvg: _AVERAGED}.get(placement.reduce_type())
    return _REPLICATED


@functools.cache
def transport_for(ranks: tuple[int, ...]) -> Transport | None:
    """Every rank must call it, with the ranks in order. Those that are not among them get None."""
    if dist.get_world_size() > 1 and not dist.is_initialized():  # Auto-parallel itself needs no groups.
        dist.init_parallel_env()
    whole = len(ranks) == dist.get_world_size()
    group = None if len(ranks) == 1 else dist.get_group(0) if whole else dist.new_group(list(ranks))
    return Transport(group) if dist.get_rank() in ranks else None


def shard_of(name: str, tensor: Tensor | None, layout: MeshLayout) -> Tensor:
    """This rank's elements, flat. Zeros if it has no tensor."""
    box = layout.position(dist.get_rank())[0]
    local = paddle.zeros(list(map(len, box)), "float32") if tensor is None else memory.local(tensor)
    if list(local.shape) != list(map(len, box)):
        raise ValueError(
            f"{name} has a shard of {list(local.shape)} on this rank, where its placements give {list(map(len, box))}. "
            "Make it with dist.shard_tensor, or give dtensor_from_local equal shards."
        )
    return memory.flat(local) if all(box) else local


def route(transport: Transport, tensors: Mapping[Hashable, tuple[MeshLayout, Ranges]], *, to_owners: bool) -> Reshard:
    """Between each rank's shards and each owner's ranges. Both are vectors under the keys of `tensors`."""
    me, peers = dist.get_rank(), {rank: number for number, rank in enumerate(transport.ranks)}
    held: list[list[Piece]] = [[] for _ in peers]
    owned: list[list[Piece]] = [[] for _ in peers]
    for key, (layout, ranges) in tensors.items():
        for owner, (start, stop) in ranges.items():
            for holder in layout.ranks if owner == me else (me,):
                box, values, replica, replicas = layout.position(holder)
                # An owner takes its own copy if it has one. Otherwise all the replicas share the sending.
                if not to_owners or holder == owner:
                    replica, replicas = 0, 1
                elif values == layout.position(owner)[1]:
                    continue
                for wanted in boxes_of(layout.shape, start, stop):
                    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, wanted))
                    size = math.prod(map(len, common))
                    share = (size * replica // replicas, size * (replica + 1) // replicas)
                    if holder == me:
                        within = tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(common, box))
                        held[peers[owner]] += Piece.of(key, list(map(len, box))).narrowed(within).elements(*share)
                    if owner == me:
                        owned[peers[holder]] += Piece.of(key, layout.shape, -start).narrowed(common).elements(*share)
    lengths = [sum(piece.size for piece in pieces) for pieces in held]
    lengths[transport.rank] = 0
    return Reshard(transport, held, owned, max(transport.share(max(lengths))))


def equal_range(name: str, tensor: Tensor) -> tuple[Tensor, int] | None:
    """Gathers this rank's equal part of the flattened tensor, and where that starts. Every rank must call it."""
    layout = MeshLayout.of(name, tensor)
    if (transport := transport_for(tuple(sorted(layout.ranks)))) is None:
        return None
    cuts: Sequence[int] = [math.prod(layout.shape) * n // transport.size for n in range(transport.size + 1)]
    ranges = dict(zip(transport.ranks, zip(cuts, cuts[1:])))
    start, stop = ranges[dist.get_rank()]
    values = paddle.zeros([stop - start], tensor.dtype)
    reshard = route(transport, {name: (layout, ranges)}, to_owners=True)
    reshard.gather({name: shard_of(name, tensor, layout)}, {name: values}, tensor.dtype, add=layout.is_partial)
    return values if layout.factor == 1 else values * layout.factor, start
