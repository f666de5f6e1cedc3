"""The primitives in Paddle's own operators, on any device. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import internals
from ..layout import Stack
from .base import TINY, AdamCoefficients, Backend, Operands, Part


def _product_dtypes() -> tuple[str, ...]:
    """fp16 leads where there are tensor cores: it is as fast as bf16, and safe for the Gram method too."""
    if not paddle.get_device().startswith("gpu"):
        return ("float32",) if internals.on_cpu() else ("float32", "float16", "bfloat16")
    major, _ = paddle.device.cuda.get_device_capability()
    if major < 7:
        return ("float32", "float16")
    return ("float16", "float32", "bfloat16") if major >= 8 else ("float16", "float32")


def _view(vector: Tensor, stack: Stack) -> Tensor:
    # Make one for each use: Paddle's contiguous() turns the view itself into a copy, losing later writes.
    return internals.strided(vector, stack.offset, stack.dims)


def _stacked(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else paddle.concat(blocks)


def adamw(operands: Operands, c: AdamCoefficients, keep: float, rate: float, grad_scale: Any) -> None:
    """`Backend.adamw` in Paddle's own kernel, which takes one pass on any device."""
    grad = internals.fp32(operands.grad)
    if rate == 0 and keep != 1:
        operands.weight.scale_(keep)
    internals.fused_adamw(
        operands.weight,
        grad if grad_scale is None else grad * grad_scale,
        (operands.moment1, operands.moment2),
        (c.beta1, c.beta2),
        (c.beta1_pow, c.beta2_pow),
        c.epsilon,
        rate,
        (1 - keep) / rate if rate else 0.0,
    )


class PaddleBackend(Backend):
    name = "paddle"

    def __init__(self) -> None:
        self.product_dtypes = _product_dtypes()

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == getattr(paddle, dtype) else x.astype(dtype)

    def sum(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.sum(list(axes), keepdim=True)

    def at_least(self, x: Tensor, floor: float) -> Tensor:
        return paddle.maximum(x, paddle.full([], floor, x.dtype))

    def normalize(self, x: Tensor, dtype: str, norms: Any = None) -> Tensor:
        # Dividing by the largest entry first keeps the squares inside fp32's range.
        x.divide_(self.at_least(x.abs().max([1, 2], keepdim=True), TINY))
        x.multiply_(self.at_least(self.sum(self.sum(x * x, (2,)), (1,)), TINY).rsqrt())
        return self.cast(x, dtype)

    def gram(self, x: Tensor) -> Tensor:
        tall = x.shape[1] > x.shape[2]
        return paddle.matmul(x, x, transpose_x=tall, transpose_y=not tall)

    def symmetric(self, a: Tensor, b: Tensor, alpha: float, c: Tensor, beta: float) -> Tensor:
        return paddle.baddbmm(c, a, b, beta=beta, alpha=alpha)

    def apply(self, q: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
        a, b = (x, q) if x.shape[1] > x.shape[2] else (q, x)
        return paddle.baddbmm(x, a, b, beta=beta) if beta else paddle.matmul(a, b)

    def add_identity(self, z: Tensor, value: float) -> Tensor:
        return z + self.cast(paddle.eye(z.shape[1], dtype="float32") * value, internals.dtype_name(z.dtype))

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

    def directions(self, parts: Sequence[Part], momentum: float, nesterov: bool, grad_scale: Any) -> tuple[Tensor, Any]:
        blocks = []
        for operands, stack in parts:
            grad, moment = _view(operands.grad, stack), _view(operands.moment1, stack)
            fresh = grad * (1 - momentum if grad_scale is None else grad_scale * (1 - momentum))
            advanced = (moment * momentum).add_(fresh)
            paddle.assign(advanced, _view(operands.moment1, stack))
            blocks.append((advanced.scale_(momentum).add_(fresh) if nesterov else advanced).reshape(stack.shape))
        return _stacked(blocks), None

    def weights(self, parts: Sequence[Part]) -> Tensor:
        return _stacked([_view(ops.weight, stack).contiguous().reshape(stack.shape) for ops, stack in parts])

    def descend(self, parts: Sequence[Part], update: Tensor, keep: float, rate: float) -> None:
        start, steps = 0, self.cast(update, "float32").reshape([-1]).scale_(-rate)
        for operands, stack in parts:
            kept = _view(operands.weight, stack) * keep
            kept.add_(internals.span(steps, start, start + stack.size).reshape(kept.shape))
            paddle.assign(kept, _view(operands.weight, stack))
            start += stack.size

    def adamw(
        self, operands: Operands, coefficients: AdamCoefficients, keep: float, rate: float, grad_scale: Any
    ) -> None:
        adamw(operands, coefficients, keep, rate, grad_scale)

    def squared_norm(self, tensors: Iterable[Tensor]) -> Tensor:
        return paddle.concat([internals.squared_norm(internals.fp32(x)) for x in tensors]).sum(keepdim=True)
