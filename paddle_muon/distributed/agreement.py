"""Checks that the ranks have built the same model and optimizer, since otherwise they would hang or diverge."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from ..params.specs import ParamSpec
from .colors import Color
from .topology import Topology

Facts = dict[str, str]


def require_agreement(
    topology: Topology, settings: Facts, colors: Sequence[Color], describe: Callable[[ParamSpec], str]
) -> None:
    """Fails on every rank if ranks that will exchange buffers would lay them out or update them differently."""
    claims = {("settings", topology.world.ranks): settings}
    listed = {
        f"the colour {color.key!r}": "present" for color in colors if color.transport.size == topology.sharding.size
    }
    claims["colours", topology.sharding.ranks] = listed
    everything: Facts = {}
    for color in colors:
        facts = {f"parameter {position}": describe(spec) for position, spec in enumerate(color.specs)}
        claims[f"colour {color.key!r}", color.transport.ranks] = facts
        everything |= {f"{what} of colour {color.key!r}": fact for what, fact in facts.items()}
    claims["replica", topology.data.ranks] = everything

    # Digests first: a thousand ranks should not send each other their whole parameter lists.
    digests = {key: hashlib.sha256(repr(facts).encode()).hexdigest() for key, facts in claims.items()}
    shared = dict(zip(topology.world.ranks, topology.world.share(digests)))
    disputes = (
        (key, rank, other)
        for rank, theirs in shared.items()
        for key, digest in theirs.items()
        for other in (key[1] if rank == key[1][0] else key[1][:1])
        if shared[other].get(key) != digest
    )
    dispute = next(disputes, None)
    if dispute is None:
        return
    key, rank, other = dispute
    own = topology.world.ranks[topology.world.rank]
    details = dict(zip(topology.world.ranks, topology.world.share(claims.get(key, {}) if own in (rank, other) else {})))
    ours, theirs = details[rank], details[other]
    what = next((what for what in (*ours, *theirs) if ours.get(what) != theirs.get(what)), key[0])
    raise ValueError(
        f"The ranks disagree about {what}: rank {rank} has {ours.get(what, 'none')}, and rank {other} has "
        f"{theirs.get(what, 'none')}. Build the same model and optimizer on every rank."
    )
