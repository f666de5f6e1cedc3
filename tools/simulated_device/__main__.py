"""Runs a command with the simulated device as Paddle's default, compiling the device first if need be.

python tools/simulated_device python train.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from build import BuildError, build, driver_folder


def main(command: list[str]) -> int | str:
    if not command or command[0].startswith("-"):
        return __doc__
    try:
        folder = build()
    except BuildError as error:
        return str(error)
    with tempfile.TemporaryDirectory(prefix="simulated-device-") as mailbox:
        settings = {"CUSTOM_DEVICE_ROOT": str(folder), "SIMULATED_DEVICE_MAILBOX": mailbox}
        # Trials of the kernels on this device must not be remembered beside those on real cards.
        settings["XDG_CACHE_HOME"] = os.path.join(mailbox, "cache")
        settings["TRITON_LIBCUDA_PATH"] = str(driver_folder(folder))
        first = {
            "PATH": os.path.dirname(sys.executable),  # As if this Python's environment were activated.
            "PYTHONPATH": str(Path(__file__).absolute().with_name("startup")),
            "LD_LIBRARY_PATH": str(driver_folder(folder)),
        }
        for name, entry in first.items():
            settings[name] = os.pathsep.join(filter(None, [entry, os.environ.get(name)]))
        try:
            return subprocess.call(command, env=os.environ | settings)
        except FileNotFoundError:
            return f"{command[0]}: command not found"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
