"""The optimizer's settings, checked."""

from __future__ import annotations

import inspect
import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle.regularizer import L2Decay, WeightDecayRegularizer

from .._paddle import optimizers
from .validation import require_choice, require_count, require_epsilon, require_number

MODES = {
    "per_head": "per_head",
    "qkv_sep": "qkv_sep",
    "full": "full",
    "split_head": "per_head",
    "split_qkv": "qkv_sep",
    "fused_qkv": "full",
}
UPDATE_SIZES = ("fixed", "like_adamw")
_USUAL_SIZE = 0.2
_MOST_BF16_MOMENTUM = 0.99
_MOST_GROUP_BYTES = 4 * (2**31 - 1)  # Many GPU kernels index with 32 bits.

Schedulable = float | Callable[[int], float]
"""A number, or a function that takes the number of updates made so far."""
SCHEDULABLE = {"momentum": 1.0, "weight_decay": math.inf, "adam_weight_decay": math.inf}
"""The settings that may be functions of the step, and what each must stay below."""


def require_schedulable(name: str, value: Any, below: float) -> Schedulable:
    if name.rstrip('"]').endswith("weight_decay") and isinstance(value, WeightDecayRegularizer):
        if not isinstance(value, L2Decay):
            raise TypeError(
                f"{name} is decoupled, as in AdamW, so it takes a number or an L2Decay, not {type(value).__name__}. "
                "To add that to a gradient, use ParamAttr(regularizer=)."
            )
        value = optimizers.coefficient(value)
    if not callable(value):
        return require_number(name, value, below=below)
    try:
        inspect.signature(value).bind(0)
    except TypeError:
        raise TypeError(
            f"{name} must be a number, or a function that takes the step, such as lambda step: 0.9, not "
            f"{reprlib.repr(value)}."
        ) from None
    except ValueError:  # Some built-in functions have no signature.
        pass
    return value


@dataclass
class Options:
    momentum: Schedulable
    nesterov: bool
    weight_decay: Schedulable
    apply_decay_param_fun: Callable[[str], bool] | None
    lr_ratio: Callable[[Any], float] | None
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    adam_lr_ratio: float
    adam_weight_decay: Schedulable | None
    version: int
    extra_scale: float
    qkv_mode: str
    ffn_split: bool
    max_group_bytes: int
    weight_decay_mode: str
    normuon_beta: float | None
    on_nonfinite: str
    max_skipped_steps: int | None = None
    metrics_every: int | None = None
    momentum_dtype: str = "float32"
    compact_master: bool = False
    amsgrad: bool = False
    update_size: str = "fixed"

    def __post_init__(self) -> None:
        for name in ("adam_beta1", "adam_beta2"):
            setattr(self, name, require_number(name, getattr(self, name), below=1))
        for name, limit in SCHEDULABLE.items():
            if name != "adam_weight_decay" or self.adam_weight_decay is not None:
                setattr(self, name, require_schedulable(name, getattr(self, name), limit))
        for name in ("max_skipped_steps", "metrics_every"):
            if getattr(self, name) is not None:
                setattr(self, name, require_count(name, getattr(self, name)))
        self.adam_lr_ratio = require_number("adam_lr_ratio", self.adam_lr_ratio)
        self.adam_epsilon = require_epsilon("adam_epsilon", self.adam_epsilon)
        self.extra_scale = require_number("muon_extra_scale_factor", self.extra_scale, positive=True)
        if self.normuon_beta is not None:
            self.normuon_beta = require_number("normuon_beta", self.normuon_beta, below=1)
        for name in ("apply_decay_param_fun", "lr_ratio"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, as for AdamW, not {getattr(self, name)!r}.")
        require_choice("nesterov", self.nesterov, (True, False))
        require_choice("muon_version", self.version, (1, 2, 3))
        require_choice("muon_qkv_update_mode", self.qkv_mode, tuple(MODES))
        require_choice("muon_ffn_split", self.ffn_split, (True, False))
        require_choice("weight_decay_mode", self.weight_decay_mode, ("decoupled", "cautious"))
        require_choice("on_nonfinite", self.on_nonfinite, ("skip", "raise", "ignore"))
        require_choice("momentum_dtype", self.momentum_dtype, ("float32", "bfloat16", "int8"))
        require_choice("compact_master", self.compact_master, (True, False))
        require_choice("amsgrad", self.amsgrad, (True, False))
        require_choice("update_size", self.update_size, UPDATE_SIZES)
        if not callable(self.momentum):
            self.require_momentum_fits(self.momentum)
        self.qkv_mode = MODES[self.qkv_mode]
        self.max_group_bytes = min(require_count("muon_max_group_bytes", self.max_group_bytes), _MOST_GROUP_BYTES)

    def require_momentum_fits(self, momentum: float) -> None:
        if self.momentum_dtype == "bfloat16" and momentum > _MOST_BF16_MOMENTUM:
            raise ValueError(
                f'With a momentum of {momentum:g}, momentum_dtype="bfloat16" would round each step\'s change away. '
                f'Use a momentum of at most {_MOST_BF16_MOMENTUM}, or "float32".'
            )

    @property
    def max_elements(self) -> int:
        return max(1, self.max_group_bytes // 4)

    def shape_scale(self, fan_in: int, fan_out: int, sized: bool = False) -> float:
        """For a block that is `sized` like AdamW's, what its size multiplies."""
        if sized:
            return self.extra_scale / _USUAL_SIZE * max(fan_in, fan_out) ** 0.5
        square = {1: max(1, fan_out / fan_in), 2: fan_out / fan_in, 3: max(fan_in, fan_out)}[self.version]
        return self.extra_scale * square**0.5
