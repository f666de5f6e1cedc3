"""Batches: parameter slices that are alike, whose state lies end to end so that one call updates them all."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from .. import internals
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Rule
from .store import State, StateRange


@dataclass(eq=False)
class Batch:
    """Each slot of its state is one flat vector, in the order of its slices."""

    rule: Rule
    unit_sizes: dict[str, int]
    """Each slot's name, and its numbers for one unit."""
    slices: list[ParamSlice] = field(default_factory=list)
    units: int = 0
    parent: Batch | None = None
    """The oversized batch that this one is cut from, and whose vectors it shares."""

    def lengths(self) -> dict[str, int]:
        return {slot: self.units * size for slot, size in self.unit_sizes.items()}

    def cut(self, limit: int) -> list[Batch]:
        """Itself, or if its one slice is too long, that slice in several batches."""
        whole = self.slices[0]
        room = _room(whole.spec, limit)
        if self.units <= room:
            return [self]
        starts = range(whole.first, whole.last, room)
        slices = (ParamSlice(whole.spec, first, min(first + room, whole.last)) for first in starts)
        return [Batch(self.rule, self.unit_sizes, [each], each.units, self) for each in slices]

    def state_range(self) -> StateRange:
        parent = self.parent or self
        before = self.slices[0].first - parent.slices[0].first
        return StateRange(parent, {slot: before * size for slot, size in self.unit_sizes.items()}, self.lengths())

    def positions(self) -> Iterator[tuple[ParamSlice, int]]:
        """Each slice, and the number of the batch's units before it."""
        position = 0
        for param_slice in self.slices:
            yield param_slice, position
            position += param_slice.units

    def state_of(self, state: State, position: int, units: int) -> State:
        """Of the batch's state, that of some consecutive units."""
        return {
            slot: internals.span(state[slot], position * size, (position + units) * size)
            for slot, size in self.unit_sizes.items()
        }


def _room(spec: ParamSpec, limit: int) -> int:
    # Tensor-parallel ranks share out a batch's blocks, so each needs one at least.
    shared = any(view.split for view in spec.layout.views)
    return max(spec.layout.degree if shared else 1, limit // spec.layout.unit_size)


def make_batches(
    slices: Sequence[ParamSlice], batch_key: dict[ParamSpec, Hashable], empty: Callable[[ParamSpec], Batch], limit: int
) -> list[Batch]:
    """Fills batches to `limit` elements. A longer slice gets one to itself, for `Batch.cut` to divide."""
    batches: list[Batch] = []
    filling: dict[Hashable, Batch] = {}
    for param_slice in slices:
        spec, key = param_slice.spec, batch_key[param_slice.spec]
        if key not in filling or filling[key].units + param_slice.units > _room(spec, limit):
            filling[key] = empty(spec)
            batches.append(filling[key])
        filling[key].slices.append(param_slice)
        filling[key].units += param_slice.units
    return batches
