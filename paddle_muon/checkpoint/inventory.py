"""The model's tensors under their names in a checkpoint, and which rank writes each."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import paddle.distributed as dist
from paddle import Tensor, nn

from .. import internals
from ..distributed.topology import Topology
from ..params.discovery import unwrap
from ..params.forms import Split
from ..params.specs import ParamSpec, tensor_split
from .state_dict import some


@dataclass
class ModelTensor:
    """A parameter or buffer of the model."""

    tensor: Tensor
    spec: ParamSpec | None
    written_here: bool

    def split(self, name: str, restored: Mapping[ParamSpec, ParamSpec] | None = None) -> Split | None:
        if self.spec is None:
            return tensor_split(name, self.tensor)
        return (restored or {}).get(self.spec, self.spec).split


class _Claim(NamedTuple):
    version: tuple[int, int, int]
    """Equal on the ranks that mean the same tensor by a name."""
    shard: int
    trained: bool


def _claim(name: str, tensor: Tensor, spec: ParamSpec | None, topology: Topology) -> _Claim:
    color, ranks = getattr(tensor, "color", None), topology.sharding.ranks
    group = color.get("group") if isinstance(color, dict) else None
    experts = ranks.index(group.ranks[0]) if group and group.ranks[0] in ranks else 0
    # A layer that two stages share has one name on both, but only its tied weights are the same.
    stage = -1 if spec and spec.pipeline_copy else topology.stage
    position = topology.tensor.rank if getattr(tensor, "is_distributed", False) else 0
    if tensor_split(name, tensor):
        return _Claim((stage, experts, 0), position, spec is not None)
    return _Claim((stage, experts, position), 0, spec is not None)


def inventory(
    model: nn.Layer, trained: Sequence[ParamSpec], topology: Topology
) -> tuple[dict[str, ModelTensor], set[str]]:
    """This rank's tensors, and the names on all ranks. Different tensors that share a name get a suffix."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in internals.tensors_of(unwrap(model)).items():
        if math.prod(tensor.shape):
            tensors.setdefault(id(tensor), (name, tensor))
    specs = {id(spec.param): spec for spec in trained if spec.size}
    with topology.world.together():
        strangers = [spec.name for key, spec in specs.items() if key not in tensors]
        if strangers:
            raise ValueError(
                f"The optimizer trains {some(strangers)}, which model lacks. Pass a model that holds them."
            )
        claims = {name: _claim(name, tensor, specs.get(key), topology) for key, (name, tensor) in tensors.items()}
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
        held[labels[name][own.version]] = ModelTensor(tensor, specs.get(key), list(holders)[turn] == dist.get_rank())
    return held, {label for each in labels.values() for label in each.values()}
