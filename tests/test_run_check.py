import runpy
import sys

import pytest
from helpers import ON_CARD

from paddle_muon import run_check
from paddle_muon.backends.blas import BlasBackend
from paddle_muon.backends.paddle_ops import PaddleBackend
from paddle_muon.selftest import local


@pytest.mark.measured
def test_it_checks_and_times_each_backend_and_recommends_one(capsys):
    run_check()
    output = capsys.readouterr().out
    assert 'backend="paddle": matches float64' in output
    assert 'offload="disk": changes no result' in output
    assert f'offload="host": {"changes no result" if ON_CARD else "not available"}' in output
    assert "checks passed" in output.split("For a bug report:")[1]
    assert "The fastest here is backend=" in output


@pytest.mark.parametrize(
    ("broken", "primitive"), [(PaddleBackend, "descend"), pytest.param(BlasBackend, "adamw", marks=pytest.mark.cpu)]
)
def test_a_backend_that_is_two_percent_off_fails_it(broken, primitive, monkeypatch, capsys):
    right = getattr(broken, primitive)
    monkeypatch.setattr(
        broken, primitive, lambda self, a, b, keep, rate, *rest: right(self, a, b, keep, 1.02 * rate, *rest)
    )
    monkeypatch.setattr(sys, "argv", ["paddle_muon"])
    with pytest.raises(SystemExit, match=f'wrong on this machine: backend="{broken.name}": the update of'):
        runpy.run_module("paddle_muon", run_name="__main__")
    assert capsys.readouterr().out.count("FAILED") == 1


def test_a_store_that_loses_state_fails_it(monkeypatch):
    monkeypatch.setattr("os.pwritev", lambda descriptor, buffers, offset: len(buffers[0]))
    with pytest.raises(RuntimeError, match='offload="disk": it changes the result'):
        run_check()


@pytest.mark.parametrize(("flops", "width"), [(1e8, 64), (1e11, 256), (1e15, 2048)])
def test_the_timed_model_grows_only_as_far_as_the_device_is_fast(flops, width, monkeypatch):
    monkeypatch.setattr(local, "_time_a_step", lambda backend, width: 240 * width**3 / flops)
    stopwatch = local.Stopwatch()
    assert stopwatch.time("paddle") == stopwatch.time("blas")
    assert stopwatch.width == width
