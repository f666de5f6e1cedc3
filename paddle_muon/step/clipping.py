"""Between the reduction and the update: whether all ranks agree to step, and how the gradients are clipped."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.regularizer import L1Decay

from .. import internals
from ..backends.base import Backend
from ..distributed.placement import Gradients, Placement
from ..params.specs import ParamSlice, ParamSpec
from .plan import CLIPPED, COPIES, UNCLIPPED, GradientReader, Joined, StepPlan

Verdict = Literal["step", "overflow", "nonfinite"]

_KNOWN_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue)
_SHRINK = 2.0**-80  # Brings the square of any finite fp32 number, and a long sum of them, into range.
_OVERFLOWS = COPIES + 1


def is_custom(clip: Any) -> bool:
    known = (internals.clips_as(clip, kind) for kind in _KNOWN_CLIPS)
    return clip is not None and not any(known)


class FiniteCheck:
    """Sums the gradients' squares over all ranks, in one collective. That gives the global norm too."""

    def __init__(
        self, plan: StepPlan, grads: GradientReader, placement: Placement, backend: Backend, clip: Any
    ) -> None:
        self._plan, self._grads, self._placement, self._backend = plan, grads, placement, backend
        self._wants_norm = internals.clips_as(clip, nn.ClipGradByGlobalNorm)
        self.norm: Tensor | None = None
        """What a global clip divides by. Only that asks for it."""
        self.total_norm: Callable[[], float] = lambda: math.nan
        """Gives the norm of all the gradients. If the step read nothing from the device, calling it does."""
        self.also_read: list[float] = []

    def verdict(self, check: bool, overflow: Any, also_read: Sequence[Tensor] = ()) -> Verdict:
        """The same on every rank. `overflow` is a scaler's `found_inf`, or None.

        With `check`, this rank's one-element tensors `also_read` share the step's one wait for the device.
        """
        sums = self._sums(check, overflow, 1.0)
        if self._wants_norm:
            self.norm = internals.span(sums, CLIPPED, CLIPPED + 1).sqrt()
        if not check and overflow is None:
            self.total_norm = lambda: _total_norm(sums.tolist(), 1.0)
            return "step"
        read = (paddle.concat([sums, *also_read]) if also_read else sums).tolist()
        squares, overflows, self.also_read = read[:_OVERFLOWS], read[_OVERFLOWS], read[_OVERFLOWS + 1 :]
        self.total_norm = functools.partial(_total_norm, squares, 1.0)
        if overflows:
            return "overflow"
        if check and not math.isfinite(sum(squares)):
            # Huge gradients overflow their squares too. Tell them from real infinities.
            sums = self._sums(check, None, _SHRINK)
            shrunk = sums.tolist()
            if not math.isfinite(sum(shrunk)):
                return "nonfinite"
            self.total_norm = functools.partial(_total_norm, shrunk, _SHRINK)
            if self._wants_norm and not math.isfinite(squares[CLIPPED]):
                self.norm = internals.span(sums, CLIPPED, CLIPPED + 1).sqrt() * (1 / _SHRINK)
        return "step"

    def nonfinite_names(self) -> list[str]:
        """The parameters whose slices on this rank have an infinity or a NaN."""
        slices = self._plan.slices
        bad = (each.spec for each in slices if not math.isfinite(self._squares([Joined([each])], _SHRINK).item()))
        return list(dict.fromkeys(spec.name for spec in bad))

    def _squares(self, terms: Iterable[Joined], shrink: float) -> Tensor:
        grads = (self._grads.read(joined, keep=True) for joined in terms)
        return self._backend.squared_norm(grad if shrink == 1 else internals.fp32(grad) * shrink for grad in grads)

    def _sums(self, check: bool, overflow: Any, shrink: float) -> Tensor:
        """The plan's three sums of squares, and scalers' overflows."""
        sums = [paddle.zeros([1], "float32")] * (_OVERFLOWS + 1)
        for (index, mean), terms in self._plan.norm_terms.items():
            if index != COPIES or check:
                sums[index] = sums[index] + self._squares(terms, shrink) * mean**2
        if isinstance(overflow, Tensor):  # The scaler made it on what was then the default device.
            overflow = internals.fp32(internals.moved(internals.local(overflow), sums[_OVERFLOWS].place)).reshape([1])
        if overflow is not None:
            sums[_OVERFLOWS] = sums[_OVERFLOWS] + overflow
        return self._placement.sum_over_world(paddle.concat(sums))


