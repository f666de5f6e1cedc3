"""Saves one atomic checkpoint of the model, the optimizer and its scheduler."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from .._paddle import memory
from ..core.interrupts import signals_deferred
from ..core.validation import require_choice
from ..distributed.meshes import equal_range
from ..distributed.topology import Topology
from ..params.models import OneOrMoreModels, as_model
from ..params.specs import ParamSpec
from ..params.storage import elements_of, own_elements
from ..rules.base import Slot
from ..state.manager import StateManager
from ..state.slices import slot_range
from . import background, choices, fit, folders, schedulers, settings
from . import extra as extras
from . import manifest as manifests
from .background import PendingSave
from .inventory import ModelTensor, inventory, open_optimizer
from .manifest import Manifest
from .parts import Stored
from .tensor_file import widest_first
from .writer import PartWriter, Share

_MIB = 1 << 20
_BUFFER_BYTES = 64 * _MIB
_host_copies: weakref.WeakKeyDictionary[StateManager, list[np.ndarray]] = weakref.WeakKeyDictionary()
"""The memory of each optimizer's non-blocking saves. It is kept from one to the next."""


@signals_deferred()
def save_checkpoint(
    path: str | os.PathLike[str], model: OneOrMoreModels, optimizer: Any, extra: Any = None, *, blocking: bool = True
) -> PendingSave | None:
    """Saves the model, the optimizer, its scheduler and `extra` in the directory `path`. Every rank calls it.

    An earlier checkpoint in `path` stays whole until the new one is complete.

    Args:
        path: A directory that every rank can see. It is made if need be.
        model: The model, wrapped or not, or a list or a dict of several. It must hold every parameter that the
            optimizer trains.
        optimizer: A `Muon`, wrapped or not.
        extra: Your own state, such as the position in the data: numbers, strings, NumPy arrays, tensors and
            `paddle.get_rng_state()`, in lists and dicts. Each rank gets its own back, and one that gives None
            gets the first rank's.
        blocking: If false, it returns once everything is copied to host memory, and writes while training goes on.
            The optimizer keeps that memory for its next save.

    Returns:
        None, or with `blocking=False` a handle. Its `wait()` returns when the checkpoint is complete, or raises. If no
        rank has seen its error, the next save raises that once it has saved. With no next save, the job's
        exit status is 1.

    Examples:
        >>> import tempfile
        >>> import paddle
        >>> from paddle_muon import Muon, save_checkpoint
        >>> model = paddle.nn.Linear(8, 8)
        >>> optimizer, path = Muon(model=model), tempfile.mkdtemp()
        >>> save_checkpoint(path, model, optimizer, extra={"step": 100})
        >>> saving = save_checkpoint(path, model, optimizer, blocking=False)
        >>> saving.wait()
    """
    model = as_model(model)
    root = Path(os.path.expanduser(path)).absolute()
    muon, topology, scheduler = open_optimizer(model, optimizer)
    state, world = muon.muon_state, topology.world
    with world.together():
        require_choice("blocking", blocking, (True, False))
        earlier = background.finish_earlier_save()
        with state.working():
            state.require_whole()
            packed = extras.Packed(extra)
            schedule = scheduler and extras.plain(schedulers.record(scheduler), "The scheduler")
        _require_usable(root)
        if world.rank == 0 and root.is_dir():
            manifests.remove_unused_parts(root)
    with contextlib.ExitStack() as stack:
        with world.together():  # It makes the state if need be, for which one rank may lack the room.
            stack.enter_context(state.saving())
        held, everywhere = inventory(model, state, topology)
        own = f"parts-{secrets.token_hex(6)}", blocking, packed.digest, earlier and earlier.failure()
        names, modes, digests, failures = zip(*world.share(own))
        if len(set(modes)) > 1:
            raise ValueError("Some ranks save with blocking=False and others do not. Give all the same value.")
        directory, ranges = root / names[0], _distributed_ranges(held)
        writer = _make_writer(directory, state, blocking)
        try:
            with world.together():
                if world.rank == 0:
                    directory.mkdir(parents=True)
                    folders.require_rename(root, inside=directory)
            with world.together():
                _require_in_sight(directory)
                _add_model(writer, held, ranges, packed.tensors(world.rank, digests[0]), topology)
                about = _add_state(writer, held, state, topology)
                if blocking:
                    folders.sync(directory)
                else:
                    background.marker(directory, world.rank, "writing").touch()
            reports = world.share(_report(writer, about, held, settings.changes(muon)))
            manifest = None
            with world.together():
                if world.rank == 0:
                    manifest = Manifest(directory.name, {}, {}, {}, schedule, packed.value, packed.places)
                    manifest.counts, manifest.ranks = state.counts.record(), world.size
                    _merge(manifest, reports)
                    fit.require_same_tensors(root, manifest, everywhere, everywhere)
                    if blocking:
                        manifests.require_present(root, manifest, manifest.files)
        except Exception:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    pending = None if blocking else PendingSave(directory, writer, world.rank, world.size, manifest)
    with world.together():
        if manifest and blocking:
            manifests.write(root, manifest)
            manifests.remove_parts(root, but=directory.name)
    background.report_unseen(earlier, failures)
    return pending


