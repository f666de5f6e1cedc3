"""What only CUDA and XPU do, on the simulated device that poses as them."""

import contextlib
import gc
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import assert_same, parameter, randn, set_grad, tensors_of, values
from paddle import nn
from reference import AdamWReference, relative_error
from simulated_device.poses import flags, pinned, posing
from test_device import CARD, OTHER_CARD, default_device, everything, make_model, make_muon, train

from paddle_muon import Muon, load_checkpoint, orthogonalize, run_check, save_checkpoint
from paddle_muon._paddle import memory
from paddle_muon.backends.base import AdamCoefficients, Operands
from paddle_muon.backends.paddle_ops import PaddleBackend
from paddle_muon.core.device import Device

pytestmark = pytest.mark.measured

KINDS = ["cuda", "xpu", "plug-in"]


@pytest.mark.simulated
@pytest.mark.parametrize(("kind", "name"), [("cuda", "gpu:0"), ("xpu", "xpu:0"), ("plug-in", CARD)])
def test_each_kind_of_card_passes_the_self_check_and_times_its_steps(kind, name, capsys):
    with posing(kind=kind):
        run_check()
        model = make_model()
        train(model, optimizer := make_muon(model), [1])
        assert optimizer.metrics()["step_ms"] > 0
    assert f"paddle_muon on {name}," in capsys.readouterr().out


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("major", "dtypes"),
    [(6, ("float32", "float16")), (7, ("float16", "float32")), (8, ("float16", "float32", "bfloat16"))],
)
def test_products_take_the_fastest_dtype_of_the_cards_generation(major, dtypes):
    with posing(capability=(major, 0)):
        assert Device.default().product_dtypes == dtypes


@pytest.mark.simulated
def test_fp16_products_sum_in_fp32_whatever_the_model_asks_for(monkeypatch):
    flag, seen, matmul = "FLAGS_gemm_use_half_precision_compute_type", set(), paddle.matmul
    monkeypatch.setitem(flags.GPU_FLAGS, flag, True)
    monkeypatch.setattr(paddle, "matmul", lambda *a, **k: seen.add(flags.GPU_FLAGS[flag]) or matmul(*a, **k))
    model = make_model()
    train(model, make_muon(model, ns_matmul_dtype="float16"), [1])
    orthogonalize(paddle.ones([4, 4]), ns_matmul_dtype="float16")
    assert seen == {False}
    assert flags.GPU_FLAGS[flag]


@pytest.mark.simulated
def test_events_belong_to_the_models_card_and_not_to_the_last_one_used():
    with default_device(OTHER_CARD):
        model = make_model()
    for _ in range(2):  # The first also asks the card what it can do, which makes it current.
        paddle.ones([1])
        optimizer = make_muon(model, offload="host")
        train(model, optimizer, [1, 2])
        assert optimizer.metrics()["step_ms"] > 0


@pytest.mark.simulated
def test_the_hosts_clock_times_a_step_where_cudas_events_cannot(monkeypatch):
    monkeypatch.delattr(paddle.base.core.CustomDeviceEvent, "elapsed_time")
    assert Device.default().timing_events() is None


@pytest.mark.simulated
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"momentum_dtype": "int8", "compact_master": True}], ids=["fp32", "small"])
def test_offloaded_state_is_pinned_where_that_exists_and_is_freed(kind, options):
    gc.collect()
    before, results = pinned.used_bytes(), []
    with posing(kind=kind):
        for offload in (None, "host"):
            model = make_model()
            train(model, optimizer := make_muon(model, offload=offload, **options), [1, 2])
            results.append(everything(model, optimizer, CARD))
    assert_same(*results)
    assert (pinned.used_bytes() > before) == (kind != "plug-in")
    del optimizer
    gc.collect()
    assert pinned.used_bytes() == before


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize("room", [0, 1500])
@pytest.mark.parametrize("action", ["step", "save", "load"])
def test_pinned_memory_that_runs_out_raises_before_anything_changes(kind, room, action, tmp_path):
    twin, model = make_model(), make_model()
    train(twin, alone := make_muon(twin), [1])
    save_checkpoint(tmp_path / "saved", twin, alone)
    before = [values(param) for param in model.parameters()]
    actions = {
        "step": lambda: train(model, optimizer, [1]),
        "save": lambda: save_checkpoint(tmp_path / "new", model, optimizer),
        "load": lambda: load_checkpoint(tmp_path / "saved", model, optimizer),
    }
    gc.collect()
    with posing(kind=kind):
        optimizer = make_muon(model, offload="host")
        with (
            mock.patch.object(pinned.POSE, "pinned_bytes", pinned.used_bytes() + room),
            pytest.raises(MemoryError, match=r'pinned host memory.*offload="disk"'),
        ):
            actions[action]()
        gc.collect()
        np.testing.assert_equal([values(param) for param in model.parameters()], before)
        assert not list(tmp_path.glob("new/*"))
        train(model, optimizer, [1])
        assert_same(everything(model, optimizer, CARD), everything(twin, alone, CARD))


