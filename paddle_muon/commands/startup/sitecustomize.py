"""Python runs this as it starts, under `python -m paddle_muon run`. It waits for the process to import Paddle."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(__file__)


def _install(module: ModuleType) -> None:
    # If it is paddle_muon that imports Paddle, it must finish first.
    if module.__name__ == "paddle_muon" or "paddle_muon" not in sys.modules:
        if module.__name__ != "paddle_muon" and importlib.util.find_spec("paddle_muon") is None:
            raise ImportError(
                f"python -m paddle_muon run has started {sys.executable}, which lacks paddle_muon. Install it there, "
                "or put the environment that has it first on PATH."
            )
        importlib.import_module("paddle_muon.compat").install()


def _run_the_one_that_this_hides() -> None:
    others = [path for path in sys.path if not os.path.realpath(path).endswith(os.path.join("commands", "startup"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _source = os.path.join(_HERE, "..", "..", "compat", "patching.py")
    _patching = ModuleType("patching")  # By its path, since importing its package would import Paddle.
    importlib.machinery.SourceFileLoader("patching", _source).exec_module(_patching)
    _patches = _patching.Patches()
    for _name in ("paddle", "paddle_muon", "paddlex.engine"):  # PaddleX reads its config before it imports Paddle.
        _patches.when_imported(_name, _install)
    _run_the_one_that_this_hides()
