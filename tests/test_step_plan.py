"""The cached plan of a step: what it batches, what it leaves behind, and that it never goes stale."""

import gc
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import live_objects, parameter, randn, set_grad, step, tensors_of, values
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from reference import AdamWReference, MuonReference, relative_error
from simulated_device.counters import counted
from step_modules import STEP_MODULES, modules_crossed

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKClip, QKVInfo
from paddle_muon.backends.blas import BlasBackend
from paddle_muon.backends.paddle_ops import PaddleBackend
from paddle_muon.rules.muon import MuonRule

CLIPS = {
    "none": None,
    "global": nn.ClipGradByGlobalNorm(1.0),
    "tensor": nn.ClipGradByNorm(1.0),
    "value": nn.ClipGradByValue(0.5),
}
VARIANTS = {
    "plain": ({}, {}),
    "normuon": ({"normuon_beta": 0.9}, {"normuon_beta": 0.9}),
    "cautious": ({"weight_decay_mode": "cautious"}, {"cautious": True}),
    "hyperball": ({}, {"hyperball": True}),
}


def clipped(grads, clip, wanted):
    present = [grad.astype(np.float64) for grad, want in zip(grads, wanted) if want and grad is not None]
    total = np.sqrt(sum((grad**2).sum() for grad in present))
    ways = {
        "none": lambda grad: grad,
        "global": lambda grad: grad / max(total, 1),
        "tensor": lambda grad: grad / max(np.linalg.norm(grad), 1),
        "value": lambda grad: grad.clip(-0.5, 0.5),
    }
    return [ways[clip](grad) if want and grad is not None else grad for grad, want in zip(grads, wanted)]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("clip", CLIPS)
@settings(max_examples=4)
@given(data=st.data())
def test_each_tensor_of_a_batch_keeps_its_own_settings_as_they_change(clip, variant, backend, data):
    shapes, (ours, theirs) = [(3, 6, 10)] * 2 + [(6, 10)] * 4 + [(7,)] * 3, VARIANTS[variant]
    params = [parameter(randn(*shape, seed=i)) for i, shape in enumerate(shapes)]
    groups, ratios = [{"params": [param]} for param in params], {}
    info = {"use_hyperball": variant == "hyperball"}
    declared = {p.name: MuonParamInfo(layout=FFNInfo(order="interleaved"), **info) for p in params[:6]}
    optimizer = Muon(
        0.05,
        groups,
        lr_ratio=lambda param: ratios[param.name],
        grad_clip=CLIPS[clip],
        muon_param_info_map=declared,
        muon_max_group_bytes=data.draw(st.sampled_from([500, 1 << 20])),
        backend=backend,
        **ours,
    )
    references = []
    for param in params[:6]:
        at = np.arange(param.size).reshape(-1, 6, 10)
        references.append(MuonReference(values(param), [e[:, i::2] for e in at for i in range(2)], **theirs))
    references += [AdamWReference(values(param), cautious=variant == "cautious") for param in params[6:]]
    for seed in range(3):
        grads = []
        for i, (param, group, reference) in enumerate(zip(params, optimizer._param_groups, references)):
            ratios[param.name] = data.draw(st.sampled_from([1.0, 0.3]))
            group["weight_decay"] = reference.decay = data.draw(st.sampled_from([0.5, 0.0]))
            group["momentum"] = reference.momentum = data.draw(st.sampled_from([0.95, 0.6]))
            param.need_clip = data.draw(st.sampled_from([True, True, False]))
            grads.append(data.draw(st.sampled_from([i + 1.0, 0.01, None])))
        grads = [
            size and size * randn(*p.shape, seed=20 + 10 * seed + i) for i, (size, p) in enumerate(zip(grads, params))
        ]
        changes = step(optimizer, params, grads)
        wanted = clipped(grads, clip, [param.need_clip for param in params])
        for param, change, grad, reference in zip(params, changes, wanted, references):
            if grad is None:
                assert not change.any()
            else:
                assert relative_error(change, reference.step(grad, 0.05 * ratios[param.name])) < 2e-3


def test_hyperparameters_and_missing_gradients_add_no_products(backend, monkeypatch):
    kind, calls = {"paddle": PaddleBackend, "blas": BlasBackend}[backend], []
    for name in ("gram", "symmetric", "apply"):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *arguments, real=real: calls.append(1) or real(*arguments))

    def products(varied):
        params = [parameter(randn(8, 24, seed=i)) for i in range(48)]
        ratios = {param.name: 1 / (1 + i) for i, param in enumerate(params)}
        groups = [{"params": [p], "weight_decay": i / 100, "momentum": i / 50} for i, p in enumerate(params)]
        options = {"lr_ratio": lambda param: ratios[param.name], "grad_clip": CLIPS["tensor"]} if varied else {}
        optimizer = Muon(0.01, groups if varied else params, muon_exclude_patterns=[], backend=backend, **options)
        calls.clear()
        step(optimizer, params, [None if varied and i % 5 == 1 else randn(8, 24) for i in range(48)])
        return len(calls)

    assert 0 < products(varied=True) == products(varied=False) <= 18


