"""Carries each matrix's rule and layout through Paddle's distributed checkpoint.

They decide which tensors there are to load into, so they must be known before the load. They travel as the name of an
entry, which can be read from the checkpoint's metadata alone.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import paddle

from ..params.forms import WeightFormat
from ..params.specs import ParamSpec
from ..state.manager import StateManager
from . import choices

COUNTS = "muon_state.counts"
"""The updates made, and the steps skipped. 5f048f8 saved none."""
PREFIX = "muon_state.choices."

_ADDED_SINCE_5F048F8 = re.compile(r"known from (qwen2|qwen3_next|qwen3_vl|glm4|glm_ocr)")
_MOST_BYTES = 1 << 28


def key_of(names: Mapping[ParamSpec, str]) -> str:
    records = {name: choices.record(spec.choice) for spec, name in names.items() if len(spec.shape) > 1}
    return PREFIX + base64.urlsafe_b64encode(zlib.compress(json.dumps(records).encode())).decode()


def saved_shapes(folder: Path, unique_id: int | None = None) -> dict[str, tuple[int, ...]]:
    """The global shape under each key."""
    files = folder.glob(f"*{'' if unique_id is None else unique_id}.metadata")
    entries = (entry for file in files for entry in paddle.load(str(file)).state_dict_metadata.items())
    return {key: tuple(parts[0].global_shape or ()) for key, parts in entries}


def is_muons(saved: Collection[str]) -> bool:
    """Whether a Muon saved these keys, and not an Adam."""
    first_moments = (key.removesuffix("1_0") for key in saved if key.endswith(".moment1_0"))
    return COUNTS in saved or any(f"{key}2_0" not in saved for key in first_moments)


def as_saved(names: Mapping[ParamSpec, str], saved: Collection[str]) -> list[ParamSpec]:
    """New specs, for the parameters that were saved with another rule or layout."""
    records: dict[str, Any] = {}
    for key in (key for key in saved if key.startswith(PREFIX)):
        try:
            packed = base64.urlsafe_b64decode(key.removeprefix(PREFIX))
            records |= json.loads(zlib.decompressobj().decompress(packed, _MOST_BYTES))
        except (ValueError, zlib.error) as error:
            raise ValueError(f"The checkpoint's record of Muon's layouts is damaged: {error}. Load another.") from None
    changed = []
    for spec, name in names.items():
        if len(spec.shape) > 1 and f"{name}.moment1_0" in saved:
            record = records.get(name) or _by_names(spec, f"{name}.moment2_0" not in saved, COUNTS not in saved)
            changed.append(choices.restore(spec, record))
    return [spec for spec in changed if spec]


def _by_names(spec: ParamSpec, takes_muon: bool, is_from_5f048f8: bool) -> dict[str, Any]:
    """5f048f8 and 67b7904 saved no record. The slots show the rule, and names decided the layout."""
    record = spec.choice.record() | {"rule": "muon" if takes_muon else "adamw", "update_size": "fixed"}
    if is_from_5f048f8 and _ADDED_SINCE_5F048F8.search(spec.choice.reason) and not spec.choice.layout_declared:
        record["layout"] = None
    if takes_muon and not spec.is_muon and len(spec.shape) > 3:
        record["form"] = vars(WeightFormat("out_in"))
    return record


def adopt(state: StateManager, names: Mapping[ParamSpec, str], saved: Collection[str]) -> bool:
    """Whether any rank had other choices, and so the state was dropped. Every rank must call it."""
    world = state.topology.world
    with state.working():
        with world.together():
            changed = as_saved(names, saved) if is_muons(saved) else []
        if not any(world.share(bool(changed))):
            return False
        state.distributor.wait_for_weights()
        state.replace_specs(changed)
        choices.announce(changed)
        return True
