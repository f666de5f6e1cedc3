"""The fused weights of known model types.

To add a model, add a row to `MODEL_TYPES`: layer or parameter names, each with a function from the model's
config to a layout. Take the column order from the model's `forward`; no shape reveals it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from .infos import FFNInfo, HeadsInfo, LayoutInfo, MLAInfo, QKVInfo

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

MODEL_TYPES: dict[str, Rows] = {
    "llama": _decoder("grouped"),
    "phi3": _decoder("concatenated"),
    "gemma3": _decoder("grouped"),
    "gemma3_text": _decoder("grouped"),
    "ernie4_5": _decoder("grouped"),
    "ernie4_5_moe": _decoder("grouped"),
    "gpt_oss": _decoder("grouped", ffn="interleaved"),
    "qwen3": _decoder("grouped"),
    "qwen3_moe": {**_decoder("grouped"), "weight1": lambda c: FFNInfo()},  # weight1: its grouped-GEMM experts.
    "deepseek_v3": _MLA,
}
