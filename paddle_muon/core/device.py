"""The device that some tensors are on, and what it can do. That is asked of the device, not read from its name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory


class Device:
    """The CPU or one card. There is one object for each, so `is` compares them. Get it from `of` or `default`."""

    def __init__(self, name: str, place: Any) -> None:
        self.name = name
        """As `paddle.set_device` takes it, such as "cpu" or "gpu:1"."""
        self.place = place
        self.is_cpu = name == "cpu"
        self.is_cuda = isinstance(place, paddle.CUDAPlace)

    def __deepcopy__(self, memo: Any) -> Device:
        return self

    @staticmethod
    def of(tensor: Tensor) -> Device:
        """Pinned memory counts as the CPU's."""
        return _device_at(tensor.place)

    @staticmethod
    def default() -> Device:
        """Where Paddle makes new tensors."""
        return _device_at(memory.default_place())

    @staticmethod
    def named(name: str) -> Device:
        """A CUDA card, such as "gpu:1"."""
        return _device_at(memory.generic_place(paddle.CUDAPlace(int(name.removeprefix("gpu:")))))

    @contextlib.contextmanager
    def plain_arithmetic(self) -> Iterator[None]:
        """New tensors and kernels go to this device, whatever the default is, with no autograd, AMP or TF32."""
        with paddle.no_grad(), memory.place_guard(self.place), kernels.exact_precision():
            yield

    def has_kernel(self, name: str, dtype: str) -> bool:
        """Trying the operator would not tell: Paddle silently runs a kernel that a card lacks on the CPU."""
        backends = kernels.kernel_backends(name, dtype)
        if self.is_cpu:
            return "CPU" in backends
        return bool(backends - {"CPU", "ONEDNN", "MKLDNN"})

    @functools.cached_property
    def capability(self) -> tuple[int, int]:
        """A CUDA card's compute capability."""
        return paddle.device.cuda.get_device_capability(self.place)

    @functools.cached_property
    def product_dtypes(self) -> tuple[str, ...]:
        """The dtypes that it can multiply matrices in, the default first.

        fp16 leads where it is fast: it matches bf16 for speed, and is safe for the Gram method too.
        """
        if self.is_cpu:
            return ("float32",)
        dtypes = ["float16", "float32", "bfloat16"]
        # One build has the kernels of every generation of card.
        if self.is_cuda and self.capability < (7, 0):
            dtypes = ["float32", "float16"]
        elif self.is_cuda and self.capability < (8, 0):
            dtypes = ["float16", "float32"]
        return tuple(dtype for dtype in dtypes if dtype == "float32" or self._multiplies_well(dtype))

    def _multiplies_well(self, dtype: str) -> bool:
        """Whether a long sum comes out right. It does not if the sum itself is kept in half precision."""
        if not self.has_kernel("matmul", dtype):
            return False
        with self.plain_arithmetic():
            x = paddle.full([16, 4096], 0.3, "float32").astype(dtype)
            product = paddle.matmul(x, x, transpose_y=True).astype("float32").numpy()
            return np.allclose(product, 4096 * x.astype("float32").numpy()[0, 0] ** 2, rtol=0.01)

    @functools.cached_property
    def adamw_rate_dtype(self) -> str:
        """The dtype in which Paddle's AdamW kernel takes its rate: float32 up to Paddle 3.3.1, and float64 later."""
        problems = []
        for dtype in ("float32", "float64"):
            with self.plain_arithmetic():
                weight, first, second = (paddle.zeros([1], "float32") for _ in range(3))
                try:
                    rate, betas = paddle.full([1], 0.25, dtype), (0.5, 0.5)
                    kernels.fused_adamw(weight, weight + 1, (first, second, None), betas, betas, 1e-8, rate, 0.0)
                except (ValueError, TypeError, RuntimeError, OSError) as error:
                    problems.append(f"with a {dtype} rate, {error}")
                    continue
                if abs(weight.item() + 0.25) < 1e-3:
                    return dtype
                problems.append(f"with a {dtype} rate, a step of -0.25 came out as {weight.item()}")
        raise RuntimeError(
            f"Paddle's AdamW kernel does not work on {self.name}: {'; '.join(problems)}. "
            f"Check that the device's plug-in was built for Paddle {paddle.__version__}."
        )

    @functools.cached_property
    def rounds_to_nearest(self) -> bool:
        """Whether its cast to bfloat16 does, instead of cutting bits off."""
        with self.plain_arithmetic():
            return paddle.full([1], 1.006, "float32").astype("bfloat16").astype("float32").item() > 1

    @functools.cached_property
    def sums_wrap(self) -> bool:
        """Whether a sum of int32 that overflows wraps round. One that saturates would be no checksum."""
        with self.plain_arithmetic():
            return paddle.full([2, 1], 3 << 29, "int32").sum(0, "int32").item() == -(1 << 30)

    def host_zeros(self, length: int, dtype: str) -> Tensor:
        """In the host memory that it copies to and from fastest: pinned, where Paddle has that for it."""
        if self.is_cuda:
            return memory.cuda_pinned_zeros(length, dtype)
        zeros = np.zeros(length, memory.numpy_dtype(dtype))
        if isinstance(self.place, paddle.XPUPlace) and hasattr(paddle, "XPUPinnedPlace"):
            return paddle.to_tensor(zeros, place=paddle.XPUPinnedPlace())
        return paddle.to_tensor(zeros, place=paddle.CPUPlace())

    def new_event(self, *, timed: bool = False) -> Any:
        with self.plain_arithmetic():
            paddle.empty([1])  # An event belongs to the current card, and only an operator makes a card current.
            return paddle.device.Event(enable_timing=timed)

    def timing_events(self) -> tuple[Any, Any] | None:
        """Two events that can tell the device's time between them. Only CUDA's can, and not in every Paddle."""
        if self.is_cuda:
            start, end = self.new_event(timed=True), self.new_event(timed=True)
            if hasattr(start.event_base, "elapsed_time"):
                return start, end
        return None

    def fetch(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is here, else a copy that is."""
        return memory.moved(tensor, self.place)


_DEVICES: dict[str, Device] = {}


def _device_at(place: Any) -> Device:
    key = str(place)
    if key not in _DEVICES:
        if place.is_gpu_place():
            found = Device(f"gpu:{place.gpu_device_id()}", paddle.CUDAPlace(place.gpu_device_id()))
        elif place.is_xpu_place():
            found = Device(f"xpu:{place.xpu_device_id()}", paddle.XPUPlace(place.xpu_device_id()))
        elif place.is_custom_place():
            kind, number = place.custom_device_type(), place.custom_device_id()
            found = Device(f"{kind}:{number}", paddle.CustomPlace(kind, number))
        else:
            found = Device("cpu", paddle.CPUPlace())
        _DEVICES[key] = _DEVICES.setdefault(found.name, found)
    return _DEVICES[key]


def common_device(params: Mapping[str, Tensor]) -> Device:
    """The one device of these named parameters. Those with no memory yet will get it on the default device."""
    examples: dict[Device, str] = {}
    for name, param in params.items():
        if memory.has_memory(param):
            examples.setdefault(Device.of(param), name)
    if len(examples) > 1:
        (first, name), (second, other) = list(examples.items())[:2]
        raise ValueError(
            f"{name} is on {first.name}, but {other} is on {second.name}. One Muon updates the parameters of one "
            "device: move the model with model.to(device), or build an optimizer for each device."
        )
    return next(iter(examples), Device.default())
