"""Decides which slices are updated here, and moves gradients in and weights out. One process is the simplest case."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Rule
from .assignment import Load
from .topology import Topology
from .transport import Transport


class Stretch(NamedTuple):
    """The only part of a gradient that this rank has: a vector of its elements from `start` on."""

    values: Tensor
    start: int

    def part(self, start: int, stop: int) -> Tensor:
        return internals.span(self.values, start - self.start, stop - self.start)


Gradients = dict[ParamSpec, Any]
"""Each is a tensor in its parameter's shape; once reduced, it may be a `Stretch`, or None if other ranks own all of it.

A parameter whose gradient is missing is absent.
"""

SHARDERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By `id(param)`, the newest sharded placement of each parameter."""

_PACK_FROM = 128  # Tensors in a batch. With fewer, a copy for each costs little.
_PACK_UP_TO = 1024  # Elements in a tensor.
_PACKED_ELEMENTS = 1 << 14  # In a buffer. It stays small, since a view's numpy() copies all of its buffer.


def _is_packable(owned: ParamSlice) -> bool:
    """One that starts within a buffer is packed already. One of an odd size would leave the next unaligned."""
    param = owned.spec.param
    tiny = owned.size <= _PACK_UP_TO and owned.is_whole
    return tiny and owned.size * param.element_size() % 16 == 0 and internals.starts_its_buffer(param)


