"""python -m paddle_muon: the self-check, `run`, and the commands that work on a checkpoint."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..selftest import run_check
from .exporting import export
from .inspection import inspect
from .running import run


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits non-zero, with one line, if the command fails."""
    parser = argparse.ArgumentParser(prog="python -m paddle_muon", description="With no command, checks this install.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for command in (inspect, export):
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.add_argument("directory", type=_path, metavar="DIR", help="what save_checkpoint wrote")
        if command is export:
            own.add_argument("output", type=_path, metavar="OUT.safetensors")
    own = commands.add_parser("run", help=run.__doc__, description=run.__doc__)
    own.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND...")
    given = parser.parse_args(arguments)
    if given.command == "run":
        run(given.words[given.words[:1] == ["--"] :] or own.error("give a command, such as: run python train.py"))
    if given.command is None:
        try:
            run_check()
        except RuntimeError as error:
            sys.exit(str(error))
        return
    try:
        inspect(given.directory) if given.command == "inspect" else export(given.directory, given.output)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (OSError, ValueError) as error:
        sys.exit(f"{given.command}: {error}")
