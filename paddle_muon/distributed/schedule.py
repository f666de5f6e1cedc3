"""The order in which a rank sends its buckets. Ranks that share a group have the same order, or they would hang."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from ..params.specs import ParamSpec
from .buckets import Message, Staging, cut_buckets
from .colors import takes_no_hook
from .ownership import FlatGroup
from .transport import Transport


@dataclass(eq=False)
class CommBucket:
    transport: Transport
    specs: list[ParamSpec]
    calls: list[list[Message]]
    time: float
    """How far through a forward pass it is first needed, from 0 to 1. Every rank of its group has the same value."""
    late: bool
    """Whether its gradients must wait for the step."""
    room: int
    """The most elements of staging buffers that may be in flight with its calls."""

    def trainable(self) -> list[ParamSpec]:
        """Those for which a backward pass may bring a gradient."""
        return [spec for spec in self.specs if not spec.param.stop_gradient]


def is_late(spec: ParamSpec) -> bool:
    """Whether its gradient must wait for the step. The pipeline sums a tied weight's after the last backward pass."""
    return spec.pipeline_copy is not None or takes_no_hook(spec)


def schedule(
    groups: Iterable[FlatGroup],
    limit: Callable[[int], int] | None,
    staging: Callable[[int], Staging] | None,
    seen: Sequence[ParamSpec] | None = None,
    late: Callable[[ParamSpec], bool] = is_late,
) -> list[CommBucket]:
    """In forward order, with the late ones first. So a backward pass, which goes the other way, ends with those.

    Args:
        limit: From the number of ranks, the elements in a bucket. None if nothing overlaps with the exchange.
        staging: From the number of ranks too. None if each group lies in a flat buffer.
        seen: The order in which a forward pass needed the parameters. With it, every rank must call this.
    """
    by_color: dict[tuple[Transport, Hashable], list[FlatGroup]] = {}
    for group in groups:
        by_color.setdefault((group.transport, group.color), []).append(group)
    everything = [spec for alike in by_color.values() for group in alike for spec in group.members]
    buckets = []
    for transport, color in sorted(by_color, key=lambda key: (key[0].size, key[0].ranks, str(key[1]))):
        alike = by_color[transport, color]
        specs = _by_index(spec for group in alike for spec in group.members)
        times = _times(specs) if seen is None else _learn_times(specs, everything, seen, transport)
        ordered = sorted(specs, key=lambda spec: (not late(spec), times[spec]))
        sizes = {spec: spec.size for spec in ordered}
        apart = {spec for spec in specs if late(spec)}
        elements = limit(transport.size) if limit else None
        copies = staging(transport.size) if staging else None
        room = copies.room if copies else 0
        for members, calls in cut_buckets(alike, sizes, transport.machines, elements, copies, apart):
            buckets.append(CommBucket(transport, members, calls, times[members[0]], members[0] in apart, room))
    return sorted(buckets, key=lambda bucket: (not bucket.late, bucket.time, bucket.transport.ranks))


def _by_index(specs: Iterable[ParamSpec]) -> list[ParamSpec]:
    return sorted(specs, key=lambda spec: spec.index)


def _times(order: Sequence[ParamSpec]) -> dict[ParamSpec, float]:
    return {spec: number / len(order) for number, spec in enumerate(order)}


def _learn_times(
    specs: list[ParamSpec], everything: list[ParamSpec], seen: Sequence[ParamSpec], transport: Transport
) -> dict[ParamSpec, float]:
    """As the group's first rank saw them. What its pass missed comes first, where it holds up no gradient."""
    times = _times([*_by_index(set(everything).difference(seen)), *seen])
    return dict(zip(specs, transport.share([times[spec] for spec in specs])[0]))
