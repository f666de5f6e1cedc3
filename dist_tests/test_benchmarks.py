"""The benchmarks' own parts. They need PyTorch, so `make test-slow` runs them."""

import subprocess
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
