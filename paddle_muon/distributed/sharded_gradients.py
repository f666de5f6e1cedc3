"""A rank keeps only the gradients that it owns. Every backward pass sends the others away, bucket by bucket."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import paddle
from paddle import Tensor

from .._paddle import autograd, memory
from ..params.specs import ParamSpec
from .buckets import Message, Staging
from .distributor import GradientRange, Gradients
from .gradients import ExchangeSettings, GradientExchange
from .ownership import FlatGroup
from .rounds import Rounds
from .schedule import CommBucket, is_late, schedule
from .topology import Topology


def _stays_until_the_step(spec: ParamSpec) -> bool:
    """Fleet sums a sequence-parallel gradient over tensor-parallel ranks only in the last backward pass."""
    return is_late(spec) or getattr(spec.param, "sequence_parallel", False)


def _staged(message: Message, gradients: Mapping[ParamSpec, GradientRange | None]) -> Tensor:
    """A copy, since a reduction writes to it, and Paddle lets gradients share memory. Zeros fill the gaps."""
    parts = []
    for spec, start, stop in message.parts:
        values, offset = gradients[spec] or (None, start)
        end = offset if values is None else offset + values.shape[0]
        first, last = (min(max(edge, start), stop) for edge in (offset, end))
        if start < first:
            parts.append(paddle.zeros([first - start], "float32"))
        if values is not None and first < last:
            parts.append(memory.fp32(memory.span(values, first - offset, last - offset)))
        if last < stop:
            parts.append(paddle.zeros([stop - last], "float32"))
    return paddle.concat(parts) if len(parts) > 1 else parts[0].clone()


class ShardedGradients(GradientExchange):
    def __init__(self, topology: Topology, settings: ExchangeSettings, rounds: Rounds, zeroed: set[int]) -> None:
        """`zeroed` has the index of each parameter whose gradient is zeros. It outlasts a new choice of owners."""
        super().__init__(topology, settings)
        self._rounds = rounds
        self._zeroed = zeroed
        self._sums: dict[FlatGroup, Tensor] = {}
        """What this rank owns of each group, end to end."""
        self._homes: dict[ParamSpec, GradientRange] = {}
        self._by_id: dict[int, ParamSpec] = {}
        self._passed_over: set[ParamSpec] = set()
        self._used_up: set[ParamSpec] = set()
        """Those whose gradients a step has taken. On one process they would still have them, until they are cleared."""
        self._added_to = self._out_of_order = False
        self._just_met = False
        """Whether the ranks have met in a step since the last `clear`, so that clearing needs no other rank."""

    def add(self, groups: Sequence[FlatGroup]) -> None:
        super().add(groups)
        self._by_id = {id(spec.param): spec for spec in self.groups}
        for group in (group for group in groups if group.own_ranges):
            self._sums[group] = paddle.zeros([sum(stop - start for start, stop in group.own_ranges)], "float32")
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
        self._rounds.arrange()

    def prepare(self) -> None:
        self._rounds.is_learning |= bool(self._unscheduled)
        super().prepare()

    @property
    def shared_buckets(self) -> list[CommBucket]:
        return [bucket for bucket in self._buckets if bucket.transport.size > 1]

    # Sending.

    def _note_pass(self) -> None:
        self._rounds.note_pass()

    def _send_ready(self, finished: ParamSpec) -> None:
        bucket = self._bucket_of[finished]
        if bucket.late:
            return
        if bucket.transport.size == 1:
            self._keep(finished, autograd.gradient(finished.param))
            return
        self._out_of_order |= finished in self._passed_over
        self._rounds.offer(self, bucket, finished)

    def _take(self, spec: ParamSpec, grad: Tensor | GradientRange | None) -> GradientRange | None:
        """Takes the gradient away from its parameter."""
        if grad is None:
            self._passed_over.add(spec)
            return None
        self._present.add(spec)
        if isinstance(grad, GradientRange):
            return grad
        vector = memory.moved(memory.flat(autograd.densify(grad, spec.shape)), memory.default_place())
        autograd.clear_gradient(spec.param, set_to_zero=False)
        return GradientRange(vector, 0)

    def _keep(self, spec: ParamSpec, grad: Tensor | None) -> None:
        """For a parameter that no other rank has."""
        if (taken := self._take(spec, grad)) is not None:
            self._homes[spec].values.add_(memory.fp32(taken.values))
            self._added_to = True

    def send(self, bucket: CommBucket, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        self._added_to = True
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

    def take_back(self) -> Gradients:
        nothing = GradientRange(paddle.zeros([1], "float32"), 0)
        return {spec: self._homes.get(spec, nothing) for spec in self._present_on_any_rank()}

    def scale_hidden(self, factor: Callable[[Tensor], float]) -> None:
        self.in_flight.wait()
        for spec, home in self._homes.items():
            if (value := factor(spec.param)) != 1:
                home.values.scale_(value)

    def send_rest(self, local: Gradients, *, dropping: bool = False) -> None:
        for spec in [spec for spec in local if spec in self._bucket_of and self.groups[spec].transport.size == 1]:
            self._keep(spec, local.pop(spec))
        meeting = self._rounds.meet(self, local, dropping=dropping, reorder=self._out_of_order)
        self._passed_over, self._just_met = set(), True
        self._begun = self._out_of_order = False
        if meeting.mixed:
            self._zero()
            raise RuntimeError(
                "With shard_gradients, some ranks dropped a backward pass that others did not make, so the ranks' "
                "gradients were mixed. Nothing was updated. Call clear_grad() on every rank after each step too."
            )
        if meeting.out_of_order and not self._order_learned:
            self._learn_order()

    def _present_on_any_rank(self) -> list[ParamSpec]:
        self._present |= {spec for spec in self.groups if spec.index in self._zeroed}  # Zeros count as a gradient.
        self._zeroed.clear()
        return super()._present_on_any_rank()

    def _owned_vectors(self) -> list[Tensor]:
        return list(self._sums.values())

    def _results(self, present: list[ParamSpec]) -> Gradients:
        self._present = set(present)
        return {spec: self._homes.get(spec) for spec in present}

    # Between steps.

    def end_step(self) -> None:
        """The step uses the gradients up, since a script that clears those that it finds would not reach them."""
        self._used_up |= self._present
        self._zeroed |= {spec.index for spec in self._present if spec.param.stop_gradient}  # No clearing need reach it.
        self._present, self.reduced = set(), None
        self._zero()

    def _abandon(self) -> None:
        # Other ranks may have made a backward pass, where this one made none.
        if self._begun or self._rounds.begun or not self._just_met:
            self.send_rest({}, dropping=True)
        self._zero()

    def note_cleared(self, params: Sequence[Tensor], set_to_zero: bool = True) -> None:
        specs = [self._by_id[id(param)] for param in params if id(param) in self._by_id]
        for spec in specs:
            if not set_to_zero:
                self._zeroed.discard(spec.index)
            elif spec in self._present or spec in self._used_up or autograd.gradient(spec.param) is not None:
                self._zeroed.add(spec.index)
        self._present.difference_update(specs)
        self._used_up.difference_update(specs)

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        self.note_cleared(params, set_to_zero)
        for param in params:
            # One that has no owner yet keeps its zeros, as on one process.
            autograd.clear_gradient(param, set_to_zero and id(param) not in self._by_id)
        self._just_met = False

    def _zero(self) -> None:
        if self._added_to:
            for vector in self._sums.values():
                vector.zero_()
        self._added_to = False
