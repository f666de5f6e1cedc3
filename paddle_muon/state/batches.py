"""Batches: parameter slices that are alike, whose state lies end to end so that one call updates them all."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from paddle import Tensor

from .._paddle import memory
from ..backends.base import StateKernels
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Rule, Slot
from .encodings import MASTER, Encoding, Remainder
from .store import Sizes, State, StateRange


@dataclass(frozen=True)
class ParamState:
    """What the state of a parameter consists of, whichever ranks hold it."""

    rule: Rule
    slots: dict[str, Slot]
    """As its rule sees them, in fp32."""
    encodings: dict[str, Encoding]
    dtype: object

    @functools.cached_property
    def stored(self) -> dict[str, Slot]:
        """As they rest between steps."""
        return {slot.name: slot for encoding in self.encodings.values() for slot in encoding.slots}

    @property
    def unit_bytes(self) -> int:
        return sum(slot.unit_size * memory.numpy_dtype(slot.dtype).itemsize for slot in self.stored.values())


@dataclass(eq=False)
class Batch:
    """Each slot of its state is one flat vector, in the order of its slices."""

    kind: ParamState
    """Its first parameter's. The others have the same numbers for each unit."""
    slices: list[ParamSlice] = field(default_factory=list)
    units: int = 0
    parent: Batch | None = None
    """The oversized batch that this one is cut from, and whose vectors it shares."""

    def __post_init__(self) -> None:
        self.rule, self.slots = self.kind.rule, self.kind.slots
        self.has_compact_master = isinstance(self.kind.encodings.get(MASTER), Remainder)
        self.is_encoded = self.kind.stored != self.slots

    def sizes(self) -> Sizes:
        return {name: (self.units * slot.unit_size, slot.dtype) for name, slot in self.kind.stored.items()}

    def weights(self) -> list[Tensor]:
        return [each.weight_here() for each in self.slices]

    def _joined_weights(self) -> Tensor:
        return memory.joined(self.weights())

    def decode(self, stored: State, fused: StateKernels | None) -> State:
        return {slot: each.decode(stored, self._joined_weights, fused) for slot, each in self.kind.encodings.items()}

    def encode(self, state: State, stored: State, fused: StateKernels | None) -> None:
        for slot, encoding in self.kind.encodings.items():
            encoding.encode(state[slot], stored, self._joined_weights, fused)

    def cut(self, limit: int) -> list[Batch]:
        """Itself, or if its one slice is too long, that slice in several batches."""
        whole = self.slices[0]
        room = _room(whole.spec, limit)
        if self.units <= room:
            return [self]
        starts = range(whole.first, whole.last, room)
        slices = (ParamSlice(whole.spec, first, min(first + room, whole.last)) for first in starts)
        return [Batch(self.kind, [each], each.units, self) for each in slices]

    @functools.cached_property
    def state_range(self) -> StateRange:
        parent = self.parent or self
        before = self.slices[0].first - parent.slices[0].first
        return StateRange(
            parent, {name: before * slot.unit_size for name, slot in self.kind.stored.items()}, self.sizes()
        )

    def positions(self) -> Iterator[tuple[ParamSlice, int]]:
        """Each slice, and the number of the batch's units before it."""
        position = 0
        for param_slice in self.slices:
            yield param_slice, position
            position += param_slice.units


def batch_key(spec: ParamSpec, kind: ParamState, settings: Sequence[float]) -> Hashable:
    """A rule that takes scalars is faster if its batch has one setting, so those that differ now are kept apart."""
    slots = tuple((slot.name, slot.unit_size) for slot in kind.slots.values())
    layout = spec.layout.views, spec.layout.callback, spec.state_slice and (spec.size, spec.state_slice)
    return kind.rule, layout, spec.choice.hyperball, kind.dtype, slots, () if kind.rule.blockwise else tuple(settings)


def _room(spec: ParamSpec, limit: int) -> int:
    if cut := spec.state_slice:  # Under a callback the ranks share out a batch's parameters, so each needs as many.
        sharers = cut.ranks if spec.layout.callback else 1
        return max(1, limit // (cut.length * sharers)) * sharers
    # Tensor-parallel ranks share out a batch's blocks, so each needs one at least.
    shared = any(view.split for view in spec.layout.views)
    return max(spec.layout.degree if shared else 1, limit // spec.layout.unit_size)


def make_batches(
    slices: Sequence[ParamSlice], kinds: dict[ParamSpec, ParamState], keys: dict[ParamSpec, Hashable], limit: int
) -> list[Batch]:
    """Fills batches to `limit` elements. A longer slice gets one to itself, for `Batch.cut` to divide."""
    batches: list[Batch] = []
    filling: dict[Hashable, Batch] = {}
    for param_slice in slices:
        spec, key = param_slice.spec, keys[param_slice.spec]
        if key not in filling or filling[key].units + param_slice.units > _room(spec, limit):
            filling[key] = Batch(kinds[spec])
            batches.append(filling[key])
        filling[key].slices.append(param_slice)
        filling[key].units += param_slice.units
    return batches
