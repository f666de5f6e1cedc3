"""One atomic checkpoint of model, optimizer and scheduler, which loads at any world size."""

from __future__ import annotations

import math
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.optimizer.lr import LRScheduler

from . import internals
from .muon import Muon, find_muon
from .parallel.fleet_hook import chain
from .params.discovery import unwrap
from .params.entries import Entry, tensor_split
from .params.forms import Split
from .saving import manifest as manifests
from .saving import routes
from .saving.manifest import Manifest
from .saving.parts import PartReader, PartWriter, Stored, sync, whole_shape
from .saving.state_dict import match, require_slots, some


@dataclass
class _Held:
    """A parameter or buffer of the model."""

    tensor: Tensor
    entry: Entry | None
    holders: list[int]
    """The ranks that have the same values, or the same tensor-parallel shard of them."""

    def split(self, name: str, restored: dict[Entry, Entry] | None = None) -> Split | None:
        if self.entry is None:
            return tensor_split(name, self.tensor)
        return (restored or {}).get(self.entry, self.entry).split


def save_checkpoint(path: str | os.PathLike[str], model: nn.Layer, optimizer: Any, extra: Any = None) -> None:
    """Saves the model, the optimizer, its scheduler and `extra` in the directory `path`. Every rank calls it.

    An earlier checkpoint in `path` stays whole until the new one is complete. `extra` is anything that JSON
    holds; the first rank's is kept.
    """
    root, muon = Path(path), _prepare(model, optimizer)
    holdings = muon._holdings
    topology = holdings.placement.topology
    world, own = topology.world, dist.get_rank()
    with world.together():
        extra = manifests.plain(extra, "extra")
        scheduler = _scheduler(muon)
        schedule = scheduler and manifests.plain(scheduler.state_dict(), "The scheduler's state")
        if root.exists() and not root.is_dir():
            raise NotADirectoryError(f"{root} is a file. A checkpoint is a directory: choose another path.")
        if (root / manifests.NAME).exists() and not any(map(manifests.PARTS.fullmatch, os.listdir(root))):
            raise FileExistsError(f"{root / manifests.NAME} is not a checkpoint's. Choose another directory.")
    with muon._ready():
        held = _inventory(model, muon)
        names = {item.entry: name for name, item in held.items() if item.entry}
        directory = root / world.share(f"parts-{secrets.token_hex(6)}")[0]
        writer = PartWriter(directory, f"rank{own}", min(max(holdings.options.max_group_bytes, 1 << 20), 1 << 26))
        try:
            with world.together():
                directory.mkdir(parents=True, exist_ok=True)
                for number, (name, item) in enumerate(held.items()):
                    # Parameters are the same on all holders, so they share the work. Buffers need not be.
                    if item.holders[number % len(item.holders) if item.entry else 0] == own:
                        shape = item.tensor.shape
                        writer.add(
                            f"model/{name}",
                            internals.flat(item.tensor),
                            0,
                            shape,
                            item.split(name),
                            topology.tensor.rank,
                        )
                for batch, state in holdings.lend(holdings.batches, write=False):
                    for shard in holdings.shards(batch, state):
                        shape, split = holdings.slot_geometry(shard.entry, shard.slot)
                        repeated = shard.entry.split and not split and topology.tensor.rank > 0
                        if holdings.placement.is_first_copy(shard.entry) and not repeated:
                            key = f"{shard.slot}/{names[shard.entry]}"
                            writer.add(key, shard.values, shard.start, shape, split, topology.tensor.rank)
                writer.flush()
                sync(directory)
            about = {
                names[entry]: {
                    "slots": list(holdings.slots(entry)),
                    "powers": holdings.powers[entry.index].tolist(),
                    **routes.record(entry.route),
                }
                for entry in holdings.placed
                if f"moment1/{names[entry]}" in writer.tensors
            }
            reports = world.share((writer.files, writer.tensors, about))
            with world.together():
                if world.rank == 0:
                    manifest = _merge(directory.name, reports, schedule, extra)
                    manifests.require_loadable(root, manifest)
        except Exception:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    with world.together():
        if world.rank == 0:
            manifests.write(root, manifest)
            for old in root.iterdir():
                if manifests.PARTS.fullmatch(old.name) and old != directory:
                    shutil.rmtree(old, ignore_errors=True)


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
    root, muon = Path(path), _prepare(model, optimizer)
    holdings = muon._holdings
    topology = holdings.placement.topology
    world, scheduler = topology.world, _scheduler(muon)
    held = _inventory(model, muon)
    everywhere = {name for names in world.share(list(held)) for name in names}
    names = {item.entry: name for name, item in held.items() if item.entry}
    with world.together():
        manifest = manifests.read(root)
        manifests.verify_files(root, manifest, world.rank, world.size)
        _require_same_tensors(root, manifest, held, everywhere)
        _require_same_scheduler(root, manifest, scheduler)
        here = [name for name in manifest.parameters if name in held or name not in everywhere]
        entries = match(holdings, here, muon._trainable(), names)
        restored = dict(_restored(root, manifest, entries, names, muon))
        for name, item in held.items():
            _require_fit(
                root,
                manifest,
                "model",
                name,
                item.tensor.shape,
                item.split(name, restored),
                item.tensor.dtype,
            )

    reader = PartReader(root / manifest.directory, manifest.tensors)
    with internals.plain_arithmetic():
        if any(world.share(bool(restored) or not set(holdings.placed) <= set(entries))):
            routes.adopt(holdings, restored)
        holdings.started = False
        holdings.plan(muon._among_own(entries))
        with world.together():
            holdings.allocate()
            for name, item in held.items():
                vector, step = internals.flat(item.tensor), max(holdings.options.max_elements, 1 << 18)
                for start in range(0, vector.shape[0], step):
                    target = internals.span(vector, start, min(start + step, vector.shape[0]))
                    reader.fill(
                        f"model/{name}",
                        target,
                        start,
                        item.tensor.shape,
                        item.split(name),
                        topology.tensor.rank,
                    )
            for batch, state in holdings.lend(holdings.batches):
                for shard in holdings.shards(batch, state):
                    shape, split = holdings.slot_geometry(shard.entry, shard.slot)
                    reader.fill(
                        f"{shard.slot}/{names[shard.entry]}",
                        shard.values,
                        shard.start,
                        shape,
                        split,
                        topology.tensor.rank,
                    )
    for entry in entries:
        holdings.powers[entry.index] = manifest.parameters[names[entry]]["powers"]
    holdings.start()
    if scheduler:
        scheduler.set_state_dict(manifest.scheduler)
    routes.announce(restored)
    return manifest.extra


