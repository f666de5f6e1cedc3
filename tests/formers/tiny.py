"""Tiny PaddleFormers models, and short runs of the real Trainer on them."""

import importlib
import sys
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments

from paddle_muon import Muon

HEADS, KV_HEADS, HEAD_DIM, WIDTH, INNER, WORDS, LENGTH = 4, 2, 8, 32, 24, 50, 8
RATE, DECAY, STEPS, BATCH = 0.01, 0.1, 4, 4

_CLASSES = {
    "llama": ("LlamaConfig", "LlamaForCausalLM", {}),
    "phi3": ("Phi3Config", "Phi3ForCausalLM", {}),
    "gemma3_text": ("Gemma3TextConfig", "Gemma3ForCausalLM", {"layer_types": ["full_attention"] * 2}),
    "ernie4_5": ("Ernie4_5Config", "Ernie4_5ForCausalLM", {"apply_rope_fusion": False}),
    "gpt_oss": ("GptOssConfig", "GptOssForCausalLM", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "ernie4_5_moe": (
        "Ernie4_5_MoeConfig",
        "Ernie4_5_MoeForCausalLM",
        {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 12, "moe_layer_start_index": 1},
    ),
}
MODEL_TYPES = ["llama", "phi3", "gemma3_text", "ernie4_5", "gpt_oss"]


def make_model(model_type="ernie4_5", pipeline=False, **changes):
    config_name, model_name, extra = _CLASSES[model_type]
    model_name += "Pipe" * pipeline
    package = f"paddleformers.transformers.{model_type}"
    settings = {
        "vocab_size": WORDS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "pad_token_id": 0,
        "tie_word_embeddings": False,
        "fuse_rms_norm": False,
        "use_cache": False,
    }
    config = getattr(importlib.import_module(f"{package}.configuration"), config_name)(**settings | extra | changes)
    model = getattr(importlib.import_module(f"{package}.modeling"), model_name)(config)
    rng = np.random.default_rng(0)
    for param in model.parameters():
        centre = 1.0 if len(param.shape) == 1 else 0.0
        param.set_value((centre + 0.1 * rng.standard_normal(param.shape)).astype(np.float32))
    return model


class HalfModel(paddle.nn.Layer):
    """Real bf16 weights. The CPU has no bf16 products, so it casts them as it uses them."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.embed = paddle.nn.Embedding(WORDS, WIDTH)
        self.hidden = paddle.nn.LayerList([paddle.nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(2)])
        self.lm_head = paddle.nn.Linear(WIDTH, WORDS, bias_attr=False)
        self.to(dtype="bfloat16")

    def forward(self, input_ids, labels):
        x = paddle.nn.functional.embedding(input_ids, self.embed.weight.astype("float32"))
        for layer in self.hidden:
            x = (x @ layer.weight.astype("float32")).tanh()
        return paddle.nn.functional.cross_entropy(x @ self.lm_head.weight.astype("float32"), labels)


class ExpertModel(paddle.nn.Layer):
    """Expert n takes the rows that rank n reads, so that no token has to travel."""

    def __init__(self, experts=(0, 1)):
        super().__init__()
        self.embed, self.lm_head = paddle.nn.Embedding(WORDS, WIDTH), paddle.nn.Linear(WIDTH, WORDS, bias_attr=False)
        self.dense = paddle.nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.experts = paddle.nn.LayerDict({str(n): paddle.nn.Linear(WIDTH, WIDTH, bias_attr=False) for n in experts})
        for name, param in self.named_parameters():
            param.set_value(0.2 * np.random.default_rng(list(name.encode())).standard_normal(param.shape, np.float32))

    def forward(self, input_ids, labels):
        x, count = self.dense(self.embed(input_ids)).tanh(), len(self.experts)
        x = paddle.stack([expert(x[n::count]) for n, expert in enumerate(self.experts.values())], 1).flatten(0, 1)
        return paddle.nn.functional.cross_entropy(self.lm_head(x.tanh()), labels)


def with_lora(model):
    from paddleformers.peft import LoRAConfig, LoRAModel

    paddle.seed(0)
    model = LoRAModel(model, LoRAConfig(target_modules=[".*qkv_proj.*"], r=4, dtype="float32"))
    model.mark_only_lora_as_trainable()
    return model


def ernie_stage():
    """The module of the ernie_pretrain stage's Trainer. Its models import a module that Paddle 3.3.1 lacks."""
    sys.modules.setdefault("paddle.incubate.fp8", mock.MagicMock())
    return importlib.import_module("paddleformers.cli.train.ernie_pretrain.src.trainers.pretraining_trainer")


def scrambled(model):
    """So that only a run that loads its checkpoint can end right."""
    for param in model.parameters():
        param.set_value(paddle.randn(param.shape).astype(param.dtype))
    return model


def rows():
    tokens = np.random.default_rng(1).integers(1, WORDS, (STEPS * BATCH, LENGTH + 1))
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]


