"""A rank keeps only the gradients that it owns. Every backward pass sends the others away, bucket by bucket.

The ranks go through the buckets in one order, once for each *round*. A backward pass usually is one round, and finishes
it before it returns. But nothing relies on that: a gradient that misses its bucket waits for the next round. Each round
opens with an all-reduce that says which buckets it takes. A backward pass asks for all that it can finish, and never
reads the answer. In the step a rank asks for what it has left, and joins any round that another rank has opened, until
no rank asks for anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import autograd, memory
from ..core.device import Device
from ..params.specs import ParamSpec
from .buckets import Message, Staging
from .distributor import GradientRange, Gradients
from .gradients import ExchangeSettings, GradientExchange
from .ownership import FlatGroup
from .schedule import CommBucket, is_late, schedule
from .topology import Topology
from .transport import Pending

_PATIENCE = 3  # A bucket leaves without its missing gradients once so many others are waiting.
# The entries of a round's all-reduce. Ranks may hold different experts, so it names buckets by their time.
_TIMES = 256
_LATE, _ALL, _OUT_OF_ORDER, _STEPPING, _DROPPING, _ENTRIES = range(_TIMES, _TIMES + 6)


def _entry(bucket: CommBucket) -> int:
    return _LATE if bucket.late else int(bucket.time * _TIMES)


def _stays_until_the_step(spec: ParamSpec) -> bool:
    """Fleet sums a sequence-parallel gradient over tensor-parallel ranks only in the last backward pass."""
    return is_late(spec) or getattr(spec.param, "sequence_parallel", False)


def _staged(message: Message, vectors: Mapping[ParamSpec, Tensor | None]) -> Tensor:
    """A copy, since a reduction writes to it, and Paddle lets gradients share memory."""
    parts = []
    for spec, start, stop in message.parts:
        if (vector := vectors[spec]) is None:
            parts.append(paddle.zeros([stop - start], "float32"))
        else:
            parts.append(memory.fp32(memory.span(vector, start, stop)))
    return paddle.concat(parts) if len(parts) > 1 else parts[0].clone()


class ShardedGradients(GradientExchange):
    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        super().__init__(topology, settings)
        self._sums: dict[FlatGroup, Tensor] = {}
        """What this rank owns of each group, end to end."""
        self._homes: dict[ParamSpec, GradientRange] = {}
        self._queue: list[CommBucket] = []
        """The buckets that a backward pass sends. `_next` counts these."""
        self._waiting: dict[CommBucket, set[ParamSpec]] = {}
        self._passed_over: set[ParamSpec] = set()
        self._present_before: set[ParamSpec] = set()
        self._sent_in_pass = self._added_to = self._out_of_order = False
        self._just_met = False
        """Whether the ranks have met in a step since the last `clear`, so that clearing needs no other rank."""

    def add(self, groups: Sequence[FlatGroup]) -> None:
        super().add(groups)
        for group in (group for group in groups if group.slices):
            self._sums[group] = paddle.zeros([sum(owned.size for owned in group.slices)], "float32")
            start = 0
            for owned in group.slices:
                values = memory.span(self._sums[group], start, start + owned.size)
                self._homes[owned.spec] = GradientRange(values, owned.elements[0])
                start += owned.size

    def _schedule(self, groups: Iterable[FlatGroup], seen: list[ParamSpec] | None) -> list[CommBucket]:
        room = self.settings.bucket_elements
        return schedule(groups, lambda ranks: room, lambda ranks: Staging(room, None), seen, _stays_until_the_step)

    def _use(self, buckets: list[CommBucket]) -> None:
        super()._use(buckets)
        self._queue = [bucket for bucket in buckets if bucket.transport.size > 1 and not bucket.late]

    # During the backward pass.

    def _send_ready(self, finished: ParamSpec) -> None:
        bucket = self._bucket_of[finished]
        if bucket.late:
            return
        if bucket.transport.size == 1:
            self._keep(finished, autograd.gradient(finished.param))
            return
        self._out_of_order |= finished in self._passed_over
        self._waiting.setdefault(bucket, set()).add(finished)
        autograd.when_backward_returns(self._end_pass)
        while self._waiting:
            head = self._queue[self._next]
            is_complete = len(self._waiting.get(head, ())) == len(head.specs)
            others = len(self._waiting) - (head in self._waiting)
            if not is_complete and others < _PATIENCE:
                break
            self._send_next(lambda spec: autograd.gradient(spec.param))

    def _end_pass(self) -> None:
        """So that ranks which used different parameters have made the same collectives before the script makes any."""
        with Device.of(self._queue[0].specs[0].param).plain_arithmetic():
            while self._next or (self._waiting and not self._sent_in_pass):
                self._send_next(lambda spec: autograd.gradient(spec.param))
        self._sent_in_pass = False

    def _open_round(self, entries: list[int]) -> tuple[Pending, Tensor]:
        asked = np.zeros(_ENTRIES, np.int32)
        asked[entries] = 1
        vector = paddle.assign(asked)
        return self.topology.sharding.all_reduce(vector, maximum=True), vector

    def _send_next(self, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        if self._next == 0:
            self.in_flight.add(self._open_round([_ALL])[0])
        self._sent_in_pass = True
        self._send(self._queue[self._next], gradient)
        self._next = (self._next + 1) % len(self._queue)

    def _take(self, spec: ParamSpec, grad: Tensor | None) -> Tensor | None:
        """Takes the gradient away from its parameter, as a vector."""
        if grad is None:
            self._passed_over.add(spec)
            return None
        self._present.add(spec)
        vector = memory.moved(memory.flat(autograd.densify(grad, spec.shape)), memory.default_place())
        autograd.clear_gradient(spec.param, set_to_zero=False)
        return vector

    def _keep(self, spec: ParamSpec, grad: Tensor | None) -> None:
        """For a parameter that no other rank has."""
        if (vector := self._take(spec, grad)) is not None:
            self._homes[spec].values.add_(memory.fp32(vector))

    def _send(self, bucket: CommBucket, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        self._waiting.pop(bucket, None)
        vectors = {spec: self._take(spec, gradient(spec)) for spec in bucket.specs}
        for call in bucket.calls:
            elements = sum(message.staged for message in call)
            self.in_flight.make_room(elements, bucket.room)
            parts = [(_staged(message, vectors), message.range.owner) for message in call]
            receive = functools.partial(self._receive, call, [vector for vector, _ in parts])
            self.in_flight.add(bucket.transport.reduce_to_owners(parts), elements, receive)

    def _receive(self, call: list[Message], vectors: list[Tensor]) -> None:
        """Adds this rank's share of each message to its sums."""
        for (group, sent, *_), vector in zip(call, vectors):
            start, stop = sent.owned(group.transport.rank, group.transport.size)
            if start < stop:
                before = sum(min(last, start) - first for first, last in group.own_ranges if first < start)
                share = memory.span(vector, start - sent.start, stop - sent.start)
                memory.span(self._sums[group], before, before + stop - start).add_(share)

    # In the step.

    def scale_hidden(self, factor: Callable[[Tensor], float]) -> None:
        self.in_flight.wait()
        for spec, home in self._homes.items():
            if (value := factor(spec.param)) != 1:
                home.values.scale_(value)

    def send_rest(self, local: Gradients, purpose: int = _STEPPING) -> None:
        def gradient(spec: ParamSpec) -> Tensor | None:
            return local.pop(spec, None)

        while self._next:
            self._send_next(gradient)
        for spec in [spec for spec in local if spec in self._bucket_of and self.groups[spec].transport.size == 1]:
            self._keep(spec, gradient(spec))
        shared = [bucket for bucket in self._buckets if bucket.transport.size > 1]
        while True:
            left = {_entry(self._bucket_of[spec]) for spec in local if spec in self._bucket_of}
            pending, vector = self._open_round([purpose, *left, *[_OUT_OF_ORDER] * self._out_of_order])
            pending.wait()
            asked = vector.tolist()
            if not any(asked[:_OUT_OF_ORDER]):
                break
            for bucket in self._queue if asked[_ALL] else [each for each in shared if asked[_entry(each)]]:
                self._send(bucket, gradient)
        self.in_flight.wait()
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
            self._learn_order()

    def _owned_vectors(self) -> list[Tensor]:
        return list(self._sums.values())

    def _results(self, present: list[ParamSpec]) -> Gradients:
        trainable = [spec for spec in present if not spec.param.stop_gradient]
        self._present = set(trainable)
        return {spec: self._homes.get(spec) for spec in trainable}

    # Between steps.

    def end_step(self) -> None:
        """The step uses the gradients up, since a script that clears each parameter's would not reach them."""
        self._present_before, self._present = self._present, set()
        self.reduced = None
        self._zero()

    def abandon(self) -> None:
        self.reduced = None
        if self._begun or not self._just_met:  # Other ranks may have made a backward pass, where this one made none.
            self.send_rest({}, _DROPPING)

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        held = {spec for spec in self.groups if autograd.gradient(spec.param) is not None}
        for param in params:
            autograd.clear_gradient(param, set_to_zero=False)
        self._zero()
        # Zeros count as a gradient.
        self._present = self._present | self._present_before | held if set_to_zero else set()
        self._present_before, self._just_met = set(), False

    def _zero(self) -> None:
        if self._added_to:
            for vector in self._sums.values():
                vector.zero_()
        self._added_to = False
