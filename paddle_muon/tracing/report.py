"""The map that `infer_param_infos` returns, which prints as Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..params.findings import Finding
from ..params.infos import MuonParamInfo


class InferredMap(dict[str, Any]):
    """A `muon_param_info_map`. `unknown` has the reason for each parameter that was left out, by its name."""

    def __init__(self, findings: Mapping[str, Finding | None], unknown: Mapping[str, str]) -> None:
        """`findings` has every name in the model, so that no pattern matches a parameter that it is not meant for."""
        entries = {key: each for key, each in _folded(findings, _pattern, r"\d+").items() if each}
        super().__init__({key: each.value for key, each in entries.items()})
        self._comments = {key: each.what for key, each in entries.items()}
        self._reasons = _folded({name: unknown.get(name) for name in findings}, ".".join, "*")
        self.unknown = dict(unknown)

    def __repr__(self) -> str:
        lines = [
            f'    r"{key}": {_call(value)},' + (f"  # {self._comments[key]}" if self._comments.get(key) else "")
            for key, value in self.items()
        ]
        lines += [f"    # Left out {name}: {reason}." for name, reason in self._reasons.items() if reason]
        return "\n".join(["{", *lines, "}"])


def _folded(values: Mapping[str, Any], join: Callable[[list[str]], str], number: str) -> dict[str, Any]:
    """Names that differ only in their layers' numbers become one, where their values are equal."""
    escape = re.escape if number != "*" else str
    folded: dict[str, Any] = {}
    left = dict(values)
    for kept in (0, 1):  # Failing all numbers, all but the last: a place in a Sequential.
        families: dict[str, list[str]] = {}
        for name in values:
            parts = name.split(".")
            places = [at for at, part in enumerate(parts) if part.isdigit()]
            places = places[: len(places) - kept]
            key = join([number if at in places else escape(part) for at, part in enumerate(parts)])
            families.setdefault(key, []).append(name)
        for key, names in families.items():
            if len(names) > 1 and all(name in left and left[name] == values[names[0]] for name in names):
                folded[key] = [left.pop(name) for name in names][-1]
    return folded | {join([escape(part) for part in name.split(".")]): value for name, value in left.items()}


def _pattern(parts: list[str]) -> str:
    return "^" + r"\.".join(parts) + "$"


def _call(value: Any) -> str:
    if not isinstance(value, MuonParamInfo):
        return repr(value)
    fields = {"use_muon": value.use_muon, "layout": value.layout, "num_experts": value.num_experts}
    return f"MuonParamInfo({', '.join(f'{key}={each!r}' for key, each in fields.items() if each is not None)})"
