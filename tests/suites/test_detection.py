"""PaddleDetection's own `Trainer`, on a small YOLO and pictures of rectangles."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import paddle
import pytest
from helpers import assert_same, values
from ppdet.core.workspace import global_config, load_config
from ppdet.engine import Trainer
from ppdet.modeling.assigners import TaskAlignedAssigner
from ppdet.optimizer import OptimizerBuilder

RECIPE = Path(__file__).parents[2] / "tools/recipes/ppyoloe.yml"
COMMON = """
epoch: 2
snapshot_epoch: 1
log_iter: 1
use_gpu: false
worker_num: 0
metric: COCO
num_classes: 2
save_dir: {folder}/{name}
architecture: YOLOv3
TrainDataset: !COCODataSet
  dataset_dir: {folder}
  image_dir: .
  anno_path: boxes.json
  data_fields: [image, gt_bbox, gt_class, is_crowd]
"""
# The release on PyPI has no configs. This is a shrunk PP-YOLOE with the stock optimizer.
PPYOLOE = (
    COMMON
    + """
YOLOv3: {{backbone: CSPResNet, neck: CustomCSPPAN, yolo_head: PPYOLOEHead, post_process: null}}
width_mult: 0.0625
CSPResNet: {{layers: [1, 1, 1, 1], return_idx: [1, 2, 3]}}
CustomCSPPAN: {{out_channels: [256, 128, 64], block_num: 1, act: swish}}
PPYOLOEHead:
  static_assigner_epoch: 0
  static_assigner: {{name: ATSSAssigner}}
  assigner: {{name: TaskAlignedAssigner, topk: 3}}
  nms: {{name: MultiClassNMS}}
TrainReader:
  sample_transforms: [Decode: {{}}, Resize: {{target_size: [64, 64], keep_ratio: false}}]
  batch_transforms: [NormalizeImage: {{}}, Permute: {{}}, PadGT: {{}}]
  batch_size: 2
  collate_batch: true
LearningRate: {{base_lr: 0.001, schedulers: [!PiecewiseDecay {{milestones: [1], use_warmup: false}}]}}
OptimizerBuilder:
  optimizer: {{type: Momentum, momentum: 0.9, use_nesterov: true}}
  regularizer: {{type: L2, factor: 0.0005}}
"""
)
CONFIG = (
    COMMON
    + """
YOLOv3: {{backbone: ResNet, neck: YOLOv3FPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess}}
ResNet: {{depth: 18, ch_in: 8, num_stages: 1, return_idx: [0], freeze_at: -1, freeze_norm: false, norm_decay: 0.001}}
YOLOv3Head: {{anchors: [[8, 8]], anchor_masks: [[0]], loss: YOLOv3Loss}}
YOLOv3Loss: {{downsample: [4]}}
BBoxPostProcess: {{decode: {{name: YOLOBox}}, nms: {{name: MultiClassNMS}}}}
TrainReader:
  sample_transforms: [Decode: {{}}]
  batch_transforms:
  - NormalizeBox: {{}}
  - PadBox: {{num_max_boxes: 1}}
  - BboxXYXY2XYWH: {{}}
  - NormalizeImage: {{}}
  - Permute: {{}}
  - Gt2YoloTarget: {{anchors: [[8, 8]], anchor_masks: [[0]], downsample_ratios: [4]}}
  batch_size: 2
  shuffle: false
LearningRate: {{base_lr: 0.01, schedulers: [!PiecewiseDecay {{milestones: [1], use_warmup: false}}]}}
OptimizerBuilder:
  regularizer: {{type: L2, factor: 0.0005}}
  optimizer:
    type: {optimizer}
    weight_decay: 0.5
    param_groups: [{{params: [backbone], learning_rate: 0.5}}]
