"""The optimizer follows its parameters' device, and uses what that device can do."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import assert_same, make_scaler, parameter, randn, set_grad, step, tensors_of, values
from layout_cases import CASES
from paddle import nn
from paddle.base import core
from reference import STEPS, AdamWReference, MuonReference, relative_error
from test_methods import inputs, run

from paddle_muon import Muon, MuonParamInfo, QKClip, QKVInfo, load_checkpoint, orthogonalize, save_checkpoint
from paddle_muon._paddle import memory
from paddle_muon.core.device import Device

pytestmark = pytest.mark.measured

CARD = paddle.get_device()
OTHER_CARD = CARD.partition(":")[0] + ":1"
MIXES = [(CARD, "cpu"), ("cpu", CARD), pytest.param(OTHER_CARD, CARD, marks=pytest.mark.simulated)]


def known_as(name):
    """The simulated device poses as a GPU to the package alone."""
    return name.replace("npu", "gpu")


@contextlib.contextmanager
def default_device(name):
    paddle.set_device(name)
    try:
        yield
    finally:
        paddle.set_device(CARD)


def make_model():
    model = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 3))
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number))
    model[1].to(dtype="bfloat16")
    return model


def make_muon(model, **options):
    layouts = {model[0].weight.name: QKVInfo(2, order="grouped")}
    options = {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "ns_matmul_dtype": "float32", **options}
    return Muon(0.05, model=model, muon_param_info_map=layouts, muon_max_group_bytes=400, **options)


def train(model, optimizer, seeds):
    """The gradients are on the default device."""
    for seed in seeds:
        for param in model.parameters():
            param.main_grad = paddle.to_tensor(randn(*param.shape, seed=seed))
        optimizer.step()
        optimizer.clear_grad()


def everything(model, optimizer, device):
    with default_device(device):
        return {**tensors_of(optimizer), **dict(enumerate(map(values, model.parameters())))}


@pytest.mark.card
@pytest.mark.parametrize(("home", "default"), MIXES)
@pytest.mark.parametrize("offload", [None, "host", "disk"])
@pytest.mark.parametrize("clip", [nn.ClipGradByGlobalNorm(1.0), nn.ClipGradByNorm(1.0)], ids=["global", "tensor"])
def test_the_default_device_changes_no_bit(home, default, offload, clip, tmp_path):
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None, "grad_clip": clip}
    results = []
    for current in (home, default):
        with default_device(home):
            models = [make_model() for _ in range(3)]
        with default_device(current):
            first, second, third = (make_muon(model, normuon_beta=0.9, **options) for model in models)
            QKClip(first, 1.0).watch(models[0][0].weight)(paddle.to_tensor([4.0, 0.5]))
            train(models[0], first, [1, 2])
            save_checkpoint(tmp_path / "saved", models[0], first)
            load_checkpoint(tmp_path / "saved", models[1], second)
            train(models[1], second, [3])
            paddle.save(second.state_dict(), str(tmp_path / "state"))
            third.set_state_dict(paddle.load(str(tmp_path / "state")))
            with default_device(home):
                models[2].set_state_dict(models[1].state_dict())
            paddle.set_device(current)
            train(models[2], third, [4])
            assert paddle.get_device() == current
        state = [value for value in third.state_dict().values() if isinstance(value, paddle.Tensor)]
        # A plug-in device has no views of their own size, so its state dict holds copies on the host.
        assert {Device.of(tensor).name for tensor in state} == {"cpu"}
        assert third.muon_state.device.name == known_as(home)
        assert {Device.of(param).name for param in models[2].parameters()} == {known_as(home)}
        results.append(everything(models[2], third, home))
    assert_same(*results)


@pytest.mark.card
@pytest.mark.parametrize(("home", "default"), MIXES)
def test_orthogonalize_follows_its_argument(home, default):
    with default_device(home):
        x = paddle.to_tensor(randn(3, 8, 20))
        want = orthogonalize(x, ns_matmul_dtype="float32").numpy()
    with default_device(default):
        got = orthogonalize(x, ns_matmul_dtype="float32")
    assert Device.of(got).name == known_as(home)
    np.testing.assert_array_equal(got.numpy(), want)


@pytest.mark.card
def test_parameters_on_two_devices_are_refused_unless_the_strays_are_frozen():
    model = make_model()
    model[2].to("cpu")
    with pytest.raises(ValueError, match=f"0.weight is on {known_as(CARD)}, but 2.weight is on cpu"):
        make_muon(model)
    model[2].weight.stop_gradient = model[2].bias.stop_gradient = True
    optimizer = make_muon(model, parameters=model.parameters())
    train(model, optimizer, [1])
    before = everything(model, optimizer, CARD)
    model[2].weight.stop_gradient = False
    with pytest.raises(ValueError, match=r"2\.weight is on Place\(cpu\), but the optimizer's state is on"):
        train(model, optimizer, [2])
    model[2].weight.stop_gradient = True
    assert_same(everything(model, optimizer, CARD), before)


@pytest.mark.card
@pytest.mark.parametrize(("start", "end"), [("cpu", CARD), (CARD, "cpu")])
def test_a_model_may_move_before_the_first_step_but_later_must_come_back(start, end):
    model, settled = make_model().to(start), make_model().to(end)
    optimizer, twin = make_muon(model), make_muon(settled)
    model.to(end)
    train(model, optimizer, [1])
    model.to(start)
    assert optimizer.state_dict()
    with pytest.raises(ValueError, match=f'Move it back with model.to\\("{known_as(end)}"\\)'):
        train(model, optimizer, [2])
    model.to(end)
    train(model, optimizer, [2])
    train(settled, twin, [1, 2])
    assert_same(everything(model, optimizer, end), everything(settled, twin, end))


@pytest.mark.card
def test_a_step_inside_auto_cast_is_the_same_and_leaves_amp_on():
    runs = [(model, make_muon(model)) for model in (make_model(), make_model())]
    train(*runs[0], [1])
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        train(*runs[1], [1])
        assert paddle.matmul(paddle.ones([2, 2]), paddle.ones([2, 2])).dtype == paddle.bfloat16
    assert_same(*(everything(*each, CARD) for each in runs))


@pytest.mark.card
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("master_grad", [False, True])
def test_the_amp_recipe_matches_the_reference(dtype, master_grad):
    layer = nn.Linear(12, 20, bias_attr=False)
    optimizer = Muon(0.05, layer.parameters(), muon_exclude_patterns=[])
    paddle.amp.decorate(layer, optimizer, level="O2", dtype=dtype, master_grad=master_grad)
    reference, scaler = MuonReference(values(layer.weight)), make_scaler(4.0) if dtype == "float16" else None
    for seed in range(3):
        grad = np.round(8 * randn(12, 20, seed=seed)) / 8
        with paddle.amp.auto_cast(level="O2", dtype=dtype):
            loss = (layer(paddle.eye(12)) * paddle.to_tensor(grad)).sum()
        (scaler.scale(loss) if scaler else loss).backward()
        before = reference.weight.copy()
        scaler.minimize(optimizer, loss) if scaler else optimizer.step()
        optimizer.clear_grad()
        assert relative_error(tensors_of(optimizer)["param_0.w_0"] - before, reference.step(grad, 0.05)) < 1e-3
    assert layer.weight.dtype == getattr(paddle, dtype)


@pytest.mark.card
@pytest.mark.default_products
@pytest.mark.parametrize("name", CASES)
def test_every_layout_matches_the_reference_with_the_cards_own_products(name):
    model, options = CASES[name].build()
    optimizer, reference = Muon(0.05, **options), MuonReference(values(model.weight), CASES[name].blocks)
    for seed in range(2):
        grad = randn(*CASES[name].shape, seed=seed)
        assert relative_error(step(optimizer, [model.weight], [grad])[0], reference.step(grad, 0.05)) < 3e-2


_ASK_THE_DEVICE = """
import paddle, paddle_muon
from paddle_muon.core.device import Device
from simulated_device.counters import counted
layer = paddle.nn.Linear(16, 64)
optimizer = paddle_muon.Muon(0.1, layer.parameters(), muon_exclude_patterns=[], offload="host", on_nonfinite="ignore")
layer(paddle.eye(16)).square().sum().backward()
optimizer.step()
with counted() as counts:
    optimizer.step()
