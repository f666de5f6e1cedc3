import subprocess
import sys

import numpy as np
import paddle
import pytest
from helpers import I4, noticed, parameter, step
from paddle import nn

from paddle_muon import Muon, MuonShardingOptimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": [parameter(I4)]}, "first argument is learning_rate"),
        ({"parameters": [parameter(I4)]}, "None of parameters belongs"),
        ({"momentum": 1}, r"momentum must be in \[0, 1\)"),
        ({"adam_epsilon": 0}, "adam_epsilon"),
        ({"adam_beta2": float("nan")}, "adam_beta2"),
        ({"lr_ratio": 0.5}, "lr_ratio must be a function"),
        ({"grad_clip": 1.0}, "grad_clip"),
        ({"beta1": 1.9}, "beta1"),
        ({"muon_version": True}, "muon_version must be one of 1, 2, 3"),
        ({"muon_qkv_update_mode": "heads"}, "'per_head'"),
        ({"muon_max_group_bytes": 0}, "muon_max_group_bytes"),
        ({"muon_exclude_patterns": "bias"}, r"write \['bias'\]"),
        ({"on_nonfinite": "warn"}, "on_nonfinite"),
        ({"backend": "cuda"}, "backend"),
        ({"ns_steps": 0}, "ns_steps"),
        ({"ns_coeff_type": "custom"}, "needs ns_coeffs"),
        ({"ns_coeffs": (3.4, -4.7, 2.0)}, "triples"),
        ({"ns_coeffs": [(1.5, -0.5, 0), (3.0, -4.0, 0.5)]}, r"to -0.5 at step 2"),
        ({"ns_coeffs": [(2, 0, 0)], "ns_steps": 2}, r"singular value 1 to 4 at step 2"),
        ({"ns_method": "gram", "ns_matmul_dtype": "bfloat16"}, "diverges"),
        ({"ns_method": "spectral", "ns_matmul_dtype": paddle.float16}, "runs in float32"),
        ({"backend": "blas", "ns_matmul_dtype": "float16"}, "blas"),
        ({"offload": "disk"}, "offload_dir"),
        ({"parameters": []}, "empty"),
        ({"parameters": {parameter(I4)}}, "ordered"),
        ({"parameters": nn.Linear(2, 2)}, "Pass it as model="),
        ({"parameters": [{"params": [parameter(I4)], "lr": 1}]}, "unknown key 'lr'"),
        ({"parameters": [{"params": [parameter(I4)]}, parameter(I4)]}, "all tensors or all group dicts"),
        ({"parameters": [{"params": [parameter(np.ones(3))], "use_muon": True}], "model": None}, "is not a matrix"),
        ({"model": None}, "needs model="),
        ({"model": "gpt"}, "paddle.nn.Layer"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Muon(**{"model": nn.Linear(4, 4), **options})


def test_static_mode_is_refused():
    model = nn.Linear(4, 4)
    paddle.enable_static()
    try:
        with pytest.raises(RuntimeError, match="dynamic mode"):
            Muon(model=model)
    finally:
        paddle.disable_static()


def test_float64_is_refused_by_name():
    with pytest.raises(TypeError, match="weight is float64"):
        Muon(model=nn.Linear(4, 4).to(dtype="float64")).step()


def test_it_is_a_paddle_optimizer_and_takes_a_generator():
    weight = parameter(I4)
    optimizer = Muon(1, (p for p in [weight]), muon_exclude_patterns=[])
    assert isinstance(optimizer, paddle.optimizer.Optimizer)
    optimizer.set_lr(0)
    assert not step(optimizer, [weight], [I4])[0].any()


def test_it_warns_when_it_cannot_find_the_head_or_has_no_matrix():
    with noticed("cannot find the output head"):
        Muon(parameters=nn.Linear(4, 4).parameters(), infer_layouts=False)
    with noticed("cannot find the output head"):
        Muon(parameters=nn.Linear(4, 4).parameters()).step()
    with noticed("plain AdamW"):
        Muon(model=nn.LayerNorm(4))


def test_the_sharder_takes_only_a_fresh_muon():
    model = nn.Linear(4, 4)
    with pytest.raises(TypeError, match="not a AdamW"):
        MuonShardingOptimizer(paddle.optimizer.AdamW(parameters=model.parameters()))
    optimizer = Muon(model=model)
    optimizer.step()
    with pytest.raises(ValueError, match="has state"):
        MuonShardingOptimizer(optimizer)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_without_paddle_the_import_says_what_to_install():
    assert "pip install paddlepaddle" in python("import sys; sys.modules['paddle'] = None; import paddle_muon").stderr


def test_importing_changes_nothing_in_paddle():
    result = python(
        "import paddle, sys\n"
        "from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer as H\n"
        "before = H.__init__, dir(paddle.optimizer)\n"
        "import paddle_muon\n"
        "assert before == (H.__init__, dir(paddle.optimizer))\n"
        "assert not any(map(sys.modules.get, ['triton', 'torch', 'paddle_muon.compat']))\n"
        "assert callable(paddle_muon.compat.install)"
    )
    assert result.returncode == 0, result.stderr
