"""`run_check`: proves the install on this machine's own device, and under the launcher on the whole cluster."""

from __future__ import annotations

import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ..backends.select import BACKENDS
from ..core.device import Device
from ..distributed.transport import Transport
from . import cluster, local
from .workload import WrongResult


def run_check() -> None:
    """Checks each available backend against float64, times it, and says which to use. Checks offload too.

    Under `paddle.distributed.launch` every rank calls it. It then also checks a sharded step, a bf16 AMP step with
    `comm_overlap`, a tensor-parallel step, and saving and resuming, each against one process.

    It ends with a few lines for a bug report, and raises a RuntimeError if any check failed on any rank.
    `python -m paddle_muon` does the same from a shell.

    Examples:
        >>> import paddle_muon
        >>> paddle_muon.run_check()
        paddle_muon on ...
        All is well. ...
    """
    world = cluster.join() if dist.get_world_size() > 1 else Transport()
    device, report = Device.default(), _Report(world)
    report.say(f"paddle_muon on {device.name}, Paddle {paddle.__version__}")

    backends: list[str] = []
    for backend in reversed(BACKENDS):  # The kernels' trial comes first: a card may admit only one process at a time.
        if reason := next(filter(None, world.share(local.why_no_backend(backend))), None):
            report.say(f'  backend="{backend}": not available. {reason}')
        else:
            backends.insert(0, backend)
    stopwatch = local.Stopwatch()
    for backend in backends:
        report.attempt(f'backend="{backend}"', local.check_backend, backend, stopwatch)
    offloads = ["disk"]
    if no_host := local.why_no_host_offload(device):
        report.say(f'  offload="host": not available. {no_host}')
    else:
        offloads.append("host")
    for offload in offloads:
        report.attempt(f'offload="{offload}"', local.check_offload, offload)
    if world.size > 1:
        report.attempt_together(f"a step sharded over {world.size} ranks", cluster.check_sharding)
        report.attempt_together("a bf16 AMP step with comm_overlap", cluster.check_amp_with_overlap)
        report.attempt_together("a tensor-parallel step", cluster.check_tensor_parallelism)
        report.attempt_together("save and resume", cluster.check_resume, None)
        for offload in offloads:
            report.attempt_together(f'save and resume, offload="{offload}"', cluster.check_resume, offload)

    failures = report.all_failures() or ([] if stopwatch.seconds else ["no backend runs"])
    if not failures:
        report.say(f'All is well. The fastest here is backend="{stopwatch.fastest()}".')
    report.say(report.summary())
    if failures:
        raise RuntimeError("paddle_muon is wrong on this machine: " + "; ".join(failures))


class _Report:
    """Runs checks, and prints their results on the first rank."""

    def __init__(self, world: Transport) -> None:
        self._world = world
        self._failures: dict[str, list[str]] = {}

    def say(self, line: str) -> None:
        if self._world.rank == 0:
            print(line, flush=True)

    def attempt(self, subject: str, check: Callable[..., str], *arguments: Any) -> None:
        """For a check that each rank makes alone."""
        try:
            result, failure = check(*arguments), None
        except Exception as error:
            result, failure = "", f"{subject}: {error}"
        self._record(subject, result, failure)

    def attempt_together(self, subject: str, check: Callable[..., str], *arguments: Any) -> None:
        """For a check with collectives. A rank that stops in the middle of one must raise, or the job would hang."""
        try:
            result, failure = check(*arguments), None
        except WrongResult as error:
            result, failure = "", f"{subject}: {error}"
        except Exception as error:
            self._failures[subject] = [str(error)]
            raise RuntimeError(f"On rank {self._world.rank}, {subject} raised: {error}\n{self.summary()}") from error
        self._record(subject, result, failure)

    def _record(self, subject: str, result: str, failure: str | None) -> None:
        shared = [(rank, theirs) for rank, theirs in enumerate(self._world.share(failure)) if theirs]
        self._failures[subject] = [
            f"rank {rank}, {theirs}" if self._world.size > 1 else theirs for rank, theirs in shared
        ]
        if shared:
            ranks = f" on {len(shared)} of {self._world.size} ranks" if self._world.size > 1 else ""
            result = f"FAILED{ranks}{shared[0][1].removeprefix(subject)}"
        self.say(f"  {subject}: {result}")

    def all_failures(self) -> list[str]:
        """Of each check, those of its first few ranks."""
        return [failure for failures in self._failures.values() for failure in failures[:3]]

    def summary(self) -> str:
        device = Device.default()
        failed = [subject for subject, failures in self._failures.items() if failures]
        card = device.name
        if device.is_cuda:
            card += f" ({paddle.device.cuda.get_device_name(device.place)}, CUDA {paddle.version.cuda()})"
        ranks = f"{self._world.size} ranks over {self._world.backend}" if self._world.size > 1 else "one process"
        lines = [
            f"paddle_muon {_version()}, Paddle {paddle.__version__} ({paddle.version.commit[:8]}), "
            f"NumPy {np.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}",
            f"{card}, products in {device.product_dtypes[0]}, {ranks}",
            f"{len(self._failures) - len(failed)} of {len(self._failures)} checks passed"
            + (f". Failed: {'; '.join(failed)}" if failed else ""),
        ]
        return "\n  ".join(["\nFor a bug report:", *lines])


def _version() -> str:
    try:
        return metadata.version("paddle_muon")
    except metadata.PackageNotFoundError:
        return "(not installed)"
