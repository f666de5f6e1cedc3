"""The table that `optimizer.summary()` returns."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..options import Options
from .entries import Entry


def summarize(entries: Sequence[Entry], options: Options, loads: Sequence[tuple[int, float]]) -> str:
    folded: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        folded.setdefault((re.sub(r"\d+", "#", entry.name), *_columns(entry, options)), []).append(entry.name)
    rows = [(_fold(names), str(len(names)), *key[1:]) for key, names in folded.items()]
    lines = _table(("name", "count", "shape", "rule", "blocks (in x out)", "scale", "reason"), rows)
    trainable = [entry for entry in entries if not entry.param.stop_gradient]
    total = sum(entry.size for entry in trainable) or 1
    lines.append("")
    for rule, title in (("muon", "Muon"), ("adamw", "AdamW")):
        sizes = [entry.size for entry in trainable if entry.route.rule == rule]
        lines.append(f"{title}: {len(sizes)} tensors, {sum(sizes):,} elements ({sum(sizes) / total:.1%})")
    if loads:
        work = sum(cost for _, cost in loads) or 1
        shares = [(str(rank), f"{size:,}", f"{cost / work:.1%}") for rank, (size, cost) in enumerate(loads)]
        lines += ["", *_table(("sharding rank", "state bytes", "share of work"), shares)]
    return "\n".join(lines)


def _columns(entry: Entry, options: Options) -> tuple[str, ...]:
    shape, route = str(list(entry.param.shape)), entry.route
    if entry.param.stop_gradient:
        return shape, "frozen", "", "", "stop_gradient"
    suffix = " + Hyperball" if route.hyperball else ""
    if not entry.is_muon:
        return shape, f"AdamW{suffix}", "", "", route.reason
    blocks = entry.layout.unit_blocks()
    listed = " + ".join(f"{count * entry.layout.units} of {rows}x{cols}" for (rows, cols), count in blocks.items())
    scales = ", ".join(f"{options.shape_scale(*block):.3g}" for block in blocks)
    return shape, f"Muon{suffix}", listed, "" if route.hyperball else scales, route.reason


def _fold(names: list[str]) -> str:
    """Names that differ in their numbers only, as one: layers.{0-11}.mlp.weight."""
    parts = zip(*(re.split(r"(\d+)", name) for name in names))
    return "".join(part[0] if len(set(part)) == 1 else _ranges(sorted(set(map(int, part)))) for part in parts)


def _ranges(numbers: list[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    stops = [n for n in numbers if n + 1 not in numbers]
    return "{" + ",".join(str(lo) if lo == hi else f"{lo}-{hi}" for lo, hi in zip(starts, stops)) + "}"


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    rule = tuple("-" * width for width in widths)
    return ["  ".join(cell.ljust(w) for cell, w in zip(row, widths)).rstrip() for row in (header, rule, *rows)]
