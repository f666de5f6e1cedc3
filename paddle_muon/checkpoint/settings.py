"""Saves the settings that a script has changed since it built the optimizer, such as a rate from `set_lr`.

Only changes are saved, each with the value that it replaced. So a new run that is given another value keeps that one.
"""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from paddle import nn
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from .._paddle import optimizers
from ..core.notices import warn
from ..core.validation import require_choice, require_number
from ..params.groups import read_group
from . import schedulers

Changes = Mapping[str, list[Any]]
"""By a setting's name, the value that it was built with, and the one that it had when saved."""

_OPTIONS = ("weight_decay", "momentum", "adam_beta1", "adam_beta2", "adam_epsilon", "lr_ratio", "apply_decay_param_fun")
_GROUP_KEYS = ("learning_rate", "weight_decay", "momentum", "beta1", "beta2", "epsilon")
_CLASSES = {
    kind.__name__: kind for kind in (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue, L1Decay, L2Decay)
}
_UNSAVED = "a function or an object"


class _Setting(NamedTuple):
    name: str
    value: Any
    checked: Callable[[Any], Any]
    assign: Callable[[Any], Any]


def _settings(muon: Any) -> Iterator[_Setting]:
    state, partial = muon.muon_state, functools.partial
    scheduler = optimizers.scheduler_of(muon)
    rate = scheduler or muon.get_lr()
    yield _Setting("learning_rate", rate, partial(require_number, "learning_rate"), muon.set_lr)
    if scheduler:
        yield from _scheduler_settings(scheduler, "the scheduler")
    yield _Setting("grad_clip", optimizers.clip_of(muon), _as_it_is, partial(optimizers.set_clip, muon))
    for name in _OPTIONS:
        check = partial(_checked_option, state.options, name)
        yield _Setting(name, getattr(state.options, name), check, partial(state.set_option, name))
    keys = {id(spec.param): _key(state, spec, key) for spec, key in state.parameters.keys.items()}
    for group in optimizers.groups_of(muon):
        first = min((keys[id(param)] for param in group["params"] if id(param) in keys), default=None)
        for key in _GROUP_KEYS if first else ():
            name = f"{key} of the group of {first}"
            yield _Setting(name, group.get(key), partial(_checked_key, key), partial(_set_key, group, key))
    for spec in state.specs:
        param, key = spec.param, keys[id(spec.param)]
        own = getattr(param, "optimize_attr", None) or {}
        check = partial(require_number, f"The learning_rate of {key}")
        yield _Setting(f"learning_rate of {key}", own.get("learning_rate", 1.0), check, partial(_set_rate, param))
        yield _Setting(f"need_clip of {key}", spec.need_clip, bool, partial(setattr, param, "need_clip"))
        yield _Setting(f"regularizer of {key}", spec.regularizer, _as_it_is, partial(setattr, param, "regularizer"))


def _key(state: Any, spec: Any, key: str) -> str:
    return key if spec.in_model or state.topology.stages == 1 else f"{key} of stage {state.topology.stage}"


def _scheduler_settings(scheduler: LRScheduler, owner: str) -> Iterator[_Setting]:
    """Its numbers, but for its place in the schedule, which is state."""
    record = schedulers.record(scheduler)
    for name, value in list(vars(scheduler).items()):
        items = value if isinstance(value, (list, tuple)) else [value]
        if isinstance(value, LRScheduler):
            yield from _scheduler_settings(value, f"{owner}'s {name}")
        elif all(map(_is_number, items)) and name not in record["state"] and name not in record["attributes"]:
            yield _Setting(f"{name} of {owner}", value, _as_it_is, functools.partial(setattr, scheduler, name))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _as_it_is(value: Any) -> Any:
    return value


def _checked_option(options: Any, name: str, value: Any) -> Any:
    return getattr(dataclasses.replace(options, **{name: value}), name)


def _checked_key(key: str, value: Any) -> Any:
    return read_group("A saved group", {"params": [], key: value}).get(key)


def _set_key(group: dict[str, Any], key: str, value: Any) -> None:
    group.pop(key, None)
    if value is not None:
        group[key] = value


def _set_rate(param: Any, rate: float) -> None:
    param.optimize_attr = {**(getattr(param, "optimize_attr", None) or {}), "learning_rate": rate}


def _plain(value: Any) -> Any:
    """As JSON, if it can be rebuilt from that. Otherwise itself."""
    if _is_number(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if type(value) in (L1Decay, L2Decay):
        return [type(value).__name__, float(optimizers.coefficient(value))]
    if type(value) is nn.ClipGradByValue:
        return [type(value).__name__, value.max, value.min]
    if type(value) in _CLASSES.values():
        return [type(value).__name__, value.clip_norm]
    return value


def _saved(value: Any) -> Any:
    return value if value is None or isinstance(value, (int, float, list)) else _UNSAVED


def _rebuilt(saved: Any) -> Any:
    if not isinstance(saved, list) or all(map(_is_number, saved)):
        return saved
    require_choice("A saved clip or regularizer", saved[0], tuple(_CLASSES))
    return _CLASSES[saved[0]](*map(float, saved[1:]))


def note_built(muon: Any) -> None:
    """Remembers the values of the settings that are new."""
    built = muon.muon_state.settings_as_built
    for setting in _settings(muon):
        built.setdefault(setting.name, _plain(setting.value))


def changes(muon: Any) -> Changes:
    built, found = muon.muon_state.settings_as_built, {}
    for setting in _settings(muon):
        now = _plain(setting.value)
        if now != built.get(setting.name, now):
            found[setting.name] = [_saved(built[setting.name]), _saved(now)]
    return found


def loader(muon: Any, saved: Changes) -> Callable[[], None]:
    """Checks the changes, and returns a function that makes them."""
    built, actions = muon.muon_state.settings_as_built, list[Callable[[], Any]]()
    for setting in _settings(muon) if saved else ():
        if setting.name not in saved:
            continue
        (before, after), now = saved[setting.name], _plain(setting.value)
        if after == _UNSAVED:
            if now == built.get(setting.name) and _saved(now) == before:
                message = f"The saved run had set {setting.name} to {_UNSAVED}, which cannot be saved. Set it again."
                actions.append(functools.partial(warn, message))
        elif _saved(built.get(setting.name)) == before and (muon.muon_state.started or _saved(now) == before):
            actions.append(functools.partial(setting.assign, setting.checked(_rebuilt(after))))
        elif _saved(now) != after:
            message = (
                f"The saved run had changed {setting.name} from {before} to {after}. This optimizer was given "
                f"another value, and keeps {_saved(now)}."
            )
            actions.append(functools.partial(warn, message))

    def load() -> None:
        for action in actions:
            action()

    return load
