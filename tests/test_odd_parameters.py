"""Empty and 0-D parameters, names that collide, and gradients that do not fit."""

import re

import numpy as np
import paddle
import pytest
from helpers import assert_same, parameter, randn, step, tensors_of, values
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

from paddle_muon import FFNInfo, Muon, MuonParamInfo, MuonShardingOptimizer, load_checkpoint, save_checkpoint
from paddle_muon.params.name_index import NameIndex

WRAPS = pytest.mark.parametrize("wrap", [lambda muon: muon, MuonShardingOptimizer], ids=["bare", "sharder"])


@WRAPS
@pytest.mark.parametrize("declared", [None, MuonParamInfo(False), MuonParamInfo(False, use_hyperball=True)])
@pytest.mark.parametrize("shape", [(), (0,), (0, 8), (8, 0), (0, 4, 6), (3, 0, 6), (4, 0, 3, 3)])
def test_an_empty_or_0d_parameter_steps_saves_and_loads(shape, declared, wrap, tmp_path):
    def build():
        model = nn.Layer()
        model.odd, model.weight = parameter(np.ones(shape)), parameter(randn(4, 6))
        return model, wrap(Muon(0.1, model=model, muon_param_info_map=declared and {"odd": declared}))

    def train(model, optimizer):
        step(optimizer, [model.odd, model.weight], [np.ones(shape) if not shape else None, randn(4, 6)])
        return {**tensors_of(optimizer), "odd": values(model.odd), "weight": values(model.weight)}

    first, second, third = build(), build(), build()
    train(*first)
    assert "odd" in first[1].summary()
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    third[0].set_state_dict(first[0].state_dict())
    third[1].set_state_dict(first[1].state_dict())
    want = train(*first)
    assert_same(train(*second), want)
    assert_same(train(*third), want)


@pytest.mark.parametrize("declared", [FFNInfo(), MuonParamInfo(), MuonParamInfo(intermediate_size=2)])
def test_muon_is_refused_by_name_for_a_0d_parameter_and_ignored_for_an_empty_one(declared):
    model = nn.Layer()
    model.empty, model.scalar, model.weight = parameter(np.ones((0, 8))), parameter(np.ones(())), parameter(randn(4, 4))
    assert "empty" in Muon(model=model, muon_param_info_map={"empty": declared}).summary()
    with pytest.raises(ValueError, match=r"scalar, of shape \[\], is not a matrix"):
        Muon(model=model, muon_param_info_map={"scalar": declared})


@WRAPS
@pytest.mark.parametrize("through", ["apply_gradients", "main_grad"])
@pytest.mark.parametrize("shape", [(8, 6), (2, 6), (6, 4), (48,), ()])
def test_a_gradient_of_another_shape_is_refused_before_anything_changes(shape, through, wrap, backend):
    params = [parameter(randn(4, 6)) for _ in range(2)]
    optimizer = wrap(Muon(0.1, params, muon_exclude_patterns=[], backend=backend))
    step(optimizer, params, [randn(4, 6)] * 2)
    before = tensors_of(optimizer) | dict(enumerate(map(values, params)))
    with pytest.raises(ValueError, match=re.escape(f"has shape {list(shape)}, but the optimizer was built for [4, 6]")):
        if through == "main_grad":
            params[0].main_grad = paddle.ones(shape)
            optimizer.step()
        else:
            optimizer.apply_gradients([(params[1], paddle.ones([4, 6])), (params[0], paddle.ones(shape))])
    assert_same(tensors_of(optimizer) | dict(enumerate(map(values, params))), before)


@pytest.mark.cpu
def test_pairs_that_are_repeated_or_foreign_are_refused():
    weight, table = parameter(randn(8, 4)), nn.Embedding(3, 4, sparse=True)
    table(paddle.to_tensor([1])).sum().backward()
    optimizer, ones = Muon(0.1, [weight], muon_exclude_patterns=[]), paddle.ones([8, 4])
    for grads, message in (([table.weight.grad], r"shape \[3, 4\]"), ([ones] * 2, "twice"), ([randn(8, 4)], "ndarray")):
        with pytest.raises((ValueError, TypeError), match=message):
            optimizer.apply_gradients((weight, grad) for grad in grads)
    np.testing.assert_array_equal(values(weight), randn(8, 4))


def test_a_flat_gradient_is_taken_for_its_parameters(backend):
    params = [parameter(randn(4, 6)) for _ in range(2)]
    grad = paddle.to_tensor(randn(4, 6, seed=1))
    Muon(0.1, params, muon_exclude_patterns=[], backend=backend).apply_gradients(zip(params, [grad, grad.flatten()]))
    np.testing.assert_array_equal(*map(values, params))
    assert (values(params[0]) != randn(4, 6)).all()


@pytest.mark.parametrize("added_later", [False, True])
def test_a_parameter_from_outside_the_model_never_shares_a_key_with_one_inside(added_later):
    def build():
        model = nn.Layer()
        model.param_1, model.param_1_outside = parameter(randn(4, 6)), parameter(randn(4, 6))
        params = [model.param_1_outside, parameter(randn(4, 6)), model.param_1]
        optimizer = Muon(0.1, params[:2] if added_later else params, model=model)
        if added_later:
            optimizer._add_param_group({"params": params[2]})
        return params, optimizer

    (params, optimizer), (_, other) = build(), build()
    step(optimizer, params, [np.full((4, 6), size) for size in (1, 2, 3)])
    other.set_state_dict(optimizer.state_dict())
    assert sorted(round(moment[0, 0] / 0.05) for moment in tensors_of(other).values()) == [1, 2, 3]


_PIECES = st.sampled_from(["a", "ab", "1", "12", ".", "_", "B", "é", "@"])
_SYNTAX = st.sampled_from(["\\.", ".*", ".+", "^", "$", "\\d", "?", "*", "|", "[a1]", "(?i)", "{2}", "\\\\"])


@given(st.lists(st.lists(_PIECES, max_size=5).map("".join), max_size=12), st.lists(_PIECES | _SYNTAX, max_size=4))
def test_the_name_index_never_hides_a_match(names, pattern):
    try:
        regex = re.compile("".join(pattern))
    except re.error:
        return
    candidates = NameIndex([[name] for name in names]).candidates(regex)
    assert {i for i, name in enumerate(names) if regex.search(name)} <= set(candidates)


@pytest.mark.parametrize("spell", [str, re.escape, lambda name: f"^{re.escape(name)}$"])
def test_a_pattern_for_each_tensor_is_tried_on_few_names(spell):
    names = [f"layers.{layer}.experts.{expert}.up_proj.weight" for layer in range(10, 50) for expert in range(100, 200)]
    index = NameIndex([[name] for name in names])
    assert sum(len(index.candidates(re.compile(spell(name)))) for name in names) < 25 * len(names)
