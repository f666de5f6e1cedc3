"""Combinations that cannot work, refused before any state changes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle import memory, optimizers
from ..core.device import Device
from ..core.notices import warn
from ..distributed.mesh_distributor import BUILD_IT_LAST
from ..distributed.topology import Topology
from ..params.param_set import ParamSet
from ..params.specs import ParamSpec, require_usable

USE_OUR_SHARDER = "Use fleet.distributed_optimizer(MuonShardingOptimizer(Muon(...))) instead."


def require_known(parameters: ParamSet, param: Any) -> ParamSpec:
    spec = parameters.by_id.get(id(param))
    if spec is None and isinstance(param, Tensor) and param.is_dist() and not param.stop_gradient:
        raise ValueError(f"{param.name} is not one of this optimizer's parameters. {BUILD_IT_LAST}")
    if spec is None:
        raise ValueError(
            f"{getattr(param, 'name', param)} is not one of this optimizer's parameters. To add it, call "
            "_add_param_group({'params': [...]}). If a sharder fused or sliced the parameters, Muon cannot see "
            f"its matrices. {USE_OUR_SHARDER}"
        )
    return spec


def require_steppable(specs: Sequence[ParamSpec]) -> None:
    for spec in specs:
        if spec.problem:
            raise ValueError(spec.problem)
        require_usable(spec.name, spec.param)
        if math.prod(spec.param.shape) != spec.size:
            raise ValueError(f"{spec.name} was {spec.shape}, and is now {list(spec.param.shape)}. Build a new Muon.")
        if spec.param.dtype not in (paddle.float32, *memory.HALF):
            raise TypeError(
                f"{spec.name} is {memory.dtype_name(spec.param.dtype)}. Muon updates float32, bfloat16 and float16 "
                "parameters: cast it, or leave it out of parameters."
            )
        if spec.param.is_dist() and paddle.distributed.get_rank() not in spec.param.process_mesh.process_ids:
            continue
        stored = memory.local(spec.param) if spec.param.is_dist() or spec.owned_copy else spec.storage
        if 0 not in stored.shape and not (memory.has_memory(stored) and stored.is_contiguous()):
            raise ValueError(f"{spec.name} has no contiguous memory of its own. Initialise it, or make it contiguous.")


def require_not_replaced(
    specs: Sequence[ParamSpec], model: nn.Layer | None, pairs: Sequence[tuple[Tensor, Tensor | None]], joined: bool
) -> None:
    """Distributing a model gives it new parameters. The old ones would never get a gradient."""
    distributed = (
        {name: param for name, param in model.named_parameters() if param.is_dist()} if model is not None else {}
    )
    for spec in specs:
        if spec.in_model and distributed.get(spec.name, spec.param) is not spec.param:
            raise ValueError(f"{spec.name} was distributed after Muon was built. {BUILD_IT_LAST}")
    if model is None and paddle.distributed.get_world_size() > 1:
        idle = [param for param, grad in pairs if grad is None and not (param.is_dist() or param.stop_gradient)]
        if idle and (
            any(spec.param.is_dist() for spec in specs) or not (joined or any(g is not None for _, g in pairs))
        ):
            warn(f"{idle[0].name} has no gradient. If the model was distributed since, it never will. {BUILD_IT_LAST}")


def require_in_place(specs: Sequence[ParamSpec], device: Device) -> None:
    for spec in specs:
        if Device.of(spec.storage) is not device or memory.is_pinned(spec.storage):
            raise ValueError(
                f"{spec.name} is on {spec.param.place}, but the optimizer's state is on {device.name}. Move it back "
                f'with model.to("{device.name}"). To change device, build a new optimizer, and give it this one\'s '
                "state_dict()."
            )


def require_reachable(device: Device, topology: Topology) -> None:
    if not topology.world.carries(device):
        raise ValueError(
            f"The parameters are on {device.name}, which the ranks' {topology.world.backend} backend cannot send "
            'from. Put the model on the device that the launcher gave this rank, or for "cpu", set '
            "PADDLE_DISTRI_BACKEND=gloo."
        )


def require_nonzero_for_hyperball(specs: Sequence[ParamSpec], topology: Topology) -> None:
    """Hyperball keeps each block's norm, so a block that starts at zero could never move."""
    for spec in specs:
        if (
            not spec.choice.hyperball
            or spec.param.stop_gradient
            or spec.flat_slice
            or not memory.has_memory(spec.param)
            or (spec.param.is_dist() and not spec.owned_copy)
            or (spec.owned_copy and (not spec.is_muon or spec.storage.size < spec.unit_size))
        ):
            continue
        layout, magnitudes = spec.layout, memory.flat(spec.storage).astype("float32").abs()
        views = [view.repeated(magnitudes.shape[0] // layout.unit_size, layout.unit_size) for view in layout.views]
        for view in views:
            blocks = memory.strided(magnitudes, view.offset, view.dims).contiguous()
            largest = blocks.reshape([view.shape[0] if spec.is_muon else 1, -1]).max(1)
            if view.split if spec.is_muon else spec.split:
                topology.tensor.all_reduce(largest, maximum=True).wait()
            if not paddle.all(largest > 0).item():
                raise ValueError(
                    f"{spec.name} has a block of zeros, which Hyperball could never move. "
                    "Initialise it to other values, or leave it out of use_hyperball."
                )


def require_no_experts(specs: Sequence[ParamSpec], topology: Topology) -> None:
    """Paddle's own sharders average every gradient over all their ranks."""
    for spec in specs:
        color = getattr(spec.param, "color", None)
        if isinstance(color, dict) and color.get("group") and tuple(color["group"].ranks) != topology.sharding.ranks:
            raise NotImplementedError(
                f"Paddle's sharder ignores the colour of {spec.name}, and would mix the ranks' experts. "
                + USE_OUR_SHARDER
            )


def require_clip_fits(clip: Any, topology: Topology, sharded: bool) -> None:
    if clip is not None and not optimizers.is_custom_clip(clip) and not getattr(clip, "clip_norm", 0) >= 0:
        raise ValueError(f"grad_clip has clip_norm={clip.clip_norm}. Give it a positive number, or pass None.")
    if optimizers.is_custom_clip(clip) and (sharded or topology.tensor.size > 1 or topology.stages > 1):
        raise NotImplementedError(
            f"grad_clip is a {type(clip).__name__}, which would see only this rank's part of the gradients. "
            "Use ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue."
        )


def require_ties_known(clip: Any, specs: Sequence[ParamSpec], topology: Topology, overlap: bool) -> None:
    """Only the PipelineLayer knows which weights its stages share."""
    if topology.stages == 1 or any(spec.in_model or spec.pipeline_copy for spec in specs):
        return
    way_out = "Pass the PipelineLayer to Muon as model=."
    if overlap:
        raise ValueError(f"comm_overlap and shard_gradients would send a tied weight's gradient too early. {way_out}")
    if isinstance(clip, nn.ClipGradByGlobalNorm):
        warn(f"If pipeline stages share a weight, the global norm will count it once for each. {way_out}")
