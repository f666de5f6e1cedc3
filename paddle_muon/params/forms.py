"""Turns a tensor's shape, its format and its declaration into a `Layout`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..core.layout import BlockView, Layout, Side, compact
from .infos import Blocks, Cut, LayoutInfo, MisfitError, MLAInfo


@dataclass(frozen=True)
class WeightFormat:
    """What a tensor's axes mean."""

    kind: Literal["in_out", "out_in", "transposed_conv"] = "in_out"
    """"in_out": [experts..., in, out]. "out_in": [out, in, kernel...]. Else [in, out, kernel...]."""
    groups: int = 1
    """Independent matrices along the first axis: a convolution's groups, or flattened experts."""


@dataclass(frozen=True)
class Split:
    """How tensor parallelism shares a tensor: each rank has one part of each segment of `axis`."""

    axis: int
    degree: int
    segments: tuple[int, ...]
    """The lengths of one rank's parts."""


def cut_side(info: LayoutInfo, shape: Sequence[int], form: WeightFormat) -> Side:
    """The side of the matrix that `info` cuts."""
    if not isinstance(info, Blocks):
        return "rows" if isinstance(info, MLAInfo) and info.param_name == "o_proj" else "cols"
    sides = _sides(shape, form)
    axis = info.axis + len(shape) if info.axis < 0 else info.axis
    if axis not in sides:
        raise ValueError(f"cannot be cut along axis {info.axis}. Give Blocks one of the axes {sorted(sides)}.")
    return sides[axis]


def build_layout(
    name: str, shape: Sequence[int], form: WeightFormat, info: LayoutInfo | None, mode: str, split: Split | None
) -> tuple[Layout, Split | None]:
    """Also returns `split` with the segments that the declaration implies."""
    try:
        return _build(name, shape, form, info, mode, split)
    except MisfitError:
        raise
    except ValueError as error:
        raise ValueError(f"{name}, of shape {list(shape)}, {error}") from None


def _sides(shape: Sequence[int], form: WeightFormat) -> dict[int, Side]:
    if form.kind == "in_out":
        return {len(shape) - 2: "rows", len(shape) - 1: "cols"}
    return {0: "cols", 1: "rows"} if form.kind == "out_in" else {}


def _whole(shape: Sequence[int], form: WeightFormat) -> tuple[BlockView, int]:
    """One unit as a single matrix, and the number of units."""
    if len(shape) < 2:
        raise ValueError("is not a matrix, so Muon cannot update it. Leave it to AdamW.")
    if shape[0] % form.groups or (form.kind == "in_out" and len(shape) > 2 and form.groups not in (1, shape[0])):
        raise ValueError(f"cannot hold num_experts={form.groups} experts along its first axis. Check the count.")
    first, kernel = shape[0] // form.groups, math.prod(shape[2:])
    if form.kind == "out_in":
        fan_in = shape[1] * kernel
        return BlockView(0, (), ((fan_in, 1),), ((first, fan_in),)), form.groups
    if form.kind == "transposed_conv":
        return BlockView(0, (), compact(((first, shape[1] * kernel), (kernel, 1))), ((shape[1], kernel),)), form.groups
    rows, cols = first if len(shape) == 2 else shape[-2], shape[-1]
    return BlockView(0, (), ((rows, cols),), ((cols, 1),)), math.prod(shape) // (rows * cols)


def _build(
    name: str, shape: Sequence[int], form: WeightFormat, info: LayoutInfo | None, mode: str, split: Split | None
) -> tuple[Layout, Split | None]:
    whole, units = _whole(shape, form)
    degree = split.degree if split else 1
    if split:
        if form.kind == "transposed_conv" or (form.groups > 1 and split.axis == 0 and len(shape) != 3):
            raise ValueError(
                "is split by tensor parallelism across its groups or experts, which Muon cannot follow. "
                "Store experts as [experts, in, out], or exclude it."
            )
        whole = replace(whole, split=_sides(shape, form).get(split.axis))
    if info is None:
        return Layout((whole,), units, degree), split

    if form.kind == "transposed_conv" or (form.kind == "out_in" and form.groups > 1):
        raise ValueError(f"is a grouped or transposed convolution and cannot take {info!r}. Narrow the pattern.")
    side = cut_side(info, shape, form)
    if form.kind == "out_in" and side == "rows" and len(shape) > 2:
        raise ValueError(f"is a convolution, so {info!r} can cut its output channels only (axis=0).")
    ((length, stride),) = getattr(whole, side)
    shared = whole.split == side
    try:
        cut = info.cut(length, degree if shared else 1)
    except MisfitError as error:
        what = "columns" if side == "cols" else "rows"
        raise MisfitError(f"{name} has {length * (degree if shared else 1)} {what}, which {error}") from None
    if split and shared:
        split = replace(split, segments=cut.segments)
    views = (whole,) if mode == "full" else _views(whole, side, stride, cut, mode == "per_head")
    return Layout(views, units, degree), split


def _views(whole: BlockView, side: Side, stride: int, cut: Cut, per_head: bool) -> tuple[BlockView, ...]:
    views = []
    for band in cut.bands:
        heads = tuple((count, step * stride) for count, step in band.heads)
        run = ((band.width, band.step * stride),)
        alone = per_head or band.divided
        dims = compact(run if alone else heads + run)
        view = replace(whole, rows=dims) if side == "rows" else replace(whole, cols=dims)
        local = alone and not band.divided and whole.split == side
        batch = compact(heads) if alone else ()
        views.append(replace(view, offset=band.offset * stride, batch=batch, split=None if local else whole.split))
    return tuple(views)
