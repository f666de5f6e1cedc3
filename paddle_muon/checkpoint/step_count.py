"""Works out the number of updates from state that does not record it: format 1, and other optimizers'."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..distributed.transport import Transport
from ..engine import Engine
from ..validation import warn

_LEAST_POWER = 1e-37  # Below this, fp32 powers lose their digits.


def infer(
    engine: Engine, powers: Sequence[Sequence[float]], scheduler_state: Mapping[str, Any] | None, world: Transport
) -> int:
    """The same on every rank of `world`.

    beta1's powers tell the first 800 steps or so. After those, a scheduler is likelier to know than beta2's powers.
    """
    first, second = (
        _from_power(min((row[column] for row in powers), default=0.0), beta)
        for column, beta in enumerate(engine.state.betas.tolist())
    )
    epoch = (scheduler_state or {}).get("last_epoch")
    steps = max(world.share(first or (max(epoch, 0) if type(epoch) is int else 0) or second))
    if not steps and (scheduled := next(engine.options.schedules(engine.groups), None)):
        warn(
            f"This state does not tell how many steps were taken, so {scheduled[0]} starts from step 0. If the run is "
            "further on, add the difference to the step inside your function."
        )
    return steps


def _from_power(power: float, beta: float) -> int:
    """Zero if it is no whole power of beta, as when the state was saved with another beta."""
    if not (_LEAST_POWER < power < 1 and beta > 0):
        return 0
    exponent = math.log(power) / math.log(beta)
    return max(round(exponent) - 1, 0) if abs(exponent - round(exponent)) < 1e-3 else 0
