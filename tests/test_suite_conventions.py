"""PaddleOCR and PaddleClas ship no training code on PyPI, so this calls `Muon` as their builders do."""

import importlib
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, randn, step, values
from paddle import nn
from paddle.optimizer import lr
from paddle.regularizer import L2Decay
from reference import MuonReference, relative_error

from paddle_muon import compat

RECIPES = Path(__file__).parents[1] / "tools/recipes"
# PaddleOCR hands on a factor and PaddleClas a regularizer. Both leave a `weight_decay` key beside it in the config.
BUILDER = """
from . import optimizer

def build_optimizer(config, model):
    config = dict(config)
    section = config.pop("regularizer", None)
    decay = {{"weight_decay": {kind}(section["factor"])}} if section else {{}}
    return getattr(optimizer, config.pop("name"))(learning_rate=config.pop("lr"), **decay, **config)(model)
"""
LOADER = """
import pathlib, yaml

def {name}(path):
    return yaml.safe_load(pathlib.Path(path).read_text())
"""
FILES = {
    "ppocr/optimizer/__init__.py": BUILDER.format(kind="float"),
    "ppcls/optimizer/__init__.py": "import paddle" + BUILDER.format(kind="paddle.regularizer.L2Decay"),
    "ppocr/optimizer/optimizer.py": "",
    "ppcls/optimizer/optimizer.py": "",
    "tools/__init__.py": "",
    "tools/program.py": LOADER.format(name="load_config"),
    "ppcls/utils/config.py": LOADER.format(name="parse_config"),
    "paddlex/modules/base/trainer.py": "class BaseTrainer:\n    def __init__(self, config): self.config = config",
}
SUITES = pytest.mark.parametrize("suite", ["ppocr", "ppcls"])


@pytest.fixture(autouse=True)
def _stand_ins(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    compat.install()
    yield
    compat.uninstall()
    for name in [name for name in sys.modules if name.split(".")[0] in ("ppocr", "ppcls", "paddlex", "tools")]:
        del sys.modules[name]


def recogniser():
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        head = nn.Linear(6, 5, paddle.ParamAttr(regularizer=L2Decay(1e-4)))
        return nn.Sequential(("body", nn.Linear(4, 6)), ("norm", nn.LayerNorm(6)), ("head", head))


def build(suite, model=None, **config):
    model = recogniser() if model is None else model
    builder = importlib.import_module(f"{suite}.optimizer")
    return model, builder.build_optimizer({"name": "Muon", "lr": 0.01, **config}, model)


def gradients(model, seed=0):
    return [1e-3 * randn(*param.shape, seed=seed) * (param.ndim > 1) for param in model.parameters()]


@SUITES
def test_it_sees_the_model_spares_what_is_named_and_resumes(suite, tmp_path):
    config = {"beta1": 0.8, "epsilon": "1e-7", "weight_decay": 0.5, "no_weight_decay_name": "norm, bias"}
    (model, optimizer), (other, resumed) = (build(suite, **config) for _ in range(2))
    assert [spec.name for spec in optimizer.muon_state.specs if spec.is_muon] == ["body.weight"]
    step(optimizer, model.parameters(), gradients(model))
    np.testing.assert_array_equal(values(model.norm.weight), 1)
    paddle.save([optimizer.state_dict()], str(tmp_path / "latest.pdopt"))
    other.set_state_dict(model.state_dict())
    resumed.set_state_dict(paddle.load(str(tmp_path / "latest.pdopt"))[0])
    grads = gradients(model, 1)
    assert_same(*(dict(enumerate(step(o, m.parameters(), grads))) for m, o in ((model, optimizer), (other, resumed))))


@pytest.mark.parametrize(
    ("suite", "config", "decay", "l2"),
    [
        ("ppocr", {}, 0.01, 0),
        ("ppcls", {}, 0, 0),
        ("ppocr", {"weight_decay": None}, 0, 0),
        ("ppocr", {"regularizer": {"factor": 1e-3}}, 0, 1e-3),
        ("ppcls", {"regularizer": {"factor": 1e-3}}, 0, 1e-3),
        ("ppocr", {"regularizer": {"factor": 0.5}}, 0.5, 0),
        ("ppocr", {"regularizer": {"factor": 1e-3}, "weight_decay": 0.5}, 0.5, 0),
        ("ppcls", {"regularizer": {"factor": 1e-3}, "weight_decay": 0.5}, 0.5, 0),
        ("ppocr", {"momentum": 0.9, "weight_decay": 1e-3}, 0, 1e-3),
        ("ppcls", {"momentum": 0.9, "regularizer": {"factor": 0.016}}, 0, 0.016),
        ("ppcls", {"muon_extra_scale_factor": 0.2, "muon_version": 3, "nesterov": "true"}, 0, 0),
        ("ppcls", {"momentum": 0.9, "use_nesterov": True, "weight_decay": 1e-3}, 0, 1e-3),
    ],
)
def test_an_inherited_decay_means_what_it_did(suite, config, decay, l2):
    model, _ = build(suite, regularizer={"factor": 2e-3})  # An earlier optimizer's must not stay.
    model, optimizer = build(suite, model, **config)
    reference = MuonReference(values(model.body.weight), decay=decay, momentum=config.get("momentum", 0.95), sized=True)
    for seed in range(2):
        grads = gradients(model, seed)
        expected = reference.step(grads[0] + l2 * reference.weight, 0.01)
        assert relative_error(step(optimizer, model.parameters(), grads)[0], expected) < 1e-4


@pytest.mark.parametrize(("factor", "decay", "l2"), [(1e-3, 0, 0.25), (0.5, 0.25, 0)])
def test_the_decay_follows_a_schedule_that_writes_to_the_regularizer(factor, decay, l2):
    model, optimizer = build("ppocr", regularizer={"factor": factor})
    optimizer.regularization._coeff = 0.25
    weight, grads = values(model.body.weight), gradients(model)
    expected = MuonReference(weight, decay=decay, sized=True).step(grads[0] + l2 * weight, 0.01)
    assert relative_error(step(optimizer, model.parameters(), grads)[0], expected) < 1e-4


@pytest.mark.parametrize(
    "rate", [0.8, "8e-1", lr.LinearWarmup(lr.CosineAnnealingDecay(0.8, 10**5), 6000, 0, 0.8), lr.OneCycleLR(0.8, 500)]
)
def test_a_rate_for_sgd_is_refused_unless_the_config_insists(rate):
    model = recogniser()
    with pytest.raises(ValueError, match=r"rate for SGD.*try 0\.001.*allow_high_rate"):
        build("ppcls", model, lr=rate, regularizer={"factor": 1e-4})
    assert model.body.weight.regularizer is None
    assert build("ppcls", lr=rate, allow_high_rate="true")[1].get_lr() <= 0.8


def test_a_run_saved_under_adam_goes_on_and_one_under_momentum_is_refused():
    def saved_by(kind):
        model, schedule = recogniser(), lr.StepDecay(0.01, 1, 0.5)
        optimizer = kind(schedule, parameters=model.parameters())
        step(optimizer, model.parameters(), gradients(model))
        schedule.step()
        return optimizer.state_dict()

    _, optimizer = build("ppocr", lr=lr.StepDecay(0.01, 1, 0.5))
    for kind, filled_in in itertools.product(["Momentum", "SGD", "Adamax"], [{}, optimizer.state_dict()]):
        with pytest.raises(ValueError, match="pretrained weights"):  # PaddleDetection adds the keys that it misses.
            optimizer.set_state_dict(filled_in | saved_by(getattr(paddle.optimizer, kind)))
    optimizer.set_state_dict(saved_by(paddle.optimizer.Adam))
    assert (optimizer.get_lr(), optimizer.muon_state.counts.updates) == (0.005, 1)


def test_the_suites_own_log_gets_a_summary_that_does_not_grow_with_depth(monkeypatch):
    def logged(depth):
        lines = []
        log = SimpleNamespace(info=lambda text: lines.extend(text.splitlines()))
        monkeypatch.setitem(sys.modules, "ppocr.utils.logging", SimpleNamespace(get_logger=lambda: log))
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4)) for _ in range(depth)]
        model, optimizer = build("ppocr", nn.Sequential(*blocks, nn.Linear(4, 3)), regularizer={"factor": 3e-5})
        nn.functional.cross_entropy(model(paddle.randn([3, 4])), paddle.arange(3)).backward()
        optimizer.step()
        return lines

    lines = logged(20)
    assert len(lines) == len(logged(2)) <= 20
    for words in ("this step: 0.01\n", "Momentum: 0.95", "L2Decay of 3e-05", "output head"):
        assert words in "\n".join(lines)
    assert "_variance" not in "\n".join(lines)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="needs the model itself"):
        build("ppocr", recogniser().parameters())
    with pytest.raises(ValueError, match="Set clip_norm"):
        build("ppocr", grad_clip="ClipGradByGlobalNorm(1.0)")
    with noticed("'nrom'"):
        build("ppcls", no_weight_decay_name="bias nrom")
    with pytest.raises(ValueError, match="one_dim_param_no_weight_decay"):
        build("ppcls", one_dim_param_no_weight_decay="maybe")


