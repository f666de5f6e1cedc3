"""Places and cards, after paddle/fluid/pybind/place.cc and python/paddle/device/cuda/__init__.py."""

from __future__ import annotations

import os

import paddle
from paddle.base import core

from .asking import POSE, answer, answer_attribute


class _Card(paddle.CustomPlace):
    def __init__(self, number: int) -> None:
        super().__init__(os.environ.get("SIMULATED_DEVICE_NAME", "npu"), number)


class CUDAPlace(_Card):
    pass


class XPUPlace(_Card):
    pass


def _require_cuda(place: object) -> None:
    if not isinstance(place, CUDAPlace):
        raise ValueError(f"The device type {place} is not expected: it must be a CUDAPlace.")


def install() -> None:
    answer_attribute(paddle, "CUDAPlace", CUDAPlace)
    answer_attribute(paddle, "XPUPlace", XPUPlace)
    answer(core.Place, "is_gpu_place", lambda place: place.is_custom_place() and POSE.kind == "cuda")
    answer(core.Place, "is_xpu_place", lambda place: place.is_custom_place() and POSE.kind == "xpu")
    answer(core.Place, "is_custom_place", lambda place: False)
    answer(core.Place, "gpu_device_id", lambda place: place.custom_device_id())
    answer(core.Place, "xpu_device_id", lambda place: place.custom_device_id())
    answer(paddle.device.cuda, "get_device_capability", lambda place: _require_cuda(place) or POSE.capability)
    answer(paddle.device.cuda, "get_device_name", lambda place: _require_cuda(place) or POSE.name)
