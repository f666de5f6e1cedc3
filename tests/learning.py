"""Models whose names tell nothing, and what an expert would declare of them."""

import numpy as np
import paddle
import paddle.nn.functional as F
from helpers import randn, values
from inference_models import TOKENS, WIDTH, Block, Design, data
from paddle import nn

from paddle_muon import FFNInfo, Muon, MuonParamInfo, QKVInfo

DECLARED = {
    r"a\.maps\.0\.": QKVInfo(4, 2, order="grouped"),
    r"c\.maps\.0\.": FFNInfo(),
    r"^z\.weight": MuonParamInfo(False),
}


class Net(nn.Layer):
    """It draws random numbers, moves a norm's statistics, and keeps a list."""

    def __init__(self, depth=2, fused=True, call=lambda block, x: block(x), dropout=0.1):
        super().__init__()
        self.x, self.norm, self.z = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1D(TOKENS), nn.Linear(WIDTH, 7)
        self.y = nn.LayerList([Block(Design(grouped=True), fused) for _ in range(depth)])
        for layer in (self.x, self.z):
            layer.weight.set_value(0.3 * randn(*layer.weight.shape))
        self.call, self.dropout, self.calls = call, dropout, []

    def forward(self, x):
        self.calls.append(len(self.calls))
        x = F.dropout(self.norm(self.x(x)), self.dropout)
        for block in self.y:
            x = self.call(block, x)
        return self.z(x)


def muon(model, declared, **options):
    given = {"muon_param_info_map": DECLARED, "infer_layouts": False} if declared else {}
    return Muon(0.02, **{"model": model, "adam_epsilon": 1e-4, **given, **options})


def train(model, optimizer, steps=range(3), passes=1):
    for step in steps:
        paddle.seed(step)
        for number in range(passes):
            model(data(10 * step + number)).astype("float32").square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def everything(model):
    return {name: values(tensor) for name, tensor in model.state_dict().items()} | {"next": np.float64(paddle.rand([]))}


def choices(optimizer):
    """For each matrix, "adamw" or its number of blocks."""
    specs = (spec for spec in optimizer.muon_state.specs if len(spec.shape) > 1)
    return [sum(spec.layout.unit_blocks().values()) if spec.is_muon else "adamw" for spec in specs]


def wanted(depth=2):
    return [1, "adamw", *[3, 2, 1, 1] * depth]
