"""PaddleSeg's builder. Its 2.8.0 loop fails under Paddle 3 with any optimizer, so the loop is ours."""

import paddle
import pytest
from helpers import assert_same, randn, values
from paddleseg.cvlibs import Config, SegBuilder
from paddleseg.utils import resume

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
    for name, owner in (("pdparams", model), ("pdopt", optimizer)):
        paddle.save(owner.state_dict(), str(tmp_path / f"iter_1/model.{name}"))
    other = build(tmp_path)
    resume(*other, str(tmp_path / "iter_1"))
    assert_same(train(*other, [1]), train(model, optimizer, [1]))


def test_a_typo_is_named(tmp_path):
    with pytest.raises(ValueError, match="Did you mean epsilon"):
        build(tmp_path, CONFIG.replace("epsilon", "epsillon"))


def test_a_decay_that_cannot_be_scaled_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="weight_decay_mult cannot scale"):
        build(tmp_path, CONFIG.replace("1e-1", "math:cos"))
