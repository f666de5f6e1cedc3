"""The state as Paddle's distributed checkpoint wants it: `ShardedWeight`s under structured names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import paddle

from .. import internals
from ..step.holdings import Holdings
from .state_dict import POWERS, suffix


def sharded_state_dict(holdings: Holdings, model_state: Mapping[str, Any]) -> dict[str, Any]:
    weight_type = getattr(paddle.distributed, "ShardedWeight", None)
    if weight_type is None:
        raise NotImplementedError(f"Paddle {paddle.__version__} has no ShardedWeight. Use save_checkpoint.")
    # Sorted, so that a tied weight gets the name that Paddle's own optimizers give it.
    by_tensor: dict[int, str] = {}
    for name, weight in sorted(model_state.items()):
        by_tensor.setdefault(id(weight.local_tensor), name)

    state, hand_out = {}, holdings.views.hand_out
    for shard in holdings.resting_shards():
        entry = shard.entry
        if id(entry.param) not in by_tensor:
            raise ValueError(f"{entry.name} is not in model_sharded_state_dict. Pass model.sharded_state_dict().")
        name = by_tensor[id(entry.param)]
        model = model_state[name]
        local, whole, offset = tuple(model.local_shape), tuple(model.global_shape), tuple(model.global_offset)
        if shard.slot.startswith("neurons"):
            local, split = holdings.slot_geometry(entry, shard.slot)
            axis, degree = (split.axis, split.degree) if split else (0, 1)
            position = holdings.placement.topology.tensor.rank if split else 0
            whole = tuple(size * degree if i == axis else size for i, size in enumerate(local))
            offset = tuple(size * position if i == axis else 0 for i, size in enumerate(local))
        key = f"{name}.{suffix(shard.slot)}"
        if shard.stop - shard.start == math.prod(local):
            state[key] = weight_type(key, hand_out(internals.shaped(shard.values, local)), local, whole, offset)
        else:
            stretch = slice(shard.start, shard.stop)
            state[key] = weight_type(key, hand_out(shard.values), local, whole, offset, True, stretch)
    # Every rank counts every parameter's steps, so each must load them, whichever pieces it has.
    for entry in holdings.placed:
        if not entry.is_muon and id(entry.param) in by_tensor:
            for column, power in enumerate(POWERS):
                key = f"{by_tensor[id(entry.param)]}.{power}"
                live = internals.from_numpy(holdings.powers[entry.index, column : column + 1])
                state[key] = weight_type(key, hand_out(live), (1,), (1,), (0,))
    return state
