"""The benchmarks' own parts. They need PyTorch, so `make test-slow` runs them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import randn
from reference import MuonReference, relative_error

from paddle_muon.backends.base import Operands
from paddle_muon.core.layout import BlockView
from paddle_muon.ortho.methods import Orthogonalizer
from paddle_muon.ortho.schedules import make_schedule

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("rows", "cols"), [(64, 64), (64, 256), (256, 64)])
def test_the_default_backend_written_in_pytorch_makes_muons_update(rows, cols):
    import torch
    from torch_backend import Torch

    backend, grad = Torch(), randn(rows, cols)
    operands = Operands(torch.tensor(grad).flatten(), torch.zeros(grad.size), torch.zeros(grad.size))
    parts = [(operands, BlockView(0, (), ((rows, cols),), ((cols, 1),)))]
    ortho = Orthogonalizer(backend, make_schedule("quintic", None, None), "auto", "float32")
    backend.descend(parts, ortho(*backend.directions(parts, 0.95, True, None)), 1.0, 0.2 * max(rows, cols) ** 0.5)
    expected = MuonReference(np.zeros_like(grad)).step(grad, 1.0)
    assert relative_error(operands.weight.numpy().reshape(rows, cols), expected) < 1e-4


KERNELS_ON_PYTORCH = """
from simulated_device.poses.kernels import mend_interpreter
mend_interpreter()
import benchmark_kernels as tool

tool.Torch.device, tool.Torch.capability = lambda _: 0, lambda *_: (9, 0)
layer = [{"shape": [16, 80], "rule": "muon", "column_blocks": [48, 16, 16]}, {"shape": [16, 16], "rule": "muon"}]
for parts in tool.model_parts(layer, 2):
    tool.ours(tool.fused(), "float16", parts)[0]()
    print(tool.error(-tool.blocks_of(parts, "weight"), tool.exact(tool.blocks_of(parts, "grad"), tool.SIMPLE)))
"""


def test_the_gpu_benchmark_still_drives_the_kernels():
    """It must be ready for the few minutes in which a card is at hand."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command, tools = [sys.executable, "-c", KERNELS_ON_PYTORCH], Path(__file__).parents[1] / "tools"
    errors = subprocess.run(command, cwd=tools, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()
    assert len(errors) == 2
    assert max(map(float, errors)) < 1e-2


def test_the_patch_for_tma_stores_still_applies():
    subprocess.run(["git", "apply", "--check", "tools/tma_stores.patch"], cwd=Path(__file__).parents[1], check=True)


def test_a_contender_that_has_used_its_budget_takes_no_more_turns():
    from contenders import Contender, race

    class Timed(Contender):
        schedule, turns = None, 0

        def timed_step(self):
            self.turns += 1
            return self.rows

    entrants = {"quick": Timed(1.0), "slow": Timed(6.0), "crawling": Timed(50.0)}
    assert [row["seconds"] for row in race(entrants, 3, budget=10).values()] == [1, 6, 50]
    assert [each.turns for each in entrants.values()] == [4, 2, 1]
