"""Counts the modules that a reader must open to follow a step."""

import gc
import re
import sys
from pathlib import Path

import paddle_muon

PACKAGE = Path(paddle_muon.__file__).parent
STEP_MODULES = {
    "optimizer.py",
    "step/engine.py",
    "step/plan.py",
    "step/clipping.py",
    "params/hyperparameters.py",
    "state/manager.py",
    "state/store.py",
    "rules/muon.py",
    "ortho/methods.py",
}
"""Those of every step."""
# Any optimizer in the process that has had no pass yet brings in tracing/. tests/test_learning.py sees that it ends.
_PRIMITIVES_AND_GUARDS = re.compile(r"tracing/|_paddle/|backends/|core/(device|interrupts)|state/(limits|masters)")


def modules_crossed(step):
    files = set()
    gc.collect()  # Or what earlier tests left could be finalised during the step.
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        step()
    finally:
        sys.setprofile(None)
    names = (path.relative_to(PACKAGE).as_posix() for path in files if path.is_relative_to(PACKAGE))
    return {name for name in names if not _PRIMITIVES_AND_GUARDS.match(name)}
