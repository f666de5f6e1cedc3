"""Records which operators a forward pass calls, on which shapes. It keeps no activation, and computes nothing.

Each tensor that is alive has a `Value`, which leads back to all that it was computed from. So the record of a pass goes
when its tensors do.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import operators

_INTEGERS = frozenset((paddle.bool, paddle.uint8, paddle.int8, paddle.int16, paddle.int32, paddle.int64))
_SHAPE_ALONE = frozenset(("full_like", "zeros_like", "ones_like", "empty_like", "full", "fill", "uniform_inplace"))
_WRITE_TO_THE_FIRST = ("setitem", "copy_into")
_LONGEST_INDEX = 1 << 16
_IDLE_OPERATORS = 50_000  # An evaluation that adds its losses up would otherwise keep the record of every batch.
_ORDER = itertools.count()

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Call:
    """One call of an operator. With no inputs, it is a tensor that no recorded call has made."""

    kind: str
    """For those, "parameter", "data", or "unseen" if it has a gradient."""
    shapes: Sequence[Shape]
    """Of its floating-point results."""
    inputs: Sequence[Value] = ()
    arguments: Sequence[Any] = ()
    """With a `Value` or an `Index` for each tensor."""
    options: Mapping[str, Any] | None = None
    has_gradient: bool = False
    is_foreign: bool = False
    """Whether it is a custom kernel, or a `PyLayer` that works out of sight."""
    reference: weakref.ref[Tensor] | None = None
    """To the parameter that it is. Like `callers` it is weak, so that a model can be dropped."""
    callers: Sequence[weakref.ref[Any]] = ()
    """The layers that were running when the parameter was last used, outermost first."""
    order: int = 0

    def __post_init__(self) -> None:
        self.order = next(_ORDER)

    @property
    def parameter(self) -> Tensor | None:
        return None if self.reference is None else self.reference()

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        named = (self.options[name] for name in names if name in self.options) if self.options else iter(())
        return self.arguments[position] if position < len(self.arguments) else next(named, default)


@dataclass(eq=False, slots=True)
class Value:
    call: Call
    position: int
    had_gradient: bool

    @property
    def shape(self) -> Shape:
        return self.call.shapes[self.position]


@dataclass(eq=False, slots=True)
class Index:
    """A tensor of integers or truth values. A short vector is kept, since it may pick columns."""

    shape: Shape
    is_mask: bool
    tensor: Tensor | None

    def read(self) -> np.ndarray:
        if self.tensor is None:
            raise LookupError("The index was not kept.")
        return np.asarray(self.tensor.numpy())


class _Thread(threading.local):
    in_operator = False
    in_pylayer = False
    has_gradient = False
    """Of the outermost `PyLayer`. Inside one, Paddle turns gradients off."""


class Trace:
    def __init__(self, is_parameter: Callable[[Tensor], bool] = operators.is_parameter) -> None:
        self.failure: Exception | None = None
        self.thread = _Thread()
        self._is_parameter = is_parameter
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._idle = 0

    def __call__(self, name: str, operator: Callable[..., Any], arguments: Any, options: Any) -> Any:
        """An error of the operator's is the user's. One of the recording's is only kept."""
        if self.thread.in_operator or self.failure or (name == operators.PYLAYER_FORWARD and self.thread.in_pylayer):
            return operator(*arguments, **options)
        call = self._guarded(self._begin, name, arguments, options)
        if call is not None and name in (operators.PYLAYER, operators.PYLAYER_FORWARD):
            result = self._run_pylayer(operator, arguments, options, call.has_gradient)
            self._guarded(self._end_pylayer, call, arguments[0].__name__, result)
            return result
        result = self.unrecorded(operator, arguments, options)
        if call is not None:
            self._guarded(self._end, call, arguments[0] if name in _WRITE_TO_THE_FIRST else result)
        return result

    def unrecorded(self, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
        before, self.thread.in_operator = self.thread.in_operator, True
        try:
            return function(*arguments, **options)
        finally:
            self.thread.in_operator = before

    def _guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            self.failure = error.with_traceback(None)
            return None

    @property
    def has_gradient(self) -> bool:
        return self.thread.has_gradient if self.thread.in_pylayer else paddle.is_grad_enabled()

    def value(self, tensor: Tensor) -> Value:
        entry = self._values.get(id(tensor))
        value = entry[1] if entry else self._bind(tensor, Value(self._leaf(tensor), 0, False))
        if value.call.reference:
            value.call.callers = [weakref.ref(layer) for layer in operators.calling_layers()] or value.call.callers
        return value

    def _leaf(self, tensor: Tensor) -> Call:
        if self._is_parameter(tensor):
            return Call("parameter", [tuple(tensor.shape)], reference=operators.Reference(tensor))
        return Call("data" if tensor.stop_gradient or tensor.is_leaf else "unseen", [tuple(tensor.shape)])

    def forget_constants(self) -> None:
        """What they were computed from. A running average would otherwise keep every pass."""
        for key, (reference, value) in list(self._values.items()):
            if value.call.inputs and (tensor := reference()) is not None and tensor.stop_gradient:
                self._values.pop(key, None)
        self._idle = 0

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        values, key = self._values, id(tensor)
        values[key] = operators.Reference(tensor, lambda _: values.pop(key, None)), value
        return value

    def clear(self) -> None:
        self._values.clear()

    def _begin(self, name: str, arguments: Any, options: Any) -> Call | None:
        """Before the operator runs, since it may work in place."""
        inputs: list[Value] = []
        has_gradient = self.has_gradient
        if name == operators.PYLAYER_FORWARD:  # Paddle has turned gradients off already.
            has_gradient = not all(tensor.stop_gradient for tensor in tensors_in(arguments))

        def described(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                if argument.dtype in _INTEGERS:
                    return _index(argument)
                value = self.value(argument)
                if value.had_gradient and not self.thread.in_pylayer and (argument.stop_gradient or not has_gradient):
                    value = Value(Call("data", [value.shape]), 0, False)
                inputs.append(value)
                return value
            if isinstance(argument, (list, tuple)):
                kept = [described(item) for item in argument]
                return tuple(kept) if isinstance(argument, tuple) else kept
            if isinstance(argument, slice):
                return slice(*map(described, (argument.start, argument.stop, argument.step)))
            if isinstance(argument, np.ndarray):
                return argument.tolist() if argument.size <= _LONGEST_INDEX else None
            return argument if isinstance(argument, (int, np.integer, str, type(...))) else None

        is_custom = name == operators.CUSTOM
        kind, arguments = (arguments[0], arguments[1:]) if is_custom else (name.removesuffix("_"), arguments)
        arguments = described(arguments[:1] if name == operators.GRAD else arguments)
        options = {key: described(value) for key, value in options.items()} if options else None
        if not inputs:
            return None
        self._idle = 0 if has_gradient else self._idle + 1
        if self._idle > _IDLE_OPERATORS:
            self.forget_constants()
        return Call(kind, (), inputs, arguments, options, has_gradient, is_custom)

    def _end(self, call: Call, result: Any) -> None:
        tensors = self._results(result)
        is_cut = call.kind == "detach" and (self.thread.in_pylayer or call.inputs[0].had_gradient)
        if is_cut or call.kind in _SHAPE_ALONE:
            call = Call("data", ())
        call.shapes = [tuple(tensor.shape) for tensor in tensors]
        for position, tensor in enumerate(tensors):
            self._bind(tensor, Value(call, position, not tensor.stop_gradient))

    def _results(self, result: Any) -> list[Tensor]:
        """A parameter stays one, whatever is written to it."""
        tensors = [result] if isinstance(result, Tensor) else tensors_in(result)
        return [tensor for tensor in tensors if tensor.dtype not in _INTEGERS and not self._is_parameter(tensor)]

    def _run_pylayer(self, operator: Callable[..., Any], arguments: Any, options: Any, has_gradient: bool) -> Any:
        thread = self.thread
        before = thread.in_pylayer, thread.has_gradient
        thread.in_pylayer, thread.has_gradient = True, has_gradient
        try:
            return operator(*arguments, **options)
        finally:
            thread.in_pylayer, thread.has_gradient = before

    def _end_pylayer(self, call: Call, title: str, result: Any) -> None:
        """Its operators are recorded. An input that they do not lead back to went through something else."""
        tensors = self._results(result)
        values = [self.value(tensor) for tensor in tensors]
        reached = _reached(values, call.order)
        hidden = [value for value in call.inputs if value not in reached and value.call.kind != "data"]
        is_plain = "recompute" in title.lower() and len(hidden) < len(call.inputs)  # It may just ignore an input.
        if hidden and not is_plain:
            inputs = [*(value for value in values if value.call.kind != "unseen"), *hidden]
            call = Call(title, [value.shape for value in values], inputs, (), None, call.has_gradient, True)
            values = [Value(call, position, False) for position in range(len(values))]
        for tensor, value in zip(tensors, values):
            self._bind(tensor, Value(value.call, value.position, not tensor.stop_gradient))


def _reached(values: Sequence[Value], since: int) -> set[Value]:
    found, calls = set(values), set()
    waiting = [value.call for value in values]
    while waiting:
        call = waiting.pop()
        if call.order > since and call not in calls:
            calls.add(call)
            found.update(call.inputs)
            waiting += [value.call for value in call.inputs]
    return found


def _index(tensor: Tensor) -> Index:
    shape = tuple(tensor.shape)
    is_short = len(shape) < 2 and math.prod(shape) <= _LONGEST_INDEX
    return Index(shape, tensor.dtype == paddle.bool, tensor if is_short else None)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
