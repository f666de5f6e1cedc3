"""Colour groups: `param.color = {"color": key, "group": group}` shards a parameter over another group."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..params.specs import ParamSpec
from .topology import Topology
from .transport import Transport


@dataclass
class Color:
    key: Hashable
    """None for the default."""
    transport: Transport
    specs: list[ParamSpec] = field(default_factory=list)


def color_key(color: Any) -> Hashable:
    key = color.get("color") if isinstance(color, dict) else color
    return None if key == -1 else key


def takes_no_hook(spec: ParamSpec) -> bool:
    """PaddleFleet gives these colours to weights whose backward hooks fire several times in a pass."""
    return color_key(getattr(spec.param, "color", None)) in ("dense_weight_no_hook", "moe_weight_no_hook")


def by_color(specs: Sequence[ParamSpec], topology: Topology) -> list[Color]:
    """Small groups first, so that the larger ones can level out what those leave uneven."""
    colors: dict[Hashable, Color] = {}
    for spec in specs:
        color = getattr(spec.param, "color", None)
        group = color.get("group") if isinstance(color, dict) else None
        transport = topology.sharding if group is None else _transport(spec, group, topology)
        found = colors.setdefault((color_key(color), transport.ranks), Color(color_key(color), transport))
        found.specs.append(spec)
    return sorted(colors.values(), key=lambda color: (color.transport.size, color.key is None, str(color.key)))


def _transport(spec: ParamSpec, group: Any, topology: Topology) -> Transport:
    own = topology.sharding.ranks[topology.sharding.rank]
    if own not in group.ranks or not set(group.ranks) <= set(topology.sharding.ranks):
        raise NotImplementedError(
            f"The colour group of {spec.name} has ranks {list(group.ranks)}. It must hold this rank, {own}, and lie "
            f"within its sharding group, {list(topology.sharding.ranks)}: gradients are averaged over data ranks "
            "too, which would mix different experts. Make the groups within each sharding group."
        )
    return Transport(group)
