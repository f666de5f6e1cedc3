"""Muon's settings as config files spell them, and `python -m paddle_muon run`."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from paddle import nn

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKVInfo
from paddle_muon.compat.config import muon_keywords

EVERY_KEYWORD = {
    **{name: each.default for name, each in list(inspect.signature(Muon).parameters.items())[3:]},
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
        ({"offload": "None"}, "write null"),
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
