"""Loads a checkpoint at any world size: all of it, what matches, or the weights alone."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .._paddle import memory, parallel
from ..core.device import Device
from ..core.interrupts import signals_deferred
from ..core.validation import require_choice
from ..distributed.meshes import MeshLayout, shard_of
from ..distributed.topology import Topology
from ..params.forms import Split
from ..params.models import OneOrMoreModels, as_model, unwrap
from ..params.storage import elements_of, present_elements, storage
from ..state.manager import StateManager
from ..state.slices import StateSlice, StateSource
from . import background, choices, step_count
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

    With as many ranks as saved it, each gets its own `extra`. Any other number all get the first rank's.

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
    root, model = Path(os.path.expanduser(path)), as_model(model)
    muon, topology, scheduler = (None, _sharers(model), None) if optimizer is None else open_optimizer(model, optimizer)
    state = muon.muon_state if muon else None
    world = topology.world
    with world.together():
        require_choice("strict", strict, (True, False))
        background.finish_earlier_save()
        manifest = manifests.read(root)
    held, everywhere = inventory(model, state, topology, manifest.weights)
    reader = PartReader(root / manifest.directory, manifest.tensors)
    with world.together():
        files = sorted(manifest.files if state else manifest.files_without_state())
        files.sort(key=lambda name: manifest.files[name]["bytes"])  # So that each rank verifies as much.
        manifests.require_present(root, manifest, files)
        manifests.verify_files(root, manifest, files[world.rank :: world.size])
        chosen = Selection(root, manifest, held, everywhere, strict)
        if scheduler:
            chosen.add_scheduler(scheduler)
        if state:
            chosen.add_states(state)
            chosen.add_settings(muon)
        chosen.add_weights(convert=not (state and strict))
    with world.together():  # Only now have the other ranks verified their share of the files.
        extra = extras.read(root, manifest, reader)
    if state:
        state.restore(_source(reader, manifest, held, chosen, state, topology), world)
    else:
        _read_model(reader, held, chosen, topology, None)
    choices.announce(chosen.as_saved)
    chosen.report()
    return extra


def _sharers(model: nn.Layer) -> Topology:
    """The ranks that share the model. One that holds all of it needs no other, and so may evaluate alone."""
    hcg = parallel.hybrid_group()
    divided = isinstance(unwrap(model), PipelineLayer) or any(
        getattr(param, "is_distributed", False) or isinstance(getattr(param, "color", None), dict)
        for param in model.parameters()
    )
    return Topology.of(hcg) if divided else Topology.alone()


def _source(
    reader: PartReader,
    manifest: Manifest,
    held: dict[str, ModelTensor],
    chosen: Selection,
    state: StateManager,
    topology: Topology,
) -> StateSource:
    names = {spec.index: name for spec, name in chosen.states.items()}
    specs = sorted({*chosen.states, *state.parameters.trainable()}, key=lambda spec: spec.index)
    if topology.sharding.size > 1:
        specs = state.parameters.stepped_here(specs)
    counts = manifest.counts
    if counts is None:
        powers = [about["powers"] for about in manifest.parameters.values()]
        counts = {"step": step_count.infer(state, powers, (manifest.scheduler or {}).get("state"), topology.world)}

    def fill(part: StateSlice) -> None:
        slot, name = part.slot, names.get(part.spec.index)
        if name is None:
            part.reset()
        else:
            reader.fill(f"{slot.name}/{name}", part.values, part.start, slot.shape, slot.split, topology.tensor.rank)

    return StateSource(
        [spec.index for spec in specs],
        fill,
        {index: manifest.parameters[name]["powers"] for index, name in names.items()},
        counts["step"],
        counts.get("skipped_steps", 0),
        as_saved=chosen.as_saved,
        load_weights=functools.partial(_read_model, reader, held, chosen, topology, state),
        load_scheduler=chosen.load_scheduler,
        load_settings=chosen.load_settings,
    )


def _read_model(
    reader: PartReader, held: dict[str, ModelTensor], chosen: Selection, topology: Topology, state: StateManager | None
) -> None:
    step = max(state.options.max_group_bytes if state else 16 * _MIB, _MIB) // 4
    with topology.world.together():
        for name in chosen.weights:
            tensor, key = held[name].tensor, chosen.key("model", name)
            if tensor.is_dist():
                _read_shard(reader, key, tensor, step)
            else:
                split = chosen.split(name, state.specs if state else ())
                _read_tensor(reader, key, tensor, step, split, topology.tensor.rank)


def _read_tensor(reader: PartReader, key: str, tensor: Tensor, step: int, split: Split | None, shard: int) -> None:
    first, last = present_elements(tensor)
    if first == last:
        return
    with Device.of(storage(tensor)).plain_arithmetic():
        vector = elements_of(tensor, first, last)
        for start in range(first, last, step):
            target = memory.span(vector, start - first, min(start + step, last) - first)
            reader.fill(key, target, start, tensor.shape, split, shard)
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
            memory.write(memory.span(shard, at * own_row, (at + len(rows)) * own_row), own)