def _make_writer(directory: Path, state: StateManager, blocking: bool) -> PartWriter:
    prefix = f"rank{dist.get_rank()}"
    if blocking or state.store.on_disk:  # State on disk may not fit in memory, so it is written at once.
        return PartWriter(directory, prefix, min(max(state.options.max_group_bytes // 2, _MIB), _BUFFER_BYTES))
    return PartWriter(directory, prefix, _BUFFER_BYTES, _host_copies.setdefault(state, []))


def _require_usable(root: Path) -> None:
    if folders.exists(root) and not root.is_dir():
        raise NotADirectoryError(f"{root} is a file. A checkpoint is a directory: choose another path.")
    if folders.exists(root / manifests.NAME) and not any(map(manifests.PARTS.fullmatch, os.listdir(root))):
        raise FileExistsError(f"{root / manifests.NAME} is not a checkpoint's. Choose another directory.")


def _require_in_sight(directory: Path) -> None:
    if not folders.exists(directory):
        raise FileNotFoundError(f"The first rank's {directory} is missing. Every rank must see the whole directory.")


def _distributed_ranges(held: dict[str, ModelTensor]) -> dict[str, tuple[Tensor, int] | None]:
    """What this rank writes of each auto-parallel tensor. It has the trained ones already, and gathers the others."""
    ranges: dict[str, tuple[Tensor, int] | None] = {}
    for name, item in held.items():
        if item.tensor.is_dist() and item.spec and item.spec.owned_copy:
            ranges[name] = item.spec.owned_copy.values, item.spec.owned_copy.start
        elif item.tensor.is_dist():
            ranges[name] = equal_range(name, item.tensor)
    return ranges


def _add_model(
    writer: PartWriter,
    held: dict[str, ModelTensor],
    ranges: dict[str, tuple[Tensor, int] | None],
    extra: dict[str, np.ndarray],
    topology: Topology,
) -> None:
    """In a file of their own, so that loading the weights reads none of the state."""
    shares: dict[str, Share] = {}
    values: dict[str, Callable[[], Tensor]] = {}  # Late, since a tensor that is not contiguous gives a copy.
    for name, item in held.items():
        tensor, key = item.tensor, f"model/{name}"
        start, stop = own_elements(tensor)
        if gathered := ranges.get(name):
            vector, start = gathered
            stop = start + vector.shape[0]
            values[key] = functools.partial(memory.flat, vector)
        elif name not in ranges and item.written_here:
            values[key] = functools.partial(elements_of, tensor, start, stop)
        if key in values and start < stop:
            dtype = memory.dtype_name(tensor.dtype)
            shares[key] = Share(key, dtype, tensor.shape, start, stop, item.split, topology.tensor.rank)
    for key, data in extra.items():
        shares[key] = Share(key, "uint8", data.shape, 0, len(data))
        values[key] = functools.partial(memory.from_numpy, data)
    keys = widest_first({key: share.dtype for key, share in shares.items()})
    writer.add_file([shares[key] for key in keys], (values[key]() for key in keys))


def _add_state(
    writer: PartWriter, held: dict[str, ModelTensor], state: StateManager, topology: Topology
) -> dict[str, Any]:
    """Returns this rank's share of the manifest's `parameters`."""
    position = topology.tensor.rank
    names = {item.spec: name for name, item in held.items() if item.spec}

    def is_saved_here(spec: ParamSpec, slot: Slot) -> bool:
        repeated = spec.split and not slot.split and position > 0
        return state.distributor.ownership.is_first_copy(spec, topology) and not repeated

    shares, about = [], {}
    for owned in (owned for batch in state.batches for owned in batch.slices):
        name = names[owned.spec]
        for slot in state.params[owned.spec].slots.values():
            start, stop = slot_range(owned, slot)
            if start < stop and is_saved_here(owned.spec, slot):
                shares.append(Share(f"{slot.name}/{name}", "float32", slot.shape, start, stop, slot.split, position))
                about[name] = choices.describe_state(state, owned.spec)
    slices = state.slices_with_edits()
    writer.add_file(shares, (each.values for each in slices if is_saved_here(each.spec, each.slot)))
    return about


def _report(
    writer: PartWriter, parameters: dict[str, Any], held: dict[str, ModelTensor], changes: settings.Changes
) -> dict[str, Any]:
    """This rank's share of the manifest."""
    known = {name: item.known for name, item in held.items() if item.known}
    return {
        "files": writer.files,
        "tensors": writer.tensors,
        "parameters": parameters,
        "aliases": {alias: name for name, item in held.items() for alias in item.aliases},
        "settings": changes,
        "frozen": [name for name, item in held.items() if item.spec and item.tensor.stop_gradient],
        "layouts": {name: spec.choice.record() for name, spec in known.items() if spec.choice.info},
    }


def _merge(manifest: Manifest, reports: list[Any]) -> None:
    frozen: dict[str, None] = {}
    for report in reports:
        for field in ("files", "parameters", "aliases", "settings", "layouts"):
            getattr(manifest, field).update(report[field])
        frozen |= dict.fromkeys(report["frozen"])
        for key, stored in report["tensors"].items():
            manifest.tensors.setdefault(key, Stored(stored.dtype, stored.shape, stored.split, [])).parts += stored.parts
    manifest.frozen = [name for name in frozen if name not in manifest.parameters]
    manifest.layouts = {name: record for name, record in manifest.layouts.items() if name not in manifest.parameters}
    manifests.require_whole(manifest)
