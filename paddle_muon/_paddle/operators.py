"""Lets a listener hear of every operator that Python calls, for a while. The operators run as they always do."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework

from .names import find

Listener = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""It gets the operator's name, the operator and its arguments. It must call the operator, and return the result."""

BACKWARD, GRAD, COMPILED, CUSTOM, LAYER = "backward", "grad", "compiled", "_run_custom_op", "layer"
PYLAYER, PYLAYER_FORWARD = "pylayer", "pylayer_forward"
"""A script may have kept a `PyLayer`'s `apply` from earlier. Then only its `forward` is heard."""

_METHODS = {
    "__add__": "add",
    "__radd__": "add",
    "__sub__": "subtract",
    "__rsub__": "subtract",
    "__mul__": "multiply",
    "__rmul__": "multiply",
    "__truediv__": "divide",
    "__rtruediv__": "divide",
    "__pow__": "pow",
    "__rpow__": "pow",
    "__matmul__": "matmul",
    "_getitem_dygraph": "getitem",
    "_setitem_dygraph": "setitem",
    "copy_": "copy_into",
    "detach": "detach",
    **dict.fromkeys(("clone", "contiguous", "_copy_to", "_new_shared_tensor", "_tensor_use_gpudnn"), "assign"),
}
_HOMES = ("paddle._C_ops", "paddle._legacy_C_ops", "paddle.base.libpaddle")
_ABSENT: Any = object()

_listener: Listener | None = None
_replaced: list[tuple[Any, str, Any, Any]] = []
"""The owner, the name, what it had, and what stands in for that."""
_imported: dict[str, list[str]] = {}
"""For each module that has been searched, the operators that it has imported by name."""


class Reference(weakref.ref[Any]):
    """One through which no values are read. Overlap with the forward pass need not wait for its holder."""

    __slots__ = ()


class _Heard:
    """Stands in for an operator, and compares equal to it. Whoever keeps it can go on calling it."""

    __slots__ = ("_name", "_operator")

    def __init__(self, name: str, operator: Any) -> None:
        self._name, self._operator = name, operator

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if _listener is None:
            return self._operator(*arguments, **options)
        return _listener(self._name, self._operator, arguments, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operator, name)

    def __eq__(self, other: object) -> bool:
        return other == self._operator

    def __hash__(self) -> int:
        return hash(self._operator)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (_Operators(), self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `to_static` does not take it for code to convert."""
        return type(self._operator)


class _Operators:
    def __getattr__(self, name: str) -> Any:
        return getattr(paddle._C_ops, name) if not name.startswith("__") else object.__getattribute__(self, name)


class _HeardMethod(_Heard):
    __slots__ = ()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._operator.__reduce_ex__(protocol)


def listen(listener: Listener, *, only_layers: bool = False) -> None:
    """With `only_layers` it hears of no operator, but of each call of a layer or of a `to_static` function."""
    global _listener
    stop_listening()
    _listener = listener
    for owner, attribute, stand_in in [*_compiled(), *(_layers() if only_layers else _stand_ins())]:
        _replaced.append((owner, attribute, vars(owner).get(attribute, _ABSENT), stand_in))
        setattr(owner, attribute, stand_in)


def stop_listening() -> None:
    """What other code has wrapped since stays, and passes its calls on."""
    global _listener
    _listener = None
    while _replaced:
        owner, attribute, original, stand_in = _replaced.pop()
        if vars(owner).get(attribute) is not stand_in:
            continue
        if original is _ABSENT:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, original)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """`to_static` must find Paddle's own operators."""
    global _listener
    listener, replaced = _listener, [entry for entry in _replaced if vars(entry[0]).get(entry[1]) is entry[3]]
    stop_listening()
    try:
        yield
    finally:
        if _listener is None:
            _listener, _replaced[:] = listener, replaced
            for owner, attribute, _, stand_in in replaced:
                setattr(owner, attribute, stand_in)


def _layers() -> Iterator[tuple[Any, str, Any]]:
    yield paddle.nn.Layer, "__call__", _HeardMethod(LAYER, vars(paddle.nn.Layer)["__call__"])


def _compiled() -> Iterator[tuple[Any, str, Any]]:
    for kind in find("StaticFunction").__subclasses__():
        if "_perform_call" in vars(kind):
            yield kind, "_perform_call", _HeardMethod(COMPILED, vars(kind)["_perform_call"])


def _stand_ins() -> Iterator[tuple[Any, str, Any]]:
    for module in (paddle._C_ops, paddle._legacy_C_ops):
        for name, operator in vars(module).items():
            if callable(operator) and type(operator) is not _Heard and not name.startswith("__"):
                yield module, name, _Heard(name, operator)
    for module, name, operator in _imported_operators():
        yield module, name, _Heard(operator.__name__, operator)
    for attribute, name in _METHODS.items():
        if attribute in vars(Tensor):
            yield Tensor, attribute, _HeardMethod(name, vars(Tensor)[attribute])
    for attribute, name in (("run_backward", BACKWARD), ("run_partial_grad", GRAD), (CUSTOM, CUSTOM)):
        yield core.eager, attribute, _Heard(name, getattr(core.eager, attribute))
    yield paddle.autograd.PyLayer, "apply", classmethod(_Heard(PYLAYER, _apply))
    for kind in _subclasses(paddle.autograd.PyLayer):
        if isinstance(vars(kind).get("forward"), staticmethod):
            yield kind, "forward", staticmethod(_heard_forward(kind, kind.forward))


def _subclasses(kind: Any) -> list[Any]:
    return list(dict.fromkeys(below for child in kind.__subclasses__() for below in (child, *_subclasses(child))))


def _heard_forward(kind: type, forward: Callable[..., Any]) -> Callable[..., Any]:
    heard = _Heard(PYLAYER_FORWARD, lambda _, /, *arguments, **options: forward(*arguments, **options))
    return functools.wraps(forward)(lambda *arguments, **options: heard(kind, *arguments, **options))


def _apply(kind: Any, /, *arguments: Any, **options: Any) -> Any:
    return super(paddle.autograd.PyLayer, kind).apply(*arguments, **options)


def _imported_operators() -> Iterator[tuple[Any, str, Any]]:
    """Such as `paddle.matmul`, which is the operator itself."""
    for title, module in list(sys.modules.items()):
        if not issubclass(type(module), types.ModuleType) or title.startswith(_HOMES):
            continue
        members = object.__getattribute__(module, "__dict__")  # A lazy module would load.
        if title not in _imported or title == "__main__":
            _imported[title] = [name for name, value in list(members.items()) if _is_operator(value)]
        yield from ((module, name, members[name]) for name in _imported[title] if _is_operator(members.get(name)))


def _is_operator(value: Any) -> bool:
    return type(value) is types.BuiltinFunctionType and value.__self__ is core.pir.ops


def run_uncompiled(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Calls the Python code of what `to_static` has made."""
    return function._call_dygraph_function(*arguments, **options)


def is_traced_once(function: Any) -> bool:
    """With `full_graph=True` its Python code runs only while it is traced, and not at each call."""
    return type(function).__name__ == "ASTStaticFunction"


def is_training(function: Any) -> bool:
    return function._is_train_mode()


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, framework.EagerParamBase)


def calling_layers() -> list[Any]:
    """The layers whose call is running, outermost first."""
    frame: Any = inspect.currentframe()
    layers = []
    while frame := frame.f_back:
        if frame.f_code is _LAYER_CALL:
            layers.append(frame.f_locals["self"])
    return layers[::-1]


_LAYER_CALL = paddle.nn.Layer.__call__.__code__
