"""Colour groups: `param.color = {"color": key, "group": group}` shards a parameter over another group."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import internals
from ..parallel.transport import Topology, Transport
from ..params.entries import Entry
from ..saving.routes import record
from ..step.gate import plain_clip
from ..step.holdings import Holdings
from ..step.update import settings_for


@dataclass
class Color:
    key: Hashable
    """None for the default."""
    transport: Transport
    entries: list[Entry] = field(default_factory=list)


def color_key(color: Any) -> Hashable:
    key = color.get("color") if isinstance(color, dict) else color
    return None if key == -1 else key


def by_color(entries: Sequence[Entry], topology: Topology) -> list[Color]:
    """Small groups first, so that the larger ones can level out what those leave uneven."""
    colors: dict[Hashable, Color] = {}
    for entry in entries:
        color = getattr(entry.param, "color", None)
        group = color.get("group") if isinstance(color, dict) else None
        transport = topology.sharding if group is None else _transport(entry, group, topology)
        found = colors.setdefault((color_key(color), transport.ranks), Color(color_key(color), transport))
        found.entries.append(entry)
    return sorted(colors.values(), key=lambda color: (color.transport.size, color.key is None, str(color.key)))


def _transport(entry: Entry, group: Any, topology: Topology) -> Transport:
    own = topology.sharding.ranks[topology.sharding.rank]
    if own not in group.ranks or not set(group.ranks) <= set(topology.sharding.ranks):
        raise NotImplementedError(
            f"The colour group of {entry.name} has ranks {list(group.ranks)}. It must hold this rank, {own}, and lie "
            f"within its sharding group, {list(topology.sharding.ranks)}: gradients are averaged over data ranks "
            "too, which would mix different experts. Make the groups within each sharding group."
        )
    return Transport(group)


Facts = dict[str, str]


def require_agreement(
    holdings: Holdings, topology: Topology, clip: Any, settings: dict[str, Any], colors: Sequence[Color]
) -> None:
    """Fails on every rank if ranks that will exchange buffers would lay them out or update them differently."""
    claims = {("settings", topology.world.ranks): _settings(holdings, clip, settings)}
    listed = {
        f"the colour {color.key!r}": "present" for color in colors if color.transport.size == topology.sharding.size
    }
    claims["colours", topology.sharding.ranks] = listed
    everything: Facts = {}
    for color in colors:
        facts = _parameters(holdings, color.entries)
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


def _settings(holdings: Holdings, clip: Any, extra: dict[str, Any]) -> Facts:
    ortho, clip = holdings.ortho, plain_clip(clip)
    options = {field.name: getattr(holdings.options, field.name) for field in dataclasses.fields(holdings.options)}
    bounds = {name: getattr(clip, name) for name in ("clip_norm", "min", "max") if hasattr(clip, name)}
    values = {
        **{name: "a function" if callable(value) else value for name, value in options.items()},
        "the Newton-Schulz schedule": ortho.schedule,
        "ns_method": ortho.method,
        "ns_matmul_dtype": ortho.dtype,
        "backend": ortho.backend.name,
        "multi_precision": holdings.multi_precision,
        "grad_clip": clip and (type(clip).__name__, bounds),
        **extra,
    }
    return {name: repr(value) for name, value in values.items()}


def _parameters(holdings: Holdings, entries: Sequence[Entry]) -> Facts:
    facts = {}
    for position, entry in enumerate(entries):
        param = entry.param
        # Generated names may differ between ranks that build different experts; structured ones may not.
        name = entry.name if entry.in_model else "a tensor"
        settings = settings_for(entry, holdings.options, 1.0)
        facts[f"parameter {position}"] = (
            f"{name} {list(param.shape)} {internals.dtype_name(param.dtype)} ({record(entry.route)}, rate ratio "
            f"{settings.lr}, decay {settings.decay}, momentum {settings.momentum}, hyperball {settings.hyperball}, "
            f"need_clip {getattr(param, 'need_clip', True)})"
        )
    return facts
