"""The sharded placement: gradients are reduced to their owners, and new weights sent back, bucket by bucket."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle import Tensor

from .. import internals
from ..device import Device
from ..params.specs import ParamSlice, ParamSpec
from .assignment import Item, Load, OwnedRange, assign
from .buffers import FlatBuffer
from .colors import Color, by_color, takes_no_hook
from .gradients import ExchangeSettings
from .placement import SHARDERS, Gradients, Placement
from .schedule import is_late
from .sharded_gradients import ShardedGradients
from .topology import Topology
from .transport import Transport
from .weights import WeightExchange
from .whole_gradients import WholeGradients

_NUMBERS = itertools.count()  # The order in which placements were made, which is the same on every rank.


class ShardedPlacement(Placement):
    shards = True

    def __init__(
        self, topology: Topology, settings: ExchangeSettings, placement_holds: weakref.WeakMethod[Any]
    ) -> None:
        super().__init__(topology)
        self._placement_holds = placement_holds
        self.settings = settings
        self._hooked: set[ParamSpec] = set()
        self._followed: Any = None
        self.hides_gradients = settings.shard_gradients
        self._retired, self._number = False, next(_NUMBERS)
        self._older: weakref.WeakSet[ShardedPlacement] = weakref.WeakSet()
        self.weights = WeightExchange(topology, settings)
        self.forget()

    def __reduce__(self) -> Any:
        raise TypeError(
            "A sharded Muon cannot be copied or pickled: its buffers and backward hooks belong to one model on many "
            "ranks. Build another, and give it this one's state_dict()."
        )

    def pack(self, batches: Sequence[Sequence[ParamSlice]]) -> None:
        """The weights are in flat buffers already."""

    def forget(self) -> None:
        self._gradients = (ShardedGradients if self.hides_gradients else WholeGradients)(self.topology, self.settings)
        self.buffers = self._gradients.buffers
        self.weights.forget()
        self._loads = [Load() for _ in self.topology.sharding.ranks]
        self._new_round()

    def _new_round(self) -> None:
        self._may_overlap: bool | None = None
        self._reduced: Gradients | None = None

    # Who owns what.

    def place(self, unit_loads: Mapping[ParamSpec, Load]) -> list[ParamSlice]:
        specs = list(unit_loads)
        self._take_over(specs)
        followed, self._followed = self._followed, None
        colors = by_color(specs, self.topology)
        buffers = self._repeat(followed, colors) if followed else self._assign(colors, unit_loads)
        for buffer in buffers:
            buffer.gather_weights()
            self.buffers |= dict.fromkeys(buffer.specs, buffer)
        self._gradients.add(buffers)
        self.weights.add(buffers)
        slices = sorted((each for buffer in buffers for each in buffer.slices), key=lambda each: each.spec.index)
        if followed:
            units = [(each.units, unit_loads[each.spec]) for each in slices]
            load = Load(sum(n * unit.cost for n, unit in units), sum(n * unit.state_bytes for n, unit in units))
            self._loads = self.topology.sharding.share(load)
        if self.settings.during_backward:
            self._hook(specs)
        return slices

    def prepare(self) -> None:
        self._gradients.prepare()

    def _take_over(self, specs: Sequence[ParamSpec]) -> None:
        """Backward hooks cannot be removed, so a parameter that has one can have one sharder only."""
        self.require_current()
        for spec in specs:
            other = SHARDERS.get(id(spec.param))
            if other is not None and other is not self:
                self._older |= {other, *other._older}
            SHARDERS[id(spec.param)] = self
        for other in sorted(self._older, key=lambda each: each._number):
            other.wait_for_weights()
            if self.settings.during_backward or other.settings.during_backward:
                other.retire()

    def retire(self) -> None:
        """Ends what is in flight. The hooks do nothing from now on."""
        if not self._retired:
            self._abandon_round()
            self._retired = True

    def require_current(self) -> None:
        if self._retired:
            raise RuntimeError(
                "A newer optimizer has taken over this one's parameters, and comm_overlap and shard_gradients allow "
                "one at a time. Use the newer one. This one's state_dict() still works."
            )

    def _assign(self, colors: Sequence[Color], unit_loads: Mapping[ParamSpec, Load]) -> list[FlatBuffer]:
        """Needs no other rank, unless a colour's group is smaller: only its members know what it gave them."""
        sharding, buffers, known = self.topology.sharding, [], True
        for color in colors:
            transport, items = color.transport, []
            for spec in color.specs:
                load, kind = unit_loads[spec], f"{internals.dtype_name(spec.param.dtype)} {is_late(spec)}"
                items.append(Item(spec.layout.units, spec.layout.unit_size, load.cost, load.state_bytes, kind))
            positions = [sharding.ranks.index(rank) for rank in transport.ranks]
            loads = [self._loads[i] for i in positions] if known else transport.share(self._loads[sharding.rank])
            for planned in assign(items, loads, self.settings.bucket_elements, transport.machines):
                buffers.append(
                    FlatBuffer([color.specs[i] for i in planned.members], planned.ranges, transport, color.key)
                )
            for position, load in zip(positions, loads):
                self._loads[position] = load
            known = transport.size == sharding.size
        if not known:
            self._loads = sharding.share(self._loads[sharding.rank])
        return buffers

    def _repeat(self, description: Any, colors: Sequence[Color]) -> list[FlatBuffer]:
        found = {spec.key: (spec, color) for color in colors for spec in color.specs}
        buffers = []
        for keys, _, ranges in description:
            specs, color = [found[key][0] for key in keys], found[keys[0]][1]
            buffers.append(FlatBuffer(specs, [OwnedRange(*each) for each in ranges], color.transport, color.key))
        return buffers

    def describe(self) -> Any:
        return [
            [
                [spec.key for spec in buffer.specs],
                [buffer.transport.rank, buffer.transport.size, internals.dtype_name(buffer.weights.dtype)],
                [[each.start, each.stop, each.owner] for each in buffer.ranges],
            ]
            for buffer in self.flat_buffers()
        ]

    def require_followable(self, description: Any, specs: Sequence[ParamSpec]) -> None:
        now = {
            spec.key: [color.transport.rank, color.transport.size, internals.dtype_name(spec.param.dtype)]
            for color in by_color(specs, self.topology)
            for spec in color.specs
        }
        if not isinstance(description, list) and self.topology.sharding.size > 1:
            raise ValueError("This state dict is from Paddle's own sharder. Use save_checkpoint to change sharders.")
        for keys, saved, _ in description or ():
            for key in keys:
                if now[key] != saved:
                    raise ValueError(
                        f"{key} was saved with (rank, colour group size, dtype) {saved}, and now has {now[key]}. "
                        "Use save_checkpoint and load_checkpoint to change the sharding."
                    )

    def follow(self, description: Any) -> None:
        self._followed = description

    def flat_buffers(self) -> list[FlatBuffer]:
        return list(dict.fromkeys(self.buffers.values()))

    def loads(self) -> list[Load]:
        return self._loads

    def owners(self, spec: ParamSpec) -> Transport | None:
        return self.buffers[spec].transport if spec in self.buffers else None

    # Gradients in.

    def _hook(self, specs: Sequence[ParamSpec]) -> None:
        for spec in {spec for spec in specs if not takes_no_hook(spec)} - self._hooked:
            # Weak, since a hook cannot be removed and must not keep a discarded optimizer at work.
            internals.after_backward(spec.param, functools.partial(_call_hook, weakref.ref(self), weakref.ref(spec)))
            self._hooked.add(spec)

    def _overlaps_now(self) -> bool:
        if self._may_overlap is None:
            # After a cast, as by amp.decorate, the step plans anew, and would reduce these gradients a second time.
            placement_holds = self._placement_holds()
            self._may_overlap = placement_holds is not None and placement_holds()
        return self._may_overlap

    def _after_backward(self, spec: ParamSpec) -> None:
        if not self._retired and self._overlaps_now():
            with Device.of(spec.param).plain_arithmetic():
                self._gradients.after_backward(spec)

    @property
    def reducing_early(self) -> bool:
        """Whether backward hooks may have started reductions that nobody has finished."""
        return self._gradients.has_begun and self._reduced is None

    def catch_up(self, specs: Sequence[ParamSpec], given: Gradients) -> None:
        if self.settings.during_backward and self._reduced is None and self._overlaps_now():
            self._gradients.send_rest(given)

    def _reduce(self, given: Gradients) -> Gradients:
        if self._reduced is None:
            self._may_overlap = None
            self._reduced = self._gradients.reduce(given)
        return self._reduced

    def reduce_for_scaler(self, given: Gradients) -> list[Tensor]:
        self._reduce(given)
        return self.owned_gradients()

    def wait_for_gradients(self) -> None:
        self._gradients.wait()

    def scale_hidden_gradients(self, factor: Callable[[Tensor], float]) -> None:
        self._gradients.scale_hidden(factor)

    def owned_gradients(self) -> list[Tensor]:
        return self._gradients.owned_vectors()

    def collect(self, given: Gradients) -> Gradients:
        reduced = self._reduce(given)
        for buffer in self.flat_buffers():
            buffer.gather_weights()
        self.weights.begin_step()
        return reduced

    def _abandon_round(self) -> None:
        self._gradients.abandon()
        self._new_round()

    def clear_grad(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        self.require_current()
        self._abandon_round()
        self._gradients.clear(params, set_to_zero)

    # Weights out.

    def updated(self, slices: Sequence[ParamSlice]) -> None:
        self.weights.updated(slices)

    def finish(self, stepped: bool) -> None:
        if stepped:
            self.weights.send_rest()
        self._gradients.end_step()
        self.weights.end_step()
        self._new_round()

    def wait_for_weights(self) -> None:
        self.weights.wait()


def _call_hook(placement: weakref.ref[ShardedPlacement], spec: weakref.ref[ParamSpec]) -> None:
    alive, its_spec = placement(), spec()
    if alive is not None and its_spec is not None and its_spec in alive.buffers:
        alive._after_backward(its_spec)
