"""The plan of a step: which slices are read, updated and written together, and with what settings.

It holds no tensors, so it never keeps memory alive. It lasts until a parameter changes, or gains or loses its gradient.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..backends.base import AdamCoefficients, Backend
from ..distributed.placement import Gradients, Placement, Stretch
from ..options import Options
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Segment, Settings
from ..state.batches import Batch
from ..state.encodings import MASTER
from ..state.store import State

_JOIN_FOR_NORM_BELOW = 1 << 14  # Elements. For longer gradients, a copy costs more than a call for each.
CLIPPED, UNCLIPPED, COPIES = range(3)
"""The sums of gradients' squares: with `need_clip`, without it, and of those that another rank counts."""


class Joined:
    """Slices that are read and written as one flat vector."""

    def __init__(self, slices: Sequence[ParamSlice]) -> None:
        self.slices = slices
        self.units = sum(each.units for each in slices)
        self.key = (slices[0], slices[-1], len(slices))
        self._specs = [each.spec for each in slices]
        self._memory_moves = any(spec.flat_slice or spec.owned_copy for spec in self._specs)
        # For each slice, the elements that it covers. None if it is the whole parameter.
        self._ranges = [None if each.is_whole else each.elements for each in slices]
        whole = not any(self._ranges) and all(spec.shape for spec in self._specs)
        self._concatenable = whole and len(slices) > 1 and len({tuple(spec.shape[1:]) for spec in self._specs}) == 1

    def gradient(self, grads: Gradients) -> Tensor:
        if self._concatenable and not isinstance(grads[self._specs[0]], Stretch):
            return internals.flat(_concatenate([grads[spec] for spec in self._specs]))
        return _concatenate(self.gradients(grads))

    def gradients(self, grads: Gradients) -> list[Tensor]:
        found = (grads[spec] for spec in self._specs)
        stretches = (grad if isinstance(grad, Stretch) else Stretch(internals.flat(grad), 0) for grad in found)
        return [each.part(*part) if part else each.values for each, part in zip(stretches, self._ranges)]

    def weights(self) -> list[Tensor]:
        """Flat views of the weights: one for each stretch of slices that lie end to end in a buffer."""
        if self._memory_moves:
            return [each.weight() for each in self.slices]
        return [internals.memory_from(param, start, length) for param, start, length in self._stretches]

    @functools.cached_property
    def _stretches(self) -> list[tuple[Tensor, int, int]]:
        stretches: list[tuple[Tensor, int, int]] = []
        end = None
        for each in self.slices:
            param, (start, stop) = each.spec.param, each.elements
            if internals.address(param, start) == end and internals.share_memory(param, stretches[-1][0]):
                first, offset, length = stretches.pop()
                stretches.append((first, offset, length + stop - start))
            else:
                stretches.append((param, start, stop - start))
            end = internals.address(param, stop)
        return stretches


class GradientReader:
    """Reads one step's gradients. What the norm has joined is kept for the update, up to `room` elements."""

    def __init__(self, grads: Gradients, room: int) -> None:
        self.grads, self._room = grads, room
        self._kept: dict[Hashable, Tensor] = {}

    def read(self, joined: Joined, *, keep: bool = False) -> Tensor:
        grad = self._kept.pop(joined.key) if joined.key in self._kept else joined.gradient(self.grads)
        if keep and len(joined.slices) > 1 and grad.shape[0] <= self._room:
            self._kept[joined.key], self._room = grad, self._room - grad.shape[0]
        return grad


