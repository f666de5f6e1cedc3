"""Each parameter's rate, decay and momenta. As in Paddle, groups and callbacks may change them at any step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.options import SCHEDULABLE, Options
from ..core.validation import require_number
from .groups import Group
from .specs import ParamSpec

RATE, DECAY, MOMENTUM, BETA1, BETA2, EPSILON = COLUMNS = range(6)


def schedules(options: Options, groups: Iterable[Group]) -> Iterator[tuple[str, Callable[[int], float]]]:
    """The settings, of the optimizer and of its groups, that are functions of the step."""
    for holder in (vars(options), *groups):
        for name in SCHEDULABLE:
            if callable(holder.get(name)):
                yield name, holder[name]


def scheduled_values(options: Options, groups: Iterable[Group], step: int) -> dict[int, float]:
    """What each of those gives at this step, by its `id`. Each is called once."""
    values: dict[int, float] = {}
    for name, function in schedules(options, groups):
        value = values[id(function)] if id(function) in values else function(step)
        value = value[()] if isinstance(value, np.ndarray) else value  # As np.where gives it.
        values[id(function)] = require_number(f"{name} at step {step}", value, below=SCHEDULABLE[name])
    return values


class Hyperparameters:
    def __init__(self, specs: Sequence[ParamSpec], options: Options) -> None:
        self._specs = specs
        self._options = options
        members: dict[tuple[int, bool], list[int]] = {}
        for row, spec in enumerate(specs):
            members.setdefault((id(spec.group), spec.is_muon), []).append(row)
        self._groups = [(specs[rows[0]].group, is_muon, np.array(rows)) for (_, is_muon), rows in members.items()]

    def read(self, lr: float, scheduled: Mapping[int, float] | None = None) -> np.ndarray:
        """A row of `COLUMNS` for each parameter. Without `scheduled`, a function of the step reads as -1."""
        params, options = [spec.param for spec in self._specs], self._options
        table = np.zeros((len(params), len(COLUMNS)))

        def value(setting: Any) -> float:
            if not callable(setting):
                return setting
            return scheduled[id(setting)] if scheduled else -1.0

        for group, is_muon, rows in self._groups:
            rate, decay = lr * group.get("learning_rate", 1.0), options.weight_decay
            if is_muon:
                table[rows, MOMENTUM] = value(group.get("momentum", options.momentum))
            else:
                rate *= options.adam_lr_ratio
                decay = decay if options.adam_weight_decay is None else options.adam_weight_decay
                table[rows, BETA1:] = adam_settings(options, group)
            table[rows, RATE] = rate
            table[rows, DECAY] = value(group.get("weight_decay", decay))
        table[:, RATE] *= [(getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0) for param in params]
        if options.lr_ratio:
            table[:, RATE] *= [float(options.lr_ratio(param)) for param in params]
        if options.apply_decay_param_fun:
            table[:, DECAY] *= [bool(options.apply_decay_param_fun(param.name)) for param in params]
        return table


def adam_settings(options: Options, group: Mapping[str, Any]) -> tuple[float, float, float]:
    """beta1, beta2 and epsilon."""
    beta1, beta2 = group.get("beta1", options.adam_beta1), group.get("beta2", options.adam_beta2)
    return beta1, beta2, group.get("epsilon", options.adam_epsilon)
