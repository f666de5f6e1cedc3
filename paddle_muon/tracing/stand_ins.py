"""Lets a forward pass run without changing the model or the random state."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from .._paddle import kernels, memory, sublayers


@contextlib.contextmanager
def python_undone(model: nn.Layer | None) -> Iterator[None]:
    """Undoes what the block does to the layers' plain attributes, lists and dicts, and to Python's random state."""
    with contextlib.ExitStack() as later:
        later.callback(random.setstate, random.getstate())
        later.callback(np.random.set_state, np.random.get_state())
        for layer in model.sublayers(include_self=True) if model is not None else ():
            later.callback(_restore, vars(layer), dict(vars(layer)))  # Such as a cache, or weight_norm's weight.
            for value in vars(layer).values():
                if type(value) in (list, dict, set) and value is not sublayers.own_buffers(layer):
                    later.callback(_restore, value, value.copy())
        yield


@contextlib.contextmanager
def kept_as_it_is(model: nn.Layer) -> Iterator[None]:
    """Copies stand in for the tensors that a pass may write to: buffers, and frozen vectors such as a norm's mean."""
    with python_undone(model), contextlib.ExitStack() as later:
        later.callback(kernels.cpu_generator().set_state, kernels.cpu_generator().get_state())
        later.callback(paddle.set_rng_state, paddle.get_rng_state())
        tracker = get_rng_state_tracker()
        later.callback(tracker.set_states_tracker, tracker.get_states_tracker())
        for layer in model.sublayers(include_self=True):
            buffers = sublayers.own_buffers(layer)
            for held in (sublayers.own_parameters(layer), buffers):
                later.callback(_restore, held, dict(held))
                for name, tensor in list(held.items()):
                    if tensor is not None and memory.has_memory(tensor) and (held is buffers or tensor.ndim < 2):
                        held[name] = tensor.detach().clone() if tensor.stop_gradient else tensor
        with paddle.enable_grad():
            yield


def _restore(target: Any, saved: Any) -> None:
    target.clear()
    (target.extend if isinstance(target, list) else target.update)(saved)
