"""What the trial's own process does on the card."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

import paddle
from paddle import Tensor

from ...core.device import Device
from ...core.layout import BlockView, Layout
from .trial import describe

if TYPE_CHECKING:
    from .backend import TritonBackend

# Two blocks side by side, each large enough for the product kernel and not a whole number of tiles.
_SHORT, _LONG = 272, 304
_WIDE = BlockView(offset=0, batch=((2, _LONG),), rows=((_SHORT, 2 * _LONG),), cols=((_LONG, 1),))
_TALL = BlockView(offset=0, batch=((2, _SHORT),), rows=((_LONG, 2 * _SHORT),), cols=((_SHORT, 1),))
_MOST_EFFORT = 7  # 512 passes over 256 MiB.
_HEAD_START = 0.005  # Seconds of work that a stream must have queued when the kernel is launched.


def main(name: str, report: str) -> None:
    try:
        failure = _try_kernels(Device.named(name))
    except Exception as error:
        failure = describe(error)
    Path(report).write_text(json.dumps({"failure": failure}))


def _try_kernels(device: Device) -> str | None:
    from .backend import TritonBackend  # Here, so that a failed import is reported too.

    with device.plain_arithmetic():
        backend = TritonBackend()
        for view, weight_dtype in ((_WIDE, "float16"), (_TALL, "bfloat16")):
            if problem := backend.problem_with(Layout((view,)), weight_dtype, backend.product_dtypes[0]):
                return problem
        with paddle.device.stream_guard(paddle.device.Stream(device.place)):
            return _problem_with_stream(backend, device)


def _problem_with_stream(backend: TritonBackend, device: Device) -> str | None:
    """A kernel's input is still on its way at the launch. On any stream but Paddle's, it would read the old values."""
    stream = paddle.device.current_stream(device.place)
    ones = paddle.ones([1, 16, 16], "float32")
    backend.add_identity(ones, 1.0)  # Loading a kernel may wait for the card.

    def late_copy(effort: int) -> Tensor:
        """Behind elementwise work. Not products: cuBLAS keeps the stream that it started with."""
        ballast, target = paddle.zeros([4096 << 2 * effort], "float32"), paddle.zeros_like(ones)
        stream.synchronize()
        for _ in range(4 << effort):
            ballast.scale_(2.0)
        target.copy_(ones, False)
        return target

    for effort in range(_MOST_EFFORT + 1):
        target = late_copy(effort)
        time.sleep(_HEAD_START)
        if not stream.query():
            break
    else:
        return "The card was never busy for long enough to show which stream the kernels run on."
    stream.synchronize()
    target = late_copy(effort)
    result = backend.add_identity(target, 1.0)
    paddle.device.synchronize(device.place)
    return None if result.sum().item() == 16 * 17 else "The kernels do not run on Paddle's stream."
