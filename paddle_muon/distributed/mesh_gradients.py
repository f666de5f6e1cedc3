"""Under auto-parallel, has the ranks agree on which parameters have a gradient, and on how it is laid out."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import paddle
from paddle import Tensor

from ..params.specs import ParamSpec
from .meshes import MeshLayout
from .transport import Transport

Report = tuple[MeshLayout, "list[float] | None"]
"""A gradient's layout, and if it is a plain tensor, its sum and its norm."""


class GradientCensus:
    """A rank whose tokens miss an expert has no gradient for it, where the others have their parts of one."""

    def __init__(self, world: Transport) -> None:
        self._world = world
        self._own: dict[ParamSpec, MeshLayout] | None = None
        self._agreed: dict[ParamSpec, MeshLayout] = {}

    def layouts(self, grads: Mapping[ParamSpec, Tensor], specs: Collection[ParamSpec]) -> dict[ParamSpec, MeshLayout]:
        """Of those of `specs` that have a gradient on any rank, in one order. Every rank must call it."""
        own = {spec: MeshLayout.of(spec.name, grad) for spec, grad in grads.items()}
        changed = paddle.full([1], int(own != self._own), "int32")
        self._world.all_reduce(changed, maximum=True).wait()
        if changed.item():
            self._own = None
            reports = self._world.share({spec.index: (own[spec], _totals(grad)) for spec, grad in grads.items()})
            by_spec = {
                spec: {rank: theirs[spec.index] for rank, theirs in enumerate(reports) if spec.index in theirs}
                for spec in sorted(specs, key=lambda spec: spec.index)
            }
            self._agreed = {spec: _common_layout(spec.name, found) for spec, found in by_spec.items() if found}
            self._own = own
        return self._agreed


def _totals(grad: Tensor) -> list[float] | None:
    return (
        None if grad.is_dist() else [(wide := grad.astype("float32")).sum().item(), wide.square().sum().sqrt().item()]
    )


def _common_layout(name: str, reports: Mapping[int, Report]) -> MeshLayout:
    layout, first = next(iter(reports.values()))
    if any(other != layout for other, _ in reports.values()):
        raise ValueError(f"The gradient of {name} has other placements on some ranks. Nothing was updated.")
    present = {layout.position(rank)[1] for rank in reports}
    missing = any(layout.position(rank)[1] in present for rank in layout.ranks if rank not in reports)
    # Far above what rounding does to a sum, and far below what other data does.
    differs = first and any(abs(totals[0] - first[0]) > 0.1 * first[1] for _, totals in reports.values() if totals)
    if missing or differs:
        fault = "some ranks lack it" if missing else "it differs by rank"
        raise ValueError(
            f"The gradient of {name} counts as replicated, but {fault}. "
            "Nothing was updated. Make the parameter with dist.shard_tensor, and where ranks use it apart, give its "
            "gradient the placement Partial."
        )
    return layout
