"""Reads the `parameters` argument."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from ..core.notices import warn
from ..core.options import SCHEDULABLE, UPDATE_SIZES, require_schedulable
from ..core.validation import as_choice, require_choice, require_epsilon, require_number

Group = dict[str, Any]
# Later edits to these would have an effect with AdamW, or look as if they should.
_NOT_FOR_GROUPS = ("lr", "betas", "eps", "grad_clip", "lazy_mode", "nesterov", "lr_ratio", "amsgrad")
_ADAM_KEYS = ("beta1", "beta2", "epsilon")
_FIXED_KEYS = ("use_muon", "update_size")
_KEYS = ("params", "learning_rate", "weight_decay", "momentum", *_FIXED_KEYS, *_ADAM_KEYS, "name")


class _Group(dict[str, Any]):
    """As in Paddle's groups, a setting that was not given can still be read."""

    options: Any = None
    unlisted: Sequence[Tensor] = ()
    """Those that are here only because the model holds them: they were frozen, and `parameters` was not given."""

    def __missing__(self, key: str) -> Any:
        if self.options is None or key not in ("learning_rate", "weight_decay", "momentum", *_ADAM_KEYS):
            raise KeyError(key)
        return 1.0 if key == "learning_rate" else getattr(self.options, "adam_" * (key in _ADAM_KEYS) + key)


def read_groups(parameters: Iterable[Any] | None, model: nn.Layer | None) -> tuple[list[Group], bool]:
    """The parameter groups, and whether the caller gave groups."""
    if parameters is None:
        if model is None:
            raise ValueError("Muon needs model=, or parameters=. With model= it also finds embeddings and the head.")
        groups, _ = read_groups(model.parameters(), None)
        groups[0].unlisted = [param for param in groups[0]["params"] if param.stop_gradient]  # type: ignore[attr-defined]
        return groups, False
    items = _ordered("parameters", parameters)
    grouped = bool(items) and all(isinstance(item, dict) for item in items)
    groups = (
        [read_group(f"parameters[{i}]", item) for i, item in enumerate(items)] if grouped else [_Group(params=items)]
    )
    params = [param for group in groups for param in group["params"]]
    for param in params:
        if not isinstance(param, Tensor):
            raise TypeError(f"parameters must be all tensors or all group dicts; found {type(param).__name__}.")
    if not params:
        raise ValueError("parameters is empty. Pass a model that has parameters, or a list of them.")
    return groups, grouped


def unlisted(groups: Sequence[Group]) -> set[int]:
    return {id(param) for param in getattr(groups[0], "unlisted", ())}


def with_group(groups: Sequence[Group], new: Group) -> list[Group]:
    """The new group takes over those of its parameters that nobody had listed. The first group is then a copy."""
    moved = unlisted(groups) & set(map(id, new["params"]))
    if not moved:
        return [*groups, new]
    first: Any = copy.copy(groups[0])
    first["params"] = [param for param in first["params"] if id(param) not in moved]
    first.unlisted = [param for param in first.unlisted if id(param) not in moved]
    return [first, *groups[1:], new]


def _ordered(name: str, values: Any) -> list[Any]:
    if isinstance(values, nn.Layer) and not isinstance(values, nn.ParameterList):
        raise TypeError(f"{name} got a layer. Pass it as model=, or pass its parameters().")
    if isinstance(values, (paddle.Tensor, dict, set, str)) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list or another ordered iterable, not {type(values).__name__}.")
    return list(values)


def read_group(name: str, given: Group) -> Group:
    """A checked copy."""
    unknown = [key for key in given if key not in _KEYS]
    if unknown or "params" not in given:
        problem = f"has the unknown key {unknown[0]!r}" if unknown else 'lacks "params"'
        raise ValueError(f"{name} {problem}. A group takes {', '.join(_KEYS)}.")
    params = given["params"]
    group = _Group({key: value for key, value in given.items() if value is not None})
    group["params"] = [params] if isinstance(params, Tensor) else _ordered(f'{name}["params"]', params)
    if "learning_rate" in group:
        group["learning_rate"] = require_number(f'{name}["learning_rate"]', group["learning_rate"])
    for key, limit in SCHEDULABLE.items():
        if key in group:
            group[key] = require_schedulable(f'{name}["{key}"]', group[key], limit)
    for key in group.keys() & {"beta1", "beta2"}:
        group[key] = require_number(f'{name}["{key}"]', group[key], below=1)
    if "epsilon" in group:
        group["epsilon"] = require_epsilon(f'{name}["epsilon"]', group["epsilon"])
    require_choice(f'{name}["use_muon"]', group.get("use_muon"), (None, True, False))
    if "update_size" in group:
        group["update_size"] = as_choice(group["update_size"])
    require_choice(f'{name}["update_size"]', group.get("update_size"), (None, *UPDATE_SIZES))
    return group


class GroupWatch:
    """Scripts may edit a group's settings between steps. This refuses the edits that would have no effect."""

    def __init__(self, groups: Sequence[Any], options: Any) -> None:
        for group in groups:
            group.options = options
        self._seen = [(group, {**group, "params": list(group["params"])}) for group in groups]

    def require_honoured(self, groups: Sequence[Group]) -> None:
        if list(map(id, groups)) != [id(group) for group, _ in self._seen]:
            raise NotImplementedError("Muon's groups cannot be removed or replaced. Add one with _add_param_group.")
        for index, (group, before) in enumerate(self._seen):
            name = f"_param_groups[{index}]"
            for key in group.keys() - before.keys() - {*_KEYS, *_NOT_FOR_GROUPS}:
                before[key] = None  # So that it warns once.
                warn(f"{name} has the new key {key!r}, which Muon does not read.")
            now = read_group(name, {key: value for key, value in group.items() if key in (*_KEYS, *_NOT_FOR_GROUPS)})
            has_other_params = list(map(id, now["params"])) != list(map(id, before["params"]))
            if has_other_params or any(now.get(key) != before.get(key) for key in _FIXED_KEYS):
                raise NotImplementedError(
                    f'"update_size", "params" or "use_muon" of {name} has changed, which Muon cannot follow. Add '
                    "parameters with _add_param_group, and freeze them with stop_gradient."
                )
            for key in (group.keys() & _KEYS) - now.keys():  # None stands for the default, as it does at the start.
                del group[key]
