"""`backend="auto"` on the simulated NVIDIA card: the trial, its cache, and each way in which the kernels may fail."""

import copy
import json
import logging
import os
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import assert_same, parameter, randn, step, tensors_of, values
from reference import MuonReference, relative_error
from simulated_device import counters
from simulated_device.poses import posing

from paddle_muon import Muon, orthogonalize, run_check
from paddle_muon.backends import select
from paddle_muon.backends.triton import trial
from paddle_muon.core.device import Device

pytestmark = [pytest.mark.measured, pytest.mark.default_products]
kernels = pytest.mark.kernels


def restart():
    """What a new process would not know."""
    trial._results.clear()
    select._announce.cache_clear()
    select._kernels.cache_clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    restart()
    yield tmp_path / "cache/paddle_muon"
    restart()


@pytest.fixture
def trials():
    """In place of the trial's process. It passes, unless given a `return_value`."""
    with mock.patch.object(trial, "_run", return_value=None) as run:
        yield run


def build(shape=(24, 40), **options):
    weight = parameter(randn(*shape))
    return weight, Muon(0.05, [weight], muon_exclude_patterns=[], **options)


def backend_line(optimizer):
    return next(line for line in optimizer.summary().splitlines() if line.startswith("Backend"))


def assert_trains(weight, optimizer):
    reference, grad = MuonReference(values(weight)), randn(*weight.shape, seed=1)
    assert relative_error(step(optimizer, [weight], [grad])[0], reference.step(grad, 0.05)) < 1e-2


def assert_falls_back(reason, caplog, raises=RuntimeError):
    with caplog.at_level(logging.WARNING, "paddle_muon"):
        (weight, optimizer), _ = build(), build()
    assert backend_line(optimizer).startswith("Backend: paddle, not the faster Triton kernels.")
    assert reason in backend_line(optimizer)
    assert [reason in record.message for record in caplog.records] == [True]
    assert_trains(weight, optimizer)
    with (
        mock.patch.object(trial, "_run", return_value=reason),
        pytest.raises(raises, match='backend="paddle"') as error,
    ):
        build(backend="triton")
    assert reason in str(error.value)


@kernels
def test_auto_takes_the_kernels_after_a_real_trial_and_the_next_process_needs_none(cache):
    weight, optimizer = build((256, 272))
    assert backend_line(optimizer) == "Backend: triton"
    assert [json.loads(path.read_text()) for path in cache.iterdir()] == [{"failure": None}]
    assert_trains(weight, optimizer)
    restart()
    with mock.patch.object(subprocess, "run", side_effect=AssertionError):
        assert trial.problem(Device.default()) is None


@pytest.mark.simulated
def test_without_triton(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back("Triton is not installed: pip install", caplog, ImportError)


@pytest.mark.simulated
def test_with_a_stand_in_for_triton(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", types.ModuleType("triton"))
    assert_falls_back("a stand-in for Triton", caplog)


@kernels
def test_the_self_check_makes_the_trial_before_it_uses_the_card(trials):
    class Stop(BaseException):
        pass

    trials.side_effect = Stop
    with counters.counted() as counts, pytest.raises(Stop):
        run_check()
    assert counts.launches == counts["copies.to_device"] == counts["temporary_bytes"] == 0


@kernels
def test_on_an_old_card(caplog):
    with posing(capability=(7, 5)):
        assert_falls_back("this card has 7.5", caplog)


@kernels
def test_on_an_amd_card(monkeypatch, caplog):
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: True)
    assert_falls_back("need an NVIDIA card", caplog)


@kernels
def test_with_the_interpreter_left_on(monkeypatch, caplog):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_falls_back("TRITON_INTERPRET is set", caplog)


@kernels
def test_without_the_drivers_library(monkeypatch, caplog):
    monkeypatch.setattr(trial, "ctypes", mock.Mock(**{"CDLL.side_effect": OSError("libcuda.so.1: no such file")}))
    assert_falls_back("libcuda.so.1: no such file", caplog)


@kernels
@pytest.mark.parametrize("kind", ["xpu", "plug-in"])
def test_other_cards_take_paddles_operators_without_a_word(kind, caplog):
    with posing(kind=kind):
        assert backend_line(build()[1]) == "Backend: paddle"
    assert not caplog.records


@kernels
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("", "The kernel for directions (momentum) disagrees with Paddle's operators"),
        ("refuse", "device kernel image is invalid"),
        ("crash", "Its process crashed (Segmentation fault)"),
        ("hang", "It did not end within 5 seconds"),
    ],
)
def test_a_driver_that_fails_in_any_way_fails_only_the_trial(fault, reason, monkeypatch, caplog):
    monkeypatch.setenv("SIMULATED_DEVICE_TRITON", "compiled")
    monkeypatch.setenv("MOCK_LIBCUDA_FAULT", fault)
    monkeypatch.setattr(trial, "TIMEOUT", 5 if fault == "hang" else 120)
    assert_falls_back(reason, caplog)


