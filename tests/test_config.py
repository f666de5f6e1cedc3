"""Muon's settings as config files spell them, and `python -m paddle_muon run`."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
import yaml
from paddle import nn

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKVInfo
from paddle_muon.compat import formers
from paddle_muon.compat.config import muon_keywords
from paddle_muon.compat.patching import Patches

KEYWORDS = dict(list(inspect.signature(Muon).parameters.items())[3:])
EVERY_KEYWORD = {
    **{name: each.default for name, each in KEYWORDS.items() if f"adam_{name}" not in KEYWORDS},
    "momentum": "math:tanh",
    "lr_ratio": "builtins:len",
    "adam_epsilon": "1e-6",
    "muon_max_group_bytes": "1e6",
    "grad_clip": "ClipGradByGlobalNorm(0.5)",
    "muon_param_info_map": {"weight": ' MuonParamInfo(layout=QKVInfo(2, order="grouped"), num_experts=2)'},
}


def test_every_keyword_can_be_written_as_plain_data():
    optimizer = Muon(model=nn.Linear(8, 12), **muon_keywords(EVERY_KEYWORD))
    options, (spec, _) = optimizer.muon_state.options, optimizer.muon_state.specs
    assert (options.momentum(0), options.lr_ratio, options.adam_epsilon) == (0, len, 1e-6)
    assert (options.max_group_bytes, optimizer._grad_clip.clip_norm) == (10**6, 0.5)
    assert (spec.choice.info, spec.layout.units) == (QKVInfo(2, order="grouped", mode="qkv_sep"), 2)


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({"beta2": "9e-1", "epsilon": 1e-7}, {"adam_beta2": 0.9, "adam_epsilon": 1e-7}),
        ({"ns_coeffs": ((2, "-15e-1", 0.5),)}, {"ns_coeffs": [[2, -1.5, 0.5]]}),
        ({"name": "1e3", "offload_dir": "2024", "muon_exclude_patterns": ["1e3", "a:b"]}, None),
        ({"muon_param_info_map": {"a": FFNInfo(), "b": MuonParamInfo(False)}}, None),
    ],
)
def test_only_what_must_be_a_number_becomes_one(settings, keywords):
    assert muon_keywords(settings) == (keywords or settings)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("{ns_coeff_type: Quintic, offload: none}", {"ns_coeff_type": "quintic"}),
        ("{momentum_dtype: bf16, ns_matmul_dtype: FP32}", {"momentum_dtype": "bfloat16", "ns_matmul_dtype": "float32"}),
        ("{muon_max_group_bytes: 1e8, offload: None}", {"muon_max_group_bytes": 10**8}),
        ("{update_size: like-AdamW, weight_decay: none}", {"update_size": "like_adamw", "weight_decay": 0}),
        ("muon_exclude_patterns: first, second", {"muon_exclude_patterns": ["first", "second"]}),
        ("muon_exclude_patterns: s{1,2}t", {"muon_exclude_patterns": ["first"]}),
        ('muon_exclude_patterns: [r"^first"]', {"muon_exclude_patterns": ["first"]}),
        *(
            (f"muon_param_info_map:{pasted}", {"muon_param_info_map": {"first": QKVInfo(2, order="concatenated")}})
            for line in [r"""r"^first\.weight$": QKVInfo(2, order="concatenated"),"""]
            for pasted in (f"\n  {line}", f" {{\n    {line}\n  }}", f" |\n  {{\n    {line}\n  }}")
        ),
    ],
)
def test_what_people_type_means_what_the_clean_spelling_does(typed, clean):
    def built(keywords):
        optimizer = Muon(model=nn.Sequential(("first", nn.Linear(8, 12)), ("second", nn.Linear(12, 8))), **keywords)
        state = optimizer.muon_state
        choices = [(spec.choice.rule, spec.choice.info) for spec in state.specs]
        return choices, state.options.max_group_bytes, state.options.weight_decay, state.options.momentum_dtype

    assert built(muon_keywords(yaml.safe_load(typed))) == built(clean)


def test_python_takes_adamws_spellings():
    options = Muon(model=nn.Linear(2, 2), beta1=0.8, beta2=0.9, epsilon=1e-6, weight_decay=None).muon_state.options
    assert (options.adam_beta1, options.adam_beta2, options.adam_epsilon, options.weight_decay) == (0.8, 0.9, 1e-6, 0)
    with pytest.raises(TypeError, match="one setting"):
        Muon(model=nn.Linear(2, 2), beta1=0.8, adam_beta1=0.7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"momentun": 0.9}, "no setting 'momentun'. Did you mean momentum"),
        ({"use_nesterov": True}, "Did you mean nesterov"),
        ({"model": "resnet"}, "The trainer gives Muon its model"),
        ({"beta1": 0.9, "adam_beta1": 0.8}, "one setting"),
        ({"momentum": "nowhere:warm_up"}, "momentum names the function 'nowhere:warm_up'"),
        ({"muon_param_info_map": {"qkv": "QKVinfo(2)"}}, r"\['qkv'\].*QKVinfo is not one of"),
        ({"muon_param_info_map": {"qkv": "QKVInfo(2"}}, r"\['qkv'\]"),
        ({"muon_param_info_map": {"qkv": "QKVInfo(heads=2)"}}, "heads"),
        ({"muon_param_info_map": {"qkv": "MuonParamInfo(use_muon=false)"}}, "false is no value"),
        ({"muon_param_info_map": {"a": "QKVInfo(2", "b": "QKVInfo(2", "4)": None}}, "Delete those two braces"),
        ({"grad_clip": 1.0}, "ClipGradByGlobalNorm"),
        ({"grad_clip": "print(1)"}, "print is not one of"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        muon_keywords(settings)


def start(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "paddle_muon", "run", *command], env=environment, **pipes)


@pytest.mark.cpu
@pytest.mark.parametrize("first", ["paddle.nn", "paddle_muon.compat"])
def test_run_registers_muon_in_a_commands_children_once_they_import_paddle(first, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 7")
    child = f"import {first}, paddle, sys; print(paddle.optimizer.Muon.__module__, 'paddleformers' in sys.modules)"
    parent = (
        "import os, sitecustomize, subprocess, sys;"
        "print('paddle' in sys.modules, os.environ.get('OMP_NUM_THREADS'), sitecustomize.OWN, sys.argv[1:]);"
        f"subprocess.run([sys.executable, '-c', {child!r}]); sys.exit(3)"
    )
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])
    process = start(sys.executable, "-uc", parent, "--help", "a b", PYTHONPATH=paths)
    output, errors = process.communicate()
    assert output.splitlines() == ["False None 7 ['--help', 'a b']", "paddle_muon.compat.upstream False"], errors
    assert process.returncode == 3


@pytest.mark.cpu
def test_a_signal_reaches_the_command():
    with start("sh", "-c", "trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == 9


@pytest.mark.cpu
def test_a_command_that_is_not_there_gets_one_line():
    process = start("train.py")
    assert process.communicate()[1].endswith("No such file or directory. For a script, put python before it.\n")
    assert process.returncode == 127


@pytest.mark.measured
def test_paddleformers_command_gets_what_a_cpu_needs_and_a_card_is_left_alone(monkeypatch):
    waits, is_cpu = [], paddle.get_device() == "cpu"
    monkeypatch.setattr(paddle.device, "synchronize", waits.append)
    monkeypatch.delenv("PADDLE_DISTRI_BACKEND", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with Patches() as patches:
        formers._prepare_launch(patches, None)
        formers._let_the_cpu_synchronize(patches)
        paddle.device.synchronize("card")
        assert os.environ["PATH"].startswith(os.path.dirname(sys.executable))
        assert (os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo", os.environ["CUDA_VISIBLE_DEVICES"]) == (
            is_cpu,
            "2,3",
        )
    assert waits == ["card"] * (not is_cpu)
