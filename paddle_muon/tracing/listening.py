"""Records forward passes while anybody waits for one, and hands each over as its backward pass begins."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from paddle import Tensor

from .._paddle import operators
from .graph import calls_behind
from .stand_ins import python_undone
from .trace import Call, Trace, tensors_in

_PATIENCE = 3  # After so many passes that train none of the waiters' weights, it waits for a layer that has one.


class Waiter(Protocol):
    def has_parameter(self, key: int) -> bool:
        """By its `id`. It may be a plain tensor."""

    def hear(self, calls: Sequence[Call], ends_in_loss: bool) -> bool:
        """Whether the pass trained one of its parameters."""

    def fail(self, error: Exception) -> None: ...


class _Listener:
    def __init__(self) -> None:
        self.waiters: weakref.WeakSet[Waiter] = weakref.WeakSet()
        self.trace = Trace(self._is_parameter)
        self._in_this_pass: set[int] = set()
        self._compiled: set[int] = set()
        """The `to_static` functions that have had their one pass in Python."""
        self._idle_passes = 0
        self._others: weakref.WeakSet[Any] = weakref.WeakSet()
        """Layers that hold no waiter's parameter."""

    def add(self, waiter: Waiter) -> None:
        self.waiters.add(waiter)
        self._others.clear()
        self._wake()

    def _wake(self) -> None:
        self._compiled.clear()
        self._idle_passes = 0
        operators.listen(self)

    def _wake_for(self, layer: Any) -> None:
        if layer is None or layer in self._others:
            return
        if any(waiter.has_parameter(id(param)) for param in layer.parameters() for waiter in self.waiters):
            self._wake()
        else:
            self._others.add(layer)

    def _is_parameter(self, tensor: Tensor) -> bool:
        return operators.is_parameter(tensor) or any(waiter.has_parameter(id(tensor)) for waiter in self.waiters)

    def __call__(self, name: str, operator: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if self.trace.thread.in_operator:
            return operator(*arguments, **options)
        if not self.waiters:  # The optimizer was dropped.
            _stop()
            return operator(*arguments, **options)
        if name == operators.LAYER:
            self._wake_for(arguments[0])
            return operator(*arguments, **options)
        if name == operators.COMPILED:
            return self._call_compiled(operator, arguments, options)
        if name == operators.BACKWARD or (name == operators.GRAD and any(map(self._is_parameter, arguments[1]))):
            given = arguments[1 if name == operators.BACKWARD else 2]
            is_open = any(sum(length > 1 for length in tensor.shape) > 1 for tensor in tensors_in(given))
            self.trace.unrecorded(self._hand_over, (arguments[0], is_open), {})
            return self.trace.unrecorded(operator, arguments, options)
        return self.trace(name, operator, arguments, options)

    def _call_compiled(self, operator: Callable[..., Any], arguments: Any, options: Any) -> Any:
        function, *given = arguments
        if self._idle_passes >= _PATIENCE:
            self._wake_for(function.class_instance)
        if self.trace.has_gradient and id(function) not in self._compiled and self._idle_passes < _PATIENCE:
            self._in_this_pass.add(id(function))
            with contextlib.suppress(Exception):  # The compiled one may still work. If not, it raises for itself.
                if not operators.is_traced_once(function):
                    return operators.run_uncompiled(*arguments, **options)
                with python_undone(function.class_instance):
                    result = operators.run_uncompiled(*arguments, **options)
                with operators.paused():  # Its Python code takes effect here, once, as in any other run.
                    function.get_concrete_program(*given, **options, is_train=operators.is_training(function))
                return result
        with operators.paused():
            return operator(*arguments, **options)

    def _hand_over(self, outputs: Sequence[Tensor], is_open: bool) -> None:
        """The outputs are open if their gradients come from elsewhere, as from a pipeline's next stage."""
        self._compiled |= self._in_this_pass
        self._idle_passes += 1
        calls: Sequence[Call] | None = None
        for waiter in list(self.waiters):
            try:
                if self.trace.failure:
                    raise self.trace.failure
                calls = calls or calls_behind([self.trace.value(tensor) for tensor in outputs])
                if waiter.hear(calls, not is_open):
                    self._idle_passes = 0
            except Exception as error:
                waiter.fail(error)
        self.trace.forget_constants()
        if self.waiters and self._idle_passes >= _PATIENCE:
            operators.listen(self, only_layers=True)


_listener: _Listener | None = None


def wait_for_pass(waiter: Waiter) -> None:
    global _listener
    if _listener is None or not _listener.waiters:
        _stop()
        _listener = _Listener()
    _listener.add(waiter)


def stop_waiting(waiter: Waiter) -> None:
    if _listener is not None:
        _listener.waiters.discard(waiter)
        if not _listener.waiters:
            _stop()


def _stop() -> None:
    global _listener
    operators.stop_listening()
    if _listener is not None:
        _listener.trace.clear()
    _listener = None


@contextlib.contextmanager
def recording() -> Iterator[Trace]:
    """A trace of the block alone, of which no waiting optimizer hears."""
    trace = Trace()

    def record(name: str, operator: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if name == operators.COMPILED:
            return operators.run_uncompiled(*arguments, **options)
        return trace(name, operator, arguments, options)

    with operators.paused():
        operators.listen(record)
        try:
            yield trace
        finally:
            operators.stop_listening()
