"""How the "blas" backend uses the CPU: threads, kernels and scratch memory."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import parameter, randn, step, values
from reference import newton_schulz, relative_error

from paddle_muon import Muon, orthogonalize
from paddle_muon.backends import cpu
from paddle_muon.backends.blas import BlasBackend

pytestmark = pytest.mark.cpu


def run(x, **options):
    return values(orthogonalize(paddle.to_tensor(x), **options))


@pytest.mark.parametrize("small_kernels", [True, False])
@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(64, 64), (128, 320), (320, 128), (768, 64), (64, 768), (130, 200), (400, 420)])
def test_every_cpus_way_of_multiplying_is_right(shape, method, small_kernels, monkeypatch):
    monkeypatch.setattr("paddle_muon.backends.blas_products.has_small_kernels", lambda: small_kernels)
    x = randn(2, *shape)
    for got, matrix in zip(run(x, ns_method=method, backend="blas"), x):
        assert relative_error(got, newton_schulz(matrix)) < 1e-4


@pytest.mark.parametrize("row", [(1.5, -0.5, 0.0), (1.5, -0.5, 1e-7), (1.5, -0.4, -0.1), (1.875, -1.25, 0.375)])
def test_a_step_whose_square_cannot_be_completed_is_right_too(row, monkeypatch):
    monkeypatch.setattr("paddle_muon.backends.blas_products.has_small_kernels", lambda: False)
    x = randn(64, 80)
    u, s, vt = np.linalg.svd(x.astype(np.float64) / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        s = row[0] * s + row[1] * s**3 + row[2] * s**5
    assert relative_error(run(x, ns_method="standard", backend="blas", ns_coeffs=[row] * 5), u * s @ vt) < 2e-6


def test_small_blocks_get_the_same_bits_however_threads_divide_them(monkeypatch):
    grad, changes = randn(12, 128, 128), []
    grad[0] = 0  # Its norm is out of range, which must not reach the others in its job.
    for threads in (1, 3):
        monkeypatch.setattr("paddle_muon.backends.blas.thread_count", lambda threads=threads: threads)
        weight = parameter(np.zeros_like(grad))
        changes += step(Muon(0.1, [{"params": [weight], "use_muon": True}], backend="blas"), [weight], [grad])
    assert changes[0].any()
    np.testing.assert_array_equal(*changes)


def test_adamw_rounds_an_element_the_same_wherever_it_lies():
    """Copies of a tied weight are sharded differently on each pipeline stage, and must stay equal."""
    changes = []
    for limit in (1 << 20, 4 * 37):
        weight = parameter(randn(3000))
        optimizer = Muon(0.1, [weight], backend="blas", muon_max_group_bytes=limit)
        changes.append([step(optimizer, [weight], [randn(3000, seed=seed)]) for seed in (1, 2)])
    np.testing.assert_array_equal(*changes)


def test_a_large_blocks_norm_does_not_drift():
    unit = BlasBackend().normalize(np.full((1, 2048, 8192), 0.37, np.float32), "float32")
    assert unit[0, 0, 0] == pytest.approx(1 / 4096, rel=1e-4)


def meet(threads):
    """Returns only if so many threads take a job at once."""
    barrier = threading.Barrier(threads, timeout=20)
    cpu.share_out(lambda _: barrier.wait(), range(threads), threads)


def test_a_forked_child_gets_threads_of_its_own():
    meet(3)
    child = multiprocessing.get_context("fork").Process(target=meet, args=(3,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("caller_fails", [True, False])
def test_a_failed_job_is_raised_once_no_other_is_running(caller_fails):
    caller, both, finished = threading.get_ident(), threading.Barrier(2, timeout=20), []

    def work(job):
        both.wait()
        if (threading.get_ident() == caller) == caller_fails:
            raise ValueError("this job")
        time.sleep(0.1)
        finished.append(job)

    with pytest.raises(ValueError, match="this job"):
        cpu.share_out(work, range(2), 2)
    assert len(finished) == 1


def test_ctrl_c_is_raised_once_no_helper_is_running():
    both, finished = threading.Barrier(2, timeout=20), []

    def work(job):
        both.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.1)
            finished.append(job)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cpu.share_out(work, range(2), 2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert finished


def test_a_thread_that_outlives_the_main_one_does_its_jobs_alone(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    done = []
    cpu.share_out(done.append, range(5), 2)
    assert done == list(range(5))


@pytest.mark.parametrize("count", [1, 3, 4])
def test_threads_change_no_result(count, monkeypatch):
    results = []
    for threads in (1, 2):
        monkeypatch.setattr("paddle_muon.backends.blas.thread_count", lambda threads=threads: threads)
        results.append(run(randn(count, 512, 520), backend="blas"))
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize(
    ("blas", "local_ranks", "threads"), [(8, 1, 8), (1, 1, 1), (3, 1, 3), (8, 4, 2), (6, 2, 4), (64, 1, 8), (8, 16, 1)]
)
def test_threads_follow_numpys_blas_within_this_ranks_share_of_the_cores(blas, local_ranks, threads, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cpu, "_libraries", lambda api: SimpleNamespace(info=lambda: [{"num_threads": blas}]))
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(local_ranks))
    assert cpu.thread_count() == threads


@pytest.mark.cpu
@pytest.mark.parametrize("setting", [None, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
def test_a_users_thread_setting_counts_and_paddles_own_does_not(setting):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    script = "import paddle; from paddle_muon.backends.cpu import thread_count; print(thread_count())"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=environment | ({setting: "1"} if setting else {})
    )
    assert (int(printed) == 1) == (setting is not None or len(os.sched_getaffinity(0)) == 1)


def test_a_workspace_reuses_memory_only_once_every_view_is_gone():
    workspace = cpu.Workspace()
    view = workspace.empty((1024, 1024))[1:].T
    address = view.ctypes.data - 4096
    held = workspace.empty((1024, 1024))
    assert held.ctypes.data != address
    del view
    assert workspace.empty((512, 1024)).ctypes.data == address


@pytest.mark.parametrize("length", [3, 1000, 1 << 20])
def test_a_workspace_array_starts_on_a_cache_line_for_the_small_kernels(length, monkeypatch):
    monkeypatch.setattr(cpu, "has_small_kernels", lambda: True)
    workspace = cpu.Workspace()
    assert {array.ctypes.data % 64 for array in [workspace.empty([length]) for _ in range(8)]} == {0}
