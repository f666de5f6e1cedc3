"""Every rank keeps all the gradients, in flat buffers that are reduced in place once a step."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import paddle
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSpec
from .buffers import FlatBuffer
from .gradients import ExchangeSettings, GradientExchange
from .placement import Gradients
from .schedule import CommBucket, is_late, schedule
from .topology import Topology
from .transport import Pending


class WholeGradients(GradientExchange):
    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        super().__init__(topology, settings)
        self._buckets: list[CommBucket] = []
        self._pass_open = self._order_learned = False
        self._new_round()

    def _new_round(self) -> None:
        self._backward_passes: Counter[ParamSpec] = Counter()
        self._taken: dict[ParamSpec, int | None] = {}
        """The parameters whose gradient is in its buffer, and where that gradient lived by then."""
        self._present: set[ParamSpec] = set()
        """Those of them that had one. What `apply_gradients` is given may never live on its parameter."""
        self._reducing = self._passes_ended = 0
        self._pending = Pending()

    def add(self, buffers: Sequence[FlatBuffer]) -> None:
        self._buckets += self._in_backward_order(buffers)
        self._order_learned = False

    def _in_backward_order(
        self, buffers: Iterable[FlatBuffer], seen: list[ParamSpec] | None = None
    ) -> list[CommBucket]:
        return schedule(buffers, self.settings.bucket_elements if self.settings.comm_overlap else None, seen)[::-1]

    def _learn_order(self) -> None:
        """From the first backward pass. A parameter that it missed goes last, where it holds up no other."""
        missed = [spec for spec in self.buffers if spec not in self._backward_passes]
        seen = [*sorted(missed, key=lambda spec: spec.index), *reversed(self._backward_passes)]
        self._buckets = self._in_backward_order(dict.fromkeys(self.buffers.values()), seen)
        self._reducing, self._order_learned = len(self._buckets), True

    def after_backward(self, spec: ParamSpec) -> None:
        if not self._pass_open:
            self._pass_open = True
            internals.at_end_of_backward(functools.partial(_end_pass, weakref.ref(self)))
        self._backward_passes[spec] += 1
        wanted = self.settings.accumulate_steps

        def is_ready(member: ParamSpec) -> bool:
            return self._backward_passes[member] == wanted and not is_late(member)

        while self._reducing < len(self._buckets) and all(map(is_ready, self._buckets[self._reducing].specs)):
            self._reduce_next(lambda member: internals.gradient(member.param))

    def _reduce_next(self, gradient: Callable[[ParamSpec], Tensor | None]) -> None:
        bucket = self._buckets[self._reducing]
        self._reducing += 1
        for spec, buffer in bucket.specs.items():
            if spec not in self._taken:
                grad = gradient(spec)
                buffer.take_gradient(spec, grad)
                self._taken[spec] = None if grad is None else _address(spec)
                if grad is not None:
                    self._present.add(spec)
        self._pending.add(bucket.reduce_gradients())

    @property
    def has_begun(self) -> bool:
        return bool(self._backward_passes or self._reducing)

    def wait(self) -> None:
        self._pending.wait()

    def send_rest(self, given: Gradients) -> None:
        while self._reducing < len(self._buckets):
            # Popping lets each gradient's own memory go as soon as it is in the buffer.
            self._reduce_next(lambda spec: given.pop(spec, None))

    def reduce(self, given: Gradients) -> Gradients:
        replaced = [spec for spec, address in self._taken.items() if address != _address(spec)]
        self.send_rest(given)
        self._pending.wait()
        self._average_over_data_ranks()
        present = self._agree_on_presence(self._present)
        if self.settings.comm_overlap and self._require_backward_passes(replaced) and not self._order_learned:
            self._learn_order()
        for spec in present:
            if spec not in self._present:
                self.buffers[spec].attach(spec)
        return {spec: self.buffers[spec].gradient(spec) for spec in present}

    def owned_vectors(self) -> list[Tensor]:
        return [vector for buffer in dict.fromkeys(self.buffers.values()) for vector in buffer.owned_gradients()]

    def _require_backward_passes(self, replaced: list[ParamSpec]) -> int:
        """Returns their number, which is the same on every rank."""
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
            return passes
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

    def end_step(self) -> None:
        for buffer in dict.fromkeys(self.buffers.values()):
            buffer.end_step()
        self._new_round()

    def abandon(self) -> None:
        # Other ranks may have sent more buckets than this one, and would wait for ever.
        while self.has_begun and self._reducing < len(self._buckets):
            self._reduce_next(lambda spec: internals.gradient(spec.param))
        self._pending.wait()
        self._new_round()

    def clear(self, params: Sequence[Tensor], set_to_zero: bool) -> None:
        held = {id(spec.param) for spec, buffer in self.buffers.items() if set_to_zero and buffer.holds_gradient(spec)}
        for param in params:
            if id(param) not in held:
                internals.clear_gradient(param, set_to_zero)
        for buffer in dict.fromkeys(self.buffers.values()):
            buffer.clear_gradients(set_to_zero)


def _end_pass(exchange: weakref.ref[WholeGradients]) -> None:
    if alive := exchange():
        alive._pass_open = False
        alive._passes_ended += 1


def _address(spec: ParamSpec) -> int | None:
    grad = internals.gradient(spec.param)
    return None if grad is None else 0 if grad.is_selected_rows() else grad.data_ptr()
