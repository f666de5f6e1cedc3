"""Starts Paddle's real launcher: on gloo, or with a card for every rank where there are cards, real or simulated."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

ROOT = Path(__file__).parent.parent
_FOLDERS = [str(ROOT / folder) for folder in (".", "dist_tests", "tests", "tools")]
PATHS = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))


_claims = []


def free_ports():
    """The first of 99 free ports, below the range that the system hands out. They are kept until the next call.

    A port looks free until the job that chose it has started. So the hundredth stays bound, for other test runs to see.
    """
    while _claims:
        _claims.pop().close()
    starts = range(22000, 32000, 100)
    for start in random.SystemRandom().sample(starts, len(starts)):
        try:
            _claims.append(socket.socket())
            _claims[-1].bind(("127.0.0.1", start + 99))
            for port in range(start, start + 99):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            return start
        except OSError:
            _claims.pop().close()
    raise RuntimeError("Found no 100 free ports in a row.")


def launch(ranks, script, arguments, directory, timeout=1800, python=sys.executable):
    """Returns the launcher's exit code, and every rank's output."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": PATHS}
    cards = 0 if paddle.get_device() == "cpu" else paddle.device.device_count()
    if 0 < cards < ranks:
        pytest.skip(f"Needs {ranks} cards.")
    devices = ["--devices", ",".join(map(str, range(ranks)))] if cards else ["--nproc_per_node", str(ranks)]
    logs = Path(directory) / f"logs-{len(os.listdir(directory))}"
    command = [python, "-m", "paddle.distributed.launch", *devices, "--host", "127.0.0.1", "--ips", "127.0.0.1"]
    command += ["--start_port", str(free_ports()), "--log_dir", str(logs), str(script), *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, cwd=directory, start_new_session=True, **quiet) as launcher:
        try:
            launcher.wait(timeout)
        except subprocess.TimeoutExpired:
            launcher.send_signal(signal.SIGTERM)  # It ends its own ranks.
            pytest.fail(f"The job hung for {timeout} s. Its logs are in {logs}.")
    return launcher.returncode, [log.read_text(errors="replace") for log in sorted(logs.glob("workerlog.*"))]


class Job:
    """One launch that runs every case of a topology, since a launch takes seconds to start."""

    def __init__(self, name, ranks, directory, only):
        directory = Path(directory)
        _, self.logs = launch(ranks, ROOT / "dist_tests/worker.py", [name, directory, *only], directory)
        self.results = []
        for rank in range(ranks):
            path = directory / f"{name}-{rank}.jsonl"
            self.results.append(dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {})

    def check(self, case):
        failures = [f"Rank {rank}: {results[case]}" for rank, results in enumerate(self.results) if results.get(case)]
        assert not failures, "\n".join(failures)
        for rank, results in enumerate(self.results):
            assert case in results, f"Rank {rank} did not finish it:\n" + "\n".join(log[-2000:] for log in self.logs)
