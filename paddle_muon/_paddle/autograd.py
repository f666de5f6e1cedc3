"""Parameters' gradients, and hooks in the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor

from .kernels import add_rows
from .memory import rehome, shaped, wrap


def gradients(params: Sequence[Tensor]) -> list[Tensor | None]:
    """For each, `main_grad` where there is one, else `grad`, else None. It may be sparse."""
    return [
        grad
        if ((grad := getattr(param, "main_grad", None)) is not None and grad._is_initialized())
        or ((grad := param._grad_ivar()) is not None and grad._is_initialized())
        else None
        for param in params
    ]


def gradient(param: Tensor) -> Tensor | None:
    return gradients([param])[0]


def has_plain_gradient(param: Tensor) -> bool:
    """Whether Paddle's backward pass has given it a `grad`."""
    return param._grad_ivar() is not None


def densify(grad: Tensor, shape: Sequence[int]) -> Tensor:
    if not grad.is_selected_rows():
        return grad
    values = wrap(grad.get_selected_rows().get_tensor()).astype("float32")
    return add_rows(paddle.zeros(shape, "float32"), np.array(grad.rows(), np.int64), values)


def attach_gradient(param: Tensor, home: Tensor) -> None:
    """Makes later backward passes accumulate into the fp32 vector `home`."""
    if hasattr(param, "main_grad"):
        param.main_grad = shaped(home, param.shape)
    else:
        if param._grad_ivar() is None or param._grad_ivar().is_selected_rows():
            param._copy_gradient_from(shaped(param, param.shape))  # It takes only the parameter's own dtype.
        rehome(param._grad_ivar(), home)
    # After clear_gradient(True) the next backward pass would replace the gradient instead of adding to it.
    param._unset_fake_empty()


def clear_gradient(param: Tensor, set_to_zero: bool) -> None:
    if getattr(param, "main_grad", None) is not None:
        if set_to_zero and param.main_grad._is_initialized():
            param.main_grad.zero_()
        else:
            param.main_grad = None
    grad = param._grad_ivar()
    if set_to_zero and grad is not None and grad.is_selected_rows():
        # Paddle would drop a sparse gradient. Zeros count as a gradient, so leave one row of them.
        grad.get_selected_rows().set_rows([0])
        zeros = paddle.zeros([1, *param.shape[1:]], grad.dtype)
        grad.get_selected_rows().get_tensor()._share_data_with(zeros.get_tensor())
    else:
        Tensor.clear_gradient(param, set_to_zero)  # Past the patch, which is for other callers.


def after_backward(param: Tensor, hook: Callable[[], None]) -> None:
    """Calls `hook` once in each backward pass that reaches `param`, after its gradient is accumulated."""
    was_frozen, param.stop_gradient = param.stop_gradient, False  # Paddle refuses a frozen one, but keeps the hook.
    param._register_backward_hook(hook)
    param.stop_gradient = was_frozen


_when_backward_returns: list[list[Callable[[], None]]] = []
"""The hooks of each backward pass that is running, outermost first."""


@contextlib.contextmanager
def backward_pass() -> Iterator[None]:
    _when_backward_returns.append([])
    try:
        yield
    finally:
        hooks = _when_backward_returns.pop()
    for hook in hooks:
        hook()


def when_backward_returns(hook: Callable[[], None]) -> None:
    """Calls it once, at the end of the outermost pass that is running. It needs the patch of `run_backward`."""
    if _when_backward_returns and hook not in _when_backward_returns[0]:
        _when_backward_returns[0].append(hook)
