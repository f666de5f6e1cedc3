"""Finishes a save on a thread of its own, while training goes on.

Collectives are not safe there, so the ranks meet through one file each, among the parts. Its suffix is its state:

    rank<r>.writing   made before the save returns, and touched as the work goes on
    rank<r>.written   renamed by that rank. It lists the rank's files, or its error
    rank<r>.saved     renamed by the first rank once it has replaced the manifest; or else rank<r>.failed

Each rank removes its own when it has seen the outcome. Renaming needs no room, so a full disk is reported too.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import json
import multiprocessing.util
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.notices import logger
from . import manifest as manifests
from .folders import exists, sync
from .manifest import Manifest
from .writer import PartWriter

_PATIENCE = 600.0  # Seconds for which another rank may show no progress. It touches its file every 64 MiB.
_GRACE = 60.0  # Seconds for which the first rank waits until the others have seen the outcome.
_latest: list[PendingSave] = []


def marker(directory: Path, rank: int, state: str) -> Path:
    return directory / f"rank{rank}.{state}"


class Failure(NamedTuple):
    message: str
    was_seen: bool
    """Whether `wait` has raised it on this rank."""


class PendingSave:
    """A checkpoint that is being written."""

    def __init__(self, directory: Path, writer: PartWriter, rank: int, ranks: int, manifest: Manifest | None) -> None:
        """Only the first rank has the `manifest`. It lacks the files' lengths and checksums."""
        self._directory, self._rank, self._ranks = directory, rank, ranks
        self._error: Exception | None = None
        self._reported = False
        self._process = os.getpid()
        # Not join(): an exception in that, as from Ctrl-C, makes Python 3.11 take the thread for finished.
        self._finished = threading.Event()
        # Not a daemon, so Python waits for it at exit.
        threading.Thread(target=self._run, args=(writer, manifest), name="paddle_muon save", daemon=False).start()
        if multiprocessing.parent_process() and not any(save._process == self._process for save in _latest):
            multiprocessing.util.Finalize(None, _fail_the_child, exitpriority=-100)  # A forked child skips atexit.
        _latest[:] = [self]

    def wait(self) -> None:
        """Returns once the whole checkpoint is on the disk, and raises if any rank failed. It is no collective."""
        self._finished.wait()
        if self._error:
            self._reported = True
            raise self._error

    def _marker(self, state: str, rank: int | None = None) -> Path:
        return marker(self._directory, self._rank if rank is None else rank, state)

    def _run(self, writer: PartWriter, manifest: Manifest | None) -> None:
        problem: str | None = "its thread was stopped"
        try:
            problem = self._write(writer)
            problem = self._commit(manifest, problem) if manifest else self._await_outcome(problem)
        except Exception as error:
            problem = str(error) or repr(error)
        finally:
            if problem:
                self._error = OSError(f"The non-blocking save to {self._directory.parent} failed: {problem}")
            self._finished.set()

    def _write(self, writer: PartWriter) -> str | None:
        """Returns what went wrong, as the next two do."""
        writing, problem = self._marker("writing"), None
        try:
            writer.write_held(writing.touch)
            sync(self._directory)
            writing.write_text(json.dumps({"files": writer.files}))
        except Exception as error:
            problem = str(error) or repr(error)
            with contextlib.suppress(OSError):
                writing.write_text(json.dumps({"error": problem}))
        if self._rank:
            writing.rename(self._marker("written"))
        return problem

    def _commit(self, manifest: Manifest, problem: str | None) -> str | None:
        root, others = self._directory.parent, range(1, self._ranks)
        try:
            for rank in others:
                self._await(rank, self._marker("written", rank))
            for rank in () if problem else range(self._ranks):
                report = _read(self._marker("written" if rank else "writing", rank))
                if "files" not in report:
                    raise OSError(f"On rank {rank}: {report.get('error', 'it could not write its files')}")
                manifest.files |= report["files"]
            if not problem:
                manifests.require_present(root, manifest, manifest.files)
                manifests.write(root, manifest)
        except Exception as error:
            problem = problem or str(error) or repr(error)
        self._announce(problem)
        if problem:
            manifests.remove_unused_parts(root)
        else:
            manifests.remove_parts(root, but=self._directory.name)
        return problem

    def _announce(self, problem: str | None) -> None:
        """Waits until the others have heard, since the caller may move the directory as soon as `wait` returns."""
        told = []
        for rank in range(1, self._ranks):
            written = self._marker("written", rank)
            with contextlib.suppress(OSError):
                if problem and exists(written):
                    written.write_text(json.dumps({"error": problem}))
            with contextlib.suppress(OSError):
                told.append(written.rename(self._marker("failed" if problem else "saved", rank)))
        deadline = time.monotonic() + _GRACE
        while any(map(exists, told)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._marker("writing").unlink(missing_ok=True)

    def _await_outcome(self, problem: str | None) -> str | None:
        saved, failed = self._marker("saved"), self._marker("failed")
        self._await(0, saved, failed)
        if not saved.exists():
            problem = problem or _read(failed).get("error", "another rank could not write its files")
        (failed if problem else saved).unlink(missing_ok=True)
        return problem

    def _await(self, rank: int, *markers: Path) -> None:
        """Until one of these exists. Gives up if that rank's file has not changed for long, as when it was killed."""
        seen, since, pause = None, time.monotonic(), 0.005
        while not any(map(exists, markers)):
            if not self._directory.is_dir():
                raise FileNotFoundError(
                    f"{self._directory} has been removed. See the first rank's error, if it has one."
                )
            with contextlib.suppress(FileNotFoundError):
                if (changed := self._marker("writing", rank).stat().st_mtime_ns) != seen:
                    seen, since = changed, time.monotonic()
            if time.monotonic() - since > _PATIENCE:
                raise TimeoutError(
                    f"Rank {rank} has made no progress for {_PATIENCE:.0f} seconds. Is it still running?"
                )
            if self._rank == 0:
                self._marker("writing").touch()
            time.sleep(pause := min(2 * pause, 0.25))

    def settle(self) -> None:
        """Not for users: waits, and raises nothing."""
        if self._process == os.getpid():  # A forked worker has no part in it.
            self._finished.wait()

    def failure(self) -> Failure | None:
        """Not for users."""
        return Failure(str(self._error), self._reported) if self._error and self._process == os.getpid() else None


def _read(path: Path) -> dict:
    """Empty if the disk had no room for the report."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return {}


def finish_earlier_save() -> PendingSave | None:
    """Waits for this process's last non-blocking save."""
    for save in _latest:
        save.settle()
    return next(iter(_latest), None)


def report_unseen(earlier: PendingSave | None, failures: Sequence[Failure | None]) -> None:
    """After a later save has taken its place. `failures` has what each rank knows of the earlier one."""
    if earlier in _latest:
        _latest.clear()
    found = [failure for failure in failures if failure]
    if found and not any(failure.was_seen for failure in found):
        raise OSError(f"{found[0].message.rstrip('.')}. That was the save before this one, which has gone ahead.")


def _has_unseen_failure() -> bool:
    """Of the last save. It logs that, once."""
    save = finish_earlier_save()
    failure = save and save.failure()
    _latest.clear()
    if failure and not failure.was_seen:
        logger().error("paddle_muon: %s", failure.message)
        return True
    return False


def _fail_the_child() -> None:
    if _has_unseen_failure():
        raise SystemExit(1)


@atexit.register
def _fail_the_job() -> None:
    if _has_unseen_failure():
        # Python ignores an exit from here, and os._exit would skip the other handlers. So C exits, after them all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
