"""Argument checks that name the argument, the value and what is allowed."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import bounds

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "none": None, "null": None}


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(value == choice and isinstance(value, bool) == isinstance(choice, bool) for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(value)}.")


def as_choice(value: Any) -> Any:
    """A word as people type it: in any case, and with the usual short names."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_")
    return _SHORT_NAMES.get(word, word)


def require_count(name: str, value: Any) -> int:
    """It may be written as 1e8."""
    if isinstance(value, float) and value.is_integer() and value >= 1:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {reprlib.repr(value)}.")
    return int(value)


def require_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """It must be in range as fp32 too, which the arithmetic rounds it to."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}.")
    below = min(below, bounds.NUMBER)
    if not 0 <= value < below or (positive and value == 0):  # type: ignore[operator]
        raise ValueError(f"{name} must be in {'(' if positive else '['}0, {below:g}), not {reprlib.repr(value)}.")
    if below == 1 and np.float32(value) == 1:
        raise ValueError(f"{name} is {value!r}, which fp32 rounds to 1. Use at most 0.9999999.")
    return float(value)


def require_epsilon(name: str, value: Any) -> float:
    if require_number(name, value, positive=True) < bounds.LEAST_EPSILON:
        raise ValueError(f"{name} is {value!r}, which underflows in fp32. Use at least {bounds.LEAST_EPSILON:g}.")
    return float(value)
