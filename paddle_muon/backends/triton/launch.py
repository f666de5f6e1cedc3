"""Launches kernels on any framework's memory, device and stream, without PyTorch."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from ...core.layout import Dims, compact
from ..base import Array
from .framework import Framework

_DTYPES = {name: getattr(tl, name) for name in ("float16", "bfloat16", "float32", "float64", "int8", "int16", "int64")}

RUN = 2048
"""Elements for each program of a pass over memory. Those work in place and run at its speed, so they are not tuned."""


def runs(size: int) -> int:
    return -(-size // RUN)


def axis(dims: Dims) -> Dims:
    """Kernels never read the outermost size. Dropping it lets views of any length share a compilation."""
    (_, stride), *inner = compact(dims) or ((1, 0),)
    return ((0, stride), *inner)


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


class Pointer:
    """All that Triton reads of a tensor. It keeps `array` alive."""

    __slots__ = ("address", "array", "dtype")

    def __init__(self, array: Array, dtype: tl.dtype, offset: int) -> None:
        self.array = array
        self.dtype = dtype
        self.address: int = array.data_ptr() + offset * dtype.itemsize

    def data_ptr(self) -> int:
        return self.address


class _HostPointer(Pointer):
    """The interpreter copies arguments to the host and back by PyTorch's storage API. These are there."""

    def _itself(self, *args: object, **kwargs: object) -> _HostPointer:
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself


class _Driver(CudaDriver):
    """Triton's own driver takes PyTorch's device and stream or, without PyTorch, the default stream."""

    def __init__(self, framework: Framework) -> None:
        # The parent's constructor imports PyTorch.
        self.utils = CudaUtils()
        self.launcher_cls = CudaLauncher
        self.get_current_device = framework.device
        self.get_current_stream = framework.stream
        self.get_device_capability = framework.capability


class Launcher:
    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self._driver: _Driver | None = None
        self._pointer: type[Pointer] = _HostPointer
        if not interpreting():
            self._driver, self._pointer = _Driver(framework), Pointer

    def pointer(self, array: Array | None, offset: int = 0) -> Pointer | None:
        """The address of element `offset` of a contiguous array."""
        if array is None:
            return None
        return self._pointer(array, _DTYPES[self.framework.dtype(array)], offset)

    def __call__(self, kernel: Any, programs: int, *args: object, **options: object) -> None:
        # Other users of Triton in this process keep their driver. Reading `active` would create one.
        drivers = triton.runtime.driver
        previous = drivers._active
        drivers.set_active(self._driver)
        try:
            kernel[(programs,)](*args, **options)
        finally:
            drivers.set_active(previous)
