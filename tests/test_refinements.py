import numpy as np
import paddle
import pytest
from helpers import parameter, randn, step, tensors_of, values
from layout_cases import CASES
from paddle import nn
from reference import AdamWReference, MuonReference, mud, relative_error

from paddle_muon import FFNInfo, Muon, MuonParamInfo
from paddle_muon.params.patterns import as_param_info

REFINEMENTS = {
    "normuon": ({"normuon_beta": 0.9}, {"normuon_beta": 0.9}),
    "cautious": ({"weight_decay_mode": "cautious"}, {"cautious": True}),
    "hyperball": ({}, {"hyperball": True}),
    "like_adamw": ({"update_size": "like_adamw"}, {"sized": True}),
    "like_adamw, refined": (
        {"update_size": "like_adamw", "normuon_beta": 0.9, "weight_decay_mode": "cautious", "nesterov": False},
        {"sized": True, "normuon_beta": 0.9, "cautious": True, "nesterov": False},
    ),
    "all": ({"normuon_beta": 0.8, "weight_decay_mode": "cautious"}, {"normuon_beta": 0.8, "hyperball": True}),
}


def with_hyperball(info):
    info = as_param_info(info) if info else MuonParamInfo()
    return MuonParamInfo(layout=info.layout, num_experts=info.num_experts, use_hyperball=True)


@pytest.mark.parametrize("refinement", REFINEMENTS)
@pytest.mark.parametrize("name", CASES)
def test_each_refinement_matches_the_reference_on_every_layout(name, refinement, backend):
    case, (ours, theirs) = CASES[name], REFINEMENTS[refinement]
    model, options = case.build()
    if theirs.get("hyperball"):
        options["muon_param_info_map"] = {"weight": with_hyperball(case.info)}
    options |= {"weight_decay": 2.0, "backend": backend, "ns_matmul_dtype": "float32", "muon_max_group_bytes": 300}
    if name == "callback" and "normuon_beta" in ours:
        with pytest.raises(ValueError, match="hides its blocks"):
            Muon(0.05, **options, **ours)
        return
    optimizer = Muon(0.05, **options, **ours)
    reference = MuonReference(values(model.weight), case.blocks, decay=2.0, **theirs)
    for seed in range(3):
        grad = randn(*case.shape, seed=seed)
        (change,) = step(optimizer, [model.weight], [grad])
        assert relative_error(change, reference.step(grad, 0.05)) < 1e-4


def test_normuon_follows_mud_too(backend):
    weight = parameter(randn(20, 8))
    optimizer = Muon(0.05, [weight], muon_exclude_patterns=[], ns_method="mud", normuon_beta=0.9, backend=backend)
    reference = MuonReference(values(weight), ortho=mud, normuon_beta=0.9)
    for seed in (1, 2):
        (change,) = step(optimizer, [weight], [randn(20, 8, seed=seed)])
        assert relative_error(change, reference.step(randn(20, 8, seed=seed), 0.05)) < 1e-4


@pytest.mark.parametrize("refinement", ["cautious", "hyperball"])
def test_the_adamw_rule_takes_them_over_whole_tensors(refinement, backend):
    ours, theirs = REFINEMENTS[refinement]
    params = [parameter(randn(30, 7), "bfloat16"), parameter(randn(9), "bfloat16")]
    declared = {param.name: MuonParamInfo(False, use_hyperball=refinement == "hyperball") for param in params}
    optimizer = Muon(
        0.05, params, muon_param_info_map=declared, weight_decay=2.0, backend=backend, muon_max_group_bytes=200, **ours
    )
    references = [AdamWReference(values(param), decay=2.0, **theirs) for param in params]
    for param in params:
        param.main_grad = None
    for seed in (1, 2, 3):
        grads, before = [randn(*param.shape, seed=seed) for param in params], tensors_of(optimizer)
        step(optimizer, params, grads)
        for number, (reference, grad) in enumerate(zip(references, grads)):
            change = tensors_of(optimizer)[f"param_{number}.w_0"] - before[f"param_{number}.w_0"]
            assert relative_error(change, reference.step(grad, 0.05)) < 1e-4


def test_hyperball_stands_still_on_a_zero_gradient(backend):
    layer = nn.Linear(4, 4, bias_attr=nn.initializer.Constant(1.0))
    declared = {"weight": MuonParamInfo(use_hyperball=True), "bias": MuonParamInfo(False, use_hyperball=True)}
    optimizer = Muon(0.1, model=layer, muon_param_info_map=declared, backend=backend)
    changes = step(optimizer, layer.parameters(), [np.zeros((4, 4)), np.zeros(4)])
    assert max(np.abs(change).max() for change in changes) < 1e-6
    assert "Muon + Hyperball" in optimizer.summary()


def test_hyperball_refuses_a_block_of_zeros_when_built_and_at_the_first_step():
    layer = nn.Linear(4, 8)
    with pytest.raises(ValueError, match="bias has a block of zeros"):
        Muon(model=layer, muon_param_info_map={"bias": MuonParamInfo(False, use_hyperball=True)})
    declared = {"weight": MuonParamInfo(layout=FFNInfo(), use_hyperball=True)}
    optimizer = Muon(model=layer, muon_param_info_map=declared)
    layer.weight.set_value(paddle.concat([paddle.ones([4, 4]), paddle.zeros([4, 4])], 1))
    for attempt in (optimizer.step, lambda: Muon(model=layer, muon_param_info_map=declared)):
        with pytest.raises(ValueError, match="weight has a block of zeros"):
            attempt()