def _prepare(model: nn.Layer, optimizer: Any) -> Muon:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}.")
    muon = find_muon(optimizer)
    for link in chain(optimizer):
        if hasattr(type(link), "reset_param_storage"):
            link.reset_param_storage()
    muon._trainable()  # Under Paddle's own sharder, this is where Muon learns the topology.
    placement = muon._holdings.placement
    placement.topology = placement.topology_for_replicas()
    return muon


def _scheduler(muon: Muon) -> LRScheduler | None:
    return muon._learning_rate if isinstance(muon._learning_rate, LRScheduler) else None


def _inventory(model: nn.Layer, muon: Muon) -> dict[str, _Held]:
    """The model's tensors by their names in the checkpoint, which tell apart different ranks' own experts."""
    topology, own = muon._holdings.placement.topology, dist.get_rank()
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in nn.Layer.state_dict(unwrap(model)).items():
        if math.prod(tensor.shape):
            tensors.setdefault(id(tensor), (name, tensor))
    entries = {id(entry.param): entry for entry in muon._holdings.entries if entry.size}
    claims: dict[str, tuple[tuple[int, int], int]] = {}
    with topology.world.together():
        strangers = [entry.name for key, entry in entries.items() if key not in tensors]
        if strangers:
            raise ValueError(
                f"The optimizer trains {some(strangers)}, which model lacks. Pass a model that holds them."
            )
        for name, tensor in tensors.values():
            color = getattr(tensor, "color", None)
            group = color.get("group") if isinstance(color, dict) else None
            first = (
                topology.sharding.ranks.index(group.ranks[0])
                if group and group.ranks[0] in topology.sharding.ranks
                else 0
            )
            position = topology.tensor.rank if getattr(tensor, "is_distributed", False) else 0
            claims[name] = ((first, 0), position) if tensor_split(name, tensor) else ((first, position), 0)
    everyone = dict(zip(topology.world.ranks, topology.world.share(claims)))
    held = {}
    for key, (name, tensor) in tensors.items():
        theirs = {rank: other[name] for rank, other in everyone.items() if name in other}
        versions = sorted({version for version, _ in theirs.values()})
        label = name if len(versions) == 1 else f"{name}#{versions.index(claims[name][0])}of{len(versions)}"
        held[label] = _Held(tensor, entries.get(key), [rank for rank, claim in theirs.items() if claim == theirs[own]])
    return held


