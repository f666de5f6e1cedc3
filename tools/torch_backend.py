"""What backend="paddle" does, in PyTorch. It lets that algorithm be timed on a card that has no Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paddle_muon.backends.base import TINY, BlockOperands, Rates
from paddle_muon.core.layout import BlockView

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # Without a card, tests interpret the kernels.


def view(vector: Tensor, stack: BlockView) -> Tensor:
    sizes, strides = zip(*stack.dims)
    return vector.as_strided(sizes, strides, vector.storage_offset() + stack.offset)


class Torch:
    """PyTorch as the kernels' `Framework` and as a backend."""

    name = "torch"
    rates = Rates()
    product_dtypes = ("float16", "float32", "bfloat16")

    device = staticmethod(torch.cuda.current_device)
    capability = staticmethod(torch.cuda.get_device_capability)
    synchronize = staticmethod(torch.cuda.synchronize)

    def stream(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device)

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=DEVICE)

    def integers(self, values: Any) -> Tensor:
        return self.empty(values.shape, "int64").copy_(torch.from_numpy(values))

    def dtype(self, x: Tensor) -> str:
        return str(x.dtype).removeprefix("torch.")

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def sum(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.sum(axes, keepdim=True)

    def at_least(self, x: Tensor, floor: float) -> Tensor:
        return x.clamp_min(floor)

    def normalize(self, x: Tensor, dtype: str, norms: Any = None, fade: None = None) -> Tensor:
        x /= _norms(x, torch.inf).clamp_min(TINY)
        return self.cast(x.mul_(_norms(x, 2).clamp_min(TINY).reciprocal()), dtype)

    def gram(self, x: Tensor) -> Tensor:
        return x.mT @ x if x.shape[1] > x.shape[2] else x @ x.mT

    def symmetric(self, a: Tensor, b: Tensor, alpha: float, c: Tensor, beta: float) -> Tensor:
        return torch.baddbmm(c, a, b, beta=beta, alpha=alpha)

    def quadratic(self, r: Tensor, alpha: float, beta: float) -> Tensor:
        return self.symmetric(r, r, alpha, r, beta)

    def fold_identity(self, z: Tensor, value: float) -> tuple[Tensor, float]:
        return z, value

    def apply(self, q: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
        a, b = (x, q) if x.shape[1] > x.shape[2] else (q, x)
        return torch.baddbmm(x, a, b, beta=beta) if beta else a @ b

    def add_identity(self, z: Tensor, value: float) -> Tensor:
        return z + (torch.eye(z.shape[1], device=z.device) * value).to(z.dtype)

    def directions(
        self, parts: Sequence[BlockOperands], momentum: float, nesterov: bool, _: None
    ) -> tuple[Tensor, None]:
        """Two passes of lerp stand in for Paddle's scaling and its momentum kernel, which move a sixth more."""
        blocks = []
        for operands, stack in parts:
            grad, moment = view(operands.grad, stack).contiguous(), view(operands.moment1, stack)
            _norms(grad.reshape(stack.shape), torch.inf)  # The search for blocks that have no gradient.
            advanced = moment.contiguous().lerp_(grad, 1 - momentum)
            _copy_back(moment, advanced)
            blocks.append((advanced.lerp(grad, 1 - momentum) if nesterov else advanced.clone()).reshape(stack.shape))
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks), None

    def descend(self, parts: Sequence[BlockOperands], update: Tensor, keep: float, rate: float) -> None:
        for (operands, stack), step in zip(parts, update.float().split([stack.shape[0] for _, stack in parts])):
            weight = view(operands.weight, stack)
            _copy_back(weight, weight.contiguous().mul_(keep).sub_(step.reshape(weight.shape), alpha=rate))


def _norms(x: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(x, order, (1, 2), keepdim=True)


def _copy_back(target: Tensor, edited: Tensor) -> None:
    if not target.is_contiguous():
        target.copy_(edited)
