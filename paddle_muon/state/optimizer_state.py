"""The optimizer state that this rank owns, grouped into batches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..options import Options
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Slot
from .batches import Batch, ParamState, make_batches
from .encodings import MASTER
from .masters import EditWatch, is_freed
from .store import State, Store
from .views import WritableViews


class StepCounts:
    """How many steps made an update, and how many were skipped."""

    def __init__(self) -> None:
        self.values = np.zeros(2, np.int64)
        """Both, in an array, so that Paddle's distributed checkpoint can load into them."""
        self.nonfinite_in_a_row = 0

    @property
    def updates(self) -> int:
        return int(self.values[0])

    def count(self, *, updated: bool, nonfinite: bool = False) -> None:
        self.values[0 if updated else 1] += 1
        self.nonfinite_in_a_row = 0 if updated else self.nonfinite_in_a_row + nonfinite

    def record(self) -> dict[str, int]:
        return dict(zip(("step", "skipped_steps"), self.values.tolist()))

    def restore(self, updates: int, skipped: int = 0) -> None:
        self.values[:], self.nonfinite_in_a_row = (updates, skipped), 0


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
            internals.write(self.values, self.spec.elements(self.start, self.stop))
        else:
            self.values.zero_()


class OptimizerState:
    def __init__(self, store: Store, options: Options, specs: Sequence[ParamSpec]) -> None:
        self.store = store
        self._options = options
        self.params: dict[ParamSpec, ParamState] = {}
        """Every parameter that has state, on this rank or on another."""
        self.batches: list[Batch] = []
        self.views = WritableViews()
        self.edits = EditWatch()
        self.counts = StepCounts()
        self.started = False
        """Whether a step was taken, or state was loaded. Until then, master weights follow the weights."""
        self.powers = np.empty((0, 2), np.float32)
        """By `ParamSpec.index`, beta1 and beta2 to the power of the next step's number, as in Paddle's AdamW."""
        self.count_steps_of(specs)
        self._stored: list[Batch] = []  # The batches before the long ones were cut. Each is one key of the store.
        self._allocated = 0
        self._following: list[Batch] = []

    def count_steps_of(self, specs: Sequence[ParamSpec]) -> None:
        """Makes room in `powers` for all of the optimizer's parameters. The new ones are at their first step."""
        new = np.array([self.betas(spec) for spec in specs[len(self.powers) :]], np.float32)
        self.powers = np.concatenate([self.powers, new.reshape(-1, 2)])

    def betas(self, spec: ParamSpec) -> tuple[float, float]:
        """Also its `powers`, until it has taken a step."""
        return self._options.adam_settings(spec.group)[:2]

    @property
    def is_allocated(self) -> bool:
        return self._allocated > 0

    def add(
        self, params: dict[ParamSpec, ParamState], slices: Sequence[ParamSlice], batch_key: dict[ParamSpec, Hashable]
    ) -> None:
        """Takes on more parameters, of which this rank owns `slices`. It allocates nothing."""
        stored = make_batches(slices, params, batch_key, self._options.max_elements)
        batches = [batch for each in stored for batch in each.cut(self._options.max_elements)]
        self.params |= params
        self.batches += batches
        self._stored += stored
        self._following += [batch for batch in batches if MASTER in batch.slots]

    def allocate(self) -> None:
        """Makes the state that is missing, and brings the master weights that still follow up to date."""
        if self._allocated < len(self._stored):
            self.store.add({batch: batch.sizes() for batch in self._stored[self._allocated :]})
            self._allocated = len(self._stored)
        # A master that was loaded in place rounds to its weight, and so is kept.
        for batch, state in self.lend(self._following):
            self.edits.take_in(batch, state)

    def start(self, *, loaded: bool = False) -> None:
        """From now on the masters lead. With `loaded`, they do so even where they do not round to their weights."""
        for batch in self._with_masters() if loaded else self._following:
            self.edits.remember_loaded(batch) if loaded else self.edits.remember(batch, batch.weights())
        self._following = []
        self.started = True

    def _with_masters(self) -> list[Batch]:
        return [batch for batch in self.batches if MASTER in batch.slots]

    def take_in_edits(self) -> None:
        """Brings the masters up to date with any edits to the weights. It waits for the device."""
        batches = self._with_masters() if self.started else []
        whole = [batch for batch in batches if not is_freed(batch)]
        changes = paddle.concat([self.edits.changed(b, b.weights()) for b in whole]).tolist() if whole else []
        unchanged = {batch for batch, changed in zip(whole, changes) if not changed}
        for batch, state in self.lend([batch for batch in batches if batch not in unchanged]):
            self.edits.take_in(batch, state)
            self.edits.remember(batch, None if is_freed(batch) else batch.weights())

    def has_values(self) -> bool:
        """Whether dropping the state would lose anything. Paddle's loader fills views of it without telling us."""
        if self.started or not self.views.ever_handed_out:
            return self.started
        self.views.take_in()
        return any(each.values.numpy().any() for each in self.resting_slices() if each.slot.name != MASTER)

    def lend(
        self, batches: Sequence[Batch], *, write: bool = True, returned: Callable[[Batch], None] = lambda _: None
    ) -> Generator[tuple[Batch, State], None, None]:
        """Each batch with its state on the device, in fp32. The caller must run it to its end, or close it.

        `returned` hears of each batch once its weights will not be read again.
        """
        with contextlib.closing(self.store.lend([batch.state_range for batch in batches], write=write)) as states:
            for number, stored in enumerate(states):
                batch, state = batches[number], batches[number].decode(stored)
                yield batch, state
                if write:
                    batch.encode(state, stored)
                returned(batch)

    def lent_slices(self, *, write: bool) -> Iterator[StateSlice]:
        """All the state, on the device and in fp32, a batch at a time. Each slice is valid until the next."""
        for batch, state in self.lend(self.batches, write=write):
            yield from self._slices(batch, state, lambda kind: kind.slots)
            if write and batch.has_compact_master:  # The weight is half of what was written.
                internals.scatter(state[MASTER], [each.weight() for each in batch.slices])

    def resting_slices(self) -> Iterator[StateSlice]:
        """Live views, as and where the store keeps them: one for each slot of each parameter that has a slice here."""
        for batch in self._stored:
            yield from self._slices(batch, self.store.home(batch), lambda kind: kind.stored)

    def lent_ranges(self) -> Iterator[tuple[ParamSpec, Slot, int, int]]:
        """What `lent_slices` will give, without the values."""
        for batch in self.batches:
            for owned in batch.slices:
                for slot in self.params[owned.spec].slots.values():
                    start, stop = _numbers(owned, slot)
                    if start < stop:
                        yield owned.spec, slot, start, stop

    def _slices(
        self, batch: Batch, state: State, slots: Callable[[ParamState], dict[str, Slot]]
    ) -> Iterator[StateSlice]:
        for owned, position in batch.positions():
            vectors = batch.state_of(state, position, owned.units)
            for name, slot in slots(self.params[owned.spec]).items():
                start, stop = _numbers(owned, slot)
                if start < stop:
                    yield StateSlice(owned.spec, slot, start, stop, internals.span(vectors[name], 0, stop - start))


def _numbers(owned: ParamSlice, slot: Slot) -> tuple[int, int]:
    """Where a slice's share of a slot starts and stops. A flat slice may end in padding, which is left out."""
    return owned.first * slot.unit_size, min(owned.last * slot.unit_size, math.prod(slot.shape))
