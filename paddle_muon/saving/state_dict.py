"""`state_dict` and `set_state_dict`: this rank's state, for `paddle.save` and `paddle.load`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..params.entries import Entry
from ..step.holdings import Holdings
from . import routes

VERSION = 1
HEADER = "muon_state"
POWERS = ("beta1_pow_acc_0", "beta2_pow_acc_0")


def suffix(slot: str) -> str:
    """Paddle's own names. Muon's momentum must be `moment1`, or PaddleFormers drops it on resuming."""
    return "w_0" if slot == "master" else f"{slot}_0"


def _position(holdings: Holdings) -> dict[str, list[int]]:
    topology = holdings.placement.topology
    return {
        name: [group.rank, group.size] for name, group in (("sharding", topology.sharding), ("tensor", topology.tensor))
    }


def export(holdings: Holdings) -> dict[str, Any]:
    state: dict[str, Any] = {}
    numbers: dict[str, dict[str, int]] = {entry.key: {} for entry in holdings.placed}
    for shard in holdings.resting_shards():
        entry, slot, values = shard.entry, shard.slot, shard.values
        numbers[entry.key][slot] = values.shape[0]
        whole = values.shape[0] == entry.size and not slot.startswith("neurons")
        state[f"{entry.key}.{suffix(slot)}"] = internals.shaped(values, entry.param.shape) if whole else values
    header = {
        "version": VERSION,
        "position": _position(holdings),
        "plan": holdings.placement.describe(),
        "parameters": {
            entry.key: {
                "shape": list(entry.param.shape),
                "numbers": numbers[entry.key],
                **routes.describe_state(holdings, entry),
            }
            for entry in holdings.placed
        },
    }
    # As text, since paddle.load would turn some nested lists and tuples into tensors.
    return {HEADER: json.dumps(header), **state}


def _vector(state: Mapping[str, Any], key: str, name: str, length: int) -> Tensor:
    if key not in state:
        raise ValueError(f"The state dict lacks {key!r}, for {name}. Load the whole dict that state_dict() gave.")
    value = state[key]
    if isinstance(value, tuple):  # paddle.Model.load unpickles by itself, and leaves (name, array).
        value = value[-1]
    value = value if isinstance(value, Tensor) else paddle.to_tensor(np.asarray(value), place=paddle.CPUPlace())
    if math.prod(value.shape) != length:
        raise ValueError(
            f"{key!r} has shape {list(value.shape)}, but {name} needs {length} numbers. "
            "Is it from another model, or one rank's shard? save_checkpoint works at any world size."
        )
    return internals.flat(value)


def require_slots(holdings: Holdings, entry: Entry, saved: Iterable[str]) -> None:
    differing = set(saved) ^ set(holdings.slots(entry))
    if differing:
        cause = "dtype or multi_precision" if "master" in differing else "normuon_beta"
        raise ValueError(
            f"{entry.name} was saved with the state {sorted(saved)}, but now needs {sorted(holdings.slots(entry))}. "
            f"Use the {cause} that it was saved with."
        )


def _read_header(holdings: Holdings, state: Mapping[str, Any]) -> dict[str, Any]:
    header = json.loads(state[HEADER])
    if header["version"] > VERSION:
        raise ValueError(
            f"This state dict has format version {header['version']}, and this paddle_muon reads up to {VERSION}. "
            "Upgrade paddle_muon."
        )
    for kind, (rank, size) in _position(holdings).items():
        if header["position"][kind] != [rank, size]:
            raise ValueError(
                "This state dict is the shard of {} rank {} of {}, but this is rank {} of {}. Load each rank's own "
                "file, or use save_checkpoint and load_checkpoint, which work at any world size.".format(
                    kind, *header["position"][kind], rank, size
                )
            )
    return header


def load(holdings: Holdings, state: Mapping[str, Any], trainable: list[Entry]) -> None:
    """Checks everything, on every rank, then replaces the state."""
    with holdings.placement.topology.world.together():
        header = _read_header(holdings, state)
        saved = header["parameters"]
        entries = match(holdings, saved, trainable, {entry: entry.key for entry in holdings.entries})
        restored, vectors = {}, {}
        for entry in entries:
            about = saved[entry.key]
            if about["shape"] != list(entry.param.shape):
                raise ValueError(
                    f"{entry.name} has shape {list(entry.param.shape)}, but was saved with {about['shape']}."
                )
            if changed := routes.restore(entry, about):
                restored[entry] = changed
            require_slots(holdings, changed or entry, about["slots"])
            for slot, length in about["numbers"].items():
                vectors[entry, slot] = _vector(state, f"{entry.key}.{suffix(slot)}", entry.name, length)
        holdings.placement.require_followable(header["plan"], entries)

    replan = restored or set(entries) != set(holdings.placed) or header["plan"] != holdings.placement.describe()
    if any(holdings.placement.topology.world.share(bool(replan))):  # Planning takes every rank.
        routes.adopt(holdings, restored)
        holdings.placement.follow(header["plan"])
    holdings.started = False
    holdings.plan(entries)
    holdings.allocate()
    for shard in holdings.resting_shards():
        internals.write(shard.values, vectors[shard.entry, shard.slot])
    for entry in entries:
        holdings.powers[entry.index] = saved[entry.key]["powers"]
    holdings.start()
    routes.announce(restored)


def match(holdings: Holdings, saved: Iterable[str], trainable: list[Entry], keys: Mapping[Entry, str]) -> list[Entry]:
    """The entries that have saved state. Every trainable one must, and no saved state may be left over."""
    saved = set(saved)
    unknown = sorted(saved - set(keys.values()))
    missing = [entry.name for entry in trainable if keys[entry] not in saved]
    if unknown or missing:
        problems = [f"has no state for {some(missing)}"] * bool(missing)
        problems += [f"has state for {some(unknown)}, which this optimizer lacks"] * bool(unknown)
        raise ValueError(
            f"The saved optimizer {', and '.join(problems)}. Build the optimizer as it was built when saved, with "
            "the same model= and frozen parameters."
        )
    return [entry for entry in holdings.entries if keys[entry] in saved]


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def load_plain(holdings: Holdings, state: Mapping[str, Any], trainable: list[Entry]) -> None:
    """Loads whole tensors under upstream's keys, such as `linear_0.w_0_moment1_0`."""
    if holdings.options.normuon_beta is not None:
        raise ValueError(f"This state dict has no {HEADER!r}, and so none of NorMuon's state. Leave out normuon_beta.")
    if not any("_moment1_" in str(key) for key in state):
        raise ValueError("This is not an optimizer's state dict. Pass what optimizer.state_dict() gave.")
    masters = state.get("master_weights", {})
    vectors, powers = {}, {}
    for entry in trainable:
        name = entry.param.name
        stem = f"{name}_fp32_master_0" if f"{name}_fp32_master_0_moment1_0" in state else name
        if entry.is_muon and f"{stem}_moment2_0" in state:
            raise ValueError(
                f"{entry.name} takes Muon here, but the state dict has AdamW's state for it. "
                "Add it to muon_exclude_patterns, or start with fresh optimizer state."
            )
        for slot in holdings.slots(entry):
            source, key = (masters, name) if slot == "master" else (state, f"{stem}_{suffix(slot)}")
            # Upstream keeps no master weights by default. The weights themselves are then exact.
            fallback = slot == "master" and not masters
            vectors[entry, slot] = (
                internals.flat(entry.param) if fallback else _vector(source, key, entry.name, entry.size)
            )
        if not entry.is_muon:
            powers[entry] = [_vector(state, f"{stem}_{key}", entry.name, 1).item() for key in POWERS]
    holdings.started = False
    holdings.plan(trainable)
    holdings.allocate()
    for shard in holdings.resting_shards():
        internals.write(shard.values, internals.span(vectors[shard.entry, shard.slot], shard.start, shard.stop))
    for entry, values in powers.items():
        holdings.powers[entry.index] = values
    holdings.start()