class Rows(paddle.io.Dataset):
    def __init__(self):
        self.rows = rows()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class NormLog(TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_log(self, args, state, control, logs=None, **_):
        if "global_norm" in logs:
            self.norms.append(logs["global_norm"])


def make_arguments(directory, **changes):
    """Every step sees the next `BATCH` rows, however ranks and micro-batches share them."""
    peers = changes.get("tensor_model_parallel_size", 1) * changes.get("pipeline_model_parallel_size", 1)
    shares = paddle.distributed.get_world_size() // peers * changes.get("gradient_accumulation_steps", 1)
    settings = {
        "output_dir": str(directory),
        "optim": "muon",
        "device": paddle.get_device().partition(":")[0],
        "report_to": "none",
        "amp_master_grad": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // shares,
        "learning_rate": RATE,
        "weight_decay": DECAY,
        "dataloader_shuffle": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "save_to_hf": False,
    }
    return TrainingArguments(**settings | changes)


def make_trainer(model, directory, trainer_class=Trainer, **changes):
    log = NormLog()
    trainer = trainer_class(
        model=model, args=make_arguments(directory, **changes), train_dataset=Rows(), callbacks=[log]
    )
    trainer.logged_norms = log.norms
    return trainer


SAVING = {"save_strategy": "steps", "save_steps": STEPS // 2}
HALFWAY = f"checkpoint-{STEPS // 2}"


def weights_of(model):
    return {name: param.astype("float32").numpy() for name, param in model.named_parameters()}


def train(model, directory, trainer_class=Trainer, resume=None, **changes):
    trainer = make_trainer(model, directory, trainer_class, **changes)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def own_loop(model, main_grad=False, **options):
    """What the Trainer's defaults should come to, with no PaddleFormers and no compat. Returns each step's norm."""
    if main_grad:
        MixPrecisionLayer(model, dtype="bfloat16")
    schedule = paddle.optimizer.lr.LambdaDecay(RATE, lambda step: (STEPS - step) / STEPS)
    exempt = {param.name for name, param in model.named_parameters() if "norm" in name or "bias" in name}
    defaults = {"weight_decay": DECAY, "adam_beta2": 0.999, "muon_qkv_update_mode": "per_head", "ns_steps": 5}
    optimizer = Muon(
        schedule,
        model=model,
        apply_decay_param_fun=lambda name: name not in exempt,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
        **defaults | options,
    )
    norms, data = [], rows()
    for start in range(0, len(data), BATCH):
        batch = {key: paddle.to_tensor(np.stack([row[key] for row in data[start : start + BATCH]])) for key in data[0]}
        output = model(**batch)
        (output if isinstance(output, paddle.Tensor) else output[0]).backward()
        grads = [param.main_grad if main_grad else param.grad for param in model.parameters()]
        norms.append(sum(grad.square().sum().item() for grad in grads if grad is not None) ** 0.5)
        optimizer.step()
        schedule.step()
        optimizer.clear_grad()
    return norms


def worst_difference(got, want, start):
    """The largest error of any parameter's change, relative to that change."""
    return max(np.linalg.norm(got[name] - want[name]) / np.linalg.norm(want[name] - start[name]) for name in want)
