"""`python -m paddle_muon run paddleformers-cli train sft.yaml`, on one rank and on two."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import yaml
from helpers import assert_same
from launching import PATHS, free_ports
from safetensors.numpy import load_file
from tiny import WORDS, make_model

# What PaddleFormers needs on a CPU under any optimizer. It imports this file on every rank.
CPU_SUPPORT = """
import gloo_support, paddle
gloo_support.allow_model_parallel_layers()
paddle.device.synchronize = lambda *_: None
"""
CONFIG = """
stage: SFT
fine_tuning: full
model_name_or_path: model
custom_register_path: cpu_support.py
train_dataset_path: data.jsonl
eval_dataset_path: data.jsonl
train_dataset_prob: "1.0"
train_dataset_type: messages
template_backend: jinja
max_seq_len: 32
random_shuffle: false
mix_strategy: concat
_attn_implementation: eager
use_attn_mask_startend_row_indices: false
device: cpu
fp16_opt_level: O1
compute_type: float32
amp_master_grad: false
report_to: none
do_train: true
max_steps: 4
save_steps: 2
logging_steps: 1
per_device_train_batch_size: 2
learning_rate: 0.01
lr_scheduler_type: constant
weight_decay: 0.0
optim: muon
muon_options:
  normuon_beta: 0.9
  adam_epsilon: 1e-6
  muon_param_info_map:
    o_proj: Blocks([16, 16])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    make_model("llama").save_pretrained(str(folder / "model"))
    words = {f"w{number}": number for number in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "model/tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    about["chat_template"] = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    (folder / "model/tokenizer_config.json").write_text(json.dumps(about))
    texts = np.random.default_rng(0).choice(list(words)[3:], (32, 2, 6))
    turns = (
        [{"role": role, "content": " ".join(text)} for role, text in zip(("user", "assistant"), pair)] for pair in texts
    )
    (folder / "data.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    (folder / "cpu_support.py").write_text(CPU_SUPPORT)
    return folder


def train(folder, name, ranks=1, config=CONFIG):
    (folder / f"{name}.yaml").write_text(f"{config}output_dir: {name}\n")
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(ranks))), "MASTER_PORT": str(free_ports())}
    variables |= {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": PATHS}
    variables |= {"PADDLE_DISTRI_BACKEND": "gloo", "FLAGS_selected_cpus": "0"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "paddle_muon", "run", "paddleformers-cli", "train", f"{name}.yaml"]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    return result.returncode, result.stdout + result.stderr


def weights(directory):
    return {name: value for file in directory.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_fine_tunes_with_muon_saves_and_resumes_bit_for_bit(folder, ranks):
    whole, rest = f"whole{ranks}", f"rest{ranks}"
    config = CONFIG + "  shard_gradients: true\nsharding: stage1\nsplit_param: false\n" * (ranks > 1)
    code, output = train(folder, whole, ranks, config)
    assert code == 0, output[-5000:]
    assert "2 of 32x16" in output
    assert ("sharding rank" in output) == (ranks > 1)
    shutil.copytree(folder / whole / "checkpoint-2", folder / rest / "checkpoint-2")
    code, output = train(folder, rest, ranks, config)
    assert code == 0, output[-5000:]
    assert "global_step: 1," not in output
    start, end = weights(folder / "model"), weights(folder / whole)
    assert_same(weights(folder / rest), end)
    # In four steps AdamW would move no weight by more than about 0.04, and nearly all by over 0.01.
    change = np.abs(end[name := "model.layers.0.mlp.up_proj.weight"] - start[name])
    assert 0.001 < np.median(change) < 0.006


def test_a_typo_stops_it_with_an_error(folder):
    assert yaml.safe_load(CONFIG)["muon_options"]["adam_epsilon"] == "1e-6"
    code, output = train(folder, "typo", config=CONFIG.replace("normuon_beta", "normoun_beta"))
    assert code != 0
    assert "Did you mean normuon_beta?" in output
