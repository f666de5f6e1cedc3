"""What is found without a forward pass: registered model types, names that look fused, and what is no matrix."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from helpers import no_notices, noticed, randn, step
from paddle import nn
from test_routing import linear, module, routes

from paddle_muon import Blocks, FFNInfo, HeadsInfo, Muon, MuonParamInfo, QKVInfo, register_model_type
from paddle_muon.params.model_types import MODEL_TYPES


@pytest.fixture(autouse=True)
def _known_types_restored():
    with mock.patch.dict(MODEL_TYPES):
        yield


def test_a_registered_type_gives_layouts_by_the_ends_of_names():
    register_model_type("mine", {"attn": lambda c: QKVInfo(c.heads, order="grouped"), "mlp.fc1.weight": FFNInfo()})
    config = SimpleNamespace(model_type="mine", heads=2)
    model = module(config, attn=linear(8, 12), mlp=module(fc1=linear(8, 10)), other=module(fc1=linear(8, 10)))
    want = {"attn.weight": {(8, 4): 3}, "mlp.fc1.weight": {(8, 5): 2}, "other.fc1.weight": {(8, 10): 1}}
    assert routes(model=model) == want


def test_registering_adds_to_a_known_type_and_leaves_its_relatives_alone():
    register_model_type("qwen2_moe", {"gate_up_proj": Blocks([4, 6])})
    for name, blocks in (("qwen2_moe", {(8, 4): 1, (8, 6): 1}), ("qwen3_moe", {(8, 5): 2})):
        model = module(SimpleNamespace(model_type=name), gate_up_proj=linear(8, 10), up_gate_proj=linear(8, 6))
        assert routes(model=model) == {"gate_up_proj.weight": blocks, "up_gate_proj.weight": {(8, 3): 2}}


@pytest.mark.parametrize(
    ("name", "layouts", "message"),
    [
        (None, {}, "name must be"),
        ("mine", [FFNInfo()], "layouts must be a dict"),
        ("mine", {"a": FFNInfo(), r"b\.c": FFNInfo()}, "not a pattern"),
        ("mine", {"a": FFNInfo}, "must be a layout"),
    ],
)
def test_a_bad_registration_registers_nothing(name, layouts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_model_type(name, layouts)
    assert name not in MODEL_TYPES


def test_weights_that_look_fused_warn_once_together(caplog):
    model = module(
        in_proj_weight=[8, 24], in_proj=linear(8, 32), kv=linear(8, 16), qkv=nn.Sequential(nn.Conv2D(8, 24, 1))
    )
    optimizer = Muon(model=model)
    step(optimizer, model.parameters(), [randn(*param.shape) for param in model.parameters()])
    assert ["infer_param_infos" in message for message in caplog.messages] == [True]
    assert optimizer.summary().count("looks fused") == 4


@no_notices()
def test_a_declared_excluded_frozen_or_unfused_weight_does_not_warn():
    model = module(qkv=linear(8, 24), kv=linear(8, 16), wqkv=linear(8, 24), in_proj=linear(24, 8))
    model.enc_attn, model.kv_down = linear(8, 8), linear(8, 4)
    model.wqkv.weight.stop_gradient = True
    found = routes(model=model, muon_param_info_map={"^qkv": MuonParamInfo()}, muon_exclude_patterns=["^kv"])
    assert found["qkv.weight"] == {(8, 24): 1}


def no_matrices():
    members = {"relative_position_bias_table": [9, 4], "A_log": [6, 4], "to_query": [6, 4]}
    one = {"to_one": nn.Conv2D(4, 1, 3, bias_attr=False), "from_one": nn.Conv2D(1, 4, 1, bias_attr=False)}
    return module(pair=nn.Bilinear(3, 4, 5, bias_attr=False), **members, **one)


def test_what_is_no_linear_map_or_has_a_side_of_one_takes_adamw():
    assert [name for name, found in routes(model=no_matrices()).items() if isinstance(found, dict)] == ["to_query"]


def test_a_saved_rule_wins_over_a_corrected_default():
    model, twin = no_matrices(), no_matrices()
    earlier = Muon(model=model, muon_param_info_map={"A_log|to_one|pair": MuonParamInfo(use_muon=True)})
    grads = [randn(*param.shape) for param in model.parameters()]
    step(earlier, model.parameters(), grads)
    twin.set_state_dict(model.state_dict())
    resumed = Muon(model=twin)
    with noticed("saved"):
        resumed.set_state_dict(earlier.state_dict())
    np.testing.assert_equal(step(resumed, twin.parameters(), grads), step(earlier, model.parameters(), grads))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: QKVInfo(2, order="grouped", parts="qq"), "parts must list"),
        (lambda: QKVInfo(2, order="grouped", parts="qkvg"), "parts must list"),
        (lambda: QKVInfo(2, order="grouped", parts="kv", gate="pairs"), "A gate needs"),
        (lambda: Blocks([2, 2], repeats=0), "repeats"),
        (lambda: HeadsInfo(0), "head_num"),
        (lambda: HeadsInfo(2, "heads"), "mode"),
        (lambda: Muon(model=linear(4, 10), muon_param_info_map={"weight": Blocks([1, 2], repeats=3)}), "repeats"),
    ],
)
def test_a_bad_declaration_is_named(declare, message):
    with pytest.raises(ValueError, match=message):
        declare()
