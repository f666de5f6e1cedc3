"""Stops Paddle's plain `GradScaler` from being used with `main_grad`, which it does not unscale."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.amp import AmpScaler

from . import internals
from .engine import engine_in


def install() -> None:
    """The scaler tells an optimizer nothing about itself, so the check has to be in the scaler."""
    internals.wrap_method(AmpScaler, "_unscale", _unscale)


def _unscale(original: Callable[..., None], scaler: Any, optimizer: Any) -> None:
    engine = engine_in(optimizer)
    uses_main_grad = engine and any(getattr(spec.param, "main_grad", None) is not None for spec in engine.specs)
    if uses_main_grad and internals.scales_with_stock_unscale(scaler):
        raise ValueError(
            "A plain GradScaler does not unscale main_grad, so the clip and the moments would see scaled gradients. "
            "Use fleet.distributed_scaler(scaler) under hybrid parallelism, or bfloat16 with no scaler."
        )
    original(scaler, optimizer)
