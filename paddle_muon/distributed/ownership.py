"""Which ranks own the state of each parameter. It is data, which a `Distributor` makes and a step reads."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from .._paddle import memory
from ..params.specs import ParamSlice, ParamSpec
from .assignment import Load, OwnedRange, overlaps
from .topology import Topology
from .transport import Transport


@dataclass(frozen=True, eq=False)
class FlatGroup:
    """Parameters of one dtype whose elements are numbered end to end, and the ranks that own each range of those."""

    members: tuple[ParamSpec, ...]
    ranges: tuple[OwnedRange, ...]
    transport: Transport
    color: Hashable

    @property
    def is_even(self) -> bool:
        return self.members[0].even_slice is not None

    @functools.cached_property
    def own_ranges(self) -> list[tuple[int, int]]:
        ranges = (each.owned(self.transport.rank, self.transport.size) for each in self.ranges)
        return [(start, stop) for start, stop in ranges if start < stop]

    @functools.cached_property
    def slices(self) -> list[ParamSlice]:
        """This rank's, at most one of each parameter."""
        if cut := self.members[0].state_slice:
            return [ParamSlice(self.members[0], cut.rank, cut.rank + 1)]
        first: dict[ParamSpec, int] = {}
        last: dict[ParamSpec, int] = {}
        for _, member, start, stop in overlaps([spec.size for spec in self.members], self.own_ranges):
            spec = self.members[member]
            first.setdefault(spec, start // spec.unit_size)
            last[spec] = stop // spec.unit_size
        return [ParamSlice(spec, first[spec], last[spec]) for spec in first]


@dataclass(frozen=True)
class Ownership:
    topology: Topology
    owners: Mapping[ParamSpec, Transport] = field(default_factory=dict)
    """For each sharded parameter, the ranks that divide it."""
    loads: Sequence[Load] = ()
    """Of each sharding rank. Empty if nothing is sharded."""
    gradients_are_sums: bool = False
    """Whether a reduced gradient is the sum over its owners, and not yet their mean."""
    others_are_replicated: bool = False
    """Whether every sharding rank updates the parameters that are not sharded. If not, one of them does."""

    def mean(self, spec: ParamSpec) -> float:
        """The factor that turns the reduced gradient into the mean over ranks."""
        return 1 / self.owners[spec].size if self.gradients_are_sums and spec in self.owners else 1.0

    def is_first_copy(self, spec: ParamSpec, topology: Topology | None = None) -> bool:
        """Whether this is the rank that counts and saves its slices, among the ranks that have the same ones."""
        if self.others_are_replicated and spec not in self.owners and self.topology.sharding.rank > 0:
            return False
        return (topology or self.topology).is_first_copy(spec)

    def totals(
        self, specs: Sequence[ParamSpec], parts: Mapping[ParamSpec, Tensor], width: int, dtype: str
    ) -> dict[ParamSpec, Tensor]:
        """Sums `width` numbers for each parameter over the ranks that hold different parts of it."""
        sums = {spec: parts[spec] if spec in parts else paddle.zeros([width], dtype) for spec in specs}
        sharers = [(spec, self.owners[spec]) for spec in specs if spec in self.owners]
        sharers += [(spec, self.topology.tensor) for spec in specs if spec.split]
        by_transport: dict[Transport, list[ParamSpec]] = {}
        for spec, transport in sharers:
            if transport.size > 1:
                by_transport.setdefault(transport, []).append(spec)
        for transport, members in by_transport.items():
            vector = paddle.concat([sums[spec] for spec in members])
            transport.all_reduce(vector).wait()
            for row, spec in enumerate(members):
                sums[spec] = memory.span(vector, row * width, (row + 1) * width)
        return sums
