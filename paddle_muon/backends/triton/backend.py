"""The adapter that gives the kernels Paddle's tensors, device and stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ... import internals
from ...device import Device
from ..base import BlockOperands, Coefficient
from ..paddle_ops import PaddleBackend, largest_gradients
from .agreement import require_agreement
from .framework import RATES

_WAY_OUT = 'or use backend="paddle".'


class _Paddle:
    """Paddle as a `Framework`."""

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.empty(list(shape), dtype)

    def dtype(self, x: Tensor) -> str:
        return internals.dtype_name(x.dtype)

    def device(self) -> int:
        return int(paddle.get_device().partition(":")[2] or 0)

    def capability(self, device: int) -> tuple[int, int]:
        # The interpreter follows Hopper's path, which also covers the other wherever rows are unaligned.
        return (9, 0) if Device.default().is_cpu else paddle.device.cuda.get_device_capability(device)

    def stream(self, device: int) -> int:
        return paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream

    def synchronize(self) -> None:
        paddle.device.synchronize()


def _require_device(interpreting: bool) -> None:
    device = paddle.get_device()
    if interpreting:
        if not Device.default().is_cpu:
            raise RuntimeError(
                f"TRITON_INTERPRET=1 runs kernels on the CPU, but Paddle's device is {device}. Unset it, {_WAY_OUT}"
            )
    elif not device.startswith("gpu") or paddle.is_compiled_with_rocm():
        raise RuntimeError(
            f'backend="triton" needs a CUDA device, but Paddle\'s device is {device}. '
            f'Install paddlepaddle-gpu and call paddle.set_device("gpu"), {_WAY_OUT}'
        )
    elif (capability := tuple(paddle.device.cuda.get_device_capability())) < (8, 0):
        raise RuntimeError(
            f'backend="triton" needs compute capability 8.0 or later, but {device} has '
            f"{capability[0]}.{capability[1]}. Use a newer card, {_WAY_OUT}"
        )


class TritonBackend(PaddleBackend):
    name = "triton"
    rates = RATES
    join_below = 2**16
    converts = True

    def __init__(self) -> None:
        try:
            from .launch import interpreting
            from .primitives import Primitives
        except ImportError as error:
            raise ImportError(
                f'backend="triton" needs Triton 3.6 or later ({error}). Run pip install ".[triton]", {_WAY_OUT}'
            ) from error
        _require_device(interpreting())
        super().__init__()
        if interpreting():
            # The interpreter's bf16 product is wrong.
            self.product_dtypes = ("float32", "float16")
        self._kernels = Primitives(_Paddle(), PaddleBackend())
        self._agreed = False

    @property
    def _fused(self) -> Any:
        """The kernels. Checking waits for first use, so that constructing an optimizer compiles nothing."""
        if not self._agreed:
            require_agreement(self._kernels, PaddleBackend(), self.product_dtypes[0])
            self._agreed = True
        return self._kernels

    def measure(self, x: Tensor, hint: Any) -> tuple[Tensor, Any]:
        """The hint is from `directions`, whose kernel has added up the squares already."""
        return internals.shaped(hint.sum(1).sqrt().astype("float32"), [x.shape[0], 1, 1]), hint

    def normalize(self, x: Tensor, dtype: str, norms: Any = None, fade: Tensor | None = None) -> Tensor:
        if fade is None:
            return self._fused.normalize(x, dtype, norms)
        if norms is None:
            return super().normalize(x, dtype, super().measure(x, None)[1], fade)
        # The kernel divides by the root of these squares, so that is where the factor goes.
        return self._fused.normalize(x, dtype, norms / self.at_least(fade, 1e-30).astype("float64")[:, 0] ** 2)

    def gram(self, x: Tensor) -> Tensor:
        return self._fused.gram(x)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float, c: Tensor, beta: float) -> Tensor:
        return self._fused.symmetric(a, b, alpha, c, beta)

    def apply(self, q: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
        return self._fused.apply(q, x, beta)

    def add_identity(self, z: Tensor, value: float) -> Tensor:
        return self._fused.add_identity(z, value)

    def directions(
        self, parts: Sequence[BlockOperands], momentum: Coefficient, nesterov: bool, grad_scale: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        u, norms = self._fused.directions(parts, momentum, nesterov, grad_scale)
        return u, norms, largest_gradients(parts)

    def descend(self, parts: Sequence[BlockOperands], update: Tensor, keep: Coefficient, rate: Coefficient) -> None:
        self._fused.descend(parts, update, keep, rate)
