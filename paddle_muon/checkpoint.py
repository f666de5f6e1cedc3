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

from . import internals
from .muon import Muon, find_muon
from .parallel.fleet_hook import chain
from .saving import fit, routes
from .saving import manifest as manifests
from .saving.inventory import Held, inventory
from .saving.manifest import Manifest
from .saving.parts import PartReader, PartWriter, Stored, sync
from .saving.state_dict import match
from .step.holdings import Holdings

_MIB = 1 << 20


def save_checkpoint(path: str | os.PathLike[str], model: nn.Layer, optimizer: Any, extra: Any = None) -> None:
    """Saves the model, the optimizer, its scheduler and `extra` in the directory `path`. Every rank calls it.

    An earlier checkpoint in `path` stays whole until the new one is complete. `extra` is anything that JSON
    holds; the first rank's is kept.
    """
    root, (muon, scheduler) = Path(path), _prepare(model, optimizer)
    world = muon._holdings.placement.topology.world
    with world.together():
        extra = manifests.plain(extra, "extra")
        schedule = scheduler and manifests.plain(fit.scheduler_record(scheduler), "The scheduler")
        if root.exists() and not root.is_dir():
            raise NotADirectoryError(f"{root} is a file. A checkpoint is a directory: choose another path.")
        if (root / manifests.NAME).exists() and not any(map(manifests.PARTS.fullmatch, os.listdir(root))):
            raise FileExistsError(f"{root / manifests.NAME} is not a checkpoint's. Choose another directory.")
    with muon._ready() as holdings:
        held, everywhere = inventory(model, holdings)
        directory = root / world.share(f"parts-{secrets.token_hex(6)}")[0]
        try:
            with world.together():
                report = _write_parts(directory, held, holdings)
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
            for old in root.iterdir():
                if manifests.PARTS.fullmatch(old.name) and old != directory:
                    shutil.rmtree(old, ignore_errors=True)


def _write_parts(directory: Path, held: dict[str, Held], holdings: Holdings) -> tuple[Any, ...]:
    """Returns this rank's share of the manifest: files, tensors and parameters."""
    placement, about = holdings.placement, {}
    position = placement.topology.tensor.rank
    names = {item.entry: name for name, item in held.items() if item.entry}
    directory.mkdir(parents=True, exist_ok=True)
    # Half a batch, since safetensors copies a file's tensors while it writes them.
    file_bytes = min(max(holdings.options.max_group_bytes // 2, _MIB), 64 * _MIB)
    writer = PartWriter(directory, f"rank{dist.get_rank()}", file_bytes)
    for name, item in held.items():
        if item.written_here:
            writer.add(f"model/{name}", internals.flat(item.tensor), 0, item.tensor.shape, item.split(name), position)
    for batch, state in holdings.lend(holdings.batches, write=False):
        for shard in holdings.shards(batch, state):
            entry = shard.entry
            shape, split = holdings.slot_geometry(entry, shard.slot)
            repeated = entry.split and not split and position > 0
            if placement.is_first_copy(entry) and not repeated:
                writer.add(f"{shard.slot}/{names[entry]}", shard.values, shard.start, shape, split, position)
                about[names[entry]] = routes.describe_state(holdings, entry)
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


def load_checkpoint(path: str | os.PathLike[str], model: nn.Layer, optimizer: Any) -> Any:
    """Loads what `save_checkpoint` wrote, at any world size, and returns its `extra`. Every rank calls it.

    If anything is wrong, every rank raises, and the model and the optimizer are as they were.
    """
    root, (muon, scheduler) = Path(path), _prepare(model, optimizer)
    holdings = muon._holdings
    world = holdings.placement.topology.world
    held, everywhere = inventory(model, holdings)
    names = {item.entry: name for name, item in held.items() if item.entry}
    with world.together():
        manifest = manifests.read(root)
        manifests.verify_files(root, manifest, world.rank, world.size)
        fit.require_same_tensors(root, manifest, held, everywhere)
        fit.require_same_scheduler(root, manifest, scheduler)
        here = [name for name in manifest.parameters if name in held or name not in everywhere]
        entries = match(holdings, here, muon._trainable(), names)
        restored = dict(fit.restored_routes(root, manifest, entries, names, holdings))
        for name, item in held.items():
            split = item.split(name, restored)
            fit.require_fit(root, manifest, "model", name, item.tensor.shape, split, item.tensor.dtype)

    with holdings.working():
        if any(world.share(bool(restored) or not set(holdings.placed) <= set(entries))):
            routes.adopt(holdings, restored)
        holdings.started = False
        holdings.plan(muon._among_own(entries))
        with world.together():
            holdings.allocate()
        with world.together():
            _read_parts(PartReader(root / manifest.directory, manifest.tensors), held, holdings)
    for entry in entries:
        holdings.powers[entry.index] = manifest.parameters[names[entry]]["powers"]
    holdings.start()
    if scheduler and manifest.scheduler:
        fit.restore_scheduler(scheduler, manifest.scheduler)
    routes.announce(restored)
    return manifest.extra


def _read_parts(reader: PartReader, held: dict[str, Held], holdings: Holdings) -> None:
    position, step = holdings.placement.topology.tensor.rank, max(holdings.options.max_elements, _MIB // 4)
    for name, item in held.items():
        vector = internals.flat(item.tensor)
        for start in range(0, vector.shape[0], step):
            target = internals.span(vector, start, min(start + step, vector.shape[0]))
            reader.fill(f"model/{name}", target, start, item.tensor.shape, item.split(name), position)
        if not item.tensor.is_contiguous():  # Then `vector` is a copy.
            paddle.assign(vector.reshape(item.tensor.shape), item.tensor)
    names = {item.entry: name for name, item in held.items()}
    for batch, state in holdings.lend(holdings.batches):
        for shard in holdings.shards(batch, state):
            shape, split = holdings.slot_geometry(shard.entry, shard.slot)
            reader.fill(f"{shard.slot}/{names[shard.entry]}", shard.values, shard.start, shape, split, position)


def _prepare(model: nn.Layer, optimizer: Any) -> tuple[Muon, LRScheduler | None]:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}.")
    muon = find_muon(optimizer)
    for link in chain(optimizer):
        if hasattr(type(link), "reset_param_storage"):
            link.reset_param_storage()
    muon._trainable()  # Under Paddle's own sharder, this is where Muon learns the topology.
    placement = muon._holdings.placement
    placement.topology = placement.topology_for_replicas()
    return muon, muon._learning_rate if isinstance(muon._learning_rate, LRScheduler) else None
