"""The order in which a rank sends its buckets. Ranks that share a group have the same order, or they would hang."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle import Tensor

from .. import internals
from ..params.specs import ParamSpec
from .assignment import Assignment, OwnedRange
from .buckets import make_buckets, overlapped_elements
from .buffers import FlatBuffer
from .colors import takes_no_hook
from .transport import Pending, Transport


class Lane(NamedTuple):
    """The buffers of one colour."""

    transport: Transport
    buffers: list[FlatBuffer]
    times: dict[ParamSpec, float]
    """How far through a forward pass each parameter is needed, from 0 to 1, in that order."""


def lanes(buffers: Iterable[FlatBuffer], seen: Sequence[ParamSpec] | None = None) -> Iterator[Lane]:
    """By the order of the parameters. Given the order that a pass was `seen` to take, every rank must call it."""
    colors: dict[tuple[Transport, Hashable], list[FlatBuffer]] = {}
    for buffer in buffers:
        colors.setdefault((buffer.transport, buffer.color), []).append(buffer)
    times = {spec: number / len(seen) for number, spec in enumerate(seen)} if seen else {}
    for transport, color in sorted(colors, key=lambda key: (key[0].size, key[0].ranks, str(key[1]))):
        specs = sorted((spec for buffer in colors[transport, color] for spec in buffer.specs), key=lambda s: s.index)
        own = [times.get(spec, number / len(specs)) for number, spec in enumerate(specs)]
        agreed = zip(specs, own if seen is None else transport.share(own)[0])
        yield Lane(transport, colors[transport, color], dict(sorted(agreed, key=lambda each: each[1])))


def is_late(spec: ParamSpec) -> bool:
    """Whether its gradient must wait for the step. The pipeline sums a tied weight's after the last backward pass."""
    return spec.pipeline_copy is not None or takes_no_hook(spec)


@dataclass(eq=False)
class CommBucket:
    """Ranges of flat buffers that travel in one call."""

    transport: Transport
    time: float
    """When a forward pass first needs it."""
    parts: list[tuple[FlatBuffer, OwnedRange]]
    specs: dict[ParamSpec, FlatBuffer]

    def reduce_gradients(self) -> Pending:
        return self.transport.reduce_to_owners([_part(buffer.grads, each) for buffer, each in self.parts])

    def send_weights(self) -> Pending:
        return self.transport.send_from_owners([_part(buffer.weights, each) for buffer, each in self.parts])


def _part(vector: Tensor, each: OwnedRange) -> tuple[Tensor, int | None]:
    return internals.span(vector, each.start, each.stop), each.owner


def schedule(
    buffers: Iterable[FlatBuffer], buffer_elements: int | None, seen: Sequence[ParamSpec] | None = None
) -> list[CommBucket]:
    """In forward order, so that a backward pass, which goes the other way, ends with those that must be late.

    `buffer_elements` is None if nothing overlaps with the exchange. `seen` is as for `lanes`.
    """
    buckets = []
    for transport, all_buffers, times in lanes(buffers, seen):
        limit = buffer_elements and overlapped_elements(buffer_elements, transport.size)
        for late in (True, False):
            own = [buffer for buffer in all_buffers if is_late(buffer.specs[0]) == late]
            specs = {spec.index: spec for spec in times if is_late(spec) == late}
            plan = [Assignment(tuple(spec.index for spec in buffer.specs), buffer.ranges) for buffer in own]
            for messages in make_buckets(plan, {i: spec.size for i, spec in specs.items()}, transport.machines, limit):
                members = {specs[index]: own[each.buffer] for each in messages for index in each.members}
                time = -1.0 if late else min(map(times.__getitem__, members))
                buckets.append(
                    CommBucket(transport, time, [(own[each.buffer], each.range) for each in messages], members)
                )
    return sorted(buckets, key=lambda bucket: (bucket.time, bucket.transport.ranks))
