"""The distributor for auto-parallel: each matrix, and its state, belongs to one rank of its mesh.

An owner keeps a copy of what it owns, in the order of the whole tensor. A step fills that copy and its gradient from
the ranks' shards, and writes the new values back to them. So no rule, layout or checkpoint knows about placements.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._paddle import autograd
from ..params.specs import ParamSlice, ParamSpec
from .assignment import Item, Load, assign, owned_parts
from .distributor import Distributor, GradientRange, Gradients
from .mesh_gradients import GradientCensus
from .meshes import MeshLayout, Ranges, route, shard_of, transport_for
from .ownership import Ownership
from .reshard import Reshard
from .topology import Topology
from .transport import Transport

BUILD_IT_LAST = (
    "Under auto-parallel, build Muon after the model is distributed, and do not wrap it: it shards its own state. "
    "For example, model, _ = dist.parallelize(model, config=config), and then Muon(model=model)."
)


class MeshDistributor(Distributor):
    shards = True

    def __init__(self) -> None:
        world = transport_for(tuple(range(dist.get_world_size()))) or Transport()
        self._ranges: dict[ParamSpec, Ranges] = {}
        super().__init__(Topology(world, world, Transport(), Transport()))

    # Choosing owners.

    def reset(self) -> None:
        super().reset()
        for spec in self._ranges:
            spec.owned_copy.values = None
        self._ranges = {}
        self._ranks: dict[ParamSpec, tuple[int, ...]] = {}
        self._copies: dict[ParamSpec, Tensor] = {}
        self._routes: dict[Any, tuple[Any, Reshard]] = {}
        self._census = GradientCensus(self.topology.world)

    def assign(self, unit_loads: Mapping[ParamSpec, Load], saved: Any = None) -> list[ParamSlice]:
        self._ranks |= {spec: _ranks_of(spec) for spec in unit_loads}
        loads = [Load(**vars(load)) for load in self.ownership.loads] or [Load() for _ in self.topology.world.ranks]
        owners = dict(self.ownership.owners)
        for ranks in dict.fromkeys(self._ranks[spec] for spec in unit_loads):
            members = {spec: load for spec, load in unit_loads.items() if self._ranks[spec] == ranks}
            if transport := transport_for(ranks):
                owners |= dict.fromkeys(members, transport)
            if saved:
                self._ranges |= {spec: saved[spec.index] for spec in members}
            else:
                self._ranges |= _choose_owners(members, ranks, [Load(**vars(loads[rank])) for rank in ranks])
            for spec, load in members.items():
                for rank, (start, stop) in self._ranges[spec].items():
                    units = (stop - start) // spec.unit_size
                    loads[rank].cost += units * load.cost
                    loads[rank].state_bytes += units * load.state_bytes
        self.ownership = Ownership(self.topology, owners, loads)
        slices = []
        for spec in unit_loads:
            start, stop = self._ranges[spec].get(dist.get_rank(), (0, 0))
            self._copies[spec] = paddle.zeros([stop - start], spec.param.dtype)
            spec.owned_copy.values, spec.owned_copy.start = self._copies[spec], start
            if start < stop:
                slices.append(ParamSlice(spec, start // spec.unit_size, stop // spec.unit_size))
        self.wait_for_weights()
        return slices

    def record_owners(self, keys: Mapping[ParamSpec, str]) -> Any:
        return {
            keys[spec]: {"mesh": list(self._ranks[spec]), "owners": [[rank, *ends] for rank, ends in ranges.items()]}
            for spec, ranges in self._ranges.items()
        }

    def read_owners(self, record: Any, keys: Mapping[ParamSpec, str]) -> dict[int, Ranges]:
        on_meshes = isinstance(record, dict)
        saved = {spec: record[key] for spec, key in keys.items() if on_meshes and key in record}
        if not on_meshes or any(about["mesh"] != list(_ranks_of(spec)) for spec, about in saved.items()):
            raise ValueError(
                "This state dict is from other meshes, or from fleet. Use save_checkpoint to change those."
            )
        return {spec.index: {rank: (start, stop) for rank, start, stop in saved[spec]["owners"]} for spec in saved}

    # A step.

    def wait_for_weights(self) -> None:
        """Brings the copies up to date, since the weights may have been loaded or edited. Every rank must call it."""
        specs = (spec for spec, copy in self._copies.items() if copy.dtype == spec.param.dtype)
        for reshard, shards, dtype in self._weight_reshards(specs, to_owners=True):
            reshard.gather(shards, self._copies, dtype)

    def reduce(self, local: Gradients) -> Gradients:
        rank = dist.get_rank()
        here = {}
        for spec, grad in local.items():
            if rank in self._ranks[spec]:
                here[spec] = grad if grad.is_dist() else autograd.densify(grad, spec.shape)
        layouts = self._census.layouts(here, self._ranks)
        owned = [spec for spec in layouts if rank in self._ranges[spec]]
        sums = {spec: paddle.zeros(self._copies[spec].shape, "float32") for spec in owned}
        for reshard, shards, _ in self._reshards("gradient", layouts, here, to_owners=True):
            reshard.gather(shards, sums, paddle.float32, add=True)
        reduced: Gradients = dict.fromkeys(spec for spec in layouts if rank in self._ranks[spec])
        for spec, total in sums.items():
            factor = layouts[spec].factor
            reduced[spec] = GradientRange(total if factor == 1 else total * factor, spec.owned_copy.start)
        return reduced

    def finish(self, stepped: bool) -> None:
        if stepped:
            for reshard, shards, dtype in self._weight_reshards(self._copies, to_owners=False):
                reshard.scatter(self._copies, shards, dtype)

    def _weight_reshards(self, specs: Iterable[ParamSpec], *, to_owners: bool) -> Iterator[Any]:
        weights = {spec: spec.param for spec in specs}
        layouts = {spec: MeshLayout.of(spec.name, spec.param) for spec in weights}
        return self._reshards("weight", layouts, weights, to_owners)

    def _reshards(
        self, what: str, layouts: Mapping[ParamSpec, MeshLayout], tensors: Mapping[ParamSpec, Tensor], to_owners: bool
    ) -> Iterator[tuple[Reshard, dict[ParamSpec, Tensor], Any]]:
        """For each mesh that this rank is in, and each dtype: the plan, this rank's shards, and the dtype.

        The ranks of a mesh must give the same `layouts`. A tensor that this rank lacks counts as zeros.
        """
        groups: dict[Any, dict[ParamSpec, MeshLayout]] = {}
        for spec, layout in layouts.items():
            if tuple(sorted(layout.ranks)) != self._ranks[spec] or (layout.is_partial and what == "weight"):
                raise ValueError(
                    f"The {what} of {spec.name} is {'partial, or ' * (what == 'weight')}not on the ranks "
                    f"{list(self._ranks[spec])}, where its state is. Give every parameter its mesh with "
                    "dist.shard_tensor before the first step or load."
                )
            groups.setdefault((self._ranks[spec], spec.param.dtype), {})[spec] = layout
        for (ranks, dtype), members in groups.items():
            transport = transport_for(ranks)
            if transport is None:
                continue
            key = (what, to_owners, ranks, dtype)
            is_new = key not in self._routes or self._routes[key][0] != members
            with transport.together() if is_new else contextlib.nullcontext():
                shards = {spec: shard_of(spec.name, tensors.get(spec), layout) for spec, layout in members.items()}
            if is_new:
                wanted: Any = {spec: (layout, self._ranges[spec]) for spec, layout in members.items()}
                self._routes[key] = members, route(transport, wanted, to_owners=to_owners)
            yield self._routes[key][1], shards, dtype


def _ranks_of(spec: ParamSpec) -> tuple[int, ...]:
    return tuple(sorted(MeshLayout.of(spec.name, spec.param).ranks))


def _choose_owners(
    unit_loads: Mapping[ParamSpec, Load], ranks: tuple[int, ...], loads: list[Load]
) -> dict[ParamSpec, Ranges]:
    """As the sharder does."""
    specs = list(unit_loads)
    items = [Item(spec.layout.units, spec.unit_size, load.cost, load.state_bytes) for spec, load in unit_loads.items()]
    found: dict[ParamSpec, dict[int, tuple[int, int]]] = {spec: {} for spec in specs}
    for planned in assign(items, loads, sum(item.size for item in items)):
        sizes = [items[member].size for member in planned.members]
        for member, start, stop, owner in owned_parts(sizes, planned.ranges, len(ranks)):
            ranges = found[specs[planned.members[member]]]
            first, _ = ranges.get(ranks[owner], (start, stop))
            ranges[ranks[owner]] = first, stop
    return {spec: dict(sorted(ranges.items())) for spec, ranges in found.items()}
