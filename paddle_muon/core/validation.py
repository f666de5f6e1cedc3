"""Argument checks that name the argument, the value and what is allowed; and warnings."""

from __future__ import annotations

import inspect
import math
import numbers
import reprlib
import warnings
from collections.abc import Sequence
from typing import Any

_LIBRARIES = ("paddle_muon", "paddle", "contextlib")


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(value == choice and isinstance(value, bool) == isinstance(choice, bool) for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(value)}.")


def require_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {reprlib.repr(value)}.")
    return int(value)


def require_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}.")
    number = float(value)
    if not 0 <= number < below or (positive and number == 0):
        raise ValueError(f"{name} must be in {'(' if positive else '['}0, {below:g}), not {reprlib.repr(value)}.")
    return number


def warn(message: str) -> None:
    """Warns at the user's own line, however many wrappers lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
