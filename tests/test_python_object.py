"""What scripts do to an AdamW as a plain Python object works on Muon, or raises."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, parameter, randn, set_grad, step, tensors_of, values
from paddle import nn
from reference import MuonReference, relative_error

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint


def train(model, optimizer, seeds):
    for seed in seeds:
        step(optimizer, model.parameters(), [randn(*param.shape, seed=seed) for param in model.parameters()])
    return {**tensors_of(optimizer), **dict(enumerate(map(values, model.parameters())))}


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("offload", [None, "disk", pytest.param("host", marks=pytest.mark.card)])
@pytest.mark.measured
def test_a_deep_copy_of_model_and_optimizer_goes_on_alike_and_apart(offload, steps_before, backend, tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6).to(dtype="bfloat16"))
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None, "backend": backend}
    optimizer = Muon(paddle.optimizer.lr.ExponentialDecay(0.1, 0.5), model=model, normuon_beta=0.9, **options)
    train(model, optimizer, range(steps_before))
    other_model, other = copy.deepcopy((model, optimizer))
    before = train(other_model, other, [])
    want = train(model, optimizer, [5, 6])
    assert_same(train(other_model, other, []), before)
    assert_same(train(other_model, other, [5, 6]), want)


EDITS = {
    "_weight_decay": 0.5,
    "_beta1": 0.5,
    "_beta2": 0.6,
    "_epsilon": 0.3,
    "_learning_rate": 0.02,
    "_lr_ratio": lambda param: 0.25,
    "_apply_decay_param_fun": lambda name: False,
    "_grad_clip": nn.ClipGradByValue(0.1),
}


@pytest.mark.parametrize("at_step", [0, 2])
@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("wrap", [lambda muon: muon, MuonShardingOptimizer], ids=["bare", "sharder"])
def test_setting_an_attribute_does_what_it_does_on_adamw(name, at_step, wrap):
    ours, theirs = parameter(randn(7)), parameter(randn(7))
    muon = wrap(Muon(0.1, [ours], weight_decay=0.1))
    adamw = paddle.optimizer.AdamW(0.1, 0.9, 0.95, 1e-8, [theirs], 0.1)
    for number in range(4):
        for optimizer, param in ((muon, ours), (adamw, theirs)):
            if number == at_step:
                optimizer.set_lr(EDITS[name]) if name == "_learning_rate" else setattr(optimizer, name, EDITS[name])
            step(optimizer, [param], [randn(7, seed=number)])
    assert getattr(muon, name) == EDITS[name]
    if name != "_lr_ratio":  # Paddle's CPU kernel ignores it.
        assert relative_error(values(ours) - randn(7), values(theirs) - randn(7)) < 1e-4


def test_a_new_lr_ratio_and_momentum_reach_the_matrices():
    weight = parameter(randn(4, 6))
    optimizer, reference = Muon(0.1, [weight], muon_exclude_patterns=[]), MuonReference(randn(4, 6))
    step(optimizer, [weight], [randn(4, 6, seed=1)])
    reference.step(randn(4, 6, seed=1), 0.1)
    optimizer._lr_ratio, optimizer._momentum, reference.momentum = lambda _: 0.25, 0.5, 0.5
    (change,) = step(optimizer, [weight], [randn(4, 6, seed=2)])
    assert relative_error(change, reference.step(randn(4, 6, seed=2), 0.025)) < 1e-4


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("wrap", [lambda muon: muon, MuonShardingOptimizer], ids=["bare", "sharder"])
def test_a_group_added_later_is_routed_stepped_and_saved(grouped, wrap):
    def build():
        model = nn.Sequential(nn.Linear(4, 6), nn.Embedding(5, 6), nn.Linear(6, 6))
        model.set_state_dict({name: randn(*p.shape) for name, p in model.named_parameters()})
        first, later = model[0].parameters(), [*model[1].parameters(), *model[2].parameters()]
        return model, first, {"params": later, "learning_rate": 0.5}

    (model, first, later), (twin, twins_first, twins_later) = build(), build()
    optimizer = wrap(Muon(0.1, [{"params": first}] if grouped else first, model=model))
    whole = Muon(0.1, [{"params": twins_first}, twins_later], model=twin)
    for each, params in ((optimizer, first), (whole, twins_first)):
        step(each, params, [randn(*param.shape) for param in params])
    optimizer._add_param_group(later)
    assert_same(train(model, optimizer, [1, 2]), train(twin, whole, [1, 2]))
    assert [len(group["params"]) for group in optimizer._param_groups] == [2, 3]
    with pytest.raises(ValueError, match="listed twice"):
        optimizer._add_param_group({"params": first})
    assert_same(train(model, optimizer, [3]), train(twin, whole, [3]))


@pytest.mark.parametrize("way", ["assign", "remove", "no_grad_set"])
def test_a_parameter_that_is_left_out_is_left_alone(way):
    params = [parameter(randn(4, 4)) for _ in range(2)]
    optimizer = Muon(0.1, params, muon_exclude_patterns=[])
    step(optimizer, params, [randn(4, 4)] * 2)
    before = [values(param) for param in params]
    for param in params:
        set_grad(param, randn(4, 4))
    if way == "assign":
        optimizer._parameter_list = params[:1]
    elif way == "remove":
        optimizer._parameter_list.pop()
    optimizer.minimize(None, no_grad_set={params[1].name} if way == "no_grad_set" else None)
    assert [(values(param) != old).any() for param, old in zip(params, before)] == [True, False]
    optimizer.clear_grad()
    assert values(params[1].grad).any() == (way != "no_grad_set")


REFUSED = {
    "a group's unknown key": lambda o: o._param_groups[0].update(lr=0.5),
    "a group's bad value": lambda o: o._param_groups[0].update(momentum=1.5),
    "a group's rule": lambda o: o._param_groups[0].update(use_muon=False),
    "appending to a group": lambda o: o._param_groups[0]["params"].append(parameter(randn(3))),
    "removing from a group": lambda o: o._param_groups[0]["params"].pop(),
    "appending a group": lambda o: o._param_groups.append({"params": [parameter(randn(3))]}),
    "emptying the groups": lambda o: o._param_groups.clear(),
    "appending a parameter": lambda o: o._parameter_list.append(parameter(randn(3))),
    "a bad beta": lambda o: setattr(o, "_beta1", 1.5),
    "a regularizer": lambda o: setattr(o, "regularization", paddle.regularizer.L2Decay(0.1)),
    "amsgrad": lambda o: setattr(o, "_amsgrad", True),
    "looping over the state": lambda o: list(o._accumulators.values()),
    "clearing the state": lambda o: o._accumulators.clear(),
    "replacing the state": lambda o: setattr(o, "_accumulators", {}),
    "looping over the masters": lambda o: list(o._master_weights.items()),
    "resizing a parameter": lambda o: (
        paddle.ones([2, 4], "bfloat16")._share_underline_tensor_to(o._parameter_list[1]) or o.step()
    ),
}


@pytest.mark.parametrize("edit", REFUSED)
def test_what_cannot_be_honoured_raises_before_anything_changes(edit):
    params = [parameter(randn(4, 4), "bfloat16") for _ in range(2)]
    optimizer = Muon(0.1, [{"params": params}], muon_exclude_patterns=[])
    step(optimizer, params, [randn(4, 4)] * 2)
    before = [values(param) for param in params]
    with pytest.raises((NotImplementedError, ValueError)):
        REFUSED[edit](optimizer)
        step(optimizer, params, [randn(4, 4)] * 2)
    np.testing.assert_array_equal(values(params[0]), before[0])


def test_a_sharded_optimizer_says_that_it_cannot_be_copied():
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(MuonShardingOptimizer(Muon(model=nn.Linear(4, 4))))


def test_a_groups_settings_can_be_read_and_scaled_and_it_may_hold_notes():
    weight = parameter(randn(4, 6))
    optimizer = Muon(0.1, [{"params": [weight]}], weight_decay=0.2, muon_exclude_patterns=[])
    for group in optimizer._param_groups:
        group["initial_lr"] = group["learning_rate"]
        group["weight_decay"] *= 2
    with noticed("'initial_lr', which Muon does not read"):
        (change,) = step(optimizer, [weight], [randn(4, 6, seed=1)])
    assert relative_error(change, MuonReference(randn(4, 6), decay=0.4).step(randn(4, 6, seed=1), 0.1)) < 1e-4
    assert not optimizer._master_weights


def test_a_checkpoint_keeps_the_state_of_a_parameter_that_is_left_out_for_now(tmp_path):
    layer = nn.Linear(4, 4)
    optimizer = Muon(0.1, model=layer)
    want = train(layer, optimizer, [1])
    optimizer._parameter_list = [layer.weight]
    save_checkpoint(tmp_path, layer, optimizer)
    load_checkpoint(tmp_path, layer, optimizer)
    optimizer._parameter_list = layer.parameters()
    assert_same(train(layer, optimizer, []), want)
