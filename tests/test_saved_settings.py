"""What a script changes in mid-run, and what it swaps in while it saves, as a resumed run finds it."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, randn, step, tensors_of, values
from paddle import nn
from paddle.regularizer import L2Decay

from paddle_muon import Muon, load_checkpoint, save_checkpoint

WAYS = ["checkpoint", "state dict"]


def build(rate=0.05, dtype="float32", **options):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 5))
    model.set_state_dict({name: randn(*param.shape) for name, param in model.named_parameters()})
    model.to(dtype=dtype)
    groups = [{"params": layer.parameters()} for layer in model]
    return model, Muon(rate, groups, model=model, grad_clip=nn.ClipGradByGlobalNorm(5.0), adam_epsilon=0.1, **options)


def train(run, steps):
    model, optimizer = run
    for number in steps:
        step(optimizer, model.parameters(), [randn(*param.shape, seed=number) for param in model.parameters()])
    return tensors_of(optimizer) | {name: values(param) for name, param in model.named_parameters()}


def resume(saved, fresh, way, path):
    if way == "checkpoint":
        save_checkpoint(path, *saved)
        load_checkpoint(path, *fresh)
    else:
        paddle.save(saved[1].state_dict(), str(path / "state"))
        fresh[0].set_state_dict(saved[0].state_dict())
        fresh[1].set_state_dict(paddle.load(str(path / "state")))
    return fresh


CHANGES = {
    "set_lr": lambda model, muon: muon.set_lr(0.01),
    "decay": lambda model, muon: setattr(muon, "_weight_decay", 0.5),
    "momentum": lambda model, muon: setattr(muon, "_momentum", 0.5),
    "beta2": lambda model, muon: setattr(muon, "_beta2", 0.5),
    "epsilon": lambda model, muon: setattr(muon, "_epsilon", 1.0),
    "group": lambda model, muon: muon._param_groups[1].update(learning_rate=0.1, beta1=0.3, weight_decay=0.4),
    "clip's norm": lambda model, muon: setattr(muon._grad_clip, "clip_norm", 0.1),
    "another clip": lambda model, muon: setattr(muon, "_grad_clip", nn.ClipGradByValue(0.1, -0.2)),
    "no clip": lambda model, muon: setattr(muon, "_grad_clip", None),
    "own rate": lambda model, muon: model[0].weight.optimize_attr.update(learning_rate=0.1),
    "need_clip": lambda model, muon: setattr(model[0].bias, "need_clip", False),
    "regularizer": lambda model, muon: setattr(model[0].weight, "regularizer", L2Decay(0.5)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_that_was_changed_in_mid_run_survives_two_resumes(change, way, tmp_path):
    run, unchanged = build(), build()
    train(run, [0])
    CHANGES[change](*run)
    resumed = resume(resume(run, build(), way, tmp_path), build(), way, tmp_path)
    want = train(run, [1, 2])
    assert_same(train(resumed, [1, 2]), want)
    assert any((want[key] != value).any() for key, value in train(unchanged, range(3)).items())


@pytest.mark.parametrize("way", WAYS)
def test_a_schedulers_numbers_are_saved_at_any_depth(way, tmp_path):
    def scheduled():
        inner = paddle.optimizer.lr.MultiStepDecay(0.05, [3, 9], 0.5)
        return build(paddle.optimizer.lr.LinearWarmup(inner, 2, 0.01, 0.05))

    def rates(schedule):
        return [schedule.step() or schedule() for _ in range(8)]

    run = scheduled()
    schedule = run[1]._learning_rate
    schedule.warmup_steps = 3
    vars(schedule.learning_rate).update(base_lr=0.3, gamma=0.1, milestones=[1, 4])
    assert rates(resume(run, scheduled(), way, tmp_path)[1]._learning_rate) == rates(schedule)


@pytest.mark.parametrize("way", WAYS)
def test_a_groups_setting_follows_its_parameters(way, tmp_path):
    run, (model, _) = build(), build()
    run[1]._param_groups[0]["learning_rate"] = 0.01
    reordered = Muon(0.05, [{"params": layer.parameters()} for layer in (model[1], model[0])], model=model)
    resume(run, (model, reordered), way, tmp_path)
    assert [group["learning_rate"] for group in reordered._param_groups] == [1.0, 0.01]


@pytest.mark.parametrize("way", WAYS)
def test_a_run_that_is_built_with_a_new_value_keeps_it(way, tmp_path):
    run = build()
    assert resume(run, build(0.2), way, tmp_path)[1].get_lr() == 0.2
    run[1].set_lr(0.01)
    with noticed("had changed learning_rate from 0.05 to 0.01"):
        assert resume(run, build(0.2), way, tmp_path)[1].get_lr() == 0.2
    fresh = build()
    fresh[1].set_lr(0.3)
    with noticed("keeps 0.3"):
        assert resume(run, fresh, way, tmp_path)[1].get_lr() == 0.3


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_cannot_be_saved_is_named(way, tmp_path):
    run = build()
    run[1]._momentum = lambda step: 0.5
    with noticed("had set momentum to a function"):
        resume(run, build(), way, tmp_path)


SMALL = {"plain": {}, "compact": {"compact_master": True}, "offloaded": {"offload": "disk"}}


def half_precision(kind, tmp_path):
    return build(1e-3, "bfloat16", **SMALL[kind], offload_dir=tmp_path if kind == "offloaded" else None)


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("save", ["state_dict", "save_checkpoint", "sharded_state_dict"])
def test_saving_while_an_average_is_swapped_in_changes_nothing(kind, save, tmp_path):
    if save == "sharded_state_dict" and (kind == "compact" or not hasattr(nn.Layer, save)):
        pytest.skip("There is no such state dict.")
    (model, optimizer), twin = half_precision(kind, tmp_path), half_precision(kind, tmp_path)
    train((model, optimizer), range(2))
    raw = copy.deepcopy(model.state_dict())
    model.set_state_dict({name: (value.astype("float32") * 0.5).astype("bfloat16") for name, value in raw.items()})
    if save == "state_dict":
        paddle.save(optimizer.state_dict(), str(tmp_path / "state"))
    elif save == "save_checkpoint":
        save_checkpoint(tmp_path / "saved", model, optimizer)
    else:
        optimizer.sharded_state_dict(model.sharded_state_dict())
    model.set_state_dict(raw)
    want = train(twin, range(3))
    assert_same(train((model, optimizer), [2]), want)
    if save == "state_dict":  # PaddleDetection resumes from the raw weights.
        resumed = half_precision(kind, tmp_path)
        resumed[0].set_state_dict(raw)
        resumed[1].set_state_dict(paddle.load(str(tmp_path / "state")))
        assert_same(train(resumed, [2]), want)


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("way", WAYS)
def test_an_edit_that_stays_is_kept_through_two_resumes(kind, way, tmp_path):
    run = half_precision(kind, tmp_path)
    train(run, range(2))
    run[0][0].weight.set_value(paddle.full([6, 8], 0.25).astype("bfloat16"))
    resumed = resume(run, half_precision(kind, tmp_path), way, tmp_path)
    resumed = resume(resumed, half_precision(kind, tmp_path), way, tmp_path)
    got = train(resumed, [2])
    assert np.abs(got["0.weight"] - 0.25).max() < 0.01
    assert_same(got, train(run, [2]))
