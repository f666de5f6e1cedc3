"""Between the reduction and the update: whether all ranks agree to step, and how the gradients are clipped."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.regularizer import L1Decay

from .._paddle import memory, optimizers
from ..params.specs import ParamSlice, ParamSpec
from ..state.batches import Batch
from ..state.encodings import MASTER
from ..state.manager import StateManager
from .plan import CLIPPED, COPIES, UNCLIPPED, GradientReader, Joined

_SHRINK = 2.0**-80  # Brings the square of any finite fp32 number, and a long sum of them, into range.
_OVERFLOWS = COPIES + 1


class FiniteCheck:
    """Sums the gradients' squares over all ranks, in one collective. That gives the global norm too.

    It waits for the device, so it also reads which half-precision weights were edited.
    """

    def __init__(
        self, state: StateManager, gradients: GradientReader, clip: Any, overflow: Any, also_busy: Container[int]
    ) -> None:
        self.result: Literal["finite", "overflow", "nonfinite"] = "finite"
        """The same on every rank. An overflow is one that a scaler has found."""
        self.culprits: list[str] = []
        """The parameters whose slices on this rank have an infinity or a NaN."""
        self.unedited: set[Batch] = set()
        self._checks = state.options.on_nonfinite != "ignore"
        self._shrink = 1.0
        self._sums: Any = _sums(state, gradients, self._checks, overflow, 1.0)
        wants_norm = optimizers.clips_as(clip, nn.ClipGradByGlobalNorm)
        self.norm = _clipped_norm(self._sums) if wants_norm else None
        """What a global clip divides by. It stays on the device."""
        if not self._checks and overflow is None:
            return
        busy = gradients.plan.busy(also_busy) if self._checks else []
        changes = {p.batch: state.edits.changed(p.batch, p.weights()) for p in busy if MASTER in p.batch.slots}
        read = memory.joined([self._sums, *changes.values()]).tolist()
        self._sums, changed = np.array(read[:_OVERFLOWS]), read[_OVERFLOWS + 1 :]
        if read[_OVERFLOWS]:
            self.result = "overflow"
        elif self._checks and not np.isfinite(self._sums).all():
            self._look_closer(state, gradients)
        if self.result == "finite":
            self.unedited = {batch for batch, edited in zip(changes, changed) if not edited}
            state.edits.count(batch for batch in changes if batch not in self.unedited)

    def _look_closer(self, state: StateManager, gradients: GradientReader) -> None:
        """Huge gradients overflow their squares too. This tells them from real infinities."""
        sums = _sums(state, gradients, True, None, _SHRINK)
        shrunk = np.array(sums.tolist())
        if np.isfinite(shrunk).all():
            if self.norm is not None and not math.isfinite(self._sums[CLIPPED]):
                self.norm = _clipped_norm(sums) * (1 / _SHRINK)
            self._sums, self._shrink = shrunk, _SHRINK
            return
        self.result = "nonfinite"
        for owned in gradients.plan.slices:
            squares = _squares(state, gradients, [Joined([owned])], _SHRINK).item()
            if not math.isfinite(squares) and owned.spec.name not in self.culprits:
                self.culprits.append(owned.spec.name)

    def total_norm(self) -> float:
        """Of all the gradients. If the step read nothing from the device, this does."""
        sums = self._sums.tolist()
        return math.sqrt(sums[CLIPPED] + sums[UNCLIPPED]) / self._shrink


def _clipped_norm(sums: Tensor) -> Tensor:
    return memory.span(sums, CLIPPED, CLIPPED + 1).sqrt()


def _squares(state: StateManager, gradients: GradientReader, terms: Iterable[Joined], shrink: float) -> Tensor:
    grads = (gradients.read(joined, keep=True) for joined in terms)
    return state.ortho.backend.squared_norm(grad if shrink == 1 else memory.fp32(grad) * shrink for grad in grads)


def _sums(state: StateManager, gradients: GradientReader, with_copies: bool, overflow: Any, shrink: float) -> Tensor:
    """The plan's three sums of squares, and scalers' overflows, over all ranks."""
    sums = [paddle.zeros([1], "float32")] * (_OVERFLOWS + 1)
    for (index, mean), terms in gradients.plan.norm_terms.items():
        if index != COPIES or with_copies:
            sums[index] = sums[index] + _squares(state, gradients, terms, shrink) * mean**2
    if isinstance(overflow, Tensor):  # The scaler made it on what was then the default device.
        overflow = memory.fp32(state.device.fetch(memory.local(overflow))).reshape([1])
    if overflow is not None:
        sums[_OVERFLOWS] = sums[_OVERFLOWS] + overflow
    vector, world = paddle.concat(sums), state.topology.world
    if world.size > 1:
        world.all_reduce(vector).wait()
    return vector


class Clipping:
    """Turns the reduced gradients into the ones to step with. The caller's tensors are left as they are.

    A clip by norm, and the mean over ranks, become one factor for each parameter, which the rule's first pass applies.
    As in Paddle's optimizers, a parameter's own regularizer is added after the clip. So its factor is applied here.
    """

    def __init__(self, state: StateManager, gradients: GradientReader, clip: Any, norm: Tensor | None) -> None:
        self.plan = plan = gradients.plan
        self._gradients = gradients
        self._clip = clip
        self._by_value = optimizers.clips_as(clip, nn.ClipGradByValue)
        self._by_tensor = optimizers.clips_as(clip, nn.ClipGradByNorm)
        if self._by_tensor and plan.specs:
            norm = self._tensor_norms(state)
        self._factors: Any = None if norm is None else _clip_factor(norm, clip.clip_norm)
        self._row = np.zeros(plan.indices.max(initial=0) + 1, int)
        self._row[plan.indices] = np.arange(len(plan.indices))
        self._clipped = plan.need_clip & (norm is not None)
        self._means = plan.means.copy()
        self._scalars: dict[float, Tensor | None] = {}
        self._regularized = {spec: self._scalar(row) for spec, row in plan.regularized.items()}
        for row in plan.regularized.values():
            self._clipped[row], self._means[row] = False, 1.0
        clipped_labels = 2.0 + plan.indices if self._by_tensor else -self._means
        self.labels = np.where(self._clipped, clipped_labels, self._means)
        """For each of the plan's parameters. Those with equal labels have the same scale."""

    def gradient(self, joined: Joined) -> Tensor:
        """It is still to be multiplied by its `scale`."""
        if self._by_value or (self._regularized and not self._regularized.keys().isdisjoint(joined.specs)):
            return memory.joined([self._changed(owned) for owned in joined.slices])
        return self._gradients.read(joined)

    def _changed(self, owned: ParamSlice) -> Tensor:
        spec, grad = owned.spec, memory.fp32(self._gradients.of(owned))
        if self._by_value and spec.need_clip:
            mean = float(self.plan.means[self._row[spec.index]])
            grad = grad.clip(self._clip.min / mean, self._clip.max / mean)
        if spec not in self._regularized:
            return grad
        weight, scale, regularizer = memory.fp32(owned.weight()), self._regularized[spec], spec.param.regularizer
        term = (weight.sign() if isinstance(regularizer, L1Decay) else weight) * optimizers.coefficient(regularizer)
        return term.add_(grad if scale is None else grad * scale)

    def scale(self, indices: Any) -> Tensor | None:
        """For one parameter, None or a tensor of [1]. For several, a tensor of [len(indices), 1, 1]."""
        rows = self._row[indices]
        if len(rows) == 1:
            label = self.labels[rows[0]]
            if label not in self._scalars:
                self._scalars[label] = self._scalar(int(rows[0]))
            return self._scalars[label]
        scales = paddle.assign(self._means[rows].astype(np.float32))
        if self._factors is not None:
            factors = paddle.gather(self._factors, paddle.assign(rows.astype(np.int32) * self._by_tensor))
            scales = paddle.where(paddle.assign(self._clipped[rows]), factors * scales, scales)
        return scales.reshape([-1, 1, 1])

    def _scalar(self, row: int) -> Tensor | None:
        mean = float(self._means[row])
        if not self._clipped[row]:
            return None if mean == 1 else paddle.full([1], mean, "float32")
        factor = memory.span(self._factors, row, row + 1) if self._by_tensor else self._factors
        return factor if mean == 1 else factor * mean

    def _tensor_norms(self, state: StateManager) -> Tensor:
        plan = self.plan
        squares: dict[ParamSpec, Tensor] = {}
        for owned in plan.slices:
            own = state.ortho.backend.squared_norm([self._gradients.of(owned)])
            squares[owned.spec] = squares[owned.spec] + own if owned.spec in squares else own
        totals = state.distributor.ownership.totals(plan.specs, squares, 1, "float32")
        norms = paddle.concat([totals[spec] for spec in plan.specs]).sqrt()
        return norms * paddle.assign(plan.means.astype(np.float32))


def _clip_factor(norm: Tensor, clip_norm: float) -> Tensor:
    limit = paddle.full([1], clip_norm, "float32")
    return limit / paddle.maximum(norm, limit) if math.isfinite(clip_norm) else paddle.ones_like(norm)
