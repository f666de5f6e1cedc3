"""`load_adamw_state`, against the real `paddle.optimizer.AdamW`."""

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, randn, step, tensors_of, values
from paddle import nn
from reference import AdamWReference, MuonReference, relative_error

from paddle_muon import Muon


def make_model(dtype="float32"):
    with paddle.utils.unique_name.guard():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 6), nn.Linear(6, 8))
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number))
    return model.to(dtype=dtype)


def gradients(model, seed):
    """Of values that every dtype holds."""
    return [np.round(8 * randn(*param.shape, seed=seed)) / 8 for param in model.parameters()]


def adamw_run(dtype="float32", unused=0, **options):
    model, schedule = make_model(dtype), paddle.optimizer.lr.ExponentialDecay(0.05, 0.5)
    adamw = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), multi_precision=True, **options)
    references = [AdamWReference(values(param), betas=(0.9, 0.999)) for param in model.parameters()]
    for seed in range(3):
        grads = gradients(model, seed)
        step(adamw, model.parameters(), [None] * unused + grads[unused:])
        for reference, grad in zip(references, grads):
            reference.step(grad, schedule())
        schedule.step()
    return model, adamw.state_dict(), references


def make_muon(model, **options):
    return Muon(paddle.optimizer.lr.ExponentialDecay(0.05, 0.5), model=model, adam_beta2=0.999, **options)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.card)])
@pytest.mark.parametrize("variant", ["plain", "normuon", "offload"])
def test_a_run_goes_on_from_adamws_moments_masters_and_schedule(dtype, variant, backend, tmp_path):
    trained, state, references = adamw_run("float32")
    if dtype != "float32":  # AdamW's CPU kernel, which the simulated device runs, keeps no master weights.
        trained, state = as_mixed_precision(trained, state)
    paddle.save(state, str(tmp_path / "state"))
    muon = {"normuon_beta": 0.9} if variant == "normuon" else {}
    offload = {"offload": "disk", "offload_dir": tmp_path, "muon_max_group_bytes": 32} if variant == "offload" else {}
    model = make_model(dtype)
    optimizer = make_muon(model, backend=backend, **muon, **offload)
    step(optimizer, model.parameters(), gradients(model, 9))  # Nothing of this may remain.
    model.set_state_dict(trained.state_dict())
    optimizer.load_adamw_state(paddle.load(str(tmp_path / "state")))
    assert (optimizer.get_lr(), optimizer.metrics()["step"]) == (0.05 / 8, 3)
    for position in (1, 3):
        adamw, references[position] = references[position], MuonReference(references[position].weight, **muon)
        references[position].moment = adamw.moment

    def masters():
        state = tensors_of(optimizer)
        return [state.get(f"{name}.w_0", values(param)) for name, param in model.named_parameters()]

    before = masters()
    step(optimizer, model.parameters(), gradients(model, 3))
    for old, new, reference, grad in zip(before, masters(), references, gradients(model, 3)):
        assert relative_error(old, reference.weight) < 1e-6
        assert relative_error(new - old, reference.step(grad, 0.05 / 8)) < 1e-3


def as_mixed_precision(model, state):
    """Under the keys that AdamW itself gives a bf16 model, with the fp32 run's values."""
    half = make_model("bfloat16")
    adamw = paddle.optimizer.AdamW(parameters=half.parameters(), multi_precision=True)
    adamw._create_accumulators(paddle.base.framework.default_main_program().global_block(), half.parameters())
    mixed = adamw.state_dict()
    for param, wide in zip(half.parameters(), model.parameters()):
        param.set_value(wide.astype("bfloat16"))
        mixed["master_weights"][param.name].set_value(wide.detach())
        for kind in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"):
            (ours,), (theirs,) = (
                [k for k in each if k.startswith(param.name) and kind in k] for each in (mixed, state)
            )
            mixed[ours] = state[theirs]
    return half, mixed | {"LR_Scheduler": state["LR_Scheduler"]}


def test_a_parameter_that_adamw_never_stepped_starts_afresh_with_a_warning():
    model, state, _ = adamw_run(unused=1)
    optimizer = make_muon(model)
    with noticed("no state for 0.weight"):
        optimizer.load_adamw_state(state)
    reference = AdamWReference(values(model[0].weight), betas=(0.9, 0.999))
    grads = gradients(model, 5)
    assert relative_error(step(optimizer, model.parameters(), grads)[0], reference.step(grads[0], 0.05 / 8)) < 1e-3


def renamed(state):
    return {key.replace("linear_1", "linear_7"): value for key, value in state.items()}


def resized(state):
    return {key: value[:1] if key.startswith("linear_1.b_0_moment2") else value for key, value in state.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed, r"linear_7.b_0, linear_7.w_0, and no parameter here .*unique_name.guard"),
        (resized, "2.bias needs 8 numbers"),
        (lambda state: {k: v for k, v in state.items() if "linear_0.b_0_beta2" not in k}, "lacks .*beta2_pow_acc"),
        (lambda state: state | {"LR_Scheduler": {"last_lr": 1.0}}, "LR_Scheduler.* not the state of this Exponential"),
        (lambda state: make_muon(make_model()).state_dict(), "call set_state_dict"),
        (lambda state: adamw_run(amsgrad=True)[1], "amsgrad"),
        (lambda state: make_model().state_dict(), "has no moments"),
        (lambda state: "run.pdopt", "call paddle.load"),
    ],
)
def test_what_does_not_fit_is_named_and_nothing_changes(change, message):
    model, state, _ = adamw_run()
    optimizer = make_muon(model)
    step(optimizer, model.parameters(), gradients(model, 7))
    before = tensors_of(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_adamw_state(change(state))
    assert_same(tensors_of(optimizer), before)
    assert (optimizer.get_lr(), optimizer.metrics()["step"]) == (0.05, 1)
