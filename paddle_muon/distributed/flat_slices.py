"""The placement for `group_sharded_parallel` at "p_g_os": a rank has the state of its own flat slices."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSlice, ParamSpec
from ..params.storage import own_elements
from ..rules.base import Rule, Segment, Slot, Work
from .assignment import Load
from .gathering import on_one_rank_each
from .placement import Gradients, Placement, Stretch
from .topology import Topology
from .transport import Transport


class FlatSlicePlacement(Placement):
    """Paddle leaves small parameters whole on every rank, and every rank updates those."""

    shards = hides_gradients = True

    def __init__(self, topology: Topology, specs: Sequence[ParamSpec], finish_reduction: Callable[[], Any]) -> None:
        super().__init__(topology, wrapped=True)
        self._sliced, self._finish_reduction = [spec for spec in specs if spec.flat_slice], finish_reduction
        self._rules: dict[Rule, Rule] = {}
        self._reduced = False

    def __reduce__(self) -> Any:
        raise TypeError(
            "A sharded Muon cannot be copied or pickled. Build another, and give it this one's state_dict()."
        )

    def place(self, unit_loads: Mapping[ParamSpec, Load]) -> list[ParamSlice]:
        def own(spec: ParamSpec) -> tuple[int, int]:
            if spec.flat_slice is None:
                return 0, spec.layout.units
            return (spec.flat_slice.rank, spec.flat_slice.rank + 1) if spec.is_muon else own_elements(spec.param)

        return [each for each in (ParamSlice(spec, *own(spec)) for spec in unit_loads) if each.units]

    def rule_for(self, spec: ParamSpec, rule: Rule) -> Rule:
        if spec.is_gathered and rule not in self._rules:
            self._rules[rule] = GatheredRule(rule, self.topology.sharding)
        return self._rules[rule] if spec.is_gathered else rule

    def is_first_copy(self, spec: ParamSpec, topology: Topology | None = None) -> bool:
        return self.topology.is_first_copy(spec) and (spec.flat_slice is not None or self.topology.sharding.rank == 0)

    def owners(self, spec: ParamSpec) -> Transport | None:
        return self.topology.sharding if spec.flat_slice else None

    def mean(self, spec: ParamSpec) -> float:
        return 1.0

    def describe(self) -> Any:
        return f"flat slices {zlib.crc32(repr([(spec.key, spec.flat_slice) for spec in self._sliced]).encode())}"

    def require_followable(self, description: Any, specs: Sequence[ParamSpec]) -> None:
        if description != self.describe():
            raise ValueError(
                "This state dict is from another sharder, level or segment_size. Use save_checkpoint to change those."
            )

    def collect(self, given: Gradients) -> Gradients:
        if not self._reduced:
            self._finish_reduction()
            self._reduced = True
        grads = dict(super().collect({spec: grad for spec, grad in given.items() if not spec.flat_slice}))
        for spec in self._sliced:
            if spec.flat_slice and spec.param.bw_storage is not None and not spec.param.stop_gradient:
                grads[spec] = Stretch(internals.flat(spec.param.bw_storage), spec.flat_slice.start)
        return grads

    def reduce_for_scaler(self, given: Gradients) -> list[Tensor]:
        return [grad.values if isinstance(grad, Stretch) else grad for grad in self.collect(given).values()]

    def finish(self, stepped: bool) -> None:
        self._reduced = False


class GatheredRule(Rule):
    """Another rule, for flat slices of matrices. The ranks share out a batch's parameters, and update them whole.

    The weight and all the state travel with the gradient, so that any rule works. A unit is one rank's slice, and so
    every rank has the same batches.
    """

    blockwise = True

    def __init__(self, rule: Rule, transport: Transport) -> None:
        super().__init__(rule.options, rule.ortho)
        self._rule, self._transport = rule, transport
        self.counts_steps = rule.counts_steps

    def applies_to(self, spec: ParamSpec) -> bool:
        return self._rule.applies_to(spec)

    def require_workable(self, spec: ParamSpec) -> None:
        self._rule.require_workable(spec)

    def slots(self, spec: ParamSpec) -> list[Slot]:
        ranks = self._transport.size
        return [
            slot if slot.per_element else replace(slot, unit_size=-(-math.prod(slot.shape) // ranks))
            for slot in self._rule.slots(spec)
        ]

    def update(self, work: Work) -> None:
        spec, slots = work.spec, self.slots(work.spec)
        specs = [each.spec for segment in work.segments for each in segment.slices]
        # The gradient, the weight and each slot: its numbers in a slice, and in a whole parameter.
        lengths = [spec.unit_size] * 2 + [slot.unit_size for slot in slots]
        sizes = [spec.size] * 2 + [math.prod(slot.shape) for slot in slots]

        def vectors(segment: Segment) -> list[Tensor]:
            return [internals.fp32(segment.grad), segment.weight, *(segment.state[slot.name] for slot in slots)]

        def update_whole(slices: Tensor, own: slice) -> Tensor:
            parts = paddle.split(slices, lengths, 2)
            grad, weight, *state = (_whole(part, size) for part, size in zip(parts, sizes))
            del parts
            wholes = [ParamSlice(each, 0, spec.layout.units) for each in specs[own]]
            named = {slot.name: vector for slot, vector in zip(slots, state)}
            segment = Segment(wholes, len(wholes) * spec.layout.units, grad, weight, named, None)
            self._rule.update(replace(work, segments=[segment]))
            results = zip([weight, *state], lengths[1:])
            return paddle.concat([_sliced(x, len(wholes), self._transport.size, length) for x, length in results], 2)

        rows = [paddle.concat([x.reshape([each.units, -1]) for x in vectors(each)], 1) for each in work.segments]
        results = on_one_rank_each(self._transport, internals.joined(rows), update_whole, [sum(lengths[1:])])
        for segment, own in zip(work.segments, paddle.split(results, [each.units for each in work.segments])):
            for target, result in zip(vectors(segment)[1:], paddle.split(own, lengths[1:], 1)):
                internals.write(target, result)
            if segment.rounded is not None:
                internals.write(segment.rounded, segment.weight)


def _whole(slices: Tensor, size: int) -> Tensor:
    """From [ranks, parameters, slice] to the parameters end to end, without their padding."""
    ranks, count, length = slices.shape
    padded = internals.flat(
        internals.strided(internals.flat(slices), 0, ((count, length), (ranks, count * length), (length, 1)))
    )
    return internals.flat(internals.strided(padded, 0, ((count, ranks * length), (size, 1))))


def _sliced(whole: Tensor, count: int, ranks: int, length: int) -> Tensor:
    """The reverse."""
    padded, size = paddle.zeros([count * ranks * length], "float32"), whole.shape[0] // count
    paddle.assign(
        internals.shaped(whole, [count, size]), internals.strided(padded, 0, ((count, ranks * length), (size, 1)))
    )
    return internals.strided(padded, 0, ((ranks, length), (count, ranks * length), (length, 1))).contiguous()
