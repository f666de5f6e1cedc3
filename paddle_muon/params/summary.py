"""The table that `optimizer.summary()` returns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from .._paddle import optimizers
from ..backends.base import Backend
from ..core.options import Options
from .findings import SEEN
from .hyperparameters import DECAY, MOMENTUM, RATE, Hyperparameters
from .specs import ParamSpec

PROVISIONAL = "Provisional: names have decided so far. The first step adds what the forward pass has shown."


def summarize(
    specs: Sequence[ParamSpec], options: Options, loads: Sequence[tuple[int, float]], backend: Backend
) -> str:
    folded: dict[tuple[str, ...], list[str]] = {}
    for spec in specs:
        folded.setdefault((re.sub(r"\d+", "#", spec.name), *_columns(spec, options)), []).append(spec.name)
    rows = [(_fold(names), str(len(names)), *key[1:]) for key, names in folded.items()]
    lines = table(("name", "count", "shape", "rule", "blocks (in x out)", "scale", "reason"), rows)
    lines += ["", *_totals(specs, backend)]
    if loads:
        work = sum(cost for _, cost in loads) or 1
        shares = [(str(rank), f"{size:,}", f"{cost / work:.1%}") for rank, (size, cost) in enumerate(loads)]
        lines += ["", *table(("sharding rank", "state bytes", "share of work"), shares)]
    return "\n".join(lines)


def _totals(specs: Sequence[ParamSpec], backend: Backend) -> list[str]:
    trainable = [spec for spec in specs if not spec.param.stop_gradient]
    total, lines = sum(spec.size for spec in trainable) or 1, []
    for rule, title in (("muon", "Muon"), ("adamw", "AdamW")):
        sizes = [spec.size for spec in trainable if spec.choice.rule == rule]
        lines.append(f"{title}: {len(sizes)} tensors, {sum(sizes):,} elements ({sum(sizes) / total:.1%})")
    why = f", not the faster Triton kernels. {backend.why_no_kernels}" if backend.why_no_kernels else ""
    return [*lines, f"Backend: {backend.name}{why}"]


def summarize_briefly(specs: Sequence[ParamSpec], options: Options, rate: float, backend: Backend) -> str:
    """Its length depends on the kinds of weights, and not on their number."""
    trainable = [spec for spec in specs if not spec.param.stop_gradient]
    kinds: dict[tuple[str, str], list[ParamSpec]] = {}
    for spec in sorted(trainable, key=lambda spec: not spec.is_muon):
        kinds.setdefault(("Muon" if spec.is_muon else "AdamW", _in_words(spec)), []).append(spec)
    rows = [(rule, str(len(alike)), what, alike[-1].name) for (rule, what), alike in kinds.items()]
    settings = Hyperparameters(trainable, options).read(1.0)
    is_muon = [spec.is_muon for spec in trainable]
    sizes = sorted({"like_adamw" if spec.choice.sized else "fixed" for spec in trainable if spec.is_muon})
    added = Counter(type(spec.regularizer).__name__ for spec in trainable if spec.regularizer)
    factors = [optimizers.coefficient(spec.regularizer) for spec in trainable if spec.regularizer]
    lines = [
        f"Muon, with update_size {' and '.join(sizes) or options.update_size}",
        f"Learning rate at this step: {rate:.3g}, times {_values(settings[:, RATE])}".removesuffix(", times 1"),
        f"Momentum: {_values(settings[is_muon, MOMENTUM])}",
        f"Decoupled weight decay: {_values(settings[:, DECAY])}",
        *(
            f"{name} of {_values(factors)} is added to the gradients of {count} tensors"
            for name, count in added.items()
        ),
        *table(("rule", "count", "what", "such as"), rows),
    ]
    return "\n".join([*lines, *_totals(specs, backend)])


def _in_words(spec: ParamSpec) -> str:
    reason = re.sub(r"declared by .*", "declared", spec.choice.reason.removesuffix(f", {SEEN}"))
    blocks = sum(spec.layout.unit_blocks().values()) if spec.is_muon else 1
    return reason + f", in {blocks} blocks" * (blocks > 1) + ", Hyperball" * spec.choice.hyperball


def _values(values: Iterable[float]) -> str:
    """`Hyperparameters` reads a function of the step as a negative number."""
    found = sorted({float(value) for value in values}, reverse=True)
    words = ["a schedule" if value < 0 else f"{value:.3g}" for value in found]
    return " or ".join(words) if len(words) < 4 else f"{words[0]} down to {words[-1]}"


def _columns(spec: ParamSpec, options: Options) -> tuple[str, ...]:
    shape, choice = str(list(spec.param.shape)), spec.choice
    if spec.param.stop_gradient:
        return shape, "frozen", "", "", "stop_gradient"
    suffix = " + Hyperball" if choice.hyperball else ""
    reason = choice.reason
    if regularizer := spec.regularizer:
        reason += f"; {type(regularizer).__name__}({optimizers.coefficient(regularizer):g}) is added to its gradient"
    if not spec.is_muon:
        return shape, f"AdamW{suffix}", "", "", reason
    blocks = spec.layout.unit_blocks()
    listed = " + ".join(f"{count * spec.layout.units} of {rows}x{cols}" for (rows, cols), count in blocks.items())
    scales = ", ".join(f"{options.shape_scale(*block):.3g}" for block in blocks)
    scales = "like AdamW's" if choice.sized else scales
    return shape, f"Muon{suffix}", listed, "" if choice.hyperball else scales, reason


def _fold(names: list[str]) -> str:
    """Names that differ in their numbers only, as one: layers.{0-11}.mlp.weight."""
    parts = zip(*(re.split(r"(\d+)", name) for name in names))
    return "".join(part[0] if len(set(part)) == 1 else _ranges(sorted(set(map(int, part)))) for part in parts)


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts = [n for n in numbers if n - 1 not in present]
    stops = [n for n in numbers if n + 1 not in present]
    return "{" + ",".join(str(lo) if lo == hi else f"{lo}-{hi}" for lo, hi in zip(starts, stops)) + "}"


def table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    rule = tuple("-" * width for width in widths)
    return ["  ".join(cell.ljust(w) for cell, w in zip(row, widths)).rstrip() for row in (header, rule, *rows)]
