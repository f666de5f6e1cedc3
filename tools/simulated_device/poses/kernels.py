"""Triton on the simulated device. SIMULATED_DEVICE_TRITON chooses how.

absent       it cannot be imported
compiled     Triton compiles, loads and launches as on a card, against the mock libcuda, which runs nothing
interpreted  each launch goes to Triton's interpreter, behind the work on the stream that the driver names
"""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Any
from unittest import mock

from ..library import library

_DEVICE_BIT = 1 << 55  # As in src/memory.cc.


class _OnHost:
    """A pointer, with what the interpreter reads of PyTorch's storage API."""

    def __init__(self, pointer: Any) -> None:
        if not pointer.data_ptr() & _DEVICE_BIT:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        self.dtype, self._address = pointer.dtype, pointer.data_ptr() & ~_DEVICE_BIT

    def data_ptr(self) -> int:
        return self._address

    def _itself(self, *_: object, **__: object) -> _OnHost:
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself


def _on_host(argument: Any) -> Any:
    if hasattr(argument, "block_shape"):  # A tensor descriptor.
        return dataclasses.replace(argument, base=_OnHost(argument.base))
    return _OnHost(argument) if hasattr(argument, "data_ptr") else argument


def mend_interpreter() -> None:
    """Triton 3.6's makes a loop's bound with `int(array)`, which NumPy 2.4 refuses for an array of one element."""
    import triton.runtime.interpreter as interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


def _interpret() -> None:
    import triton.runtime.interpreter as interpreter
    from triton import runtime

    run, last_output = interpreter.InterpretedFunction.run, [None]

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        driver = runtime.driver.active
        library().simulated_device_flush(driver.get_current_stream(driver.get_current_device()))
        if kernel.fn.__name__ == "product":  # The tuner repeats each product many times, into one output.
            output = arguments[kernel.arg_names.index("out")]
            if output is last_output[0]:
                return
            last_output[0] = output
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            run(kernel, *map(_on_host, arguments), **options)

    interpreter.InterpretedFunction.run = launch


def install() -> None:
    mode = os.environ.get("SIMULATED_DEVICE_TRITON", "absent")
    if mode == "absent":
        sys.modules["triton"] = None
    elif mode == "interpreted":
        # Triton's own library and the package's kernels become interpreted functions, and the package is not told.
        os.environ["TRITON_INTERPRET"] = "1"
        import triton
        from triton.runtime.interpreter import InterpretedFunction

        del os.environ["TRITON_INTERPRET"]
        triton.jit = InterpretedFunction
        mend_interpreter()
        _interpret()
