"""What a `Layer` keeps inside, and Paddle's wrappers around one."""

from __future__ import annotations

import contextlib
from typing import Any

import paddle
from paddle import Tensor
from paddle.amp.auto_cast import StateDictHook

from .names import find

_GROUP_SHARDED = (find("GroupShardedStage2"), find("GroupShardedStage3"))
_PARALLEL = (paddle.DataParallel, find("MixPrecisionLayer"), find("MetaParallelBase"))
StaticFunction = find("StaticFunction")
"""What `paddle.jit.to_static` makes of a function."""


def tensors_of(model: Any) -> dict[str, Tensor]:
    """Its own parameters and buffers, not the copies that `amp.decorate(save_dtype=...)` would give."""
    with contextlib.ExitStack() as later:
        for layer in model.sublayers(include_self=True):
            hooks = layer._state_dict_hooks
            later.callback(setattr, layer, "_state_dict_hooks", hooks)
            layer._state_dict_hooks = type(hooks)(
                each for each in hooks.items() if not isinstance(each[1], StateDictHook)
            )
        return paddle.nn.Layer.state_dict(model)


def own_parameters(layer: Any) -> dict[str, Any]:
    """The dict in which `layer.weight`, `parameters()` and `state_dict()` all look a layer's parameters up."""
    return vars(layer)["_parameters"]


def own_buffers(layer: Any) -> dict[str, Any]:
    return vars(layer)["_buffers"]


def replace_own_parameters(layer: Any, parameters: dict[str, Any]) -> None:
    vars(layer)["_parameters"] = parameters


def own_sublayers(layer: Any) -> dict[str, Any]:
    return layer._sub_layers


def convolution_groups(layer: Any) -> Any:
    """None if the layer is neither one of Paddle's convolutions nor a wrapper that has copied the settings of one."""
    return layer._groups if all(hasattr(layer, name) for name in ("_groups", "_stride", "_dilation")) else None


def unwrap(model: Any) -> Any:
    """The model inside any of Paddle's wrappers."""
    if isinstance(model, _GROUP_SHARDED):
        return unwrap(model._layer)
    return unwrap(model._layers) if isinstance(model, _PARALLEL) else model