"""
)


@pytest.fixture
def make(tmp_path):
    rng, images, boxes = np.random.default_rng(0), [], []
    for number in range(4):
        cv2.imwrite(str(tmp_path / f"{number}.png"), rng.integers(255, size=(16, 16, 3), dtype=np.uint8))
        images.append({"id": number, "file_name": f"{number}.png", "width": 16, "height": 16})
        box = {"bbox": [number, 2, 8, 8], "area": 64, "iscrowd": 0, "category_id": number % 2}
        boxes.append({"id": number, "image_id": number, **box})
    categories = [{"id": number, "name": str(number)} for number in range(2)]
    (tmp_path / "boxes.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))

    def make(name, optimizer="Muon"):
        (tmp_path / f"{name}.yml").write_text(CONFIG.format(folder=tmp_path, name=name, optimizer=optimizer))
        return trainer_of(tmp_path / f"{name}.yml")

    yield make
    for section in ("OptimizerBuilder", "TrainReader", "YOLOv3"):  # The next config would be merged into them.
        global_config[section].clear()


def trainer_of(path):
    with paddle.utils.unique_name.guard():  # Its parameters are named as in a new process.
        return Trainer(load_config(str(path)), mode="train")


def weights(trainer):
    return {name: values(tensor) for name, tensor in trainer.model.state_dict().items()}


def test_it_trains_with_muon_and_resumes_with_the_same_updates(make, first_step, tmp_path):
    whole = make("whole")
    whole.train()
    assert whole.optimizer._weight_decay == 0.5
    assert {name.split(".")[0] for name in first_step} >= {"backbone", "neck"}
    rest = make("rest")
    rest.resume_weights(str(next(tmp_path.glob("whole/**/0.pdparams"))))
    rest.train()
    assert_same(weights(rest), weights(whole))


def test_adamw_is_left_alone_and_its_run_goes_on_under_muon(make, tmp_path):
    adamw = make("adamw", "AdamW")
    adamw.train()
    assert type(adamw.optimizer) is paddle.optimizer.AdamW
    muon = make("muon")
    muon.resume_weights(str(next(tmp_path.glob("adamw/**/0.pdparams"))))
    assert (muon.start_epoch, muon.optimizer.muon_state.counts.updates) == (1, 2)
    muon.train()
    assert muon.optimizer.get_lr() == adamw.optimizer.get_lr()


def test_a_regularizer_that_is_turned_off_means_no_decay():
    builder = OptimizerBuilder(regularizer=None, optimizer={"type": "Muon"})
    assert builder(0.001, paddle.nn.Linear(4, 4))._weight_decay == 0


def test_the_recipe_for_ppyoloe_keeps_the_l2_finds_the_heads_and_resumes(make, tmp_path, monkeypatch):
    assign = TaskAlignedAssigner.forward  # It mixes int32 and int64, which Paddle 3 refuses under any optimizer.
    monkeypatch.setattr(TaskAlignedAssigner, "forward", lambda *x, **y: assign(*x[:5], x[5].cast("int64"), *x[6:], **y))
    shutil.copy(RECIPE, tmp_path)
    (tmp_path / "ppyoloe").mkdir()

    def make_trainer(name):
        (tmp_path / "ppyoloe/ppyoloe_plus_crn_s_80e_coco.yml").write_text(PPYOLOE.format(folder=tmp_path, name=name))
        return trainer_of(tmp_path / RECIPE.name)

    whole = make_trainer("whole")
    whole.train()
    assert "Decoupled weight decay: 0\nL2Decay of 0.0005" in whole.optimizer.summary(brief=True)
    kernels = [spec for spec in whole.optimizer.muon_state.parameters.trainable() if spec.param.ndim == 4]
    assert {spec.name.split(".")[1] for spec in kernels if "head" in spec.choice.reason} == {"pred_cls", "pred_reg"}
    rest = make_trainer("rest")
    rest.resume_weights(str(next(tmp_path.glob("whole/**/0.pdparams"))))
    rest.train()
    assert_same(weights(rest), weights(whole))