@kernels
@pytest.mark.parametrize(
    ("source", "reason"),
    [("raise ImportError('no GLIBC')", "ImportError: no GLIBC"), ("exit('gone')", "ended with code 1: gone")],
)
def test_a_triton_that_cannot_be_imported_fails_neither_training_nor_the_self_check(
    source, reason, tmp_path, monkeypatch, caplog, capsys
):
    (tmp_path / "triton.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SIMULATED_DEVICE_TRITON", "compiled")
    assert_falls_back(reason, caplog)
    with mock.patch.object(trial, "_run", return_value=reason):
        run_check()
    output = capsys.readouterr().out
    assert 'backend="triton": not available' in output
    assert 'All is well. The fastest here is backend="paddle"' in output


@kernels
def test_a_trial_that_cannot_start(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    assert_falls_back("FileNotFoundError", caplog)


@kernels
def test_a_triton_that_has_broken_since_its_trial(trials, monkeypatch, caplog):
    monkeypatch.setattr("paddle_muon.backends.triton.launch.CudaUtils", mock.Mock(side_effect=RuntimeError("no gcc")))
    weight, optimizer = build()
    assert "RuntimeError: no gcc." in backend_line(optimizer)
    assert "no gcc" in caplog.text
    assert_trains(weight, optimizer)


@kernels
@pytest.mark.parametrize("fault", [None, "default stream", "never busy"])
def test_the_trial_shows_which_stream_the_kernels_run_on(fault, monkeypatch):
    from paddle_muon.backends.triton import backend, trial_process

    # The simulated device runs a stream's work when it allocates, which a card does not.
    monkeypatch.setattr(backend._Paddle, "empty", mock.Mock(return_value=paddle.zeros([1, 16, 16])))
    if fault == "default stream":
        monkeypatch.setattr(backend._Paddle, "stream", lambda *_: 0)
    if fault == "never busy":
        monkeypatch.setattr(trial_process, "_MOST_EFFORT", 1)
        monkeypatch.setattr(paddle.device.Stream, "query", lambda _: True)
    with paddle.device.stream_guard(paddle.device.Stream()):
        paddle.device.synchronize()
        problem = trial_process._problem_with_stream(backend.TritonBackend(), Device.default())
    wanted = {None: "None", "default stream": "do not run on Paddle's stream", "never busy": "never busy"}
    assert wanted[fault] in str(problem)


_LAUNCH = """
import paddle
from paddle_muon.backends.triton.backend import TritonBackend
paddle.set_device("npu:1")
backend, z = TritonBackend(), paddle.ones([1, 256, 256], "float16")
for stream in (paddle.device.current_stream(), paddle.device.Stream()):
    with paddle.device.stream_guard(stream):
        backend.add_identity(z, 1.0)
    print("add_identity", stream.stream_base.raw_stream, z.data_ptr())
backend.gram(z)
"""


@kernels
def test_compiled_kernels_reach_the_driver_with_paddles_memory_and_stream(tmp_path):
    settings = {"SIMULATED_DEVICE_TRITON": "compiled", "MOCK_LIBCUDA_LOG": str(tmp_path / "log")}
    result = subprocess.run([sys.executable, "-c", _LAUNCH], env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launches = (tmp_path / "log").read_text().splitlines()
    assert launches[:2] == result.stdout.splitlines()
    assert launches[0] != launches[1]
    assert {line.split()[0] for line in launches[2:]} == {"product"}


@kernels
@pytest.mark.parametrize("change", ["card", "driver", "driver's release", "Paddle", "Triton", "compiler"])
def test_a_result_holds_for_one_card_driver_and_set_of_versions(change, trials, tmp_path, monkeypatch):
    for _ in range(2):
        restart()
        trial.problem(Device.default())
    assert trials.call_count == 1
    if change == "driver":
        monkeypatch.setenv("MOCK_LIBCUDA_VERSION", "13000")
    if change == "driver's release":
        (tmp_path / "nvidia").mkdir()
        (tmp_path / "nvidia/version").write_text("570.86.15")
        monkeypatch.setattr(trial, "_KERNEL_MODULES", tmp_path)
    if change == "Paddle":
        monkeypatch.setattr(paddle.version, "commit", "another")
    if change == "Triton":
        (tmp_path / "triton.py").write_text("__version__ = '4.0'")
        monkeypatch.setattr(sys.modules["triton"].__spec__, "origin", str(tmp_path / "triton.py"))
    if change == "compiler":
        monkeypatch.setenv("TRITON_PTXAS_PATH", "/usr/local/cuda/bin/ptxas")
    with posing(name="A100" if change == "card" else "Simulated H100"):
        trial.problem(Device.default())
    assert trials.call_count == 2


@kernels
@pytest.mark.parametrize("retried_by", ["time", "asking"])
def test_a_failure_is_remembered_for_a_day_or_until_the_kernels_are_asked_for(retried_by, trials, cache):
    trials.return_value = "The card was full."
    build()
    trials.return_value = None
    restart()
    assert "The card was full" in backend_line(build()[1])
    assert trials.call_count == 1
    restart()
    if retried_by == "time":
        os.utime(next(cache.iterdir()), (0, 0))
    else:
        build(backend="triton")
    assert backend_line(build()[1]) == "Backend: triton"
    assert trials.call_count == 2


@kernels
@pytest.mark.parametrize("contents", [b"", b'{"fail', b"[]", b"{}", b"\xff\xfe", None])
def test_a_cache_that_is_damaged_or_cannot_be_written_costs_one_trial_a_process(contents, trials, cache):
    trial.problem(Device.default())
    (path,) = cache.iterdir()
    if contents is None:
        path.unlink()
        path.mkdir()
    else:
        path.write_bytes(contents)
    restart()
    assert [trial.problem(Device.default()) for _ in range(2)] == [None, None]
    assert trials.call_count == 2


@pytest.fixture
def comparisons(trials):
    """The shapes whose products were compared. The kernels are wrong on a shape with a side of 13."""
    from paddle_muon.backends.triton import backend

    shapes = []

    def compare(fused, plain, shape, dtype):
        shapes.append(shape)
        if 13 in shape:
            raise backend.Disagreement("gram")

    with mock.patch.object(backend, "compare_products", compare):
        yield shapes


@kernels
def test_each_block_shape_is_compared_once_and_a_frozen_one_not_at_all(comparisons):
    params = [parameter(randn(*shape)) for shape in ((8, 12), (8, 12), (3, 8, 12), (12, 8), (13, 8), (13,))]
    params[4].stop_gradient = True
    for _ in range(2):
        optimizer = Muon(0.05, params, muon_exclude_patterns=[])
        step(optimizer, params, [randn(*param.shape) for param in params])
    assert comparisons == [(8, 12), (12, 8)]
    assert backend_line(optimizer) == "Backend: triton"


@kernels
@pytest.mark.parametrize("when", ["built", "thawed"])
def test_a_shape_on_which_the_kernels_are_wrong_gets_paddles_operators_before_its_first_update(
    when, comparisons, caplog
):
    params = [parameter(randn(8, 12), "float16"), parameter(randn(13, 8))]
    params[1].stop_gradient = when == "thawed"
    optimizer, reference = Muon(0.05, params, muon_exclude_patterns=[]), MuonReference(values(params[0]))
    step(optimizer, params, [np.float16(randn(8, 12, seed=1)), None])
    params[1].stop_gradient = False
    assert_trains(params[1], optimizer)
    step(optimizer, params, [np.float16(randn(8, 12, seed=2)), None])
    start = reference.weight.copy()
    want = sum(reference.step(np.float16(randn(8, 12, seed=seed)), 0.05) for seed in (1, 2))
    assert relative_error(tensors_of(optimizer)["param_0.w_0"] - start, want) < 1e-2
    assert "on blocks of 13 x 8" in backend_line(optimizer)
    assert "on blocks of 13 x 8" in caplog.text


@kernels
def test_kernels_that_were_asked_for_raise_on_such_a_shape_before_anything_changes(comparisons):
    params = [parameter(randn(8, 12)), parameter(randn(13, 8))]
    params[1].stop_gradient = True
    optimizer = Muon(0.05, params, muon_exclude_patterns=[], backend="triton")
    step(optimizer, params, [randn(8, 12), None])
    before = tensors_of(optimizer) | dict(enumerate(map(values, params)))
    params[1].stop_gradient = False
    with pytest.raises(RuntimeError, match=r"13 x 8\. Nothing was updated"):
        step(optimizer, params, [randn(8, 12), randn(13, 8)])
    params[1].stop_gradient = True
    assert_same(tensors_of(optimizer) | dict(enumerate(map(values, params))), before)


@kernels
def test_orthogonalize_makes_the_same_choice(comparisons, caplog):
    for shape in ((8, 12), (13, 8)):
        x = paddle.to_tensor(randn(*shape))
        assert relative_error(orthogonalize(x).numpy(), orthogonalize(x, backend="paddle").numpy()) < 1e-2
    assert comparisons == [(8, 12), (13, 8)]
    assert "13 x 8" in caplog.text


@kernels
def test_an_optimizer_on_the_kernels_can_be_copied(trials):
    assert_trains(*copy.deepcopy(build()))
