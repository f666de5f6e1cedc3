"""Makes `group_sharded_parallel` work with a plain `Muon`. Other optimizers pass through untouched.

Unpatched it would run, and be wrong: it would clip by one rank's norm, and skip a non-finite step on some ranks only.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import GroupShardedOptimizerStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from . import internals
from .distributed.flat_slices import FlatSlicePlacement
from .distributed.fleet_hook import step_and_send
from .distributed.placement import Placement
from .distributed.topology import Topology
from .engine import Engine, engine_in
from .params.storage import FlatSlice
from .step import limits

_PASSED_ON = ("metrics", "summary", "sharded_state_dict", "load_adamw_state")


def install() -> None:
    internals.wrap_method(GroupShardedOptimizerStage2, "__init__", _init_stage_2)
    internals.wrap_method(GroupShardedOptimizerStage2, "_step", step_and_send)
    internals.wrap_method(GroupShardedStage3, "__init__", _init_stage_3)
    internals.wrap_method(GroupShardedStage3, "_clear_gradients", _clear_gradients)
    # These would give the optimizer stand-ins for its parameters.
    for name in ("_update_params_slice", "init_optimizer_for_slice_param"):
        if hasattr(GroupShardedStage3, name):
            internals.wrap_method(GroupShardedStage3, name, _unless_muon)


def _arguments(method: Callable[..., None], *arguments: Any, **options: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*arguments, **options)
    bound.apply_defaults()
    return bound.arguments


def _checked_topology(engine: Engine, optimizer: Any, given: dict[str, Any], sliced: bool) -> Topology:
    """Refuses what cannot work, before the wrapper moves any weight."""
    topology = Topology.of_groups(given["group"], given["dp_group"], getattr(fleet.fleet, "_hcg", None))
    with topology.world.together():
        if given["offload"]:
            raise NotImplementedError(
                'group_sharded_parallel(offload=True) would hand Muon flat buffers. Use Muon(offload="host") instead.'
            )
        if engine.has_values() or engine.is_joined:
            raise ValueError(
                "This Muon has state or a wrapper already. Wrap a new one, and load state after wrapping it."
            )
        if sliced and engine.options.momentum_dtype == "int8":
            raise NotImplementedError(
                'At level "p_g_os" a rank\'s slice cuts across blocks, which momentum_dtype="int8" must keep apart. '
                'Use "bfloat16".'
            )
        for spec in engine.specs:
            color = getattr(spec.param, "color", None)
            if (
                isinstance(color, dict)
                and color.get("group")
                and tuple(color["group"].ranks) != topology.sharding.ranks
            ):
                raise NotImplementedError(
                    f"group_sharded_parallel ignores the colour of {spec.name}, and would mix the ranks' experts. "
                    "Use MuonShardingOptimizer(..., shard_gradients=True)."
                )
        limits.require_clip_fits(optimizer._grad_clip, topology, sharded=True)
    engine.drop_state()  # The wrappers put master weights of their own in `_master_weights`, which then keeps none.
    return topology


def _init_stage_2(original: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
    given = _arguments(original, self, *arguments, **options)
    optimizer = given["optim"]
    if (engine := engine_in(optimizer)) is None:
        return original(self, *arguments, **options)
    listed = {id(p) for each in given["params"] for p in (each["params"] if isinstance(each, dict) else [each])}
    if unlisted := [spec.name for spec in engine.trainable() if id(spec.param) not in listed]:
        raise ValueError(f"params lacks {unlisted[0]}, which Muon trains. Give the wrapper all of Muon's parameters.")
    topology = _checked_topology(engine, optimizer, given, sliced=False)
    original(self, *arguments, **options)
    engine.join(Placement(topology, wrapped=True))
    engine.step_only([s.param for s in engine.specs if self.param2rank.get(s.param.name) == topology.sharding.rank])
    for name in _PASSED_ON:
        setattr(self, name, getattr(optimizer, name))


def _init_stage_3(original: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
    given = _arguments(original, self, *arguments, **options)
    optimizer = given["optimizer"]
    if (engine := engine_in(optimizer)) is None:
        return original(self, *arguments, **options)
    held = set(map(id, given["layer"].parameters()))
    if outside := [spec.name for spec in engine.trainable() if id(spec.param) not in held]:
        raise ValueError(
            f"The model lacks {outside[0]}, which Muon trains, so nothing would reduce its gradient. Add it."
        )
    topology = _checked_topology(engine, optimizer, given, sliced=True)
    original(self, *arguments, **options)
    sharding = topology.sharding
    for param in given["layer"].parameters():
        if param.name in self._param2buffer_size:
            param.muon_flat_slice = FlatSlice(
                sharding.rank, sharding.size, self._param2buffer_size[param.name] // sharding.size
            )
    for spec in engine.specs:
        spec.flat_slice = getattr(spec.param, "muon_flat_slice", None)
    engine.join(FlatSlicePlacement(topology, engine.specs, self._update_params))
    vars(optimizer).pop("sharded_state_dict", None)  # The wrapper's own knows only AdamW's keys.


def _unless_muon(original: Callable[..., None], self: Any) -> None:
    if engine_in(self._optim) is None:
        original(self)


def _clear_gradients(original: Callable[..., None], self: Any) -> None:
    if engine := engine_in(self._optim):
        engine.placement.finish(stepped=False)
    original(self)
