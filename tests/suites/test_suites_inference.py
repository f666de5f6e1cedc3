"""`infer_param_infos` on a detector and on segmenters, under their own names and under meaningless ones."""

import re

import paddle
import pytest
from helpers import randn
from inference_models import renamed
from paddleseg import models
from ppdet import modeling

from paddle_muon import HeadsInfo, MuonParamInfo, QKVInfo, infer_param_infos

HEAD = MuonParamInfo(False)
pytestmark = pytest.mark.filterwarnings("ignore:When training")


def detr():
    backbone = modeling.ResNet(depth=18, ch_in=8, num_stages=1, return_idx=[0], freeze_at=-1, freeze_norm=False)
    sizes = {"hidden_dim": 16, "nhead": 2}
    layers = {"num_encoder_layers": 2, "num_decoder_layers": 2, "dim_feedforward": 24}
    transformer = modeling.DETRTransformer(num_queries=5, backbone_num_channels=64, **sizes, **layers)
    weights = {"class": 1, "bbox": 5, "giou": 2, "no_object": 0.1}  # It spoils its default by writing to it.
    head = modeling.DETRHead(3, **sizes, loss=modeling.DETRLoss(3, modeling.HungarianMatcher(), weights))
    batch = {
        "image": paddle.to_tensor(randn(2, 3, 16, 16)),
        "pad_mask": paddle.ones([2, 16, 16]),
        "gt_bbox": [paddle.to_tensor([[0.5, 0.5, 0.2, 0.2]])] * 2,
        "gt_class": [paddle.to_tensor([[1]], "int32")] * 2,
    }
    wanted = {
        "in_proj_weight": QKVInfo(2, order="concatenated"),
        r"(score_head|bbox_head.layers.2|embed)\.weight": HEAD,
    }
    return modeling.DETR(backbone, transformer, head, post_process=None), batch, wanted


def segformer():
    wanted = {r"linear_pred\.weight": HEAD}
    for stage, heads in enumerate([1, 2, 5, 8], 1):
        wanted[rf"block{stage}.*\.kv\.weight"] = QKVInfo(heads, order="concatenated", parts="kv")
        wanted |= {rf"block{stage}.*\.q\.weight": HeadsInfo(heads)} if heads > 1 else {}
    model = models.SegFormer(3, models.backbones.MixVisionTransformer_B0(), 32, False)
    return model, paddle.to_tensor(randn(2, 3, 64, 64)), wanted


def bisenet():
    wanted = {r"head\d?\.conv_1x1\.weight": HEAD}
    return models.BiSeNetV2(3, lambd=0.125), paddle.to_tensor(randn(2, 3, 64, 64)), wanted


def by_parameter(model, infos):
    named = model.named_parameters()
    return {param.name: value for name, param in named for key, value in infos.items() if re.search(key, name)}


@pytest.mark.parametrize("rename", [False, True])
@pytest.mark.parametrize("build", [detr, segformer, bisenet])
def test_it_finds_every_head_and_fused_weight(build, rename):
    model, batch, wanted = build()
    wanted = by_parameter(model, wanted)
    infos = infer_param_infos(renamed(model) if rename else model, lambda: model(batch))
    assert by_parameter(model, infos) == wanted
    assert infos.unknown == {}
