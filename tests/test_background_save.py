"""`save_checkpoint(..., blocking=False)` on one process. dist_tests/cases_controls.py has it on several."""

import contextlib
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, cut_short
from kill_points import at_each_point
from test_checkpoint import build, fill_disk, train

from paddle_muon import load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import manifest, writer

SCHEDULES = {"momentum": lambda step: 0.5 + step / 20, "weight_decay": lambda step: 1 / (1 + step)}


@contextlib.contextmanager
def writing_held_up(seconds=60):
    """Until the block ends, or for so long."""
    go = threading.Event()
    with cut_short(writer, "write_tensors", 0, lambda: go.wait(seconds)):
        try:
            yield
        finally:
            go.set()


@pytest.mark.parametrize("offload", [None, pytest.param("host", marks=pytest.mark.card)])
def test_training_goes_on_while_the_state_of_that_moment_is_written(offload, tmp_path, monkeypatch):
    model, optimizer = build(offload=offload, **SCHEDULES)
    monkeypatch.chdir(tmp_path)
    save_checkpoint("run", model, optimizer, "old")
    wanted, extra = train(model, optimizer, [1, 2]), {"list": [1], "array": np.ones(2)}
    with writing_held_up():
        saving = save_checkpoint("run", model, optimizer, extra, blocking=False)
        monkeypatch.chdir("..")
        extra["list"][0] = extra["array"][0] = 7
        later = train(model, optimizer, [3, 4])
        assert manifest.read(tmp_path / "run").extra == "old"
    saving.wait()
    resumed = build(**SCHEDULES)
    np.testing.assert_equal(load_checkpoint(tmp_path / "run", *resumed), {"list": [1], "array": np.ones(2)})
    assert_same(train(*resumed, []), wanted)
    assert_same(train(*resumed, [3, 4]), later)
    assert sorted(path.suffix for path in (tmp_path / "run").rglob("*")) == ["", ".json", *[".safetensors"] * 2]


def test_a_second_save_reuses_the_first_ones_memory_which_goes_with_the_optimizer(tmp_path):
    def large_arrays():
        gc.collect()
        return sum(trace.size >= 1 << 20 for trace in tracemalloc.take_snapshot().traces)

    model, optimizer = build()
    tracemalloc.start()
    try:
        counts = [
            save_checkpoint(tmp_path, model, optimizer, blocking=False).wait() or large_arrays() for _ in range(2)
        ]
        del optimizer
        assert [*counts, large_arrays()] == [1, 1, 0]
    finally:
        tracemalloc.stop()


def test_with_disk_offload_no_state_is_held_in_memory(tmp_path):
    model, optimizer = build(offload="disk", offload_dir=tmp_path)
    wanted, threads = train(model, optimizer, [1]), []
    real = writer.write_tensors
    with mock.patch.object(writer, "write_tensors", lambda *a: threads.append(threading.current_thread()) or real(*a)):
        save_checkpoint(tmp_path, model, optimizer, blocking=False).wait()
    assert set(threads) == {threading.main_thread()}
    load_checkpoint(tmp_path, *(resumed := build()))
    assert_same(train(*resumed, []), wanted)


def test_a_later_save_or_load_waits_for_it(tmp_path):
    run = build()
    with writing_held_up(0.2):
        save_checkpoint(tmp_path, *run, 1, blocking=False)
        assert load_checkpoint(tmp_path, *run) == 1
    with writing_held_up(0.2):
        saving = save_checkpoint(tmp_path, *run, 2, blocking=False)
        save_checkpoint(tmp_path, *run, 3)
    saving.wait()
    assert load_checkpoint(tmp_path, *run) == 3


@pytest.mark.parametrize("failing", [(writer, "write_tensors"), (Path, "write_text"), (manifest, "sync")], ids=str)
@pytest.mark.parametrize("told_by", ["wait", "the next save"])
def test_an_error_surfaces_once_and_the_earlier_checkpoint_stays(failing, told_by, tmp_path, tmp_path_factory):
    run = build()
    save_checkpoint(tmp_path, *run, "old")
    before = sorted(tmp_path.rglob("*"))
    with mock.patch.object(*failing, fill_disk):
        saving = save_checkpoint(tmp_path, *run, "new", blocking=False)
        assert load_checkpoint(tmp_path, *run) == "old"
    with pytest.raises(OSError, match=r"non-blocking save .* No space left"):
        saving.wait() if told_by == "wait" else save_checkpoint(tmp_path_factory.mktemp("other"), *run)
    assert sorted(tmp_path.rglob("*")) == before
    save_checkpoint(tmp_path, *run, "newest")


def test_ctrl_c_during_the_wait_does_not_end_the_save(tmp_path):
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with writing_held_up(0.5):
        saving = save_checkpoint(tmp_path, *build(), "saved", blocking=False)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            saving.wait()
        signal.signal(signal.SIGALRM, handler)
        saving.wait()
        assert manifest.read(tmp_path).extra == "saved"


SCRIPT = """
import sys, time
import paddle
from paddle_muon import Muon, save_checkpoint
from paddle_muon.checkpoint import writer

write = writer.write_tensors
writer.write_tensors = lambda path, *rest: time.sleep(0.3) or write(path / sys.argv[2], *rest)
model = paddle.nn.Linear(2, 2)
save_checkpoint(sys.argv[1], model, Muon(model=model), "saved", blocking=False)
"""


@pytest.mark.cpu
def test_exit_waits_for_the_save_and_logs_its_error(tmp_path):
    def run(folder):
        return subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, folder], capture_output=True, text=True).stderr

    assert "non-blocking save" not in run("")
    assert "non-blocking save" in run("no/such/folder")
    assert manifest.read(tmp_path).extra == "saved"


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_with_schedules_that_is_killed_at_any_point_of_a_save_resumes_bit_for_bit(tmp_path):
    wanted, found = train(*build(**SCHEDULES), range(5)), []
    model, optimizer = build(**SCHEDULES)
    train(model, optimizer, range(1))
    save_checkpoint(tmp_path / "old", model, optimizer, 1, blocking=False).wait()
    train(model, optimizer, range(1, 3))
    for point in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(point))
        if not (child := os.fork()):
            countdown = itertools.count(point, -1)
            try:
                with at_each_point(lambda c=countdown: next(c) or os.kill(os.getpid(), signal.SIGKILL)):
                    save_checkpoint(path, model, optimizer, 3, blocking=False).wait()
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1] != 0
        resumed = build(**SCHEDULES)
        found.append(load_checkpoint(path, *resumed))
        assert_same(train(*resumed, range(found[-1], 5)), wanted)
        if not killed:
            break
    assert found == sorted(found) and {1, 3} == set(found[:-1])
