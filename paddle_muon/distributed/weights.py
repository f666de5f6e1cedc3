"""Sends each owner's new weights to the other ranks: after the step, during it, or during the next forward pass.

A weight never moves. A large one travels in its own memory, and small ones share a staging buffer.
"""

from __future__ import annotations

import atexit
import functools
import weakref
from collections import Counter
from collections.abc import Sequence

import paddle
from paddle import Tensor, nn

from .._paddle import memory
from ..core.device import Device
from ..core.notices import warn
from ..params.specs import ParamSlice, ParamSpec
from . import buckets, forward_overlap
from .gradients import ExchangeSettings
from .outside_references import OutsideReferences
from .ownership import FlatGroup
from .schedule import CommBucket, is_late, schedule
from .topology import Topology
from .transport import InFlight


class WeightExchange:
    def __init__(self, topology: Topology, settings: ExchangeSettings) -> None:
        self._topology = topology
        self._settings = settings
        self._staging = functools.partial(buckets.weight_staging, settings.bucket_elements)
        self.in_flight = InFlight()
        self._lookups = forward_overlap.Lookups(self.in_flight)
        self._model: nn.Layer | None = None
        """The one whose forward pass they may travel during."""
        self._told = False
        self.use([])

    def use(self, groups: Sequence[FlatGroup]) -> None:
        """These are all that it sends from now on."""
        self._groups = [group for group in groups if group.transport.size > 1]
        self._is_even = any(group.is_even for group in self._groups)
        self._units = {owned.spec: owned.units for group in self._groups for owned in group.slices}
        self._buckets: list[CommBucket] | None = None

    def overlap_with_forward(self, model: nn.Layer | None) -> None:
        self.in_flight.wait()
        if self._model is not None:
            forward_overlap.stop_watching(self._model, self._lookups)
        self._model, self._buckets = model, None
        self._lookups.seen.clear()
        if model is not None:
            forward_overlap.watch(model, self._lookups)
            atexit.register(_wait_if_alive, weakref.ref(self.in_flight))  # The other ranks need this one's part.

    def begin_step(self) -> None:
        """Every rank must call it."""
        self._sent = 0
        self._stale = Counter(self._units)
        seen = None
        if self._model is not None:
            seen = self._choose_late_arrivals(self._model)
        if self._buckets is None:
            limit = functools.partial(buckets.overlapped_elements, self._settings.bucket_elements)
            overlaps = self._settings.comm_overlap or self._model is not None
            self._buckets = schedule(self._groups, limit if overlaps else None, self._staging, seen)

    def _choose_late_arrivals(self, model: nn.Layer) -> list[ParamSpec]:
        """The weights that may arrive after the step, in the order in which the first forward pass needed them."""
        if self._buckets is None:
            self._specs = [spec for group in self._groups for spec in group.members]
            self._outside = OutsideReferences(self._specs, forward_overlap.watched_dicts(model))
            self._lookups.outside = weakref.ref(self._outside)
            by_id = {id(spec.param): spec for spec in self._specs if not self._is_synced(spec)}
            self._looked_up = [by_id[key] for key in self._lookups.seen if key in by_id]
        held = self._outside.held()
        later = [spec for spec in self._looked_up if spec not in held]
        at_once = sorted(set(self._specs).difference(later), key=lambda spec: spec.index)
        self._needed_at_once = [id(spec.param) for spec in at_once]
        if not self._told and sum(spec.size for spec in at_once) > sum(spec.size for spec in later):
            self._told = True
            warn(
                f"Most weights, such as {max(at_once, key=lambda spec: spec.size).name}, must arrive before the "
                "forward pass, so little overlaps with it. A weight may arrive later if the pass reads it as an "
                "attribute of its layer, and nothing keeps another reference to it, such as a list of parameters."
            )
        return later

    def _is_synced(self, spec: ParamSpec) -> bool:
        """After the step, fleet may broadcast what tensor-parallel ranks or pipeline stages have in common."""
        replicated = self._topology.tensor.size > 1 and not getattr(spec.param, "is_distributed", False)
        return replicated or is_late(spec)

    def publish(self, slices: Sequence[ParamSlice]) -> None:
        """Under the even layout they wait, since each rank would send them between other all-to-alls."""
        if self._settings.comm_overlap and not self._is_even:
            self._stale.subtract({owned.spec: owned.units for owned in slices})
            self._send_finished()

    def finish(self, stepped: bool) -> None:
        if stepped:
            self._stale.clear()
            self._send_finished()
        if self._topology.sharding.backend == "gloo":  # Its calls have ended already, so nothing could overlap.
            self.in_flight.wait()
        self.in_flight.wait(None if self._model is None else self._needed_at_once)

    def send_now(self, groups: Sequence[FlatGroup]) -> None:
        """Outside a step."""
        for bucket in schedule(groups, None, self._staging):
            self._send(bucket)
        self.in_flight.wait()

    def _send_finished(self) -> None:
        for bucket in (self._buckets or [])[self._sent :]:
            if any(map(self._stale.get, bucket.specs)):
                return
            self._send(bucket)
            self._sent += 1

    def _send(self, bucket: CommBucket) -> None:
        for call in bucket.calls:
            staged = sum(message.staged for message in call)
            self.in_flight.make_room(staged, bucket.room)
            parts, copies = [], []
            for message in call:
                views = [
                    memory.span(memory.flat(spec.param), start, min(stop, spec.size))
                    for spec, start, stop in message.parts
                ]
                last, _, stop = message.parts[-1]
                views += [paddle.zeros([stop - last.size], last.param.dtype)] if stop > last.size else []
                vector = memory.joined(views)
                parts.append((vector, message.range.owner))
                if message.staged and message.range.owner != bucket.transport.rank:
                    copies.append((vector, views))
            keys = [id(part.member.param) for message in call for part in message.parts]
            pending = bucket.transport.send_from_owners(parts)
            self.in_flight.add(pending, staged, functools.partial(_unstage, copies), keys)


def _unstage(copies: list[tuple[Tensor, list[Tensor]]]) -> None:
    for vector, weights in copies:
        with Device.of(vector).plain_arithmetic():  # It may be called in the user's forward pass.
            memory.scatter(vector, weights)


def _wait_if_alive(reference: weakref.ref[InFlight]) -> None:
    if in_flight := reference():
        in_flight.wait()
