"""The placement for auto-parallel: each matrix, and its state, belongs to one rank of its mesh.

An owner keeps a copy of what it owns, in the order of the whole tensor. A step fills that copy and its gradient from
the ranks' shards, and writes the new values back to them. So no rule, layout or checkpoint knows about placements.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSlice, ParamSpec
from .assignment import Item, Load, assign
from .mesh_gradients import GradientCensus
from .meshes import MeshLayout, Stretches, route, shard_of, transport_for
from .pieces import PieceExchange
from .placement import Gradients, Placement, Stretch
from .topology import Topology
from .transport import Transport

BUILD_IT_LAST = (
    "Under auto-parallel, build Muon after the model is distributed, and do not wrap it: it shards its own state. "
    "For example, model, _ = dist.parallelize(model, config=config), and then Muon(model=model)."
)


class MeshPlacement(Placement):
    shards = True

    def __init__(self) -> None:
        world = transport_for(tuple(range(dist.get_world_size()))) or Transport()
        super().__init__(Topology(world, world, Transport(), Transport()))
        self._stretches: dict[ParamSpec, Stretches] = {}
        self._followed: Any = None
        self.forget()

    def __reduce__(self) -> Any:
        raise TypeError(
            "A sharded Muon cannot be copied or pickled. Build another, and give it this one's state_dict()."
        )

    def forget(self) -> None:
        for spec in self._stretches:
            spec.owned_copy = None
        self._stretches = {}
        self._ranks: dict[ParamSpec, tuple[int, ...]] = {}
        self._copies: dict[ParamSpec, Tensor] = {}
        self._routes: dict[Any, tuple[Any, PieceExchange]] = {}
        self._gradients = GradientCensus(self.topology.world)
        self._loads = [Load() for _ in self.topology.world.ranks]

    def pack(self, batches: Sequence[Sequence[ParamSlice]]) -> None:
        """The rules write to the copies."""

    # Who owns what.

    def place(self, unit_loads: Mapping[ParamSpec, Load]) -> list[ParamSlice]:
        followed, self._followed, slices = self._followed, None, []
        self._ranks |= {spec: _ranks_of(spec) for spec in unit_loads}
        for ranks in dict.fromkeys(map(self._ranks.__getitem__, unit_loads)):
            transport_for(ranks)
            loads = {spec: load for spec, load in unit_loads.items() if self._ranks[spec] == ranks}
            if followed:
                self._stretches |= {s: {rank: (a, b) for rank, a, b in followed[s.key]["owners"]} for s in loads}
            else:
                self._stretches |= _choose_owners(loads, ranks, [Load(**vars(self._loads[rank])) for rank in ranks])
            for spec, load in loads.items():
                for rank, (start, stop) in self._stretches[spec].items():
                    self._loads[rank].cost += (stop - start) // spec.unit_size * load.cost
                    self._loads[rank].state_bytes += (stop - start) // spec.unit_size * load.state_bytes
        for spec in unit_loads:
            start, stop = self._stretches[spec].get(dist.get_rank(), (0, 0))
            self._copies[spec] = paddle.zeros([stop - start], spec.param.dtype)
            spec.owned_copy = self._copies[spec], start
            slices += [ParamSlice(spec, start // spec.unit_size, stop // spec.unit_size)] * (start < stop)
        self.wait_for_weights()
        return slices

    def describe(self) -> Any:
        return {
            spec.key: {"mesh": list(self._ranks[spec]), "owners": [[rank, *each] for rank, each in stretches.items()]}
            for spec, stretches in self._stretches.items()
        }

    def require_followable(self, description: Any, specs: Sequence[ParamSpec]) -> None:
        if self.topology.world.size > 1 and not (
            isinstance(description, dict) and all(description[s.key]["mesh"] == list(_ranks_of(s)) for s in specs)
        ):
            raise ValueError(
                "This state dict is from other meshes, or from fleet. Use save_checkpoint to change those."
            )

    def follow(self, description: Any) -> None:
        self._followed = description

    def loads(self) -> list[Load]:
        return self._loads if self._stretches else []

    def owners(self, spec: ParamSpec) -> Transport | None:
        return transport_for(self._ranks[spec]) if spec in self._ranks else None

    def mean(self, spec: ParamSpec) -> float:
        """Auto-parallel's gradient is that of the whole batch."""
        return 1.0

    # Moving.

    def _exchanges(
        self, what: str, layouts: Mapping[ParamSpec, MeshLayout], tensors: Mapping[ParamSpec, Tensor], to_owners: bool
    ) -> Iterator[tuple[PieceExchange, dict[ParamSpec, Tensor], Any]]:
        """For each mesh that this rank is in and each dtype: the route, this rank's shards, and the dtype.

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
            if transport := transport_for(ranks):
                key = (what, to_owners, ranks, dtype)
                is_new = self._routes.get(key, (None,))[0] != members
                with transport.together() if is_new else contextlib.nullcontext():
                    shards = {spec: shard_of(spec.name, tensors.get(spec), each) for spec, each in members.items()}
                if is_new:
                    wanted: Any = {spec: (layout, self._stretches[spec]) for spec, layout in members.items()}
                    self._routes[key] = members, route(transport, wanted, to_owners=to_owners)
                yield self._routes[key][1], shards, dtype

    def _weight_exchanges(self, specs: Iterable[ParamSpec], *, to_owners: bool) -> Iterator[Any]:
        weights = {spec: spec.param for spec in specs}
        layouts = {spec: MeshLayout.of(spec.name, spec.param) for spec in weights}
        return self._exchanges("weight", layouts, weights, to_owners)

    def wait_for_weights(self) -> None:
        """Brings the copies up to date, since the weights may have been loaded or edited. Every rank must call it."""
        specs = (spec for spec, copy in self._copies.items() if copy.dtype == spec.param.dtype)
        for exchange, shards, dtype in self._weight_exchanges(specs, to_owners=True):
            exchange.run(shards, self._copies, dtype, add=False)

    def collect(self, given: Gradients) -> Gradients:
        rank = dist.get_rank()
        here = {spec: grad for spec, grad in given.items() if rank in self._ranks[spec]}
        here = {spec: grad if grad.is_dist() else internals.densify(grad, spec.shape) for spec, grad in here.items()}
        layouts = self._gradients.layouts(here, self._ranks)
        sums = {s: paddle.zeros(self._copies[s].shape, "float32") for s in layouts if rank in self._stretches[s]}
        for exchange, shards, _ in self._exchanges("gradient", layouts, here, to_owners=True):
            exchange.run(shards, sums, paddle.float32, add=True)
        grads: Gradients = dict.fromkeys(spec for spec in layouts if rank in self._ranks[spec])
        for spec, total in sums.items():
            factor = layouts[spec].factor
            grads[spec] = Stretch(total if factor == 1 else total * factor, self._stretches[spec][rank][0])
        return grads

    def finish(self, stepped: bool) -> None:
        for exchange, shards, dtype in self._weight_exchanges(self._copies if stepped else (), to_owners=False):
            exchange.run(self._copies, shards, dtype, add=False)


def _ranks_of(spec: ParamSpec) -> tuple[int, ...]:
    return tuple(sorted(MeshLayout.of(spec.name, spec.param).ranks))


def _choose_owners(
    unit_loads: Mapping[ParamSpec, Load], ranks: Sequence[int], loads: list[Load]
) -> dict[ParamSpec, Stretches]:
    """As the sharder does."""
    specs = list(unit_loads)
    items = [Item(s.layout.units, s.unit_size, load.cost, load.state_bytes) for s, load in unit_loads.items()]
    found: dict[ParamSpec, dict[int, tuple[int, int]]] = {spec: {} for spec in specs}
    for planned in assign(items, loads, sum(item.size for item in items)):
        offsets = list(itertools.accumulate((items[member].size for member in planned.members), initial=0))
        for each in planned.ranges:
            for position in range(len(ranks)) if each.owner is None else (each.owner,):
                start, stop = each.owned(position, len(ranks))
                for at in range(bisect.bisect(offsets, start) - 1, bisect.bisect_left(offsets, stop)):
                    lo, hi = max(start, offsets[at]) - offsets[at], min(stop, offsets[at + 1]) - offsets[at]
                    if lo < hi:
                        owners = found[specs[planned.members[at]]]
                        before = owners.get(ranks[position], (lo, hi))
                        owners[ranks[position]] = min(lo, before[0]), max(hi, before[1])
    return {spec: dict(sorted(owners.items())) for spec, owners in found.items()}
