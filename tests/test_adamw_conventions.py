"""What the model suites' models and configs expect of an optimizer, because AdamW does it."""

import numpy as np
import paddle
import pytest
from helpers import assert_same, parameter, randn, step, tensors_of, values
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay
from reference import AdamWReference, MuonReference, relative_error

from paddle_muon import Muon, load_checkpoint, save_checkpoint

CLIPS = {
    "none": lambda: None,
    "global": lambda: nn.ClipGradByGlobalNorm(0.5),
    "each": lambda: nn.ClipGradByNorm(0.5),
    "value": lambda: nn.ClipGradByValue(0.3),
}


def rules(optimizer):
    return {spec.name: spec.choice.rule for spec in optimizer.muon_state.specs}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("kind", [L1Decay, L2Decay])
def test_a_regularizer_acts_as_in_paddles_adamw(backend, kind, clip):
    def run(make):
        params = [parameter(randn(6, seed=seed)) for seed in range(3)]
        params[0].regularizer, params[2].regularizer = kind(0.3), kind(0.0)
        optimizer = make(params)
        for seed in range(3):
            step(optimizer, params, [randn(6, seed=10 * seed + number + 5) for number in range(3)])
        return np.array(list(map(values, params)))

    ours = run(lambda params: Muon(0.1, params, grad_clip=CLIPS[clip](), backend=backend))
    theirs = run(lambda params: paddle.optimizer.AdamW(0.1, 0.9, 0.95, parameters=params, grad_clip=CLIPS[clip]()))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_matrixs_regularizer_joins_its_clipped_gradient_and_the_summary_says_so(backend):
    params = [parameter(randn(6, 9, seed=seed)) for seed in range(2)]
    params[0].regularizer = L2Decay(0.1)
    references = [MuonReference(values(param)) for param in params]
    optimizer = Muon(0.1, params, grad_clip=CLIPS["global"](), backend=backend, muon_exclude_patterns=[])
    for seed in range(3):
        grads = np.array([randn(6, 9, seed=5 + 2 * seed + number) for number in range(2)])
        for change, reference, grad, coefficient in zip(step(optimizer, params, grads), references, grads, (0.1, 0)):
            expected = reference.step(grad * 0.5 / np.linalg.norm(grads) + coefficient * reference.weight, 0.1)
            assert relative_error(change, expected) < 1e-4
    assert optimizer.summary().count("L2Decay(0.1) is added to its gradient") == 1


def test_a_regularizer_of_ones_own_and_l1_as_the_decay_are_refused_by_name():
    class Spectral(L2Decay):
        def __call__(self, param, grad, block):
            return param / param.norm()

    with pytest.raises(ValueError, match="weight has the regularizer Spectral"):
        Muon(model=nn.Linear(2, 2, paddle.ParamAttr(regularizer=Spectral(0.1))))
    with pytest.raises(TypeError, match=r"weight_decay is decoupled.*not L1Decay"):
        Muon(model=nn.Linear(2, 2), weight_decay=L1Decay(0.1))


