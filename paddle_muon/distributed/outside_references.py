"""Finds the weights that can be read without a lookup in their layer, such as from the list that an average keeps.

Nothing tells when an operator reads such a weight. But Python counts its references, and those of the layers, of this
package and of fleet can be accounted for.
"""

from __future__ import annotations

import bisect
import gc
import inspect
import sys
import types
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from paddle import Tensor, nn

from .._paddle import memory, optimizers
from .._paddle.operators import Reference
from ..params.specs import ParamSpec

# These read a weight only in a step, which waits for all of them first.
_HARMLESS_PACKAGES = ("paddle_muon.", "paddle.distributed.fleet.", "paddle.amp.")
_CONTAINERS = (list, tuple, dict, types.CellType)


class OutsideReferences:
    def __init__(self, specs: Sequence[ParamSpec], watched: Iterable[dict[str, Any]]) -> None:
        """`watched` are the layers' dicts that wait for a weight. It reads the whole heap, so it is made once."""
        self._specs = specs
        gc.collect()  # What the first pass has replaced still refers to the weights.
        heap = _heap()
        found = _references_from([*watched, *_library_roots(heap)])
        self._accounted = [found[id(spec.param)] for spec in specs]
        self._views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._viewed: dict[int, ParamSpec] = {}
        self._by_address = sorted((spec.param.data_ptr(), number) for number, spec in enumerate(specs))
        own = {id(spec.param) for spec in specs}
        for tensor in _tensors_in(heap):
            if id(tensor) not in own:
                self.note_view(tensor)

    def note_view(self, tensor: Tensor) -> None:
        """If it lies in a weight, that weight counts as held for as long as it lives."""
        if tensor.is_dist() or not tensor.is_dense() or not memory.has_memory(tensor):
            return
        address = tensor.data_ptr()
        position = bisect.bisect_right(self._by_address, (address, len(self._specs))) - 1
        if position < 0:
            return
        start, number = self._by_address[position]
        spec = self._specs[number]
        if address < start + spec.size * spec.param.element_size():
            self._views[id(tensor)], self._viewed[id(tensor)] = tensor, spec

    def held(self) -> set[ParamSpec]:
        """Those that something else refers to now."""
        self._viewed = {key: spec for key, spec in self._viewed.items() if key in self._views}
        held = set(self._viewed.values())
        for number, spec in enumerate(self._specs):
            count = sys.getrefcount(spec.param) - 1  # Less the argument.
            weak = (type(reference) is not Reference for reference in weakref.getweakrefs(spec.param))
            if count > self._accounted[number] or any(weak):
                held.add(spec)
            self._accounted[number] = min(self._accounted[number], count)
        return held


def _heap() -> list[Any]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        if was_frozen:
            gc.freeze()


def _tensors_in(heap: list[Any]) -> Iterator[Tensor]:
    """The collector tracks no plain tensor, nor a dict or tuple of nothing else."""
    holders = heap
    while holders:
        held = gc.get_referents(*holders)
        yield from (thing for thing in held if issubclass(type(thing), Tensor))
        holders = [thing for thing in held if type(thing) in (dict, tuple) and not gc.is_tracked(thing)]


def _is_harmless(module: Any) -> bool:
    return isinstance(module, str) and module.startswith(_HARMLESS_PACKAGES)


def _library_roots(heap: list[Any]) -> Iterator[Any]:
    """The local variables of the step that is running, the cells of fleet's hooks, and what AMP has recorded."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if _is_harmless(module) and module != __name__:
            yield from list(frame.f_locals.values())
        frame = frame.f_back
    for thing in heap:
        if type(thing) is types.FunctionType and _is_harmless(thing.__module__):
            yield from (cell for cell in thing.__closure__ or () if _holds_tensor(cell))
        elif type(thing).__name__ == "AMPGlobalState":
            yield thing


def _holds_tensor(cell: types.CellType) -> bool:
    return any(issubclass(type(thing), Tensor) for thing in gc.get_referents(cell))


def _references_from(roots: list[Any]) -> Counter[int]:
    """By `id`, how many references each tensor has from those containers and objects, and from all within them."""
    counts: Counter[int] = Counter()
    seen: set[int] = set()
    while roots:
        holder = roots.pop()
        kind = type(holder)
        is_ours = _is_harmless(kind.__module__) or any(_is_harmless(base.__module__) for base in kind.__mro__)
        if id(holder) in seen or issubclass(kind, nn.Layer) or not (issubclass(kind, _CONTAINERS) or is_ours):
            continue
        seen.add(id(holder))
        held = optimizers.own_attributes(holder) or gc.get_referents(holder)
        counts.update(id(thing) for thing in held if issubclass(type(thing), Tensor))
        roots += held
    return counts
