"""A layer that is frozen when the optimizer is built."""

import numpy as np
import paddle
import pytest
from helpers import assert_same, no_notices, parameter, randn, step, tensors_of, values
from paddle import nn
from reference import AdamWReference, MuonReference, relative_error

from paddle_muon import Muon, MuonParamInfo, QKVInfo, load_checkpoint, save_checkpoint


def freeze(layer, frozen=True):
    for param in layer.parameters():
        param.stop_gradient = frozen


def make_model():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 5))
    model.set_state_dict({name: randn(*param.shape) for name, param in model.named_parameters()})
    freeze(model[0])
    return model


def train(model, optimizer, steps):
    for number in steps:
        model(paddle.to_tensor(randn(16, 6, seed=number))).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return tensors_of(optimizer) | {name: values(param) for name, param in model.named_parameters()}


def test_it_trains_once_it_is_thawed_and_its_gradient_is_cleared(backend):
    model = make_model()
    optimizer = Muon(0.05, model=model, backend=backend)
    train(model, optimizer, [0])
    freeze(model[0], False)
    params, grads = model[0].parameters(), [randn(6, 8, seed=1), randn(8, seed=2)]
    references = [MuonReference(values(params[0])), AdamWReference(values(params[1]))]
    for change, reference, grad in zip(step(optimizer, params, grads), references, grads):
        assert relative_error(change, reference.step(grad, 0.05)) < 1e-4
    assert params[0].grad is None


def test_it_may_be_given_a_group_of_its_own_until_it_has_trained():
    model, outside = make_model(), parameter(randn(3))
    optimizer = Muon(0.05, model=model)
    train(model, optimizer, [0])
    freeze(model[0], False)
    optimizer._add_param_group({"params": [model[0].weight, outside], "learning_rate": 0.1})
    listed = [id(param) for group in optimizer._param_groups for param in group["params"]]
    assert sorted(listed) == sorted(map(id, [*model.parameters(), outside]))
    reference, grads = MuonReference(values(model[0].weight)), [randn(6, 8, seed=1), randn(8)]
    assert relative_error(step(optimizer, model[0].parameters(), grads)[0], reference.step(grads[0], 0.005)) < 1e-4
    assert "param_3.moment1_0" in optimizer.state_dict()  # The frozen bias takes no position.
    with pytest.raises(ValueError, match="has got state since it was thawed"):
        optimizer._add_param_group({"params": [model[0].bias]})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"^0.weight": QKVInfo(7, order="grouped")}, "cannot divide"),
        ({"^0.w": MuonParamInfo(False), "^0.weight": MuonParamInfo(True)}, "matches both"),
        ({"^0.weight": MuonParamInfo(use_hyperball=True)}, "block of zeros"),
    ],
)
def test_what_is_wrong_with_it_is_an_error_only_once_it_is_thawed(declared, message):
    model = make_model()
    model[0].weight.set_value(np.zeros((6, 8), np.float32))
    optimizer = Muon(0.05, model=model, muon_param_info_map=declared)
    before = train(model, optimizer, [0])
    freeze(model[0], False)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            train(model, optimizer, [1])
    np.testing.assert_array_equal(values(model[1].weight), before["1.weight"])


@pytest.mark.parametrize("saved_as", ["checkpoint", "state dict"])
@pytest.mark.parametrize("thawed_before_saving", [False, True])
def test_a_run_resumes_whichever_way_it_is_frozen_then(saved_as, thawed_before_saving, tmp_path):
    model, fresh = make_model(), make_model()
    optimizer = Muon(0.05, model=model)
    freeze(model[0], not thawed_before_saving)
    train(model, optimizer, [0])
    freeze(fresh[0], thawed_before_saving)
    resumed = Muon(0.05, model=fresh)
    with no_notices():
        if saved_as == "checkpoint":
            save_checkpoint(tmp_path, model, optimizer)
            load_checkpoint(tmp_path, fresh, resumed)
        else:
            fresh.set_state_dict(model.state_dict())
            resumed.set_state_dict(optimizer.state_dict())
    for each in (model, fresh):
        freeze(each[0], False)
    assert_same(train(fresh, resumed, [1]), train(model, optimizer, [1]))


def test_a_frozen_teacher_need_not_be_in_the_checkpoint(tmp_path):
    student, teacher = nn.Linear(4, 4), nn.Linear(4, 4)
    freeze(teacher)
    optimizer = Muon(model=[student, teacher])
    save_checkpoint(tmp_path, student, optimizer, extra=1)
    assert load_checkpoint(tmp_path, student, optimizer) == 1
