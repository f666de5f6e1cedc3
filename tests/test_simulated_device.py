"""The simulated device shows what its page says that it shows."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from simulated_device import counters


@pytest.mark.simulated
def test_it_counts_each_kind_of_cost():
    a, b = paddle.ones([512, 64]), paddle.ones([64, 512])
    with counters.counted() as counts:
        paddle.matmul(a, b).sum().item()
    assert counts.under("kernels") == {"matmul": 1, "sum": 1}
    assert (counts["flops"], counts["syncs"], counts["bytes"]) == (2 * 512 * 64 * 512, 1, 4 * 512 * 512 + 4)
    assert counts["temporary_bytes"] >= 4 * 512 * 512


@pytest.mark.simulated
def test_a_half_precision_product_is_summed_in_fp32_and_rounded_once():
    x = paddle.full([1, 4099], 1.0, "float16")
    assert paddle.matmul(x, x, transpose_y=True).item() == 4100


@pytest.mark.simulated
def test_new_memory_is_not_zero():
    assert np.isnan(paddle.empty([8]).numpy()).all()


_RACE = """
import paddle
from simulated_device import counters
for waits in (True, False):
    source, target, side = paddle.ones([4]).cpu(), paddle.zeros([4]), paddle.device.Stream()
    side.wait_stream(paddle.device.current_stream())
    with paddle.device.stream_guard(side):
        target.copy_(source, False)
    if waits:
        paddle.device.current_stream().wait_stream(side)
    print(target.sum().item(), counters.totals()["races"])
"""


@pytest.mark.simulated
def test_a_second_stream_runs_late_and_a_missing_wait_is_a_race():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", _RACE], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["4.0", "0", "0.0", "1"]
    assert "sum did not wait for copies.to_device" in result.stderr


def test_a_missing_compiler_gets_a_clear_message(tmp_path):
    copy = shutil.copytree(Path(counters.__file__).parent, tmp_path / "tools/simulated_device")
    result = subprocess.run(
        [sys.executable, copy, "true"], env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "no-such-compiler is not installed" in result.stderr
    assert "Traceback" not in result.stderr
