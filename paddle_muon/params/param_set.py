"""All of an optimizer's parameters."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from .specs import ParamSpec


class ParamSet:
    """It never changes. More parameters, or other specs for them, make a new one."""

    def __init__(self, specs: Sequence[ParamSpec], stepped: Collection[int] | None = None) -> None:
        self.specs = list(specs)
        self.params = [spec.param for spec in specs]
        self.groups = list({id(spec.group): spec.group for spec in specs}.values())
        self.stepped = stepped
        """The indices of those that this rank steps, if one of Paddle's sharders has narrowed it to some."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "by_id"}

    @functools.cached_property
    def by_id(self) -> dict[int, ParamSpec]:
        return {id(spec.param): spec for spec in self.specs}

    @functools.cached_property
    def keys(self) -> dict[ParamSpec, str]:
        """Each one's name in a state dict: its name in the model, or else its position."""
        taken = {spec.name for spec in self.specs if spec.in_model}
        keys = {}
        for spec in self.specs:
            keys[spec] = spec.name if spec.in_model else f"param_{spec.position}"
            while not spec.in_model and keys[spec] in taken:
                keys[spec] += "_outside"
        return keys

    def stepped_here(self, specs: Sequence[ParamSpec]) -> list[ParamSpec]:
        return [spec for spec in specs if self.stepped is None or spec.index in self.stepped]

    def trainable(self) -> list[ParamSpec]:
        return self.stepped_here([spec for spec in self.specs if spec.size and not spec.param.stop_gradient])
