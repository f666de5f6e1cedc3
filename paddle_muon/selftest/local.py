"""The checks that need one process only."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.select import make_backend
from ..core.device import Device
from ..optimizer import Muon
from ..ortho.exact import exact, relative_error
from ..ortho.schedules import make_schedule
from ..state.offload import make_store
from .workload import DECAY, FUSED, LARGE, LR, MOMENTUM, START, Model, WrongResult

_STEPS = 2


class Stopwatch:
    """Times the backends on one size of model, chosen by how fast the device turns out to be."""

    LONG_ENOUGH = 0.03
    """In seconds. Doubling the width makes a step about 8 times as long."""
    WIDTHS = (64, 128, 256, 512, 1024, 2048)

    def __init__(self) -> None:
        self.width: int | None = None
        self.seconds: dict[str, float] = {}

    def time(self, backend: str) -> float:
        for self.width in self.WIDTHS if self.width is None else (self.width,):  # noqa: B020
            self.seconds[backend] = _time_a_step(backend, self.width)
            if self.seconds[backend] > self.LONG_ENOUGH:
                break
        return self.seconds[backend]

    def fastest(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)


def _time_a_step(backend: Any, width: int) -> float:
    model = Model([(width, n * width) for n in (1, 1, 1, 1, 4, 4)], ["float32"] * 6)
    optimizer, times = Muon(LR, model=model, backend=backend), []
    model.step(optimizer, model.gradients(0))
    for _ in range(2):
        model[0].sum().item()  # Waits for the device.
        start = time.perf_counter()
        optimizer.step()
        model[0].sum().item()
        times.append(time.perf_counter() - start)
    return min(times)


def _reference_changes(gradients: list[list[np.ndarray]]) -> Iterator[np.ndarray]:
    schedule = make_schedule("quintic", None, None)
    for number, shape in enumerate(LARGE):
        weight, mean, square = np.full(shape, START), np.zeros(shape), np.zeros(shape)
        for step, grads in enumerate(gradients):
            grad = grads[number].astype(np.float64)
            if len(shape) == 1:
                mean, square = 0.9 * mean + 0.1 * grad, 0.95 * square + 0.05 * grad**2
                update = mean / (1 - 0.9 ** (step + 1)) / (np.sqrt(square / (1 - 0.95 ** (step + 1))) + 1e-8)
            else:
                mean = MOMENTUM * mean + (1 - MOMENTUM) * grad
                update = MOMENTUM * mean + (1 - MOMENTUM) * grad
                blocks = (update[:, 0::2], update[:, 1::2]) if number == FUSED else update.reshape(-1, *shape[-2:])
                for block in blocks:
                    block[...] = exact(block, schedule) * 0.2 * max(block.shape) ** 0.5
            weight = (1 - LR * DECAY) * weight - LR * update
        yield weight - START


def why_no_backend(backend: str) -> str | None:
    """Kernels that fail their trial, or their comparison on the check's shapes, are never used unless asked for."""
    try:
        make_backend(backend, Device.default())
        Model(LARGE).muon(backend=backend)
    except Exception as reason:
        return str(reason)
    return None


def check_backend(backend: str, stopwatch: Stopwatch) -> str:
    """Compares its updates, made with its default products, with float64. Then times it."""
    model = Model(LARGE)
    optimizer, gradients = model.muon(backend=backend), [model.gradients(step) for step in range(_STEPS)]
    for grads in gradients:
        model.step(optimizer, grads)
    state, errors = optimizer.state_dict(), []
    tolerance = 1e-3 if Device.default().product_dtypes[0] == "float32" else 2e-2
    for number, (weight, want) in enumerate(zip(model.weights(), _reference_changes(gradients))):
        master = state[f"{number}.w_0"].numpy() if f"{number}.w_0" in state else weight
        errors.append(relative_error(master - START, want))
        if not errors[-1] < tolerance or not np.allclose(weight, master, rtol=1e-3):
            raise WrongResult(f"the update of a {list(want.shape)} tensor is off by {errors[-1]:.1e}")
    seconds = stopwatch.time(backend)
    return f"matches float64 to {max(errors):.0e}; {seconds * 1e3:.1f} ms a step at width {stopwatch.width}"


def why_no_host_offload(device: Device) -> str | None:
    if device.is_cpu:
        return "On CPU the state is in host memory already."
    try:
        make_store("host", None, device)
    except NotImplementedError as reason:
        return str(reason)
    return None


@contextlib.contextmanager
def offload_options(offload: str | None) -> Iterator[dict[str, Any]]:
    """With batches so small that the state goes in and out many times in a step."""
    with tempfile.TemporaryDirectory() as directory:
        yield {
            "offload": offload,
            "offload_dir": directory if offload == "disk" else None,
            "muon_max_group_bytes": 8192,
        }


def check_offload(offload: str) -> str:
    """Steps, moves the state to a new optimizer, and steps again."""
    results = []
    for each in (offload, None):
        with offload_options(each) as options:
            model, other = Model(), Model()
            first, second = model.muon(**options), other.muon(**options)
            model.step(first, model.gradients(0))
            other.set_state_dict(model.state_dict())
            second.set_state_dict(first.state_dict())
            for step in range(1, 3):
                other.step(second, other.gradients(step))
            results.append(other.weights())
    if not all(map(np.array_equal, *results)):
        raise WrongResult("it changes the result")
    return "changes no result"
