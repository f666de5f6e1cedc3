"""Pinned host memory and its cap, after three files in paddle/phi/core/memory/allocation/.

Past the cap, CUDA's allocator only logs, and gives a null pointer (system_allocator.cc, naive_best_fit_allocator.cc).
Writing through that pointer, or freeing it, ends the process. XPU's allocator raises (xpu_pinned_allocator.cc).
"""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from .asking import POSE, answer, answer_attribute, answer_property

_Type = core.VarDesc.VarType
_DTYPES = {_Type.FP32: "float32", _Type.BF16: "uint16", _Type.INT8: "int8", _Type.INT16: "int16"}
_allocations: dict[int, int] = {}
"""Each one's bytes, by its address."""


class CUDAPinnedPlace(paddle.CPUPlace):
    pass


class XPUPinnedPlace(paddle.CPUPlace):
    pass


class _ReportedPlace(core.Place):
    """What a pinned tensor's `place` is."""

    def __init__(self) -> None:
        super().__init__()
        self.set_place(paddle.CPUPlace())

    def is_cpu_place(self) -> bool:
        return False

    def is_cuda_pinned_place(self) -> bool:
        return POSE.kind == "cuda"

    def is_xpu_pinned_place(self) -> bool:
        return POSE.kind == "xpu"

    def __str__(self) -> str:
        return "Place(gpu_pinned)" if POSE.kind == "cuda" else "Place(xpu_pinned)"


def used_bytes() -> int:
    return sum(_allocations.values())


def _crash(why: str) -> None:
    print(f"simulated device: {why}", file=sys.stderr, flush=True)
    os.abort()


def _allocate(memory: Any, shape: list[int], dtype: Any) -> int:
    """Gives a `DenseTensor` pinned memory that nothing has written, and returns its address, or else zero."""
    # One element more tells this allocation from a CPU tensor over the same memory.
    array = np.empty(int(np.prod(shape)) + 1, dtype)
    if used_bytes() + array.nbytes > POSE.pinned_bytes:
        return 0
    array.view(np.uint8).fill(0xFF)
    _allocations[array.ctypes.data] = array.nbytes
    weakref.finalize(array, _allocations.pop, array.ctypes.data)
    memory.set(array, paddle.CPUPlace(), True)
    memory._set_dims(shape)
    return array.ctypes.data


def _mutable_data(memory: Any, place: Any, dtype: Any) -> int:
    if not isinstance(place, CUDAPinnedPlace):  # paddle/fluid/pybind/tensor.cc has no overload for XPU's.
        raise TypeError("_mutable_data(): incompatible function arguments.")
    address = _allocate(memory, memory.shape(), _DTYPES[dtype])
    if not address:
        weakref.finalize(memory, _crash, "a null pointer to pinned memory was freed.").atexit = False
    return address


def pinned_tensor(array: np.ndarray) -> paddle.Tensor:
    memory, tensor = core.DenseTensor(), paddle.to_tensor([0.0], place=paddle.CPUPlace())
    address = _allocate(memory, list(array.shape), array.dtype)
    if not address and POSE.kind == "xpu":
        raise OSError("(External) XPU Error: cudaHostAlloc is out of memory.")
    if not address:
        _crash("a null pointer to pinned memory was written through.")
    tensor.get_tensor()._share_data_with(memory)
    ctypes.memmove(address, array.tobytes(), array.nbytes)
    return tensor


def _to_tensor(data: Any, *arguments: Any, **options: Any) -> paddle.Tensor:
    if isinstance(options.get("place"), (CUDAPinnedPlace, XPUPinnedPlace)):
        return pinned_tensor(data)
    return paddle.to_tensor(data, *arguments, **options)


def _place_of(tensor: paddle.Tensor, place: Any) -> Any:
    if not (_allocations and place.is_cpu_place() and tensor.is_dense() and tensor._is_initialized()):
        return place
    is_pinned = _allocations.get(tensor.data_ptr() - tensor._offset()) == tensor._holder_size()
    return _ReportedPlace() if is_pinned else place


def install() -> None:
    answer_attribute(paddle, "CUDAPinnedPlace", CUDAPinnedPlace)
    answer_attribute(paddle, "XPUPinnedPlace", XPUPinnedPlace)
    answer(core.DenseTensor, "_mutable_data", _mutable_data)
    answer(paddle, "to_tensor", _to_tensor)
    answer_property(paddle.Tensor, "place", _place_of)
