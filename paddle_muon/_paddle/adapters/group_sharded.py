"""Makes `group_sharded_parallel` work with a plain `Muon`. Other optimizers pass through untouched.

Unpatched it would run, and be wrong: it would clip by one rank's norm, and skip a non-finite step on some ranks only.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import paddle

from ...distributed.distributor import Distributor
from ...distributed.flat_slice_distributor import FlatSliceDistributor
from ...distributed.topology import Topology
from ...params.storage import FlatSlice, flat_slice
from ...state import limits
from ...state.manager import StateManager, state_in
from .. import amp, memory, optimizers, parallel
from . import patches

_PASSED_ON = ("metrics", "summary", "sharded_state_dict", "load_adamw_state")


def _checked_topology(state: StateManager, optimizer: Any, given: dict[str, Any], sliced: bool) -> Topology:
    """Refuses what cannot work, before the wrapper moves any weight."""
    topology = Topology.of_groups(given["group"], given["dp_group"], parallel.hybrid_group())
    with topology.world.together():
        patches.require(patches.GROUP_SHARDED)
        if given["offload"]:
            raise NotImplementedError(
                'group_sharded_parallel(offload=True) would hand Muon flat buffers. Use Muon(offload="host") instead.'
            )
        if state.has_values() or state.is_joined:
            raise ValueError(
                "This Muon has state or a wrapper already. Wrap a new one, and load state after wrapping it."
            )
        if sliced and state.options.momentum_dtype == "int8":
            raise NotImplementedError(
                'At level "p_g_os" a rank\'s slice cuts across blocks, which momentum_dtype="int8" must keep apart. '
                'Use "bfloat16".'
            )
        _refuse_master_grad(state)
        limits.require_no_experts(state.specs, topology)
        limits.require_clip_fits(optimizers.clip_of(optimizer), topology, sharded=True)
    state.drop()  # The wrappers put master weights of their own in `_master_weights`, which then keeps none.
    return topology


def _refuse_master_grad(state: StateManager) -> None:
    params = (spec.param for spec in state.specs) if amp.uses_master_grad() else ()
    if any(p.dtype in memory.HALF and not p.stop_gradient and not hasattr(p, "main_grad") for p in params):
        raise NotImplementedError(
            "group_sharded_parallel loses track of the gradients that amp.decorate(master_grad=True) replaces. For "
            "fp32 gradients, use MixPrecisionLayer and MixPrecisionOptimizer instead."
        )


def init_stage_2_model(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
    """With fp16 and other weights together, it would average some gradients twice in the first step."""
    original(self, *arguments, **options)
    state = state_in(self._sharding_optimizers[0])
    if state and any(spec.param.dtype != paddle.float16 for spec in state.specs if not spec.param.stop_gradient):
        self.scale_in_opt = True


def before_stage_2_step(original: Callable[..., None], self: Any, /, *arguments: Any, **options: Any) -> None:
    if state := state_in(self._sharding_optimizers[0]):
        _refuse_master_grad(state)
        if any(each.params_checked_in and not each.all_checked_in for each in self._grad_storage_list):
            unused = next(param for param, waits in zip(self._trainable_params, self._grad_reduced) if waits)
            name = state.parameters.by_id.get(id(unused), unused).name
            raise RuntimeError(
                f"{name} got no gradient, so group_sharded_parallel "
                "has not reduced the others in its buffer. Nothing was updated. Pass buffer_max_size=0, or freeze it."
            )
    original(self, *arguments, **options)


def init_stage_2(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
    given = patches.bound(original, self, *arguments, **options).arguments
    optimizer = given["optim"]
    if (state := state_in(optimizer)) is None:
        return original(self, *arguments, **options)
    listed = {id(p) for each in given["params"] for p in (each["params"] if isinstance(each, dict) else [each])}
    if unlisted := [spec.name for spec in state.parameters.trainable() if id(spec.param) not in listed]:
        raise ValueError(f"params lacks {unlisted[0]}, which Muon trains. Give the wrapper all of Muon's parameters.")
    topology = _checked_topology(state, optimizer, given, sliced=False)
    original(self, *arguments, **options)
    state.join(Distributor(topology, wrapped=True))
    state.step_only([s.param for s in state.specs if self.param2rank.get(s.param.name) == topology.sharding.rank])
    for name in _PASSED_ON:
        setattr(self, name, getattr(optimizer, name))


def init_stage_3(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
    given = patches.bound(original, self, *arguments, **options).arguments
    optimizer = given["optimizer"]
    if (state := state_in(optimizer)) is None:
        return original(self, *arguments, **options)
    held = set(map(id, given["layer"].parameters()))
    if outside := [spec.name for spec in state.parameters.trainable() if id(spec.param) not in held]:
        raise ValueError(
            f"The model lacks {outside[0]}, which Muon trains, so nothing would reduce its gradient. Add it."
        )
    topology = _checked_topology(state, optimizer, given, sliced=True)
    original(self, *arguments, **options)
    sharding = topology.sharding
    for param in given["layer"].parameters():
        if param.name in self._param2buffer_size:
            param.muon_flat_slice = FlatSlice(
                sharding.rank, sharding.size, self._param2buffer_size[param.name] // sharding.size, sharding
            )
    state.replace_specs([dataclasses.replace(spec, flat_slice=flat_slice(spec.param)) for spec in state.specs])
    state.join(FlatSliceDistributor(topology, functools.partial(_finish_reduction, self, state)))
    optimizer.update_slice = _refuse_private_unscale
    vars(optimizer).pop("sharded_state_dict", None)  # The wrapper's own knows only AdamW's keys.


def _finish_reduction(model: Any, state: StateManager) -> None:
    _refuse_master_grad(state)
    for spec in () if model.use_main_grad else state.parameters.trainable():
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


def unless_muon(original: Callable[..., None], self: Any, /, *arguments: Any, **options: Any) -> None:
    if state_in(self._optim) is None:
        original(self, *arguments, **options)


def clear_gradients(original: Callable[..., None], self: Any, /, *arguments: Any, **options: Any) -> None:
    if state := state_in(self._optim):
        state.distributor.finish(stepped=False)
    original(self, *arguments, **options)
