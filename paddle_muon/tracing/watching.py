"""Runs a forward pass on copies of the model's tensors, and keeps the operands of its operators."""

from __future__ import annotations

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from .._paddle import autograd, kernels, memory, sublayers


@dataclass
class Recording:
    copies: dict[int, Tensor] = field(default_factory=dict)
    """By the `id` of a parameter or buffer, what stands in for it."""
    calls: list[list[Tensor]] = field(default_factory=list)
    """For each operator that ran, the tensors that it saved for the backward pass."""


@contextlib.contextmanager
def stand_ins(model: nn.Layer) -> Iterator[Recording]:
    """The copies have no gradient hooks, and frozen matrices are among them, so that the graph shows those too."""
    recording = Recording()

    def copy(tensor: Tensor | None, is_parameter: bool) -> Tensor | None:
        if tensor is None or not memory.has_memory(tensor):  # Such as a recurrent layer's dropout state.
            return tensor
        if id(tensor) not in recording.copies:
            new = recording.copies[id(tensor)] = tensor.detach().clone()
            vars(new).update({key: value for key, value in vars(tensor).items() if key != "main_grad"})
            is_matrix = is_parameter and tensor.ndim > 1 and tensor.is_floating_point()
            new.stop_gradient = tensor.stop_gradient and not is_matrix
        return recording.copies[id(tensor)]

    def show_data(_: nn.Layer, inputs: tuple[Any, ...]) -> None:
        """Without a gradient, the input of the first layer would not show as a residual stream."""
        if inputs and isinstance(data := inputs[0], Tensor) and data.stop_gradient and data.is_floating_point():
            later.callback(setattr, data, "stop_gradient", True)
            data.stop_gradient = False

    with contextlib.ExitStack() as later:
        later.callback(random.setstate, random.getstate())
        later.callback(np.random.set_state, np.random.get_state())
        later.callback(kernels.cpu_generator().set_state, kernels.cpu_generator().get_state())
        later.callback(paddle.set_rng_state, paddle.get_rng_state())
        tracker = get_rng_state_tracker()
        later.callback(tracker.set_states_tracker, tracker.get_states_tracker())
        for layer in model.sublayers(include_self=True):
            later.callback(_restore, vars(layer), dict(vars(layer)))  # Such as a cache, or weight_norm's weight.
            for held in (sublayers.own_parameters(layer), sublayers.own_buffers(layer)):
                later.callback(_restore, held, dict(held))
                for name, tensor in list(held.items()):
                    held[name] = copy(tensor, held is sublayers.own_parameters(layer))
            if any(each is not None for each in sublayers.own_parameters(layer).values()):
                later.callback(layer.register_forward_pre_hook(show_data).remove)
        with paddle.enable_grad(), sublayers.to_static_off():  # A program made now would keep the copies.
            yield recording


def _restore(target: dict[str, Any], saved: dict[str, Any]) -> None:
    target.clear()
    target.update(saved)


@contextlib.contextmanager
def operands_kept(recording: Recording) -> Iterator[None]:
    caller: list[Any] = [None]

    def keep(tensor: Tensor) -> Tensor:
        frame: Any = inspect.currentframe()
        if caller[0] != (now := (frame.f_back, frame.f_back.f_lasti)):
            caller[0] = now
            recording.calls.append([])
        recording.calls[-1].append(tensor)
        return tensor

    def einsum(stock: Callable[..., Any], operands: Sequence[Tensor], *others: Any) -> Any:
        """Lists its operands and its result, in place of the rearranged copies that it saves."""
        start, results = len(recording.calls), stock(operands, *others)
        recording.calls[start:] = [list(operands), [results[0]]]
        return results

    try:
        with kernels.operator_wrapped("einsum", einsum), autograd.saved_tensors_watched(keep):
            yield
    except ValueError as error:
        if "one pair of hooks" not in str(error):
            raise
        raise ValueError("Turn recompute, and any saved_tensors_hooks, off for infer_param_infos.") from error


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
