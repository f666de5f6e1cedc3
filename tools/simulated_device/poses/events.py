"""Events and streams, after paddle/fluid/pybind/cuda_streams_py.cc and python/paddle/device/{cuda,xpu}/streams.py.

An event belongs to the card that was current when it was made, which is the card of the last operator. The default
place plays no part. XPU's events ignore `enable_timing`.
"""

from __future__ import annotations

import time
from typing import Any

import paddle
from paddle.base import core

from ..library import library
from .asking import POSE, answer_attribute


class Event(paddle.device.Event):
    def __init__(self, enable_timing: bool = False) -> None:
        self._card = library().simulated_device_current_card()
        self._can_time = enable_timing and POSE.kind == "cuda"
        self._recorded: float | None = None
        super().__init__()

    def record(self, stream: Any = None) -> None:
        card = (stream or self).device.get_device_id()
        if card != self._card:
            raise OSError(f"CUDA error(400), invalid resource handle: an event of card {self._card}, on card {card}.")
        super().record(stream)
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        if not (self._can_time and end._can_time) or self._recorded is None or end._recorded is None:
            raise OSError("CUDA error(400), invalid resource handle: both events must time, and be recorded.")
        return 1000 * (end._recorded - self._recorded)


def install() -> None:
    answer_attribute(paddle.device, "Event", Event)
    core.CustomDeviceEvent.elapsed_time = None  # `Event` does the timing. Paddle 3.3's CUDAEvent has this method.
    core.CustomDeviceStream.cuda_stream = property(lambda stream: stream.raw_stream)
