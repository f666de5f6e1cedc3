import copy
import json

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, parameter, randn, step, tensors_of, values
from paddle import nn

from paddle_muon import FFNInfo, Muon


def build(dtype="float32", main_grad=False, width=63, **options):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 6))
    for param in model.parameters():
        param.set_value(randn(*param.shape))
    model.to(dtype=dtype)
    for param in model.parameters() if main_grad else ():
        param.main_grad = None
    return model, Muon(paddle.optimizer.lr.ExponentialDecay(0.1, 0.9), model=model, **options)


def train(model, optimizer, seeds):
    for seed in seeds:
        step(optimizer, model.parameters(), [randn(*p.shape, seed=seed) for p in model.parameters()])
        optimizer._learning_rate.step()
    return {**tensors_of(optimizer), **{name: values(p) for name, p in model.named_parameters()}}


@pytest.mark.parametrize(("dtype", "main_grad"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_resuming_through_paddle_save_is_bit_identical(dtype, main_grad, backend, tmp_path):
    model, optimizer = build(dtype, main_grad, backend=backend)
    train(model, optimizer, [1, 2, 3])
    paddle.save(optimizer.state_dict(), str(tmp_path / "optimizer"))
    paddle.save(model.state_dict(), str(tmp_path / "model"))
    new_model, resumed = build(dtype, main_grad, backend=backend, muon_max_group_bytes=100)
    resumed.set_state_dict(paddle.load(str(tmp_path / "optimizer")))
    new_model.set_state_dict(paddle.load(str(tmp_path / "model")))
    assert_same(train(new_model, resumed, [4, 5, 6]), train(model, optimizer, [4, 5, 6]))
    assert new_model[0].weight.dtype == getattr(paddle, dtype)
    assert {v.dtype for v in resumed.state_dict().values() if isinstance(v, paddle.Tensor)} == {paddle.float32}


def test_loading_neither_alters_nor_shares_its_argument():
    model, optimizer = build()
    train(model, optimizer, [1])
    state, before = optimizer.state_dict(), tensors_of(optimizer)
    keys = list(state)
    other_model, other = build()
    other.set_state_dict(state)
    train(other_model, other, [2])
    assert list(state) == keys
    assert_same(tensors_of(optimizer), before)


def newer(state):
    state["muon_state"] = json.dumps({**json.loads(state["muon_state"]), "version": 9})


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda state: state.pop("1.bias.moment2_0"), {}, "1.bias.moment2_0"),
        (lambda state: state.pop("LR_Scheduler"), {}, "LR_Scheduler"),
        (lambda state: state["LR_Scheduler"].pop("last_lr"), {}, "is not the state of this ExponentialDecay"),
        (lambda state: state.update(LR_Scheduler=None), {}, "is not the state of this ExponentialDecay"),
        (lambda state: state.update({"1.bias.moment2_0": paddle.ones([5])}), {}, "needs 6 numbers"),
        (newer, {}, "version 9"),
        (None, {"width": 8}, r"0.weight has shape \[8, 8\]"),
        (None, {"dtype": "bfloat16"}, "multi_precision"),
        (None, {"normuon_beta": 0.9}, "normuon_beta"),
        (None, {"muon_exclude_patterns": ["1.weight"]}, "1.weight was saved as Muon"),
        (None, {"muon_param_info_map": {"1.weight": FFNInfo()}}, "now declared as Muon with FFNInfo"),
    ],
)
def test_state_that_does_not_fit_is_refused_before_anything_changes(spoil, options, message):
    model, optimizer = build()
    train(model, optimizer, [1, 2])
    state = optimizer.state_dict()
    spoil and spoil(state)
    other_model, other = build(**options)
    before = train(other_model, other, [3])
    with pytest.raises(ValueError, match=message):
        other.set_state_dict(state)
    assert_same(train(other_model, other, []), before)
    assert other.get_lr() == pytest.approx(0.09)
    assert other._learning_rate.last_epoch == 1


