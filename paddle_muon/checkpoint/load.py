"""Loads a checkpoint at any world size: all of it, what matches, or the weights alone."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .. import internals
from ..device import Device
from ..distributed.meshes import MeshLayout, shard_of
from ..distributed.topology import Topology
from ..engine import Engine
from ..interrupts import signals_deferred
from ..params.models import OneOrMoreModels, as_model, unwrap
from ..params.storage import elements_of, present_elements, storage
from ..validation import require_choice
from . import background, choices, schedulers, step_count
from . import extra as extras
from . import manifest as manifests
from .fit import Selection
from .inventory import ModelTensor, inventory, open_optimizer
from .manifest import Manifest
from .parts import PartReader

_MIB = 1 << 20


@signals_deferred()
def load_checkpoint(
    path: str | os.PathLike[str], model: OneOrMoreModels, optimizer: Any = None, *, strict: bool = True
) -> Any:
    """Loads what `save_checkpoint` wrote, at any world size, and returns its `extra`. Every rank calls it.

    It checks everything first. If anything is wrong, every rank raises, and the model and the optimizer are as they
    were. If reading then fails, the optimizer refuses to step or save until another load succeeds.

    Args:
        path: The directory that `save_checkpoint` wrote.
        model: The model, or a list or a dict of several, built and cast as it was when saved.
        optimizer: A `Muon` over it, wrapped as it will be for training. Without one, only the weights are read, and
            the model may have another floating-point dtype.
        strict: If false, it loads the tensors whose names and shapes match, and their state. The others keep their
            values, and get fresh state. A warning tells what was loaded and what was not.

    Examples:
        >>> import tempfile
        >>> import paddle
        >>> from paddle_muon import Muon, load_checkpoint, save_checkpoint
        >>> model, path = paddle.nn.Linear(8, 8), tempfile.mkdtemp()
        >>> optimizer = Muon(model=model)
        >>> save_checkpoint(path, model, optimizer, extra={"step": 100})
        >>> load_checkpoint(path, model, optimizer)
        {'step': 100}
        >>> load_checkpoint(path, paddle.nn.Linear(8, 8))  # For evaluation.
        {'step': 100}
    """
    root, model = Path(path), as_model(model)
    engine, topology, scheduler = (
        (None, _sharers(model), None) if optimizer is None else open_optimizer(model, optimizer)
    )
    world, batch_bytes = topology.world, engine.options.max_group_bytes if engine else 16 * _MIB
    with world.together():
        require_choice("strict", strict, (True, False))
        background.finish_earlier_save(report=False)
        manifest = manifests.read(root)
    held, everywhere = inventory(model, engine.specs if engine else [], topology, manifest.weights)
    reader = PartReader(root / manifest.directory, manifest.tensors)
    with world.together():
        files = sorted(manifest.files if engine else manifest.files_without_state())
        files.sort(key=lambda name: manifest.files[name]["bytes"])  # So that each rank verifies as much.
        manifests.require_present(root, manifest, files)
        manifests.verify_files(root, manifest, files[world.rank :: world.size])
        chosen = Selection(root, manifest, held, everywhere, strict)
        if scheduler:
            chosen.add_scheduler(scheduler)
        if engine:
            chosen.add_states(engine)
        chosen.add_weights(convert=not (engine and strict))
    with world.together():  # Only now have the other ranks verified their share of the files.
        extra = extras.read(root, manifest, reader)
    if engine:
        _read_all(reader, manifest, held, chosen, engine, topology)
    else:
        with world.together():
            _read_model(reader, held, chosen, topology, batch_bytes)
    if scheduler and chosen.scheduler:
        schedulers.restore(scheduler, chosen.scheduler["state"], chosen.scheduler["attributes"])
    choices.announce(chosen.restored)
    chosen.report()
    return extra


def _sharers(model: nn.Layer) -> Topology:
    """The ranks that share the model. One that holds all of it needs no other, and so may evaluate alone."""
    hcg = getattr(fleet.fleet, "_hcg", None)
    divided = isinstance(unwrap(model), PipelineLayer) or any(
        getattr(param, "is_distributed", False) or isinstance(getattr(param, "color", None), dict)
        for param in model.parameters()
    )
    return Topology.of(hcg) if divided else Topology.alone()


def _read_all(
    reader: PartReader,
    manifest: Manifest,
    held: dict[str, ModelTensor],
    chosen: Selection,
    engine: Engine,
    topology: Topology,
) -> None:
    world, names = topology.world, chosen.states
    specs = sorted({*names, *engine.trainable()}, key=lambda spec: spec.index)
    afresh = any(world.share(bool(chosen.restored) or not engine.state.params.keys() <= set(specs)))
    own = engine.stepped_here(specs) if topology.sharding.size > 1 else specs
    powers, schedule = [about["powers"] for about in manifest.parameters.values()], manifest.scheduler or {}
    counts = manifest.counts or {"step": step_count.infer(engine, powers, schedule.get("state"), world)}
    with engine.loading(world, own, chosen.restored if afresh else None) as state:
        with world.together():
            _read_model(reader, held, chosen, topology, engine.options.max_group_bytes)
        engine.placement.wait_for_weights()
        for each in state.lent_slices(write=True):
            slot, name = each.slot, names.get(each.spec)
            if name is None:
                each.reset()
            else:
                reader.fill(
                    f"{slot.name}/{name}", each.values, each.start, slot.shape, slot.split, topology.tensor.rank
                )
        for spec in specs:
            state.powers[spec.index] = (
                manifest.parameters[names[spec]]["powers"] if spec in names else state.betas(spec)
            )
        state.counts.restore(counts["step"], counts.get("skipped_steps", 0))


def _read_model(
    reader: PartReader, held: dict[str, ModelTensor], chosen: Selection, topology: Topology, batch_bytes: int
) -> None:
    step = max(batch_bytes, _MIB) // 4
    for name in chosen.weights:
        tensor, split = held[name].tensor, chosen.split(name)
        if tensor.is_dist():
            _read_shard(reader, chosen.key("model", name), tensor, step)
            continue
        first, last = present_elements(tensor)
        if first == last:
            continue
        with Device.of(storage(tensor)).plain_arithmetic():
            vector = elements_of(tensor, first, last)
            for start in range(first, last, step):
                target = internals.span(vector, start - first, min(start + step, last) - first)
                reader.fill(chosen.key("model", name), target, start, tensor.shape, split, topology.tensor.rank)
            if not storage(tensor).is_contiguous():  # Then `vector` is a copy.
                paddle.assign(vector.reshape(tensor.shape), tensor)


def _read_shard(reader: PartReader, key: str, tensor: Tensor, step: int) -> None:
    """Reads whole rows, about `step` elements at a time, and keeps this rank's part of them."""
    layout, rank = MeshLayout.of(key, tensor), paddle.distributed.get_rank()
    if rank not in layout.ranks or not all(box := layout.position(rank)[0] or (range(1),)):
        return
    shard, row, own_row = shard_of(key, tensor, layout), math.prod(layout.shape[1:]), math.prod(map(len, box[1:]))
    inner, count = tuple(slice(each.start, each.stop) for each in box[1:]), max(1, step // row)
    with Device.of(shard).plain_arithmetic():
        for at in range(0, len(box[0]), count):
            rows = box[0][at : at + count]
            whole = reader.read(key, rows.start * row, rows.stop * row, layout.shape).reshape(-1, *layout.shape[1:])
            own = paddle.to_tensor(whole[(slice(None), *inner)].copy(), place=paddle.CPUPlace())
            internals.write(internals.span(shard, at * own_row, (at + len(rows)) * own_row), own)
