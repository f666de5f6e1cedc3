"""Makes Paddle's `GradScaler` unscale the gradients that it cannot see, or stops it where it would be wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import amp, autograd, optimizers
from . import patches


def _unscale_hidden_gradients(scaler: Any, muon: Any, optimizer: Any) -> bool:
    """Whether there were any, and the scaler had yet to unscale them."""
    if not (muon and muon.muon_state.distributor.sends_early and amp.has_yet_to_unscale(scaler, optimizer)):
        return False
    with muon.muon_state.working():
        amp.unscale(scaler, optimizer, [grad for _, grad in reduced_gradients(muon)])
    return True


def reduced_gradients(muon: Any) -> list[tuple[Any, Any]]:
    params = muon.muon_state.parameters.params
    return muon.muon_engine.reduce_early(zip(params, autograd.gradients(params)))


def step(original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    scaler, optimizer, *_ = patches.bound(original, *arguments, **options).args
    _unscale_hidden_gradients(scaler, optimizers.muon_in(optimizer), optimizer)
    return original(*arguments, **options)


def unscale(original: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
    scaler, optimizer, *_ = patches.bound(original, *arguments, **options).args
    muon = optimizers.muon_in(optimizer)
    if _unscale_hidden_gradients(scaler, muon, optimizer):
        return
    params = muon.muon_state.parameters.params if muon else ()
    if any(getattr(param, "main_grad", None) is not None for param in params) and amp.scales_with_stock_unscale(scaler):
        raise ValueError(
            "A plain GradScaler does not unscale main_grad, so the clip and the moments would see scaled gradients. "
            "Use fleet.distributed_scaler(scaler) under hybrid parallelism, or bfloat16 with no scaler."
        )
    original(*arguments, **options)
