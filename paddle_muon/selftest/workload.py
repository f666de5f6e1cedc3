"""The small model that the checks train. Its gradients are made up, so that any process can repeat any rank's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle import memory
from ..optimizer import Muon
from ..params.infos import FFNInfo

LR, DECAY, MOMENTUM, START = 0.02, 0.1, 0.95, 0.5
# A square, a tall and an odd-sized matrix, a strided pair of blocks, an expert stack, and a vector for AdamW.
LARGE = [(256, 256), (512, 256), (33, 50), (256, 1024), (3, 24, 40), (20_000,)]
SMALL = [(32, 32), (64, 32), (33, 50), (32, 128), (3, 24, 40), (5_000,)]
FUSED = 3
MIXED = ["float32", "float16"] * 3


class WrongResult(Exception):
    """A check ran to its end, and its numbers are wrong."""


class Model(nn.ParameterList):
    """Every weight starts at a value that all dtypes hold exactly."""

    def __init__(self, shapes: Sequence[Sequence[int]] = SMALL, dtypes: Sequence[str] = MIXED) -> None:
        weights = (paddle.full(shape, START, "float32").astype(dtype) for shape, dtype in zip(shapes, dtypes))
        super().__init__([memory.as_parameter(weight) for weight in weights])

    def forward(self, gradients: Sequence[np.ndarray]) -> Tensor:
        """A loss that has these gradients."""
        return sum((p.astype("float32") * paddle.to_tensor(grad)).sum() for p, grad in zip(self, gradients))

    def muon(self, **options: Any) -> Muon:
        layouts = {self[FUSED].name: FFNInfo(order="interleaved")} if len(self) > FUSED else None
        return Muon(LR, model=self, weight_decay=DECAY, momentum=MOMENTUM, muon_param_info_map=layouts, **options)

    def gradients(self, step: int, replicas: Sequence[int] = (0,)) -> list[np.ndarray]:
        """The mean over these data-parallel replicas."""
        return [
            np.mean([made_up(param.shape, number, step, replica) for replica in replicas], 0)
            for number, param in enumerate(self)
        ]

    def step(self, optimizer: Any, gradients: Sequence[np.ndarray]) -> None:
        for param, grad in zip(self, gradients):
            param.main_grad = paddle.to_tensor(grad)
        optimizer.step()

    def weights(self) -> list[np.ndarray]:
        return [param.astype("float32").numpy() for param in self]


def made_up(shape: Sequence[int], *seed: int) -> np.ndarray:
    """Multiples of 1/32, which bf16 holds exactly, as it does the sum of two. Paddle's random state is left alone."""
    return np.random.default_rng(seed).integers(-64, 65, shape).astype(np.float32) / 32
