"""`python -m paddle_muon run paddleformers-cli train sft.yaml`, and the recipes for it."""

import json
import os
import re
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

ROOT = Path(__file__).parents[2]
# What PaddleFormers needs for several ranks on a CPU, under any optimizer. It imports this file on each.
CPU_SUPPORT = "import gloo_support; gloo_support.allow_model_parallel_layers()"
ON_CPU = re.search(r"```yaml\n(device: cpu\n.*?)```", (ROOT / "docs/paddleformers.md").read_text(), re.DOTALL)[1]
CONFIG = f"""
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
{ON_CPU}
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
    variables = {"MASTER_PORT": str(free_ports())} | ({"CUDA_VISIBLE_DEVICES": "0,1"} if ranks > 1 else {})
    variables |= {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": PATHS}
    program = str(Path(sys.executable).with_name("paddleformers-cli"))
    command = [sys.executable, "-m", "paddle_muon", "run", program, "train", f"{name}.yaml"]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    return result.returncode, result.stdout + result.stderr


def weights(directory):
    return {name: value for file in directory.glob("*.safetensors") for name, value in load_file(file).items()}


def test_it_fine_tunes_on_two_ranks_saves_and_resumes_bit_for_bit(folder):
    whole, rest, ranks = "whole", "rest", 2
    config = CONFIG + "  shard_gradients: true\n  state_layout: even\nsharding: stage1\nsplit_param: false\n"
    code, output = train(folder, whole, ranks, config)
    assert code == 0, output[-5000:]
    assert "declared, in 2 blocks" in output
    shutil.copytree(folder / whole / "checkpoint-2", folder / rest / "checkpoint-2")
    code, output = train(folder, rest, ranks, config)
    assert code == 0, output[-5000:]
    assert "global_step: 1," not in output
    start, end = weights(folder / "model"), weights(folder / whole)
    assert_same(weights(folder / rest), end)
    # In four steps AdamW would move no weight by more than about 0.04, and nearly all by over 0.01.
    change = np.abs(end[name := "model.layers.0.mlp.up_proj.weight"] - start[name])
    assert 0.001 < np.median(change) < 0.006


@pytest.mark.parametrize("recipe", ["pretrain", "sft", "lora"])
def test_a_recipe_trains_saves_and_resumes(folder, recipe, installed, monkeypatch):
    """It calls what the command starts on each rank."""
    from paddleformers.cli.train.tuner import run_tuner

    monkeypatch.chdir(folder)
    config = yaml.safe_load((ROOT / f"tools/recipes/formers_{recipe}.yaml").read_text()) | yaml.safe_load(ON_CPU)
    config |= {"model_name_or_path": "model", "max_steps": 2, "save_steps": 1, "max_seq_len": 32, "warmup_steps": 0}
    config |= {"gradient_accumulation_steps": 2, "random_shuffle": False}
    whole, rest = folder / config["output_dir"], folder / f"{recipe}_rest"
    run_tuner(dict(config))
    shutil.copytree(whole / "checkpoint-1", rest / "checkpoint-1")
    run_tuner(config | {"output_dir": str(rest)})
    assert weights(whole)
    assert_same(weights(rest), weights(whole))
    assert "norms0" in (rest / "checkpoint-2/optimizer_state/0.metadata").read_text("latin-1")


def test_a_typo_stops_it_with_an_error(folder):
    assert yaml.safe_load(CONFIG)["muon_options"]["adam_epsilon"] == "1e-6"
    code, output = train(folder, "typo", config=CONFIG.replace("normuon_beta", "normoun_beta"))
    assert code != 0
    assert "Did you mean normuon_beta?" in output
