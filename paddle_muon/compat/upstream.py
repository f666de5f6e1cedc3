"""`Muon` as Paddle's development branch spells it: its argument order, its defaults, and substrings for patterns."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer.lr import LRScheduler

from .. import optimizer
from ..core.notices import warn
from ..core.validation import require_number
from ..params.groups import read_groups
from ..params.infos import MLAInfo, MuonParamInfo, QKVInfo
from ..params.models import OneOrMoreModels, as_model
from ..sharded_optimizer import MuonShardingOptimizer
from .config import number, patterns
from .patching import Patches

SHARDER_MODULE = "paddle.distributed.fleet.meta_optimizers.muon_sharding_optimizer"

_HARMLESS_EPSILON = 1e-7
KERNEL_CHOICES = (
    "ns_per_matrix",
    "use_symmetric_gemm",
    "symmetric_gemm_min_short_edge",
    "symmetric_gemm_min_step_flops",
)
"""Upstream's keywords that pick a kernel for the same update. The backend picks its own."""

# PaddleFormers' defaults. They are written for every model, so most models lack some of them.
_USUAL_EXCLUSIONS = ("embed", "bias", "lm_head", "mlp.gate")
# As a plain substring, "mlp.gate" would take mlp.gate_proj and mlp.gate_up_proj too, and miss mlp.router.
_ROUTER = r"mlp\.(gate(?!\w*proj)|router)"


class _Substring(str):
    """The regular expression for a substring. Messages show the substring."""

    text: str

    def __repr__(self) -> str:
        return repr(self.text)


def _regex(text: str) -> _Substring:
    regex = _Substring("(?i)" + (_ROUTER if text.lower() == "mlp.gate" else re.escape(text)))
    regex.text = text
    return regex


def _regexes(substrings: Iterable[str]) -> dict[str, str]:
    listed = list(substrings)
    if isinstance(substrings, str) or not all(isinstance(text, str) and text for text in listed):
        raise TypeError(f'muon_exclude_patterns must be a list of substrings, such as ["embed"], not {substrings!r}.')
    return {text: _regex(text) for text in patterns(listed)}


def should_use_muon(name: str, shape: Sequence[int], exclude_patterns: Iterable[str] | None) -> bool:
    """Whether a parameter is a matrix or a stack of them, with none of the substrings in its name, in any case."""
    return len(shape) in (2, 3) and not any(re.search(r, name) for r in _regexes(exclude_patterns or ()).values())


def _exclusions(substrings: Iterable[str] | None, model: nn.Layer | None, parameters: Any) -> list[str] | None:
    """Leaves out the usual ones that match nothing, so that only the user's own draw a warning."""
    if substrings is None:
        return None
    regexes = _regexes(substrings)
    if not isinstance(model, nn.Layer):
        return list(regexes.values())
    members = {id(param) for group in read_groups(parameters, model)[0] for param in group["params"]}
    names = [n for name, param in model.named_parameters() if id(param) in members for n in (name, param.name)]
    return [r for text, r in regexes.items() if text not in _USUAL_EXCLUSIONS or any(re.search(r, n) for n in names)]


def _either(name: str, value: float | None, alias: str, aliased: float | None, default: float) -> float:
    if value is not None and aliased not in (None, value):
        raise TypeError(f"{name}={value} and {alias}={aliased} are one setting. Give one of them.")
    return next(each for each in (value, aliased, default) if each is not None)


