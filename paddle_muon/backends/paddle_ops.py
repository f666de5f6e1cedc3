"""The primitives in Paddle's own operators, on any device. Nothing here waits for the device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..core.device import Device
from ..core.layout import BlockView
from .base import TINY, AdamCoefficients, Backend, BlockOperands, Coefficient, Operands, is_per_block

_CHECKSUM_WIDTHS = 1019, 1021  # Primes, so that the rows of no matrix line up with those of both grids.


def read_blocks(vector: Tensor, view: BlockView) -> Tensor:
    """As fp32 [blocks, rows, cols]. It is the vector's own memory where that is possible, and a copy otherwise.

    It is contiguous, since elementwise GPU kernels are wrong on some strided views in Paddle 3.2.2 to 3.3.1.
    """
    return memory.fp32(memory.shaped(memory.strided(vector, view.offset, view.dims).contiguous(), view.shape))


def write_blocks(vector: Tensor, view: BlockView, blocks: Tensor) -> None:
    target = memory.strided(vector, view.offset, view.dims)
    paddle.assign(memory.shaped(blocks, target.shape), target)


@contextlib.contextmanager
def _editing(vector: Tensor, view: BlockView) -> Iterator[Tensor]:
    """The blocks of an fp32 vector, to change in place. If they had to be copied out, they are copied back."""
    blocks = read_blocks(vector, view)
    yield blocks
    if not memory.share_memory(blocks, vector):
        write_blocks(vector, view, blocks)


def _with_own_blocks(parts: Sequence[BlockOperands], *values: Any) -> Iterator[tuple[Any, ...]]:
    """Each part, followed by its share of those of `values` that have an entry for each block."""
    start = 0
    for operands, view in parts:
        stop = start + view.shape[0]
        yield operands, view, *(x[start:stop] if len(parts) > 1 and is_per_block(x) else x for x in values)
        start = stop


def block_norms(x: Tensor, order: float) -> Tensor:
    """In one pass, with no temporary."""
    return memory.shaped(
        kernels.row_norms(memory.shaped(x, [x.shape[0], x.shape[1] * x.shape[2]]), order), [x.shape[0], 1, 1]
    )


def _multiply_in_place(x: Tensor, factor: Coefficient) -> Tensor:
    return x.multiply_(factor) if isinstance(factor, Tensor) else x.scale_(factor)


def adamw(operands: Operands, c: AdamCoefficients, keep: float, rate: float, grad_scale: Any) -> None:
    """`Backend.adamw` in Paddle's own kernel, which takes one pass on any device."""
    grad = memory.fp32(operands.grad)
    if rate == 0 and keep != 1:
        operands.weight.scale_(keep)
    kernels.fused_adamw(
        operands.weight,
        grad if grad_scale is None else grad * grad_scale,
        (operands.moment1, operands.moment2, operands.moment2_max),
        (c.beta1, c.beta2),
        (c.beta1_pow, c.beta2_pow),
        c.epsilon,
        paddle.full([1], rate, Device.of(grad).adamw_rate_dtype),
        (1 - keep) / rate if rate else 0.0,
    )


