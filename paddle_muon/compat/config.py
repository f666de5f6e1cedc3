"""Turns what a config file says into `Muon`'s keywords."""

from __future__ import annotations

import ast
import contextlib
import difflib
import inspect
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from paddle import nn

from ..optimizer import Muon
from ..params.infos import Blocks, FFNInfo, HeadsInfo, MLAInfo, MuonParamInfo, QKVInfo

_PARAMETERS = inspect.signature(Muon).parameters
_SET_BY_THE_TRAINER = ("learning_rate", "parameters", "model")
_ADAMW_SPELLINGS = {"beta1": "adam_beta1", "beta2": "adam_beta2", "epsilon": "adam_epsilon"}
_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue)
_CALLS = {kind.__name__: kind for kind in (Blocks, FFNInfo, HeadsInfo, MLAInfo, MuonParamInfo, QKVInfo, *_CLIPS)}


def muon_keywords(settings: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """`also` has the names that the caller reads itself. They are passed on as they are."""
    known = [name for name in (*_PARAMETERS, *_ADAMW_SPELLINGS, *also) if name not in _SET_BY_THE_TRAINER]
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


def _value(name: str, value: Any) -> Any:
    takes = _PARAMETERS[name].annotation
    if isinstance(value, str) and value == "None":
        raise ValueError(f"{name} is the text 'None'. In YAML, write null.")
    if name == "grad_clip" and isinstance(number(value), (int, float)):
        raise ValueError(f"grad_clip is {value!r}. Write a call, such as ClipGradByGlobalNorm({value}).")
    if name == "muon_param_info_map" and isinstance(value, Mapping):
        return {key: _built(f"{name}[{key!r}]", each) for key, each in value.items()}
    if "Callable" in takes and isinstance(value, str) and ":" in value:
        try:
            return pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{name} names the function {value!r}: {error}. Is its module on PYTHONPATH?") from error
    if name == "grad_clip":
        return _built(name, value)
    value = number(value) if "float" in takes or takes.startswith("int") else value
    return int(value) if takes.startswith("int") and isinstance(value, float) and value.is_integer() else value


def _built(name: str, text: Any) -> Any:
    """From a call as Python spells it, such as FFNInfo(order="halves"). No other code is run."""

    def build(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            raise ValueError(f"{node.id} is no value in Python, which has True, False, None and text in quotes")
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if ast.unparse(node.func) not in _CALLS:
            raise ValueError(f"{ast.unparse(node.func)} is not one of {', '.join(_CALLS)}")
        keywords = {str(each.arg): build(each.value) for each in node.keywords}
        return _CALLS[ast.unparse(node.func)](*map(build, node.args), **keywords)

    try:
        return build(ast.parse(text.strip(), mode="eval").body) if isinstance(text, str) else text
    except (SyntaxError, ValueError, TypeError) as error:
        raise ValueError(f'{name} is {text!r}: {error}. Write a call, such as FFNInfo(order="halves").') from error
