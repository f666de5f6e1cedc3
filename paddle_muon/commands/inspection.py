"""python -m paddle_muon inspect DIR"""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

from ..checkpoint import manifest as manifests
from ..checkpoint.manifest import Manifest
from ..params.summary import table
from .progress import size, verify

_RULES = {"muon": "Muon", "adamw": "AdamW", None: "none"}


def inspect(root: Path) -> None:
    """Prints a checkpoint's step, tensors, sizes and rules, and verifies its files."""
    manifest = manifests.read(root)
    try:
        lines = _describe(manifest)
    except (KeyError, TypeError, AttributeError) as error:
        raise manifests.damaged(root / manifests.NAME, error) from None
    verify(root, manifest, manifest.files)
    total = sum(about["bytes"] for about in manifest.files.values())
    print("\n".join([*lines, f"Verified {len(manifest.files)} files, {size(total)}: all are intact."]))


def _describe(manifest: Manifest) -> list[str]:
    rows, tensors, elements, weight_bytes, state_bytes = [], Counter[str](), Counter[str](), 0, 0
    for name, stored in manifest.weights.items():
        about = manifest.parameters.get(name, {})
        rule, slots = _RULES[about.get("rule")], about.get("slots", [])
        state = sum(manifest.tensors[f"{slot}/{name}"].bytes for slot in slots)
        described = (rule, _layout(about), ", ".join(slots), size(state) if slots else "")
        rows.append((name, str(stored.whole_shape), stored.dtype, size(stored.bytes), *described))
        tensors[rule] += 1
        elements[rule] += math.prod(stored.whole_shape)
        weight_bytes, state_bytes = weight_bytes + stored.bytes, state_bytes + state
    counts, scheduler = manifest.counts, manifest.scheduler
    degree = max((stored.split.degree for stored in manifest.tensors.values() if stored.split), default=1)
    return [
        *table(("name", "shape", "dtype", "size", "rule", "layout", "state", "state size"), rows),
        *(f"{alias} is {name}" for alias, name in manifest.aliases.items()),
        "",
        f"Step {counts['step']}, with {counts['skipped_steps']} skipped"
        if counts
        else "Step: format 1 does not record it",
        *([f"Scheduler: {scheduler['type']}, at {scheduler['state'].get('last_epoch')}"] if scheduler else []),
        f"Extra: {reprlib.repr(manifest.extra)}"
        + f", with {len(manifest.arrays)} arrays in place of None" * bool(manifest.arrays),
        *(
            f"{'No rule' if rule == 'none' else rule}: {tensors[rule]} tensors, {elements[rule]:,} elements"
            for rule in sorted(tensors)
        ),
        f"Weights {size(weight_bytes)}, state {size(state_bytes)}"
        + f", from {degree} tensor-parallel ranks" * (degree > 1),
    ]


def _layout(about: dict[str, Any]) -> str:
    fields = dict(about.get("layout") or {})
    kind = fields.pop("type", "")
    given = ", ".join(f"{key}={value!r}" for key, value in fields.items() if value is not None)
    return f"{kind}({given})" if given else kind
