"""Runs a command with the simulated device as Paddle's default, compiling the device first if need be.

python tools/simulated_device python train.py
"""

import os
import subprocess
import sys
import tempfile

from build import BuildError, build


def main(command: list[str]) -> int | str:
    if not command or command[0].startswith("-"):
        return __doc__
    try:
        folder = build()
    except BuildError as error:
        return str(error)
    with tempfile.TemporaryDirectory(prefix="simulated-device-") as mailbox:
        settings = {"CUSTOM_DEVICE_ROOT": str(folder), "SIMULATED_DEVICE_MAILBOX": mailbox}
        # The command finds this Python's own programs first, as if its environment were activated.
        settings["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        try:
            return subprocess.call(command, env=os.environ | settings)
        except FileNotFoundError:
            return f"{command[0]}: command not found"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
