"""The operators that multiply matrices, and what becomes of each factor's axes."""

from __future__ import annotations

import re
from typing import NamedTuple

from .trace import Call, Value

_CONVOLUTION = re.compile(r"(depthwise_|deformable_)?conv(\dd)?(_transpose)?(_bias)?")
_MATMULS = {
    # The position of the first factor among the arguments, and of the two flags that transpose the factors.
    "matmul": (0, 2, 3),
    "fused_gemm_epilogue": (0, 3, 4),
    "gemm_epilogue": (0, 3, 4),
    "batched_gemm": (0, 3, 4),
    "linear_v2": (0, None, 3),
    **dict.fromkeys(("linear", "bmm", "mv", "dot"), (0, None, None)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, None, None)),
}


class Factor(NamedTuple):
    value: Value
    axes: tuple[int | None, ...]
    """For each of its axes, that of the result. None if it is summed over."""


def is_convolution(kind: str) -> bool:
    return bool(_CONVOLUTION.fullmatch(kind))


def factors_of(call: Call) -> list[Factor]:
    """Empty if it is no product."""
    if call.is_foreign or len(call.inputs) < 2:
        return []
    if call.kind in _MATMULS:
        return _of_matmul(call)
    if call.kind == "einsum":
        return _of_einsum(call)
    return _of_convolution(call) if is_convolution(call.kind) else []


def _of_matmul(call: Call) -> list[Factor]:
    first, *flags = _MATMULS[call.kind]
    x = call.argument(first, "x", "input", "batch1")
    y = call.argument(first + 1, "y", "other", "mat2", "vec", "batch2")
    if not (isinstance(x, Value) and isinstance(y, Value)):
        return []
    dimensions = len(call.shapes[0])
    batch = dimensions - (len(x.shape) > 1) - (len(y.shape) > 1)
    factors = []
    for value, flag, name, pair in zip((x, y), flags, "xy", ((batch, None), (None, dimensions - 1))):
        is_transposed = flag is not None and call.argument(flag, f"transpose_{name}")
        leading = (axis if axis >= 0 else None for axis in range(batch - len(value.shape) + 2, batch))
        axes = (*leading, *pair[:: -1 if is_transposed else 1]) if len(value.shape) > 1 else (None,)
        factors.append(Factor(value, axes))
    return factors


def _of_einsum(call: Call) -> list[Factor]:
    def letters(term: str, dimensions: int) -> list[str | int]:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - dimensions if dots else 0, 0), *after]

    terms, _, result = call.arguments[1].partition("->")
    kept = letters(result, len(call.shapes[0]))
    return [
        Factor(value, tuple(kept.index(axis) if axis in kept else None for axis in letters(term, len(value.shape))))
        for value, term in zip(call.inputs, terms.split(","))
    ]


def _of_convolution(call: Call) -> list[Factor]:
    x, weight = call.inputs[0], call.inputs[2 if call.kind == "deformable_conv" else 1]
    is_channel_last = any(option in ("NHWC", "NDHWC") for option in call.arguments if isinstance(option, str))
    channels, is_transposed = len(x.shape) - 1 if is_channel_last else 1, "transpose" in call.kind
    is_depthwise = weight.shape[1] == 1 < x.shape[channels] and not is_transposed
    of_x = tuple(channels if is_depthwise and axis == channels else None for axis in range(len(x.shape)))
    of_weight = tuple(channels if axis == is_transposed else None for axis in range(len(weight.shape)))
    return [Factor(x, of_x), Factor(weight, of_weight)]
