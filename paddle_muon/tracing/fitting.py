"""Turns the part that each column plays into the declaration that says just that."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..params.infos import Blocks, FFNInfo, HeadsInfo, LayoutInfo, MisfitError, MLAInfo, QKVInfo


class UntoldError(Exception):
    """Its message is the reason why a weight is left out."""


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    rope: int
    """In MLA, the width of the part of K that all heads share. Otherwise 0."""


def fit(labels: Sequence[str], heads: Heads | None, axis: int, dimensions: int) -> LayoutInfo | None:
    """Columns with one label are one block. Those of attention have "q", "k" or "v"."""
    runs = [(label, len(list(run))) for label, run in itertools.groupby(labels)]
    order = list(dict.fromkeys(labels))
    if heads and len(runs) == 1 and order[0] in ("q", "k", "v"):
        if heads.rope and order == ["q"]:
            return MLAInfo("q_b_proj", heads.queries, (heads.width - heads.rope, heads.rope))
        count = heads.queries if order == ["q"] else heads.keys
        return HeadsInfo(count) if count > 1 and len(labels) % count == 0 else None
    if len(runs) == 1:
        return None
    period, repeats = runs[: len(order)], len(runs) // len(order)
    sizes, is_periodic = [size for _, size in period], period * repeats == runs
    if heads and heads.rope and is_periodic:
        if sorted(order) == ["k", "part 0"] and repeats == 1:
            return MLAInfo("kv_a_proj", heads.queries, sizes)
        if sorted(order) == ["k", "v"] and repeats == heads.keys:
            return MLAInfo("kv_b_proj", heads.keys, sizes)
    letters = ["g" if label.startswith("gate") else label for label in labels]
    if heads and len(set(letters)) == len(order) and set(letters) <= set("qkvg"):
        for candidate in _attention_layouts(letters, heads):
            if _letters(candidate, len(letters)) == letters:
                return candidate
    if not is_periodic:
        raise UntoldError("its columns play different parts, in an order that no layout describes")
    usual = axis == dimensions - 1
    if usual and len(order) == 2 and set(letters) == {"g"} and sizes[0] == sizes[1] and 1 in (repeats, sizes[0]):
        return FFNInfo(order="halves" if repeats == 1 else "interleaved")
    return Blocks(sizes, axis=-1 if usual else axis, repeats=repeats if repeats > 1 else None)


def _attention_layouts(letters: list[str], heads: Heads) -> Iterator[QKVInfo]:
    parts = "".join(dict.fromkeys(letters)).replace("qg", "q")
    value_width = letters.count("v") // heads.keys or letters.count("g") // heads.queries or heads.width
    widths = {} if value_width == heads.width else {"head_dim": heads.width, "v_head_dim": value_width}
    gates: list[Any] = [None] if "g" not in letters else ["blocks"] if "g" in parts else ["blocks", "pairs"]
    orders: list[Any] = ["concatenated", "grouped"]
    for order, gate in itertools.product(orders, gates):
        options: dict[str, Any] = {"order": order, "gate": gate, "parts": parts, **widths}
        yield QKVInfo(heads.queries, heads.keys, **options)


def _letters(info: QKVInfo, length: int) -> list[str] | None:
    try:
        bands = info.cut(length, 1).bands
    except MisfitError:
        return None
    letters = np.empty(length, object)
    for band in bands:
        (groups, group_stride), (count, stride) = band.heads
        starts = band.offset + np.add.outer(np.arange(groups) * group_stride, np.arange(count) * stride)
        letters[np.add.outer(starts, np.arange(band.width))] = band.role[0]
    return letters.tolist()