print(paddle.get_device(), *Device.default().product_dtypes, counts["kernels.baddbmm"] > 0, counts["syncs"])
"""


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "lacks", "answer"),
    [
        ("iluvatar_gpu", "", "iluvatar_gpu:0 float16 float32 bfloat16 True 0"),
        ("gpu_like", "baddbmm,matmul:bfloat16,sgd,momentum", "gpu_like:0 float16 float32 False 0"),
        ("npu", "matmul:float16,matmul:bfloat16", "npu:0 float32 True 0"),
    ],
)
def test_a_device_is_used_for_what_it_can_do_whatever_its_name(name, lacks, answer):
    settings = {"SIMULATED_DEVICE_NAME": name, "SIMULATED_DEVICE_LACKS": lacks, "PYTHONPATH": os.pathsep.join(sys.path)}
    settings["SIMULATED_DEVICE_POSE"] = "plug-in"
    result = subprocess.run(
        [sys.executable, "-c", _ASK_THE_DEVICE], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.stdout.strip() == answer, result.stderr


@pytest.mark.card
def test_half_precision_is_not_used_where_its_sums_are_not_kept_in_fp32():
    def summed_in_half(x, y, transpose_y):
        return paddle.to_tensor(np.cumsum(x.numpy()[0] ** 2, dtype=np.float16)[-1:])

    real = paddle.matmul
    with mock.patch(
        "paddle.matmul", lambda x, y, **k: (summed_in_half if x.dtype == paddle.float16 else real)(x, y, **k)
    ):
        assert Device(CARD, Device.default().place).product_dtypes[0] == "float32"


@pytest.mark.parametrize("preset", STEPS)
@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.card)])
def test_a_device_without_baddbmm_gets_the_same_results(preset, method, dtype):
    x, options = inputs((64, 256)), {"ns_coeff_type": preset, "ns_method": method, "ns_matmul_dtype": dtype}
    want = run(x, backend="paddle", **options)
    with mock.patch.object(Device, "has_kernel", lambda *_: False), mock.patch("paddle.baddbmm", None):
        got = run(x, backend="paddle", **options)
    assert relative_error(got[0], want[0]) < (1e-4 if dtype == "float32" else 1e-2)
    assert (np.linalg.norm(got, 2, (1, 2)) < 1.3).all()


@pytest.mark.parametrize("given_float32", ["raises", "misreads"])
def test_adamw_gets_a_float64_rate_where_paddle_wants_one(given_float32, backend, monkeypatch):
    kernel, kernels_dtype = paddle._C_ops.adamw_, Device.default().adamw_rate_dtype

    def later_paddle(weight, grad, rate, *rest):
        if rate.dtype != paddle.float64 and given_float32 == "raises":
            raise ValueError("The type of data we are trying to retrieve (float64) does not match")
        return kernel(weight, grad, rate.astype(kernels_dtype) * float(rate.dtype == paddle.float64), *rest)

    monkeypatch.setattr(paddle._C_ops, "adamw_", later_paddle)
    monkeypatch.setattr("paddle_muon.core.device._DEVICES", {})
    bias = parameter(randn(7))
    (change,) = step(Muon(0.1, [bias], backend=backend), [bias], [randn(7, seed=1)])
    assert relative_error(change, AdamWReference(randn(7)).step(randn(7, seed=1), 0.1)) < 1e-5


def test_a_broken_adamw_kernel_is_found_when_the_optimizer_is_built(monkeypatch):
    monkeypatch.setattr(paddle._C_ops, "adamw_", lambda *_: None)
    monkeypatch.setattr("paddle_muon.core.device._DEVICES", {})
    with pytest.raises(RuntimeError, match="AdamW kernel does not work on"):
        make_muon(make_model())


@pytest.mark.skipif(not hasattr(core, "set_cublas_switch"), reason="This build of Paddle has no TF32 switch.")
def test_tf32_is_off_for_the_products_and_on_again_afterwards(monkeypatch):
    seen, matmul, before = set(), paddle.matmul, core.get_cublas_switch()
    monkeypatch.setattr(paddle, "matmul", lambda *a, **k: seen.add(core.get_cublas_switch()) or matmul(*a, **k))
    core.set_cublas_switch(True)
    try:
        model = make_model()
        train(model, make_muon(model, backend="paddle"), [1])
        orthogonalize(paddle.ones([4, 4]), backend="paddle")
        assert core.get_cublas_switch()
    finally:
        core.set_cublas_switch(before)
    assert seen == {False}


_ARITHMETIC = [f"__{prefix}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for prefix in ("", "r")]
_ARITHMETIC += ["add_", "scale_", "multiply_", "divide_", "astype", "abs", "clip", "sum", "max", "__ge__", "isfinite"]


@pytest.mark.parametrize("options", [{}, {"normuon_beta": 0.9, "weight_decay_mode": "cautious"}, {"ns_method": "mud"}])
def test_no_arithmetic_is_done_on_a_strided_view(options, monkeypatch):
    """Some of Paddle 3.3.1's GPU kernels are wrong there."""

    def checked(method):
        def call(*arguments, **named):
            assert all(x.is_contiguous() for x in arguments if isinstance(x, paddle.Tensor))
            return method(*arguments, **named)

        return call

    for name in _ARITHMETIC:
        monkeypatch.setattr(paddle.Tensor, name, checked(getattr(paddle.Tensor, name)))
    for case in (case for name, case in CASES.items() if "normuon_beta" not in options or "callback" not in name):
        model, declared = case.build()
        set_grad(model.weight, randn(*case.shape))
        Muon(0.05, backend="paddle", **declared, **options).step()
    weight = parameter(randn(4, 6))
    weight.main_grad = paddle.to_tensor(randn(6, 4)).astype("bfloat16").T
    Muon(0.05, [weight], backend="paddle", muon_exclude_patterns=[], **options).step()
    orthogonalize(weight.main_grad, backend="paddle")
    assert not weight.main_grad.is_contiguous()