def _total_norm(sums: Sequence[float], shrink: float) -> float:
    return math.sqrt(sums[CLIPPED] + sums[UNCLIPPED]) / shrink


def apply_custom_clip(clip: Any, grads: Gradients) -> Gradients:
    new = {id(param): grad for param, grad in clip([(spec.param, grad) for spec, grad in grads.items()])}
    kept = {spec: new[id(spec.param)] for spec in grads if new.get(id(spec.param)) is not None}
    return {spec: spec.fit_gradient(grad) for spec, grad in kept.items()}


class Clipping:
    """Turns the reduced gradients into the ones to step with. The caller's tensors are left as they are.

    A clip by norm, and the mean over ranks, become one factor for each parameter, which the rule's first pass applies.
    As in Paddle's optimizers, a parameter's own regularizer is added after the clip. So its factor is applied here.
    """

    def __init__(
        self,
        plan: StepPlan,
        grads: GradientReader,
        placement: Placement,
        backend: Backend,
        clip: Any,
        norm: Tensor | None,
    ) -> None:
        self._grads, self._clip, self._placement = grads, clip, placement
        self._by_value = internals.clips_as(clip, nn.ClipGradByValue)
        self._by_tensor = internals.clips_as(clip, nn.ClipGradByNorm)
        if self._by_tensor:
            norm = self._tensor_norms(plan, backend)
        self._factors: Any = None if norm is None else _clip_factor(norm, clip.clip_norm)
        self._row = np.zeros(plan.indices.max(initial=0) + 1, int)
        self._row[plan.indices] = np.arange(len(plan.indices))
        self._clipped, self._means = plan.need_clip & (norm is not None), plan.means
        self._scalars: dict[float, Tensor | None] = {}
        self._regularized = {spec: self._scalar(row) for spec, row in plan.regularized.items()}
        if rows := list(plan.regularized.values()):
            self._means = self._means.copy()
            self._clipped[rows], self._means[rows] = False, 1.0
        self.labels = np.where(self._clipped, 2.0 + plan.indices if self._by_tensor else -self._means, self._means)
        """For each of the plan's parameters. Those with equal labels have the same scale."""

    def gradient(self, joined: Joined) -> Tensor:
        """It is still to be multiplied by its `scale`."""
        if not (self._by_value or (self._regularized and any(s.spec in self._regularized for s in joined.slices))):
            return self._grads.read(joined)
        return internals.joined(list(map(self._changed, joined.slices, joined.gradients(self._grads.grads))))

    def _changed(self, owned: ParamSlice, grad: Tensor) -> Tensor:
        spec, grad = owned.spec, internals.fp32(grad)
        if self._by_value and spec.need_clip:
            mean = self._placement.mean(spec)
            grad = grad.clip(self._clip.min / mean, self._clip.max / mean)
        if spec not in self._regularized:
            return grad
        weight, scale, regularizer = internals.fp32(owned.weight()), self._regularized[spec], spec.param.regularizer
        term = (weight.sign() if isinstance(regularizer, L1Decay) else weight) * internals.coefficient(regularizer)
        return term.add_(grad if scale is None else grad * scale)

    def scale(self, indices: np.ndarray) -> Tensor | None:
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
        factor = internals.span(self._factors, row, row + 1) if self._by_tensor else self._factors
        return factor if mean == 1 else factor * mean

    def _tensor_norms(self, plan: StepPlan, backend: Backend) -> Tensor | None:
        if not plan.specs:
            return None
        squares: dict[ParamSpec, Tensor] = {}
        for each in plan.slices:
            own = backend.squared_norm([self._grads.read(Joined([each]))])
            squares[each.spec] = squares[each.spec] + own if each.spec in squares else own
        totals = self._placement.totals(plan.specs, squares, 1, "float32")
        return paddle.concat([totals[spec] for spec in plan.specs]).sqrt() * paddle.assign(
            plan.means.astype(np.float32)
        )


def _clip_factor(norm: Tensor, clip_norm: float) -> Tensor:
    limit = paddle.full([1], clip_norm, "float32")
    return limit / paddle.maximum(norm, limit) if math.isfinite(clip_norm) else paddle.ones_like(norm)
