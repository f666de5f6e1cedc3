"""Compares the kernels with Paddle's operators, on made-up data, before they touch a model's blocks of that shape."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle import memory
from ...core.layout import BlockView
from ..base import Backend, Operands

if TYPE_CHECKING:
    from .primitives import Primitives

# As a share of the largest element. Each is a few times what rounding to that dtype may lose.
_TOLERANCES = {"float32": 2e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
_PERIOD = 65521  # A prime, so that no two rows of made-up data are equal.
_ALIGNMENT = 16  # Triton compiles one kernel for pointers that are multiples of this, and one for the others.
_SMALL = 1 << 20  # Elements. Smaller blocks are compared two at a time.
SAMPLE = (24, 40)


class Disagreement(Exception):
    pass


def compare_passes(fused: Primitives, plain: Backend, view: BlockView, weight_dtype: str, dtype: str) -> None:
    """The kernels before and after the products, on the first blocks of `view`."""
    view = replace(next(view.chunks(_blocks(*view.shape[1:]))), offset=view.offset % _ALIGNMENT)
    length = view.offset + 1 + sum((size - 1) * stride for size, stride in view.dims)
    if weight_dtype != "float32":  # `main_grad` and the sharder give a half-precision weight an fp32 gradient.
        _compare_directions(fused, plain, view, length, "float32", dtype)
    direction = _compare_directions(fused, plain, view, length, weight_dtype, dtype)

    weight = _random(length, seed=2)
    rounded = None if weight_dtype == "float32" else weight.astype(weight_dtype)
    ours, theirs = Operands(None, weight.clone(), None, rounded=rounded), Operands(None, weight, None)
    fused.descend([(ours, view)], direction, 0.75, 0.5)
    plain.descend([(theirs, view)], direction, 0.75, 0.5)
    _require_close("descend", ours.weight, theirs.weight)
    if rounded is not None:
        _require_close("descend (half-precision weight)", rounded, theirs.weight)


def _compare_directions(
    fused: Primitives, plain: Backend, view: BlockView, length: int, grad_dtype: str, dtype: str
) -> Tensor:
    """Returns the direction, in `dtype`."""
    grad, moment = _random(length, seed=0).astype(grad_dtype), _random(length, seed=1)
    ours, theirs = Operands(grad, None, moment.clone()), Operands(grad, None, moment)
    grad_scale = paddle.full([1], 0.5, "float32")
    direction, norms, grad_squares = fused.directions([(ours, view)], 0.9, True, grad_scale)
    expected, _, _ = plain.directions([(theirs, view)], 0.9, True, grad_scale)
    _require_close("directions (momentum)", ours.moment1, theirs.moment1)
    grad_norms = plain.norms_after_directions([(theirs, view)], expected, None, None)[1]
    _require_close("directions (gradient's norm)", memory.fp32(grad_squares.sum(1).sqrt()), memory.flat(grad_norms))
    del grad, moment, ours, theirs
    _require_close("directions", direction, expected)

    rounded = direction.clone().astype(dtype)
    unit = plain.normalize(expected, "float32")
    _require_close("normalize", fused.normalize(direction.clone(), dtype, norms), unit)
    _require_close("normalize (no norms given)", fused.normalize(direction, dtype), unit)
    return rounded


def compare_products(fused: Primitives, plain: Backend, shape: tuple[int, int], dtype: str) -> None:
    blocks = _blocks(*shape)
    x = (_random(blocks * math.prod(shape), seed=3) * max(shape) ** -0.5).astype(dtype).reshape([blocks, *shape])
    r = fused.gram(x)
    exact_x, exact_r = memory.fp32(x), memory.fp32(r)
    _require_close("gram", r, plain.gram(exact_x))
    _require_close("apply", fused.apply(r, x, 2.0), plain.apply(exact_r, exact_x, 2.0))
    expected = plain.symmetric(exact_r, exact_r, 2.0, exact_r, 3.0)
    _require_close("symmetric", fused.symmetric(r, r, 2.0, r, 3.0), expected)
    for ours, theirs in zip(fused.overlaps(x, x), (plain.overlaps(x, x)[0],) * 2):
        _require_close("overlap", ours.sum(1), memory.flat(theirs))
    _require_close("add_identity", fused.add_identity(r, 3.0), plain.add_identity(exact_r, 3.0))


def compare_cells(fused: Primitives, plain: Backend, width: int, dtype: str) -> None:
    """A flat slice is measured and scaled in cells of `width` elements."""
    x = _random(3 * width, seed=5).reshape([3, 1, width])
    norms = plain.norms(x)
    _require_close("safe_norms", memory.fp32(fused.squares(x).sum(1).sqrt()), memory.flat(norms))
    _require_close("scaled", fused.scaled(x.clone(), norms.reciprocal(), dtype), x / norms)


def _compare_batch(fused: Primitives, plain: Backend) -> None:
    """One launch for tensors that lie apart, each with settings of its own, and with bf16 momentum."""
    rows, cols = SAMPLE
    view = BlockView(0, (), ((rows, cols),), ((cols, 1),))
    shares = plain.per_block(np.array([0.5, 0.75]))
    ours, theirs = [], []
    for seed in (6, 9):
        grad, weight, moment = (_random(rows * cols, seed + n) for n in range(3))
        moment, rounded = moment.astype("bfloat16"), weight.astype("bfloat16")
        ours.append((Operands(grad, weight.clone(), moment, rounded=rounded), view))
        theirs.append((Operands(grad, weight, moment.astype("float32")), view))
    direction, expected = (
        each.directions(parts, shares, True, shares)[0] for each, parts in ((fused, ours), (plain, theirs))
    )
    _require_close("directions (several tensors)", direction, expected)
    fused.descend(ours, direction, shares, shares)
    plain.descend(theirs, expected, shares, shares)
    for (got, _), (wanted, _) in zip(ours, theirs):
        _require_close("directions (several tensors)", got.moment1, wanted.moment1)
        _require_close("descend (several tensors)", got.weight, wanted.weight)
        _require_close("descend (several tensors)", got.rounded, wanted.weight)


def compare_state_passes(fused: Primitives, plain: Backend) -> None:
    """These are tried on two blocks of one shape, not on the model's."""
    _compare_batch(fused, plain)
    passes, (rows, cols) = fused.state, SAMPLE
    size, view = rows * cols, BlockView(0, ((2, cols),), ((rows, 2 * cols),), ((cols, 1),))
    values = _random(2 * size, seed=4)
    weight = values.astype("bfloat16")
    halves = [paddle.zeros([size], "bfloat16") for _ in range(2)]
    passes.scatter(weight, halves)
    _require_close("scatter", paddle.concat(halves), memory.fp32(weight))
    _require_close("squared_norm", memory.fp32(passes.squares(halves)[0].sum(keepdim=True)), plain.squared_norm(halves))
    whole, cut, swapped = (passes.checksums(each)[0].sum().item() for each in ([weight], halves, halves[::-1]))
    if not whole == cut != swapped:
        raise Disagreement("checksum")

    decoded, remainders = paddle.zeros([2 * size], "float32"), paddle.empty([2 * size], "int16")
    passes.remainders(values, weight, remainders, encode=True)
    passes.remainders(decoded, weight, remainders, encode=False)
    _require_close("compact_master", decoded, values)
    integers, scales = paddle.zeros([2 * size], "float32").astype("int8"), paddle.zeros([8, 1], "float32")
    passes.int8(values, integers, scales, view, size // 4, 0.0)
    passes.int8(decoded.zero_(), integers, scales, view, size // 4, None)
    _require_close("int8", decoded.astype("bfloat16"), values)


def _blocks(rows: int, cols: int) -> int:
    return 2 if rows * cols < _SMALL else 1


def _require_close(name: str, ours: Tensor, theirs: Tensor) -> None:
    """Element by element, on the device. A NaN is not close."""
    bound = theirs.abs().max() * _TOLERANCES[memory.dtype_name(ours.dtype)]
    if not paddle.all((memory.fp32(ours) - theirs).abs_() <= bound).item():
        raise Disagreement(name)


@functools.cache
def _period(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(_PERIOD, dtype=np.float32)


def _random(length: int, seed: int) -> Tensor:
    """Paddle's random state is left alone."""
    repeated = paddle.tile(paddle.to_tensor(_period(seed)[:length]), [-(-length // _PERIOD)])
    return memory.span(repeated, 0, length)
