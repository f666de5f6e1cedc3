"""What a step needs from the other ranks: owners for its parameters, their gradients, and somewhere to send weights."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from paddle import Tensor

from .._paddle import autograd, memory
from ..params.specs import ParamSlice, ParamSpec
from .assignment import Load
from .ownership import Ownership
from .topology import Topology

if TYPE_CHECKING:
    from .gradients import GradientExchange


class GradientRange(NamedTuple):
    """The part of a gradient that this rank has: a vector whose first number is the parameter's element `start`."""

    values: Tensor
    start: int


Gradients = dict[ParamSpec, Any]
"""The parameters that have a gradient. Once it is reduced, it may be a `GradientRange`, or None if others own it."""

SHARDERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By `id(param)`, the newest `ShardedDistributor` of each parameter."""
EARLY_SENDERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those with `comm_overlap` or `shard_gradients`, unless a newer one has taken over."""


def sharders_of(params: Sequence[Tensor]) -> list[Any]:
    """Oldest first, which is the same order on every rank."""
    found = {SHARDERS.get(id(param)) for param in params} if SHARDERS else set()
    for sharder in set(EARLY_SENDERS) - found:  # It may have yet to give owners to what was thawed.
        listed = muon.muon_state.parameters.by_id if (muon := sharder.muon()) else {}
        if any(id(param) in listed and not param.stop_gradient for param in params):
            found.add(sharder)
    return sorted((sharder for sharder in found if sharder), key=lambda sharder: sharder.number)


def require_not_sent(params: Sequence[Tensor]) -> None:
    """Before another optimizer steps a sharder's parameters. The sharder leaves their gradients alone from now on."""
    sharders = sharders_of(params)
    too_late = [sharder for sharder in sharders if sharder.gradients.have_left]
    for sharder in sharders:
        sharder.wait_for_weights()
        sharder.is_paused = True
    for sharder in too_late:
        sharder.gradients.abandon()
    if too_late:
        raise RuntimeError(
            "A MuonShardingOptimizer has sent these parameters' gradients during the backward pass. It has now "
            "stopped doing so, and nothing was updated. Call clear_grad(), and repeat the backward pass. To avoid "
            "this, build the optimizer that takes over after the sharder's last step."
        )


class Distributor:
    """This one is for whole tensors whose gradients are reduced already, as on one process."""

    shards = False
    """Whether it divides the parameters between the sharding ranks. If not, Paddle gives each whole to one."""
    sends_early = False
    """Whether a backward pass sends the gradients, so that other code cannot simply read or change them."""
    has_gradients = False
    """Whether this step's gradients may be with their owners already, who must then stay."""
    gradients: GradientExchange | None = None
    """Their exchange, if a backward pass can start it."""

    def __init__(self, topology: Topology, *, wrapped: bool = False) -> None:
        self.topology = topology
        self.wrapped = wrapped
        """Whether `group_sharded_parallel` owns the weights' memory, and the list of parameters."""
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        if self.shards:
            raise TypeError(
                "A sharded Muon cannot be copied or pickled. Build another, and give it this one's state_dict()."
            )
        return vars(self)

    # Choosing owners.

    def assign(self, unit_loads: Mapping[ParamSpec, Load], saved: Any = None) -> list[ParamSlice]:
        """Gives owners to more parameters, and returns this rank's slices of them.

        Args:
            unit_loads: What one unit of each parameter costs.
            saved: The owners to repeat, as `read_owners` gave them.
        """
        return [ParamSlice(spec, 0, spec.layout.units) for spec in unit_loads]

    def reset(self) -> None:
        """Drops all that was assigned."""
        self.ownership = Ownership(self.topology)
        self._usable_addresses: list[int | None] | None = None

    def record_owners(self, keys: Mapping[ParamSpec, str]) -> Any:
        """Who owns what, as JSON for a state dict."""
        return None

    def read_owners(self, record: Any, keys: Mapping[ParamSpec, str]) -> Any:
        """Turns such a record into what `assign` takes, or raises if these ranks cannot repeat it."""
        if record:
            raise ValueError("This state dict is from another sharder. Use save_checkpoint to change sharders.")

    # A step.

    def catch_up(self, local: Gradients) -> None:
        """Deals with what a backward pass has sent, before a step makes collectives to choose owners."""

    def take_back(self, local: Gradients) -> None:
        """Before new owners are chosen, puts what has reached the old ones in `local`. Every rank must call it."""

    def reduce(self, local: Gradients) -> Gradients:
        """Turns this rank's own gradients into those of all ranks, valid within this rank's slices."""
        addresses = memory.addresses(list(local.values()))
        if addresses == self._usable_addresses:  # Asking each gradient for its place would take ten times as long.
            return local
        usable = {}
        for spec, grad in local.items():
            usable[spec] = memory.moved(autograd.densify(grad, spec.shape), memory.default_place())
        unchanged = all(map(operator.is_, usable.values(), local.values()))
        self._usable_addresses = addresses if unchanged else None
        return usable

    def publish(self, slices: Sequence[ParamSlice]) -> None:
        """May start sending these slices' updated weights to the other ranks."""

    def finish(self, stepped: bool) -> None:
        """Ends the step. Afterwards every rank has all the weights, or gets them from `wait_for_weights`."""

    def wait_for_weights(self) -> None:
        """Returns once the weights that this rank updates can be read and written."""

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        """Clears the gradients."""
        for param in params:
            autograd.clear_gradient(param, set_to_zero)
