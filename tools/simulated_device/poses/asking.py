"""What the device poses as, and who is asking."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Pose:
    kind: str = os.environ.get("SIMULATED_DEVICE_POSE", "cuda")
    """It is "cuda", "xpu", or "plug-in" for no pose."""
    name: str = "Simulated H100"
    capability: tuple[int, int] = (9, 0)
    pinned_bytes: int = 1 << 32
    """The most host memory that can be pinned."""


POSE = Pose()


def package_asks() -> bool:
    """Whether paddle_muon called the function that calls this."""
    return POSE.kind != "plug-in" and sys._getframe(2).f_globals.get("__name__", "").startswith("paddle_muon")


def answer(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    """Replaces a function or a method, for paddle_muon's own calls."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def function(*arguments: Any, **options: Any) -> Any:
        return (stand_in if package_asks() else real)(*arguments, **options)

    setattr(owner, name, function)


def answer_attribute(module: Any, name: str, stand_in: Any) -> None:
    """Likewise for a class that a module holds, which `isinstance` must accept."""

    def read(self: Any) -> Any:
        return stand_in if package_asks() else vars(self)[name]

    module.__class__ = type("module", (type(module),), {name: property(read)})


def answer_property(owner: type, name: str, change: Callable[[Any, Any], Any]) -> None:
    """Likewise for a property. `change` takes the object and the real value."""
    real = getattr(owner, name)

    def read(self: Any) -> Any:
        value = real.__get__(self)
        return change(self, value) if package_asks() else value

    setattr(owner, name, property(read))
