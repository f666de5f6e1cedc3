"""Newton-Schulz coefficient schedules. A step (a, b, c) maps each singular value s to a s + b s^3 + c s^5."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core import bounds
from ..core.validation import require_choice, require_count

Step = tuple[float, float, float]

_SIMPLE: Step = (3.4445, -4.7750, 2.0315)

# name: (steps by default, table)
PRESETS: dict[str, tuple[int, tuple[Step, ...]]] = {
    # Keller Jordan's Muon.
    "simple": (5, (_SIMPLE,)),
    # You Jiacheng.
    "quintic": (
        5,
        (
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ),
    ),
    # arXiv 2505.16932, with its safety factor of 1.01.
    "polar_express": (
        5,
        (
            (8.2051, -22.9019, 16.4607),
            (4.0664, -2.8612, 0.5184),
            (3.9096, -2.8234, 0.5250),
            (3.2856, -2.4153, 0.4853),
            (2.2779, -1.6198, 0.3985),
            (1.8726, -1.2307, 0.3585),
            (1.8564, -1.2132, 0.3568),
            (1.875, -1.25, 0.375),
        ),
    ),
    # thib-s/flash-newton-schulz, the corrected table. It expects the preconditioner.
    "aol": (
        4,
        (
            (4.6051, -9.6552, 5.6769),
            (4.7505, -6.0861, 2.1790),
            (2.7763, -2.3190, 0.5523),
            (2.4231, -2.2861, 0.8193),
        ),
    ),
    # DeepSeek-V4.
    "deepseekv4": (10, (_SIMPLE,) * 8 + ((2.0, -1.5, 0.5),) * 2),
}

_CEILING = 2.5
_GRAM_ROUNDING = 4e-4  # The false negative eigenvalue that fp16 gives a Gram matrix.
_GRAM_CONDITION = 100.0


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    preconditioned: bool = False

    @property
    def gain(self) -> float:
        """The most that it magnifies the smallest singular values at any step, and with them rounding errors."""
        return max(itertools.accumulate((a for a, _, _ in self.steps), operator.mul))

    @functools.cached_property
    def segments(self) -> tuple[tuple[Step, ...], ...]:
        """The runs of steps between the Gram method's restarts."""
        return _segments(self.steps)


def make_schedule(coeff_type: str, coeffs: Sequence[Sequence[float]] | None, steps: int | None) -> Schedule:
    require_choice("ns_coeff_type", coeff_type, (*PRESETS, "custom"))
    if coeffs is not None:
        table = _parse(coeffs)
        count = len(table)
    elif coeff_type == "custom":
        raise ValueError('ns_coeff_type="custom" needs ns_coeffs: a list of (a, b, c), one for each step.')
    else:
        count, table = PRESETS[coeff_type]
    if steps is not None:
        count = require_count("ns_steps", steps)
        bounds.require_within("ns_steps", count, bounds.NS_STEPS, "Ten are enough to converge.")
    # Starting the table over would undo the convergence that its last rows reached.
    rows = (table + table[-1:] * count)[:count]
    if coeffs is not None:
        _require_stable(rows)
    return Schedule(rows, preconditioned=coeffs is None and coeff_type == "aol")


def _parse(coeffs: Sequence[Sequence[float]]) -> tuple[Step, ...]:
    try:
        table = tuple((a, b, c) for a, b, c in itertools.islice(coeffs, bounds.NS_STEPS + 1))
    except (TypeError, ValueError):
        table = ()
    if len(table) > bounds.NS_STEPS:
        raise ValueError(f"ns_coeffs has more rows than the limit of {bounds.NS_STEPS}. Ten are enough to converge.")
    if not table or not all(isinstance(v, numbers.Real) and math.isfinite(v) for row in table for v in row):
        raise ValueError(f"ns_coeffs must be a list of finite (a, b, c) triples, such as [{_SIMPLE}], not {coeffs!r}.")
    return tuple((float(a), float(b), float(c)) for a, b, c in table)


def _singular_values() -> np.ndarray:
    return np.concatenate([np.geomspace(1e-10, 1, 2000), np.linspace(1e-3, 1, 2000)])


def _advance(s: np.ndarray, step: Step) -> np.ndarray:
    a, b, c = step
    return a * s + b * s**3 + c * s**5


def _require_stable(steps: tuple[Step, ...]) -> None:
    s = start = _singular_values()
    for number, step in enumerate(steps, 1):
        s = _advance(s, step)
        worst = s.argmin() if s.min() < 0 else s.argmax()
        if not 0 <= s[worst] <= _CEILING:
            raise ValueError(
                f"ns_coeffs maps the singular value {start[worst]:.4g} to {s[worst]:.4g} at step {number}, "
                f"{step}. It must stay between 0 and {_CEILING}, or the update points uphill or grows without "
                "bound. Change that row, lower ns_steps, or use a preset."
            )


@functools.cache
def _segments(steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], ...]:
    """The fewest restarts that keep Q well conditioned, placed so that the worst condition is least."""
    # best[i]: (segments, worst condition, boundaries) for the first i steps.
    best: dict[int, tuple[int, float, tuple[int, ...]]] = {0: (0, 0.0, (0,))}
    s = _singular_values()
    for first in range(len(steps)):
        count, worst, edges = best[first]
        r, q = s * s - _GRAM_ROUNDING, np.ones_like(s)
        for last, (a, b, c) in enumerate(steps[first:], first + 1):
            factor = a + b * r + c * r * r
            q, r = q * factor, r * factor * factor
            condition = float(np.abs(q).max() / max(np.abs(q).min(), 1e-30))
            if condition > _GRAM_CONDITION and last > first + 1:
                break
            worst = max(worst, condition)
            candidate = (count + 1, worst, (*edges, last))
            best[last] = min(best.get(last, candidate), candidate)
        s = _advance(s, steps[first])
    edges = best[len(steps)][2]
    return tuple(steps[lo:hi] for lo, hi in zip(edges, edges[1:]))


def spectral_dtype(schedule: Schedule) -> str:
    """Past a gain of 1,000 the rounding errors of an fp32 R become singular values far above 1.

    A preconditioned R has larger eigenvalues, so its fp32 form stops being cheap sooner.
    """
    return "float32" if schedule.gain <= (200 if schedule.preconditioned else 1000) else "float64"
