"""Pieces, the things that the optimizer updates, and the batches that hold their state together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from paddle import Tensor

from .. import internals
from ..params.entries import Entry
from ..state.store import Window


@dataclass(frozen=True)
class Piece:
    """Units `first` to `last` of a parameter: a whole matrix, a run of experts, or a range of AdamW elements."""

    entry: Entry
    first: int
    last: int

    @property
    def units(self) -> int:
        return self.last - self.first

    @property
    def size(self) -> int:
        return self.units * self.entry.layout.unit_size

    def of(self, vector: Tensor) -> Tensor:
        """Its elements of a flat tensor as long as the parameter."""
        unit = self.entry.layout.unit_size
        whole = self.units == self.entry.layout.units
        return vector if whole else internals.span(vector, self.first * unit, self.last * unit)

    def weight(self) -> Tensor:
        return self.of(internals.flat(self.entry.param))


def slots_of(entry: Entry, master: bool, normuon: bool) -> dict[str, int]:
    """The state that a parameter needs: each slot's name, and its fp32 numbers for one unit."""
    unit = entry.layout.unit_size
    slots = {"moment1": unit} if entry.is_muon else {"moment1": unit, "moment2": unit}
    if master:
        slots["master"] = unit
    if normuon and entry.is_muon:
        for number, stack in enumerate(entry.layout.stacks):
            slots[f"neurons{number}"] = stack.shape[0] * stack.shape[2]
    return slots


@dataclass(eq=False)
class Batch:
    """Pieces whose units are alike. Each slot of their state is one flat vector, in their order."""

    slots: dict[str, int]
    pieces: list[Piece] = field(default_factory=list)
    units: int = 0
    shelf: Batch | None = None
    """The oversized batch that this one is cut from, and whose vectors it shares."""

    def lengths(self) -> dict[str, int]:
        return {slot: self.units * width for slot, width in self.slots.items()}

    def cut(self, limit: int) -> list[Batch]:
        """Itself, or if its one piece is too long, that piece in several batches."""
        piece = self.pieces[0]
        room = _room(piece.entry, limit)
        if self.units <= room:
            return [self]
        parts = (
            Piece(piece.entry, first, min(first + room, piece.last)) for first in range(piece.first, piece.last, room)
        )
        return [Batch(self.slots, [part], part.units, self) for part in parts]

    def window(self) -> Window:
        shelf = self.shelf or self
        before = self.pieces[0].first - shelf.pieces[0].first
        return Window(shelf, {slot: before * width for slot, width in self.slots.items()}, self.lengths())

    def placed(self) -> Iterator[tuple[Piece, int]]:
        """Each piece, and the batch's units before it."""
        position = 0
        for piece in self.pieces:
            yield piece, position
            position += piece.units

    def share(self, state: dict[str, Tensor], position: int, units: int) -> dict[str, Tensor]:
        """The state of some consecutive units."""
        if units == self.units:
            return state
        return {
            slot: internals.span(vector, position * self.slots[slot], (position + units) * self.slots[slot])
            for slot, vector in state.items()
        }


def _room(entry: Entry, limit: int) -> int:
    # Tensor-parallel ranks share out a batch's blocks, so each needs one at least.
    shared = any(stack.split for stack in entry.layout.stacks)
    return max(entry.layout.degree if shared else 1, limit // entry.layout.unit_size)


def make_batches(
    pieces: Sequence[Piece],
    slots: Callable[[Entry], dict[str, int]],
    likeness: Callable[[Entry], Hashable],
    limit: int,
) -> list[Batch]:
    """Fills batches to `limit` elements. A longer piece gets one to itself, for `Batch.cut` to divide."""
    batches: list[Batch] = []
    filling: dict[Hashable, Batch] = {}
    for piece in pieces:
        entry, layout = piece.entry, piece.entry.layout
        key = (entry.route.rule, layout.stacks, layout.callback, entry.param.dtype, likeness(entry))
        if key not in filling or filling[key].units + piece.units > _room(entry, limit):
            filling[key] = Batch(slots(entry))
            batches.append(filling[key])
        filling[key].pieces.append(piece)
        filling[key].units += piece.units
    return batches