class Placement:
    """Whole tensors, whose gradients are already reduced."""

    shards = False
    """Whether it divides parameters between the sharding ranks itself. If not, Paddle gives each whole to one."""
    hides_gradients = False
    """Whether it keeps gradients where a scaler would not find them."""

    def __init__(self, topology: Topology, *, wrapped: bool = False) -> None:
        self.topology = topology
        self.wrapped = wrapped
        """Whether `group_sharded_parallel` owns the weights' memory, and the list of parameters."""
        self._usable_addresses: list[int | None] | None = None

    def place(self, unit_loads: Mapping[ParamSpec, Load]) -> list[ParamSlice]:
        """Takes on more parameters, given what one unit of each costs. Returns this rank's slices of them."""
        return [ParamSlice(spec, 0, spec.layout.units) for spec in unit_loads]

    def prepare(self) -> None:
        """Gets ready for backward passes over what was placed. Every rank must call it."""

    def rule_for(self, spec: ParamSpec, rule: Rule) -> Rule:
        """The rule that updates this rank's slices of the parameter as `rule` would update all of it."""
        return rule

    def is_first_copy(self, spec: ParamSpec, topology: Topology | None = None) -> bool:
        """Whether this rank speaks for its slices of the parameter, among the ranks that hold the same ones."""
        return (topology or self.topology).is_first_copy(spec)

    def pack(self, batches: Sequence[Sequence[ParamSlice]]) -> None:
        """Lays a batch's tiny weights end to end, if it has many, so that a step writes them in a few calls."""
        candidates = ([each.spec.param for each in slices if _is_packable(each)] for slices in batches)
        groups = [params for params in candidates if len(params) >= _PACK_FROM and not self.wrapped]
        # Moving a weight would untie it from any other parameter that shares its memory.
        shared = internals.tied_to_others([param for params in groups for param in params]) if groups else set()
        for group in groups:
            params = [param for param in group if id(param) not in shared]
            count = _PACKED_ELEMENTS // max(math.prod(param.shape) for param in group)
            for start in range(0, len(params), count):
                internals.pack(params[start : start + count])

    def forget(self) -> None:
        """Drops all that was placed."""
        self._usable_addresses = None

    def describe(self) -> Any:
        """Who owns what, as JSON, for a state dict."""
        return None

    def require_followable(self, description: Any, specs: Sequence[ParamSpec]) -> None:
        """Raises unless `follow` can repeat the described assignment."""
        if description and self.topology.sharding.size > 1:
            raise ValueError("This state dict is from another sharder. Use save_checkpoint to change sharders.")

    def follow(self, description: Any) -> None:
        """Makes the next `place` repeat a described assignment."""

    def loads(self) -> list[Load]:
        """Of each sharding rank. Empty if nothing is sharded."""
        return []

    def owners(self, spec: ParamSpec) -> Transport | None:
        """The ranks that have slices of the parameter, if it is sharded."""
        return None

    def require_current(self) -> None:
        """Raises if a newer optimizer has taken the parameters over."""

    def catch_up(self, specs: Sequence[ParamSpec], given: Gradients) -> None:
        """Raises if an older sharding optimizer has sent a gradient of `specs` during the backward pass.

        `ShardedPlacement` instead sends the gradients that other ranks may have sent, ahead of other collectives.
        """
        for spec in specs:
            other = SHARDERS.get(id(spec.param))
            if other is not None:
                other.wait_for_weights()
            if other is not None and other.reducing_early:
                other.retire()
                raise RuntimeError(
                    f"An older MuonShardingOptimizer has sent the gradient of {spec.name} during the backward pass. "
                    "It has now been stopped, and nothing was updated. Call clear_grad(), and repeat the backward pass."
                )

    def collect(self, given: Gradients) -> Gradients:
        """The reduced gradients, valid within this rank's slices. `given` is what this rank produced."""
        addresses = internals.addresses(list(given.values()))
        if addresses == self._usable_addresses:  # Asking each gradient for its place would take ten times as long.
            return given
        place = next(iter(given)).param.place if given else None
        usable = {spec: internals.moved(internals.densify(grad, spec.shape), place) for spec, grad in given.items()}
        self._usable_addresses = addresses if all(map(operator.is_, usable.values(), given.values())) else None
        return usable

    def reduce_for_scaler(self, given: Gradients) -> list[Tensor]:
        """Reduces the gradients ahead of `collect`, and returns this rank's."""
        raise NotImplementedError

    def wait_for_gradients(self) -> None:
        """Until the gradients that the parameters hold are no longer being sent, so that they may be scaled."""

    def scale_hidden_gradients(self, factor: Callable[[Tensor], float]) -> None:
        """Those that a backward pass has taken away from the parameters, by a factor for each parameter."""

    def updated(self, slices: Sequence[ParamSlice]) -> None:
        """Hears that these slices have their new weights."""

    def finish(self, stepped: bool) -> None:
        """Ends the step. Afterwards every rank has all the weights, or `wait_for_weights` brings them."""

    def wait_for_weights(self) -> None:
        """For those that the last step has left in flight."""

    def clear_grad(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        for param in params:
            internals.clear_gradient(param, set_to_zero)

    def mean(self, spec: ParamSpec) -> float:
        """What turns the collected gradient into the mean over ranks."""
        owners = self.owners(spec)
        return 1 / owners.size if owners else 1.0

    def sum_over_world(self, vector: Tensor) -> Tensor:
        if self.topology.world.size > 1:
            self.topology.world.all_reduce(vector).wait()
        return vector

    def totals(
        self, specs: Sequence[ParamSpec], parts: Mapping[ParamSpec, Tensor], width: int, dtype: str
    ) -> dict[ParamSpec, Tensor]:
        """Sums `width` numbers for each parameter over the ranks that hold different parts of it."""
        sums = {spec: parts[spec] if spec in parts else paddle.zeros([width], dtype) for spec in specs}
        by_group: dict[tuple[int, ...], tuple[Transport, list[ParamSpec]]] = {}
        for sharers in (self.owners, lambda spec: spec.split and self.topology.tensor):
            for spec in specs:
                transport = sharers(spec)
                if transport and transport.size > 1:
                    by_group.setdefault(transport.ranks, (transport, []))[1].append(spec)
        for transport, members in by_group.values():
            vector = paddle.concat([sums[spec] for spec in members])
            transport.all_reduce(vector).wait()
            sums.update({spec: internals.span(vector, i * width, (i + 1) * width) for i, spec in enumerate(members)})
        return sums
