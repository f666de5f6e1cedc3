"""Lets new weights arrive during the next forward pass. A weight is awaited when it is looked up in its layer.

That covers more than a hook on each layer would: a parent that reads `self.child.weight`, a tied weight,
`parameters()` and `state_dict()`. It cannot see a reference that was taken earlier.
"""

from __future__ import annotations

import gc
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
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

    listeners: list[Arrivals]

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

    def __reduce__(self) -> Any:
        """A copy of the model has nothing to wait for."""
        return OrderedDict, (list(self.items()),)


def watch(model: nn.Layer, arrivals: Arrivals) -> None:
    for layer in model.sublayers(include_self=True):
        parameters: Any = internals.own_parameters(layer)
        if not isinstance(parameters, _AwaitedParameters):
            plain, parameters = parameters, _AwaitedParameters()
            parameters.listeners = []
            parameters.update(plain)
            internals.replace_own_parameters(layer, parameters)
        parameters.listeners.append(arrivals)


def stop_watching(model: nn.Layer, arrivals: Arrivals) -> None:
    for layer in model.sublayers(include_self=True):
        parameters = internals.own_parameters(layer)
        if isinstance(parameters, _AwaitedParameters) and arrivals in parameters.listeners:
            parameters.listeners.remove(arrivals)


def reachable_otherwise(model: nn.Layer) -> set[int]:
    """The `id` of each tensor that the layers can read without looking it up: from a list, a closure or the like."""
    layers = model.sublayers(include_self=True)
    watched = [own for own in map(internals.own_parameters, layers) if isinstance(own, _AwaitedParameters)]
    seen, found = set(map(id, [*layers, *watched])), set()
    stack: list[Any] = [value for layer in layers for value in vars(layer).values()]
    stack += {type(layer).forward for layer in layers}
    stack += [param for layer in layers if internals.is_compiled(layer) for param in layer.parameters()]
    while stack:
        each = stack.pop()
        if id(each) in seen or _reads_no_weight_in_a_pass(each):
            continue
        seen.add(id(each))
        if isinstance(each, Tensor):
            found.add(id(each))
        elif isinstance(each, types.FunctionType):
            named = [each.__globals__.get(name) for name in each.__code__.co_names]
            stack += [each.__closure__, each.__defaults__, each.__kwdefaults__]
            stack += [value for value in named if isinstance(value, (Tensor, list, tuple, dict))]
        else:
            stack += gc.get_referents(each)
    return found


def _reads_no_weight_in_a_pass(thing: Any) -> bool:
    ours = str(getattr(type(thing), "__module__", "")).partition(".")[0] == __name__.partition(".")[0]
    return ours or issubclass(type(thing), (type, types.ModuleType, types.FrameType, Optimizer))
