"""The distributor for `group_sharded_parallel` at "p_g_os": a rank has the state of its own flat slices."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._paddle import memory
from ..params.specs import ParamSlice, ParamSpec
from ..params.storage import own_elements
from .assignment import Load
from .distributor import Distributor, GradientRange, Gradients
from .ownership import Ownership
from .topology import Topology


class FlatSliceDistributor(Distributor):
    """Paddle leaves small parameters whole on every rank, and every rank updates those."""

    shards = sends_early = True

    def __init__(self, topology: Topology, finish_reduction: Callable[[], Any]) -> None:
        super().__init__(topology, wrapped=True)
        self._finish_reduction = finish_reduction
        self._reduced = False

    def assign(self, unit_loads: Mapping[ParamSpec, Load], saved: Any = None) -> list[ParamSlice]:
        owners = {spec: self.topology.sharding for spec in unit_loads if spec.flat_slice}
        self.ownership = Ownership(self.topology, {**self.ownership.owners, **owners}, others_are_replicated=True)
        slices = (ParamSlice(spec, *_own_units(spec)) for spec in unit_loads)
        return [owned for owned in slices if owned.units]

    def record_owners(self, keys: Mapping[ParamSpec, str]) -> Any:
        sliced = [(key, spec.flat_slice) for spec, key in keys.items() if spec.flat_slice]
        return f"flat slices {zlib.crc32(repr(sliced).encode())}"

    def read_owners(self, record: Any, keys: Mapping[ParamSpec, str]) -> None:
        if record != self.record_owners(keys):
            raise ValueError(
                "This state dict is from another sharder, level or segment_size. Use save_checkpoint to change those."
            )

    def reduce(self, local: Gradients) -> Gradients:
        if not self._reduced:
            self._finish_reduction()
            self._reduced = True
        reduced = dict(super().reduce({spec: grad for spec, grad in local.items() if not spec.flat_slice}))
        for spec in self.ownership.owners:
            if spec.flat_slice and spec.param.bw_storage is not None and not spec.param.stop_gradient:
                reduced[spec] = GradientRange(memory.flat(spec.param.bw_storage), spec.flat_slice.start)
        return reduced

    def finish(self, stepped: bool) -> None:
        self._reduced = False


def _own_units(spec: ParamSpec) -> Sequence[int]:
    if spec.flat_slice is None:
        return 0, spec.layout.units
    if spec.is_muon:  # A unit is one rank's slice, so that every rank has the same batches.
        return spec.flat_slice.rank, spec.flat_slice.rank + 1
    return own_elements(spec.param)
