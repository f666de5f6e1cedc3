"""The state as Paddle's distributed checkpoint wants it: `ShardedWeight`s under structured names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import paddle

from .._paddle import memory
from ..core.options import Options
from ..state.manager import StateManager
from .parts import whole_shape
from .state_dict import POWERS, suffix

COUNTS = "muon_state.counts"
"""The updates made, and the steps skipped."""


def require_plain_arrays(options: Options) -> None:
    if options.momentum_dtype == "int8" or options.compact_master:
        raise NotImplementedError(
            "Paddle's distributed checkpoint, which PaddleFormers uses too, cannot reshard the state of "
            'momentum_dtype="int8" or compact_master=True. Use save_checkpoint, or momentum_dtype="bfloat16" alone.'
        )


def sharded_state_dict(state: StateManager, model_state: Mapping[str, Any]) -> dict[str, Any]:
    weight_type = getattr(paddle.distributed, "ShardedWeight", None)
    if weight_type is None:
        raise NotImplementedError(f"Paddle {paddle.__version__} has no ShardedWeight. Use save_checkpoint.")
    # Sorted, so that a tied weight gets the name that Paddle's own optimizers give it.
    by_tensor: dict[int, str] = {}
    for name, weight in sorted(model_state.items()):
        by_tensor.setdefault(id(weight.local_tensor), name)

    weights, hand_out, tensor_rank = {}, state.views.hand_out, state.topology.tensor.rank
    for each in state.resting_slices():
        spec, slot = each.spec, each.slot
        if id(spec.param) not in by_tensor:
            raise ValueError(f"{spec.name} is not in model_sharded_state_dict. Pass model.sharded_state_dict().")
        name = by_tensor[id(spec.param)]
        if slot.per_element:
            model = model_state[name]
            local, whole, offset = tuple(model.local_shape), tuple(model.global_shape), tuple(model.global_offset)
        else:
            local, whole = slot.shape, tuple(whole_shape(slot.shape, slot.split))
            offset = tuple(size * tensor_rank if size != total else 0 for size, total in zip(local, whole))
        key = f"{name}.{suffix(slot.name)}"
        if each.stop - each.start == math.prod(local):
            weights[key] = weight_type(key, hand_out(memory.shaped(each.values, local)), local, whole, offset)
        else:
            elements = slice(each.start, each.stop)
            weights[key] = weight_type(key, hand_out(each.values), local, whole, offset, True, elements)
    # Every rank counts every parameter's steps, so each must load them, whichever slices it has.
    for spec, planned in state.params.items():
        if planned.rule.counts_steps and id(spec.param) in by_tensor:
            for column, power in enumerate(POWERS):
                key = f"{by_tensor[id(spec.param)]}.{power}"
                live = memory.from_numpy(state.powers[spec.index, column : column + 1])
                weights[key] = weight_type(key, hand_out(live), (1,), (1,), (0,))
    weights[COUNTS] = weight_type(COUNTS, hand_out(memory.from_numpy(state.counts.values)), (2,), (2,), (0,))
    return weights
