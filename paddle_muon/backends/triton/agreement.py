"""Compares each kernel with the Paddle backend, on made-up data, before any touches a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import paddle
from paddle import Tensor

from ... import internals
from ...layout import BlockView
from ..base import Backend, Operands

if TYPE_CHECKING:
    from .primitives import Primitives

Comparison = tuple[str, Tensor, Tensor]
"""A primitive's name, the kernel's result, and Paddle's in fp32."""

# Two blocks side by side, each large enough for the product kernel and not a whole number of tiles.
_SHORT, _LONG = 272, 304
_STACK = BlockView(offset=0, batch=((2, _LONG),), rows=((_SHORT, 2 * _LONG),), cols=((_LONG, 1),))

_TOLERANCES = {"float32": 1e-5, "float16": 2e-3}
# Paddle's own fp32 products may run in tf32.
_PRODUCT_TOLERANCE = 2e-3


def require_agreement(fused: Primitives, plain: Backend, dtype: str) -> None:
    """`dtype` is that of the products. Paddle's random state is left alone."""
    rng = np.random.default_rng(0)
    for name, ours, theirs in _passes(fused, plain, rng):
        _require_close(name, ours, theirs, _TOLERANCES[internals.dtype_name(ours.dtype)])
    for name, ours, theirs in _products(fused, plain, rng, dtype):
        _require_close(name, ours, theirs, _PRODUCT_TOLERANCE)


def _require_close(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    expected = theirs.numpy().astype(np.float64)
    error = np.linalg.norm(ours.numpy() - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise RuntimeError(
            f'backend="triton" disagrees with backend="paddle" on {paddle.get_device()}: {name} has a '
            f"relative error of {error:.2g}, where {tolerance:g} is allowed. "
            'Use backend="paddle", and report this with your versions of Paddle and Triton.'
        )


def _random(rng: np.random.Generator, *shape: int) -> Tensor:
    return paddle.to_tensor(rng.standard_normal(shape, dtype=np.float32))


def _passes(fused: Primitives, plain: Backend, rng: np.random.Generator) -> Iterator[Comparison]:
    grad, weight, moment = (_random(rng, _STACK.size) for _ in range(3))
    grad, grad_scale = grad.astype("float16"), paddle.full([1], 0.5, "float32")
    rounded = paddle.zeros([_STACK.size], "float32").astype("float16")
    ours = Operands(grad, weight.clone(), moment.clone(), rounded=rounded)
    theirs = Operands(grad.astype("float32"), weight, moment)

    u, norms = fused.directions([(ours, _STACK)], 0.9, True, grad_scale)
    expected, _, _ = plain.directions([(theirs, _STACK)], 0.9, True, grad_scale)
    yield "directions", u, expected
    yield "directions (momentum)", ours.moment1, theirs.moment1

    unit = plain.normalize(expected.clone(), "float32")
    yield "normalize", fused.normalize(u.clone(), "float32", norms), unit
    yield "normalize (no norms given)", fused.normalize(u, "float32"), unit

    fused.descend([(ours, _STACK)], expected, 0.75, 0.5)
    plain.descend([(theirs, _STACK)], expected, 0.75, 0.5)
    yield "descend", ours.weight, theirs.weight
    yield "descend (half-precision weight)", rounded, theirs.weight


def _products(fused: Primitives, plain: Backend, rng: np.random.Generator, dtype: str) -> Iterator[Comparison]:
    for shape in ((_SHORT, _LONG), (_LONG, _SHORT)):
        x = (_random(rng, 2, *shape) * _LONG**-0.5).astype(dtype)
        r = fused.gram(x)
        x32, r32 = x.astype("float32"), r.astype("float32")
        yield "gram", r, plain.gram(x32)
        yield "apply", fused.apply(r, x, 2.0), plain.apply(r32, x32, 2.0)
    yield "symmetric", fused.symmetric(r, r, 2.0, r, -3.0), plain.symmetric(r32, r32, 2.0, r32, -3.0)
    yield "add_identity", fused.add_identity(r, 3.0), plain.add_identity(r32, 3.0)
