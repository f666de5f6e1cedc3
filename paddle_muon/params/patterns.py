"""Matches the user's patterns against parameter names."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paddle import Tensor

from ..core import bounds
from ..core.notices import warn
from .discovery import Discovery, is_bias, lora_factor
from .infos import LayoutInfo, MuonParamInfo
from .name_index import NameIndex

_COMPARED_LETTERS = 200  # Comparing two names takes quadratic time.

Declared = tuple[str, MuonParamInfo | LayoutInfo]


class Matcher:
    def __init__(self, params: Sequence[Tensor], discovery: Discovery) -> None:
        self._params = params
        self._sites = [discovery.sites(param) for param in params]
        self._names = [[site.name for site in sites] + [p.name] for p, sites in zip(params, self._sites)]
        for name in (name for names in self._names for name in names):
            if len(name) > bounds.NAME_LETTERS:
                bounds.require_within(
                    f"Letters in the name {name[:40]}...", len(name), bounds.NAME_LETTERS, "Shorten it."
                )
        self.conflicts: dict[int, str] = {}
        """What is wrong, for each parameter that two different declarations match."""
        self._by_param_name: dict[str, list[int]] = {}
        self._index = NameIndex(self._names)
        self._has_model, self._misses = any(self._sites), 0
        for index, param in enumerate(params):
            self._by_param_name.setdefault(param.name, []).append(index)

    def excluded(self, patterns: Iterable[str] | None) -> dict[int, str]:
        """The index of each excluded parameter, and a pattern that excludes it."""
        if isinstance(patterns, str):
            raise TypeError(f"muon_exclude_patterns must be a list of patterns: write [{patterns!r}].")
        return {i: _text(p) for p in patterns or () for i in self._search("muon_exclude_patterns", p)}

    def declared(self, info_map: Mapping[str, Any] | None) -> dict[int, Declared]:
        """The index of each declared parameter, its key and its declaration. A `param.name` beats a pattern."""
        if info_map is not None and not isinstance(info_map, Mapping):
            raise TypeError(f"muon_param_info_map must be a dict, not {type(info_map).__name__}.")
        exact: dict[int, Declared] = {}
        matched: dict[int, list[Declared]] = {}
        for key, value in (info_map or {}).items():
            if not isinstance(value, (MuonParamInfo, LayoutInfo)):
                raise TypeError(
                    f"muon_param_info_map[{key!r}] must be a MuonParamInfo, QKVInfo, FFNInfo, MLAInfo or Blocks, "
                    f"not {value!r}."
                )
            if key in self._by_param_name:
                exact.update(dict.fromkeys(self._by_param_name[key], (key, value)))
                continue
            found = self._search("muon_param_info_map", key)
            # A pattern that finds nothing but biases keeps them, and is then refused by name.
            for index in [i for i in found if not self._passes_over(i, value)] or found:
                matched.setdefault(index, []).append((_text(key), value))
        for index, ((key, value), *others) in matched.items():
            for other_key, other in others:
                if index not in exact and as_param_info(other) != as_param_info(value):
                    self.conflicts[index] = (
                        f"{self._names[index][0]} matches both {key!r} ({value!r}) and {other_key!r} ({other!r}) "
                        "in muon_param_info_map. Narrow one of the patterns."
                    )
        return {**{index: first for index, (first, *_) in matched.items()}, **exact}

    def _passes_over(self, index: int, value: MuonParamInfo | LayoutInfo) -> bool:
        info = as_param_info(value)
        sites = self._sites[index]
        if info.use_muon and is_bias(self._params[index], sites):
            return True
        return info.layout is not None and any(lora_factor(site) == "a" for site in sites)

    def _search(self, argument: str, pattern: str) -> list[int]:
        try:
            regex = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(
                f"{argument} has {pattern!r}, which is not a regular expression ({error}). "
                "Use re.escape for a literal name, and .* in place of *."
            ) from None
        found = [i for i in self._index.candidates(regex) if any(regex.search(name) for name in self._names[i])]
        if not found:
            self._misses += 1  # Finding the nearest reads every name, so only the first few misses get it.
            nearest = f" Nearest: {', '.join(self._nearest(regex.pattern))}." if self._misses <= 5 else ""
            hint = "" if self._has_model else " Structured names need model=."
            warn(f"{regex.pattern!r} in {argument} matches no parameter.{nearest}{hint}")
        return found

    def _nearest(self, pattern: str) -> list[str]:
        def likeness(name: str) -> float:
            parts = (part[-_COMPARED_LETTERS:] for part in (name, *name.split(".")))
            return max(difflib.SequenceMatcher(None, pattern[-_COMPARED_LETTERS:], part).ratio() for part in parts)

        return sorted((names[0] for names in self._names), key=likeness, reverse=True)[:3]


def as_param_info(value: MuonParamInfo | LayoutInfo) -> MuonParamInfo:
    return value if isinstance(value, MuonParamInfo) else MuonParamInfo(layout=value)


def _text(pattern: Any) -> str:
    return getattr(pattern, "pattern", pattern)
