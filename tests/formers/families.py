"""A tiny model of each PaddleFormers family that can be built without paddlefleet, with a forward pass for it."""

import abc
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import numpy as np
import paddle
from helpers import randn


class _Anything(abc.ABCMeta):
    def __getattr__(cls, name):
        if name.endswith("_rules"):
            return {}
        if name.startswith("_"):
            raise AttributeError(name)
        return (type if name.endswith(("Model", "Layer")) else _Anything)(name, (), {})


class _AbsentFleet(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Satisfies the imports of paddlefleet, which is not on PyPI. The classes that are tested use none of it."""

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("paddlefleet") else None

    def create_module(self, spec):
        module = types.ModuleType(spec.name)
        module.__getattr__ = lambda name: getattr(_Anything("", (), {}), name)
        return module

    def exec_module(self, module):
        pass


SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
    "fuse_rms_norm": False,
    "use_cache": False,
}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
GLM_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "first_k_dense_replace": 1}
MLA = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
YARN = {"rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 64}}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}


def rope(*sections):
    settings = {"rope_type": "default", "type": "default", "mrope_section": list(sections), "rope_theta": 1e4}
    return {"rope_scaling": dict(settings), "rope_parameters": settings}


TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 24, "num_heads": 4, "patch_size": 2, "out_hidden_size": 32}
QWEN3_TOWER = TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
FAMILIES = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", {}),
    "phi3": ("Phi3ForCausalLM", "Phi3Config", {}),
    "gemma3_text": ("Gemma3ForCausalLM", "Gemma3TextConfig", {"layer_types": ["full_attention"] * 2}),
    "ernie4_5": ("Ernie4_5ForCausalLM", "Ernie4_5Config", {"apply_rope_fusion": False}),
    "ernie4_5_moe": (  # Dense layers only: its experts need kernels that only a GPU has.
        "Ernie4_5_MoeForCausalLM",
        "Ernie4_5_MoeConfig",
        {
            "moe_num_experts": 4,
            "moe_k": 2,
            "moe_intermediate_size": 12,
            "moe_layer_start_index": 2,
            "num_nextn_predict_layers": 0,
        },
    ),
    "gpt_oss": ("GptOssForCausalLM", "GptOssConfig", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "qwen2": ("Qwen2ForCausalLMDeprecated", "Qwen2Config", {}),
    "qwen3": ("Qwen3ForCausalLMDeprecated", "Qwen3Config", {}),
    "qwen2_moe": ("Qwen2MoeForCausalLMDeprecated", "Qwen2MoeConfig", MOE),
    "qwen3_moe": ("Qwen3MoeForCausalLMDeprecated", "Qwen3MoeConfig", MOE),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        "Qwen3NextConfig",
        MOE | DELTA_NET | {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 0.5},
    ),
    "glm4_moe": ("Glm4MoeForCausalLMDeprecated", "Glm4MoeConfig", GLM_MOE),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        "DeepseekV3Config",
        GLM_MOE
        | MLA
        | YARN
        | {"head_dim": 4, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "n_shared_experts": 1},
    ),
    "glm4v_moe text": ("Glm4vMoeTextModel", "Glm4vMoeTextConfig", GLM_MOE | rope(1, 1, 0)),
    "glm4v_moe vision": ("Glm4vMoeVisionModel", "Glm4vMoeVisionConfig", TOWER | {"image_size": 8}),
    "qwen2_5_vl text": ("Qwen2_5_VLTextModel", "Qwen2_5_VLTextConfig", rope(2, 1, 1)),
    "qwen2_5_vl vision": ("Qwen2_5_VisionTransformerPretrainedModel", "Qwen2_5_VLVisionConfig", TOWER),
    "qwen3_vl text": ("Qwen3VLTextModel", "Qwen3VLTextConfig", rope(2, 1, 1)),
    "qwen3_vl vision": ("Qwen3VLVisionModel", "Qwen3VLVisionConfig", QWEN3_TOWER),
    "qwen3_vl_moe text": ("Qwen3VLMoeTextModel", "Qwen3VLMoeTextConfig", MOE | rope(2, 1, 1)),
    "qwen3_vl_moe vision": ("Qwen3VLMoeVisionModel", "Qwen3VLMoeVisionConfig", QWEN3_TOWER),
    "glm_ocr text": ("GlmOcrTextModel", "GlmOcrTextConfig", rope(2, 1, 1)),
    "glm_ocr vision": ("GlmOcrVisionModel", "GlmOcrVisionConfig", TOWER),
}


def build(family):
    model_name, config_name, extra = FAMILIES[family]
    package = f"paddleformers.transformers.{family.split()[0]}"
    importlib.import_module("paddleformers.trainer.trainer")  # It must know that paddlefleet is missing.
    with (
        mock.patch.object(sys, "meta_path", [*sys.meta_path, _AbsentFleet()]),
        mock.patch("paddleformers.utils.import_utils.is_paddlefleet_available", lambda: True),
    ):
        modeling = importlib.import_module(f"{package}.modeling")
    for name in [name for name in sys.modules if name.startswith("paddlefleet")]:
        del sys.modules[name]
    settings = extra if "vision" in family else SIZES | extra
    config = getattr(importlib.import_module(f"{package}.configuration"), config_name)(**settings)
    config._attn_implementation, config.fuse_rms_norm = "eager", False
    paddle.seed(0)
    model = getattr(modeling, model_name)(config)
    for seed, param in enumerate(model.parameters()):
        param.set_value((param.ndim == 1) + 0.2 * randn(*param.shape, seed=seed))
    if "vision" in family:
        patches = paddle.to_tensor(randn(16, 3 * config.temporal_patch_size * 4))
        return model, lambda: model(patches, paddle.to_tensor([[1, 4, 4]]))
    ids = paddle.to_tensor(np.arange(1, 49).reshape(2, 24))
    if family == "glm4v_moe text":  # It refuses its own input_ids.
        return model, lambda: model(inputs_embeds=model.embed_tokens(ids))
    return model, lambda: model(input_ids=ids)
