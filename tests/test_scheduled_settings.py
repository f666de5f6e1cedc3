"""Momentum and weight decay as functions of the step."""

from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import assert_same, no_notices, noticed, parameter, randn, set_grad, step, tensors_of, values
from paddle import nn
from reference import AdamWReference, MuonReference, relative_error
from test_checkpoint import build as build_sample

from paddle_muon import Muon, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import step_count
from paddle_muon.distributed.transport import Transport

SHAPES = [(6, 10), (6, 10), (7,), (7,)]


def warm_up(step):
    return min(0.95, 0.5 + 0.1 * step)


def fading(step):
    return np.where(step < 3, 0.6 - 0.2 * step, 0.0)


def rising(step):
    return np.float32(0.125 * step)


def build(**options):
    model = nn.ParameterList([parameter(randn(*shape, seed=seed)) for seed, shape in enumerate(SHAPES)])
    own = {"params": [model[1], model[3]], "momentum": rising, "weight_decay": warm_up}
    options = {"momentum": warm_up, "weight_decay": fading, "adam_weight_decay": rising} | options
    return model, Muon(0.1, [{"params": [model[0], model[2]]}, own], model=model, **options)


def gradients(seed):
    return [randn(*shape, seed=10 * seed + number) for number, shape in enumerate(SHAPES)]


def train(model, optimizer, seeds):
    for seed in seeds:
        step(optimizer, list(model), gradients(seed))
    return tensors_of(optimizer) | {name: values(param) for name, param in model.named_parameters()}


def test_schedules_follow_the_updates_made_and_not_the_skipped_steps(backend):
    model, optimizer = build(backend=backend)
    references = [(MuonReference if p.ndim > 1 else AdamWReference)(values(p)) for p in model]
    for number in range(6):
        step(optimizer, list(model), [grad * np.inf for grad in gradients(number)])
        changes = step(optimizer, list(model), gradients(number))
        settings = [(warm_up, fading), (rising, warm_up), (warm_up, rising), (warm_up, warm_up)]
        for change, reference, grad, (momentum, decay) in zip(changes, references, gradients(number), settings):
            reference.momentum, reference.decay = float(momentum(number)), float(decay(number))
            assert relative_error(change, reference.step(grad, 0.1)) < 1e-4, number


def test_a_function_is_called_once_a_step_and_may_be_set_later():
    seen = []
    model, optimizer = build(momentum=0.9)
    train(model, optimizer, range(2))
    optimizer._momentum = optimizer._param_groups[1]["weight_decay"] = lambda step: seen.append(step) or 0.5
    train(model, optimizer, range(3))
    assert seen == [2, 3, 4]


@pytest.mark.parametrize("way", ["checkpoint", "state dict", "distributed"])
def test_schedules_resume_exactly(way, backend, tmp_path):
    (model, optimizer), (fresh, resumed) = build(backend=backend), build(backend=backend)
    train(model, optimizer, range(2))
    fresh.set_state_dict(model.state_dict())
    if way == "checkpoint":
        save_checkpoint(tmp_path, model, optimizer)
        load_checkpoint(tmp_path, fresh, resumed)
    elif way == "state dict":
        paddle.save(optimizer.state_dict(), str(tmp_path / "state"))
        resumed.set_state_dict(paddle.load(str(tmp_path / "state")))
    elif hasattr(dist, "ShardedWeight"):
        dist.save_state_dict(optimizer.sharded_state_dict(model.sharded_state_dict()), str(tmp_path))
        dist.load_state_dict(resumed.sharded_state_dict(fresh.sharded_state_dict()), str(tmp_path))
    else:
        pytest.skip("This Paddle has no ShardedWeight.")
    assert resumed.metrics()["step"] == 2
    assert_same(train(fresh, resumed, range(2, 5)), train(model, optimizer, range(2, 5)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("momentum", 1.0),
        ("momentum", -0.1),
        ("momentum", None),
        ("weight_decay", np.nan),
        ("adam_weight_decay", np.inf),
    ],
)
def test_a_value_out_of_range_raises_before_anything_changes(name, value):
    model, optimizer = build(**{name: lambda step: value if step == 2 else 0.5})
    before, metrics = train(model, optimizer, range(2)), optimizer.metrics()
    for param, grad in zip(model, gradients(2)):
        set_grad(param, grad)
    with pytest.raises((TypeError, ValueError), match=f"^{name} at step 2 must be"):
        optimizer.step()
    assert_same(train(model, optimizer, []), before)
    assert optimizer.metrics() == metrics


@pytest.mark.parametrize("wrong", [paddle.optimizer.lr.StepDecay(0.1, 1), lambda: 0.1])
def test_a_callable_that_takes_no_step_is_refused_at_once(wrong):
    with pytest.raises(TypeError, match="weight_decay must be a number, or a function that takes the step"):
        build(weight_decay=wrong)


@pytest.mark.parametrize("kind", ["checkpoint", "state dict"])
def test_format_1_gives_its_step_through_adamws_powers(kind):
    model, optimizer = build_sample(normuon_beta=0.9, scheduled=False)
    samples = Path(__file__).parent / "samples"
    if kind == "checkpoint":
        load_checkpoint(samples / "checkpoint-v1", model, optimizer)
    else:
        optimizer.set_state_dict(paddle.load(str(samples / "state-dict-v1.pdopt")) | {"LR_Scheduler": None})
    assert optimizer.metrics()["step"] == 2


def powers_after(steps, beta2):
    return np.multiply.accumulate(np.tile(np.float32([0.9, beta2]), (steps + 1, 1)))[-1].tolist()


@pytest.mark.parametrize(
    ("steps", "beta2", "epoch"),
    [(0, 0.95, 7), (700, 0.95, 5), (1500, 0.95, 15), (1000, 0.999, 10), (30_000, 0.999, None), (9000, 0.95, 9000)],
)
@no_notices()
def test_the_step_follows_from_either_power_and_only_then_from_the_scheduler(steps, beta2, epoch):
    powers = [powers_after(0, beta2), powers_after(steps, beta2)]
    assert step_count.infer(build()[1].muon_state, powers, {"last_epoch": epoch}, Transport()) == steps


@pytest.mark.parametrize(("powers", "guess"), [([powers_after(9000, 0.95)], 807), ([], 0)])
def test_a_step_that_has_to_be_guessed_warns(powers, guess):
    with noticed(f"count on from {guess}"):
        assert (
            step_count.infer(build()[1].muon_state, powers, {"last_epoch": 9} if guess else None, Transport()) == guess
        )
