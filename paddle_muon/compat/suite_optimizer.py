"""Builds a `Muon` from a suite's stock optimizer section, in which only the name may have been changed."""

from __future__ import annotations

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from paddle import Tensor, nn
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from .._paddle import optimizers
from ..checkpoint.other_optimizers import is_adams
from ..checkpoint.state_dict import HEADER
from ..core.notices import logger, warn
from ..core.validation import require_choice, require_number
from ..optimizer import Muon
from ..tracing.watch import when_settled
from .config import muon_keywords, number, truth

_HIGHEST_RATE = 0.03  # The suites' configs give AdamW at most 0.009, and most give SGD more than this.
_STRONGEST_L2 = 2e-3  # They give Adam an L2 of at most 0.001. A larger factor was written for AdamW.
_SCHEDULER = "LR_Scheduler"
_GIVEN: weakref.WeakSet[Any] = weakref.WeakSet()  # The regularizers that parameters got here, and not from their model.
_READ_HERE = ("no_weight_decay_name", "one_dim_param_no_weight_decay", "allow_high_rate")
_NOT_MUONS = ("use_nesterov", "rho", "centered", "clip_grad", "lazy_mode")
"""Momentum's and RMSProp's settings, and those that the suites' AdamW does not read."""


class Suite(NamedTuple):
    decay: float
    """What its AdamW takes if the config has none."""
    log_module: str
    log: Callable[[Any], Any]
    """From that module, something that has `info`."""


class _DecoupledDecay:
    """Stands in for the optimizer's regularizer, whose factor PaddleOCR's `CosineL2` sets at each step."""

    def __init__(self, optimizer: Muon) -> None:
        self._state = optimizer.muon_state

    @property
    def _coeff(self) -> Any:
        return self._state.options.weight_decay

    @_coeff.setter
    def _coeff(self, value: float) -> None:
        self._state.set_option("weight_decay", value)


class SuiteMuon(Muon):
    shared_regularizer: Any = None
    """That of every parameter which had none of its own."""

    @property
    def regularization(self) -> Any:
        return self.shared_regularizer or _DecoupledDecay(self)

    @regularization.setter
    def regularization(self, value: Any) -> None:
        Muon.regularization.fset(self, value)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It also takes Adam's and AdamW's. PaddleDetection first fills in the keys that a file lacks from our own."""
        others = state_dict
        if HEADER in state_dict:
            own = self.state_dict()
            others = {key: value for key, value in state_dict.items() if key not in own or key == _SCHEDULER}
            has_more = any(key != _SCHEDULER or value != own.get(key) for key, value in others.items())
            is_filled_in = state_dict[HEADER] == own[HEADER] and not self.muon_state.started
            others = others if is_filled_in and has_more else {}
        if is_adams(others):
            self.load_adamw_state(others)
        elif others and not any("moment1" in key for key in others):
            raise ValueError(
                "The .pdopt file is neither Muon's nor Adam's. The state and rate of Momentum, SGD and the like mean "
                "nothing to Muon. Resume with that optimizer, or give the .pdparams file as the pretrained weights."
            )
        else:
            super().set_state_dict(state_dict)


def build(suite: Suite, rate: Any, parameters: Any, models: Sequence[Any], given: Mapping[str, Any]) -> Muon:
    """`given` has a `regularizer`, which is a factor or one of Paddle's, only if the config has that section."""
    inherited = [*_NOT_MUONS, *["epsilon"] * ("rho" in given)]
    kept = {key: value for key, value in given.items() if value is not None and key not in (*inherited, "regularizer")}
    keywords = muon_keywords(kept, _READ_HERE)
    words, vectors, any_rate = (truth(keywords.pop(key, None)) for key in _READ_HERE)
    require_choice("one_dim_param_no_weight_decay", vectors, (True, False, None))
    require_choice("allow_high_rate", any_rate, (True, False, None))
    has_own_scale = keywords.get("muon_version") in (1, 2)  # Their rates are not AdamW's.
    keywords.setdefault("update_size", "fixed" if has_own_scale else "like_adamw")
    if not (any_rate or has_own_scale):
        _require_adamws_rate(number(rate))

    layers = [model for model in models if isinstance(model, nn.Layer)]  # PaddleScience also lists equations.
    if words or vectors:
        exempt = _named_by(words or [], layers)
        exempt |= {param.name for model in models for param in model.parameters() if vectors and param.ndim <= 1}
        chosen = keywords.get("apply_decay_param_fun", bool)
        keywords["apply_decay_param_fun"] = lambda name: name not in exempt and chosen(name)
    keywords["weight_decay"], regularizer = _decay(suite, given, keywords.get("weight_decay"))
    parameters = [dict(item) if isinstance(item, dict) else item for item in parameters]
    regularized = _regularized(parameters, regularizer, keywords.get("apply_decay_param_fun", bool))

    model = layers[0] if len(layers) == 1 else layers or None
    with contextlib.ExitStack() as undo:
        for param, own in regularized:
            undo.callback(setattr, param, "regularizer", getattr(param, "regularizer", None))
            param.regularizer = own
            _GIVEN.update([own] if own else [])
        optimizer = SuiteMuon(number(rate), parameters, model=model, **keywords)
        undo.pop_all()
    optimizer.shared_regularizer = regularizer
    module = sys.modules.get(suite.log_module)
    say = (lambda text: suite.log(module).info(text)) if module else print
    when_settled(optimizer, lambda: show_summary(optimizer, say))
    return optimizer


