"""The model's tensors under their names in a checkpoint, and which rank writes each."""

from __future__ import annotations

import math
import zlib
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.optimizer.lr import LRScheduler

from .._paddle import memory, optimizers, parallel, sublayers
from ..distributed.topology import Topology
from ..params.forms import Split
from ..params.models import unwrap
from ..params.specs import ParamSpec, tensor_split
from ..params.storage import own_elements, storage
from ..state.manager import StateManager, find_state
from .state_dict import some


@dataclass
class ModelTensor:
    """A parameter or buffer of the model."""

    tensor: Tensor
    spec: ParamSpec | None
    """If it is the optimizer's."""
    known: ParamSpec | None
    """Also if the optimizer only knows its layout."""
    split: Split | None
    written_here: bool
    aliases: list[str]
    """Its other names, if it is tied."""


def open_optimizer(model: nn.Layer, optimizer: Any) -> tuple[Any, Topology, LRScheduler | None]:
    """The `Muon` in it, and what else a checkpoint needs. Weights that it had freed come back."""
    state, links = find_state(optimizer), list(optimizers.wrapped_optimizers(optimizer))
    state.follow_meshes()
    for link in links:
        if hasattr(type(link), "reset_param_storage"):
            link.reset_param_storage()
    if state.distributor.wrapped:  # Stage 2 may still be sending weights, and gives no other way to wait.
        paddle.device.synchronize()
    topology, hcg = state.topology, parallel.hybrid_group()
    if topology.world.size == 1 and hcg and any(tensor_split(*each) for each in model.named_parameters()):
        topology = Topology.of(hcg)  # Only frozen weights are split, so an unwrapped optimizer knows of no other rank.
    return links[-1], topology.with_replicas(), optimizers.scheduler_of(links[-1])


class _Claim(NamedTuple):
    version: tuple[int, int, int]
    """Equal on the ranks that mean the same tensor by a name."""
    shard: tuple[int, int]
    """The tensor-parallel rank, and the first of this rank's elements."""
    trained: bool


def _claim(name: str, tensor: Tensor, spec: ParamSpec | None, topology: Topology, saved: Container[str]) -> _Claim:
    is_trained = spec is not None and not tensor.stop_gradient
    if tensor.is_dist():  # Every rank writes a range of its own.
        return _Claim((0, 0, 0), (0, dist.get_rank()), is_trained)
    color, ranks = getattr(tensor, "color", None), topology.sharding.ranks
    group = color.get("group") if isinstance(color, dict) else None
    experts = ranks.index(group.ranks[0]) if group and group.ranks[0] in ranks else 0
    # A layer that two stages share has one name on both, but only its tied weights are the same.
    is_shared = name in saved if saved and not is_trained else spec and spec.pipeline_copy
    stage = -1 if is_shared else topology.stage
    position = topology.tensor.rank if getattr(tensor, "is_distributed", False) else 0
    if tensor_split(name, tensor):
        return _Claim((stage, experts, 0), (position, own_elements(tensor)[0]), is_trained)
    return _Claim((stage, experts, position), (0, own_elements(tensor)[0]), is_trained)


def inventory(
    model: nn.Layer, state: StateManager | None, topology: Topology, saved: Container[str] = ()
) -> tuple[dict[str, ModelTensor], set[str]]:
    """This rank's tensors, and the names on all ranks. Different tensors that share a name get a suffix.

    On loading, `saved` has the checkpoint's names. They tell which untrained tensors the pipeline's stages share.
    """
    tensors: dict[int, tuple[str, Tensor]] = {}
    names: dict[int, list[str]] = {}
    for name, tensor in sublayers.tensors_of(unwrap(model)).items():
        if math.prod(tensor.shape):
            tensors.setdefault(id(tensor), (name, tensor))
            names.setdefault(id(tensor), []).append(name)
    specs = {id(spec.param): spec for spec in state.specs if spec.size} if state else {}
    others = {id(spec.param): spec for spec in state.other_specs} if state else {}
    with topology.world.together():
        outside = (spec for key, spec in specs.items() if key not in tensors)
        strangers = [spec.name for spec in outside if not spec.param.stop_gradient or (state and spec in state.params)]
        if strangers:
            raise ValueError(
                f"The optimizer trains {some(strangers)}, which model lacks. Pass a model that holds them."
            )
        if empty := [name for name, x in tensors.values() if not (x.is_dist() or memory.has_values(storage(x)))]:
            raise ValueError(f"{some(empty)} has no memory. Initialise the model, or load it before slicing it.")
        claims = {
            name: _claim(name, tensor, specs.get(key), topology, saved) for key, (name, tensor) in tensors.items()
        }
    by_name: dict[str, dict[int, _Claim]] = {}
    for rank, theirs in zip(topology.world.ranks, topology.world.share(claims)):
        for name, claim in theirs.items():
            by_name.setdefault(name, {})[rank] = claim
    labels: dict[str, dict[tuple[int, int, int], str]] = {}
    for name, claimed in by_name.items():
        versions = sorted({claim.version for claim in claimed.values()})
        labels[name] = {
            v: name if len(versions) == 1 else f"{name}#{i}of{len(versions)}" for i, v in enumerate(versions)
        }
    held = {}
    for key, (name, tensor) in tensors.items():
        own = claims[name]
        holders = {rank: claim for rank, claim in by_name[name].items() if claim[:2] == own[:2]}
        # Trained parameters are the same on all holders, so those share the work. Buffers need not be.
        turn = zlib.crc32(name.encode()) % len(holders) if all(claim.trained for claim in holders.values()) else 0
        label, spec = labels[name][own.version], specs.get(key)
        aliases = [alias + label.removeprefix(name) for alias in names[key][1:]]
        known = spec if spec and not spec.problem else others.get(key)
        split = known.split if known else tensor_split(name, tensor)
        held[label] = ModelTensor(tensor, spec, known, split, list(holders)[turn] == dist.get_rank(), aliases)
    return held, {label for each in labels.values() for label in each.values()}
