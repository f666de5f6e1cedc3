"""Holds signals back while the weights and the state are changing, so that their handlers see a whole step."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Ctrl-C, and what schedulers send before they preempt a job.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers run when the block ends. A second Ctrl-C is not held back, in case the block is stuck."""
    handlers: dict[int, Any] = {}
    arrived: dict[int, FrameType | None] = {}

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in arrived:
            handlers[number](number, arrived.pop(number))
        else:
            arrived[number] = frame

    try:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, note)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with contextlib.ExitStack() as calls:  # It makes them all, in reverse, even if one raises.
            for number in reversed(arrived):
                calls.callback(handlers[number], number, arrived[number])
