"""PaddleDetection's own `Trainer`, on a small YOLO and pictures of rectangles."""

import json

import cv2
import numpy as np
import paddle
import pytest
from helpers import assert_same, values
from ppdet.core.workspace import load_config
from ppdet.engine import Trainer

CONFIG = """
epoch: 2
snapshot_epoch: 1
log_iter: 1
use_gpu: false
worker_num: 0
metric: COCO
num_classes: 2
save_dir: {folder}/{name}
architecture: YOLOv3
YOLOv3: {{backbone: ResNet, neck: YOLOv3FPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess}}
ResNet: {{depth: 18, ch_in: 8, num_stages: 1, return_idx: [0], freeze_at: -1, freeze_norm: false, norm_decay: 0.001}}
YOLOv3Head: {{anchors: [[8, 8]], anchor_masks: [[0]], loss: YOLOv3Loss}}
YOLOv3Loss: {{downsample: [4]}}
BBoxPostProcess: {{decode: {{name: YOLOBox}}, nms: {{name: MultiClassNMS}}}}
TrainDataset: !COCODataSet
  dataset_dir: {folder}
  image_dir: .
  anno_path: boxes.json
  data_fields: [image, gt_bbox, gt_class, is_crowd]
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
        return Trainer(load_config(str(tmp_path / f"{name}.yml")), mode="train")

    return make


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


def test_adamw_is_left_alone_and_its_state_is_not_taken_for_muons(make, tmp_path):
    adamw = make("adamw", "AdamW")
    adamw.train()
    assert type(adamw.optimizer) is paddle.optimizer.AdamW
    with pytest.raises(ValueError, match="another optimizer's"):
        make("muon").resume_weights(str(next(tmp_path.glob("adamw/**/0.pdparams"))))
