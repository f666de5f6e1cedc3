"""Paddle's private tensor API. Each function has a test that fails if Paddle changes what it relies on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .layout import Dims

HALF = (paddle.float16, paddle.bfloat16)


def dtype_name(dtype: object) -> str:
    for name in ("float32", "float16", "bfloat16", "float64"):
        if dtype == getattr(paddle, name):
            return name
    return str(dtype).removeprefix("paddle.")


def flat(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, in one dimension and outside autograd."""
    return tensor.detach().reshape([-1])


def span(vector: Tensor, start: int, stop: int) -> Tensor:
    """A view of `vector[start:stop]`."""
    return vector._slice(start, stop)


def strided(vector: Tensor, offset: int, dims: Dims) -> Tensor:
    """A view of `vector`. `offset` and the strides count elements."""
    if len(dims) == 1 and dims[0][1] == 1:
        return span(vector, offset, offset + dims[0][0])
    # as_strided counts bytes from the start of the allocation, not of its argument.
    start = vector._offset() + offset * vector.element_size()
    return paddle.as_strided(vector, [size for size, _ in dims], [stride for _, stride in dims], start)


def write(target: Tensor, value: Tensor) -> None:
    """Copies `value` into the memory that `target` views, converting its dtype and device."""
    value = value.astype(target.dtype).reshape(target.shape)
    if value.place._equals(target.place):
        paddle.assign(value, target)
    else:
        target.copy_(value, True)


def rehome(tensor: Tensor, home: Tensor) -> None:
    """Makes `tensor` use the memory of the equally long vector `home`. Values are not copied."""
    home._share_buffer_to(tensor)


def from_numpy(array: np.ndarray) -> Tensor:
    """A CPU tensor that shares the array's memory and keeps it alive."""
    return paddle.base.core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)


def on_cpu() -> bool:
    return paddle.get_device() == "cpu"


def gradient(param: Tensor) -> Tensor | None:
    """`main_grad` where there is one, else `grad`, else None. It may be sparse."""
    for grad in (getattr(param, "main_grad", None), param._grad_ivar()):
        if grad is not None and grad._is_initialized():
            return grad
    return None


def densify(grad: Tensor, shape: Sequence[int]) -> Tensor:
    if not grad.is_selected_rows():
        return grad
    rows = paddle.to_tensor(grad.rows(), dtype="int64")
    values = paddle.base.core.eager.Tensor(grad.get_selected_rows().get_tensor()).astype("float32")
    return paddle.index_add(paddle.zeros(shape, "float32"), rows, 0, values)


def squared_norm(vector: Tensor) -> Tensor:
    return paddle._C_ops.squared_l2_norm(vector)


def fused_adamw(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, Tensor],
    betas: tuple[float, float],
    powers: tuple[float, float],
    epsilon: float,
    rate: float,
    decay: float,
) -> None:
    """Paddle's own AdamW kernel, in place on fp32 vectors."""
    lr, pow1, pow2 = (paddle.full([1], value, "float32") for value in (rate, *powers))
    # After epsilon: lr_ratio, decay, with_decay, lazy_mode, min_row_size, multi_precision,
    # use_global_beta_pow (which leaves the powers to us), amsgrad.
    paddle._C_ops.adamw_(
        weight, grad, lr, *moments, None, pow1, pow2, None, None, *betas, epsilon,
        1.0, decay, decay != 0, False, 1000, False, True, False,
    )  # fmt: skip
