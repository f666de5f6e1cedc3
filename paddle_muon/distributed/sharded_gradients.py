"""A rank keeps only the gradients that it owns. Every backward pass sends the others away, bucket by bucket.

The ranks go through the buckets in one order, once for each *round*. A backward pass usually is one round, and finishes
it before it returns. But nothing relies on that: a gradient that misses its bucket waits for the next round. Each round
opens with an all-reduce that says which buckets it takes. A backward pass asks for all that it can finish, and never
reads the answer. In the step a rank asks for what it has left, and joins any round that another rank has opened, until
no rank asks for anything.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..device import Device
from ..params.specs import ParamSpec
from .buckets import fill
from .buffers import FlatBuffer
from .gradients import ExchangeSettings, GradientExchange
from .placement import Gradients, Stretch
from .schedule import is_late, lanes
from .topology import Topology
from .transport import Pending, Transport

_PATIENCE = 3  # A bucket leaves without its missing gradients once so many others are waiting.
# The entries of a round's all-reduce. Ranks may hold different experts, so it names buckets by their time.
_TIMES = 256
_LATE, _ALL, _OUT_OF_ORDER, _STEPPING, _DROPPING, _ENTRIES = range(_TIMES, _TIMES + 6)


class Piece(NamedTuple):
    """Elements `start` to `stop` of a parameter."""

    spec: Any
    start: int
    stop: int


@dataclass(eq=False)
class GradientBucket:
    """Parameters that a backward pass finishes one after another."""

    specs: list[ParamSpec]
    transport: Transport
    time: float
    """How far through the backward pass it is finished, from 0 to 1. Every rank of its group has the same value."""
    messages: list[tuple[int, list[Piece]]]
    """Each owner, with pieces that go to it in one collective."""

    @property
    def entry(self) -> int:
        return _LATE if _stays_until_the_step(self.specs[0]) else int(self.time * (_TIMES - 1))


def _stays_until_the_step(spec: ParamSpec) -> bool:
    """Fleet sums a sequence-parallel gradient over tensor-parallel ranks only in the last backward pass."""
    return is_late(spec) or getattr(spec.param, "sequence_parallel", False)


def cut_buckets(
    owners: Mapping[Any, Sequence[tuple[int, int, int]]], limit: int
) -> Iterator[tuple[list[Any], list[tuple[int, list[Piece]]]]]:
    """From each parameter's (start, stop, owner), in backward order: each bucket's parameters and messages.

    A bucket has at most `limit` elements, or one parameter. No message has more.
    """
    sizes = [sum(stop - start for start, stop, _ in stretches) for stretches in owners.values()]
    for _, group in itertools.groupby(zip(fill(sizes, limit), owners), lambda each: each[0]):
        specs = [spec for _, spec in group]
        by_owner: dict[int, list[Piece]] = {}
        for spec in specs:
            for start, stop, owner in owners[spec]:
                pieces = (Piece(spec, lo, min(lo + limit, stop)) for lo in range(start, stop, limit))
                by_owner.setdefault(owner, []).extend(pieces)
        if len(specs) == 1:
            yield specs, [(owner, [piece]) for owner, pieces in by_owner.items() for piece in pieces]
        else:
            yield specs, list(by_owner.items())


def _length(pieces: list[Piece]) -> int:
    return sum(stop - start for _, start, stop in pieces)


def _calls(messages: list[tuple[int, list[Piece]]], limit: int) -> Iterator[list[tuple[int, list[Piece]]]]:
    sizes = [_length(pieces) for _, pieces in messages]
    for _, call in itertools.groupby(zip(fill(sizes, limit), messages), lambda each: each[0]):
        yield [message for _, message in call]


def _joined(pieces: list[Piece], vectors: Mapping[ParamSpec, Tensor | None]) -> Tensor:
    """A copy, since a reduction writes to it, and Paddle lets gradients share memory."""
    parts = [
        paddle.zeros([stop - start], "float32")
        if (vector := vectors[spec]) is None
        else internals.fp32(internals.span(vector, start, stop))
        for spec, start, stop in pieces
    ]
    return paddle.concat(parts) if len(parts) > 1 else parts[0].clone()


class ShardedGradients(GradientExchange):
    _device: Device

    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        super().__init__(topology, settings)
        self._owners: dict[ParamSpec, list[tuple[int, int, int]]] = {}
        self._sums: list[Tensor] = []
        self._homes: dict[ParamSpec, Stretch] = {}
        self._buckets: list[GradientBucket] = []
        self._bucket_of: dict[ParamSpec, GradientBucket] = {}
        self._queue: list[GradientBucket] = []
        """Those that a backward pass sends."""
        self._next = 0
        self._waiting: dict[GradientBucket, set[ParamSpec]] = {}
        self._in_flight: deque[tuple[Pending, int, list[tuple[Tensor, list[Piece]]]]] = deque()
        self._elements_in_flight = 0
        self._present: set[ParamSpec] = set()
        self._present_before: set[ParamSpec] = set()
        self._arrivals: dict[ParamSpec, None] = {}
        """The order in which gradients first came."""
        self._passed_over: set[ParamSpec] = set()
        self._begun = self._sent_in_pass = self._added_to = self._out_of_order = self._order_learned = False
        self._just_met = False
        """Whether the ranks have met in a step since the last `clear`, so that clearing needs no other rank."""
        internals.follow_backward_calls()

    # The plan.

    def add(self, buffers: Sequence[FlatBuffer]) -> None:
        own: dict[ParamSpec, tuple[int, int]] = {}
        for buffer in buffers:
            for spec, start, stop, owner in buffer.stretches():
                self._owners.setdefault(spec, []).append((start, stop, owner))
                if owner == buffer.transport.rank:
                    own[spec] = (own.get(spec, (start,))[0], stop)
        if own:
            self._sums.append(paddle.zeros([sum(stop - start for start, stop in own.values())], "float32"))
        ends = itertools.accumulate(stop - start for start, stop in own.values())
        for (spec, (start, stop)), end in zip(own.items(), ends):
            self._homes[spec] = Stretch(internals.span(self._sums[-1], end - (stop - start), end), start)

    def prepare(self) -> None:
        if len(self._bucket_of) < len(self._owners):
            self._cut()

    def _cut(self) -> None:
        """In the order in which gradients came, once that is known to differ from the last parameter first."""
        missed = sorted(self._owners.keys() - self._arrivals, key=lambda spec: spec.index)
        seen, buckets = [*missed, *reversed(self._arrivals)] if self._order_learned else None, []
        for transport, _, times in lanes(dict.fromkeys(self.buffers.values()), seen):
            for late in (False, True):
                owners = {spec: self._owners[spec] for spec in reversed(times) if _stays_until_the_step(spec) == late}
                for own, messages in cut_buckets(owners, self.settings.bucket_elements):
                    buckets.append(GradientBucket(own, transport, 1 - times[own[-1]], messages))
        self._bucket_of = {spec: bucket for bucket in buckets for spec in bucket.specs}
        shared = (bucket for bucket in buckets if bucket.transport.size > 1)
        self._buckets = sorted(shared, key=lambda bucket: (bucket.time, bucket.transport.ranks))
        self._queue = [bucket for bucket in self._buckets if bucket.entry != _LATE]

    # During the backward pass.

    def after_backward(self, spec: ParamSpec) -> None:
        bucket = self._bucket_of.get(spec)
        if bucket is None or bucket.entry == _LATE:
            return
        self._begun, self._arrivals[spec] = True, None
        self._out_of_order |= spec in self._passed_over
        if bucket.transport.size == 1:
            self._keep(spec, internals.gradient(spec.param))
            return
        self._waiting.setdefault(bucket, set()).add(spec)
        self._device = Device.of(spec.param)
        internals.when_backward_returns(self._end_pass)
        while self._waiting:
            head = self._queue[self._next]
            finished = len(self._waiting.get(head, ())) == len(head.specs)
            if not finished and len(self._waiting) - (head in self._waiting) < _PATIENCE:
                break
            self._send_next(lambda member: internals.gradient(member.param))

    def _end_pass(self) -> None:
        """So that ranks which used different parameters have made the same collectives before the script makes any."""
        with self._device.plain_arithmetic():
            while self._next or (self._waiting and not self._sent_in_pass):
                self._send_next(lambda member: internals.gradient(member.param))
        self._sent_in_pass = False

    def _open_round(self, entries: list[int]) -> tuple[Pending, Tensor]:
        asked = np.zeros(_ENTRIES, np.int32)
        asked[entries] = 1
        vector = paddle.assign(asked)
        return self.topology.sharding.all_reduce(vector, maximum=True), vector

    def _send_next(self, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        if self._next == 0:
            self._in_flight.append((self._open_round([_ALL])[0], 0, []))
        self._sent_in_pass = True
        self._send(self._queue[self._next], gradient)
        self._next = (self._next + 1) % len(self._queue)

    def _take(self, spec: ParamSpec, grad: Tensor | None) -> Tensor | None:
        """Takes the gradient away from its parameter, as a vector."""
        if grad is None:
            self._passed_over.add(spec)
            return None
        self._present.add(spec)
        vector = internals.moved(internals.flat(internals.densify(grad, spec.shape)), internals.default_place())
        internals.clear_gradient(spec.param, set_to_zero=False)
        return vector

    def _keep(self, spec: ParamSpec, grad: Tensor | None) -> None:
        """For a parameter that no other rank has."""
        if (vector := self._take(spec, grad)) is not None:
            self._homes[spec].values.add_(internals.fp32(vector))

    def _send(self, bucket: GradientBucket, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        self._waiting.pop(bucket, None)
        vectors = {spec: self._take(spec, gradient(spec)) for spec in bucket.specs}
        for call in _calls(bucket.messages, self.settings.bucket_elements):
            elements = sum(_length(pieces) for _, pieces in call)
            self._receive(until=self.settings.bucket_elements - elements)
            parts = [(_joined(pieces, vectors), owner) for owner, pieces in call]
            own = [(x, pieces) for (x, owner), (_, pieces) in zip(parts, call) if owner == bucket.transport.rank]
            self._in_flight.append((bucket.transport.reduce_to_owners(parts), elements, own))
            self._elements_in_flight += elements

    def _receive(self, until: int = -1) -> None:
        """Waits for the oldest calls, and so frees their messages, until at most so many elements are in flight."""
        while self._in_flight and self._elements_in_flight > until:
            pending, elements, own = self._in_flight.popleft()
            pending.wait()
            self._elements_in_flight -= elements
            for message, pieces in own:
                at = 0
                for spec, start, stop in pieces:
                    self._homes[spec].part(start, stop).add_(internals.span(message, at, at := at + stop - start))

    # In the step.

    @property
    def has_begun(self) -> bool:
        return self._begun

    def scale_hidden(self, factor: Callable[[Tensor], float]) -> None:
        self._receive()
        for spec, home in self._homes.items():
            if (value := factor(spec.param)) != 1:
                home.values.scale_(value)

    def send_rest(self, given: Gradients, purpose: int = _STEPPING) -> None:
        def gradient(spec: ParamSpec) -> Tensor | None:
            return given.pop(spec, None)

        while self._next:
            self._send_next(gradient)
        for spec in [spec for spec in given if spec in self._bucket_of and self._bucket_of[spec].transport.size == 1]:
            self._keep(spec, gradient(spec))
        while True:
            left = {self._bucket_of[spec].entry for spec in given if spec in self._bucket_of}
            pending, vector = self._open_round([purpose, *left, *[_OUT_OF_ORDER] * self._out_of_order])
            pending.wait()
            asked = vector.tolist()
            if not any(asked[:_OUT_OF_ORDER]):
                break
            for bucket in self._queue if asked[_ALL] else (each for each in self._buckets if asked[each.entry]):
                self._send(bucket, gradient)
        self._receive()
        self._added_to = self._just_met = True
        self._waiting, self._passed_over = {}, set()
        self._begun = self._sent_in_pass = self._out_of_order = False
        if asked[_STEPPING] and asked[_DROPPING]:
            self._zero()
            raise RuntimeError(
                "With shard_gradients, some ranks dropped a backward pass that others did not make, so the ranks' "
                "gradients were mixed. Nothing was updated. Call clear_grad() on every rank after each step too."
            )
        if asked[_OUT_OF_ORDER] and not self._order_learned:
            self._order_learned = True
            self._cut()

    def reduce(self, given: Gradients) -> Gradients:
        self.send_rest(given)
        if len(self._bucket_of) < len(self._owners):
            self._cut()
            self.send_rest(given)
        self._average_over_data_ranks()
        present = [spec for spec in self._agree_on_presence(self._present) if not spec.param.stop_gradient]
        self._present = set(present)
        return {spec: self._homes.get(spec) for spec in present}

    def owned_vectors(self) -> list[Tensor]:
        return self._sums

    def end_step(self) -> None:
        """The step uses the gradients up, since a script that clears each parameter's would not reach them."""
        self._present, self._present_before = set(), self._present
        self._zero()

    def abandon(self) -> None:
        if self._begun or not self._just_met:  # Other ranks may have made a backward pass, where this one made none.
            self.send_rest({}, _DROPPING)

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        held = {spec for spec in self._owners if internals.gradient(spec.param) is not None}
        for param in params:
            internals.clear_gradient(param, set_to_zero=False)
        self._zero()
        # Zeros count as a gradient.
        self._present = self._present | self._present_before | held if set_to_zero else set()
        self._present_before, self._just_met = set(), False

    def _zero(self) -> None:
        for vector in self._sums if self._added_to else ():
            vector.zero_()
        self._added_to = False
