"""The sharded placement: gradients are reduced to their owners, and new weights sent back, bucket by bucket."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from .. import internals
from ..device import Device
from ..parallel.transport import Pending, Topology, Transport
from ..params.entries import Entry
from ..step.pieces import Piece
from ..step.placement import Gradients, Placement, Weights
from .buffers import FlatBuffer, Parcel
from .colors import Color, by_color
from .plan import Bucket, Item, Load, make_plan


@dataclass(frozen=True)
class ExchangeSettings:
    comm_overlap: bool = False
    accumulate_steps: int = 1
    comm_buffer_size_MB: int = 256


def _is_late(entry: Entry) -> bool:
    """The pipeline sums a tied weight's gradient over stages after the last backward pass."""
    return entry.pipeline_copy is not None


class ShardedPlacement(Placement):
    def __init__(self, topology: Topology, settings: ExchangeSettings, plan_holds: weakref.WeakMethod[Any]) -> None:
        super().__init__(topology)
        self._plan_holds = plan_holds
        self.settings = settings
        self._hooked: set[Entry] = set()
        self._followed: Any = None
        self.forget()

    def forget(self) -> None:
        self.buffers: dict[Entry, FlatBuffer] = {}
        self.parcels: list[Parcel] = []
        """In the order in which backward passes finish them, which is the order of collectives on every rank."""
        self._loads = [Load() for _ in self.topology.sharding.ranks]
        self._new_round()

    def _new_round(self) -> None:
        self._backward_passes: Counter[Entry] = Counter()
        self._taken: dict[Entry, int | None] = {}
        """The parameters whose gradient is in its buffer, and where that gradient lived by then."""
        self._reducing = self._sending = 0
        self._may_overlap: bool | None = None
        self._pending = Pending()
        self._reduced: Gradients | None = None
        self._stale: Counter[Entry] = Counter()

    # The plan.

    def place(self, entries: Sequence[Entry], weigh: Callable[[Entry], Weights]) -> list[Piece]:
        followed, self._followed = self._followed, None
        colors = by_color(entries, self.topology)
        buffers = self._repeat(followed, colors) if followed else self._plan(colors, weigh)
        parcels = [parcel for buffer in buffers for parcel in buffer.parcels]
        position = {entry: (color, i) for color, each in enumerate(colors) for i, entry in enumerate(each.entries)}
        # Within a colour, last layers first. Positions are comparable between ranks only within a colour.
        parcels.sort(
            key=lambda p: (
                _is_late(p.entries[0]),
                position[p.entries[0]][0],
                -min(position[e][1] for e in p.entries),
            )
        )
        self.parcels += parcels
        for buffer in buffers:
            buffer.gather_weights()
            self.buffers |= dict.fromkeys(buffer.entries, buffer)
        if followed:
            pieces = [(piece.units, weigh(piece.entry)) for parcel in self.parcels for piece in parcel.pieces]
            load = Load(sum(n * each.cost for n, each in pieces), sum(n * each.state_bytes for n, each in pieces))
            self._loads = self.topology.sharding.share(load)
        if self.settings.comm_overlap:
            self._hook(entries)
        stretches: dict[Entry, Piece] = {}
        for piece in (piece for parcel in parcels for piece in parcel.pieces):
            other = stretches.get(piece.entry, piece)
            stretches[piece.entry] = Piece(piece.entry, min(piece.first, other.first), max(piece.last, other.last))
        return list(stretches.values())

    def _plan(self, colors: Sequence[Color], weigh: Callable[[Entry], Weights]) -> list[FlatBuffer]:
        """Needs no other rank, unless a colour's group is smaller: only its members know what it gave them."""
        sharding, buffers, known = self.topology.sharding, [], True
        bucket_elements = max(1, int(self.settings.comm_buffer_size_MB * 2**18))
        for color in colors:
            transport, items = color.transport, []
            for entry in color.entries:
                weights, kind = weigh(entry), f"{internals.dtype_name(entry.param.dtype)} {_is_late(entry)}"
                items.append(Item(entry.layout.units, entry.layout.unit_size, weights.cost, weights.state_bytes, kind))
            positions = [sharding.ranks.index(rank) for rank in transport.ranks]
            loads = [self._loads[i] for i in positions] if known else transport.share(self._loads[sharding.rank])
            for planned in make_plan(items, loads, bucket_elements):
                buffers.append(FlatBuffer([color.entries[i] for i in planned.members], planned.buckets, transport))
            for position, load in zip(positions, loads):
                self._loads[position] = load
            known = transport.size == sharding.size
        if not known:
            self._loads = sharding.share(self._loads[sharding.rank])
        return buffers

    def _repeat(self, description: Any, colors: Sequence[Color]) -> list[FlatBuffer]:
        found = {entry.key: (entry, color.transport) for color in colors for entry in color.entries}
        return [
            FlatBuffer([found[key][0] for key in keys], [Bucket(*bucket) for bucket in buckets], found[keys[0]][1])
            for keys, _, buckets in description
        ]

    def describe(self) -> Any:
        return [
            [
                [entry.key for entry in buffer.entries],
                [buffer.transport.rank, buffer.transport.size, internals.dtype_name(buffer.weights.dtype)],
                [[p.bucket.start, p.bucket.stop, p.bucket.owner] for p in buffer.parcels],
            ]
            for buffer in self.flat_buffers()
        ]

    def require_followable(self, description: Any, entries: Sequence[Entry]) -> None:
        now = {
            entry.key: [color.transport.rank, color.transport.size, internals.dtype_name(entry.param.dtype)]
            for color in by_color(entries, self.topology)
            for entry in color.entries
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

    def loads(self) -> list[tuple[int, float]]:
        return [(load.state_bytes, load.cost) for load in self._loads]

    def owners(self, entry: Entry) -> Transport:
        return self.buffers[entry].transport

    # Gradients in.

    def _hook(self, entries: Sequence[Entry]) -> None:
        for entry in set(entries) - self._hooked:
            # Weak, since a hook cannot be removed and must not keep a discarded optimizer at work.
            internals.after_backward(entry.param, functools.partial(_call_hook, weakref.ref(self), weakref.ref(entry)))
            self._hooked.add(entry)

    def _after_backward(self, entry: Entry) -> None:
        if self._may_overlap is None:
            # After a cast, as by amp.decorate, the step plans anew, and would reduce these gradients a second time.
            plan_holds = self._plan_holds()
            self._may_overlap = plan_holds is not None and plan_holds()
        if not self._may_overlap:
            return
        self._backward_passes[entry] += 1
        wanted = self.settings.accumulate_steps

        def is_ready(member: Entry) -> bool:
            return self._backward_passes[member] == wanted and not _is_late(member)

        with Device.of(entry.param).plain_arithmetic():
            while self._reducing < len(self.parcels) and all(map(is_ready, self.parcels[self._reducing].entries)):
                self._reduce_next(lambda member: internals.gradient(member.param))

    def _reduce_next(self, gradient: Callable[[Entry], Tensor | None]) -> None:
        parcel = self.parcels[self._reducing]
        self._reducing += 1
        for entry in parcel.entries:
            if entry not in self._taken:
                grad = gradient(entry)
                parcel.buffer.take_gradient(entry, grad)
                self._taken[entry] = None if grad is None else _address(entry)
        self._pending.add(parcel.reduce_gradients())

    @property
    def reducing_early(self) -> bool:
        """Whether backward hooks may have started reductions that nobody has finished."""
        return bool(self._backward_passes) and self._reduced is None

    def collect(self, given: Gradients) -> Gradients:
        if self._reduced is None:
            self._reduced = self._reduce(given)
        for buffer in self.flat_buffers():
            buffer.gather_weights()
        self._stale = Counter()
        for parcel in self.parcels:
            self._stale.update({piece.entry: piece.units for piece in parcel.pieces})
        return self._reduced

    def _reduce(self, given: Gradients) -> Gradients:
        replaced = [entry for entry, address in self._taken.items() if address != _address(entry)]
        while self._reducing < len(self.parcels):
            # Popping lets each gradient's own memory go as soon as it is in the buffer.
            self._reduce_next(lambda entry: given.pop(entry, None))
        self._pending.wait()
        data = self.topology.data
        owned = [parcel.owned_gradient() for parcel in self.parcels if parcel.pieces] if data.size > 1 else []
        for vector in owned:
            self._pending.add(data.all_reduce(vector))
        self._pending.wait()
        for vector in owned:
            vector.scale_(1 / data.size)
        present = self._agree_on_presence()
        if self.settings.comm_overlap:
            self._require_backward_passes(replaced)
        for entry in present:
            if self._taken[entry] is None:
                self.buffers[entry].attach(entry)
        return {entry: self.buffers[entry].gradient(entry) for entry in present}

    def _agree_on_presence(self) -> list[Entry]:
        """The parameters for which any rank has a gradient."""
        groups: dict[Hashable, list[Entry]] = {}
        for entry, buffer in self.buffers.items():
            groups.setdefault(buffer.transport.ranks, []).append(entry)
        present = []
        for entries in groups.values():
            here = [self._taken[entry] is not None for entry in entries]
            # A rank that has them all knows the answer, and need not wait for the device.
            flags = paddle.ones([len(here)], "int32") if all(here) else paddle.to_tensor(here).astype("int32")
            for transport in (self.buffers[entries[0]].transport, self.topology.data):
                transport.all_reduce(flags, maximum=True).wait()
            present += entries if all(here) else [entry for entry, flag in zip(entries, flags.tolist()) if flag]
        return sorted(present, key=lambda entry: entry.index)

    def _require_backward_passes(self, replaced: list[Entry]) -> None:
        passes = max(self._backward_passes.values(), default=0)
        worst = paddle.concat([paddle.full([1], value, "int32") for value in (passes, len(replaced))])
        self.topology.world.all_reduce(worst, maximum=True).wait()
        passes, replacements = worst.tolist()
        if passes in (0, self.settings.accumulate_steps) and not replacements:
            return
        self._new_round()
        if replacements:
            name = replaced[0].name if replaced else "a parameter on another rank"
            raise RuntimeError(
                f"The gradient of {name} was replaced after comm_overlap had sent it. Nothing was updated. "
                "Leave gradients alone between backward() and step(), or turn comm_overlap off."
            )
        raise RuntimeError(
            f"There were {passes} backward passes before this step, but sharding_configs.accumulate_steps is "
            f"{self.settings.accumulate_steps}. Nothing was updated. Call clear_grad(), and make the two agree or "
            "turn comm_overlap off."
        )

    def clear_grad(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        if self.reducing_early:  # Other ranks may have sent more buckets than this one, and would wait for ever.
            while self._reducing < len(self.parcels):
                self._reduce_next(lambda entry: internals.gradient(entry.param))
            self._pending.wait()
        self._new_round()
        held = {id(e.param) for e, buffer in self.buffers.items() if set_to_zero and buffer.holds_gradient(e)}
        super().clear_grad([param for param in params if id(param) not in held], set_to_zero)
        for buffer in self.flat_buffers():
            buffer.clear_gradients(set_to_zero)

    # Weights out.

    def updated(self, pieces: Sequence[Piece]) -> None:
        if not self.settings.comm_overlap:
            return
        for piece in pieces:
            self._stale[piece.entry] -= piece.units
        while self._sending < len(self.parcels):
            if any(self._stale[piece.entry] for piece in self.parcels[self._sending].pieces):
                break
            self._send_next()

    def _send_next(self) -> None:
        self._pending.add(self.parcels[self._sending].send_weights())
        self._sending += 1

    def finish(self, stepped: bool) -> None:
        while stepped and self._sending < len(self.parcels):
            self._send_next()
        for buffer in self.flat_buffers():
            buffer.end_step()
        self._pending.wait()
        self._new_round()


def _call_hook(placement: weakref.ref[ShardedPlacement], entry: weakref.ref[Entry]) -> None:
    alive, its_entry = placement(), entry()
    if alive is not None and its_entry is not None and its_entry in alive.buffers:
        alive._after_backward(its_entry)


def _address(entry: Entry) -> int | None:
    grad = internals.gradient(entry.param)
    return None if grad is None else 0 if grad.is_selected_rows() else grad.data_ptr()