def show_summary(optimizer: Any, say: Callable[[str], Any]) -> None:
    say(optimizer.summary(brief=True))
    logger().debug("%s", optimizer.summary())


def _decay(suite: Suite, given: Mapping[str, Any], decay: Any) -> tuple[Any, Any]:
    """The decoupled decay, and the regularizer whose term is added to the gradients, as under the stock optimizer."""
    if "weight_decay" in given:
        return 0.0 if decay is None else decay, None
    regularizer = given.get("regularizer")
    if regularizer is None:
        return suite.decay, None
    if isinstance(regularizer, L1Decay):
        return 0.0, regularizer
    factor = optimizers.coefficient(regularizer) if isinstance(regularizer, L2Decay) else regularizer
    factor = require_number("The regularizer's factor", number(factor))
    return (factor, None) if factor > _STRONGEST_L2 and given.get("momentum") is None else (0.0, L2Decay(factor))


def is_sgds_l2(given: Mapping[str, Any]) -> bool:
    """Where Momentum has a `weight_decay`, it is an L2."""
    decay = number(given.get("weight_decay"))
    return given.get("momentum") is not None and isinstance(decay, float) and 0 < decay <= _STRONGEST_L2


def _regularized(
    parameters: Sequence[Any], regularizer: Any, decays: Callable[[str], bool]
) -> list[tuple[Tensor, Any]]:
    """A group's own `weight_decay` is then a factor of the same kind."""
    found = []
    for item in parameters:
        group = item if isinstance(item, dict) else {"params": [item]}
        factor = group.get("weight_decay")
        own = regularizer if factor is None else None
        if regularizer and isinstance(factor, (int, float)) and factor <= _STRONGEST_L2:
            own = type(regularizer)(float(factor))
            del group["weight_decay"]
        for param in group["params"]:
            if (before := getattr(param, "regularizer", None)) is None or before in _GIVEN:
                found.append((param, own if decays(param.name) else None))
    return found


def _require_adamws_rate(rate: Any) -> None:
    peak = _peak(rate) if isinstance(rate, LRScheduler) else rate
    if isinstance(peak, (int, float)) and peak > _HIGHEST_RATE:
        raise ValueError(
            f"The learning rate rises to {peak:.3g}, which is a rate for SGD. Muon takes AdamW's: try 0.001, or "
            "0.0001 to fine-tune. To keep this one, add allow_high_rate: true beside the optimizer's name."
        )


def _peak(scheduler: LRScheduler) -> float:
    """Sampled on a copy, up to where it first falls. Schedulers keep their peak under many names."""
    peak: Any = scheduler()
    with contextlib.suppress(Exception):  # Such as one that has ended, or that needs a metric.
        trial: Any = copy.deepcopy(scheduler)
        for step in sorted({round(1.2**power) for power in range(80)}):
            trial.step(epoch=step)
            if trial() < peak:
                break
            peak = trial()
    return float(peak)


def _named_by(words: Any, layers: list[nn.Layer]) -> set[str]:
    found: set[str] = set()
    for word in words.replace(",", " ").split() if isinstance(words, str) else words:
        named = {param.name for layer in layers for name, param in layer.named_parameters() if word in name}
        if not named:
            warn(f"no_weight_decay_name has {word!r}, which is in no parameter's name.")
        found |= named
    return found
