"""Paddle's loader widens each rank's flat range of a tensor to a box, and loses elements where some boxes overlap.

Such a tensor is saved as a table instead: a row for each shard that the model lists.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..distributed.assignment import owned_parts
from ..params.specs import ParamSpec
from ..rules.base import Slot
from ..state.manager import StateManager

_OTHER_FORM = "muon_other_form"


def smallest_box(shape: Sequence[int], start: int, stop: int) -> list[tuple[int, int]]:
    """That holds these elements of the flattened tensor, one after another."""
    box, is_open = [], False
    for size, first, last in zip(shape, *(map(int, np.unravel_index(at, shape)) for at in (start, stop - 1))):
        box.append((0, size) if is_open else (first, last + 1))
        is_open |= first != last
    return box


class Ranges:
    """Where every sharding rank's range of each slot starts. It needs no other rank."""

    def __init__(self, state: StateManager) -> None:
        self._starts: dict[ParamSpec, dict[int, int]] = {}
        for group in getattr(state.distributor, "groups", ()):
            sizes = [spec.size for spec in group.members]
            for member, start, _, owner in owned_parts(sizes, group.ranges, group.transport.size):
                self._starts.setdefault(group.members[member], {}).setdefault(owner, start)

    def would_be_lost(self, spec: ParamSpec, slot: Slot, shape: Sequence[int]) -> bool:
        if len(shape) < 2:
            return False
        size = math.prod(shape)
        if cut := spec.state_slice or spec.flat_slice:
            starts = list(range(0, size, slot.unit_size if spec.is_muon else cut.length))
        else:  # Whole units, which may be elements.
            starts = sorted(start // spec.unit_size * slot.unit_size for start in self._starts.get(spec, {}).values())
        ranges = list(zip(starts, [*starts[1:], size]))
        spans = [_span(shape, smallest_box(shape, *each)) for each in ranges]
        is_box = [span == each for span, each in zip(spans, ranges)]
        # The ranges that a widened one reaches into. Its box has zeros where those are boxes themselves.
        reached = (
            is_box[bisect.bisect_right(starts, first) - 1 : bisect.bisect_left(starts, last)]
            for (first, last), exact in zip(spans, is_box)
            if not exact
        )
        meets_a_box = any(map(any, reached))
        return meets_a_box or len({first for first, _ in spans}) < len(spans)


def _span(shape: Sequence[int], box: Sequence[tuple[int, int]]) -> tuple[int, int]:
    first = int(np.ravel_multi_index([start for start, _ in box], shape))
    return first, first + math.prod(stop - start for start, stop in box)


def in_either_form(weight: Any, elements: slice, *, as_table: bool) -> Any:
    """A `ShardedWeight` in the form to save, which knows the other one for `as_saved`."""
    size, length = math.prod(weight.local_shape), elements.stop - elements.start
    shards, shard = 1, 0
    for offset, own, whole in zip(weight.global_offset, weight.local_shape, weight.global_shape):
        shards, shard = shards * -(-whole // own), shard * -(-whole // own) + offset // own
    # A load tells the two forms apart by their shapes, so the table has one axis more than the tensor.
    ones = (1,) * (len(weight.global_shape) - 1)
    place = (1, *ones, length), (shards, *ones, size), (shard, *(0 for _ in ones), elements.start)
    table = type(weight)(weight.key, weight.local_tensor, *place, True, slice(0, length))
    chosen, other = (table, weight) if as_table else (weight, table)
    setattr(chosen, _OTHER_FORM, other)
    return chosen


def as_saved(given: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Each of our entries in the form whose global shape the checkpoint has."""
    found = dict(given)
    for key, weight in given.items():
        other = getattr(weight, _OTHER_FORM, None)
        if other is not None and tuple(weight.global_shape) != shapes.get(key, tuple(weight.global_shape)):
            if tuple(other.global_shape) != shapes[key]:
                raise ValueError(
                    f"{key} was saved with the shape {list(shapes[key])}, which does not fit. Load it with the model "
                    "and the tensor-parallel degree that saved it, or move it with save_checkpoint."
                )
            found[key] = other
    return found


def has_ours(given: Mapping[str, Any]) -> bool:
    return any(hasattr(weight, _OTHER_FORM) for weight in given.values())
