"""Turns what a config file says into `Muon`'s keywords."""

from __future__ import annotations

import ast
import contextlib
import difflib
import inspect
import pkgutil
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from paddle import nn

from ..core.validation import as_choice
from ..optimizer import Muon
from ..params.infos import Blocks, FFNInfo, HeadsInfo, MLAInfo, MuonParamInfo, QKVInfo

_PARAMETERS = inspect.signature(Muon).parameters
_SET_BY_THE_TRAINER = ("learning_rate", "parameters", "model")
_ADAMW_SPELLINGS = {"beta1": "adam_beta1", "beta2": "adam_beta2", "epsilon": "adam_epsilon"}
_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue)
_CALLS = {kind.__name__: kind for kind in (Blocks, FFNInfo, HeadsInfo, MLAInfo, MuonParamInfo, QKVInfo, *_CLIPS)}


def muon_keywords(settings: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """`also` has the names that the caller reads itself. They are passed on as they are."""
    known = [name for name in (*_PARAMETERS, *also) if name not in _SET_BY_THE_TRAINER]
    keywords: dict[str, Any] = {}
    for given, value in plain(settings).items():
        name = _ADAMW_SPELLINGS.get(given, given)
        if name in _SET_BY_THE_TRAINER:
            raise ValueError(f"The trainer gives Muon its {name}. Take that key out of Muon's settings.")
        if name not in known:
            near = difflib.get_close_matches(str(name), known, 1)
            hint = f"Did you mean {near[0]}?" if near else "help(paddle_muon.Muon) lists them."
            raise ValueError(f"Muon has no setting {name!r}. {hint}")
        if name in keywords:
            raise ValueError(f"{name} and {name.removeprefix('adam_')} are one setting. Give one of them.")
        keywords[name] = value if name in also else _value(name, value)
    return keywords


def group_values(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group's settings, without its parameters and its name."""
    settings = {key: value for key, value in group.items() if key not in ("params", "name")}
    return {key: _value(key, x) if key in ("momentum", "weight_decay") else number(x) for key, x in settings.items()}


def plain(value: Any) -> Any:
    """Some trainers hand out containers of their own."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, Sequence) and not isinstance(value, str) else value


def number(value: Any) -> Any:
    """YAML reads 1e-8, which has no decimal point, as text."""
    if isinstance(value, list):
        return [number(each) for each in value]
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def truth(value: Any) -> Any:
    """Some trainers' command lines leave true and false as text."""
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def _value(name: str, value: Any) -> Any:
    takes = _PARAMETERS[name].annotation
    if isinstance(value, str) and as_choice(value) is None:
        return None
    if takes.startswith("bool"):
        return truth(value)
    if name == "muon_exclude_patterns" and isinstance(value, (str, list)):
        return patterns(value)
    if name == "grad_clip" and isinstance(number(value), (int, float)):
        raise ValueError(f"grad_clip is {value!r}. Write a call, such as ClipGradByGlobalNorm({value}).")
    if name == "muon_param_info_map":
        return _info_map(value)
    if "Callable" in takes and isinstance(value, str) and ":" in value:
        try:
            return pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{name} names the function {value!r}: {error}. Is its module on PYTHONPATH?") from error
    if name == "grad_clip":
        return _built(name, value)
    return number(value) if "float" in takes or takes.startswith("int") else value


def patterns(given: str | list[Any]) -> list[Any]:
    """Commas separate them, unless one may belong to a regular expression, as in {1,3}."""
    found = []
    for item in map(_unquoted, [given] if isinstance(given, str) else given):
        is_list = isinstance(item, str) and "," in item and not re.search(r"[\[({]|\\,", item)
        found += [part.strip() for part in item.split(",") if part.strip()] if is_list else [item]
    return found


def _unquoted(key: Any) -> Any:
    """YAML keeps the r and the quotes of a pattern that was pasted from Python."""
    quoted = re.fullmatch(r"""r(["'])(.*)\1,?""", key) if isinstance(key, str) else None
    return quoted[2] if quoted else key


def _info_map(given: Any) -> Any:
    """It may be what `infer_param_infos` printed, pasted as lines, between its braces, or as one text."""
    if not isinstance(given, Mapping):
        return _built("muon_param_info_map", given)
    entries: dict[Any, Any] = {}
    cut = [key for key, value in given.items() if isinstance(value, str) and value.count("(") > value.count(")")]
    has_pieces = bool(cut) and None in given.values()
    if has_pieces and (len(cut) > 1 or given[cut[0]].count("(") > 1):  # YAML has dropped the pieces that were alike.
        raise ValueError(
            "Between { and }, YAML has cut the layouts in muon_param_info_map at their commas. Delete those two "
            "braces, and keep one entry to a line."
        )
    for key, value in given.items():
        if has_pieces and value is None:
            entries[cut[0]] += f", {key}"
        else:
            entries[key] = value
    return {_unquoted(key): _built(f"muon_param_info_map[{key!r}]", value) for key, value in entries.items()}


def _built(name: str, text: Any) -> Any:
    """From a call as Python spells it, such as FFNInfo(order="halves"). No other code is run."""

    def build(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            raise ValueError(f"{node.id} is no value in Python, which has True, False, None and text in quotes")
        if isinstance(node, ast.Dict):
            return {build(key): build(value) for key, value in zip(node.keys, node.values) if key}
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if ast.unparse(node.func) not in _CALLS:
            raise ValueError(f"{ast.unparse(node.func)} is not one of {', '.join(_CALLS)}")
        keywords = {str(each.arg): build(each.value) for each in node.keywords}
        return _CALLS[ast.unparse(node.func)](*map(build, node.args), **keywords)

    try:
        return build(ast.parse(text.strip().removesuffix(","), mode="eval").body) if isinstance(text, str) else text
    except (SyntaxError, ValueError, TypeError) as error:
        raise ValueError(f'{name} is {text!r}: {error}. Write a call, such as FFNInfo(order="halves").') from error
