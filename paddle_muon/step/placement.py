"""Decides which pieces are here, and moves gradients in and weights out. One process is the simplest case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from .. import internals
from ..parallel.transport import Topology, Transport
from ..params.entries import Entry
from .pieces import Piece

Gradients = dict[Entry, Tensor]
"""Flat gradients, as long as their parameters. A parameter whose gradient is missing is absent."""


@dataclass(frozen=True)
class Weights:
    """What the plan weighs, for one unit of a parameter."""

    cost: float
    state_bytes: int


class Placement:
    """Whole tensors, whose gradients are already reduced."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    def topology_for_replicas(self) -> Topology:
        """If fleet has not wrapped the optimizer, as under plain `DataParallel`, every rank is a replica."""
        if self.topology.world.size == paddle.distributed.get_world_size():
            return self.topology
        world = Transport(paddle.distributed.get_group(0))
        return Topology(world, Transport(), world, Transport())

    def place(self, entries: Sequence[Entry], weigh: Callable[[Entry], Weights]) -> list[Piece]:
        """Takes on more parameters, and returns this rank's pieces of them."""
        return [Piece(entry, 0, entry.layout.units) for entry in entries]

    def forget(self) -> None:
        """Drops all that was placed."""

    def describe(self) -> Any:
        """The plan as JSON, for a state dict."""
        return None

    def require_followable(self, description: Any, entries: Sequence[Entry]) -> None:
        """Raises unless `follow` can repeat the described plan."""
        if description and self.topology.sharding.size > 1:
            raise ValueError("This state dict is from MuonShardingOptimizer. Use save_checkpoint to change sharders.")

    def follow(self, description: Any) -> None:
        """Makes the next `place` repeat a described plan."""

    def loads(self) -> list[tuple[int, float]]:
        """Each sharding rank's state bytes and work. Empty if nothing is sharded."""
        return []

    def owners(self, entry: Entry) -> Transport | None:
        """The ranks that have pieces of the parameter, if it is sharded."""
        return None

    def collect(self, given: Gradients) -> Gradients:
        """The reduced gradients, valid within this rank's pieces. `given` is what this rank produced."""
        dense = {entry: internals.flat(internals.densify(grad, entry.param.shape)) for entry, grad in given.items()}
        return {entry: internals.moved(grad, entry.param.place) for entry, grad in dense.items()}

    def updated(self, pieces: Sequence[Piece]) -> None:
        """Hears that these pieces have their new weights."""

    def finish(self, stepped: bool) -> None:
        """Ends the step. Afterwards every rank has all the weights."""

    def clear_grad(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        for param in params:
            internals.clear_gradient(param, set_to_zero)

    def mean(self, entry: Entry) -> float:
        """What turns the collected gradient into the mean over ranks."""
        owners = self.owners(entry)
        return 1 / owners.size if owners else 1.0

    def is_first_copy(self, entry: Entry) -> bool:
        """Whether this rank speaks for the parameter, among the ranks that hold the same piece of it."""
        replicated = not getattr(entry.param, "is_distributed", False)
        later_peer = replicated and self.topology.tensor.rank > 0
        return not (self.topology.data.rank > 0 or later_peer or entry.pipeline_copy == "later")

    def totals(self, entries: Sequence[Entry], parts: dict[Entry, Tensor], width: int, dtype: str) -> Gradients:
        """Sums `width` numbers for each parameter over the ranks that hold different parts of it."""
        sums = {entry: parts[entry] if entry in parts else paddle.zeros([width], dtype) for entry in entries}
        by_group: dict[tuple[int, ...], tuple[Transport, list[Entry]]] = {}
        for sharers in (self.owners, lambda entry: entry.split and self.topology.tensor):
            for entry in entries:
                transport = sharers(entry)
                if transport and transport.size > 1:
                    by_group.setdefault(transport.ranks, (transport, []))[1].append(entry)
        for transport, members in by_group.values():
            vector = paddle.concat([sums[entry] for entry in members])
            transport.all_reduce(vector).wait()
            sums.update({e: internals.span(vector, i * width, (i + 1) * width) for i, e in enumerate(members)})
        return sums
