"""The fused weights of known model types. Each column order comes from the model's `forward`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from .infos import Blocks, FFNInfo, HeadsInfo, LayoutInfo, MLAInfo, QKVInfo

Rows = dict[str, Callable[[Any], LayoutInfo]]


def _kv_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def _decoder(qkv: Literal["grouped", "concatenated"], ffn: Literal["halves", "interleaved"] = "halves") -> Rows:
    return {
        "q_proj": lambda c: HeadsInfo(c.num_attention_heads),
        "k_proj": lambda c: HeadsInfo(_kv_heads(c)),
        "v_proj": lambda c: HeadsInfo(_kv_heads(c)),
        "qkv_proj": lambda c: QKVInfo(c.num_attention_heads, _kv_heads(c), order=qkv),
        "gate_up_proj": lambda c: FFNInfo(order=ffn),
        "up_gate_proj": lambda c: FFNInfo(order=ffn),
    }


def _mla_query(c: Any) -> MLAInfo:
    return MLAInfo("q_b_proj", c.num_attention_heads, (c.qk_nope_head_dim, c.qk_rope_head_dim))


_MLA: Rows = {
    **_decoder("grouped"),
    "q_proj": _mla_query,
    "q_b_proj": _mla_query,
    "kv_a_proj_with_mqa": lambda c: MLAInfo("kv_a_proj", c.num_attention_heads, (c.kv_lora_rank, c.qk_rope_head_dim)),
    "kv_b_proj": lambda c: MLAInfo("kv_b_proj", c.num_attention_heads, (c.qk_nope_head_dim, c.v_head_dim)),
    "o_proj": lambda c: MLAInfo("o_proj", c.num_attention_heads),
}


def _delta_net(c: Any, *, projections: bool) -> Blocks:
    values = c.linear_num_value_heads // c.linear_num_key_heads
    sizes = [c.linear_key_head_dim] * 2 + [values * c.linear_value_head_dim] * 2 if projections else [values] * 2
    return Blocks(sizes, repeats=c.linear_num_key_heads)


_QWEN3_NEXT: Rows = {
    **_decoder("grouped"),
    "qkv_proj": lambda c: QKVInfo(c.num_attention_heads, _kv_heads(c), order="grouped", gate="pairs"),
    "in_proj_qkvz": lambda c: _delta_net(c, projections=True),
    "in_proj_ba": lambda c: _delta_net(c, projections=False),
}
_MOE: Rows = {**_decoder("grouped"), "weight1": lambda c: FFNInfo()}  # weight1: its grouped-GEMM experts.
# A vision tower has a config of its own, which may name the same model type.
_WITH_VISION: Rows = {**_MOE, "qkv": lambda c: QKVInfo(c.num_heads, order="concatenated")}
_VISION_LANGUAGE = ("glm4v_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm_ocr")

MODEL_TYPES: dict[str, Rows] = {
    "llama": _decoder("grouped"),
    "phi3": _decoder("concatenated"),
    "gemma3": _decoder("grouped"),
    "gemma3_text": _decoder("grouped"),
    "ernie4_5": _decoder("grouped"),
    "ernie4_5_moe": _decoder("grouped"),
    "gpt_oss": _decoder("grouped", ffn="interleaved"),
    "qwen2": _decoder("grouped"),
    "qwen3": _decoder("grouped"),
    "qwen2_moe": _MOE,
    "qwen3_moe": _MOE,
    "glm4_moe": _MOE,
    "qwen3_next": _QWEN3_NEXT,
    "deepseek_v3": _MLA,
    **{name + part: _WITH_VISION for name in _VISION_LANGUAGE for part in ("", "_text", "_vision")},
}


def register_model_type(name: str, layouts: Mapping[str, LayoutInfo | Callable[[Any], LayoutInfo]]) -> None:
    """Gives layouts to every model whose `config.model_type` is `name`, in optimizers that are built from now on.

    These win over the forward pass. The built-in types do not: `llama`, `gemma3`, `ernie4_5`, `qwen2`, `qwen3`,
    `qwen3_next`, `glm4_moe`, `phi3`, `gpt_oss`, `deepseek_v3`, and their MoE and vision variants.

    Args:
        name: The model type. For one that is known, these layouts are added to its own, and win.
        layouts: From the end of a layer's or parameter's name, such as "c_attn" or "mlp.fc1", to a layout, or to a
            function that takes the model's config and returns one.

    Examples:
        >>> from paddle_muon import FFNInfo, QKVInfo, register_model_type
        >>> qkv = lambda config: QKVInfo(config.n_head, order="concatenated")
        >>> register_model_type("my_gpt", {"c_attn": qkv, "mlp.fc1": FFNInfo()})
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be the config's model_type, a string, not {name!r}.")
    if not isinstance(layouts, Mapping):
        raise TypeError(f"layouts must be a dict from layers' names to layouts, not {type(layouts).__name__}.")
    rows: Rows = {}
    for key, value in layouts.items():
        if not isinstance(key, str) or not re.fullmatch(r"\w+(\.\w+)*", key):
            raise ValueError(
                f'layouts has the key {key!r}. Write the end of a name, such as "attn.qkv", not a pattern.'
            )
        if isinstance(value, type) or not (isinstance(value, LayoutInfo) or callable(value)):
            raise TypeError(f"layouts[{key!r}] must be a layout, such as FFNInfo(), or a function, not {value!r}.")
        rows[key.removesuffix(".weight")] = functools.partial(_registered, key, value)
    MODEL_TYPES[name] = MODEL_TYPES.get(name, {}) | rows


def _registered(key: str, value: Any, config: Any) -> LayoutInfo:
    layout = value if isinstance(value, LayoutInfo) else value(config)
    if not isinstance(layout, LayoutInfo):
        raise TypeError(f"register_model_type's function for {key!r} must return a layout, not {layout!r}.")
    return layout


def is_registered(row: Callable[[Any], LayoutInfo]) -> bool:
    return isinstance(row, functools.partial) and row.func is _registered