class PaddleBackend(Backend):
    name = "paddle"

    def __init__(self) -> None:
        """It is for the default device."""
        device = Device.default()
        self.product_dtypes = device.product_dtypes
        self._without_baddbmm = {
            getattr(paddle, dtype) for dtype in self.product_dtypes if not device.has_kernel("baddbmm", dtype)
        }
        self._sums_wrap = device.sums_wrap
        self._has_momentum, self._has_sgd = (device.has_kernel(name, "float32") for name in ("momentum", "sgd"))

    def per_block(self, values: Any) -> Tensor:
        return paddle.assign(values.astype(np.float32).reshape(-1, 1, 1))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == getattr(paddle, dtype) else x.astype(dtype)

    def sum(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.sum(list(axes), keepdim=True)

    def at_least(self, x: Tensor, floor: float) -> Tensor:
        return paddle.maximum(x, paddle.full([], floor, x.dtype))

    def at_most(self, x: Tensor, ceiling: float) -> Tensor:
        return paddle.minimum(x, paddle.full([], ceiling, x.dtype))

    def norms(self, x: Tensor) -> Tensor:
        return block_norms(x, 2.0)

    def safe_norms(self, x: Tensor) -> Tensor:
        largest = self.at_least(block_norms(x, math.inf), TINY)
        return block_norms(x / largest, 2.0) * largest

    def scaled(self, x: Tensor, factors: Tensor, dtype: str) -> Tensor:
        return self.cast(x.multiply_(factors), dtype)

    def joined(self, arrays: Sequence[Tensor]) -> Tensor:
        return memory.joined(arrays)

    def normalize(self, x: Tensor, dtype: str, norms: Any = None, mask: Tensor | None = None) -> Tensor:
        # Dividing by the largest entry first keeps the squares inside fp32's range.
        blocks, rows, cols = x.divide_(self.at_least(block_norms(x, math.inf), TINY)).shape
        # In two stages, since a long fp32 sum drifts.
        vectors = kernels.row_norms(memory.shaped(x, [blocks * min(rows, cols), max(rows, cols)]), 2.0)
        norms = block_norms(memory.shaped(vectors, [blocks, min(rows, cols), 1]), 2.0)
        scales = self.at_least(norms, TINY).reciprocal()
        return self.cast(x.multiply_(scales if mask is None else scales * mask), dtype)

    def gram(self, x: Tensor) -> Tensor:
        tall = x.shape[1] > x.shape[2]
        return paddle.matmul(x, x, transpose_x=tall, transpose_y=not tall)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float, c: Tensor, beta: float) -> Tensor:
        """It needs no symmetry: only that C is one factor, and the other is square."""
        if a.dtype not in self._without_baddbmm:
            return paddle.baddbmm(c, a, b, beta=beta, alpha=alpha)
        if a.dtype == paddle.float32 or abs(beta) >= 1000 * abs(alpha):
            return paddle.matmul(a, b).scale_(alpha).add_(c * beta)
        # The two terms nearly cancel, so rounding A B to half precision first would upset the Gram method. Instead
        # beta joins the square factor's diagonal, and what that loses to rounding is added back afterwards.
        square = a if c is b else b
        exact = square.astype("float32").add_(paddle.eye(square.shape[1], dtype="float32") * (beta / alpha))
        rounded = exact.astype(a.dtype)
        lost = self.sum(exact - rounded.astype("float32"), (2,) if c is b else (1,))
        product = paddle.matmul(rounded, b) if c is b else paddle.matmul(a, rounded)
        return product.astype("float32").add_(c.astype("float32") * lost).scale_(alpha).astype(a.dtype)

    def apply(self, q: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
        a, b = (x, q) if x.shape[1] > x.shape[2] else (q, x)
        return self.symmetric(a, b, 1.0, x, beta) if beta else paddle.matmul(a, b)

    def add_identity(self, z: Tensor, value: float) -> Tensor:
        return z + self.cast(paddle.eye(z.shape[1], dtype="float32") * value, memory.dtype_name(z.dtype))

    def polynomial(self, r: Tensor, function: Callable[[Any], Any]) -> Tensor:
        # In fp32 the solver blurs eigenvalues below 5e-7 of the largest, and the iteration tells those apart.
        values, vectors = paddle.linalg.eigh(self.cast(r, "float64"))
        roots = self.at_least(function(self.at_least(values, 0.0)), 0.0) ** 0.5
        scaled = (vectors * roots.unsqueeze(1)).astype(r.dtype)
        return paddle.matmul(scaled, scaled, transpose_y=True)

    def solve_lower(self, g: Tensor, x: Tensor, floor: float) -> Tensor:
        diagonal = self.at_least(g, floor) * paddle.eye(g.shape[1], dtype="float32")
        lower = paddle.tril(g, -1) + diagonal
        if x.shape[1] <= x.shape[2]:
            return paddle.linalg.triangular_solve(lower, x, upper=False)
        solved = paddle.linalg.triangular_solve(lower, x.transpose([0, 2, 1]), upper=False)
        return solved.transpose([0, 2, 1]).contiguous()

    def directions(
        self, parts: Sequence[BlockOperands], momentum: Coefficient, nesterov: bool, grad_scale: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        blocks, largest, fresh_share = [], [], 1 - momentum if grad_scale is None else grad_scale * (1 - momentum)
        for operands, view, kept, added in _with_own_blocks(parts, momentum, fresh_share):
            grad = read_blocks(operands.grad, view)
            largest.append(block_norms(grad, math.inf))
            fresh = grad * added
            del grad
            with _editing(operands.moment1, view) as moment:
                if nesterov and self._has_momentum and not isinstance(kept, Tensor):
                    kernels.advance_and_look_ahead(moment, fresh, kept)
                    blocks.append(fresh)
                else:
                    _multiply_in_place(moment, kept).add_(fresh)
                    blocks.append(fresh.add_(moment * kept) if nesterov else moment.clone())
        return memory.joined(blocks), None, memory.joined(largest)

    def weights(self, parts: Sequence[BlockOperands]) -> Tensor:
        return memory.joined([read_blocks(operands.weight, view) for operands, view in parts])

    def descend(self, parts: Sequence[BlockOperands], update: Tensor, keep: Coefficient, rate: Coefficient) -> None:
        for operands, view, kept, taken, step in _with_own_blocks(parts, keep, rate, self.cast(update, "float32")):
            with _editing(operands.weight, view) as weight:
                if isinstance(kept, Tensor) or kept != 1:
                    _multiply_in_place(weight, kept)
                if self._has_sgd and not isinstance(taken, Tensor):
                    kernels.subtract_multiple(weight, step, taken)
                else:
                    weight.add_(_multiply_in_place(step, -taken))

    def adamw(
        self, operands: Operands, coefficients: AdamCoefficients, keep: float, rate: float, grad_scale: Any
    ) -> None:
        adamw(operands, coefficients, keep, rate, grad_scale)

    def squared_norm(self, tensors: Iterable[Tensor]) -> Tensor:
        return paddle.concat([kernels.squared_norm(memory.fp32(x)) for x in tensors]).sum(keepdim=True)

    def checksum(self, tensors: Sequence[Tensor]) -> Tensor:
        """The column sums of their bits, laid out in two grids. What cancels in one shows in the other."""
        vector = memory.joined(tensors)
        if vector.data_ptr() % 4:  # It is read as integers of 4 bytes.
            vector = vector.clone()
        length = vector.shape[0]
        dtype = "int32" if self._sums_wrap else "int64"  # To sum into a wider dtype, CUDA first casts the input.
        # A grid is the weights' own memory. Only what is left after its last whole row is copied.
        stops = {width: length - length % (2 * width) for width in _CHECKSUM_WIDTHS}
        rest = [memory.span(vector, min(stops.values()), length)] if min(stops.values()) < length else []
        sums = [memory.bits(paddle.concat([*rest, paddle.zeros([2 - length % 2], vector.dtype)])).astype(dtype)]
        for width, stop in stops.items() if all(stops.values()) else ():
            sums.append(memory.bits(memory.span(vector, 0, stop)).reshape([-1, width]).sum(0, dtype))
        return paddle.concat(sums).astype("int64")
