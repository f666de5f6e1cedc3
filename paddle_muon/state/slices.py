"""The state as those see it who save or restore it: one slot of one parameter at a time."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from .._paddle import memory
from ..core import bounds
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Slot
from .batches import Batch, ParamState
from .encodings import MASTER
from .store import State, units_of


@dataclass(frozen=True)
class StateSlice:
    """Numbers `start` to `stop` of one slot of one parameter's state, flattened."""

    spec: ParamSpec
    slot: Slot
    start: int
    stop: int
    values: Tensor

    def reset(self) -> None:
        """To what it is before the first step. It must be on the device."""
        if self.slot.name == MASTER:
            memory.write(self.values, self.spec.elements(self.start, self.stop))
        else:
            self.values.zero_()

    def fill_from_whole(self, vectors: Mapping[tuple[int, str], Tensor]) -> None:
        """From whole flat tensors, by parameter index and slot. Without one, it starts afresh."""
        whole = vectors.get((self.spec.index, self.slot.name))
        if whole is None:
            self.reset()
        else:
            memory.write(self.values, memory.span(whole, self.start, self.stop))


def slices_of(
    batch: Batch, state: State, kinds: Mapping[ParamSpec, ParamState], *, encoded: bool
) -> Iterator[StateSlice]:
    for owned, position in batch.positions():
        vectors = units_of(state, batch.units, position, owned.units)
        kind = kinds[owned.spec]
        for name, slot in (kind.stored if encoded else kind.slots).items():
            start, stop = slot_range(owned, slot)
            if start < stop:
                yield StateSlice(owned.spec, slot, start, stop, memory.span(vectors[name], 0, stop - start))


def slot_range(owned: ParamSlice, slot: Slot) -> tuple[int, int]:
    """Where a slice's share of a slot starts and stops. A flat slice may end in padding, which is left out."""
    return owned.first * slot.unit_size, min(owned.last * slot.unit_size, math.prod(slot.shape))


@dataclass
class StateSource:
    """Saved state that has passed every check, for `StateManager.restore`. Parameters go by their index."""

    indices: Sequence[int]
    """Those that are to have state."""
    fill: Callable[[StateSlice], None]
    powers: Mapping[int, Sequence[float]]
    """The others are at their first step."""
    updates: int
    skipped: int = 0
    encoded: bool = False
    """Whether `fill` wants the state as it rests between steps, and not in fp32."""
    as_saved: list[ParamSpec] = field(default_factory=list)
    """New specs, for the parameters that were saved with another rule or layout."""
    owners: Any = None
    """Those to repeat, as `Distributor.read_owners` gave them."""
    has_other_owners: bool = False
    load_weights: Callable[[], None] | None = None
    load_scheduler: Callable[[], None] | None = None
    load_settings: Callable[[], None] | None = None
    check_at_first_step: Callable[[], None] | None = None
    edited_weights: Mapping[int, int] = field(default_factory=dict)
    """The `fingerprint` of each weight that had been edited since its master's last update."""

    def require_sound(self) -> None:
        for name, count in (("step", self.updates), ("number of skipped steps", self.skipped)):
            if type(count) is not int or count < 0:
                raise ValueError(f"The saved {name} is {reprlib.repr(count)}, which is no count. Nothing was loaded.")
            bounds.require_within(f"The saved {name}", count, bounds.COUNT, "The state is damaged. Nothing was loaded.")
        for powers in self.powers.values():
            if len(powers) != 2 or not all(0 <= power < 1 - 2**-25 for power in powers):  # Below 1 in fp32 too.
                raise ValueError(f"The saved powers of AdamW's betas are {powers}, not below 1. Nothing was loaded.")
