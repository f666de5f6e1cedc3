"""The plan of a step: which slices are read, updated and written together, and with what settings.

It holds no tensors, so it never keeps memory alive. It lasts until a parameter changes, or gains or loses its gradient.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory
from ..backends.base import AdamCoefficients, StateKernels
from ..core import bounds
from ..distributed.buckets import fill
from ..distributed.distributor import GradientRange, Gradients
from ..params.hyperparameters import BETA1, BETA2, COLUMNS, DECAY, MOMENTUM, RATE, Hyperparameters
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Rule, Segment, Settings
from ..state.batches import Batch
from ..state.encodings import MASTER
from ..state.manager import StateManager
from ..state.store import State, units_of

_JOIN_FOR_NORM_BELOW = 1 << 14  # Elements. For longer gradients, a copy costs more than a call for each.
BATCHES_IN_A_WAVE = 4  # More give the ranks more blocks to share out, and hold more directions at a time.
CLIPPED, UNCLIPPED, COPIES = range(3)
"""The sums of gradients' squares: with `need_clip`, without it, and of those that another rank counts."""


_BETA1_POWER, _BETA2_POWER, _SCALE_LABEL, _WIDTH = range(len(COLUMNS), len(COLUMNS) + 4)


class Joined:
    """Slices that are read and written as one flat vector."""

    def __init__(self, slices: Sequence[ParamSlice]) -> None:
        self.slices = slices
        self.units = sum(owned.units for owned in slices)
        self.key = (id(slices[0]), id(slices[-1]), len(slices))
        self.specs = [owned.spec for owned in slices]
        self._is_whole = all(owned.is_whole for owned in slices)
        self._memory_moves = any(spec.flat_slice or spec.state_slice or spec.owned_copy for spec in self.specs)
        self.is_padded = any(owned.padding for owned in slices)
        trailing_shapes = {tuple(spec.shape[1:]) if spec.shape else None for spec in self.specs}
        self.stacks = self._is_whole and len(slices) > 1 and len(trailing_shapes) == 1 and None not in trailing_shapes
        """Whether the tensors can be joined as they are. That saves making a view of each, which takes longer."""

    def weights(self) -> list[Tensor]:
        if self.stacks:
            return [spec.param for spec in self.specs]
        if self._memory_moves:
            return [owned.weight() for owned in self.slices]
        if self._is_whole:
            return [memory.flat(spec.param) for spec in self.specs]
        return [memory.span(memory.flat(owned.spec.param), *owned.elements) for owned in self.slices]

    def write(self, vector: Tensor, weights: list[Tensor], fused: StateKernels | None) -> None:
        if fused and len(weights) > 1:
            fused.scatter(vector.astype(weights[0].dtype), weights)
        elif vector is not weights[0]:
            if self.stacks:
                trailing = self.specs[0].shape[1:]
                vector = memory.shaped(vector, [vector.shape[0] // math.prod(trailing), *trailing])
            memory.scatter(vector, weights)
        for owned, weight in zip(self.slices, weights) if self.is_padded else ():
            owned.put_back(weight)


def _vector(tensors: list[Tensor]) -> Tensor:
    """Flat tensors, or ones that stack, end to end. A single one is not copied."""
    if len(tensors) == 1:
        return tensors[0]
    dtypes = [tensor.dtype for tensor in tensors]
    if dtypes.count(dtypes[0]) < len(dtypes):
        tensors = [memory.fp32(memory.flat(tensor)) for tensor in tensors]
    return memory.flat(paddle.concat(tensors))


def _join_small(batch: Batch, members: Sequence[tuple[ParamSlice, int]]) -> list[tuple[int, Joined]]:
    """Small neighbours are joined, so that they share each elementwise call. Each comes with its first position."""
    runs: list[tuple[int, list[ParamSlice]]] = []
    end = None
    for owned, position in members:
        small = owned.size < batch.rule.ortho.backend.join_below
        if not (small and position == end):
            runs.append((position, []))
        runs[-1][1].append(owned)
        end = position + owned.units if small else None
    return [(position, Joined(slices)) for position, slices in runs]


class GradientReader:
    """Reads one step's gradients. What the norm has joined is kept for the update, up to `room` elements."""

    def __init__(self, plan: StepPlan, by_spec: Gradients, room: int) -> None:
        self.plan = plan
        self.by_spec = by_spec
        self._room = room
        self._kept: dict[Hashable, Tensor] = {}

    def of(self, owned: ParamSlice) -> Tensor:
        """A flat view."""
        grad, (start, stop) = self.by_spec[owned.spec], owned.elements
        if isinstance(grad, GradientRange):
            return memory.span(grad.values, start - grad.start, stop - grad.start)
        return memory.flat(grad) if stop - start == owned.spec.size else memory.span(memory.flat(grad), start, stop)

    def read(self, joined: Joined, *, keep: bool = False) -> Tensor:
        if joined.key in self._kept:
            grad = self._kept.pop(joined.key)
        elif joined.stacks and not isinstance(self.by_spec[joined.specs[0]], GradientRange):
            grad = _vector([self.by_spec[spec] for spec in joined.specs])
        else:
            grad = _vector([self.of(owned) for owned in joined.slices])
        if keep and len(joined.slices) > 1 and grad.shape[0] <= self._room:
            self._kept[joined.key] = grad
            self._room -= grad.shape[0]
        return grad


class Run:
    """The slices of a batch that one call of its rule updates."""

    def __init__(self, batch: Batch, members: Sequence[tuple[ParamSlice, int]]) -> None:
        self.rule = batch.rule
        self.spec = members[0][0].spec
        self.first_index = [self.spec.index]
        self.cache: dict[Any, Any] = {}
        self._units = batch.units
        self._segments = _join_small(batch, members)

    @contextlib.contextmanager
    def open(
        self, state: State, gradient: Callable[[Joined], Tensor], *, write: bool = True
    ) -> Iterator[list[Segment]]:
        """Its arrays. On leaving, the parameters get what the rule did not write to them directly."""
        backend = self.rule.ortho.backend
        view, converts = backend.view, backend.converts and self.rule.blockwise
        segments, copies = [], []
        for position, joined in self._segments:
            own = dict(state) if joined.units == self._units else units_of(state, self._units, position, joined.units)
            weights = joined.weights()
            master = own.pop(MASTER) if MASTER in own else memory.fp32(_vector(weights))
            rounded = None
            if master is not weights[0] or joined.is_padded:
                if converts and len(weights) == 1 and not joined.is_padded:
                    rounded = view(weights[0])
                else:
                    copies.append((joined, master, weights))
            grad = gradient(joined) if converts else memory.fp32(gradient(joined))
            arrays = {slot: view(vector) for slot, vector in own.items()}
            segments.append(Segment(joined.slices, joined.units, view(grad), view(master), arrays, rounded))
        yield segments
        if write:
            for joined, master, weights in copies:
                joined.write(master, weights, backend.state_passes)


class BatchPlan:
    """The runs of one batch."""

    def __init__(self, batch: Batch, gradients: Gradients) -> None:
        self.batch = batch
        self.positions = list(batch.positions())
        self.members = [(owned, position) for owned, position in self.positions if owned.spec in gradients]
        spec = batch.slices[0].spec
        self.travels = bool(self.members and spec.state_slice and not spec.layout.callback)
        self._indices = np.array([owned.spec.index for owned, _ in self.members], int)
        self._all = [joined for _, joined in _join_small(batch, self.positions)]
        self._labels: bytes | None = None
        self._runs: list[Run] = []

    def weights(self) -> list[Tensor]:
        """All of the batch's, in flat vectors that are only to be read."""
        return [_vector(joined.weights()) for joined in self._all]

    def runs(self, table: SettingsTable) -> list[Run]:
        """One for a blockwise rule. Other rules take scalars, so they get one for each distinct setting."""
        if self.batch.rule.tensor_sums:
            labels = self._indices
        elif self.batch.rule.blockwise:
            labels = np.zeros_like(self._indices)
        else:
            labels = table.labels(self._indices)
        if labels.tobytes() != self._labels:
            by_label: dict[int, list[tuple[ParamSlice, int]]] = {}
            for label, member in zip(labels.tolist(), self.members):
                by_label.setdefault(label, []).append(member)
            self._labels = labels.tobytes()
            self._runs = [Run(self.batch, members) for members in by_label.values()]
        return self._runs


class StepPlan:
    """What follows from the set of parameters that have a gradient."""

    def __init__(self, state: StateManager, gradients: Gradients, norm_needed: bool) -> None:
        """If only the metrics want the norm, it joins gradients as the update does, to add no call for each tensor."""
        ownership = state.distributor.ownership
        self.specs = list(gradients)
        self.max_elements = state.options.max_elements
        self.batches = [BatchPlan(batch, gradients) for batch in state.batches]
        self.exchanges: dict[Any, Any] = {}
        self.slices = [owned for batch in self.batches for owned, _ in batch.members]
        self.hyperparameters = Hyperparameters(self.specs, state.options)
        self.indices = np.array([spec.index for spec in self.specs], int)
        self.need_clip = np.array([spec.need_clip for spec in self.specs], bool)
        self.means = np.array([ownership.mean(spec) for spec in self.specs])
        self.regularized = {spec: row for row, spec in enumerate(self.specs) if spec.regularizer}
        self.counted = np.array([spec.index for spec in self.specs if state.params[spec].rule.counts_steps], int)
        self.summed: dict[Rule, list[ParamSpec]] = {}
        """The parameters whose rule needs sums over the whole tensor."""
        for spec in self.specs:
            if (rule := state.params[spec].rule).tensor_sums:
                self.summed.setdefault(rule, []).append(spec)
        self.norm_terms: dict[tuple[int, float], list[Joined]] = {}
        """The gradients, by the sum that their squares go to, and by their factor for the mean over ranks."""
        join_below = _JOIN_FOR_NORM_BELOW if norm_needed else state.ortho.backend.join_below
        for batch in self.batches:
            together: dict[tuple[tuple[int, float], Hashable], list[ParamSlice]] = {}
            for owned, _ in batch.members:
                total = CLIPPED if owned.spec.need_clip else UNCLIPPED
                term = total if ownership.is_first_copy(owned.spec) else COPIES, ownership.mean(owned.spec)
                together.setdefault((term, None if owned.size < join_below else owned), []).append(owned)
            for (term, _), slices in together.items():
                self.norm_terms.setdefault(term, []).append(Joined(slices))

    def waves(self, also: Container[int]) -> list[list[BatchPlan]]:
        """The busy batches, in groups whose directions are exchanged together. The last group has none to exchange."""
        busy = self.busy(also)
        sliced = [plan for plan in busy if plan.travels]
        if not sliced:
            return [busy]
        sizes = [sum(owned.size for owned, _ in plan.members) for plan in sliced]
        waves: dict[int, list[BatchPlan]] = {}
        for number, plan in zip(fill(sizes, BATCHES_IN_A_WAVE * self.max_elements), sliced):
            waves.setdefault(number, []).append(plan)
        return [*waves.values(), [plan for plan in busy if not plan.travels]]

    def busy(self, also: Container[int]) -> list[BatchPlan]:
        """The batches that have a gradient, or a slice of a parameter whose index is in `also`."""
        return [
            batch
            for batch in self.batches
            if batch.members or any(owned.spec.index in also for owned, _ in batch.positions)
        ]


class SettingsTable:
    """One step's settings, with a row for each `ParamSpec.index`."""

    def __init__(self, state: StateManager, clipping: Any, rate: float, scheduled: Mapping[int, float]) -> None:
        self._plan: StepPlan = clipping.plan
        self._grad_scale = clipping.scale
        self._backend = state.ortho.backend
        indices = self._plan.indices
        self._rows = np.zeros((len(state.powers), _WIDTH))
        hyperparameters = self._plan.hyperparameters.read(rate, scheduled)
        self._rows[indices] = np.column_stack([hyperparameters, state.powers[indices], clipping.labels])
        if state.options.momentum_dtype != "float32":
            state.options.require_momentum_fits(self._rows[:, MOMENTUM].max(initial=0))
        for index in np.flatnonzero(~(np.abs(self._rows[:, RATE]) < bounds.NUMBER))[:1]:
            raise ValueError(
                f"The rate of {state.specs[index].name} is {self._rows[index, RATE]}. Nothing was updated. Check "
                "lr_ratio, and that parameter's own learning_rate."
            )

    def labels(self, indices: np.ndarray) -> np.ndarray:
        """Equal numbers for the parameters that have equal settings."""
        rows = self._rows[indices]
        if (rows == rows[:1]).all():
            return np.zeros_like(indices)
        return np.unique(rows, axis=0, return_inverse=True)[1].ravel()

    def of(self, indices: Any) -> Settings:
        """For blocks of these parameters. A setting on which they all agree stays a scalar."""
        rows = self._rows[indices]
        first, agreed = rows[0].tolist(), (rows == rows[0]).all(0).tolist()

        def setting(column: int) -> Any:
            return first[column] if agreed[column] else self._backend.per_block(rows[:, column])

        rate, decay = setting(RATE), setting(DECAY)
        adam = AdamCoefficients(*first[BETA1 : _BETA2_POWER + 1])
        grad_scale = self._grad_scale(indices[:1] if agreed[_SCALE_LABEL] else indices)
        return Settings(rate, decay, 1 - rate * decay, setting(MOMENTUM), adam, grad_scale)

    def set_rate_and_decay(self, spec: ParamSpec, values: tuple[float, float]) -> None:
        self._rows[spec.index, [RATE, DECAY]] = values

    def advance_powers(self, powers: np.ndarray) -> None:
        counted = self._plan.counted
        powers[counted] *= self._rows[counted, BETA1 : BETA2 + 1].astype(np.float32)
