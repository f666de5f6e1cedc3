"""Ordinary things that a long run does between a save and a load."""

import inspect
import itertools
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, parameter, randn, step, tensors_of, values
from paddle import nn
from paddle.optimizer import lr

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import parts

SCHEDULERS = {
    "NoamDecay": lambda: lr.NoamDecay(16, 4),
    "PiecewiseDecay": lambda: lr.PiecewiseDecay([3, 9], [0.1, 0.05, 0.01]),
    "NaturalExpDecay": lambda: lr.NaturalExpDecay(0.1, 0.1),
    "InverseTimeDecay": lambda: lr.InverseTimeDecay(0.1, 0.1),
    "PolynomialDecay": lambda: lr.PolynomialDecay(0.1, 5, cycle=True),
    "LinearWarmup": lambda: lr.LinearWarmup(0.1, 9, 0, 0.1),
    "LinearWarmup over restarts": lambda: lr.LinearWarmup(lr.CosineAnnealingWarmRestarts(0.1, 3, 2), 2, 0, 0.1),
    "LinearWarmup over cosine": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 20), 2, 0, 0.1),
    "ExponentialDecay": lambda: lr.ExponentialDecay(0.1, 0.9),
    "MultiStepDecay": lambda: lr.MultiStepDecay(0.1, [3, 9]),
    "StepDecay": lambda: lr.StepDecay(0.1, 3),
    "LambdaDecay": lambda: lr.LambdaDecay(0.1, lambda epoch: 1 / (1 + epoch)),
    "ReduceOnPlateau": lambda: lr.ReduceOnPlateau(0.1, patience=2, cooldown=1),
    "CosineAnnealingDecay": lambda: lr.CosineAnnealingDecay(0.1, 6),
    "MultiplicativeDecay": lambda: lr.MultiplicativeDecay(0.1, lambda epoch: 0.9),
    "OneCycleLR": lambda: lr.OneCycleLR(0.1, 40),
    "CyclicLR": lambda: lr.CyclicLR(0.01, 0.1, 3, mode="triangular2"),
    "LinearLR": lambda: lr.LinearLR(0.1, 12),
    "CosineAnnealingWarmRestarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 3, 2),
    "CosineAnnealingWarmRestarts, even": lambda: lr.CosineAnnealingWarmRestarts(0.1, 3),
}
both_ways = pytest.mark.parametrize("way", ["checkpoint", "state dict"])


def move(way, saved, loaded, directory):
    """From one (model, optimizer) to another, through files."""
    if way == "checkpoint":
        save_checkpoint(directory, *saved)
        load_checkpoint(directory, *loaded)
        return
    paddle.save(saved[1].state_dict(), str(directory / "state"))
    loaded[0].set_state_dict(saved[0].state_dict())
    loaded[1].set_state_dict(paddle.load(str(directory / "state")))


def test_the_list_has_every_scheduler():
    kinds = {name for name, kind in vars(lr).items() if inspect.isclass(kind) and issubclass(kind, lr.LRScheduler)}
    assert kinds - SCHEDULERS.keys() == {"LRScheduler"}


def rates(scheduler, epochs, number=float):
    for epoch in epochs:
        scheduler.step(*[number(max(5 - epoch, 1.5))] * isinstance(scheduler, lr.ReduceOnPlateau))
        yield scheduler()


@both_ways
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_goes_on_as_it_would_have(name, way, tmp_path):
    layer = nn.Linear(2, 2)
    for steps in (0, 3, 7, 9):
        first, second = SCHEDULERS[name](), SCHEDULERS[name]()
        list(rates(first, range(steps)))
        list(rates(second, range(4)))  # Loading may also go back in time.
        move(way, (layer, Muon(first, model=layer)), (layer, Muon(second, model=layer)), tmp_path)
        assert [second(), *rates(second, range(steps, 25))] == [first(), *rates(first, range(steps, 25))], steps


@both_ways
@pytest.mark.parametrize("number", [np.float32, np.array, lambda x: np.array([x]), paddle.to_tensor])
def test_reduce_on_plateau_may_be_stepped_with_arrays(number, way, tmp_path):
    layer, first, second = nn.Linear(2, 2), SCHEDULERS["ReduceOnPlateau"](), SCHEDULERS["ReduceOnPlateau"]()
    list(rates(first, range(6), number))
    move(way, (layer, Muon(first, model=layer)), (layer, Muon(second, model=layer)), tmp_path)
    assert list(rates(second, range(6, 20), number)) == list(rates(first, range(6, 20), number))
    assert first() < 0.1


def make_model(seed=0):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    model.set_state_dict({name: randn(*p.shape, seed=seed + i) for i, (name, p) in enumerate(model.named_parameters())})
    return model


def train(model, optimizer, seeds):
    params = [param for param in model.parameters() if not param.stop_gradient]
    for seed in seeds:
        step(optimizer, params, [randn(*param.shape, seed=seed + i) for i, param in enumerate(params)])
    return dict(enumerate(map(values, model.parameters())))


