"""Counts, on any device, what a GPU would feel in a step: FLOPs, kernel calls, host syncs and temporary bytes.

python tools/counting.py
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import paddle
from paddle.base import core

from paddle_muon.ortho import Orthogonalizer

_VIEWS = {"reshape", "as_strided", "slice", "transpose", "unsqueeze", "squeeze", "view_shape", "flatten"}
_READS = ("numpy", "item", "tolist", "__bool__", "__float__", "__int__")


@dataclass
class Counts:
    flops: float = 0
    kernels: int = 0
    ortho_kernels: int = 0
    """Of `kernels`, those inside the orthogonalisation."""
    syncs: int = 0
    """Reads of a tensor's values by the host, and copies of host values to the device."""
    temporary_bytes: int = 0
    by_name: Counter[str] = field(default_factory=Counter)


def _operator_calls() -> Counter[str]:
    return Counter(
        {
            name: sum(map(int, calls.split(",")))
            for name, calls in core.get_low_precision_op_list().items()
            if name not in _VIEWS
        }
    )


def _memory(kind: str) -> int:
    if paddle.get_device() == "cpu":
        return getattr(core, f"host_memory_stat_{kind}_value")("Allocated", 0)
    return getattr(core, f"device_memory_stat_{kind}_value")(
        "Allocated", paddle.framework._current_expected_place().gpu_device_id()
    )


@contextlib.contextmanager
def counted() -> Iterator[Counts]:
    """Kernel calls come from Paddle's own operator statistics. Copies of strided views are not among them."""
    counts, depth = Counts(), 0

    def product(function: Callable[..., Any], first: int) -> Callable[..., Any]:
        def call(*tensors: Any, **options: Any) -> Any:
            result = function(*tensors, **options)
            counts.flops += 2 * math.prod(result.shape) * tensors[first].shape[-2 if options.get("transpose_x") else -1]
            return result

        return call

    def sync(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            nonlocal depth
            counts.syncs += depth == 0
            depth += 1
            try:
                return function(*args, **options)
            finally:
                depth -= 1

        return call

    def orthogonalize(*args: Any, function: Any = Orthogonalizer.__call__) -> Any:
        before = _operator_calls().total()
        result = function(*args)
        counts.ortho_kernels += _operator_calls().total() - before
        return result

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("paddle.matmul", product(paddle.matmul, 0)))
        stack.enter_context(mock.patch("paddle.baddbmm", product(paddle.baddbmm, 1)))
        stack.enter_context(mock.patch("paddle.to_tensor", sync(paddle.to_tensor)))
        stack.enter_context(mock.patch.object(Orthogonalizer, "__call__", orthogonalize))
        for name in _READS:
            stack.enter_context(mock.patch.object(paddle.Tensor, name, sync(getattr(paddle.Tensor, name))))
        paddle.amp.debugging.enable_operator_stats_collection()
        stack.callback(paddle.set_flags, {"FLAGS_low_precision_op_list": 0})
        stack.callback(core.clear_low_precision_op_list)
        if paddle.get_device() == "cpu":
            core.host_memory_stat_reset_peak_value("Allocated", 0)
        else:
            paddle.device.cuda.reset_max_memory_allocated()
        resident = _memory("current")
        yield counts
        counts.temporary_bytes = _memory("peak") - resident
        counts.by_name = _operator_calls()
        counts.kernels = counts.by_name.total()


def main() -> None:
    import contenders
    import shapes

    print(f"{'':34}{'GFLOP':>8}{'kernels':>9}{'in orthogonalisation':>22}{'host syncs':>12}{'temporary MiB':>15}")
    for layers in (4, 40):
        rows = shapes.decoder(128, layers)
        entrants = {
            'backend="paddle"': contenders.Ours(rows, backend="paddle"),
            "plain Paddle loop": contenders.PaddleLoop(rows),
        }
        for name, contender in entrants.items():
            contender.step()
            with counted() as c:
                contender.step()
            title = f"{name}, {layers} layers"
            print(
                f"{title:34}{c.flops / 1e9:8.1f}{c.kernels:9}{c.ortho_kernels or '':22}"
                f"{c.syncs:12}{c.temporary_bytes / 2**20:15.1f}"
            )


if __name__ == "__main__":
    main()
