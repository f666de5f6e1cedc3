import numpy as np
import pytest
from helpers import values
from reference import MuonReference, relative_error

from paddle_muon import Muon, compat


@pytest.fixture(autouse=True)
def _installed():
    compat.install()
    yield
    compat.uninstall()


@pytest.fixture
def first_step(monkeypatch):
    """Compares the first update of every plain matrix and convolution with the reference. Gives the names checked."""
    checked, stock = [], Muon._step_with

    def step(optimizer, pairs):
        pairs, engine = [pair for pair in pairs if pair[1] is not None], optimizer.muon_state
        before = {id(param): (values(param), values(grad)) for param, grad in pairs}
        stock(optimizer, pairs)
        for spec in engine.specs if engine.counts.updates == 1 else ():
            if spec.is_muon and id(spec.param) in before and spec.choice.form.groups == 1 and not spec.choice.info:
                matrices = [*before[id(spec.param)], values(spec.param)]
                weight, grad, after = (x if x.ndim == 2 else x.reshape(len(x), -1).T for x in matrices)
                rate = optimizer.get_lr() * spec.group.get("learning_rate", 1)
                decay = spec.group.get("weight_decay", optimizer._weight_decay)
                grad = grad + weight * (spec.regularizer._coeff if spec.regularizer else 0)
                expected = MuonReference(np.ascontiguousarray(weight), decay=decay, sized=True).step(grad, rate)
                assert relative_error(after - weight, expected) < 1e-2, spec.name
                checked.append(spec.name)

    monkeypatch.setattr(Muon, "_step_with", step)
    return checked
