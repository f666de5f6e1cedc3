import numpy as np
import pytest
from helpers import randn, step, values
from layout_cases import CASES
from reference import MuonReference, relative_error

from paddle_muon import Muon


@pytest.mark.parametrize("name", CASES)
def test_each_layout_matches_the_float64_reference(name, backend):
    case = CASES[name]
    model, options = case.build()
    optimizer = Muon(0.05, backend=backend, muon_version=2, **options)
    reference = MuonReference(values(model.weight), case.blocks, version=2)
    for seed in range(3):
        grad = randn(*case.shape, seed=seed)
        (change,) = step(optimizer, [model.weight], [grad])
        assert relative_error(change, reference.step(grad, 0.05)) < 1e-4
    assert relative_error(values(optimizer.state_dict()["weight.moment1_0"]), reference.moment) < 1e-6
