import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import paddle
import pytest
import triton
from triton.runtime.errors import OutOfResources

from paddle_muon import Muon, orthogonalize
from paddle_muon.backends import select
from paddle_muon.backends.triton import elementwise_kernels, launch, product_kernel, products
from paddle_muon.backends.triton.backend import TritonBackend, _Paddle
from paddle_muon.backends.triton.primitives import Primitives
from paddle_muon.backends.triton.state_passes import StatePasses
from paddle_muon.core.device import Device
from paddle_muon.core.layout import BlockView, Layout


class Broken:
    """A kernel whose last program never runs, and leaves its output as it was."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[(grid[0] - 1,)]


@pytest.mark.parametrize(
    ("module", "kernel", "primitive"),
    [
        (elementwise_kernels, "advance", "directions"),
        (elementwise_kernels, "rescale", "normalize"),
        (elementwise_kernels, "measure", "normalize"),
        (elementwise_kernels, "descend", "descend"),
        (elementwise_kernels, "add_identity", "add_identity"),
        (product_kernel, "product", "gram"),
    ],
)
def test_a_broken_kernel_is_refused_at_every_use(monkeypatch, module, kernel, primitive):
    monkeypatch.setattr(paddle, "empty", lambda shape, dtype: paddle.zeros(shape, dtype))
    monkeypatch.setattr(module, kernel, Broken(getattr(module, kernel)))
    select._kernels.cache_clear()
    message = f"kernel for {primitive}.* disagrees with Paddle's operators on blocks of 9 x 20"
    with pytest.raises(RuntimeError, match=message):
        Muon(model=paddle.nn.Linear(9, 20), backend="triton")
    with pytest.raises(RuntimeError, match=message):
        orthogonalize(paddle.ones([9, 20]), backend="triton")


def test_blocks_that_the_first_pass_reveals_are_compared_before_their_update(monkeypatch):
    select._kernels.cache_clear()
    fused, down = paddle.nn.Linear(6, 20), paddle.nn.Linear(10, 6)
    model = paddle.nn.LayerList([fused, down, paddle.nn.Linear(6, 3)])
    optimizer, before = Muon(0.1, model=model, backend="triton"), fused.weight.numpy()
    gate, up = fused(paddle.ones([2, 6])).chunk(2, -1)
    model[2](down(paddle.nn.functional.silu(gate) * up)).sum().backward()
    monkeypatch.setattr(elementwise_kernels, "descend", Broken(elementwise_kernels.descend))
    with pytest.raises(RuntimeError, match=r"kernel for descend disagrees .* on blocks of 6 x 10"):
        optimizer.step()
    assert (fused.weight.numpy() == before).all()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [("descend", "descend disagrees with Paddle's operators on blocks of 15 x 2"), ("rescale", "on blocks of 1 x 30")],
)
def test_flat_slices_are_compared_in_the_shapes_that_the_kernels_see(monkeypatch, kernel, message):
    layout, backend = Layout((BlockView(0, (), ((6, 10),), ((10, 1),)),)), TritonBackend()
    assert backend.problem_with(layout, "float32", "float32", 30) is None
    backend._agreed -= {(30, "float32")} if kernel == "rescale" else set(backend._agreed)
    monkeypatch.setattr(paddle, "empty", lambda shape, dtype: paddle.zeros(shape, dtype))
    monkeypatch.setattr(elementwise_kernels, kernel, Broken(getattr(elementwise_kernels, kernel)))
    assert message in backend.problem_with(layout, "float32", "float32", 30)


def test_a_table_that_reaches_only_the_first_tensor_is_refused(monkeypatch):
    monkeypatch.setattr("paddle_muon.backends.triton.primitives.distances", lambda arrays: [0] * len(arrays))
    assert "(several tensors) disagrees" in TritonBackend().problem_with(Layout(()), "float32", "float32")


def test_a_checksum_that_sees_nothing_is_refused(monkeypatch):
    monkeypatch.setattr(StatePasses, "checksums", lambda *_: [paddle.zeros([1], "int64")])
    assert "kernel for checksum disagrees" in TritonBackend().problem_with(Layout(()), "float32", "float32")


def test_a_half_precision_weight_is_compared_with_both_gradients_that_it_may_get(monkeypatch):
    seen, directions = [], Primitives.directions

    def watched(self, parts, *arguments):
        seen.extend((str(operands.grad.dtype), view.offset) for operands, view in parts)
        return directions(self, parts, *arguments)

    monkeypatch.setattr(Primitives, "directions", watched)
    view = BlockView(offset=35, batch=(), rows=((4, 40),), cols=((5, 1),))
    assert TritonBackend().problem_with(Layout((view,)), "float16", "float32") is None
    sample_batch = [("paddle.float32", 0)] * 2
    assert seen == [("paddle.float32", 3), ("paddle.float16", 3), *sample_batch]


def test_without_a_cuda_device_the_error_gives_the_way_out(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match=r'cannot run on cpu. The kernels need an NVIDIA card.*backend="paddle"'):
        Muon(model=paddle.nn.Linear(4, 4), backend="triton")


def test_the_interpreter_does_not_change_the_default_on_cpu():
    assert "Backend: blas" in Muon(model=paddle.nn.Linear(4, 4)).summary()


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ, capture_output=True, text=True)


def test_without_triton_the_error_gives_the_way_out():
    result = python(
        "import sys; sys.modules['triton'] = None\n"
        "import paddle, paddle_muon; paddle_muon.Muon(model=paddle.nn.Linear(4, 4), backend='triton')"
    )
    assert "ImportError" in result.stderr
    assert 'pip install "triton==3.6.*". Or use backend="paddle".' in result.stderr


def test_it_runs_without_pytorch():
    result = python(
        "import sys; sys.modules['torch'] = None\n"
        "import paddle; from paddle_muon.backends.triton.backend import TritonBackend\n"
        "print(TritonBackend().add_identity(paddle.ones([1, 1, 1]), 2.0).item())"
    )
    assert result.stdout.split() == ["3.0"], result.stderr


@pytest.fixture
def on_a_device(monkeypatch):
    """Makes the launcher behave as it does on a GPU."""
    monkeypatch.setattr(launch, "CudaUtils", mock.Mock())
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)


def test_launches_take_the_frameworks_current_stream_and_restore_tritons_driver(on_a_device):
    streams, seen = iter([11, 12]), []
    framework = types.SimpleNamespace(device=lambda: 3, stream=lambda _: next(streams), capability=lambda _: (8, 6))

    def kernel():
        driver = triton.runtime.driver.active
        seen.append((driver.get_current_device(), driver.get_current_stream(3), driver.get_current_target().arch))

    before, launcher = triton.runtime.driver._active, launch.Launcher(framework)
    for _ in range(2):
        launcher({(1,): kernel}, 1)
    assert seen == [(3, 11, 86), (3, 12, 86)]
    assert triton.runtime.driver._active is before


@pytest.mark.parametrize("side", [64, 1001])
def test_small_and_unaligned_blocks_use_the_frameworks_products(launches, on_a_device, side):
    plain = mock.Mock()
    kernels, x = Primitives(_Paddle(Device.default()), plain), paddle.empty([1, side, side], "float16")
    assert kernels.gram(x) is plain.gram.return_value
    assert kernels.symmetric(x, x, 1.0, x, 1.0) is plain.symmetric.return_value
    assert kernels.apply(x, x, 1.0) is plain.apply.return_value
    assert launches == []


def test_tuning_keeps_the_fastest_tile_that_fits(on_a_device, monkeypatch):
    slow, oversized, fast = products.candidates("float16", 9)[:3]
    clock, used = [0.0], []

    def run(self, product, tile, *args):
        if tile == oversized:
            raise OutOfResources(2, 1, "shared memory")
        clock[0] += 1 if tile == fast else 2
        used.append(tile)

    monkeypatch.setattr(products.Multiplier, "_run", run)
    monkeypatch.setattr(products, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(_Paddle, "synchronize", lambda self: None)
    kernels, x = Primitives(_Paddle(Device.default()), None), paddle.empty([1, 1024, 1024], "float16")
    kernels.gram(x)
    assert slow in used
    used.clear()
    kernels.gram(x)
    assert used == [fast]
