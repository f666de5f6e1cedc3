"""The device's own functions, for Python."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from .build import LIBRARY

_PATH = Path(os.environ.get("CUSTOM_DEVICE_ROOT", ""), LIBRARY)
ACTIVE = "CUSTOM_DEVICE_ROOT" in os.environ and _PATH.exists()
"""Whether this process runs with the simulated device."""


@functools.cache
def library() -> ctypes.CDLL:
    if not ACTIVE:
        raise RuntimeError("This needs the simulated device. Put `python tools/simulated_device` before the command.")
    loaded = ctypes.CDLL(str(_PATH))
    loaded.simulated_device_counters.restype = ctypes.c_char_p
    loaded.simulated_device_flush.argtypes = [ctypes.c_void_p]
    return loaded
