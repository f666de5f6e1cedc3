"""Reads model shapes in the format of model_shapes.json."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

DEFAULT_FILE = Path(__file__).with_name("model_shapes.json")


@dataclass(frozen=True)
class Row:
    """`count` parameters of one shape. Three dimensions are [experts, in, out]."""

    name: str
    shape: tuple[int, ...]
    count: int = 1
    rule: str = "muon"
    column_blocks: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.column_blocks or self.shape[-1:]


def read_model(path: Path, model: str) -> list[Row]:
    """Raises a ValueError or an OSError that says what is wrong with the file."""
    try:
        models = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(models, dict) or not isinstance(models.get(model), list) or not models[model]:
        names = ", ".join(models) if isinstance(models, dict) else "none"
        raise ValueError(f"{path} has no list of parameters under {model!r}. Its models: {names}.")
    return [_row(f"{path}, {model}, row {number}", fields) for number, fields in enumerate(models[model], 1)]


def _counts(where: str, key: str, values: object) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(v) in (int, float) and v >= 1 and v % 1 == 0 for v in values):
        raise ValueError(f"{where}: {key} must hold positive whole numbers, not {values!r}.")
    return tuple(map(int, values))


def _row(where: str, fields: object) -> Row:
    keys = {"name", "shape", "count", "rule", "column_blocks"}
    if not isinstance(fields, dict) or not {"shape", "rule"} <= set(fields) <= keys:
        raise ValueError(f"{where} must have shape and rule, and may have name, count and column_blocks: {fields!r}.")
    shape = _counts(where, "shape", fields["shape"])
    blocks = _counts(where, "column_blocks", fields.get("column_blocks") or [])
    if fields["rule"] not in ("muon", "adamw"):
        raise ValueError(f'{where}: rule must be "muon" or "adamw", not {fields["rule"]!r}.')
    if fields["rule"] == "muon" and (len(shape) not in (2, 3) or (blocks and sum(blocks) != shape[-1])):
        raise ValueError(f"{where}: Muon needs a 2-D or 3-D shape whose last size is the sum of column_blocks.")
    (count,) = _counts(where, "count", [fields.get("count", 1)])
    return Row(str(fields.get("name", "")), shape, count, fields["rule"], blocks)


def matrices(rows: list[Row], layers: int, experts: int = 4) -> list[Row]:
    """The Muon weights of the first few layers, one row each, with the first few experts of each stack."""
    return [
        Row(
            row.name,
            (min(experts, row.shape[0]), *row.shape[1:]) if len(row.shape) == 3 else row.shape,
            1,
            "muon",
            row.column_blocks,
        )
        for layer in range(layers)
        for row in rows
        if row.rule == "muon" and layer < row.count
    ]


def decoder(width: int, layers: int, head: int | None = None) -> list[Row]:
    """The matrices of a GPT, with QKV split in three or, given `head`, into heads of that size."""
    qkv = Row("qkv", (width, 3 * width), column_blocks=(head or width,) * (3 * width // (head or width)))
    return [qkv, Row("o", (width, width)), Row("up", (width, 4 * width)), Row("down", (4 * width, width))] * layers


def in_forward_order(rows: list[Row]) -> list[Row]:
    """One row for each parameter. A row's are spread evenly; a single one is first, or last if named a head."""

    def time(row: Row, number: int) -> float:
        return (number + 0.5) / row.count if row.count > 1 else float("head" in row.name)

    timed = [(time(row, number), replace(row, count=1)) for row in rows for number in range(row.count)]
    return [row for _, row in sorted(timed, key=lambda each: each[0])]
