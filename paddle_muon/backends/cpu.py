"""The CPU's resources: how many threads this process may use, and scratch memory."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

_LOCK = threading.Lock()


def thread_count() -> int:
    """`OMP_NUM_THREADS` if the user set it, else this rank's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(1, cores // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")))
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not asked.isdigit() or (asked == "1" and not _set_at_start("OMP_NUM_THREADS")):
        return share
    return max(1, min(int(asked), share))


def _set_at_start(variable: str) -> bool:
    """Importing Paddle sets OMP_NUM_THREADS=1 if it is unset. The starting environment tells who set it."""
    try:
        environment = Path("/proc/self/environ").read_bytes()
    except OSError:
        return True
    return any(line.startswith(f"{variable}=".encode()) for line in environment.split(b"\0"))


class Workspace:
    """Hands out arrays, and reuses their memory once they are gone. Fresh memory costs page faults."""

    _SMALL = 1 << 20  # Below this, malloc reuses memory well enough.

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def empty(self, shape: Sequence[int], dtype: Any = np.float32) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < self._SMALL:
            return np.empty(shape, dtype)
        with _LOCK:
            idle = [i for i, (_, user) in enumerate(self._blocks) if user() is None]
            fitting = [i for i in idle if len(self._blocks[i][0]) >= size]
            if fitting:
                memory, _ = self._blocks.pop(min(fitting, key=lambda i: len(self._blocks[i][0])))
            else:
                if idle:  # Replacing a block that is too small keeps their number from growing.
                    del self._blocks[idle[0]]
                memory = np.empty(size, np.uint8)
            # Through a memoryview, so that every view of `array` keeps `array` itself alive.
            array = np.frombuffer(memory.data, dtype, math.prod(shape))
            self._blocks.append((memory, weakref.ref(array)))
        return array.reshape(shape)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workspace, ()