def _concatenate(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    dtypes = [tensor.dtype for tensor in tensors]
    if dtypes.count(dtypes[0]) < len(dtypes):
        tensors = [internals.fp32(internals.flat(tensor)) for tensor in tensors]
    return paddle.concat(tensors)


class Run:
    """The slices of a batch that one call of its rule updates."""

    def __init__(self, batch: Batch, members: Sequence[tuple[ParamSlice, int]]) -> None:
        self.spec = members[0][0].spec
        self.cache: dict[Any, Any] = {}
        self._batch = batch
        # Small neighbours are joined, so that they share each elementwise call.
        stretches: list[tuple[int, list[ParamSlice]]] = []
        end = None
        for each, position in members:
            small = each.size < batch.rule.backend.join_below
            if not (small and position == end):
                stretches.append((position, []))
            stretches[-1][1].append(each)
            end = position + each.units if small else None
        self._segments = [(position, Joined(slices)) for position, slices in stretches]

    @contextlib.contextmanager
    def open(
        self, state: State, gradient: Callable[[Joined], Tensor], *, write: bool = True
    ) -> Iterator[list[Segment]]:
        """Its arrays. On leaving, the parameters get what the rule did not write to them directly."""
        rule, segments, copies = self._batch.rule, [], []
        view, converts = rule.backend.view, rule.backend.converts and rule.blockwise
        for position, joined in self._segments:
            own = (
                dict(state)
                if joined.units == self._batch.units
                else self._batch.state_of(state, position, joined.units)
            )
            targets, grad = joined.weights(), gradient(joined)
            weight = own.pop(MASTER) if MASTER in own else internals.fp32(_concatenate(targets))
            rounded = view(targets[0]) if converts and len(targets) == 1 and weight is not targets[0] else None
            grad, arrays = grad if converts else internals.fp32(grad), {slot: view(x) for slot, x in own.items()}
            segments.append(Segment(joined.slices, joined.units, view(grad), view(weight), arrays, rounded))
            if weight is not targets[0] and rounded is None:
                copies.append((weight, targets))
        yield segments
        for weight, targets in copies if write else ():
            internals.scatter(weight, targets)


class BatchPlan:
    """The runs of one batch."""

    def __init__(self, batch: Batch, grads: Gradients) -> None:
        self.batch = batch
        self.members = [(each, position) for each, position in batch.positions() if each.spec in grads]
        self._indices = np.array([each.spec.index for each, _ in self.members], int)
        self.half_weights = Joined(batch.slices).weights if MASTER in batch.slots else None
        """If the batch has master weights, a function that gives the weights that they stand for."""
        self._labels: bytes | None = None
        self._runs: list[Run] = []

    def runs(self, table: SettingsTable) -> list[Run]:
        """One for a blockwise rule. Other rules take scalars, so they get one for each distinct setting."""
        rule = self.batch.rule
        if rule.tensor_sums:
            labels = self._indices
        else:
            labels = 0 * self._indices if rule.blockwise else table.labels(self._indices)
        if labels.tobytes() != self._labels:
            by_label: dict[int, list[tuple[ParamSlice, int]]] = {}
            for label, member in zip(labels.tolist(), self.members):
                by_label.setdefault(label, []).append(member)
            self._labels, self._runs = labels.tobytes(), [Run(self.batch, each) for each in by_label.values()]
        return self._runs


class StepPlan:
    """What follows from the set of parameters that have a gradient."""

    def __init__(self, batches: Sequence[Batch], grads: Gradients, placement: Placement, norm_needed: bool) -> None:
        """If only the metrics want the norm, it joins gradients as the update does, to add no call for each tensor."""
        self.specs = list(grads)
        self.batches = [BatchPlan(batch, grads) for batch in batches]
        self.hyperparameters = Hyperparameters(self.specs)
        self.indices = np.array([spec.index for spec in self.specs], int)
        self.need_clip = np.array([spec.need_clip for spec in self.specs], bool)
        self.regularized = {spec: row for row, spec in enumerate(self.specs) if spec.regularizer}
        self.means = np.array([placement.mean(spec) for spec in self.specs])
        self.slices = [each for plan in self.batches for each, _ in plan.members]
        self.norm_terms: dict[tuple[int, float], list[Joined]] = {}
        """The gradients, by the sum that their squares go to, and by their factor for the mean over ranks."""
        for plan in self.batches:
            join_below = _JOIN_FOR_NORM_BELOW if norm_needed else plan.batch.rule.backend.join_below
            together: dict[tuple[tuple[int, float], Hashable], list[ParamSlice]] = {}
            for each, _ in plan.members:
                total = CLIPPED if each.spec.need_clip else UNCLIPPED
                term = (total if placement.is_first_copy(each.spec) else COPIES, placement.mean(each.spec))
                together.setdefault((term, None if each.size < join_below else each), []).append(each)
            for (term, _), slices in together.items():
                self.norm_terms.setdefault(term, []).append(Joined(slices))

    def busy(self, also: Container[ParamSpec]) -> list[BatchPlan]:
        """The batches that have a gradient, or a slice of one of `also`."""
        return [each for each in self.batches if each.members or any(s.spec in also for s in each.batch.slices)]


class Hyperparameters:
    """Reads some parameters' rates, decays and momenta. As in Paddle, groups and callbacks may change at any step."""

    def __init__(self, specs: Sequence[ParamSpec]) -> None:
        self._params = [spec.param for spec in specs]
        members: dict[tuple[int, bool], list[int]] = {}
        for row, spec in enumerate(specs):
            members.setdefault((id(spec.group), spec.is_muon), []).append(row)
        self._groups = [(specs[rows[0]].group, is_muon, np.array(rows)) for (_, is_muon), rows in members.items()]

    def read(self, options: Options, lr: float, scheduled: Mapping[int, float] | None = None) -> np.ndarray:
        """A row of (rate, decay, momentum, beta1, beta2, epsilon) for each parameter.

        `scheduled` is from `Options.scheduled_values`. Without it, a function of the step reads as -1.
        """
        params, table = self._params, np.zeros((len(self._params), 6))

        def value(setting: Any) -> float:
            return setting if not callable(setting) else scheduled[id(setting)] if scheduled else -1.0

        for group, is_muon, rows in self._groups:
            own_decay = None if is_muon else options.adam_weight_decay
            table[rows] = (
                lr * group.get("learning_rate", 1.0) * (1.0 if is_muon else options.adam_lr_ratio),
                value(group.get("weight_decay", options.weight_decay if own_decay is None else own_decay)),
                value(group.get("momentum", options.momentum)) if is_muon else 0.0,
                *((0.0, 0.0, 0.0) if is_muon else options.adam_settings(group)),
            )
        table[:, 0] *= [(getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0) for param in params]
        if options.lr_ratio:
            table[:, 0] *= [float(options.lr_ratio(param)) for param in params]
        if options.apply_decay_param_fun:
            table[:, 1] *= [bool(options.apply_decay_param_fun(param.name)) for param in params]
        return table


class SettingsTable:
    """One step's settings, with a row for each `ParamSpec.index`."""

    def __init__(
        self,
        plan: StepPlan,
        hyperparameters: np.ndarray,
        powers: np.ndarray,
        grad_scale: Callable[[np.ndarray], Tensor | None],
        scale_labels: np.ndarray,
        backend: Backend,
    ) -> None:
        """`grad_scale` is the same for parameters that have the same `scale_labels`."""
        self._rows = np.zeros((len(powers), 9))
        self._rows[plan.indices] = np.column_stack([hyperparameters, powers[plan.indices], scale_labels])
        self._grad_scale, self._backend = grad_scale, backend

    def labels(self, indices: np.ndarray) -> np.ndarray:
        """Equal numbers for the parameters that have equal settings."""
        rows = self._rows[indices]
        return 0 * indices if (rows == rows[:1]).all() else np.unique(rows, axis=0, return_inverse=True)[1].ravel()

    def of(self, indices: np.ndarray) -> Settings:
        """For blocks of these parameters. A setting on which they all agree stays a scalar."""
        rows = self._rows[indices]
        first, agreed = rows[0].tolist(), (rows == rows[0]).all(0).tolist()
        rate, decay, momentum = (first[i] if agreed[i] else self._backend.per_block(rows[:, i]) for i in range(3))
        grad_scale = self._grad_scale(indices[:1] if agreed[8] else indices)
        return Settings(rate, decay, 1 - rate * decay, momentum, AdamCoefficients(*first[3:8]), grad_scale)

    def betas(self, indices: np.ndarray) -> np.ndarray:
        return self._rows[indices, 3:5].astype(np.float32)

    def set_rate_and_decay(self, spec: ParamSpec, values: tuple[float, float]) -> None:
        self._rows[spec.index, :2] = values
