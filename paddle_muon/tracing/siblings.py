"""A batch may miss an expert. The same weight of the experts beside it then stands for it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from paddle import Tensor

from ..params.discovery import Discovery
from ..params.findings import Finding


def from_siblings(
    missed: Iterable[Tensor], findings: Mapping[int, Finding], discovery: Discovery
) -> dict[int, Finding]:
    """By `id`, like `findings`. Only where all the siblings that were seen agree."""
    missed = list(missed)
    families: dict[Hashable, set[Finding]] = {}
    for param in discovery.parameters if missed else ():
        if id(param) in findings:
            families.setdefault(_family(param, discovery), set()).add(findings[id(param)])
    found = {id(param): families.get(_family(param, discovery), set()) for param in missed if discovery.sites(param)}
    return {key: next(iter(seen)) for key, seen in found.items() if len(seen) == 1}


def _family(param: Tensor, discovery: Discovery) -> Hashable:
    """Its shape and its name, apart from places in lists; and the classes and switches of the layers around it."""
    site = discovery.sites(param)[0]
    path = ["#" if part.isdigit() else part for part in site.path[:-2]]
    switches = (
        (name, value)
        for layer in site.layers
        for name, value in vars(layer).items()
        if isinstance(value, (bool, str)) and not name.startswith("_") and name != "training"
    )
    return tuple(param.shape), *path, *site.path[-2:], *map(type, site.layers), *switches
