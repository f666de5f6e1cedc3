"""PaddleSeg's builder. Its 2.8.0 loop fails under Paddle 3 with any optimizer, so the loop is ours."""

from pathlib import Path

import paddle
import pytest
from helpers import assert_same, randn, values
from paddleseg.cvlibs import Config, SegBuilder, manager
from paddleseg.models.backbones.stdcnet import STDCNet
from paddleseg.utils import resume

RECIPE = Path(__file__).parents[2] / "tools/recipes/ppliteseg.yml"
# The release on PyPI has no configs. This is a shrunk PP-LiteSeg with the stock optimizer.
PPLITESEG = """
batch_size: 2
iters: 4
train_dataset: {type: Dataset}
model: {type: PPLiteSeg, num_classes: 2, backbone: {type: Small}, arm_out_chs: [8, 8, 8], cm_out_ch: 8}
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.01, end_lr: 0}
optimizer: {type: SGD, momentum: 0.9, weight_decay: 4.0e-5}
"""
CONFIG = """
batch_size: 2
iters: 4
train_dataset: {type: Dataset}
model: {type: BiSeNetV2, num_classes: 3, lambd: 0.125}
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.01, end_lr: 0}
optimizer:
  _inherited_: false
  type: Muon
  weight_decay: 1e-1
  epsilon: 1e-6
  grad_clip_cfg: {name: ClipGradByGlobalNorm, clip_norm: 1.0}
  custom_cfg: [{name: aux_head, lr_mult: 5e-1, weight_decay_mult: 2}, {name: nothing}]
"""


@manager.BACKBONES.add_component
def Small():
    return STDCNet(base=16, layers=[1, 1, 1])


def build(tmp_path, text=CONFIG):
    (tmp_path / "seg.yml").write_text(text)
    builder = SegBuilder(Config(str(tmp_path / "seg.yml"), checker=type("", (), {"apply_all_rules": id})))
    return builder.model, builder.optimizer


def train(model, optimizer, steps):
    for number in steps:
        paddle.seed(number)
        sum(each.square().mean() for each in model(paddle.to_tensor(randn(2, 3, 64, 64, seed=number)))).backward()
        optimizer.step()
        optimizer._learning_rate.step()
        model.clear_gradients()
    return {name: values(tensor) for name, tensor in model.state_dict().items()}


def test_it_builds_muon_which_resumes_with_the_same_updates(first_step, tmp_path):
    model, optimizer = build(tmp_path)
    train(model, optimizer, [0])
    assert len(first_step) > 20
    assert (optimizer._epsilon, optimizer._param_groups[0]["weight_decay"]) == (1e-6, 0.2)
    assert_resumes(model, optimizer, tmp_path, CONFIG)


def assert_resumes(model, optimizer, tmp_path, text):
    for name, owner in (("pdparams", model), ("pdopt", optimizer)):
        paddle.save(owner.state_dict(), str(tmp_path / f"iter_1/model.{name}"))
    other = build(tmp_path, text)
    resume(*other, str(tmp_path / "iter_1"))
    assert_same(train(*other, [1]), train(model, optimizer, [1]))


def test_a_typo_is_named(tmp_path):
    with pytest.raises(ValueError, match="Did you mean epsilon"):
        build(tmp_path, CONFIG.replace("epsilon", "epsillon"))


def test_a_decay_that_cannot_be_scaled_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="weight_decay_mult cannot scale"):
        build(tmp_path, CONFIG.replace("1e-1", "math:cos"))


def test_the_recipe_keeps_sgds_l2_finds_the_heads_and_resumes(tmp_path):
    (tmp_path / "quick_start").mkdir()
    (tmp_path / "quick_start/pp_liteseg_optic_disc_512x512_1k.yml").write_text(PPLITESEG)
    model, optimizer = build(tmp_path, RECIPE.read_text())
    train(model, optimizer, [0])
    assert "Decoupled weight decay: 0\nL2Decay of 4e-05" in optimizer.summary(brief=True)
    heads = [spec.name for spec in optimizer.muon_state.specs if "head" in spec.choice.reason]
    assert heads == [f"seg_heads.{number}.conv_out.weight" for number in range(3)]
    assert_resumes(model, optimizer, tmp_path, RECIPE.read_text())


def test_with_no_key_the_decay_is_that_of_its_adamw(tmp_path):
    text = PPLITESEG.replace("SGD, momentum: 0.9, weight_decay: 4.0e-5", "Muon")
    assert build(tmp_path, text)[1]._weight_decay == build(tmp_path, text.replace("Muon", "AdamW"))[1]._weight_decay
