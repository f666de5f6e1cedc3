"""Sends each owner's new weights to the other ranks: after the step, during it, or during the next forward pass."""

from __future__ import annotations

import atexit
import weakref
from collections import Counter
from collections.abc import Sequence

from paddle import nn

from ..params.specs import ParamSlice, ParamSpec
from ..validation import warn
from . import arrivals
from .buffers import FlatBuffer
from .gradients import ExchangeSettings
from .schedule import CommBucket, is_late, schedule
from .topology import Topology


class WeightExchange:
    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        self._topology, self._settings = topology, settings
        self._arrivals = arrivals.Arrivals()
        self._model: nn.Layer | None = None
        """The one whose forward pass they may travel during."""
        self.forget()

    def forget(self) -> None:
        """Drops the buffers. It need not wait: after the first step only a load calls it, and a load waits first."""
        self._buffers: list[FlatBuffer] = []
        self._awaited_in_step: list[ParamSpec] = []
        self._buckets: list[CommBucket] | None = None

    def add(self, buffers: Sequence[FlatBuffer]) -> None:
        self._buffers += buffers
        self._buckets = None

    def wait(self) -> None:
        self._arrivals.wait()

    def overlap_with_forward(self, model: nn.Layer | None) -> None:
        self.wait()
        if self._model is not None:
            arrivals.stop_watching(self._model, self._arrivals)
        self._model, self._buckets, self._arrivals = model, None, arrivals.Arrivals()
        if model is not None:
            arrivals.watch(model, self._arrivals)
            atexit.register(_wait_if_alive, weakref.ref(self._arrivals))  # The other ranks need this one's part.

    def begin_step(self) -> None:
        """Every rank must call it."""
        self._sent = 0
        self._stale = Counter({each.spec: each.units for buffer in self._buffers for each in buffer.slices})
        if self._buckets is not None:
            return
        limit, seen = self._settings.bucket_elements, None
        self._awaited_in_step = [spec for buffer in self._buffers for spec in buffer.specs]
        if self._model is not None:
            self._awaited_in_step, seen = self._learn(self._model, self._awaited_in_step)
        self._buckets = schedule(self._buffers, limit if self._settings.comm_overlap or seen else None, seen)

    def _learn(self, model: nn.Layer, specs: list[ParamSpec]) -> tuple[list[ParamSpec], list[ParamSpec]]:
        """Those that may be read without a lookup; and all, in the order in which the forward pass will need them."""
        order = {key: number for number, key in enumerate(self._arrivals.looked_up)}
        hidden = arrivals.reachable_otherwise(model, (spec.param for spec in specs))
        tensor_parallel = self._topology.tensor.size > 1

        def is_unknown(spec: ParamSpec) -> bool:
            # After the step, fleet may broadcast what tensor-parallel ranks or pipeline stages have in common.
            synced = is_late(spec) or (tensor_parallel and not getattr(spec.param, "is_distributed", False))
            return synced or id(spec.param) in hidden or id(spec.param) not in order

        unknown = sorted(filter(is_unknown, specs), key=lambda spec: spec.index)
        if 2 * sum(spec.size for spec in unknown) > sum(spec.size for spec in specs):
            warn(
                f"Most weights, such as {max(unknown, key=lambda spec: spec.size).name}, must arrive before the "
                "forward pass, so little overlaps with it. A weight may arrive later if the pass before this step "
                "read it as an attribute of its layer, and no layer keeps another reference to it."
            )
        return unknown, unknown + sorted(set(specs).difference(unknown), key=lambda spec: order[id(spec.param)])

    def updated(self, slices: Sequence[ParamSlice]) -> None:
        if self._settings.comm_overlap:
            for each in slices:
                self._stale[each.spec] -= each.units
            self._send_finished()

    def _send_finished(self) -> None:
        buckets = self._buckets or []
        while self._sent < len(buckets) and not any(map(self._stale.get, buckets[self._sent].specs)):
            self._send(buckets[self._sent])
            self._sent += 1

    def _send(self, bucket: CommBucket) -> None:
        self._arrivals.add(bucket.send_weights(), (spec.param for spec in bucket.specs))

    def send_rest(self) -> None:
        self._stale.clear()
        self._send_finished()

    def end_step(self) -> None:
        self._arrivals.wait(None if self._model is None else (spec.param for spec in self._awaited_in_step))

    def send_now(self, buffers: Sequence[FlatBuffer]) -> None:
        """Outside a step."""
        for bucket in schedule(buffers, None):
            self._send(bucket)
        self.wait()


def _wait_if_alive(reference: weakref.ref[arrivals.Arrivals]) -> None:
    if alive := reference():
        alive.wait()
