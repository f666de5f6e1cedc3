"""What `metrics()` reports. A step leaves its measurements on the device, and they are read when asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..backends.base import Array, Backend, Coefficient
from ..distributed.distributor import Distributor
from ..distributed.ownership import Ownership
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Segment
from .plan import GradientReader

_UPDATE, _WEIGHT, _GRADIENT = range(3)
_NAMES = ("update_rms", "weight_rms", "grad_norm")
_WIDTH = 2 * len(_NAMES)  # For each, a sum of squares and the number of elements in it.


@dataclass
class LastStep:
    """What a step has measured."""

    loads: int
    """`StateManager.loads` at the time. A later load makes the measurements stale."""
    events: tuple[Any, Any] | None
    """Recorded on the device, at its start and its end."""
    host_seconds: float = 0.0
    check: Any = None
    sample: TensorSample | None = None

    def read(self) -> dict[str, float]:
        step_ms = 1000 * self.host_seconds
        if self.events:
            self.events[1].synchronize()
            step_ms = float(self.events[0].elapsed_time(self.events[1]))
        by_tensor = self.sample.read() if self.sample else {}
        return {"grad_norm": self.check.total_norm(), "step_ms": step_ms, **by_tensor}


def _without_padding(owned: ParamSlice) -> int:
    start, stop = owned.elements
    return max(0, min(stop, owned.spec.size) - start)


class TensorSample:
    """One step's sums of squares for each parameter: of its gradient, its update and its new weight."""

    def __init__(self, backend: Backend, gradients: GradientReader, ownership: Ownership) -> None:
        self._backend = backend
        self._parts: list[tuple[np.ndarray, Tensor, int]] = []  # Places in the table, their sums, and elements in each.
        self._names: list[str] = []
        self._table: Tensor | None = None
        for owned in gradients.plan.slices:
            squares = backend.squared_norm([gradients.of(owned)]) * ownership.mean(owned.spec) ** 2
            self._add(_GRADIENT, owned.spec.index, squares, owned.size)

    def _add(self, kind: int, indices: Any, squares: Tensor, elements: int) -> None:
        self._parts.append((np.atleast_1d(indices) * _WIDTH + 2 * kind, memory.flat(squares), elements))

    def add_block_updates(self, indices: np.ndarray, update: Array, scale: Coefficient) -> None:
        backend = self._backend
        squares = backend.tensor((backend.norms(backend.cast(update, "float32")) * scale) ** 2)
        self._add(_UPDATE, indices, squares, update.shape[1] * update.shape[2])

    def add_update(self, segment: Segment, update: Array) -> None:
        self._add_slices(_UPDATE, segment, update)

    def add_weights(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            self._add_slices(_WEIGHT, segment, segment.weight)

    def _add_slices(self, kind: int, segment: Segment, values: Array) -> None:
        vector, start = self._backend.tensor(values), 0
        for each in segment.slices:
            own = memory.span(vector, start, start := start + each.size)
            self._add(kind, each.spec.index, self._backend.squared_norm([own]), _without_padding(each))

    def finish(self, specs: Sequence[ParamSpec], distributor: Distributor) -> None:
        """Adds up the ranks' parts of `specs`, which are all the optimizer's. Every rank must call it."""
        counts, parts, self._parts = np.zeros(len(specs) * _WIDTH), self._parts, []
        for places, _, elements in parts:
            np.add.at(counts, places + 1, elements)
        table = paddle.assign(counts.astype(np.float32))
        if parts:
            places = np.concatenate([places for places, _, _ in parts])
            table = kernels.add_rows(table, places, paddle.concat([squares for _, squares, _ in parts]))
        if not distributor.shards:  # Paddle's own sharder gives each parameter whole to one rank.
            distributor.topology.sharding.all_reduce(table).wait()
        rows = {spec: memory.span(table, spec.index * _WIDTH, (spec.index + 1) * _WIDTH) for spec in specs}
        totals = distributor.ownership.totals(specs, rows, _WIDTH, "float32")
        self._names, self._table = [spec.name for spec in specs], paddle.concat([totals[spec] for spec in specs])

    def read(self) -> dict[str, float]:
        rows = [] if self._table is None else self._table.numpy().reshape(-1, len(_NAMES), 2).tolist()
        return {
            f"{_NAMES[kind]}/{name}": math.sqrt(squares if kind == _GRADIENT else squares / elements)
            for name, row in zip(self._names, rows)
            for kind, (squares, elements) in enumerate(row)
            if elements
        }
