"""The order of a step: what counts as a gradient, the finite check, clipping, and Paddle's wrappers."""

import re

import numpy as np
import paddle
import pytest
from helpers import (
    I4,
    IDENTITY_GAIN,
    assert_same,
    make_scaler,
    noticed,
    parameter,
    randn,
    set_grad,
    step,
    tensors_of,
    unit_muon,
    values,
)
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from reference import MuonReference, relative_error

from paddle_muon import Muon

SHAPES = [(4, 6), (5,)]


def pair(**options):
    params = [parameter(randn(*shape)) for shape in SHAPES]
    return params, unit_muon(params, 0.1, weight_decay=0.1, **options)


def grads(seed):
    return [randn(*shape, seed=seed) for shape in SHAPES]


def everything(params, optimizer):
    header = re.sub(r'"skipped_steps": \d+', "", optimizer.state_dict()["muon_state"])
    return {**tensors_of(optimizer), "header": header, **{i: values(p) for i, p in enumerate(params)}}


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_a_nonfinite_step_leaves_no_trace(bad, policy, backend):
    (params, optimizer), (clean_params, clean) = pair(backend=backend, on_nonfinite=policy), pair(backend=backend)
    for seed in (1, 2):
        step(clean, clean_params, grads(seed))
        step(optimizer, params, grads(seed))
        notice = noticed(params[1].name) if policy == "skip" else pytest.raises(FloatingPointError)
        with notice:
            step(optimizer, params, [randn(4, 6), np.array([0, 0, bad, 0, 0])])
    assert_same(everything(params, optimizer), everything(clean_params, clean))


def test_ignore_makes_no_check(backend):
    params, optimizer = pair(backend=backend, on_nonfinite="ignore")
    changes = step(optimizer, params, [randn(4, 6), np.full(5, np.nan)])
    assert np.isnan(changes[1]).all()
    assert np.abs(changes[0]).max() > 0.01


@pytest.mark.card
@pytest.mark.parametrize("policy", ["skip", "raise", "ignore"])
@pytest.mark.parametrize("through", ["step", "minimize"])
def test_a_scaler_unscales_once_and_its_overflow_skips_quietly(policy, through, backend):
    (params, optimizer), (clean_params, clean) = pair(backend=backend, on_nonfinite=policy), pair(backend=backend)
    scaler = make_scaler(1024.0)
    for factor in (1.0, np.inf, 1.0):
        loss = sum((param * paddle.to_tensor(grad * np.float32(factor))).sum() for param, grad in zip(params, grads(1)))
        scaled = scaler.scale(loss)
        scaled.backward()
        if through == "step":
            scaler.step(optimizer)
            scaler.update()
        else:
            scaler.minimize(optimizer, scaled)
        optimizer.clear_grad()
    for _ in range(2):
        step(clean, clean_params, grads(1))
    assert_same(everything(params, optimizer), everything(clean_params, clean))
    assert scaler._scale.item() == 512


