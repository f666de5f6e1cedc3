"""python -m paddle_muon run"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_STARTUP = Path(__file__).with_name("startup")


def run(command: Sequence[str]) -> None:
    """Runs a trainer's command, and the ranks that it starts, with Muon selectable in its config."""
    environment = dict(sys.modules["paddle_muon"].environment_before_paddle)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), environment.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    # The command takes this process over, so signals and the exit code are its own.
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        hint = " For a script, put python before it." * command[0].endswith(".py")
        hint += " Put variables before python -m paddle_muon." * ("=" in command[0])
        print(f"run: cannot start {command[0]}: {getattr(error, 'strerror', error)}.{hint}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
