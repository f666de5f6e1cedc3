"""Whether the kernels work on a card. They are tried in a process of their own, so that a crash cannot end training."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import paddle

from ...core.device import Device

NOT_INSTALLED = 'Triton is not installed: pip install "triton==3.6.*".'
TIMEOUT = 600.0  # Seconds. Nearly all of a trial is compiling.
RETRY_AFTER = 24 * 3600.0  # Seconds. A trial may have failed only because the card was full.
_SETTINGS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBCUDA_PATH", "CC")
_KERNEL_MODULES = Path("/sys/module")
_PROGRAM = f"import sys; from {__package__}.trial_process import main; main(*sys.argv[1:])"
_results: dict[Path, str | None] = {}
"""By their file, this process's own. The file may not be writable."""


def problem(device: Device, *, retry: bool = False) -> str | None:
    """Why the kernels cannot run there, in whole sentences, or None. With `retry`, a failed trial is run again."""
    try:
        triton = importlib.util.find_spec("triton")
    except ValueError:
        return "Another library has put a stand-in for Triton in sys.modules."
    if triton is None or triton.origin is None:
        return NOT_INSTALLED
    interpreting = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "yes", "on", "y")
    if device.is_cpu and interpreting:
        return None
    if not device.is_cuda or paddle.is_compiled_with_rocm():
        return "The kernels need an NVIDIA card."
    if interpreting:
        return "TRITON_INTERPRET is set, which runs kernels on the CPU. Unset it."
    if device.capability < (8, 0):
        return "The kernels need compute capability 8.0 or later, and this card has {}.{}.".format(*device.capability)
    try:
        path = _result_file(device, Path(triton.origin))
    except (OSError, RuntimeError) as error:
        return describe(error)
    if path not in _results:
        _recall(path)
    if path not in _results or (retry and _results[path]):
        print(f"paddle_muon: compiling and trying the Triton kernels on {device.name}.", file=sys.stderr, flush=True)
        _remember(path, _run(device))
    failure = _results[path]
    return failure and f"The kernels' trial failed. {failure} python -m paddle_muon repeats the trial."


def describe(error: BaseException) -> str:
    """A compiler's message may fill pages, and has its cause at the end."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {'...' * (len(text) > 300)}{text[-300:]}."


def _result_file(device: Device, triton: Path) -> Path:
    """Its name stands for the card, the driver, and the versions of all that the trial runs."""
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    facts = [
        paddle.device.cuda.get_device_name(device.place),
        device.capability,
        driver.value,  # Only its CUDA level.
        [release.read_bytes() for release in _KERNEL_MODULES.glob("nvidia/version")],
        paddle.version.commit,
        paddle.version.cuda(),
        sys.version,
        str(triton),
        [os.environ.get(name) for name in _SETTINGS],
        [source.read_bytes() for source in (triton, *sorted(Path(__file__).parent.glob("*.py")))],
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "paddle_muon" / f"trial-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"


def _recall(path: Path) -> None:
    """A file that is missing, or half written by another rank, only means another trial."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        failure = json.loads(path.read_bytes())["failure"]
        if failure is None or time.time() - path.stat().st_mtime < RETRY_AFTER:
            _results[path] = None if failure is None else str(failure)


def _remember(path: Path, failure: str | None) -> None:
    _results[path] = failure
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"failure": failure}))


def _run(device: Device) -> str | None:
    settings = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "FLAGS_allocator_strategy": "auto_growth",  # The others would reserve most of the card.
        # With these the host would wait for every kernel, and no stream would ever be busy.
        **dict.fromkeys(("CUDA_LAUNCH_BLOCKING", "FLAGS_benchmark", "FLAGS_check_nan_inf"), "0"),
    }
    try:
        with tempfile.TemporaryDirectory() as directory:
            report = Path(directory, "report.json")
            command = [sys.executable, "-c", _PROGRAM, device.name, str(report)]
            ended = subprocess.run(
                command,
                env=os.environ | settings,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT,
            )
            if report.exists():
                return json.loads(report.read_bytes())["failure"]
    except subprocess.TimeoutExpired:
        return f"It did not end within {TIMEOUT:.0f} seconds."
    except (OSError, ValueError) as error:
        return describe(error)
    if ended.returncode < 0:
        return f"Its process crashed ({signal.strsignal(-ended.returncode)})."
    last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"Its process ended with code {ended.returncode}: {last_words.rstrip('.')}."
