"""Whether a matrix's state lies whole on one rank, or is cut evenly by element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..params.specs import ParamSpec
from ..params.storage import FlatSlice
from .assignment import even_length
from .colors import by_color
from .topology import Topology

_EVEN_FROM = (
    1 << 13
)  # Elements of the mean matrix for each rank. Below that, its own collectives cost more than they save.


def is_even_faster(specs: Sequence[ParamSpec], topology: Topology) -> bool:
    """On one machine whole matrices need no extra traffic. Every rank must call it, and all get one answer."""
    sharding, sizes = topology.sharding, [spec.size for spec in specs if spec.is_muon]
    are_large = sum(sizes) >= _EVEN_FROM * sharding.size * len(sizes)
    return all(topology.world.share(len(set(sharding.machines)) > 1 and sharding.takes_unequal_parts and are_large))


def laid_out(spec: ParamSpec, topology: Topology, even: bool) -> ParamSpec:
    """The spec itself, if it is so already."""
    cut = None
    if even and spec.size and (transport := by_color([spec], topology)[0].transport).size > 1:
        cut = FlatSlice(transport.rank, transport.size, even_length(spec.size, transport.size), transport)
    return spec if cut == spec.even_slice else replace(spec, even_slice=cut)
