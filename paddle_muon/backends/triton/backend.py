"""The adapter that gives the kernels Paddle's tensors, device and stream."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle import kernels, memory
from ...core.device import Device
from ...core.layout import Layout, slice_view
from ..base import BlockOperands, Coefficient
from ..paddle_ops import PaddleBackend
from .agreement import SAMPLE, Disagreement, compare_cells, compare_passes, compare_products, compare_state_passes
from .framework import RATES
from .launch import interpreting
from .primitives import Primitives
from .trial import describe

_MEASURED_TOGETHER = 1 << 26  # Elements. The caller may be making copies one by one.


class _Paddle:
    """Paddle as a `Framework`, on one device."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.empty(list(shape), dtype)

    def integers(self, values: np.ndarray) -> Tensor:
        return kernels.integers(values)

    def dtype(self, x: Tensor) -> str:
        return memory.dtype_name(x.dtype)

    def device(self) -> int:
        return int(self._device.name.partition(":")[2] or 0)

    def capability(self, device: int) -> tuple[int, int]:
        if self._device.is_cpu:  # The interpreter follows Hopper's path, which has the other for unaligned rows.
            return 9, 0
        return self._device.capability

    def stream(self, device: int) -> int:
        return paddle.device.current_stream(self._device.place).stream_base.cuda_stream

    def synchronize(self) -> None:
        paddle.device.current_stream(self._device.place).synchronize()


def _root_of_sums(squares: Tensor) -> Tensor:
    """From [blocks, tiles] to fp32 [blocks, 1, 1]."""
    return memory.shaped(memory.fp32(squares.sum(1).sqrt()), [squares.shape[0], 1, 1])


class TritonBackend(PaddleBackend):
    name = "triton"
    rates = RATES
    join_below = 2**16
    converts = True

    def __init__(self) -> None:
        """It is for the default device."""
        super().__init__()
        if interpreting():
            # The interpreter's bf16 product is wrong.
            self.product_dtypes = ("float32", "float16")
        self._plain = PaddleBackend()
        self._fused = Primitives(_Paddle(Device.default()), self._plain)
        self.state_passes = self._fused.state
        self._agreed: set[Hashable] = set()

    def __deepcopy__(self, memo: Any) -> TritonBackend:
        return self

    def problem_with(self, layout: Layout, weight_dtype: str, dtype: str, slice_length: int = 0) -> str | None:
        views = [slice_view(slice_length)] if slice_length else layout.views
        comparisons: list[tuple[Any, ...]] = [
            (view.shape[1:], compare_passes, view, weight_dtype, dtype) for view in views
        ]
        comparisons += [(shape, compare_products, shape, dtype) for shape in layout.unit_blocks()]
        if slice_length:
            width = layout.cell_width(slice_length)
            comparisons.append(((1, width), compare_cells, width, dtype))
        comparisons.append((SAMPLE, compare_state_passes))
        return next(filter(None, (self._compare(*each) for each in comparisons)), None)

    def _compare(self, shape: tuple[int, int], comparison: Callable[..., None], *arguments: Any) -> str | None:
        if arguments in self._agreed:
            return None
        blocks = "blocks of {} x {}".format(*shape)
        try:
            comparison(self._fused, self._plain, *arguments)
        except Disagreement as primitive:
            return f"The kernel for {primitive} disagrees with Paddle's operators on {blocks}."
        except Exception as error:
            return f"The kernels failed on {blocks}, with {describe(error)}"
        self._agreed.add(arguments)
        return None

    def normalize(self, x: Tensor, dtype: str, norms: Any = None, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return self._fused.normalize(x, dtype, norms)
        if norms is None:
            return super().normalize(x, dtype, None, mask)
        # The kernel divides by the root of these squares, and in fp32 the reciprocal of this one's is zero.
        huge = paddle.full([], 1e200, "float64")
        return self._fused.normalize(x, dtype, norms + (1 - mask).astype("float64")[:, 0] * huge)

    def safe_norms(self, x: Tensor) -> Tensor:
        return _root_of_sums(self._fused.squares(x))

    def scaled(self, x: Tensor, factors: Tensor, dtype: str) -> Tensor:
        return self._fused.scaled(x, factors, dtype)

    def scatter(self, x: Tensor, targets: Sequence[Tensor]) -> None:
        self._fused.state.scatter(x.contiguous(), targets)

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
        u, squares, grad_squares = self._fused.directions(parts, momentum, nesterov, grad_scale)
        return u, squares, _root_of_sums(grad_squares)

    def norms_after_directions(
        self, parts: Sequence[BlockOperands], x: Tensor, hint: Any, active: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return _root_of_sums(hint), active

    def overlaps(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        products, squares = self._fused.overlaps(x, update)
        return memory.shaped(products.sum(1), [x.shape[0], 1, 1]), _root_of_sums(squares)

    def descend(self, parts: Sequence[BlockOperands], update: Tensor, keep: Coefficient, rate: Coefficient) -> None:
        self._fused.descend(parts, update, keep, rate)

    def squared_norm(self, tensors: Iterable[Tensor]) -> Tensor:
        sums, held, elements = [], [], 0
        for tensor in tensors:
            held.append(tensor)
            elements += tensor.shape[0]
            if elements >= _MEASURED_TOGETHER:
                sums += self._fused.state.squares(held)
                held, elements = [], 0
        return memory.fp32(memory.joined(sums + self._fused.state.squares(held)).sum(keepdim=True))

    def checksum(self, tensors: Sequence[Tensor]) -> Tensor:
        return memory.joined(self._fused.state.checksums(tensors)).sum(keepdim=True)
