"""This rank's process groups."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist

from ..params.specs import ParamSpec
from .transport import Transport


@dataclass(frozen=True)
class Topology:
    world: Transport
    sharding: Transport
    data: Transport
    """The data-parallel and sep ranks: all that hold the same state."""
    tensor: Transport
    stages: int = 1
    stage: int = 0
    sep: int = 1
    """As in fleet, gradients are summed over these ranks, which share each sequence, and averaged over the others."""

    @classmethod
    def alone(cls) -> Topology:
        return cls(Transport(), Transport(), Transport(), Transport())

    @classmethod
    def of(cls, hcg: Any) -> Topology:
        """From fleet's hybrid communicate group. Context-parallel ranks lie within its sharding group."""
        if hcg is None or dist.get_world_size() == 1:
            return cls.alone()
        sep = hcg.get_sep_parallel_world_size()
        return cls(
            Transport(dist.get_group(0)),
            Transport(hcg.get_sharding_parallel_group()),
            Transport(hcg.get_dp_sep_parallel_group() if sep > 1 else hcg.get_data_parallel_group()),
            Transport(hcg.get_model_parallel_group()),
            hcg.get_pipe_parallel_world_size(),
            hcg.get_stage_id(),
            sep,
        )

    @classmethod
    def of_groups(cls, sharding: Any, data: Any, hcg: Any) -> Topology:
        """From the groups that `group_sharded_parallel` takes, and fleet's tensor-parallel one."""
        world = Transport(dist.get_group(0))
        found = cls(world, world if sharding is None else Transport(sharding), Transport(data), cls.of(hcg).tensor)
        sizes = (found.sharding.size, found.data.size, found.tensor.size)
        if math.prod(sizes) != world.size:
            raise NotImplementedError(
                "group has {} ranks, dp_group {} and fleet's tensor-parallel group {}, which do not make up all {}. "
                "Muon takes its norm over all ranks: pass both groups. For a pipeline, use "
                "MuonShardingOptimizer.".format(*sizes, world.size)
            )
        return found

    def with_replicas(self) -> Topology:
        """If fleet has not wrapped the optimizer, as under plain `DataParallel`, every rank is a data replica."""
        if self.world.size == dist.get_world_size():
            return self
        world = Transport(dist.get_group(0))
        return Topology(world, Transport(), world, Transport())

    def is_first_copy(self, spec: ParamSpec) -> bool:
        """Whether this is the first of the ranks that hold the same slice of the parameter."""
        later_peer = self.tensor.rank > 0 and not getattr(spec.param, "is_distributed", False)
        return not (self.data.rank > 0 or later_peer or spec.pipeline_copy == "later")
