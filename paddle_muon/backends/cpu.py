"""The CPU's resources: how many threads this process may use, and scratch memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_FLOAT = np.dtype(np.float32)
_LINE = 64  # Bytes in a cache line. The small kernels run 1.4 times as fast on arrays that start on one.


def thread_count() -> int:
    """As many as NumPy's BLAS has, within this rank's share of the cores that it may run on.

    That BLAS read the user's settings before importing Paddle set OMP_NUM_THREADS to 1.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(1, cores // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")))
    return min(share, max((library["num_threads"] for library in _libraries("blas").info()), default=share))


@functools.cache
def _libraries(api: str) -> Any:
    return ThreadpoolController().select(user_api=api)


def native_threads(api: str, count: int) -> Any:
    """Limits the threads of NumPy's and SciPy's "blas", or of Paddle's "openmp", until the result is exited."""
    return _libraries(api).limit(limits=count)


@functools.cache
def has_small_kernels() -> bool:
    """With AVX-512, OpenBLAS multiplies without packing its operands, if that takes a million products at most."""
    kinds = {library.get("architecture") for library in _libraries("blas").info()}
    return bool(kinds) and kinds <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


@functools.cache
def _helpers(count: int, process: int) -> ThreadPoolExecutor:
    """Kept between steps, for each process since a fork takes no threads along. OpenMP's limit is per thread."""
    return ThreadPoolExecutor(count, "paddle_muon", native_threads, ("openmp", 1))


def share_out(work: Callable[[Any], None], jobs: Sequence[Any], threads: int) -> None:
    """Calls `work` on each job, on this thread and helpers. No helper is still at work when it returns or raises."""
    waiting = deque(jobs)

    def drain() -> None:
        try:
            while True:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                work(job)
        finally:
            waiting.clear()

    helping = []
    try:
        with contextlib.suppress(RuntimeError):  # Python refuses once the main thread has ended.
            for _ in range(min(threads, len(jobs)) - 1):
                helping.append(_helpers(threads - 1, os.getpid()).submit(drain))
        drain()
    finally:
        try:
            wait(helping)
        except KeyboardInterrupt:  # Its handler may save the weights.
            wait(helping)
            raise
    for helper in helping:
        helper.result()


def strided(array: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A view of a contiguous array, checked to lie within it. `offset` and the strides count elements."""
    return np.ndarray(shape, array.dtype, array, offset * array.itemsize, [s * array.itemsize for s in strides])


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _LINE, np.uint8)
    return memory[-ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _LINE :][:size]


class Workspace:
    """Hands out arrays, and reuses their memory once they are gone. Fresh memory costs page faults."""

    _SMALL = 1 << 20  # Below this, malloc reuses memory well enough.

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def empty(self, shape: Sequence[int], dtype: np.dtype = _FLOAT) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < self._SMALL:
            return np.ndarray(shape, dtype, _aligned(size)) if has_small_kernels() else np.empty(shape, dtype)
        with _LOCK:
            idle = [i for i, (_, user) in enumerate(self._blocks) if user() is None]
            fitting = [i for i in idle if len(self._blocks[i][0]) >= size]
            if fitting:
                memory, _ = self._blocks.pop(min(fitting, key=lambda i: len(self._blocks[i][0])))
            else:
                if idle:  # Replacing a block that is too small keeps their number from growing.
                    del self._blocks[idle[0]]
                memory = _aligned(size)
            # Through a memoryview, so that every view of `array` keeps `array` itself alive.
            array = np.frombuffer(memory.data, dtype, math.prod(shape))
            self._blocks.append((memory, weakref.ref(array)))
        return array.reshape(shape)

    def copy(self, x: np.ndarray) -> np.ndarray:
        out = self.empty(x.shape, x.dtype)
        out[...] = x
        return out

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workspace, ()