@pytest.mark.card
def test_a_cards_memory_is_never_taken_for_the_hosts():
    with pytest.raises(ValueError, match="host memory"):
        memory.to_numpy(paddle.ones([2]))


@pytest.mark.simulated
def test_a_split_concat_func_is_called_on_its_parameters_device():
    with default_device(OTHER_CARD):
        weight, order = parameter(randn(4, 3)), paddle.to_tensor([2, 1, 0])
    info = MuonParamInfo(split_concat_func=lambda x, f: f(x.index_select(order, 1)).index_select(order, 1))
    optimizer = Muon(0.05, [weight], muon_param_info_map={weight.name: info}, ns_matmul_dtype="float32")
    weight.main_grad = paddle.to_tensor(randn(4, 3, seed=1))
    optimizer.step()
    assert (
        relative_error(weight.numpy() - randn(4, 3), MuonReference(randn(4, 3)).step(randn(4, 3, seed=1), 0.05)) < 1e-4
    )


def test_the_optimizer_may_be_built_before_lazy_parameters_have_memory():
    with paddle.LazyGuard():
        layer = nn.Linear(4, 4, bias_attr=False)
    optimizer = Muon(0.05, model=layer, muon_param_info_map={"weight": MuonParamInfo(use_hyperball=True)})
    layer.weight.initialize()
    reference = MuonReference(values(layer.weight), hyperball=True)
    assert relative_error(step(optimizer, [layer.weight], [randn(4, 4)])[0], reference.step(randn(4, 4), 0.05)) < 1e-4