class Muon(optimizer.Muon):
    """`paddle_muon.Muon` with upstream's positional order and defaults. It takes all of its keywords as well.

    `beta1`, `beta2` and `epsilon` are other spellings of `adam_beta1` (0.9), `adam_beta2` (0.95) and
    `adam_epsilon` (1e-9). `muon_exclude_patterns` holds substrings, not regular expressions.
    """

    sharder_options: Mapping[str, Any] = {}
    """For the sharder that the Trainer will put around it."""

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.02,
        parameters: Iterable[Any] | None = None,
        momentum: float = 0.95,
        adam_beta1: float | None = None,
        adam_beta2: float | None = None,
        weight_decay: float = 0.01,
        ns_steps: int | None = 5,
        ns_coeff_type: str = "simple",
        *,
        adam_epsilon: float | None = None,
        beta1: float | None = None,
        beta2: float | None = None,
        epsilon: float | None = None,
        model: OneOrMoreModels | None = None,
        multi_precision: bool = False,
        muon_version: Any = 1,
        muon_exclude_patterns: Iterable[str] | None = None,
        muon_qkv_update_mode: str = "split_head",
        muon_ffn_split: bool = False,
        muon_epsilon: float | None = None,
        muon_max_group_bytes: int | None = None,
        **others: Any,
    ) -> None:
        if hasattr(parameters, "__next__"):  # It is read twice.
            parameters = list(parameters or ())
        if muon_epsilon is not None and require_number("muon_epsilon", number(muon_epsilon)) > _HARMLESS_EPSILON:
            raise NotImplementedError(
                f"muon_epsilon={muon_epsilon} would damp small gradients. Here a block that has a gradient is always "
                "normalised in full. Leave it out."
            )
        model = None if model is None else as_model(model)
        super().__init__(
            learning_rate,
            parameters,
            model=model,
            momentum=momentum,
            weight_decay=weight_decay,
            adam_beta1=_either("adam_beta1", adam_beta1, "beta1", beta1, 0.9),
            adam_beta2=_either("adam_beta2", adam_beta2, "beta2", beta2, 0.95),
            adam_epsilon=_either("adam_epsilon", adam_epsilon, "epsilon", epsilon, 1e-9),
            multi_precision=multi_precision,
            ns_steps=ns_steps,
            ns_coeff_type=ns_coeff_type,
            muon_version=muon_version,
            muon_exclude_patterns=_exclusions(muon_exclude_patterns, model, parameters),
            muon_qkv_update_mode=muon_qkv_update_mode,
            muon_ffn_split=muon_ffn_split,
            muon_max_group_bytes=sys.maxsize if muon_max_group_bytes == 0 else muon_max_group_bytes,
            **{name: value for name, value in others.items() if name not in KERNEL_CHOICES},
        )
        for spec in self.muon_state.specs:
            if spec.choice.hyperball and not spec.is_muon and (spec.choice.info or len(spec.shape) > 2):
                warn(
                    f"With AdamW, use_hyperball keeps the norm of all of {spec.name}, where upstream keeps each "
                    "slice's or expert's. Give it use_muon=True for that."
                )

    def _muon_update(self, *_: Any) -> None:
        """PaddleFormers' offload patch wraps this name, even in an AdamW run, and fails if it is missing."""
        raise NotImplementedError("paddle_muon updates matrices in batches, not one by one. Call step().")


def slices_of_layers(model: nn.Layer, configs: Mapping[str, Any]) -> dict[str, MuonParamInfo]:
    """PaddleFleet's layers describe their own weights: `muon_slice_specs` gives {path: (function, keywords)}."""
    names, declared = {id(param): name for name, param in model.named_parameters()}, {}
    for layer in model.sublayers(include_self=True):
        specs = layer.muon_slice_specs(configs) if hasattr(layer, "muon_slice_specs") else {}
        own = dict(layer.named_parameters()) if specs else {}
        for path, (function, keywords) in specs.items():
            if path not in own:
                raise ValueError(f"{type(layer).__name__}.muon_slice_specs names {path!r}, which that layer lacks.")
            if should_use_muon(names[id(own[path])], own[path].shape, configs["muon_exclude_patterns"]):
                declared[own[path].name] = MuonParamInfo(split_concat_func=functools.partial(function, **keywords))
    return declared


def add_import_paths(patches: Patches) -> None:
    patches.set(paddle.optimizer, "Muon", Muon)
    patches.add_module(
        "paddle.optimizer.muon",
        Muon=Muon,
        MuonParamInfo=MuonParamInfo,
        QKVInfo=QKVInfo,
        MLAInfo=MLAInfo,
        _default_should_use_muon=should_use_muon,
    )
    patches.add_module(SHARDER_MODULE, MuonShardingOptimizer=MuonShardingOptimizer)
