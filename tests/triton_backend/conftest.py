import os

import pytest
from simulated_device.poses.kernels import mend_interpreter

# Triton reads this as it defines each kernel, so it has to be set before Triton is imported.
os.environ["TRITON_INTERPRET"] = "1"
mend_interpreter()


@pytest.fixture(scope="session")
def backend():
    from paddle_muon.backends.triton.backend import TritonBackend

    return TritonBackend()


@pytest.fixture
def launches(backend, monkeypatch):
    """Each launch as (kernel name, programs, arguments by name). The kernels do not run."""
    from paddle_muon.backends.triton.launch import Launcher

    seen = []

    def record(self, kernel, programs, *args, **options):
        seen.append((kernel.fn.__name__, programs, dict(zip(kernel.arg_names, args))))

    monkeypatch.setattr(Launcher, "__call__", record)
    return seen
