"""Compiles the device against the installed Paddle."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
BUILDS = Path(__file__).parents[2] / "build" / "simulated_device"
LIBRARY = "libsimulated_device.so"
_NEEDS = "The simulated device needs g++ 12 or later and libffi's headers"
_WAY_OUT = "On Debian or Ubuntu: apt install g++ libffi-dev. `make test` and `make demo` need neither."


class BuildError(Exception):
    pass


def driver_folder(folder: Path) -> Path:
    """Where the mock libcuda is. Paddle would take it for a plug-in if it lay beside the library."""
    return folder.with_name(f"{folder.name}-driver")


def build() -> Path:
    """Returns a folder that holds the library alone, as CUSTOM_DEVICE_ROOT must. It compiles only after a change."""
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    contents = [
        path.read_bytes() for path in (*sorted(SOURCES.iterdir()), Path(__file__), paddle / "version/__init__.py")
    ]
    folder = BUILDS / hashlib.sha256(b"".join([*contents, bytes(paddle)])).hexdigest()[:12]
    if (folder / LIBRARY).exists():
        return folder

    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise BuildError(f"{_NEEDS}, but {compiler} is not installed. {_WAY_OUT}")
    print("Compiling the simulated device.", file=sys.stderr)
    flags = ["-std=c++17", "-O2", "-fPIC", "-Wall", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    flags += [f"-isystem{paddle / 'include'}", f"-isystem{paddle / 'include/third_party'}"]
    libraries = [f"-L{paddle / 'libs'}", f"-Wl,-rpath,{paddle / 'libs'}", "-lphi_core", "-lcommon", "-lffi"]

    def run(*arguments: object) -> None:
        result = subprocess.run([compiler, *map(str, arguments)], capture_output=True, text=True)
        if result.returncode:
            raise BuildError(f"{result.stderr}\n{_NEEDS}, and Paddle 3.3 for CPU on Linux. {_WAY_OUT}")
        sys.stderr.write(result.stderr)

    for each in (folder, driver_folder(folder)):
        each.mkdir(parents=True, exist_ok=True)
    driver = driver_folder(folder) / "libcuda.so.1"
    run("-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-x", "c", SOURCES / "libcuda.c", "-o", driver)
    with tempfile.TemporaryDirectory(dir=BUILDS) as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {source: Path(scratch, f"{source.stem}.o") for source in SOURCES.glob("*.cc")}
        list(pool.map(lambda source: run(*flags, "-c", source, "-o", objects[source]), objects))
        run("-shared", *objects.values(), *libraries, "-Wl,--no-undefined", "-o", Path(scratch, LIBRARY))
        Path(scratch, LIBRARY).replace(folder / LIBRARY)
    return folder
