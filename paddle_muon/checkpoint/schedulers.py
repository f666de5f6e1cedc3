"""Saves and restores learning rate schedulers, including what Paddle's own `state_dict` leaves out."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from ..core import bounds

KEY = "LR_Scheduler"
"""Where Paddle's optimizers keep the scheduler in a state dict."""
_LEFT_OUT = ("T_cur", "T_i")  # CosineAnnealingWarmRestarts needs these.


def state_of(scheduler: LRScheduler) -> dict[str, Any]:
    return _numbers(scheduler.state_dict())


def _numbers(value: Any) -> Any:
    """`ReduceOnPlateau` keeps its best loss as it was given: perhaps as an array or a tensor."""
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    return value.item() if isinstance(value, (np.ndarray, np.generic, Tensor)) and value.size == 1 else value


def record(scheduler: LRScheduler) -> dict[str, Any]:
    attributes = {name: getattr(scheduler, name) for name in _LEFT_OUT if hasattr(scheduler, name)}
    return {"type": type(scheduler).__name__, "state": state_of(scheduler), "attributes": _numbers(attributes)}


def restore(scheduler: LRScheduler, state: Mapping[str, Any], attributes: Mapping[str, Any] | None = None) -> None:
    scheduler.set_state_dict(dict(state))
    if attributes:
        vars(scheduler).update(attributes)
    elif isinstance(scheduler, CosineAnnealingWarmRestarts):  # Its place in the cycle follows from the epoch.
        scheduler.T_cur, scheduler.T_i = scheduler.last_epoch, scheduler.T_0
        if scheduler.T_mult == 1:
            scheduler.T_cur %= scheduler.T_0
        while scheduler.T_cur >= scheduler.T_i:
            scheduler.T_cur, scheduler.T_i = scheduler.T_cur - scheduler.T_i, scheduler.T_i * scheduler.T_mult


def _require_numbers(state: Mapping[str, Any]) -> None:
    """Paddle's schedulers take any value, and fail at their next step."""
    for key, value in state.items():
        if isinstance(value, Mapping):
            _require_numbers(value)
        elif key in ("last_epoch", "last_lr") and not abs(value) < bounds.COUNT:
            raise ValueError(key)


def loader(scheduler: LRScheduler, state: Any, attributes: Any = None) -> Callable[[], None] | None:
    """A function that restores it, or None if the state does not fit.

    Only the scheduler knows what it needs. So this tries the state, and undoes that.
    """
    before = record(scheduler)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real restore gives them.
        try:
            _require_numbers(dict(state))
            restore(scheduler, state, attributes)
        except (RuntimeError, KeyError, TypeError, ValueError, OverflowError):
            return None
        finally:
            restore(scheduler, before["state"], before["attributes"])
    return functools.partial(restore, scheduler, state, attributes)


def loader_from(scheduler: LRScheduler | None, state_dict: Mapping[str, Any]) -> Callable[[], None] | None:
    """From an optimizer's state dict, which must fit. None if there is no scheduler."""
    if scheduler is None:
        return None
    if KEY not in state_dict:
        raise ValueError(
            f'The state dict has no "{KEY}", so the schedule would start over. '
            "Add your scheduler's state_dict() under that key."
        )
    if load := loader(scheduler, state_dict[KEY]):
        return load
    raise ValueError(
        f'The state dict\'s "{KEY}" is not the state of this {type(scheduler).__name__}. Use the scheduler of '
        "that run, or put this one's state_dict() under that key to go on from where it is."
    )
