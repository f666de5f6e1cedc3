"""Lets new weights arrive during the next forward pass. A weight is awaited when it is looked up in its layer.

That covers more than a hook on each layer would: a parent that reads `self.child.weight`, a tied weight,
`parameters()` and `state_dict()`. A weight that anything else refers to arrives within the step.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from .._paddle import sublayers
from .outside_references import OutsideReferences
from .transport import InFlight


class Lookups:
    """What the layers do when a weight is looked up. They hold it, so it must not keep an optimizer alive."""

    def __init__(self, in_flight: InFlight) -> None:
        self.in_flight = in_flight
        """Its keys are each `id(param)`."""
        self.seen: dict[int, None] = {}
        """Those that were looked up by name, in the order of their first times."""
        self.outside: weakref.ref[OutsideReferences] | None = None


class _AwaitedParameters(OrderedDict):
    """Takes the place of a layer's dict of parameters."""

    listeners: Sequence[Lookups] = ()

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        for lookups in self.listeners:
            lookups.seen[id(param)] = None
            lookups.in_flight.wait([id(param)])
        return param

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _wait(self) -> None:
        for lookups in self.listeners:
            lookups.in_flight.wait(map(id, dict.values(self)))

    def items(self) -> Any:
        self._wait()
        return super().items()

    def values(self) -> Any:
        self._wait()
        return super().values()

    def copy(self) -> Any:
        return OrderedDict(self.items())

    def __reduce__(self) -> Any:
        """A copy of the model has nothing to wait for."""
        return OrderedDict, (list(self.items()),)


_watching: weakref.WeakSet[Lookups] = weakref.WeakSet()


def wait_for_all_weights() -> None:
    for lookups in _watching:
        lookups.in_flight.wait()


def note_view(tensor: Tensor) -> None:
    for lookups in _watching:
        if lookups.outside and (outside := lookups.outside()):
            outside.note_view(tensor)


def watch(model: nn.Layer, lookups: Lookups) -> None:
    _watching.add(lookups)
    for layer in model.sublayers(include_self=True):
        parameters = sublayers.own_parameters(layer)
        if not isinstance(parameters, _AwaitedParameters):
            parameters = _AwaitedParameters(parameters)
            sublayers.replace_own_parameters(layer, parameters)
        parameters.listeners = (*parameters.listeners, lookups)


def stop_watching(model: nn.Layer, lookups: Lookups) -> None:
    for layer in model.sublayers(include_self=True):
        parameters = sublayers.own_parameters(layer)
        if isinstance(parameters, _AwaitedParameters):
            parameters.listeners = [each for each in parameters.listeners if each is not lookups]
            if not parameters.listeners:
                sublayers.replace_own_parameters(layer, parameters.copy())


def watched_dicts(model: nn.Layer) -> list[dict[str, Any]]:
    dicts = map(sublayers.own_parameters, model.sublayers(include_self=True))
    return [parameters for parameters in dicts if isinstance(parameters, _AwaitedParameters)]
