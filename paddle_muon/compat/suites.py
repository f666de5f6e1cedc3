"""Makes `Muon` an optimizer name in PaddleDetection, PaddleSeg, PaddleScience, PaddleOCR and PaddleClas."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, nn

from ..checkpoint.state_dict import HEADER
from ..core.notices import warn
from ..core.validation import require_choice
from ..optimizer import Muon
from ..tracing.watch import when_settled
from .config import group_values, muon_keywords, number
from .patching import Patches

_DECAY_SETTINGS = ("no_weight_decay_name", "one_dim_param_no_weight_decay")


def _build(kind: type[Muon], rate: Any, parameters: Any, models: list[Any], settings: Mapping[str, Any]) -> Muon:
    """The suites pass None for what a config leaves out."""
    keywords = muon_keywords({key: value for key, value in settings.items() if value is not None}, _DECAY_SETTINGS)
    words, vectors = (keywords.pop(key, None) for key in _DECAY_SETTINGS)
    layers = [model for model in models if isinstance(model, nn.Layer)]  # PaddleScience also lists equations.
    require_choice("one_dim_param_no_weight_decay", vectors, (True, False, None))
    if words or vectors:
        exempt = _named_by(words or [], layers)
        exempt |= {param.name for model in models for param in model.parameters() if vectors and param.ndim <= 1}
        chosen = keywords.get("apply_decay_param_fun", bool)
        keywords["apply_decay_param_fun"] = lambda name: name not in exempt and chosen(name)
    optimizer = kind(number(rate), parameters, model=layers[0] if len(layers) == 1 else layers or None, **keywords)
    if paddle.distributed.get_rank() == 0:  # A config has no other way to ask for it.
        when_settled(optimizer, lambda: print(optimizer.summary()))
    return optimizer


def _named_by(words: Any, layers: list[nn.Layer]) -> set[str]:
    found: set[str] = set()
    for word in words.replace(",", " ").split() if isinstance(words, str) else words:
        named = {param.name for layer in layers for name, param in layer.named_parameters() if word in name}
        if not named:
            warn(f"no_weight_decay_name has {word!r}, which is in no parameter's name.")
        found |= named
    return found


class MuonFactory:
    """The suites' usual form of an optimizer: built from the config, and then called with the models."""

    def __init__(self, learning_rate: Any = 1e-3, **settings: Any) -> None:
        self._rate, self._settings = learning_rate, settings

    def __call__(self, model_list: Any) -> Muon:
        models = list(model_list) if isinstance(model_list, (list, tuple)) else [model_list]
        if not models or any(model is None or isinstance(model, Tensor) for model in models):
            raise TypeError(
                "Muon needs the model itself, in dynamic mode, but the trainer gave it parameters or nothing. "
                "Check the optimizer's scope, or upgrade the suite."
            )
        params = {id(param): param for model in models for param in model.parameters()}
        return _build(Muon, self._rate, list(params.values()), models, self._settings)


class _DetectionMuon(Muon):
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """PaddleDetection fills the keys that a file lacks from this optimizer, so another's would load as zeros."""
        own = self.state_dict()
        if state_dict.get(HEADER) == own[HEADER] and any(
            isinstance(state_dict[k], Tensor) for k in state_dict.keys() - own
        ):
            raise ValueError(
                "The .pdopt file is another optimizer's, so Muon would go on with no momentum. Resume with that "
                "optimizer, or give the weights as pretrain_weights."
            )
        super().set_state_dict(state_dict)


def _patch_detection(patches: Patches, module: ModuleType) -> None:
    stock = module.OptimizerBuilder.__call__

    @functools.wraps(stock)
    def build(self: Any, learning_rate: Any, model: Any = None) -> Any:
        """It takes AdamW's path, the only one on which `regularizer` does not replace `weight_decay`."""
        if self.optimizer["type"] not in ("Muon", "muon"):
            return stock(self, learning_rate, model)
        if "grad_clip" in self.optimizer:
            raise ValueError(
                "PaddleDetection gives Muon its grad_clip. Set OptimizerBuilder's clip_grad_by_norm instead."
            )

        def muon(learning_rate: Any, parameters: Any, **settings: Any) -> Muon:
            for group in (each for each in parameters if isinstance(each, dict)):
                group.update(group_values(group))
            return _build(_DetectionMuon, learning_rate, parameters, [model], settings)

        builder = copy.copy(self)
        builder.optimizer = {**self.optimizer, "type": "AdamW"}
        with Patches() as meanwhile:
            meanwhile.set(module, "optimizer", SimpleNamespace(AdamW=muon))
            return stock(builder, learning_rate, model)

    patches.set(module.OptimizerBuilder, "__call__", build)


def _patch_segmentation(patches: Patches, module: ModuleType) -> None:
    def factory(weight_decay: Any = None, grad_clip_cfg: Any = None, custom_cfg: Any = None, **settings: Any) -> Any:
        decay = number(0.01 if weight_decay is None else weight_decay)
        settings.pop("_inherited_", None)  # PaddleSeg removes it only if a base file has an optimizer.
        custom_cfg = custom_cfg and [{**each, **group_values(each)} for each in custom_cfg]
        if isinstance(decay, str) and any("weight_decay_mult" in each for each in custom_cfg or ()):
            raise ValueError(f"weight_decay_mult cannot scale the function {decay!r}. Give weight_decay a number.")
        # It scales the decay for custom_cfg's groups, and takes only a float.
        base = module.BaseOptimizer(
            float(decay) if isinstance(decay, (int, float)) else None, grad_clip_cfg, custom_cfg
        )
        settings = {**base.args, "weight_decay": decay, **settings}
        return lambda model, lr: _build(Muon, lr, base._collect_params(model), [model], settings)

    factory.__name__ = "Muon"
    patches.set_item(module.manager.OPTIMIZERS.components_dict, "Muon", factory)


def install(patches: Patches) -> None:
    patches.when_imported("ppdet.optimizer.optimizer", functools.partial(_patch_detection, patches))
    patches.when_imported("paddleseg.optimizers.optimizer", functools.partial(_patch_segmentation, patches))
    for name in ("ppsci.optimizer", "ppocr.optimizer.optimizer", "ppcls.optimizer.optimizer"):
        patches.when_imported(name, lambda module: patches.set(module, "Muon", MuonFactory))
