"""The optimizer's settings, checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .validation import require_choice, require_count, require_number

MODES = {
    "per_head": "per_head",
    "qkv_sep": "qkv_sep",
    "full": "full",
    "split_head": "per_head",
    "split_qkv": "qkv_sep",
    "fused_qkv": "full",
}
_MOST_GROUP_BYTES = 4 * (2**31 - 1)  # Many GPU kernels index with 32 bits.


@dataclass
class Options:
    momentum: float
    nesterov: bool
    weight_decay: float
    apply_decay_param_fun: Callable[[str], bool] | None
    lr_ratio: Callable[[Any], float] | None
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    adam_lr_ratio: float
    adam_weight_decay: float | None
    version: int
    extra_scale: float
    qkv_mode: str
    ffn_split: bool
    max_group_bytes: int
    weight_decay_mode: str
    normuon_beta: float | None
    on_nonfinite: str

    def __post_init__(self) -> None:
        for name in ("momentum", "adam_beta1", "adam_beta2"):
            setattr(self, name, require_number(name, getattr(self, name), below=1))
        self.weight_decay = require_number("weight_decay", self.weight_decay)
        self.adam_lr_ratio = require_number("adam_lr_ratio", self.adam_lr_ratio)
        self.adam_epsilon = require_number("adam_epsilon", self.adam_epsilon, positive=True)
        self.extra_scale = require_number("muon_extra_scale_factor", self.extra_scale, positive=True)
        if self.adam_weight_decay is not None:
            self.adam_weight_decay = require_number("adam_weight_decay", self.adam_weight_decay)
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
        self.qkv_mode = MODES[self.qkv_mode]
        self.max_group_bytes = min(require_count("muon_max_group_bytes", self.max_group_bytes), _MOST_GROUP_BYTES)

    @property
    def max_elements(self) -> int:
        return max(1, self.max_group_bytes // 4)

    def shape_scale(self, fan_in: int, fan_out: int) -> float:
        square = {1: max(1, fan_out / fan_in), 2: fan_out / fan_in, 3: max(fan_in, fan_out)}[self.version]
        return self.extra_scale * square**0.5
