"""Makes `Muon` an optimizer name in PaddleDetection, PaddleSeg, PaddleScience, PaddleOCR, PaddleClas and PaddleX."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.regularizer import WeightDecayRegularizer

from ..optimizer import Muon
from .config import group_values, number
from .patching import Patches
from .suite_optimizer import Suite, build, is_sgds_l2

_NAMES = ("Muon", "muon")
_BASE = "_BASE_"
_DETECTION = Suite(0.01, "ppdet.engine.trainer", lambda module: module.logger)
_SEGMENTATION = Suite(0.01, "paddleseg.utils.logger", lambda module: module)
_SCIENCE = Suite(0.001, "ppsci.utils.logger", lambda module: module)
_OCR = Suite(0.01, "ppocr.utils.logging", lambda module: module.get_logger())
_CLASSIFICATION = Suite(0.0, "ppcls.utils.logger", lambda module: module)


class MuonFactory:
    """The suites' usual form of an optimizer: built from the config, and then called with the models."""

    def __init__(self, suite: Suite, /, learning_rate: Any = 1e-3, **settings: Any) -> None:
        """PaddleOCR and PaddleClas pass what a `regularizer` section gives as `weight_decay`."""
        decay = settings.get("weight_decay")
        is_section = settings.pop("from_regularizer", False) or isinstance(decay, WeightDecayRegularizer)
        if is_section or (suite is not _SCIENCE and is_sgds_l2(settings)):
            settings["regularizer"] = settings.pop("weight_decay", None)
        self._suite, self._rate, self._settings = suite, learning_rate, settings

    def __call__(self, model_list: Any) -> Muon:
        models = list(model_list) if isinstance(model_list, (list, tuple)) else [model_list]
        if not models or any(model is None or isinstance(model, Tensor) for model in models):
            raise TypeError(
                "Muon needs the model itself, in dynamic mode, but the trainer gave it parameters or nothing. "
                "Check the optimizer's scope, or upgrade the suite."
            )
        params = {id(param): param for model in models for param in model.parameters()}
        return build(self._suite, self._rate, list(params.values()), models, self._settings)


def _add_factory(patches: Patches, suite: Suite, module: ModuleType) -> None:
    for name in _NAMES:
        patches.set(module, name, functools.partial(MuonFactory, suite))