@pytest.mark.parametrize(
    ("recipe", "module", "function"),
    [
        ("ppocr_rec.yml", "tools.program", "load_config"),
        ("ppocr_det.yml", "tools.program", "load_config"),
        ("pplcnet.yaml", "ppcls.utils.config", "parse_config"),
    ],
)
def test_a_recipe_overrides_its_base_and_a_loop_of_bases_is_refused(recipe, module, function, tmp_path):
    load, text = getattr(importlib.import_module(module), function), (RECIPES / recipe).read_text()
    (tmp_path / recipe).write_text(text)
    base = tmp_path / text.split("_BASE_: ")[1].split()[0]
    base.parent.mkdir(parents=True)
    base.write_text("{Global: {epochs: 3}, Optimizer: {name: Adam, lr: {name: Cosine}}}")
    config = load(str(tmp_path / recipe))
    assert (config["Global"], config["Optimizer"]["name"]) == ({"epochs": 3}, "Muon")
    assert config["Optimizer"]["lr"]["name"] == "Cosine"
    base.write_text(f"_BASE_: {tmp_path / recipe}")
    with pytest.raises(ValueError, match="its own _BASE_"):
        load(str(tmp_path / recipe))


def test_a_builder_is_patched_even_if_its_own_import_is_what_installs_muon(tmp_path):
    compat.uninstall()
    builder = tmp_path / "ppcls/optimizer/__init__.py"
    builder.write_text("from paddle_muon import compat; compat.install()\n" + builder.read_text())
    importlib.import_module("ppcls.optimizer")
    importlib.import_module("ppcls.utils.config")
    assert build("ppcls", regularizer={"factor": 1e-3}, weight_decay=0.5)[1]._weight_decay == 0.5


def test_paddlex_refuses_an_optimizer_that_it_would_drop():
    trainer = importlib.import_module("paddlex.modules.base.trainer").BaseTrainer
    assert trainer({"Train": {"basic_config_path": "muon.yml"}}).config
    with pytest.raises(ValueError, match=r"Train\.basic_config_path"):
        trainer({"Optimizer": {"name": "Muon"}})