@pytest.mark.card
def test_a_plain_scaler_with_main_grad_is_refused():
    layer = MixPrecisionLayer(nn.Linear(4, 4))
    optimizer, scaler = Muon(model=layer), make_scaler()
    scaler.scale(layer(paddle.ones([1, 4])).sum()).backward()
    with pytest.raises(ValueError, match="distributed_scaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize(("norm", "factor"), [(0.5, 1), (4.0, 0.25), (1e25, 1e-25)])
def test_one_global_norm_covers_all_groups_and_comes_before_momentum(norm, factor, backend):
    params = [parameter(randn(*shape)) for shape in SHAPES]
    optimizer = unit_muon([{"params": [p]} for p in params], grad_clip=nn.ClipGradByGlobalNorm(1.0), backend=backend)
    given = [grad * (norm / np.linalg.norm(np.concatenate([g.ravel() for g in grads(1)]))) for grad in grads(1)]
    reference = MuonReference(values(params[0]), decay=0, version=1, factor=1)
    reference.step(given[0] * factor, 1)
    for param, grad in zip(params, given):
        set_grad(param, grad)
    optimizer.step()
    state = tensors_of(optimizer)
    assert relative_error(state["param_0.moment1_0"], reference.moment) < 1e-5
    assert relative_error(state["param_1.moment1_0"], 0.1 * factor * given[1]) < 1e-5
    np.testing.assert_array_equal(values(params[0].grad), given[0].astype(np.float32))


def test_a_custom_clip_is_called(backend):
    class Halve(nn.ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            return [(param, grad * 0.5) for param, grad in pairs]

    params, optimizer = pair(backend=backend, grad_clip=Halve(1e-3))
    step(optimizer, params, grads(1))
    assert relative_error(tensors_of(optimizer)["param_0.moment1_0"], 0.025 * grads(1)[0]) < 1e-6


def test_each_vector_keeps_its_own_settings(backend):
    matrix, plain, undecayed, slow = parameter(I4), *(parameter(np.ones(3)) for _ in range(3))
    slow.optimize_attr["learning_rate"] = 0.5
    params = [matrix, plain, undecayed, slow]
    optimizer = unit_muon(params, 0.1, weight_decay=0.1, backend=backend, apply_decay_param_fun=undecayed.name.__ne__)
    step(optimizer, params, [None, *np.zeros((3, 3))])
    np.testing.assert_allclose([values(p)[0] for p in params[1:]], [0.99, 1, 0.995], rtol=1e-6)


def test_groups_set_rate_decay_momentum_and_rule(backend):
    a, b, c = (parameter(randn(6, 4)) for _ in range(3))
    groups = [
        {"params": [a], "learning_rate": 0.5, "weight_decay": 0.3, "momentum": 0.5},
        {"params": b},
        {"params": [c], "use_muon": False},
    ]
    optimizer = Muon(0.1, groups, backend=backend)
    references = [MuonReference(values(a), decay=0.3, momentum=0.5), MuonReference(values(b))]
    for seed in (1, 2):
        grad = randn(6, 4, seed=seed)
        changes = step(optimizer, [a, b, c], [grad] * 3)
        for change, reference, lr in zip(changes, references, (0.05, 0.1)):
            assert relative_error(change, reference.step(grad, lr)) < 1e-4
    assert "param_2.moment2_0" in optimizer.state_dict()
    assert a.regularizer is None


def test_a_schedule_reaches_both_rules(backend):
    params = [parameter(0 * I4), parameter(np.zeros(4))]
    schedule = paddle.optimizer.lr.ExponentialDecay(1.0, 0.5)
    optimizer = unit_muon(params, schedule, adam_lr_ratio=0.005, backend=backend)
    for lr in (1.0, 0.5):
        matrix, vector = step(optimizer, params, [I4, np.ones(4)])
        np.testing.assert_allclose([-matrix[0, 0], -vector[0]], [lr * IDENTITY_GAIN, lr * 0.005], rtol=1e-4)
        schedule.step()


def test_a_missing_gradient_leaves_the_weight_alone_but_zeros_count(backend):
    weights = [parameter(I4) for _ in range(3)]
    optimizer = unit_muon(weights, 0.1, weight_decay=0.1, momentum=0, backend=backend)
    set_grad(weights[0], I4)
    set_grad(weights[2], I4)
    optimizer.clear_grad()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
    optimizer.step()
    np.testing.assert_allclose([values(w)[0, 0] for w in weights], [0.99, 1, 0.99], rtol=1e-6)


def test_frozen_weights_have_no_state_until_they_thaw(backend):
    params, _ = pair()
    params[0].stop_gradient = True
    optimizer = unit_muon(params, backend=backend)
    step(optimizer, params, [None, np.ones(5)])
    assert not any(key.startswith("param_0") for key in optimizer.state_dict())
    params[0].stop_gradient = False
    changes = step(optimizer, params, [np.eye(4, 6), np.ones(5)])
    np.testing.assert_allclose(-changes[0], 1.5**0.5 * IDENTITY_GAIN * np.eye(4, 6), atol=1e-4)
    np.testing.assert_allclose(tensors_of(optimizer)["param_1.moment1_0"], 0.19, rtol=1e-5)


@pytest.mark.parametrize("way", ["step", "minimize", "main_grad", "mixed", "mixed groups", "auto_cast", "pairs"])
def test_every_way_of_stepping_runs_muon(way, backend):
    layer = nn.Linear(4, 4)
    model = MixPrecisionLayer(layer, "bfloat16") if way.startswith(("main", "mixed")) else layer
    params = [{"params": [p]} for p in layer.parameters()] if way == "mixed groups" else None
    optimizer = unit_muon(params, model=model, backend=backend)
    optimizer = MixPrecisionOptimizer(optimizer) if way.startswith("mixed") else optimizer
    before = values(layer.weight)
    loss = (model(paddle.eye(4)) * paddle.eye(4) * 3).sum()
    loss.backward()
    with paddle.amp.auto_cast(enable=way == "auto_cast", dtype="bfloat16"):
        if way == "pairs":
            optimizer.apply_gradients([(layer.weight, layer.weight.grad)])
        else:
            optimizer.minimize(loss) if way == "minimize" else optimizer.step()
    np.testing.assert_allclose(before - values(layer.weight), IDENTITY_GAIN * I4, atol=2e-5)
    optimizer.clear_grad()
    assert not values(getattr(layer.weight, "main_grad", layer.weight.grad)).any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("main_grad", [True, False])
def test_small_updates_add_up_in_the_master_weight(dtype, main_grad, backend):
    params = [parameter(np.ones((4, 4)), dtype), parameter(np.ones(4), dtype)]
    for param in params if main_grad else ():
        param.main_grad = None
    optimizer = unit_muon(params, 1e-4, muon_extra_scale_factor=1 / IDENTITY_GAIN, backend=backend)
    for _ in range(100):
        step(optimizer, params, [I4, np.ones(4)])
    for number, param in enumerate(params):
        master = optimizer.state_dict()[f"param_{number}.w_0"]
        assert (param.dtype, master.dtype) == (getattr(paddle, dtype), paddle.float32)
        assert values(master).flat[0] == pytest.approx(0.99, abs=1e-5)
        np.testing.assert_array_equal(values(param), values(master.astype(dtype)))


def test_without_multi_precision_there_is_no_master(backend):
    weight = parameter(0 * I4, "bfloat16")
    optimizer = unit_muon([weight], multi_precision=False, backend=backend)
    (change,) = step(optimizer, [weight], [I4])
    np.testing.assert_allclose(-change, IDENTITY_GAIN * I4, atol=4e-3)
    assert list(tensors_of(optimizer)) == ["param_0.moment1_0"]


def test_state_comes_from_the_weights_as_they_are_at_the_first_step(backend):
    layer = nn.Linear(4, 4, bias_attr=False)
    optimizer = unit_muon(None, model=layer, backend=backend)
    optimizer.state_dict()
    layer.to(dtype="bfloat16")
    optimizer.state_dict()
    layer.weight.set_value(paddle.full([4, 4], 2.0).astype("bfloat16"))
    step(optimizer, [layer.weight], [I4])
    np.testing.assert_allclose(tensors_of(optimizer)["weight.w_0"], 2 - IDENTITY_GAIN * I4, atol=2e-5)
    layer.to(dtype="float32")
    with pytest.raises(RuntimeError, match="weight was bfloat16"):
        optimizer.step()


@pytest.mark.card
def test_a_plain_scaler_with_main_grad_is_refused_when_it_unscales_by_hand_and_left_alone_for_adamw():
    layer = MixPrecisionLayer(nn.Linear(4, 4))
    optimizer, scaler = Muon(model=layer), make_scaler()
    scaler.scale(layer(paddle.ones([1, 4])).sum()).backward()
    with pytest.raises(ValueError, match="distributed_scaler"):
        scaler.unscale_(MixPrecisionOptimizer(optimizer))
    scaler.unscale_(paddle.optimizer.AdamW(parameters=layer.parameters()))
