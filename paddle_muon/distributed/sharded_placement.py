"""The sharded placement: gradients are reduced to their owners, and new weights sent back, bucket by bucket."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

from paddle import Tensor

from .. import internals
from ..device import Device
from ..params.specs import ParamSlice, ParamSpec
from .assignment import BucketRange, Item, Load, assign
from .buffers import CommBucket, FlatBuffer
from .colors import Color, by_color
from .gradients import ExchangeSettings, is_late
from .placement import SHARDERS, Gradients, Placement
from .sharded_gradients import ShardedGradients
from .topology import Topology
from .transport import Pending, Transport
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
        self.buckets: list[CommBucket] = []
        """In the order in which backward passes finish them, which is the order of collectives on every rank."""
        self._loads = [Load() for _ in self.topology.sharding.ranks]
        self._new_round()

    def _new_round(self) -> None:
        self._sending = 0
        self._may_overlap: bool | None = None
        self._pending = Pending()
        self._reduced: Gradients | None = None
        self._stale: Counter[ParamSpec] = Counter()

    # Who owns what.

    def place(self, unit_loads: Mapping[ParamSpec, Load]) -> list[ParamSlice]:
        specs = list(unit_loads)
        self._take_over(specs)
        followed, self._followed = self._followed, None
        colors = by_color(specs, self.topology)
        buffers = self._repeat(followed, colors) if followed else self._assign(colors, unit_loads)
        buckets = [bucket for buffer in buffers for bucket in buffer.buckets]
        position = {spec: (color, i) for color, group in enumerate(colors) for i, spec in enumerate(group.specs)}
        # Within a colour, last layers first. Positions are comparable between ranks only within a colour.
        buckets.sort(
            key=lambda p: (
                is_late(p.specs[0]),
                position[p.specs[0]][0],
                -min(position[e][1] for e in p.specs),
            )
        )
        self.buckets += buckets
        for buffer in buffers:
            buffer.gather_weights()
            self.buffers |= dict.fromkeys(buffer.specs, buffer)
        self._gradients.add(buckets)
        if followed:
            slices = [(each.units, unit_loads[each.spec]) for bucket in self.buckets for each in bucket.slices]
            load = Load(sum(n * unit.cost for n, unit in slices), sum(n * unit.state_bytes for n, unit in slices))
            self._loads = self.topology.sharding.share(load)
        if self.settings.during_backward:
            self._hook(specs)
        stretches: dict[ParamSpec, ParamSlice] = {}
        for each in (each for bucket in buckets for each in bucket.slices):
            other = stretches.get(each.spec, each)
            stretches[each.spec] = ParamSlice(each.spec, min(each.first, other.first), max(each.last, other.last))
        return list(stretches.values())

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
            for planned in assign(items, loads, self.settings.bucket_elements):
                buffers.append(FlatBuffer([color.specs[i] for i in planned.members], planned.buckets, transport))
            for position, load in zip(positions, loads):
                self._loads[position] = load
            known = transport.size == sharding.size
        if not known:
            self._loads = sharding.share(self._loads[sharding.rank])
        return buffers

    def _repeat(self, description: Any, colors: Sequence[Color]) -> list[FlatBuffer]:
        found = {spec.key: (spec, color.transport) for color in colors for spec in color.specs}
        return [
            FlatBuffer([found[key][0] for key in keys], [BucketRange(*bucket) for bucket in buckets], found[keys[0]][1])
            for keys, _, buckets in description
        ]

    def describe(self) -> Any:
        return [
            [
                [spec.key for spec in buffer.specs],
                [buffer.transport.rank, buffer.transport.size, internals.dtype_name(buffer.weights.dtype)],
                [[p.range.start, p.range.stop, p.range.owner] for p in buffer.buckets],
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
        for spec in set(specs) - self._hooked:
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

    def owned_gradients(self) -> list[Tensor]:
        return self._gradients.owned_vectors()

    def collect(self, given: Gradients) -> Gradients:
        reduced = self._reduce(given)
        for buffer in self.flat_buffers():
            buffer.gather_weights()
        self._stale = Counter()
        for bucket in self.buckets:
            self._stale.update({each.spec: each.units for each in bucket.slices})
        return reduced

    def _abandon_round(self) -> None:
        self._gradients.abandon()
        self._pending.wait()
        self._new_round()

    def clear_grad(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        self.require_current()
        self._abandon_round()
        self._gradients.clear(params, set_to_zero)

    # Weights out.

    def updated(self, slices: Sequence[ParamSlice]) -> None:
        if not self.settings.comm_overlap:
            return
        for each in slices:
            self._stale[each.spec] -= each.units
        while self._sending < len(self.buckets):
            if any(self._stale[each.spec] for each in self.buckets[self._sending].slices):
                break
            self._send_next()

    def _send_next(self) -> None:
        self._pending.add(self.buckets[self._sending].send_weights())
        self._sending += 1

    def send_weights_of(self, specs: Container[ParamSpec]) -> None:
        """Outside a step."""
        pending = Pending()
        for bucket in self.buckets:
            if bucket.specs[0] in specs:
                pending.add(bucket.send_weights())
        pending.wait()

    def finish(self, stepped: bool) -> None:
        while stepped and self._sending < len(self.buckets):
            self._send_next()
        self._gradients.end_step()
        self._pending.wait()
        self._new_round()


def _call_hook(placement: weakref.ref[ShardedPlacement], spec: weakref.ref[ParamSpec]) -> None:
    alive, its_spec = placement(), spec()
    if alive is not None and its_spec is not None and its_spec in alive.buffers:
        alive._after_backward(its_spec)
