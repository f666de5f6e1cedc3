"""AdamW, for the parameters that are not hidden weight matrices; also with cautious decay, and with Hyperball."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..backends.base import TINY, Array, Operands
from ..params.specs import ParamSpec
from .base import Rule, Settings, Slot, Work
from .muon import with_cautious_decay


class AdamWRule(Rule):
    counts_steps = True

    def applies_to(self, spec: ParamSpec) -> bool:
        return True

    def slots(self, spec: ParamSpec) -> list[Slot]:
        return [Slot.like(spec, name) for name in self._moments]

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("moment1", "moment2", "moment2_max")[: 2 + self.options.amsgrad]

    def update(self, work: Work) -> None:
        settings, limit, jobs = work.settings, 8 * self.ortho.backend.job_elements, []
        for segment in work.segments:
            arrays = (segment.grad, segment.weight, *(segment.state[name] for name in self._moments))
            for start in range(0, segment.units, limit):
                jobs.append(Operands(*(x if segment.units <= limit else x[start : start + limit] for x in arrays)))
        self.ortho.backend.run(lambda job: self._step(job, settings), jobs)
        if work.sample:
            adam = settings.adam
            for segment in work.segments:
                root = (segment.state[self._moments[-1]] * (1 / (1 - adam.beta2_pow))) ** 0.5
                first = segment.state["moment1"] * (1 / (1 - adam.beta1_pow))
                work.sample.add_update(segment, first / (root + adam.epsilon))

    def _step(self, operands: Operands, settings: Settings) -> None:
        self._adamw(operands, settings, settings.keep, settings.rate)

    def _adamw(self, operands: Operands, settings: Settings, keep: float, rate: float) -> None:
        self.ortho.backend.adamw(operands, settings.adam, keep, rate, settings.grad_scale)

    def _direction(self, operands: Operands, settings: Settings) -> Array:
        """Advances the moments. A step of rate -1 from zero leaves the direction itself in the weight."""
        direction = operands.weight * 0
        self._adamw(replace(operands, weight=direction), settings, 1.0, -1.0)
        return direction


class CautiousAdamWRule(AdamWRule):
    def applies_to(self, spec: ParamSpec) -> bool:
        return self.options.weight_decay_mode == "cautious"

    def _step(self, operands: Operands, settings: Settings) -> None:
        if not settings.decay:
            super()._step(operands, settings)
            return
        update = with_cautious_decay(self, self._direction(operands, settings), operands.weight, settings)
        operands.weight[...] = operands.weight - update * settings.rate


class HyperballAdamWRule(AdamWRule):
    """W = R unit(W - rate R unit(U)) is a plain AdamW step, with a rate and decay made from W.W, W.U and U.U."""

    tensor_sums = 4

    def applies_to(self, spec: ParamSpec) -> bool:
        return spec.choice.hyperball

    def partial_sums(self, work: Work) -> list[Array]:
        (segment,) = work.segments
        copies = Operands(segment.grad, segment.weight, *(segment.state[name] * 1 for name in self._moments))
        w, u = segment.weight, self._direction(copies, work.settings)
        return [
            self.ortho.backend.sum(self.ortho.backend.cast(x, "float64"), (0,))
            for x in (w * w, w * u, u * u, abs(segment.grad))
        ]

    def rate_and_decay(self, settings: Settings, sums: Sequence[float]) -> tuple[float, float]:
        ww, wu, uu, gradient = sums
        rate = settings.rate * math.sqrt(ww / uu) if uu and gradient else 0.0
        if rate == 0:
            return 0.0, 0.0
        keep = math.sqrt(ww / max(ww - 2 * rate * wu + rate * rate * uu, TINY))
        return keep * rate, (1 - keep) / (keep * rate)
