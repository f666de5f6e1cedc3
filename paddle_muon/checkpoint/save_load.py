"""One atomic checkpoint of model, optimizer and scheduler, which loads at any world size."""

from __future__ import annotations

import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.optimizer.lr import LRScheduler

from .. import internals
from ..distributed.topology import Topology
from ..engine import Engine, find_engine
from ..interrupts import signals_deferred
from ..state.optimizer_state import OptimizerState
from . import choices, fit, schedulers
from . import manifest as manifests
from .inventory import ModelTensor, inventory
from .manifest import Manifest
from .parts import PartReader, PartWriter, Stored, sync
from .state_dict import match

_MIB = 1 << 20


@signals_deferred()
def save_checkpoint(path: str | os.PathLike[str], model: nn.Layer, optimizer: Any, extra: Any = None) -> None:
    """Saves the model, the optimizer, its scheduler and `extra` in the directory `path`. Every rank calls it.

    An earlier checkpoint in `path` stays whole until the new one is complete.

    Args:
        path: A directory that every rank can see. It is made if need be.
        model: The model, wrapped or not. It must hold every parameter that the optimizer trains.
        optimizer: A `Muon`, wrapped or not.
        extra: Anything that JSON holds, such as the step and the position in the data. The first rank's is kept.

    Examples:
        >>> import tempfile
        >>> import paddle
        >>> from paddle_muon import Muon, save_checkpoint
        >>> model = paddle.nn.Linear(8, 8)
        >>> save_checkpoint(tempfile.mkdtemp(), model, Muon(model=model), extra={"step": 100})
    """
    root, (engine, topology, scheduler) = Path(path), _prepare(model, optimizer)
    world = topology.world
    with world.together(), engine.working():
        engine.require_whole()
        extra = manifests.plain(extra, "extra")
        schedule = scheduler and manifests.plain(schedulers.record(scheduler), "The scheduler")
        if root.exists() and not root.is_dir():
            raise NotADirectoryError(f"{root} is a file. A checkpoint is a directory: choose another path.")
        if (root / manifests.NAME).exists() and not any(map(manifests.PARTS.fullmatch, os.listdir(root))):
            raise FileExistsError(f"{root / manifests.NAME} is not a checkpoint's. Choose another directory.")
        if world.rank == 0 and root.is_dir():
            _remove_unused_parts(root)
    with engine.saving() as state:
        held, everywhere = inventory(model, engine.specs, topology)
        directory = root / world.share(f"parts-{secrets.token_hex(6)}")[0]
        try:
            with world.together():
                report = _write_parts(directory, held, state, topology, engine.options.max_group_bytes)
            reports = world.share(report)
            with world.together():
                if world.rank == 0:
                    manifest = _merge(directory.name, reports, schedule, extra)
                    manifests.require_loadable(root, manifest)
                    fit.require_same_tensors(root, manifest, everywhere, everywhere)
        except Exception:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    with world.together():
        if world.rank == 0:
            manifests.write(root, manifest)
            _remove_parts(root, but=directory.name)


def _remove_unused_parts(root: Path) -> None:
    """Killed saves leave theirs behind, and those could fill the disk before any save succeeds."""
    try:
        _remove_parts(root, but=manifests.read(root).directory)
    except FileNotFoundError:
        _remove_parts(root, but=None)
    except ValueError:  # The manifest is damaged or newer, so it cannot say which are in use.
        pass


def _remove_parts(root: Path, but: str | None) -> None:
    for old in root.iterdir():
        if manifests.PARTS.fullmatch(old.name) and old.name != but:
            shutil.rmtree(old, ignore_errors=True)


