"""The orthogonalisation alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor

from ._paddle import memory
from .backends.select import make_backend, refusal, without_kernels
from .core.device import Device
from .core.layout import BlockView, Layout
from .ortho.methods import Orthogonalizer
from .ortho.schedules import make_schedule

_MOST_ELEMENTS = 1 << 26


def orthogonalize(
    x: Tensor,
    *,
    ns_coeff_type: str = "quintic",
    ns_coeffs: Sequence[Sequence[float]] | None = None,
    ns_steps: int | None = None,
    ns_method: Literal["auto", "standard", "gram", "spectral", "mud"] = "auto",
    ns_matmul_dtype: Any = None,
    backend: Literal["auto", "paddle", "blas", "triton"] = "auto",
) -> Tensor:
    """Orthogonalises each matrix of `x`, of shape [..., rows, cols], as `Muon` does, but without the scale.

    Args:
        x: A floating-point tensor. It is left as it is.
        ns_coeff_type, ns_coeffs, ns_steps, ns_method, ns_matmul_dtype, backend: As for `Muon`.

    Returns:
        A tensor with the shape, dtype and device of `x`, and no gradient. Its singular values are near 1.

    Examples:
        >>> import paddle
        >>> from paddle_muon import orthogonalize
        >>> q = orthogonalize(paddle.randn([3, 64, 256]), ns_coeff_type="polar_express", ns_steps=8)
        >>> bool((q @ q.transpose([0, 2, 1]) - paddle.eye(64)).abs().max() < 0.02)
        True
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point Paddle tensor, not {getattr(x, 'dtype', type(x).__name__)}.")
    if len(x.shape) < 2:
        raise ValueError(f"x must have the shape [..., rows, cols], not {list(x.shape)}.")
    device = Device.of(x)
    engine = make_backend(backend, device)
    dtype = None if ns_matmul_dtype is None else memory.dtype_name(ns_matmul_dtype)
    ortho = Orthogonalizer(engine, make_schedule(ns_coeff_type, ns_coeffs, ns_steps), ns_method, dtype)
    if 0 in x.shape:
        with device.plain_arithmetic():
            return x.detach().clone()
    rows, cols = x.shape[-2:]
    with device.plain_arithmetic():
        whole = Layout((BlockView(0, (), ((rows, cols),), ((cols, 1),)),))
        problem = engine.problem_with(whole, "float32", ortho.dtype)
    if problem and backend == "triton":
        raise refusal(device, problem)
    if problem:
        ortho.use(engine := without_kernels(device, problem))
    with device.plain_arithmetic(), engine.session():
        result = device.fetch(memory.flat(x)).astype("float32").clone().reshape([-1, rows, cols])
        blocks = engine.view(result)
        room = max(1, min(engine.job_elements, _MOST_ELEMENTS) // (rows * cols))

        def work(start: int) -> None:
            blocks[start : start + room] = engine.cast(ortho(blocks[start : start + room] * 1), "float32")

        engine.run(work, range(0, result.shape[0], room), side=min(rows, cols))
        return paddle.reshape(result, x.shape).astype(x.dtype)
