"""The sharded placement: gradients are reduced to their owners, and new weights sent back, bucket by bucket."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..device import Device
from ..params.specs import ParamSlice, ParamSpec
from .assignment import BucketRange, Item, Load, assign
from .buffers import CommBucket, FlatBuffer
from .colors import Color, by_color
from .placement import SHARDERS, Gradients, Placement
from .topology import Topology
from .transport import Pending, Transport


@dataclass(frozen=True)
class ExchangeSettings:
    comm_overlap: bool = False
    accumulate_steps: int = 1
    comm_buffer_size_MB: int = 256


_NUMBERS = itertools.count()  # The order in which placements were made, which is the same on every rank.


def _is_late(spec: ParamSpec) -> bool:
    """The pipeline sums a tied weight's gradient over stages after the last backward pass."""
    return spec.pipeline_copy is not None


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
        self._pass_open = False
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
        self.buffers: dict[ParamSpec, FlatBuffer] = {}
        self.buckets: list[CommBucket] = []
        """In the order in which backward passes finish them, which is the order of collectives on every rank."""
        self._loads = [Load() for _ in self.topology.sharding.ranks]
        self._new_round()

    def _new_round(self) -> None:
        self._backward_passes: Counter[ParamSpec] = Counter()
        self._taken: dict[ParamSpec, int | None] = {}
        """The parameters whose gradient is in its buffer, and where that gradient lived by then."""
        self._reducing = self._sending = self._passes_ended = 0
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
                _is_late(p.specs[0]),
                position[p.specs[0]][0],
                -min(position[e][1] for e in p.specs),
            )
        )
        self.buckets += buckets
        for buffer in buffers:
            buffer.gather_weights()
            self.buffers |= dict.fromkeys(buffer.specs, buffer)
        if followed:
            slices = [(each.units, unit_loads[each.spec]) for bucket in self.buckets for each in bucket.slices]
            load = Load(sum(n * unit.cost for n, unit in slices), sum(n * unit.state_bytes for n, unit in slices))
            self._loads = self.topology.sharding.share(load)
        if self.settings.comm_overlap:
            self._hook(specs)
        stretches: dict[ParamSpec, ParamSlice] = {}
        for each in (each for bucket in buckets for each in bucket.slices):
            other = stretches.get(each.spec, each)
            stretches[each.spec] = ParamSlice(each.spec, min(each.first, other.first), max(each.last, other.last))
        return list(stretches.values())

    def _take_over(self, specs: Sequence[ParamSpec]) -> None:
        """Backward hooks cannot be removed, so with comm_overlap a parameter can have one sharder only."""
        self.require_current()
        for spec in specs:
            other = SHARDERS.get(id(spec.param))
            if other is not None and other is not self:
                self._older |= {other, *other._older}
            SHARDERS[id(spec.param)] = self
        for other in sorted(self._older, key=lambda each: each._number):
            if self.settings.comm_overlap or other.settings.comm_overlap:
                other.retire()

    def retire(self) -> None:
        """Ends what is in flight. The hooks do nothing from now on."""
        if not self._retired:
            self._abandon_round()
            self._retired = True

    def require_current(self) -> None:
        if self._retired:
            raise RuntimeError(
                "A newer optimizer has taken over this one's parameters, and comm_overlap allows one at a time. "
                "Use the newer one. This one's state_dict() still works."
            )

    def _assign(self, colors: Sequence[Color], unit_loads: Mapping[ParamSpec, Load]) -> list[FlatBuffer]:
        """Needs no other rank, unless a colour's group is smaller: only its members know what it gave them."""
        sharding, buffers, known = self.topology.sharding, [], True
        bucket_elements = max(1, int(self.settings.comm_buffer_size_MB * 2**18))
        for color in colors:
            transport, items = color.transport, []
            for spec in color.specs:
                load, kind = unit_loads[spec], f"{internals.dtype_name(spec.param.dtype)} {_is_late(spec)}"
                items.append(Item(spec.layout.units, spec.layout.unit_size, load.cost, load.state_bytes, kind))
            positions = [sharding.ranks.index(rank) for rank in transport.ranks]
            loads = [self._loads[i] for i in positions] if known else transport.share(self._loads[sharding.rank])
            for planned in assign(items, loads, bucket_elements):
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
        if description is None and self.topology.sharding.size > 1:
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
        if self._retired or not self._overlaps_now():
            return
        if not self._pass_open:
            self._pass_open = True
            internals.at_end_of_backward(functools.partial(_end_pass, weakref.ref(self)))
        self._backward_passes[spec] += 1
        wanted = self.settings.accumulate_steps

        def is_ready(member: ParamSpec) -> bool:
            return self._backward_passes[member] == wanted and not _is_late(member)

        with Device.of(spec.param).plain_arithmetic():
            while self._reducing < len(self.buckets) and all(map(is_ready, self.buckets[self._reducing].specs)):
                self._reduce_next(lambda member: internals.gradient(member.param))

    def _reduce_next(self, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        bucket = self.buckets[self._reducing]
        self._reducing += 1
        for spec in bucket.specs:
            if spec not in self._taken:
                grad = gradient(spec)
                bucket.buffer.take_gradient(spec, grad)
                self._taken[spec] = None if grad is None else _address(spec)
        self._pending.add(bucket.reduce_gradients())

    @property
    def reducing_early(self) -> bool:
        """Whether backward hooks may have started reductions that nobody has finished."""
        return bool(self._backward_passes or self._reducing) and self._reduced is None

    def catch_up(self, given: Gradients) -> None:
        if self.settings.comm_overlap and self._overlaps_now():
            self._reduce_rest(given)

    def _reduce_rest(self, given: Gradients) -> None:
        while self._reducing < len(self.buckets):
            # Popping lets each gradient's own memory go as soon as it is in the buffer.
            self._reduce_next(lambda spec: given.pop(spec, None))

    def collect(self, given: Gradients) -> Gradients:
        if self._reduced is None:
            self._reduced = self._reduce(given)
        for buffer in self.flat_buffers():
            buffer.gather_weights()
        self._stale = Counter()
        for bucket in self.buckets:
            self._stale.update({each.spec: each.units for each in bucket.slices})
        return self._reduced

    def _reduce(self, given: Gradients) -> Gradients:
        replaced = [spec for spec, address in self._taken.items() if address != _address(spec)]
        self._reduce_rest(given)
        self._pending.wait()
        data = self.topology.data
        owned = [bucket.owned_gradient() for bucket in self.buckets if bucket.slices] if data.size > 1 else []
        for vector in owned:
            self._pending.add(data.all_reduce(vector))
        self._pending.wait()
        for vector in owned:
            vector.scale_(1 / data.size)
        present = self._agree_on_presence()
        if self.settings.comm_overlap:
            self._require_backward_passes(replaced)
        for spec in present:
            if self._taken[spec] is None:
                self.buffers[spec].attach(spec)
        return {spec: self.buffers[spec].gradient(spec) for spec in present}

    def _agree_on_presence(self) -> list[ParamSpec]:
        """The parameters for which any rank has a gradient."""
        groups: dict[Hashable, list[ParamSpec]] = {}
        for spec, buffer in self.buffers.items():
            groups.setdefault(buffer.transport.ranks, []).append(spec)
        present = []
        for specs in groups.values():
            here = [self._taken[spec] is not None for spec in specs]
            # A rank that has them all knows the answer, and need not wait for the device.
            flags = paddle.ones([len(here)], "int32") if all(here) else paddle.assign(np.array(here, np.int32))
            for transport in (self.buffers[specs[0]].transport, self.topology.data):
                transport.all_reduce(flags, maximum=True).wait()
            present += specs if all(here) else [spec for spec, flag in zip(specs, flags.tolist()) if flag]
        return sorted(present, key=lambda spec: spec.index)

    def _require_backward_passes(self, replaced: list[ParamSpec]) -> None:
        wanted, counts = self.settings.accumulate_steps, self._backward_passes
        most = max(counts.values(), default=0)
        # If no parameter is in every micro-batch, nothing has left early, and the passes themselves are counted.
        passes = most if most >= wanted else min(max(most, self._passes_ended), wanted)
        # If one gradient came too often while another came as often as it should, the model is the cause.
        repeated = most > wanted and wanted in counts.values()
        worst = paddle.concat([paddle.full([1], value, "int32") for value in (passes, len(replaced), repeated)])
        self.topology.world.all_reduce(worst, maximum=True).wait()
        passes, replacements, any_repeated = worst.tolist()
        if passes in (0, wanted) and not replacements:
            return
        self._new_round()
        shared = (
            "A weight gets its gradient more than once in a backward pass if several reentrant recompute segments "
            "share it, or one segment and the rest of the model do: use recompute(..., use_reentrant=False)"
        )
        if replacements:
            name = replaced[0].name if replaced else "a parameter on another rank"
            raise RuntimeError(
                f"The gradient of {name} was replaced after comm_overlap had sent it. Nothing was updated. "
                "Leave gradients alone between backward() and step(), or turn comm_overlap off."
            )
        if any_repeated:
            name = counts.most_common(1)[0][0].name if repeated else "A parameter on another rank"
            raise RuntimeError(
                f"{name} got a gradient {passes} times in this step, but comm_overlap sends it after "
                f"sharding_configs.accumulate_steps={wanted}. Nothing was updated. {shared}, or turn comm_overlap off."
            )
        raise RuntimeError(
            f"There were {passes} backward passes before this step, but sharding_configs.accumulate_steps is "
            f"{wanted}. Nothing was updated. Call clear_grad(), and make the two agree or turn comm_overlap off."
            + (f" If they do agree: {shared}." if passes > wanted else "")
        )

    def _abandon_round(self) -> None:
        if self.reducing_early:  # Other ranks may have sent more buckets than this one, and would wait for ever.
            while self._reducing < len(self.buckets):
                self._reduce_next(lambda spec: internals.gradient(spec.param))
        self._pending.wait()
        self._new_round()

    def clear_grad(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        self.require_current()
        self._abandon_round()
        held = {id(e.param) for e, buffer in self.buffers.items() if set_to_zero and buffer.holds_gradient(e)}
        super().clear_grad([param for param in params if id(param) not in held], set_to_zero)
        for buffer in self.flat_buffers():
            buffer.clear_gradients(set_to_zero)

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
        for buffer in self.flat_buffers():
            buffer.end_step()
        self._pending.wait()
        self._new_round()


def _end_pass(placement: weakref.ref[ShardedPlacement]) -> None:
    if alive := placement():
        alive._pass_open = False
        alive._passes_ended += 1


def _call_hook(placement: weakref.ref[ShardedPlacement], spec: weakref.ref[ParamSpec]) -> None:
    alive, its_spec = placement(), spec()
    if alive is not None and its_spec is not None and its_spec in alive.buffers:
        alive._after_backward(its_spec)


def _address(spec: ParamSpec) -> int | None:
    grad = internals.gradient(spec.param)
    return None if grad is None else 0 if grad.is_selected_rows() else grad.data_ptr()