def _require_same_tensors(root: Path, manifest: Manifest, held: dict[str, _Held], everywhere: set[str]) -> None:
    saved = {key.removeprefix("model/") for key in manifest.tensors if key.startswith("model/")}
    missing, unknown = sorted(set(held) - saved), sorted(saved - everywhere)
    if missing or unknown:
        problems = [f"lacks {some(missing)}"] * bool(missing) + [f"has {some(unknown)}, which the model lacks"] * bool(
            unknown
        )
        raise ValueError(f"{root / manifests.NAME} {', and '.join(problems)}. Build the model as it was when saved.")


def _require_same_scheduler(root: Path, manifest: Manifest, scheduler: LRScheduler | None) -> None:
    def outline(state: Any) -> Any:
        return {key: outline(value) if isinstance(value, dict) else None for key, value in state.items()}

    saved = None if manifest.scheduler is None else outline(manifest.scheduler)
    now = scheduler and outline(scheduler.state_dict())
    # A constant rate may follow a schedule; the reverse would silently start the schedule over.
    if scheduler and saved != now:
        raise ValueError(
            f"{root / manifests.NAME} has no state for a {type(scheduler).__name__}. Load with the learning rate "
            "that was saved, or with a constant one, and then call set_lr_scheduler."
        )


def _restored(
    root: Path, manifest: Manifest, entries: list[Entry], names: dict[Entry, str], muon: Muon
) -> Iterator[tuple[Entry, Entry]]:
    """Checks each parameter's saved state. Yields those whose saved route differs."""
    holdings = muon._holdings
    for entry in entries:
        name, about = names[entry], manifest.parameters[names[entry]]
        _require_fit(root, manifest, "model", name, entry.param.shape, entry.split, entry.param.dtype)
        try:
            saved = routes.restore(entry, about)
            require_slots(holdings, saved or entry, about["slots"])
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise manifests.damaged(root / manifests.NAME, f"{name}: {error!r}") from None
        except ValueError as error:
            raise ValueError(f"{root / manifests.NAME}: {error}") from None
        for slot in holdings.slots(saved or entry):
            _require_fit(root, manifest, slot, name, *holdings.slot_geometry(saved or entry, slot), "float32")
        if saved:
            yield entry, saved


def _require_fit(
    root: Path, manifest: Manifest, kind: str, name: str, shape: Any, split: Split | None, dtype: Any
) -> None:
    path, stored = root / manifests.NAME, manifest.tensors.get(f"{kind}/{name}")
    what = name if kind == "model" else f"{name}'s {kind}"
    if stored is None:
        raise manifests.damaged(path, f"it lacks {what}")
    needed = (internals.dtype_name(dtype), whole_shape(shape, split))
    if (stored.dtype, stored.whole_shape) != needed:
        raise ValueError(
            f"{what} is {stored.dtype} {stored.whole_shape} in {path}, but {needed[0]} {needed[1]} here. "
            "Build and cast the model as it was when saved."
        )
    if split and stored.split and split.axis != stored.split.axis:
        raise ValueError(
            f"{what} is split along axis {stored.split.axis} in {path}, but {split.axis} here. "
            "Load and save it on one process first."
        )
