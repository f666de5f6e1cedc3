"""Reads the simulated device's counters."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator

import paddle

from .library import ACTIVE, library


class Counts(Counter):
    """Counts by name, such as "flops" or "kernels.matmul". docs/simulated-device.md lists the names."""

    def under(self, prefix: str) -> Counter[str]:
        """For example `under("kernels")`, the calls of each kernel."""
        return Counter(
            {name.removeprefix(f"{prefix}."): n for name, n in self.items() if name.startswith(f"{prefix}.")}
        )

    @property
    def launches(self) -> int:
        """Kernels, and copies within the device."""
        return self.under("kernels").total() + self["copies.within"]

    @property
    def products(self) -> int:
        return self["kernels.matmul"] + self["kernels.baddbmm"]


def totals() -> Counts:
    """Everything since the process started."""
    lines = library().simulated_device_counters().decode().splitlines()
    return Counts({name: int(value) for name, value in map(str.split, lines)})


@contextlib.contextmanager
def counted() -> Iterator[Counts]:
    """Yields counts that are filled in when the block ends. "temporary_bytes" is the most memory that it adds."""
    counts, before = Counts(), totals()
    card = _card()
    paddle.device.reset_max_memory_allocated(card)
    resident = resident_bytes()
    was_collecting = gc.isenabled()
    gc.disable()  # Collecting an earlier optimizer with offloaded state would count as a wait for the device.
    try:
        yield counts
    finally:
        if was_collecting:
            gc.enable()
    counts.update(totals() - before, temporary_bytes=paddle.device.max_memory_allocated(card) - resident)


def resident_bytes() -> int:
    return paddle.device.memory_allocated(_card())


def _card() -> int:
    """Left to themselves, Paddle's memory statistics read card 0 on every rank."""
    return int(paddle.get_device().partition(":")[2] or 0)


_excused: list[int] = []


def _races() -> int:
    return totals()["races"] - sum(_excused) if ACTIVE else 0


@contextlib.contextmanager
def no_races() -> Iterator[None]:
    """Fails if two streams used the same memory in the block, with no wait between them. On CPU it does nothing."""
    before = _races()
    yield
    if _races() > before:
        raise AssertionError("Two streams raced. The device has named the operations on stderr.")


@contextlib.contextmanager
def races_excused() -> Iterator[None]:
    """For a test that makes a user's mistake on purpose."""
    before = _races()
    try:
        yield
    finally:
        _excused.append(_races() - before)


@contextlib.contextmanager
def kernels_watched() -> Iterator[None]:
    """Each kernel that runs in the block also counts as "watched.<name>.<dtype>"."""
    library().simulated_device_watch(1)
    try:
        yield
    finally:
        library().simulated_device_watch(-1)