@pytest.mark.parametrize("set_to_zero", [True, False])
@pytest.mark.parametrize("clip", ["global", "tensor"])
@pytest.mark.parametrize("offload", [None, "disk", pytest.param("host", marks=pytest.mark.card)])
def test_steps_leave_no_objects_behind(offload, clip, set_to_zero, backend, tmp_path):
    model = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 8).to(dtype="bfloat16"))
    declared = {"0.weight": QKVInfo(2, order="grouped"), "1.bias": MuonParamInfo(False, use_hyperball=True)}
    model[1].bias.set_value(randn(8))
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None, "backend": backend}
    ratios = {param.name: 1 / (1 + i) for i, param in enumerate(model.parameters())}
    optimizer = Muon(
        model=model,
        muon_param_info_map=declared,
        grad_clip=CLIPS[clip],
        normuon_beta=0.9,
        lr_ratio=lambda param: ratios[param.name],
        **options,
    )
    report, logits = QKClip(optimizer).watch(model[0].weight), paddle.to_tensor([500.0, 1.0])

    def train(steps):
        for number in range(steps):
            sum(param.astype("float32").sum() for param in model.parameters()[number % 2 :]).backward()
            report(logits)
            optimizer.step()
            optimizer.clear_grad(set_to_zero)
        return live_objects()

    before = train(4)
    assert train(20) - before < 10


def many_tiny(dtype="float32"):
    model = nn.LayerList([nn.Linear(4, 6) for _ in range(12)])
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number))
    return model.to(dtype=dtype)


@pytest.mark.parametrize(
    "event", ["nothing", "set_state_dict", "cast and back", "freeze", "free gradients", "new memory"]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_joining_tiny_weights_gives_each_its_own_update_whatever_the_script_does(event, dtype, backend):
    def train(**options):
        model = many_tiny(dtype)
        optimizer = Muon(0.05, model=model, backend=backend, ns_matmul_dtype="float32", **options)
        for seed in range(3):
            sum((param.astype("float32") * (seed + 1)).sin().sum() for param in model.parameters()).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=event != "free gradients")
            if event == "set_state_dict":
                model.set_state_dict(many_tiny(dtype).state_dict())
                optimizer.set_state_dict(optimizer.state_dict())
            elif event == "cast and back":
                model.to(dtype="float64").to(dtype=dtype)
            elif event == "freeze":
                model[7].weight.stop_gradient = seed == 0
            elif event == "new memory":
                model[7].weight.detach().clone()._share_buffer_to(model[7].weight)
        return tensors_of(optimizer) | dict(enumerate(map(values, model.parameters())))

    got, want = train(), train(muon_max_group_bytes=4 * 24)
    assert got.keys() == want.keys()
    for key in want:
        assert relative_error(got[key], want[key]) < (1e-5 if dtype == "float32" else 1e-2), key


def test_weights_in_someone_elses_buffer_stay_there():
    model, buffer = many_tiny(), paddle.zeros([12 * 32])
    for number, layer in enumerate(model):
        buffer._slice(32 * number, 32 * number + 24)._share_buffer_to(layer.weight)
        set_grad(layer.weight, randn(4, 6))
    Muon(0.05, model=model).step()
    np.testing.assert_array_equal(
        values(buffer).reshape(12, 32)[:, :24].ravel(), np.ravel([values(x.weight) for x in model])
    )
    assert values(buffer).reshape(12, 32)[:, :24].all()
    assert not values(buffer).reshape(12, 32)[:, 24:].any()


@pytest.mark.simulated
def test_a_tiny_tensor_adds_one_launch_for_the_copy_to_its_own_memory():
    launches = []
    for count in (150, 600):
        params = [parameter(randn(4, 4)) for _ in range(count)]
        for param in params:
            set_grad(param, randn(4, 4))
        optimizer = Muon(0.01, params, muon_exclude_patterns=[], grad_clip=CLIPS["global"])
        optimizer.step()
        with counted() as counts:
            optimizer.step()
        launches.append(counts.launches)
    assert launches[0] - 150 == launches[1] - 600 < 100


@pytest.mark.card
def test_the_plan_keeps_no_weight_or_gradient_alive():
    layer = nn.Linear(512, 512, bias_attr=False)
    optimizer = Muon(model=layer, ns_steps=1)
    step(optimizer, [layer.weight], [randn(512, 512)])
    gc.collect()
    before = paddle.device.memory_allocated()
    layer.to("cpu")
    assert before - paddle.device.memory_allocated() >= 4 * 512 * 512


def test_a_step_crosses_few_modules_and_reuses_its_plan():
    weight = parameter(randn(8, 8))
    optimizer = Muon(0.01, [weight], muon_exclude_patterns=[], grad_clip=CLIPS["global"], backend="paddle")
    set_grad(weight, randn(8, 8))
    optimizer.step()
    with mock.patch.object(MuonRule, "jobs") as cut_again:
        assert modules_crossed(optimizer.step) == STEP_MODULES | {"distributed/distributor.py"}
    cut_again.assert_not_called()
