"""Lets new weights arrive during the next forward pass. A weight is awaited when it is looked up in its layer.

That covers more than a hook on each layer would: a parent that reads `self.child.weight`, a tied weight,
`parameters()` and `state_dict()`. It cannot see a reference that was taken earlier.
"""

from __future__ import annotations

import bisect
import gc
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from .. import internals
from .transport import Pending


class Arrivals:
    """Weights in flight. Layers hold it, so it must not keep an optimizer alive."""

    def __init__(self) -> None:
        self._in_flight: deque[Pending] = deque()
        self._started = 0
        self._last_call: dict[int, int] = {}
        self.looked_up: dict[int, None] = {}
        """The `id` of each parameter that was looked up by name, in the order of their first times."""

    def add(self, pending: Pending, params: Iterable[Tensor]) -> None:
        self._in_flight.append(pending)
        self._started += 1
        self._last_call.update(dict.fromkeys(map(id, params), self._started))

    def wait(self, params: Iterable[Any] | None = None) -> None:
        """For those, or for all. On a card it is the stream that waits, and not the host."""
        calls = [self._started] if params is None else [self._last_call.get(id(param), 0) for param in params]
        for _ in range(max(calls, default=0) - (self._started - len(self._in_flight))):
            self._in_flight.popleft().wait()


class _AwaitedParameters(OrderedDict):
    """Takes the place of a layer's dict of parameters."""

    listeners: Sequence[Arrivals] = ()

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        for arrivals in self.listeners:
            arrivals.looked_up[id(param)] = None
            arrivals.wait([param])
        return param

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _wait(self) -> None:
        for arrivals in self.listeners:
            arrivals.wait(dict.values(self))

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


_watching: weakref.WeakSet[Arrivals] = weakref.WeakSet()


def _call_compiled(original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """A function under `paddle.jit.to_static` looks its weights up only while it is traced."""
    for arrivals in _watching:
        arrivals.wait()
    return original(*arguments, **options)


def watch(model: nn.Layer, arrivals: Arrivals) -> None:
    _watching.add(arrivals)
    internals.wrap_method(internals.StaticFunction, "__call__", _call_compiled)
    for layer in model.sublayers(include_self=True):
        parameters = internals.own_parameters(layer)
        if not isinstance(parameters, _AwaitedParameters):
            internals.replace_own_parameters(layer, parameters := _AwaitedParameters(parameters))
        parameters.listeners = (*parameters.listeners, arrivals)


def stop_watching(model: nn.Layer, arrivals: Arrivals) -> None:
    for layer in model.sublayers(include_self=True):
        parameters = internals.own_parameters(layer)
        if isinstance(parameters, _AwaitedParameters):
            parameters.listeners = [each for each in parameters.listeners if each is not arrivals]
            if not parameters.listeners:
                internals.replace_own_parameters(layer, parameters.copy())


def reachable_otherwise(model: nn.Layer, params: Iterable[Tensor]) -> set[int]:
    """The `id` of each of those whose memory the layers can read without a lookup: from a list, a view or the like."""
    layers = model.sublayers(include_self=True)
    watched = [own for own in map(internals.own_parameters, layers) if isinstance(own, _AwaitedParameters)]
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
            addresses += filter(None, internals.addresses([each]))
        elif isinstance(each, types.FunctionType):
            stack += [each.__closure__, each.__defaults__, each.__kwdefaults__]
            stack += map(each.__globals__.get, () if _package(each) == "paddle" else _names(each.__code__))
        else:
            stack += gc.get_referents(each)
    addresses.sort()

    def is_viewed(param: Tensor) -> bool:
        start, stop = (bisect.bisect_left(addresses, internals.address(param, at)) for at in (0, param.size))
        return start < stop

    return {id(param) for param in params if is_viewed(param)}


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _reads_no_weight_in_a_pass(thing: Any) -> bool:
    apart = (type, types.ModuleType, types.FrameType, Optimizer, internals.StaticFunction)
    return _package(type(thing)) == _package(Arrivals) or issubclass(type(thing), apart)
