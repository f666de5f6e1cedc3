"""A rank keeps only the gradients that it owns. Every backward pass sends the others away, bucket by bucket.

The ranks go through the buckets in one order, once for each *round*. A round usually is one backward pass, but nothing
relies on that: a gradient that misses its bucket waits for the next round. Each round opens with an all-reduce that
says which buckets it takes. A backward pass asks for all that it can finish, and never reads the answer. In the step a
rank asks for what it has left, and joins any round that another rank has opened, until no rank asks for anything.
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
from ..params.specs import ParamSpec
from .buffers import CommBucket
from .gradients import ExchangeSettings, GradientExchange, is_late
from .placement import Gradients, Stretch
from .topology import Topology
from .transport import Pending, Transport

_PATIENCE = 3  # A bucket leaves without its missing gradients once so many others are waiting.
# The entries of a round's all-reduce. Ranks may hold different experts, so it names buckets by their time.
_TIMES = 256
_LATE, _ALL, _OUT_OF_ORDER = range(_TIMES, _TIMES + 3)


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
        return _LATE if _stays_until_the_step(self.specs[0]) else int(self.time * _TIMES)


def _stays_until_the_step(spec: ParamSpec) -> bool:
    """Fleet sums a sequence-parallel gradient over tensor-parallel ranks only in the last backward pass."""
    return is_late(spec) or getattr(spec.param, "sequence_parallel", False)


def cut_buckets(
    owners: Mapping[Any, Sequence[tuple[int, int, int]]], limit: int
) -> Iterator[tuple[list[Any], list[tuple[int, list[Piece]]]]]:
    """From each parameter's (start, stop, owner), in backward order: each bucket's parameters and messages.

    A bucket has at most `limit` elements, or one parameter. No message has more.
    """
    groups: list[list[Any]] = []
    room = 0
    for spec, stretches in owners.items():
        size = sum(stop - start for start, stop, _ in stretches)
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(spec)
        room -= size
    for specs in groups:
        by_owner: dict[int, list[Piece]] = {}
        for spec in specs:
            for start, stop, owner in owners[spec]:
                pieces = (Piece(spec, lo, min(lo + limit, stop)) for lo in range(start, stop, limit))
                by_owner.setdefault(owner, []).extend(pieces)
        if len(specs) == 1:
            yield specs, [(owner, [piece]) for owner, pieces in by_owner.items() for piece in pieces]
        else:
            yield specs, list(by_owner.items())


class ShardedGradients(GradientExchange):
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
        self._in_flight: deque[tuple[Pending, Tensor, list[Piece]]] = deque()
        self._elements_in_flight = 0
        self._present: set[ParamSpec] = set()
        self._present_before: set[ParamSpec] = set()
        self._arrivals: dict[ParamSpec, None] = {}
        """The order in which gradients first came."""
        self._passed_over: set[ParamSpec] = set()
        self._begun = self._added_to = self._out_of_order = self._order_learned = False

    # The plan.

    def add(self, buckets: Sequence[CommBucket]) -> None:
        own: dict[ParamSpec, tuple[int, int]] = {}
        for buffer in dict.fromkeys(bucket.buffer for bucket in buckets):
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
        order = sorted(self._owners, key=lambda spec: -spec.index)
        order = list(dict.fromkeys([*self._arrivals, *order])) if self._order_learned else order
        times = {spec: number / len(order) for number, spec in enumerate(order)}
        groups: dict[Transport, list[ParamSpec]] = {}
        for spec, buffer in self.buffers.items():
            groups.setdefault(buffer.transport, []).append(spec)
        buckets, limit = [], self.settings.bucket_elements
        for transport in sorted(groups, key=lambda each: (each.size, each.ranks)):
            agreed = dict(zip(groups[transport], transport.share([times[spec] for spec in groups[transport]])[0]))
            for late in (False, True):
                specs = sorted((spec for spec in agreed if _stays_until_the_step(spec) == late), key=agreed.__getitem__)
                for own, messages in cut_buckets({spec: self._owners[spec] for spec in specs}, limit):
                    buckets.append(GradientBucket(own, transport, agreed[own[-1]], messages))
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
        while self._waiting:
            head = self._queue[self._next]
            finished = len(self._waiting.get(head, ())) == len(head.specs)
            if not finished and len(self._waiting) - (head in self._waiting) < _PATIENCE:
                break
            if self._next == 0:
                self._in_flight.append((*self._open_round([_ALL]), []))
            self._send_next(lambda member: internals.gradient(member.param))

    def _open_round(self, entries: list[int]) -> tuple[Pending, Tensor]:
        asked = np.zeros(_OUT_OF_ORDER + 1, np.int32)
        asked[entries] = 1
        vector = paddle.assign(asked)
        return self.topology.sharding.all_reduce(vector, maximum=True), vector

    def _send_next(self, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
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
        for owner, pieces in bucket.messages:
            elements = sum(stop - start for _, start, stop in pieces)
            self._receive(until=self.settings.bucket_elements - elements)
            parts = [
                paddle.zeros([stop - start], "float32")
                if (vector := vectors[spec]) is None
                else internals.fp32(internals.span(vector, start, stop))
                for spec, start, stop in pieces
            ]
            message = paddle.concat(parts) if len(parts) > 1 else parts[0].clone()
            own = pieces if owner == bucket.transport.rank else []
            self._in_flight.append((bucket.transport.reduce(message, owner), message, own))
            self._elements_in_flight += elements

    def _receive(self, until: int = -1) -> None:
        """Waits for the oldest messages, and so frees them, until at most so many elements are in flight."""
        while self._in_flight and self._elements_in_flight > until:
            pending, message, own = self._in_flight.popleft()
            pending.wait()
            self._elements_in_flight -= message.shape[0] * (message.dtype == paddle.float32)
            at = 0
            for spec, start, stop in own:
                self._homes[spec].part(start, stop).add_(internals.span(message, at, at := at + stop - start))

    # In the step.

    @property
    def has_begun(self) -> bool:
        return self._begun

    def send_rest(self, given: Gradients) -> None:
        def gradient(spec: ParamSpec) -> Tensor | None:
            return given.pop(spec, None)

        while self._next:
            self._send_next(gradient)
        for spec in [spec for spec in given if spec in self._bucket_of and self._bucket_of[spec].transport.size == 1]:
            self._keep(spec, gradient(spec))
        while True:
            left = {self._bucket_of[spec].entry for spec in given if spec in self._bucket_of}
            pending, vector = self._open_round([*left, *[_OUT_OF_ORDER] * self._out_of_order])
            pending.wait()
            asked = vector.tolist()
            if not any(asked[:_OUT_OF_ORDER]):
                break
            for bucket in self._queue if asked[_ALL] else (each for each in self._buckets if asked[each.entry]):
                self._send(bucket, gradient)
        self._receive()
        self._added_to = True
        self._waiting, self._passed_over, self._begun, self._out_of_order = {}, set(), False, False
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
        """The step uses the gradients up, since `model.clear_gradients()` could not reach them."""
        self._present, self._present_before = set(), self._present
        self._zero()

    def abandon(self) -> None:
        if self._begun:
            self.send_rest({})

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        held = {spec for spec in self._owners if internals.gradient(spec.param) is not None}
        for param in params:
            internals.clear_gradient(param, set_to_zero=False)
        self._zero()
        # Zeros count as a gradient.
        self._present = self._present | self._present_before | held if set_to_zero else set()
        self._present_before = set()

    def _zero(self) -> None:
        for vector in self._sums if self._added_to else ():
            vector.zero_()
        self._added_to = False
