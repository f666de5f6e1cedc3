"""Takes the gradients to their owners, bucket by bucket: in the step, or as a backward pass finishes them."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import amp, autograd, memory
from ..core.device import Device
from ..core.notices import warn
from ..params.specs import ParamSpec
from .buckets import overlapped_elements
from .distributor import GradientRange, Gradients
from .ownership import FlatGroup
from .schedule import CommBucket, schedule
from .topology import Topology
from .transport import InFlight, Transport


@dataclass(frozen=True)
class ExchangeSettings:
    comm_overlap: bool = False
    accumulate_steps: int = 1
    comm_buffer_size_MB: int = 256
    shard_gradients: bool = False

    @property
    def bucket_elements(self) -> int:
        return max(1, int(self.comm_buffer_size_MB * 2**18))

    @property
    def during_backward(self) -> bool:
        """Whether gradients leave during the backward pass."""
        return self.comm_overlap or self.shard_gradients


class GradientExchange(ABC):
    """The account of which gradients have come, which have left, and which are in flight.

    Its two subclasses differ in where the sums are kept, and so in how often a bucket can be sent.
    """

    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        self.topology = topology
        self.settings = settings
        self.groups: dict[ParamSpec, FlatGroup] = {}
        self.in_flight = InFlight()
        self.reduced: Gradients | None = None
        """The result, from `reduce` to the end of the step."""
        self._unscheduled: list[FlatGroup] = []
        self._buckets: list[CommBucket] = []
        """In the order of a backward pass."""
        self._bucket_of: dict[ParamSpec, CommBucket] = {}
        self._arrivals: Counter[ParamSpec] = Counter()
        """How often a backward pass has finished each gradient, in the order of their first times."""
        self._present: set[ParamSpec] = set()
        """The parameters for which this rank has sent a gradient, and not zeros in its place."""
        self._passes = 0
        self._begun = False
        self._came_after_reduction = False
        self._order_learned = False
        self._caught_up_with: Gradients | None = None

    @property
    def have_left(self) -> bool:
        """Whether a backward pass may have sent gradients that no step has reduced yet."""
        return self._begun and self.reduced is None

    @property
    def may_have_sent(self) -> bool:
        """Whether any rank's backward pass may have sent a bucket in this step. The ranks agree on it."""
        return True

    def take_back(self) -> Gradients:
        """This rank's part of each sum, for another exchange to send on. Every rank must call it."""
        return {}

    def go_on_from(self, earlier: GradientExchange) -> None:
        """Takes over what this step's backward passes have shown an exchange among other owners."""
        by_index = {spec.index: spec for spec in self.groups}
        self._arrivals = Counter({by_index[s.index]: n for s, n in earlier._arrivals.items() if s.index in by_index})
        self._passes = earlier._passes

    def add(self, groups: Sequence[FlatGroup]) -> None:
        """Takes on more parameters. It needs no other rank, so their gradients stay until `prepare`."""
        self.groups |= {spec: group for group in groups for spec in group.members}
        self._unscheduled += groups

    def prepare(self) -> None:
        """Gives buckets to what was added. Every rank must call it."""
        if self._unscheduled:
            self._use(self._buckets + self._schedule(self._unscheduled, None)[::-1])
            self._unscheduled, self._order_learned = [], False

    def _learn_order(self) -> None:
        """Cuts the buckets anew, in the order in which the gradients came. Every rank must call it."""
        groups = [group for group in dict.fromkeys(self.groups.values()) if group not in self._unscheduled]
        self._use(self._schedule(groups, list(reversed(self._arrivals)))[::-1])
        self._order_learned = True

    def _use(self, buckets: list[CommBucket]) -> None:
        self._buckets = buckets
        self._bucket_of = {spec: bucket for bucket in buckets for spec in bucket.specs}

    def after_backward(self, spec: ParamSpec) -> None:
        """A backward pass has finished this gradient."""
        if self.reduced is not None:
            self._came_after_reduction = True
            return
        self._begun = True
        self._note_pass()
        if spec in self._bucket_of:  # One that was thawed has no owner yet.
            self._arrivals[spec] += 1
            self._send_ready(spec)

    def catch_up(self, local: Gradients) -> None:
        """`send_rest`, once for a step's gradients: one rank may ask for it sooner than the others."""
        if local is not self._caught_up_with:
            self.send_rest(local)
            self._caught_up_with = local

    def reduce(self, local: Gradients) -> Gradients:
        """The sums over each parameter's group, of the parameters for which any rank has a gradient."""
        if self._came_after_reduction:
            raise RuntimeError(
                "A backward pass came after clip_grad_norm_, clip_grad_value_ or a scaler had read the gradients. "
                "Nothing was updated. Call clear_grad(), and clip only after a step's last backward pass."
            )
        if self.reduced is None:
            self.catch_up(local)
            self._caught_up_with = None
            if self._unscheduled:
                self.prepare()
                self.send_rest(local)
            self.in_flight.wait()
            self._average_over_data_ranks()
            self.reduced = self._results(self._present_on_any_rank())
        return {spec: grad for spec, grad in self.reduced.items() if not spec.param.stop_gradient}

    def _average_over_data_ranks(self) -> None:
        data = self.topology.data
        if data.size == 1:
            return
        for vector in self._owned_vectors():
            average = functools.partial(vector.scale_, self.topology.sep / data.size)
            self.in_flight.add(data.all_reduce(vector), then=average)
        self.in_flight.wait()

    def _present_on_any_rank(self) -> list[ParamSpec]:
        by_transport: dict[Transport, list[ParamSpec]] = {}
        for spec, group in self.groups.items():
            by_transport.setdefault(group.transport, []).append(spec)
        present: list[ParamSpec] = []
        for transport, specs in by_transport.items():
            here = [spec in self._present for spec in specs]
            flags = paddle.ones([len(here)], "int32") if all(here) else paddle.assign(np.array(here, np.int32))
            for ranks in (transport, self.topology.data):
                ranks.all_reduce(flags, maximum=True).wait()
            # A rank that has them all knows the answer, and need not wait for the device.
            present += itertools.compress(specs, here if all(here) else flags.tolist())
        return sorted(present, key=lambda spec: spec.index)

    def scale_hidden(self, factor: Callable[[Tensor], float]) -> None:  # noqa: B027
        """Scales the gradients that a backward pass has taken away, by a factor for each parameter."""

    def note_cleared(self, params: Sequence[Tensor], set_to_zero: bool = True) -> None:  # noqa: B027
        """Hears that other code is clearing these parameters' gradients."""

    def abandon(self) -> None:
        """Ends what is in flight, with no step."""
        self.reduced, self._came_after_reduction = None, False
        self._abandon()

    @abstractmethod
    def send_rest(self, local: Gradients) -> None:
        """Makes the collectives that other ranks may have made already. It takes what it sends out of `local`."""

    @abstractmethod
    def end_step(self) -> None: ...

    @abstractmethod
    def _abandon(self) -> None: ...

    @abstractmethod
    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None: ...

    @abstractmethod
    def _schedule(self, groups: Iterable[FlatGroup], seen: list[ParamSpec] | None) -> list[CommBucket]: ...

    @abstractmethod
    def _note_pass(self) -> None: ...

    @abstractmethod
    def _send_ready(self, finished: ParamSpec) -> None: ...

    @abstractmethod
    def _owned_vectors(self) -> list[Tensor]:
        """This rank's parts of the sums."""

    @abstractmethod
    def _results(self, present: list[ParamSpec]) -> Gradients: ...


