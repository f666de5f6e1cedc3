"""Works out the number of updates from state that does not record it: format 1, and other optimizers'."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.notices import warn
from ..distributed.transport import Transport
from ..params.hyperparameters import adam_settings, schedules
from ..state.manager import StateManager

_LEAST_POWER = 1e-37  # Below this, fp32 powers lose their digits.
_DRIFT = 5e-5  # What tens of thousands of fp32 products may have lost.
_ADAMW_BETA2 = float(np.float32(0.999))  # The default of paddle.optimizer.AdamW.


def infer(
    state: StateManager, powers: Sequence[Sequence[float]], scheduler_state: Mapping[str, Any] | None, world: Transport
) -> int:
    """The same on every rank of `world`. It warns if it has to guess.

    beta1's powers tell the first 800 steps or so, and beta2's may tell more. The scheduler is asked last, since a
    script may advance it only once an epoch.
    """
    beta1, beta2 = np.array(adam_settings(state.options, {})[:2], np.float32).tolist()
    first, second = (min((row[column] for row in powers), default=1.0) for column in range(2))
    least = int(math.log(_LEAST_POWER) / math.log(beta1)) - 1 if beta1 and first <= _LEAST_POWER else 0
    epoch = (scheduler_state or {}).get("last_epoch")
    found = [_from_power(first, beta1), *(_from_power(second, beta) for beta in (beta2, _ADAMW_BETA2)), epoch]
    known = next((steps for steps in found if type(steps) is int and steps >= least), None)
    steps, guessed = max(world.share((least if known is None else known, known is None)))
    if guessed and (least or any(schedules(state.options, state.parameters.groups))):
        warn(
            f"This state does not tell how many steps were taken, so metrics() and schedules count on from {steps}. "
            "If the run is further on, add the difference to the step inside your functions."
        )
    return steps


def _from_power(power: float, beta: float) -> int | None:
    """None if it is no whole power of beta, as when the state was saved with another beta."""
    if not (_LEAST_POWER < power < 1 and beta > 0):
        return None
    exponent = round(math.log(power) / math.log(beta))
    return exponent - 1 if exponent and math.isclose(beta**exponent, power, rel_tol=_DRIFT) else None
