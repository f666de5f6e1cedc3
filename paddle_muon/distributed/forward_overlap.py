"""Lets new weights arrive during the next forward pass. A weight is awaited when it is looked up in its layer.

That covers more than a hook on each layer would: a parent that reads `self.child.weight`, a tied weight,
`parameters()` and `state_dict()`. It cannot see a reference that was taken earlier.
"""

from __future__ import annotations

import bisect
import gc
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from .._paddle import memory, sublayers
from .transport import InFlight


class Lookups:
    """What the layers do when a weight is looked up. They hold it, so it must not keep an optimizer alive."""

    def __init__(self, in_flight: InFlight) -> None:
        self.in_flight = in_flight
        """Its keys are each `id(param)`."""
        self.seen: dict[int, None] = {}
        """Those that were looked up by name, in the order of their first times."""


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


def reachable_otherwise(model: nn.Layer, params: Iterable[Tensor]) -> set[int]:
    """The `id` of each of those whose memory the layers can read without a lookup: from a list, a view or the like."""
    layers = model.sublayers(include_self=True)
    watched = [own for own in map(sublayers.own_parameters, layers) if isinstance(own, _AwaitedParameters)]
    seen, addresses = set(map(id, [*layers, *watched])), list[int]()
    stack: list[Any] = [value for layer in layers for value in vars(layer).values()]
    kinds = {kind for layer in layers for kind in type(layer).__mro__ if _package(kind) != "paddle"}
    stack += [value for kind in kinds for value in vars(kind).values()]
    while stack:
        each = stack.pop()
        if id(each) in seen or _reads_no_weight_in_a_pass(each):
            continue
        seen.add(id(each))
        if isinstance(each, Tensor):
            addresses += filter(None, memory.addresses([each]))
        elif isinstance(each, types.FunctionType):
            stack += [each.__closure__, each.__defaults__, each.__kwdefaults__]
            stack += map(each.__globals__.get, () if _package(each) == "paddle" else _names(each.__code__))
        else:
            stack += gc.get_referents(each)
    addresses.sort()

    def is_viewed(param: Tensor) -> bool:
        start, stop = (bisect.bisect_left(addresses, memory.address(param, at)) for at in (0, param.size))
        return start < stop

    return {id(param) for param in params if is_viewed(param)}


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _reads_no_weight_in_a_pass(thing: Any) -> bool:
    apart = (type, types.ModuleType, types.FrameType, Optimizer, sublayers.StaticFunction)
    return _package(type(thing)) == _package(Lookups) or issubclass(type(thing), apart)