class WholeGradients(GradientExchange):
    """Every rank keeps all the gradients. Each group's lie in a flat fp32 buffer, which is reduced once a step."""

    def __init__(self, topology: Topology, settings: ExchangeSettings, has_company: Callable[[], bool]) -> None:
        """`has_company` says whether another sharder may send during a backward pass."""
        super().__init__(topology, settings)
        self._has_company = has_company
        self.overlaps = False
        """Whether buckets leave during the backward pass. The ranks settle that at each step, for the next."""
        self._last_pass_known = False
        self._told_of_company = False
        self._offsets: dict[ParamSpec, int] = {}
        self._buffers: dict[FlatGroup, Tensor] = {}
        self._attached: set[FlatGroup] = set()
        """The groups of which a backward pass writes straight to the buffer."""
        self._new_step()

    def _new_step(self) -> None:
        self._arrivals, self._present = Counter(), set()
        self._next = self._passes = 0
        self._begun, self.reduced = False, None
        self._sent_from: dict[ParamSpec, Hashable] = {}
        """For each gradient that was sent during a backward pass, its `_fingerprint` by then."""

    @property
    def may_have_sent(self) -> bool:
        return self.overlaps

    def add(self, groups: Sequence[FlatGroup]) -> None:
        super().add(groups)
        for group in groups:
            sizes = (spec.size for spec in group.members)
            self._offsets |= zip(group.members, itertools.accumulate(sizes, initial=0))

    def _schedule(self, groups: Iterable[FlatGroup], seen: list[ParamSpec] | None) -> list[CommBucket]:
        limit = functools.partial(overlapped_elements, self.settings.bucket_elements)
        return schedule(groups, limit if self.settings.comm_overlap else None, None, seen)

    # The buffers.

    def _buffer(self, group: FlatGroup) -> Tensor:
        if group not in self._buffers:
            self._buffers[group] = paddle.zeros([group.ranges[-1].stop], "float32")
        return self._buffers[group]

    def _home(self, spec: ParamSpec) -> Tensor:
        start = self._offsets[spec]
        return memory.span(self._buffer(self.groups[spec]), start, start + spec.size)

    def _is_home(self, spec: ParamSpec, grad: Tensor | None) -> bool:
        buffer = self._buffers.get(self.groups[spec])
        if buffer is None or grad is None or grad.is_selected_rows() or not grad.is_contiguous():
            return False
        return grad.data_ptr() == memory.address(buffer, self._offsets[spec])

    def _attach(self, spec: ParamSpec) -> None:
        """Lets later backward passes write to the buffer directly, if the gradient is to be fp32 and dense."""
        param, grad = spec.param, autograd.gradient(spec.param)
        if hasattr(param, "main_grad"):
            fits = not autograd.has_plain_gradient(param) and (grad is None or grad.dtype == paddle.float32)
        else:  # master_grad turns a half-precision gradient into a new fp32 one, unless it finds that done.
            fits = (param if grad is None else grad).dtype == paddle.float32 or amp.uses_master_grad()
        if fits and (grad is None or not grad.is_selected_rows()):
            autograd.attach_gradient(param, memory.shaped(self._home(spec), spec.shape))
            self._attached.add(self.groups[spec])

    def _owned_vectors(self) -> list[Tensor]:
        groups = dict.fromkeys(self.groups.values())
        return [memory.span(self._buffer(group), *owned) for group in groups for owned in group.own_ranges]

    # Sending.

    def _note_pass(self) -> None:
        autograd.when_backward_returns(self._end_pass)

    def _send_ready(self, finished: ParamSpec) -> None:
        passes = self.settings.accumulate_steps
        if self.overlaps and self._arrivals[finished] == passes:
            self._send_while(lambda bucket: all(self._arrivals[spec] == passes for spec in bucket.trainable()))

    def _end_pass(self) -> None:
        """After the last, ranks that used different parameters have made the same collectives, and none is running."""
        self._passes += 1
        if self._buckets and self.overlaps and self._last_pass_known and self._passes == self.settings.accumulate_steps:
            with Device.of(self._buckets[0].specs[0].param).plain_arithmetic():
                self._send_while(lambda bucket: True)
                self.in_flight.wait()

    def _send_while(self, is_ready: Callable[[CommBucket], bool]) -> None:
        for bucket in itertools.islice(self._buckets, self._next, None):
            if bucket.late or not is_ready(bucket):
                return
            self._send_next(_gradient_of)
            self._sent_from |= {spec: self._fingerprint(spec) for spec in bucket.trainable()}

    def _fingerprint(self, spec: ParamSpec) -> Hashable:
        """It changes if the gradient is replaced, or if it is changed after a copy of it has left."""
        grad = autograd.gradient(spec.param)
        if grad is None:
            return None
        if grad.is_selected_rows():
            return 0
        return grad.data_ptr(), None if self._is_home(spec, grad) else grad.inplace_version

    def _send_next(self, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        bucket = self._buckets[self._next]
        self._next += 1
        self._begun = True
        for spec in bucket.specs:
            grad = gradient(spec)
            if grad is None:
                self._home(spec).zero_()
                continue
            self._present.add(spec)
            if not self._is_home(spec, grad):
                memory.write(self._home(spec), autograd.densify(grad, spec.shape))
                self._attach(spec)
        for call in bucket.calls:
            parts = [(memory.span(self._buffer(m.group), m.range.start, m.range.stop), m.range.owner) for m in call]
            self.in_flight.add(bucket.transport.reduce_to_owners(parts))

    def send_rest(self, local: Gradients) -> None:
        while self._next < len(self._buckets):
            # Popping lets each gradient's own memory go as soon as it is in the buffer.
            self._send_next(lambda spec: local.pop(spec, None))

    def _results(self, present: list[ParamSpec]) -> Gradients:
        if self.settings.comm_overlap and self._checked_passes() and not self._order_learned:
            self._learn_order()
            self._next = len(self._buckets)
        for spec in present:
            if spec not in self._present and not spec.param.stop_gradient:
                self._attach(spec)
        return {spec: GradientRange(self._buffer(self.groups[spec]), -self._offsets[spec]) for spec in present}

    def _checked_passes(self) -> int:
        """The most backward passes that any rank has made. It raises if gradients may have left too early."""
        wanted, counts = self.settings.accumulate_steps, self._arrivals
        replaced = [spec for spec, sent in self._sent_from.items() if sent != self._fingerprint(spec)]
        most = max(counts.values(), default=0)
        # If no parameter is in every micro-batch, nothing has left early, and the passes themselves are counted.
        passes = most if most >= wanted else min(max(most, self._passes), wanted)
        # If one gradient came too often while another came as often as it should, the model is the cause.
        repeated = most > wanted and wanted in counts.values()
        # Gradients may have come after the pass that seemed the last, when their buckets had left.
        if self._last_pass_known and self.overlaps and self._passes > wanted:
            passes = self._passes
        own = (passes, self._passes, len(replaced), repeated, self._has_company())
        worst = paddle.concat([paddle.full([1], value, "int32") for value in own])
        self.topology.world.all_reduce(worst, maximum=True).wait()
        passes, calls, any_replaced, any_repeated, has_company = worst.tolist()
        self._settle_overlap(passes, calls, has_company)
        if passes <= wanted and not any_replaced:
            return passes
        self._new_step()
        if passes <= wanted:
            name = replaced[0].name if replaced else "a parameter on another rank"
            raise RuntimeError(
                f"The gradient of {name} was replaced or changed after comm_overlap had sent it. Nothing was updated. "
                "Scale the loss instead, clip with grad_clip= or clip_grad_norm_, or turn comm_overlap off."
            )
        if any_repeated:
            name = counts.most_common(1)[0][0].name if repeated else "A parameter on another rank"
            raise RuntimeError(
                f"{name} got a gradient {passes} times in this step, but comm_overlap sends it after "
                f"sharding_configs.accumulate_steps={wanted}. Nothing was updated. {_SHARED}, or turn comm_overlap off."
            )
        raise RuntimeError(
            f"There were {passes} backward passes before this step, but sharding_configs.accumulate_steps is "
            f"{wanted}. Nothing was updated. Call clear_grad(), and make the two agree or turn comm_overlap off."
            f" If they do agree: {_SHARED}."
        )

    def stop_overlapping(self) -> None:
        """Until the next step. Every rank must call it."""
        if self._begun and self.overlaps:
            self._send_while(lambda bucket: True)
        self.overlaps = False

    def _settle_overlap(self, passes: int, calls: int, has_company: bool) -> None:
        """Nothing leaves early until a step has shown whether a micro-batch is one call of `backward`."""
        if passes == self.settings.accumulate_steps:
            self.overlaps = not has_company
            self._last_pass_known = calls == self.settings.accumulate_steps and self.topology.stages == 1
        if has_company and not self._told_of_company:
            self._told_of_company = True
            warn(
                "While another sharder has comm_overlap or shard_gradients, this one's gradients leave in the step, "
                "which is slower. To overlap, use one Muon, with parameter groups."
            )

    # Between steps.

    def end_step(self) -> None:
        """Leaves the gradients so that another backward pass and reduction would add to them correctly."""
        self._buffers = {group: buffer for group, buffer in self._buffers.items() if group in self._attached}
        for group, buffer in self._buffers.items():
            # A reduction leaves this rank's own share, or partial sums, in the parts that others own.
            edges = [0, *itertools.chain(*group.own_ranges), buffer.shape[0]]
            for start, stop in zip(edges[::2], edges[1::2]):
                if start < stop:
                    memory.span(buffer, start, stop).zero_()
        self._new_step()

    def _abandon(self) -> None:
        # Other ranks may have sent more buckets than this one, and would wait for ever.
        while self._begun and self.overlaps and self._next < len(self._buckets):
            self._send_next(_gradient_of)
        self.in_flight.wait()
        self._new_step()

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        if not set_to_zero:
            self._buffers, self._attached = {}, set()
        in_buffers = {id(spec.param) for spec in self.groups if self._is_home(spec, autograd.gradient(spec.param))}
        for param in params:
            if id(param) not in in_buffers:
                autograd.clear_gradient(param, set_to_zero)
        for buffer in self._buffers.values():
            buffer.zero_()


_SHARED = (
    "A weight gets its gradient more than once in a backward pass if several reentrant recompute segments share it, "
    "or one segment and the rest of the model do: use recompute(..., use_reentrant=False)"
)


def _gradient_of(spec: ParamSpec) -> Tensor | None:
    return None if spec.param.stop_gradient else autograd.gradient(spec.param)