def _write_parts(
    directory: Path, held: dict[str, ModelTensor], state: OptimizerState, topology: Topology, batch_bytes: int
) -> tuple[Any, ...]:
    """Returns this rank's share of the manifest: files, tensors and parameters."""
    position, about = topology.tensor.rank, {}
    names = {item.spec: name for name, item in held.items() if item.spec}
    directory.mkdir(parents=True, exist_ok=True)
    # Half a batch, since safetensors copies a file's tensors while it writes them.
    writer = PartWriter(directory, f"rank{dist.get_rank()}", min(max(batch_bytes // 2, _MIB), 64 * _MIB))
    for name, item in held.items():
        if item.written_here:
            writer.add(f"model/{name}", internals.flat(item.tensor), 0, item.tensor.shape, item.split(name), position)
    for each in state.lent_slices(write=False):
        spec, slot = each.spec, each.slot
        repeated = spec.split and not slot.split and position > 0
        if topology.is_first_copy(spec) and not repeated:
            writer.add(f"{slot.name}/{names[spec]}", each.values, each.start, slot.shape, slot.split, position)
            about[names[spec]] = choices.describe_state(state, spec)
    writer.flush()
    sync(directory)
    return writer.files, writer.tensors, about


def _merge(directory: str, reports: list[Any], schedule: Any, extra: Any) -> Manifest:
    manifest = Manifest(directory, {}, {}, {}, schedule, extra)
    for files, tensors, about in reports:
        manifest.files |= files
        manifest.parameters |= about
        for key, stored in tensors.items():
            manifest.tensors.setdefault(key, Stored(stored.dtype, stored.shape, stored.split, [])).parts += stored.parts
    return manifest


@signals_deferred()
def load_checkpoint(path: str | os.PathLike[str], model: nn.Layer, optimizer: Any) -> Any:
    """Loads what `save_checkpoint` wrote, at any world size, and returns its `extra`. Every rank calls it.

    It checks everything first. If anything is wrong, every rank raises, and the model and the optimizer are as they
    were. If reading then fails, the optimizer refuses to step or save until another load succeeds.

    Args:
        path: The directory that `save_checkpoint` wrote.
        model: The model, built and cast as it was when saved.
        optimizer: A `Muon` over it, wrapped as it will be for training.

    Examples:
        >>> import tempfile
        >>> import paddle
        >>> from paddle_muon import Muon, load_checkpoint, save_checkpoint
        >>> model, path = paddle.nn.Linear(8, 8), tempfile.mkdtemp()
        >>> optimizer = Muon(model=model)
        >>> save_checkpoint(path, model, optimizer, extra={"step": 100})
        >>> load_checkpoint(path, model, optimizer)
        {'step': 100}
    """
    root, (engine, topology, scheduler) = Path(path), _prepare(model, optimizer)
    world = topology.world
    held, everywhere = inventory(model, engine.specs, topology)
    found = {item.spec: name for name, item in held.items()}
    names = {spec: found[spec] for spec in engine.specs if spec in found}
    with world.together():
        manifest = manifests.read(root)
        manifests.verify_files(root, manifest, world.rank, world.size)
        fit.require_same_tensors(root, manifest, held, everywhere)
        fit.require_same_scheduler(root, manifest, scheduler)
        here = [name for name in manifest.parameters if name in held or name not in everywhere]
        frozen = {name for name, item in held.items() if item.tensor.stop_gradient and not item.spec}
        specs = match(here, engine.trainable(), names, frozen)
        restored = dict(fit.restored_choices(root, manifest, specs, names, engine))
        for name, item in held.items():
            split = item.split(name, restored)
            fit.require_fit(root, manifest, "model", name, item.tensor.shape, split, item.tensor.dtype)

    afresh = any(world.share(bool(restored) or not engine.state.params.keys() <= set(specs)))
    own = engine.stepped_here(specs) if topology.sharding.size > 1 else specs
    reader = PartReader(
        root / manifest.directory, manifest.tensors, min(max(engine.options.max_group_bytes // 2, _MIB), 8 * _MIB)
    )
    with engine.loading(world, own, restored if afresh else None) as state, reader:
        _read_model(reader, held, topology.tensor.rank, max(engine.options.max_elements, _MIB // 4))
        for each in state.lent_slices(write=True):
            slot, key = each.slot, f"{each.slot.name}/{names[each.spec]}"
            reader.fill(key, each.values, each.start, slot.shape, slot.split, topology.tensor.rank)
        for spec in specs:
            state.powers[spec.index] = manifest.parameters[names[spec]]["powers"]
    if scheduler and manifest.scheduler:
        schedulers.restore(scheduler, manifest.scheduler["state"], manifest.scheduler["attributes"])
    choices.announce(restored)
    return manifest.extra


def _read_model(reader: PartReader, held: dict[str, ModelTensor], position: int, step: int) -> None:
    for name, item in held.items():
        vector = internals.flat(item.tensor)
        for start in range(0, vector.shape[0], step):
            target = internals.span(vector, start, min(start + step, vector.shape[0]))
            reader.fill(f"model/{name}", target, start, item.tensor.shape, item.split(name), position)
        if not item.tensor.is_contiguous():  # Then `vector` is a copy.
            paddle.assign(vector.reshape(item.tensor.shape), item.tensor)


def _prepare(model: nn.Layer, optimizer: Any) -> tuple[Engine, Topology, LRScheduler | None]:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}.")
    engine, links = find_engine(optimizer), list(internals.wrapped_optimizers(optimizer))
    for link in links:
        if hasattr(type(link), "reset_param_storage"):
            link.reset_param_storage()
    rate = links[-1]._learning_rate
    return engine, engine.topology.with_replicas(), rate if isinstance(rate, LRScheduler) else None
