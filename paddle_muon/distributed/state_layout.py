"""Whether a matrix's state lies whole on one rank, or is cut evenly by element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..params.specs import ParamSpec
from ..params.storage import FlatSlice
from .assignment import even_length
from .colors import by_color
from .topology import Topology

_TENSORS_FOR_EACH_RANK = 4  # With fewer, whole matrices leave the ranks too unequal.


def is_even_faster(specs: Sequence[ParamSpec], topology: Topology, comm_overlap: bool) -> bool:
    """By the model in docs/exchange.md. Every rank must call it, and all get one answer.

    On one machine whole matrices need no extra traffic. With no overlap, a message for each tensor costs too much.
    """
    sharding, tensors = topology.sharding, sum(spec.is_muon for spec in specs)
    can_gain = comm_overlap and len(set(sharding.machines)) > 1 and sharding.takes_unequal_parts
    return all(topology.world.share(can_gain and tensors < _TENSORS_FOR_EACH_RANK * sharding.size))


def laid_out(spec: ParamSpec, topology: Topology, even: bool) -> ParamSpec:
    """The spec itself, if it is so already."""
    cut = None
    if even and spec.size and (transport := by_color([spec], topology)[0].transport).size > 1:
        cut = FlatSlice(transport.rank, transport.size, even_length(spec.size, transport.size), transport)
    return spec if cut == spec.even_slice else replace(spec, even_slice=cut)
