"""Operators that Paddle's public API lacks, and the settings that change their results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core, framework

from .memory import joined

GeneratorState = core.GeneratorState
"""What `paddle.get_rng_state()` lists."""


_FP16_SUMS = "FLAGS_gemm_use_half_precision_compute_type"  # Only a GPU build has it.


@contextlib.contextmanager
def exact_precision() -> Iterator[None]:
    """Turns off AMP, sums in fp16, and TF32, in which Paddle 3.0 to 3.2 compute fp32 products by default.

    `auto_cast(enable=False)` would not do: it resets the AMP dtype, and registers `master_grad`'s hook.
    """
    tracer, flags = framework._dygraph_tracer(), core.globals()
    level = tracer._amp_level
    tf32 = getattr(core, "get_cublas_switch", bool)()
    fp16_sums = _FP16_SUMS in flags and flags[_FP16_SUMS]
    tracer._amp_level = core.AmpLevel.O0
    if tf32:
        core.set_cublas_switch(False)
    if fp16_sums:
        flags[_FP16_SUMS] = False
    try:
        yield
    finally:
        tracer._amp_level = level
        if tf32:
            core.set_cublas_switch(True)
        if fp16_sums:
            flags[_FP16_SUMS] = True


@functools.cache
def kernel_backends(name: str, dtype: str) -> frozenset[str]:
    """The backends, such as "CPU" or "GPU", that have this kernel."""
    keys = (key.strip("()").split(", ") for key in core._get_registered_phi_kernels("all").get(name, ()))
    return frozenset(key[0] for key in keys if key[-1] == dtype)


def integers(array: np.ndarray) -> Tensor:
    """Unlike a copy from the host, `assign` does not wait for the device. It takes a limited size."""
    return joined([paddle.assign(piece) for piece in np.split(array, range(1 << 20, len(array), 1 << 20))])


def add_rows(table: Tensor, rows: np.ndarray, values: Tensor) -> Tensor:
    """`table` with each `values[i]` added to its row `rows[i]`. It may write to `table`.

    CUDA's `index_add` sums a repeated row in any order. So repeats are first summed in pairs, until none is left.
    """

    def indices(array: np.ndarray) -> Tensor:
        return integers(array.astype(np.int32))

    while len(rows):
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        is_second = (np.arange(len(rows)) - np.searchsorted(rows, rows)) % 2 == 1
        firsts = paddle.gather(values, indices(order[~is_second]))
        if not is_second.any():
            return paddle.index_add_(table, indices(rows), 0, firsts)
        partners = np.cumsum(~is_second)[is_second] - 1
        values = paddle.index_add_(firsts, indices(partners), 0, paddle.gather(values, indices(order[is_second])))
        rows = rows[~is_second]
    return table


def squared_norm(vector: Tensor) -> Tensor:
    return paddle._C_ops.squared_l2_norm(vector)


def row_norms(matrix: Tensor, order: float) -> Tensor:
    return paddle._C_ops.p_norm(matrix, order, 1, 0.0, False, False)


def subtract_multiple(x: Tensor, other: Tensor, factor: float) -> None:
    """x -= factor other, on fp32 tensors, in the one pass of Paddle's SGD kernel."""
    paddle._C_ops.sgd_(x, paddle.full([1], factor, "float32"), other, None, False)


def advance_and_look_ahead(moment: Tensor, fresh: Tensor, momentum: float) -> None:
    """moment = momentum moment + fresh, then fresh += momentum moment, in the one pass of Paddle's momentum kernel."""
    rate = paddle.full([1], -momentum, "float32")
    # After the momentum: Nesterov, the regulariser and its factor, multi_precision, rescale_grad.
    paddle._C_ops.momentum_(fresh, fresh, moment, rate, None, momentum, False, "", 0.0, False, 1.0)


def fused_adamw(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, Tensor, Tensor | None],
    betas: tuple[float, float],
    powers: tuple[float, float],
    epsilon: float,
    rate: Tensor,
    decay: float,
) -> None:
    """Paddle's own AdamW kernel, in place on fp32 vectors. A third moment, the largest second one, is AMSGrad's."""
    pow1, pow2 = (paddle.full([1], value, "float32") for value in powers)
    # After epsilon: lr_ratio, decay, with_decay, lazy_mode, min_row_size, multi_precision,
    # use_global_beta_pow (which leaves the powers to us), amsgrad.
    paddle._C_ops.adamw_(
        weight, grad, rate, *moments, pow1, pow2, None, None, *betas, epsilon,
        1.0, decay, decay != 0, False, 1000, False, True, moments[2] is not None,
    )  # fmt: skip


def cpu_generator() -> Any:
    """Paddle 3.0's `set_rng_state` reaches only the default device's."""
    return core.default_cpu_generator()
