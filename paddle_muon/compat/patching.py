"""Changes to other packages that can be undone, made now or when a module is imported.

`python -m paddle_muon run` loads this file before Paddle, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, MutableMapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT: Any = object()


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._waiting: dict[str, Callable[[ModuleType], None]] = {}
        self._running: list[str] = []

    def set(self, owner: Any, name: str, value: Any, *, original: Any = _ABSENT) -> None:
        """Sets an attribute of a class or a module. `undo` restores `original`, by default what is there now."""
        original = vars(owner).get(name, _ABSENT) if original is _ABSENT else original
        setattr(owner, name, value)
        self._undo.callback(lambda: delattr(owner, name) if original is _ABSENT else setattr(owner, name, original))

    def set_item(self, owner: MutableMapping[str, Any], key: str, value: Any) -> None:
        original, owner[key] = owner.get(key, _ABSENT), value
        self._undo.callback(lambda: owner.pop(key) if original is _ABSENT else owner.update({key: original}))

    def add_module(self, name: str, **members: Any) -> None:
        """Makes `name` importable, in place of any real module of that name."""
        module = ModuleType(name)
        vars(module).update(members, __spec__=ModuleSpec(name, None))
        real = sys.modules.get(name)
        sys.modules[name] = module
        self._undo.callback(lambda: sys.modules.update({name: real}) if real else sys.modules.pop(name, None))
        parent, _, leaf = name.rpartition(".")
        self.set(sys.modules[parent], leaf, module)

    def when_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Never imports the module itself: PaddleFormers takes seconds to import, and changes Paddle as it does."""
        if sys.modules.get(name) is not None and not _is_running(name):
            patch(sys.modules[name])
            return
        if not self._waiting:
            finder = _Finder(self._waiting, self._running)
            sys.meta_path.insert(0, finder)
            self._undo.callback(sys.meta_path.remove, finder)
        self._waiting[name] = patch
        if _is_running(name):  # It was the first to import Paddle, so the next import after its end patches it.
            self._running.append(name)

    def undo(self) -> None:
        self._undo.close()
        self._waiting.clear()
        self._running.clear()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _is_running(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


class _Finder:
    """Lets the other finders find a module, and patches it once it has run."""

    def __init__(self, waiting: dict[str, Callable[[ModuleType], None]], running: list[str]) -> None:
        self._waiting = waiting
        self._running = running

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        while ended := next((each for each in self._running if not _is_running(each)), None):
            self._running.remove(ended)
            if module := sys.modules.get(ended):
                self._waiting[ended](module)
        if name not in self._waiting:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader, self._waiting)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, waiting: dict[str, Callable[[ModuleType], None]]) -> None:
        self._loader = loader
        self._waiting = waiting

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if name in self._waiting:
            self._waiting[name](module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
