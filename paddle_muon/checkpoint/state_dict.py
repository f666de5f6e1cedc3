"""`state_dict` and `set_state_dict`: this rank's state, for `paddle.save` and `paddle.load`."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from .. import internals
from ..distributed.topology import Topology
from ..engine import Engine
from ..params.specs import ParamSpec
from ..state.encodings import MASTER
from ..validation import warn
from . import choices, identity, schedulers, step_count

VERSION = 2
HEADER = "muon_state"
POWERS = ("beta1_pow_acc_0", "beta2_pow_acc_0")


def suffix(slot: str) -> str:
    """Paddle's own names. Muon's momentum must be `moment1`, or PaddleFormers drops it on resuming."""
    return "w_0" if slot == MASTER else f"{slot}_0"


def _position(topology: Topology) -> dict[str, list[int]]:
    groups = {"sharding": topology.sharding, "tensor": topology.tensor}
    stage = {"pipeline": [topology.stage, topology.stages]} if topology.stages > 1 else {}
    return {name: [group.rank, group.size] for name, group in groups.items()} | stage


def export(engine: Engine) -> dict[str, Any]:
    with engine.saving() as state:
        if repeated := [key for key, count in Counter(spec.key for spec in state.params).items() if count > 1]:
            raise ValueError(f"Two of the model's parameters are both named {repeated[0]}. Rename one.")
        tensors, numbers = {}, {spec: dict[str, int]() for spec in state.params}
        for each in state.resting_slices():
            spec, slot, values = each.spec, each.slot, each.values
            numbers[spec][slot.name] = values.shape[0]
            whole = slot.per_element and values.shape[0] == spec.size
            tensors[f"{spec.key}.{suffix(slot.name)}"] = internals.shaped(values, spec.shape) if whole else values
        identities = identity.describe(list(state.params))
    header = {
        "version": VERSION,
        "step": state.counts.updates,
        "position": _position(engine.topology),
        "plan": engine.placement.describe(),
        "parameters": {
            spec.key: {
                "shape": spec.shape,
                "numbers": numbers[spec],
                **choices.describe_state(state, spec),
                "slots": list(state.params[spec].stored),
                **identities.get(spec, {}),
            }
            for spec in state.params
        },
    }
    # As text, since paddle.load would turn some nested lists and tuples into tensors.
    return {HEADER: json.dumps(header), **tensors}


def read_vector(state: Mapping[str, Any], key: str, name: str, length: int) -> Tensor:
    if key not in state:
        raise ValueError(f"The state dict lacks {key!r}, for {name}. Load the whole dict that state_dict() gave.")
    value = state[key]
    if isinstance(value, tuple):  # paddle.Model.load unpickles by itself, and leaves (name, array).
        value = value[-1]
    value = value if isinstance(value, Tensor) else paddle.to_tensor(np.asarray(value), place=paddle.CPUPlace())
    if value.is_dist():
        raise ValueError(f"{key!r} is an auto-parallel tensor. Make it whole first, with dist.unshard_dtensor.")
    if math.prod(value.shape) != length:
        raise ValueError(
            f"{key!r} has shape {list(value.shape)}, but {name} needs {length} numbers. "
            "Is it from another model, or one rank's shard? save_checkpoint works at any world size."
        )
    return internals.flat(value)


def require_slots(spec: ParamSpec, saved: Iterable[str], needed: Iterable[str]) -> None:
    if differing := set(saved) ^ set(needed):
        causes = {"_int8": "momentum_dtype", "_remainder": "compact_master", MASTER: "dtype or multi_precision"}
        causes |= {"moment2_max": "amsgrad"}
        cause = next((causes[mark] for mark in causes if any(mark in slot for slot in differing)), "normuon_beta")
        other_way = " A checkpoint loads with any." * (cause in ("momentum_dtype", "compact_master"))
        raise ValueError(
            f"{spec.name} was saved with the state {sorted(saved)}, but now needs {sorted(needed)}. "
            f"Use the {cause} that it was saved with.{other_way}"
        )


def is_from_these_meshes(state: Mapping[str, Any]) -> bool:
    """Whether it was saved under auto-parallel, on as many ranks as there are now."""
    header, ranks = json.loads(state.get(HEADER, "{}")), paddle.distributed.get_world_size()
    plan = header.get("plan")
    on_meshes = isinstance(plan, dict) and any(isinstance(each, dict) and "mesh" in each for each in plan.values())
    return on_meshes and ranks > 1 and header["position"]["sharding"][1] == ranks


def _read_header(topology: Topology, state: Mapping[str, Any]) -> dict[str, Any]:
    header = json.loads(state[HEADER])
    if header["version"] > VERSION:
        raise ValueError(
            f"This state dict has format version {header['version']}, and this paddle_muon reads up to {VERSION}. "
            "Upgrade paddle_muon."
        )
    for kind, (rank, size) in _position(topology).items():
        if header["position"].get(kind, [rank, size]) != [rank, size]:
            raise ValueError(
                "This state dict is the shard of {} rank {} of {}, but this is rank {} of {}. Load each rank's own "
                "file, after wrapping the optimizer; or use save_checkpoint and load_checkpoint, which work at any "
                "world size.".format(kind, *header["position"][kind], rank, size)
            )
    return header


def load(engine: Engine, saved_state: Mapping[str, Any], frozen: Container[str], scheduler: LRScheduler | None) -> None:
    """Checks everything, on every rank, then replaces the state. `frozen` names the model's frozen parameters."""
    world = engine.topology.world
    with world.together():
        schedulers.require_state_for(scheduler, saved_state)
        header = _read_header(engine.topology, saved_state)
        saved = header["parameters"]
        specs = match(
            saved,
            engine.trainable(),
            {spec: spec.key for spec in engine.specs},
            () if engine.topology.sharding.size > 1 else frozen,
        )
        restored, vectors = {}, {}
        for spec in specs:
            about = saved[spec.key]
            if about["shape"] != spec.shape:
                raise ValueError(f"{spec.name} has shape {spec.shape}, but was saved with {about['shape']}.")
            if changed := choices.restore(spec, about):
                restored[spec] = changed
            require_slots(spec, about["slots"], engine.describe_state(changed or spec).stored)
            for slot, length in about["numbers"].items():
                vectors[spec, slot] = read_vector(saved_state, f"{spec.key}.{suffix(slot)}", spec.name, length)
        plan = header["plan"] if engine.topology.sharding.size > 1 else None
        engine.placement.require_followable(plan, specs)
        first_step_check = identity.require_same_parameters({spec: saved[spec.key] for spec in specs})

    differs = restored or set(specs) != set(engine.state.params) or header["plan"] != engine.placement.describe()
    afresh = any(world.share(bool(differs)))  # Choosing owners takes every rank.
    powers, schedule = [about["powers"] for about in saved.values()], saved_state.get(schedulers.KEY)
    step = header["step"] if "step" in header else step_count.infer(engine, powers, schedule, world)
    with engine.loading(world, specs, restored if afresh else None, plan) as state:
        for each in state.resting_slices():
            internals.write(each.values, vectors[each.spec, each.slot.name])
        for spec in specs:
            state.powers[spec.index] = saved[spec.key]["powers"]
        state.counts.restore(step)
    engine.first_step_check = first_step_check
    choices.announce(restored)


def match(
    saved: Iterable[str], trainable: list[ParamSpec], keys: Mapping[ParamSpec, str], frozen: Container[str]
) -> list[ParamSpec]:
    """The specs that have saved state. Every trainable one must, and only frozen ones' state may be left over."""
    saved = set(saved)
    left_over = sorted(saved - set(keys.values()))
    unknown = [name for name in left_over if name not in frozen]
    missing = [spec.name for spec in trainable if keys[spec] not in saved]
    if unknown or missing:
        problems = [f"has no state for {some(missing)}"] * bool(missing)
        problems += [f"has state for {some(unknown)}, which this optimizer lacks"] * bool(unknown)
        raise ValueError(
            f"The saved optimizer {', and '.join(problems)}. Build the optimizer as it was built when saved, with "
            "the same model=. To keep a frozen parameter's state, list it in parameters=."
        )
    if left_over:
        warn(f"The saved state of {some(left_over)} is left out, since this optimizer does not train them any more.")
    return [spec for spec, key in keys.items() if key in saved]


def some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
