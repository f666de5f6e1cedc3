"""Makes Paddle's `GradScaler` unscale the gradients that it cannot see, or stops it where it would be wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.amp import AmpScaler, GradScaler

from . import internals
from .engine import engine_in


def install() -> None:
    """The scaler tells an optimizer nothing about itself, so this has to be in the scaler."""
    internals.wrap_method(AmpScaler, "_unscale", _unscale)
    # Fleet's and group_sharded_parallel's scalers replace `_unscale` on the object, but keep these.
    internals.wrap_method(AmpScaler, "minimize", _step)
    internals.wrap_method(GradScaler, "step", _step)


def _unscale_hidden_gradients(scaler: Any, optimizer: Any) -> bool:
    """Whether there were any, and the scaler had yet to unscale them."""
    engine = engine_in(optimizer)
    if not (engine and engine.placement.hides_gradients and internals.has_yet_to_unscale(scaler, optimizer)):
        return False
    with engine.working():
        internals.unscale(scaler, optimizer, engine.reduce_for_scaler())
    return True


def _step(original: Callable[..., Any], /, scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    _unscale_hidden_gradients(scaler, optimizer)
    return original(scaler, optimizer, *arguments, **options)


def _unscale(original: Callable[..., None], scaler: Any, optimizer: Any) -> None:
    if _unscale_hidden_gradients(scaler, optimizer):
        return
    engine = engine_in(optimizer)
    uses_main_grad = engine and any(getattr(spec.param, "main_grad", None) is not None for spec in engine.specs)
    if uses_main_grad and internals.scales_with_stock_unscale(scaler):
        raise ValueError(
            "A plain GradScaler does not unscale main_grad, so the clip and the moments would see scaled gradients. "
            "Use fleet.distributed_scaler(scaler) under hybrid parallelism, or bfloat16 with no scaler."
        )
    original(scaler, optimizer)
