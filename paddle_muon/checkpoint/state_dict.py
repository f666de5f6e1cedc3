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

from .._paddle import memory, optimizers
from ..core.notices import warn
from ..distributed.state_layout import laid_out
from ..distributed.topology import Topology
from ..params.specs import ParamSpec
from ..state.encodings import MASTER
from ..state.manager import StateManager
from ..state.slices import StateSource
from ..state.views import ONE_RANKS_SHARD
from . import choices, identity, schedulers, settings, step_count

VERSION = 3
HEADER = "muon_state"
POWERS = ("beta1_pow_acc_0", "beta2_pow_acc_0")


def suffix(slot: str) -> str:
    """Paddle's own names. Muon's momentum must be `moment1`, or PaddleFormers drops it on resuming."""
    return "w_0" if slot == MASTER else f"{slot}_0"


def _position(topology: Topology) -> dict[str, list[int]]:
    groups = {"sharding": topology.sharding, "tensor": topology.tensor}
    stage = {"pipeline": [topology.stage, topology.stages]} if topology.stages > 1 else {}
    return {name: [group.rank, group.size] for name, group in groups.items()} | stage


def export(muon: Any) -> dict[str, Any]:
    manager: StateManager = muon.muon_state
    with manager.saving(alone=True):
        keys = manager.parameters.keys
        if repeated := [key for key, count in Counter(keys[spec] for spec in manager.params).items() if count > 1]:
            raise ValueError(f"Two of the model's parameters are both named {repeated[0]}. Rename one.")
        tensors = {}
        numbers: dict[ParamSpec, dict[str, int]] = {spec: {} for spec in manager.params}
        for part in manager.resting_slices():
            spec, slot, values = part.spec, part.slot, part.values
            numbers[spec][slot.name] = values.shape[0]
            if slot.per_element and values.shape[0] == spec.size:
                values = memory.shaped(values, spec.shape)
            view = manager.views.with_own_size(values)
            tensors[f"{keys[spec]}.{suffix(slot.name)}"] = values.cpu() if view is None else view
        identities = identity.describe(list(manager.params))
        edited = manager.fingerprints({spec.index for spec in manager.edits.may_have_edits(manager.edited_batches())})
    topology = manager.topology
    for tensor in tensors.values() if topology.sharding.size > 1 or topology.tensor.size > 1 else ():
        setattr(tensor, ONE_RANKS_SHARD, True)
    header = {
        "version": VERSION,
        "step": manager.counts.updates,
        "skipped_steps": manager.counts.skipped,
        "settings": settings.changes(muon),
        "frozen": [
            key
            for spec, key in keys.items()
            if spec not in manager.params and (spec.param.stop_gradient or manager.distributor.gradients)
        ],
        "position": _position(topology),
        **({"state_layout": "even"} if manager.is_even else {}),
        "plan": manager.distributor.record_owners(keys),
        "parameters": {
            keys[spec]: {
                "shape": spec.shape,
                "numbers": numbers[spec],
                **choices.describe_state(manager, spec),
                "slots": list(manager.params[spec].stored),
                **identities.get(spec, {}),
                **({"edited": edited[spec]} if spec in edited else {}),
            }
            for spec in manager.params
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
    return memory.flat(value)


def require_slots(spec: ParamSpec, saved: Iterable[str], needed: Iterable[str]) -> None:
    if differing := set(saved) ^ set(needed):
        causes = {"_int8": "momentum_dtype", "_remainder": "compact_master", MASTER: "dtype or multi_precision"}
        causes |= {"moment2_max": "amsgrad", "warmth": "update_size"}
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


def load(muon: Any, saved_state: Mapping[str, Any], frozen: Container[str]) -> None:
    """Checks everything, on every rank, then replaces the state. `frozen` names the model's frozen parameters."""
    manager: StateManager = muon.muon_state
    world, keys = manager.topology.world, manager.parameters.keys
    is_sharded = manager.topology.sharding.size > 1
    with world.together():
        load_scheduler = schedulers.loader_from(optimizers.scheduler_of(muon), saved_state)
        header = _read_header(manager.topology, saved_state)
        load_settings = settings.loader(muon, header.get("settings", {}))
        was_frozen = set(header.get("frozen", ()))
        needed = [spec for spec in manager.parameters.trainable() if keys[spec] not in was_frozen]
        specs = match(header["parameters"], needed, keys, () if is_sharded else frozen)
        saved = {spec: header["parameters"][keys[spec]] for spec in specs}
        as_saved, vectors, even = [], {}, header.get("state_layout") == "even"
        for spec, about in saved.items():
            if about["shape"] != spec.shape:
                raise ValueError(f"{spec.name} has shape {spec.shape}, but was saved with {about['shape']}.")
            if changed := choices.restore(spec, about):
                as_saved.append(changed)
            as_loaded = laid_out(changed or spec, manager.topology, even)
            require_slots(spec, about["slots"], manager.describe(as_loaded).stored)
            for slot, length in about["numbers"].items():
                vectors[spec.index, slot] = read_vector(saved_state, f"{keys[spec]}.{suffix(slot)}", spec.name, length)
        owners = manager.distributor.read_owners(header["plan"], keys) if is_sharded else None
        by_index = {spec.index: spec for spec in (*manager.specs, *as_saved)}
        laid = [laid_out(spec, manager.topology, even) for spec in by_index.values()]
        check_at_first_step = identity.require_same_parameters(saved, keys)
    updates = header.get("step")
    if updates is None:
        powers = [about["powers"] for about in header["parameters"].values()]
        updates = step_count.infer(manager, powers, saved_state.get(schedulers.KEY), world)
    source = StateSource(
        [spec.index for spec in specs],
        lambda part: memory.write(part.values, vectors[part.spec.index, part.slot.name]),
        {spec.index: about["powers"] for spec, about in saved.items()},
        updates,
        header.get("skipped_steps", 0),
        encoded=True,
        as_saved=[new for new, old in zip(laid, manager.specs) if new is not old],
        owners=owners,
        has_other_owners=header["plan"] != manager.distributor.record_owners(keys),
        load_scheduler=load_scheduler,
        load_settings=load_settings,
        edited_weights={spec.index: about["edited"] for spec, about in saved.items() if "edited" in about},
        check_at_first_step=check_at_first_step,
    )
    manager.restore(source, world)
    choices.announce(as_saved)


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
