"""PaddleOCR and PaddleClas ship no training code on PyPI, so this calls `Muon` as their builders do."""

import importlib
import sys

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, randn, step, values
from paddle import nn
from paddle.regularizer import L2Decay
from reference import MuonReference, relative_error

from paddle_muon import compat


@pytest.fixture
def factory_of(tmp_path, monkeypatch):
    """From an empty package of that name."""

    def find(suite):
        (tmp_path / suite / "optimizer").mkdir(parents=True)
        (tmp_path / suite / "optimizer/optimizer.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(f"{suite}.optimizer.optimizer").Muon

    compat.install()
    yield find
    compat.uninstall()
    for name in [name for name in sys.modules if name.startswith(("ppocr", "ppcls"))]:
        del sys.modules[name]


def recogniser():
    paddle.seed(0)
    head = nn.Linear(6, 5, paddle.ParamAttr(regularizer=L2Decay(1e-4)))
    return nn.Sequential(("body", nn.Linear(4, 6)), ("norm", nn.LayerNorm(6)), ("head", head))


CALLS = {
    "ppocr": lambda kind, model, more: kind(learning_rate=0.1, weight_decay=0.5, grad_clip=None, **more)(model),
    "ppcls": lambda kind, model, more: kind(learning_rate=0.1, grad_clip=None, weight_decay=L2Decay(0.5), **more)(
        model_list=[model]
    ),
}


@pytest.mark.parametrize("suite", CALLS)
def test_it_sees_the_model_decays_as_asked_and_resumes(factory_of, suite, tmp_path):
    kind, config = factory_of(suite), {"beta1": 0.8, "epsilon": "1e-7", "no_weight_decay_name": "norm, bias"}
    (model, optimizer), (other, resumed) = ((m := recogniser(), CALLS[suite](kind, m, config)) for _ in range(2))
    assert [spec.name for spec in optimizer.muon_state.specs if spec.is_muon] == ["body.weight"]
    grads = [randn(*param.shape) * (param.ndim > 1) for param in model.parameters()]
    expected = MuonReference(values(model.body.weight), decay=0.5).step(grads[0], 0.1)
    assert relative_error(step(optimizer, model.parameters(), grads)[0], expected) < 1e-4
    np.testing.assert_array_equal(values(model.norm.weight), 1)
    paddle.save([optimizer.state_dict()], str(tmp_path / "latest.pdopt"))
    other.set_state_dict(model.state_dict())
    resumed.set_state_dict(paddle.load(str(tmp_path / "latest.pdopt"))[0])
    grads = [randn(*param.shape, seed=1) for param in model.parameters()]
    assert_same(*(dict(enumerate(step(o, m.parameters(), grads))) for m, o in ((model, optimizer), (other, resumed))))


def test_it_refuses_parameters_in_place_of_the_model(factory_of):
    with pytest.raises(TypeError, match="needs the model itself"):
        factory_of("ppocr")(0.1)(recogniser().parameters())


def test_it_prints_the_summary_and_checks_what_is_exempt_from_decay(factory_of, capsys):
    kind = factory_of("ppcls")
    with noticed("'nrom'"):
        kind(0.1, no_weight_decay_name="bias nrom")(recogniser())
    assert "output head" in capsys.readouterr().out
    with pytest.raises(ValueError, match="one_dim_param_no_weight_decay"):
        kind(0.1, one_dim_param_no_weight_decay="false")(recogniser())
