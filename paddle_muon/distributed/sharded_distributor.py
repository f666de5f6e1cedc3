"""The distributor of `MuonShardingOptimizer`: gradients are reduced to their owners, and new weights sent back."""

from __future__ import annotations

import functools
import gc
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._paddle import autograd, memory
from ..core.device import Device
from ..params.specs import ParamSlice, ParamSpec
from .assignment import Item, Load, OwnedRange, assign, assign_evenly
from .buckets import in_place_from
from .colors import Color, by_color, takes_no_hook
from .distributor import EARLY_SENDERS, SHARDERS, Distributor, Gradients
from .gradients import ExchangeSettings, GradientExchange, WholeGradients
from .ownership import FlatGroup, Ownership
from .rounds import rounds_of
from .schedule import is_late
from .sharded_gradients import ShardedGradients
from .state_layout import laid_out
from .topology import Topology
from .weights import WeightExchange

_TRAINED = (paddle.float32, *memory.HALF)
_NUMBERS = itertools.count()  # The order in which distributors were made, which is the same on every rank.

_SavedGroups = list[tuple[list[int], list[OwnedRange]]]
"""For each group, its members' indices and its ranges."""


class ShardedDistributor(Distributor):
    shards = True
    gradients: GradientExchange
    _earlier: GradientExchange | None = None
    """The exchange that this step began with, if the owners have changed since."""

    def __init__(self, topology: Topology, settings: ExchangeSettings, muon: weakref.ref[Any]) -> None:
        """Every rank must make one."""
        self.settings = settings
        self.muon = muon
        self.number = next(_NUMBERS)
        self.weights = WeightExchange(topology, settings)
        self.is_paused = False
        """Whether another optimizer has come since this one's last step. The hooks leave the gradients to that."""
        self._hooked: set[int] = set()
        self._retired = False
        self._older: weakref.WeakSet[ShardedDistributor] = weakref.WeakSet()
        self._have_met, self._is_new = False, True
        self._zeroed: set[int] = set()
        if EARLY_SENDERS:
            gc.collect()  # A discarded sharder would slow this one down.
        self._rounds = rounds_of(topology.sharding)
        if settings.during_backward:
            for other in EARLY_SENDERS:
                if isinstance(other.gradients, WholeGradients):
                    other.gradients.stop_overlapping()
            EARLY_SENDERS.add(self)
        super().__init__(topology)
        self._hook()

    @property
    def sends_early(self) -> bool:  # type: ignore[override]
        return self.settings.during_backward and not (self._retired or self.is_paused)

    @property
    def has_gradients(self) -> bool:  # type: ignore[override]
        return bool(self._may_overlap) or self.gradients.reduced is not None

    # Choosing owners.

    def reset(self) -> None:
        loads = [Load() for _ in self.topology.sharding.ranks]
        self.ownership = Ownership(self.topology, {}, loads, gradients_are_sums=True)
        if self.settings.shard_gradients:
            self.gradients = ShardedGradients(self.topology, self.settings, self._rounds, self._zeroed)
            if not self._retired:
                self._rounds.enter(self.number, self, self.gradients)
        else:
            self.gradients = WholeGradients(self.topology, self.settings, lambda: len(EARLY_SENDERS) > 1)
        self.groups: list[FlatGroup] = []
        self.weights.use([])
        self._may_overlap: bool | None = None

    def assign(self, unit_loads: Mapping[ParamSpec, Load], saved: _SavedGroups | None = None) -> list[ParamSlice]:
        self._take_over(list(unit_loads))
        colors = by_color(list(unit_loads), self.topology)
        groups, loads = self._repeat(saved, colors, unit_loads) if saved else self._choose(colors, unit_loads)
        owners = {spec: group.transport for group in groups for spec in group.members}
        self.ownership = Ownership(self.topology, {**self.ownership.owners, **owners}, loads, gradients_are_sums=True)
        self.groups += groups
        self.gradients.add(groups)
        self.weights.use(self.groups)
        self._hook()
        slices = [owned for group in groups for owned in group.slices]
        return sorted(slices, key=lambda owned: owned.spec.index)

    def _choose(self, colors: list[Color], unit_loads: Mapping[ParamSpec, Load]) -> tuple[list[FlatGroup], list[Load]]:
        """It needs no other rank, unless an expert group is smaller: only its members know what it gave them."""
        sharding = self.topology.sharding
        loads = [Load(load.cost, load.state_bytes) for load in self.ownership.loads]
        groups, all_known = [], True
        for color in colors:
            transport = color.transport
            items = [_item(spec, unit_loads[spec]) for spec in color.specs]
            if any(spec.even_slice for spec in color.specs):
                groups += self._even_groups(color, items)
                for load in loads:  # The other expert groups are taken to be alike.
                    load.cost += sum(item.units * item.unit_cost for item in items) / transport.size
                    load.state_bytes += sum(item.units * item.unit_bytes for item in items) // transport.size
                continue
            positions = [sharding.ranks.index(rank) for rank in transport.ranks]
            theirs = [loads[i] for i in positions] if all_known else transport.share(loads[sharding.rank])
            for planned in assign(items, theirs, self.settings.bucket_elements, transport.machines):
                members = tuple(color.specs[i] for i in planned.members)
                groups.append(FlatGroup(members, planned.ranges, transport, color.key))
            for position, load in zip(positions, theirs):
                loads[position] = load
            all_known = transport.size == sharding.size
        return groups, loads if all_known else sharding.share(loads[sharding.rank])

    def _even_groups(self, color: Color, items: list[Item]) -> list[FlatGroup]:
        ranks, room = color.transport.size, self.settings.bucket_elements
        if changed := [spec.name for spec in color.specs if spec is not laid_out(spec, self.topology, True)]:
            raise ValueError(f"The colour group of {changed[0]} has changed. Set it before MuonShardingOptimizer.")
        plan = assign_evenly(items, ranks, room, in_place_from(ranks))
        return [
            FlatGroup(tuple(color.specs[i] for i in each.members), each.ranges, color.transport, color.key)
            for each in plan
        ]

    def _repeat(
        self, saved: _SavedGroups, colors: list[Color], unit_loads: Mapping[ParamSpec, Load]
    ) -> tuple[list[FlatGroup], list[Load]]:
        specs = {spec.index: spec for spec in unit_loads}
        color_of = {spec.index: color for color in colors for spec in color.specs}
        groups, load = [], Load()
        for indices, ranges in saved:
            color = color_of[indices[0]]
            groups.append(FlatGroup(tuple(specs[i] for i in indices), tuple(ranges), color.transport, color.key))
            for owned in groups[-1].slices:
                load.cost += owned.units * unit_loads[owned.spec].cost
                load.state_bytes += owned.units * unit_loads[owned.spec].state_bytes
        return groups, self.topology.sharding.share(load)

    def record_owners(self, keys: Mapping[ParamSpec, str]) -> Any:
        return [
            [
                [keys[spec] for spec in group.members],
                [group.transport.rank, group.transport.size, memory.dtype_name(group.members[0].param.dtype)],
                [[owned.start, owned.stop, owned.owner] for owned in group.ranges],
            ]
            for group in self.groups
        ]

    def read_owners(self, record: Any, keys: Mapping[ParamSpec, str]) -> _SavedGroups:
        if not isinstance(record, list):
            raise ValueError("This state dict is from Paddle's own sharder. Use save_checkpoint to change sharders.")
        indices = {key: spec.index for spec, key in keys.items()}
        saved = {key: about for members, about, _ in record for key in members}
        for color in by_color([spec for spec in keys if keys[spec] in saved], self.topology):
            for spec in color.specs:
                now = [color.transport.rank, color.transport.size, memory.dtype_name(spec.param.dtype)]
                if saved[keys[spec]] != now:
                    raise ValueError(
                        f"{keys[spec]} was saved with (rank, colour group size, dtype) {saved[keys[spec]]}, and now "
                        f"has {now}. Use save_checkpoint and load_checkpoint to change the sharding."
                    )
        return [([indices[key] for key in members], [OwnedRange(*r) for r in ranges]) for members, _, ranges in record]

    # Backward hooks. They cannot be removed, so a parameter that has one can have one sharder only.

    def _take_over(self, specs: Sequence[ParamSpec]) -> None:
        self._require_current()
        for spec in specs:
            other = SHARDERS.get(id(spec.param))
            if other is not None and other is not self:
                self._older |= {other, *other._older}
            SHARDERS[id(spec.param)] = self
        for other in sorted(self._older, key=lambda older: older.number):
            other.wait_for_weights()
            if self.settings.during_backward or other.settings.during_backward:
                other._retire()

    def _retire(self) -> None:
        """Ends what is in flight. The hooks do nothing from now on."""
        if not self._retired:
            self.gradients.abandon()
            self._retired = True
            self._rounds.leave(self.number)
            EARLY_SENDERS.discard(self)

    def _require_current(self) -> None:
        if self._retired:
            raise RuntimeError(
                "A newer optimizer has taken over this one's parameters, and comm_overlap and shard_gradients allow "
                "one at a time. Use the newer one. This one's state_dict() still works."
            )

    def _hook(self) -> None:
        """Frozen ones too, since a pass that reaches only what was thawed must count on every rank."""
        muon = self.muon()
        for spec in muon.muon_state.specs if muon and self.settings.during_backward else ():
            if spec.index not in self._hooked and spec.param.dtype in _TRAINED and not takes_no_hook(spec):
                # Weak, so that a hook does not keep a discarded optimizer at work.
                hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._after_backward), spec.index)
                autograd.after_backward(spec.param, hook)
                self._hooked.add(spec.index)

    def _overlaps_now(self) -> bool:
        """Not after a cast, as by amp.decorate: the step chooses owners anew, and would reduce gradients twice."""
        if self._may_overlap is None:
            muon = self.muon()
            self._may_overlap = muon is not None and muon.muon_state.owners_hold()
        return self._may_overlap

    def _after_backward(self, index: int) -> None:
        if not self.sends_early:
            return
        if self._overlaps_now() and (muon := self.muon()):
            spec = muon.muon_state.specs[index]
            with Device.of(spec.param).plain_arithmetic():
                self.gradients.after_backward(spec)
        elif any(
            other.settings.shard_gradients and other.sends_early and other._overlaps_now() for other in EARLY_SENDERS
        ):
            self._rounds.note_pass()  # Other ranks' passes may reach that sharder.

    # A step.

    def catch_up(self, local: Gradients) -> None:
        """Sends the gradients that other ranks may have sent."""
        self._require_current()
        if self.gradients.reduced is not None:
            return
        if self._is_new and self.settings.during_backward:
            self._agree_at_first_step()
        in_use = self.settings.during_backward and self._overlaps_now()
        if not (in_use and self.settings.shard_gradients):
            self._meet_other_sharders()
        if in_use and self.gradients.may_have_sent:
            self.gradients.catch_up(local)

    def take_back(self, local: Gradients) -> None:
        self.wait_for_weights()
        self._earlier = self.gradients
        for spec, part in self.gradients.take_back().items():
            local.setdefault(spec, part)

    def _agree_at_first_step(self) -> None:
        """On whether a pass has used the owners. If so they stay, even if a layer has been frozen since."""
        self._is_new = False
        if len(EARLY_SENDERS) > 1:
            gc.collect()  # Fleet has only now let go of the optimizer that it wrapped last.
        self._meet_other_sharders()
        self._may_overlap = any(self.topology.world.share(self._overlaps_now()))

    def _meet_other_sharders(self) -> None:
        """A rank whose backward pass missed all of their parameters has yet to join their round."""
        if self._rounds.senders and not self._have_met:
            self._rounds.meet(None, {})
        self._have_met = True

    def reduce(self, local: Gradients) -> Gradients:
        self._require_current()
        self._may_overlap, self.is_paused = None, False
        if not self.settings.shard_gradients:
            self._meet_other_sharders()
        if self._earlier:
            self.gradients.go_on_from(self._earlier)
            self._earlier = None
        reduced = self.gradients.reduce(local)
        self.weights.begin_step()
        return reduced

    def publish(self, slices: Sequence[ParamSlice]) -> None:
        self.weights.publish(slices)

    def finish(self, stepped: bool) -> None:
        self._have_met = False
        self.gradients.end_step()
        self.weights.finish(stepped)

    def wait_for_weights(self) -> None:
        self.weights.in_flight.wait()

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        self._require_current()
        self._may_overlap, self._have_met = None, False
        self.gradients.abandon()
        self.gradients.clear(params, set_to_zero)


def _item(spec: ParamSpec, load: Load) -> Item:
    kind = f"{memory.dtype_name(spec.param.dtype)} {is_late(spec)}"
    if cut := spec.state_slice:  # The load is that of one rank's slice.
        return Item(1, spec.size, max(load.cost, 1.0) * cut.ranks, load.state_bytes * cut.ranks, kind)
    return Item(spec.layout.units, spec.layout.unit_size, load.cost, load.state_bytes, kind)


def _call_if_alive(hook: weakref.WeakMethod[Any], index: int) -> None:
    if alive := hook():
        alive(index)
