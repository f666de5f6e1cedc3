"""Makes the simulated device look like an NVIDIA card with NCCL, or like an XPU, to paddle_muon alone.

A CPU build of Paddle cannot make a `CUDAPlace`, so each module here stands in for a part of a GPU build, and names the
file in Paddle's source that it follows. Paddle itself, and the tests, go on seeing a plug-in device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

from . import collectives, events, flags, kernels, pinned, places
from .asking import POSE


def install() -> None:
    for module in (places, pinned, events, flags, collectives, kernels):
        module.install()


@contextlib.contextmanager
def posing(**changes: object) -> Iterator[None]:
    """Changes fields of `POSE`, for the optimizers that are built in the block."""
    with mock.patch.multiple(POSE, **changes), mock.patch("paddle_muon.core.device._DEVICES", {}):
        yield