def _patch_builder(patches: Patches, module: ModuleType) -> None:
    """PaddleOCR's and PaddleClas's. A `weight_decay` that the user has added wins over the stock `regularizer`."""
    stock = getattr(module, "build_optimizer", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def build_optimizer(config: Any, *arguments: Any, **options: Any) -> Any:
        config = copy.deepcopy(config)
        if isinstance(config, Mapping):
            sections: list[Any] = [config] * (config.get("name") in _NAMES)
        else:  # PaddleClas may list several.
            sections = [each[name] for each in config for name in _NAMES if name in each]
        for section in sections:
            if "grad_clip" in section:
                raise ValueError("The trainer gives Muon its grad_clip. Set clip_norm beside the name, as for AdamW.")
            if "weight_decay" in section or section.get("regularizer") is None:
                section.pop("regularizer", None)
            if "weight_decay" not in section and module.__name__.startswith("ppocr"):
                section["from_regularizer"] = True
        return stock(config, *arguments, **options)

    patches.set(module, "build_optimizer", build_optimizer)


def _patch_loader(patches: Patches, name: str, module: ModuleType) -> None:
    """PaddleOCR and PaddleClas have no way to override a config from a file. This gives them PaddleDetection's."""
    stock: Callable[[str], Any] | None = getattr(module, name, None)
    if stock is None:  # Another project's module of that name.
        return

    @functools.wraps(stock)
    def load(path: str, *, within: tuple[str, ...] = ()) -> Any:
        if os.path.realpath(path) in within:
            raise ValueError(f"{path} is its own {_BASE}. Name the stock config there.")
        config = stock(path)
        bases = config.pop(_BASE, []) if isinstance(config, dict) else []
        for base in reversed([bases] if isinstance(bases, str) else bases):
            inherited = load(os.path.join(os.path.dirname(path), base), within=(*within, os.path.realpath(path)))
            config = _overridden(inherited, config)
        return config

    patches.set(module, name, load)


def _overridden(base: Any, changes: Mapping[str, Any]) -> Any:
    for key, value in changes.items():
        is_section = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        base[key] = _overridden(base[key], value) if is_section else value
    return base


def _patch_detection(patches: Patches, module: ModuleType) -> None:
    stock = module.OptimizerBuilder.__call__
    default = inspect.signature(module.OptimizerBuilder.__init__).parameters["regularizer"].default

    @functools.wraps(stock)
    def build_optimizer(self: Any, learning_rate: Any, model: Any = None) -> Any:
        """It takes AdamW's path, the only one on which `regularizer` does not replace `weight_decay`."""
        if self.optimizer["type"] not in _NAMES:
            return stock(self, learning_rate, model)
        if "grad_clip" in self.optimizer:
            raise ValueError(
                "PaddleDetection gives Muon its grad_clip. Set OptimizerBuilder's clip_grad_by_norm instead."
            )

        def muon(learning_rate: Any, parameters: Any, **settings: Any) -> Muon:
            for group in (item for item in parameters if isinstance(item, dict)):
                group.update(group_values(group))
            section = self.regularizer
            if isinstance(section, Mapping) and (section is not default or "momentum" in settings):
                kind = getattr(paddle.regularizer, f"{section['type']}Decay")
                settings["regularizer"] = kind(number(section["factor"]))
            elif not section:  # The config has turned it off.
                settings.setdefault("weight_decay", None)
            return build(_DETECTION, learning_rate, parameters, [model], settings)

        builder = copy.copy(self)
        builder.optimizer = {**self.optimizer, "type": "AdamW"}
        with Patches() as meanwhile:
            meanwhile.set(module, "optimizer", SimpleNamespace(AdamW=muon))
            return stock(builder, learning_rate, model)

    patches.set(module.OptimizerBuilder, "__call__", build_optimizer)


def _patch_segmentation(patches: Patches, module: ModuleType) -> None:
    def factory(grad_clip_cfg: Any = None, custom_cfg: Any = None, **settings: Any) -> Any:
        decay = number(settings.get("weight_decay"))
        settings.pop("_inherited_", None)  # PaddleSeg removes it only if a base file has an optimizer.
        custom_cfg = custom_cfg and [{**group, **group_values(group)} for group in custom_cfg]
        if isinstance(decay, str) and any("weight_decay_mult" in group for group in custom_cfg or ()):
            raise ValueError(f"weight_decay_mult cannot scale the function {decay!r}. Give weight_decay a number.")
        # It scales the decay for custom_cfg's groups, and takes only a float.
        base = module.BaseOptimizer(
            float(decay) if isinstance(decay, (int, float)) else None, grad_clip_cfg, custom_cfg
        )
        settings = {"grad_clip": base.args.get("grad_clip"), **settings}
        if is_sgds_l2(settings):
            settings["regularizer"] = settings.pop("weight_decay")
        return lambda model, lr: build(_SEGMENTATION, lr, base._collect_params(model), [model], settings)

    factory.__name__ = "Muon"
    for name in _NAMES:
        patches.set_item(module.manager.OPTIMIZERS.components_dict, name, factory)


def _patch_paddlex(patches: Patches, module: ModuleType) -> None:
    """PaddleX takes any section in its own config, and passes only its own few settings on to the suite."""
    stock = module.BaseTrainer.__init__

    @functools.wraps(stock)
    def init(self: Any, config: Any, *arguments: Any, **options: Any) -> None:
        if _names_muon(config):
            raise ValueError(
                "PaddleX does not pass an optimizer on from its own config or from -o, so it would not train with "
                "Muon. Name Muon in a copy of the suite's config, and pass -o Train.basic_config_path=<that file>."
            )
        stock(self, config, *arguments, **options)

    patches.set(module.BaseTrainer, "__init__", init)


def _names_muon(section: Mapping[str, Any]) -> bool:
    sections = (value for value in section.values() if isinstance(value, Mapping))
    return any(section.get(key) in _NAMES for key in ("name", "type", "optimizer")) or any(map(_names_muon, sections))


def install(patches: Patches) -> None:
    partial = functools.partial
    for name, patch in {
        "ppdet.optimizer.optimizer": partial(_patch_detection, patches),
        "paddleseg.optimizers.optimizer": partial(_patch_segmentation, patches),
        "ppsci.optimizer": partial(_add_factory, patches, _SCIENCE),
        "ppocr.optimizer.optimizer": partial(_add_factory, patches, _OCR),
        "ppcls.optimizer.optimizer": partial(_add_factory, patches, _CLASSIFICATION),
        "ppocr.optimizer": partial(_patch_builder, patches),
        "ppcls.optimizer": partial(_patch_builder, patches),
        "tools.program": partial(_patch_loader, patches, "load_config"),
        "ppcls.utils.config": partial(_patch_loader, patches, "parse_config"),
        "paddlex.modules.base.trainer": partial(_patch_paddlex, patches),
    }.items():
        patches.when_imported(name, patch)