@pytest.mark.simulated
def test_a_load_that_finds_no_room_leaves_each_parameter_its_rule(tmp_path):
    twin, model = make_model(), make_model()
    save_checkpoint(tmp_path, twin, make_muon(twin, muon_exclude_patterns=["1.weight"]))
    optimizer = make_muon(model, offload="host")
    before = optimizer.summary()
    with mock.patch.object(pinned.POSE, "pinned_bytes", 0), pytest.raises(MemoryError):
        load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.summary() == before
    train(model, optimizer, [1])
    train(twin, alone := make_muon(twin), [1])
    assert_same(everything(model, optimizer, CARD), everything(twin, alone, CARD))


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_pinned_weight_is_loaded_in_place_but_not_trained(kind, tmp_path):
    layer = nn.Linear(4, 4)
    save_checkpoint(tmp_path, layer, Muon(model=layer))
    with posing(kind=kind):
        parked = nn.Linear(4, 4)
        for param in parked.parameters():
            memory.alias(param, pinned.pinned_tensor(np.zeros(param.shape, np.float32)))
        load_checkpoint(tmp_path, parked)
        assert memory.is_pinned(parked.weight)
        np.testing.assert_array_equal(parked.weight.numpy(), layer.weight.numpy())
        with pytest.raises(ValueError, match=r"weight is on Place\(.pu_pinned\)"):
            Muon(model=parked).step()


@contextlib.contextmanager
def atomics(seed):
    """CUDA's `index_add` adds the rows that share an index in any order. See kernels/gpu/index_add_kernel.cu."""
    rng = np.random.default_rng(seed)

    def shuffled(real):
        def index_add(x, index, axis, value):
            order = paddle.to_tensor(rng.permutation(index.shape[0]), place=index.place)
            return real(x, paddle.gather(index, order), axis, paddle.gather(value, order))

        return index_add

    with mock.patch.multiple(paddle, index_add=shuffled(paddle.index_add), index_add_=shuffled(paddle.index_add_)):
        yield


@pytest.mark.cpu
def test_a_sparse_gradient_with_repeated_rows_is_summed_in_one_order():
    ids, upstream, results = np.random.default_rng(0).choice([0, 1, 1, 1, 4], 301), randn(301, 8), []
    dense = np.zeros((6, 8))
    np.add.at(dense, ids, upstream)
    for seed in range(2):
        table = nn.Embedding(6, 8, sparse=True)
        table.weight.set_value(randn(6, 8))
        optimizer = Muon(0.1, model=table)
        (table(paddle.to_tensor(ids)) * paddle.to_tensor(upstream)).sum().backward()
        with atomics(seed):
            optimizer.step()
        results.append(tensors_of(optimizer))
    assert_same(*results)
    assert relative_error(results[0]["weight.moment1_0"], 0.1 * dense) < 1e-6
    assert relative_error(values(table.weight) - randn(6, 8), AdamWReference(randn(6, 8)).step(dense, 0.1)) < 1e-5


def test_the_metrics_of_many_blocks_are_summed_in_one_order():
    results = []
    for seed in range(2):
        weight = parameter(randn(200, 3, 5))
        optimizer = Muon(0.1, [weight], muon_exclude_patterns=[], metrics_every=1)
        set_grad(weight, randn(200, 3, 5, seed=1))
        with atomics(seed):
            optimizer.step()
        results.append(optimizer.metrics()[f"update_rms/{weight.name}"])
    assert results[0] == results[1]


def test_without_strided_views_it_refuses_to_start(monkeypatch):
    monkeypatch.setattr(paddle, "get_flags", lambda name: {name: False})
    with pytest.raises(ValueError, match="Leave FLAGS_use_stride_kernel on"):
        orthogonalize(paddle.ones([4, 4]), backend="paddle")


def test_a_dtype_that_the_device_cannot_multiply_in_is_refused():
    with (
        posing(capability=(7, 0)),
        pytest.raises(ValueError, match='cannot multiply in ns_matmul_dtype="bfloat16"'),
    ):
        orthogonalize(paddle.ones([4, 4]), ns_matmul_dtype="bfloat16")


def test_a_dtype_that_the_device_cannot_cast_is_refused(monkeypatch):
    monkeypatch.setattr(Device, "has_kernel", lambda _, name, dtype: dtype != "int8")
    with pytest.raises(NotImplementedError, match="momentum_dtype needs int8, which Paddle cannot cast"):
        make_muon(make_model(), momentum_dtype="int8")


@pytest.mark.simulated
def test_a_card_without_a_second_stream_refuses_host_offload_and_passes_the_self_check(monkeypatch, capsys):
    monkeypatch.setattr(paddle.device, "Stream", mock.Mock(side_effect=TypeError))
    with pytest.raises(NotImplementedError, match=r'second stream.*Use offload="disk"'):
        make_muon(make_model(), offload="host")
    run_check()
    assert 'offload="host": not available' in capsys.readouterr().out


def test_adamw_decays_a_weight_at_a_rate_of_zero():
    weight, zeros = paddle.ones([4]), [paddle.zeros([4]) for _ in range(2)]
    operands = Operands(paddle.ones([4]), weight, *zeros)
    PaddleBackend().adamw(operands, AdamCoefficients(0.9, 0.9, 1e-8, 0.9, 0.9), 0.75, 0.0, None)
    assert weight.tolist() == [0.75] * 4
