"""Makes `group_sharded_parallel` work with a plain `Muon`. Other optimizers pass through untouched.

Unpatched it would run, and be wrong: it would clip by one rank's norm, and skip a non-finite step on some ranks only.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import GroupShardedOptimizerStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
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
    internals.wrap_method(GroupShardedStage2, "__init__", _init_stage_2_model)
    internals.wrap_method(GroupShardedStage2, "_grad_scale", _before_stage_2_step)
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
        _refuse_master_grad(engine)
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


def _refuse_master_grad(engine: Engine) -> None:
    params = (spec.param for spec in engine.specs) if internals.uses_master_grad() else ()
    if any(p.dtype in internals.HALF and not p.stop_gradient and not hasattr(p, "main_grad") for p in params):
        raise NotImplementedError(
            "group_sharded_parallel loses track of the gradients that amp.decorate(master_grad=True) replaces. For "
            "fp32 gradients, use MixPrecisionLayer and MixPrecisionOptimizer instead."
        )


def _init_stage_2_model(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
    """With fp16 and other weights together, it would average some gradients twice in the first step."""
    original(self, *arguments, **options)
    engine = engine_in(self._sharding_optimizers[0])
    if engine and any(spec.param.dtype != paddle.float16 for spec in engine.specs if not spec.param.stop_gradient):
        self.scale_in_opt = True


def _before_stage_2_step(original: Callable[..., None], self: Any) -> None:
    if engine := engine_in(self._sharding_optimizers[0]):
        _refuse_master_grad(engine)
        if any(each.params_checked_in and not each.all_checked_in for each in self._grad_storage_list):
            unused = next(param for param, waits in zip(self._trainable_params, self._grad_reduced) if waits)
            raise RuntimeError(
                f"{getattr(engine.find_spec(unused), 'name', unused.name)} got no gradient, so group_sharded_parallel "
                "has not reduced the others in its buffer. Nothing was updated. Pass buffer_max_size=0, or freeze it."
            )
    original(self)


def _init_stage_2(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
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


def _init_stage_3(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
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
    engine.join(FlatSlicePlacement(topology, engine.specs, functools.partial(_finish_reduction, self, engine)))
    optimizer.update_slice = _refuse_private_unscale
    vars(optimizer).pop("sharded_state_dict", None)  # The wrapper's own knows only AdamW's keys.


def _finish_reduction(model: Any, engine: Engine) -> None:
    _refuse_master_grad(engine)
    for spec in () if model.use_main_grad else engine.trainable():
        if spec.flat_slice and spec.param.bw_storage is None:
            raise RuntimeError(
                f'{spec.name} got no gradient, which level "p_g_os" allows only with main_grad. Nothing was updated. '
                "Freeze it before wrapping the model, or use MixPrecisionLayer."
            )
    model._update_params()


def _refuse_private_unscale() -> None:
    raise NotImplementedError(
        'scaler._unscale cannot reach Muon\'s gradients at level "p_g_os". Use scaler.unscale_ or scaler.step.'
    )


def _unless_muon(original: Callable[..., None], self: Any) -> None:
    if engine_in(self._optim) is None:
        original(self)


def _clear_gradients(original: Callable[..., None], self: Any) -> None:
    if engine := engine_in(self._optim):
        engine.placement.finish(stepped=False)
    original(self)