def test_an_l2decay_stands_for_its_coefficient():
    params = [parameter(np.ones(3)) for _ in range(2)]
    groups = [{"params": params[0]}, {"params": params[1], "weight_decay": L2Decay(0.5)}]
    changes = step(Muon(0.1, groups, weight_decay=L2Decay(0.2)), params, np.zeros((2, 3)))
    np.testing.assert_allclose(changes, [[-0.02] * 3, [-0.05] * 3], atol=1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("way", ["given", "added later", "edited", "resumed", "checkpoint"])
def test_groups_have_their_own_betas_and_epsilon(backend, way, amsgrad, tmp_path):
    own, model = {"beta1": 0.5, "beta2": 0.6, "epsilon": 0.1}, nn.ParameterList([parameter(randn(5)) for _ in range(2)])
    references = [
        AdamWReference(randn(5), amsgrad=amsgrad),
        AdamWReference(randn(5), betas=(0.5, 0.6), epsilon=0.1, amsgrad=amsgrad),
    ]

    def build():
        second = {"params": [model[1]], "name": "fast", **({} if way == "edited" else own)}
        groups = [{"params": [model[0]]}, second][: 1 if way == "added later" else 2]
        optimizer = Muon(0.1, groups, model=model, backend=backend, amsgrad=amsgrad)
        if way == "added later":
            optimizer._add_param_group(second)
        optimizer._param_groups[1].update(own)
        return optimizer

    optimizer = build()
    for number, size in enumerate([5, 1, 0.1, 0.1]):
        grad = size * randn(5, seed=number + 1)
        for change, reference in zip(step(optimizer, list(model), [grad, grad]), references):
            assert relative_error(change, reference.step(grad, 0.1)) < 1e-4
        if way == "resumed":
            state, optimizer = optimizer.state_dict(), build()
            optimizer.set_state_dict(state)
        elif way == "checkpoint":
            save_checkpoint(tmp_path, model, optimizer)
            load_checkpoint(tmp_path, model, optimizer := build())
    assert [optimizer._param_groups[0]["beta2"], optimizer._param_groups[1]["name"]] == [0.95, "fast"]


def test_amsgrad_goes_on_from_paddles_adamw_and_must_match_the_saved_state():
    param, twin = parameter(randn(5)), AdamWReference(randn(5), amsgrad=True)
    adamw = paddle.optimizer.AdamW(0.1, 0.9, 0.95, parameters=[param], amsgrad=True)
    for grad in (9 * randn(5, seed=1), randn(5, seed=2)):
        step(adamw, [param], [grad]), twin.step(grad, 0.1)
    optimizer = Muon(0.1, [param], amsgrad=True)
    optimizer.load_adamw_state(adamw.state_dict())
    assert relative_error(step(optimizer, [param], [grad])[0], twin.step(grad, 0.1)) < 1e-4
    with pytest.raises(ValueError, match="Use the amsgrad that it was saved with"):
        Muon(0.1, [param]).set_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(("key", "value"), [("beta1", 1.0), ("beta2", "0.9"), ("epsilon", 0)])
def test_a_groups_bad_adam_setting_is_named(key, value):
    with pytest.raises((ValueError, TypeError), match=rf'parameters\[0\]\["{key}"\]'):
        Muon(0.1, [{"params": [parameter(randn(3))], key: value}])


@pytest.mark.parametrize("keys", [None, ("generator", "critic")])
def test_several_models_each_have_their_head_and_resume_together(keys, tmp_path):
    def build():
        models = [nn.Sequential(("body", nn.Linear(4, 4)), (head, nn.Linear(4, 3))) for head in ("head", "fc")]
        given = dict(zip(keys, models)) if keys else models
        return given, Muon(0.1, model=given), [param for model in models for param in model.parameters()]

    (given, optimizer, params), (other, resumed, others) = build(), build()
    with_muon = [name for name, rule in rules(optimizer).items() if rule == "muon"]
    assert with_muon == [f"{key}.body.weight" for key in keys or "01"]
    step(optimizer, params, [randn(*param.shape) for param in params])
    save_checkpoint(tmp_path, given, optimizer)
    load_checkpoint(tmp_path, other, resumed)
    assert_same(tensors_of(resumed), tensors_of(optimizer))
    assert_same(*(dict(enumerate(map(values, each))) for each in (params, others)))


@pytest.mark.parametrize("model", [[], [nn.ReLU(), "critic"], {1: nn.ReLU()}, {"a": 1}, 3])
def test_a_bad_list_of_models_is_refused(model):
    with pytest.raises((TypeError, ValueError), match="model"):
        Muon(model=model)


@pytest.mark.parametrize("api", ["QAT", "ImperativeQuantAware"])
def test_quantisation_aware_training_changes_no_rule_or_block(api):
    from paddle import quantization
    from paddle.quantization import quanters

    def layouts(model):
        specs = Muon(model=model).muon_state.specs
        return sorted((spec.shape, spec.choice.rule, repr(spec.layout)) for spec in specs if len(spec.shape) > 1)

    layers = [nn.Conv2D(4, 8, 3), nn.Conv2D(8, 8, 3, groups=8), nn.Conv2D(8, 6, 1, groups=2), nn.Linear(5, 7)]
    model = nn.Sequential(*layers, nn.Conv2DTranspose(6, 4, 2))
    plain = layouts(model)
    if api == "QAT":
        observer = quanters.FakeQuanterWithAbsMaxObserver()
        model = quantization.QAT(quantization.QuantConfig(observer, observer)).quantize(model)
    else:
        quantization.ImperativeQuantAware().quantize(model)
    assert not any(isinstance(layer, nn.Conv2D) for layer in model.sublayers())
    assert layouts(model) == plain


def test_a_models_key_may_name_it_as_the_head():
    optimizer = Muon(model={"head": nn.Linear(4, 3, bias_attr=False), "body": nn.Linear(4, 4, bias_attr=False)})
    assert rules(optimizer) == {"head.weight": "adamw", "body.weight": "muon"}
