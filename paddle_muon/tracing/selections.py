"""Carries marks past the operators whose gradient is a choice between the incoming one and zero.

A mark is a NaN that is sent back through the graph, and it survives any multiplication. But `where` and `clip` choose,
and so does ReLU on CUDA. A column that no token of the batch had activated would lose its mark there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paddle import Tensor

from .._paddle import autograd, kernels

_ACTIVATIONS = ("relu", "relu6", "hardtanh", "hardsigmoid", "thresholded_relu", "softshrink", "hardshrink", "logit")
_OPERANDS = {
    **dict.fromkeys((*_ACTIVATIONS, "clip", "masked_fill"), (0,)),
    "where": (1, 2),
}
"""For each operator, the positions of the operands whose elements it passes on."""


@contextlib.contextmanager
def marks_carried() -> Iterator[None]:
    """For the operators that run in the block. Their results do not change, and neither does the graph."""
    with contextlib.ExitStack() as stack:
        for name, positions in _OPERANDS.items():
            for variant in (name, f"{name}_"):
                stack.enter_context(kernels.operator_wrapped(variant, functools.partial(_bypassed, positions)))
        yield


def _bypassed(positions: Sequence[int], operator: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """Adds the result's gradient to that of each operand."""
    marks: list[Tensor] = []

    def remember(grad: Tensor) -> None:
        marks.append(grad.clone())
        autograd.at_end_of_backward(marks.clear)

    def add_marks(grad: Tensor) -> Tensor:
        return grad + marks[0].astype(grad.dtype) if marks and marks[0].shape == grad.shape else grad

    # Before the operator runs, since one that works in place gives its operand a new node.
    for position in positions:
        operand = arguments[position]
        if not (operand.is_leaf or operand.stop_gradient):
            operand.register_hook(add_marks)
    result = operator(*arguments, **options)
    if not result.stop_gradient:
        result.register_hook(remember)
    return result
