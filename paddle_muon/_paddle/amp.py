"""What mixed precision records for the whole process, and inside a `GradScaler`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.amp.auto_cast import amp_global_state
from paddle.amp.grad_scaler import OptimizerState

from .memory import default_place, moved


def uses_master_grad() -> bool:
    """Whether `amp.decorate(master_grad=True)` will replace half-precision gradients after each backward pass."""
    return amp_global_state().use_master_grad


@contextlib.contextmanager
def amp_settings_kept() -> Iterator[None]:
    """Undoes what `amp.decorate` and `auto_cast` record for the whole process."""
    state = amp_global_state()
    before = state.use_master_grad, list(state.model_parameters), state.amp_dtype
    try:
        yield
    finally:
        state.use_master_grad, state.model_parameters, state.amp_dtype = before


def scales_with_stock_unscale(scaler: Any) -> bool:
    """Whether a `GradScaler` scales the loss, and nothing has replaced or extended the way that it unscales."""
    scales = scaler._enable and (scaler._use_dynamic_loss_scaling or scaler._init_loss_scaling != 1)
    return scales and type(scaler)._unscale is paddle.amp.AmpScaler._unscale and "_unscale" not in vars(scaler)


def has_yet_to_unscale(scaler: Any, optimizer: Any) -> bool:
    return scaler._enable and scaler._optimizer_states[id(optimizer)]["state"] is OptimizerState.INIT


def unscale(scaler: Any, optimizer: Any, grads: Sequence[Tensor]) -> None:
    """Does for these gradients what the scaler does for those that it finds."""
    scale, scaler._found_inf = moved(scaler._scale, default_place()), paddle.zeros([1], "bool")
    for dtype in dict.fromkeys(grad.dtype for grad in grads):
        alike, found = [grad for grad in grads if grad.dtype == dtype], paddle.zeros([1], "bool")
        paddle._legacy_C_ops.check_finite_and_unscale(alike, scale, alike, found)
        scaler._found_inf = paddle.logical_or(scaler._found_inf, found.reshape([1]))
    scaler._optimizer_states[id(optimizer)]["state"] = OptimizerState.UNSCALED