def test_saved_rules_and_layouts_win_over_discovered_ones():
    declared = {"muon_param_info_map": {"1.weight": FFNInfo()}, "muon_exclude_patterns": ["0.weight"]}
    model, optimizer = build(**declared)
    train(model, optimizer, [1])
    new_model, resumed = build()
    new_model.set_state_dict(model.state_dict())
    with noticed("2 parameters keep the rule, layout or update size"):
        resumed.set_state_dict(optimizer.state_dict())
    assert_same(train(new_model, resumed, [2]), train(model, optimizer, [2]))
    assert "as saved" in resumed.summary()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_upstreams_plain_keys_load(dtype):
    model, optimizer = build(dtype)
    train(model, optimizer, [1, 2])
    new_model, resumed = build(dtype)
    new_model.set_state_dict(model.state_dict())
    ours = optimizer.state_dict()
    plain = {"LR_Scheduler": ours["LR_Scheduler"], "master_weights": {}}
    for name, param in new_model.named_parameters():
        stem = param.name if dtype == "float32" else f"{param.name}_fp32_master_0"
        plain[f"{stem}_moment1_0"] = ours[f"{name}.moment1_0"].numpy()
        if dtype != "float32":
            plain["master_weights"][param.name] = ours[f"{name}.w_0"]
        if "bias" in name:
            plain[f"{stem}_moment2_0"] = ours[f"{name}.moment2_0"]
            for number, beta in enumerate(np.float32([[0.9], [0.95]]), 1):
                plain[f"{stem}_beta{number}_pow_acc_0"] = paddle.to_tensor(beta * beta * beta)
    resumed.set_state_dict(plain)
    assert_same(train(new_model, resumed, [3]), train(model, optimizer, [3]))


def test_adamws_state_is_not_taken_for_muons():
    model, optimizer = build()
    adamw = paddle.optimizer.AdamW(optimizer._learning_rate, parameters=model.parameters())
    step(adamw, model.parameters(), [randn(*p.shape) for p in model.parameters()])
    with pytest.raises(ValueError, match=r"0\.weight takes Muon here"):
        optimizer.set_state_dict(adamw.state_dict())


def test_paddles_high_level_model_saves_and_loads_it(tmp_path):
    trained, fresh = (paddle.Model(nn.Linear(4, 4)) for _ in range(2))
    for model in (trained, fresh):
        model.prepare(Muon(model=model.network), nn.MSELoss())
    trained.train_batch([randn(8, 4)], [randn(8, 4, seed=1)])
    trained.save(str(tmp_path / "model"))
    fresh.load(str(tmp_path / "model"))
    assert_same(tensors_of(fresh._optimizer), tensors_of(trained._optimizer))
    with pytest.raises(ValueError, match="not an optimizer's state dict"):
        fresh._optimizer.set_state_dict(trained.network.state_dict())


@pytest.mark.parametrize("bad", [{"last_epoch": "7"}, {"last_epoch": None}, {"last_lr": "x"}, {"last_lr": np.nan}])
@pytest.mark.parametrize("inner", [False, True])
def test_a_scheduler_entry_with_a_bad_value_changes_nothing(bad, inner):
    weight = parameter(randn(4, 6))
    schedule = paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(0.1, 2), 3, 0.01, 0.1)
    optimizer = Muon(schedule, [weight], muon_exclude_patterns=[])
    saved = copy.deepcopy(optimizer.state_dict())
    step(optimizer, [weight], [randn(4, 6)])
    before = tensors_of(optimizer), schedule.state_dict()
    (saved["LR_Scheduler"]["LinearWarmup_LR"] if inner else saved["LR_Scheduler"]).update(bad)
    with pytest.raises(ValueError, match="not the state of this LinearWarmup"):
        optimizer.set_state_dict(saved)
    assert_same(tensors_of(optimizer), before[0])
    assert schedule.state_dict() == before[1]