@both_ways
@pytest.mark.parametrize("wrap", [lambda muon: muon, MuonShardingOptimizer], ids=["bare", "sharder"])
def test_a_layer_may_be_frozen_before_resuming(way, wrap, tmp_path):
    model, fresh = make_model(), make_model(50)
    optimizer = wrap(Muon(0.1, model=model))
    train(model, optimizer, [1])
    fresh[1].weight.stop_gradient = fresh[1].bias.stop_gradient = True
    resumed = wrap(Muon(0.1, fresh[0].parameters() + fresh[2:].parameters(), model=fresh))
    with noticed(r"state of 1\.bias, 1\.weight is left out"):
        move(way, (model, optimizer), (fresh, resumed), tmp_path)
    model[1].weight.stop_gradient = model[1].bias.stop_gradient = True
    assert_same(train(fresh, resumed, [2]), train(model, optimizer, [2]))


@pytest.mark.card
def test_amps_save_dtype_does_not_get_in_the_way(tmp_path):
    runs = [
        paddle.amp.decorate(model, Muon(0.1, model=model), "O2", "bfloat16", save_dtype="float32")
        for model in (make_model(), make_model(50))
    ]
    train(*runs[0], [1])
    move("checkpoint", *runs, tmp_path)
    assert_same(*(train(*run, [2]) for run in runs))
    assert runs[1][0].state_dict()["0.weight"].dtype == paddle.float32


@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x[1:, 1], lambda x: x.T[::2], lambda x: x[2:]])
def test_a_buffer_that_is_a_view_loads_in_place(view, tmp_path):
    runs, bases = [], [paddle.to_tensor(randn(4, 6, seed=seed)) for seed in range(2)]
    for base in bases:
        layer = nn.Linear(2, 2)
        layer.register_buffer("table", view(base))
        runs.append((layer, Muon(model=layer)))
    move("checkpoint", *runs, tmp_path)
    want = randn(4, 6, seed=1)
    view(want)[...] = view(randn(4, 6))
    np.testing.assert_array_equal(bases[1].numpy(), want)
    np.testing.assert_array_equal(bases[0].numpy(), randn(4, 6))
    np.testing.assert_array_equal(runs[1][0].table.numpy(), view(want))


def test_loading_reads_each_files_index_once_however_many_tensors_it_has(tmp_path):
    model = nn.ParameterList([parameter(randn(2, 2)) for _ in range(300)])
    optimizer = Muon(model=model)
    save_checkpoint(tmp_path, model, optimizer)
    with mock.patch.object(parts, "read_offsets", wraps=parts.read_offsets) as opened:
        load_checkpoint(tmp_path, model, optimizer)
    assert opened.call_count == 2  # The weights' file, and the state's.


def unnamed(params):
    return Muon(0.1, params, muon_exclude_patterns=[])


@pytest.mark.parametrize("weights", ["first", "afterwards", "all equal"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_without_a_model_state_is_refused_for_parameters_in_another_order(order, weights):
    model, fresh = make_model(), make_model(50)
    optimizer = unnamed([layer.weight for layer in model])
    step(optimizer, [layer.weight for layer in model], [randn(4, 4, seed=seed) for seed in range(3)])
    for layer in model if weights == "all equal" else ():
        layer.weight.set_value(randn(4, 4))
    if weights != "afterwards":
        fresh.set_state_dict(model.state_dict())
    resumed = unnamed([fresh[i].weight for i in order])
    if order != (0, 1, 2):
        with pytest.raises(ValueError, match="List the parameters as they were listed"):
            resumed.set_state_dict(optimizer.state_dict())
        return
    resumed.set_state_dict(optimizer.state_dict())
    fresh.set_state_dict(model.state_dict())
    for each, layers in ((optimizer, model), (resumed, fresh)):
        step(each, [layer.weight for layer in layers], [randn(4, 4)] * 3)
    assert_same(tensors_of(resumed), tensors_of(optimizer))


def test_without_a_model_the_first_step_notices_other_parameters_of_the_same_shapes():
    model, fresh = make_model(), make_model(50)
    state = unnamed([model[0].weight, model[1].weight]).state_dict()
    shifted, other = unnamed([fresh[1].weight, fresh[2].weight]), unnamed([fresh[0].weight, fresh[2].weight])
    for each in (shifted, other):
        each.set_state_dict(state)
    fresh.set_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="would get the state of another parameter"):
        shifted.step()
    with noticed("may be another parameter's"):
        other.step()


def test_without_a_model_new_biases_are_not_taken_for_one_that_never_trained():
    model, fresh = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))) for _ in range(2))
    optimizer, resumed = unnamed(model.parameters()), unnamed(fresh.parameters())
    step(optimizer, model.parameters()[:4], [randn(*param.shape) for param in model.parameters()])
    resumed.set_state_dict(optimizer.state_dict())
    fresh.set_state_dict(model.state_dict())
    assert_same(train(fresh, resumed, [1]), train(model, optimizer, [1]))
