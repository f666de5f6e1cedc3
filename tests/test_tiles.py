"""Symmetric products from the upper tiles. Small tiles stand in for a card's."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
import shapes
from helpers import parameter, randn, step, values
from hypothesis import given
from hypothesis import strategies as st
from reference import MuonReference, relative_error
from simulated_device.counters import counted

from paddle_muon import Muon
from paddle_muon.backends.base import Rates
from paddle_muon.backends.paddle_ops import PaddleBackend
from paddle_muon.backends.tiles import Tiling
from paddle_muon.ortho.cost import cheapest_method, method_cost
from paddle_muon.ortho.schedules import make_schedule

pytestmark = pytest.mark.measured

QUINTIC = make_schedule("quintic", None, None)
SMALL = Rates(tiling=Tiling(least_side=16, flops_per_byte=1.0))


def backend_with(rates):
    backend = PaddleBackend()
    backend.rates = rates
    return backend


@given(st.integers(1, 3), st.sampled_from([16, 32, 48, 64, 96, 128]), st.integers(0, 70), st.booleans())
def test_tiled_products_are_the_whole_ones(blocks, n, more, tall):
    backend, x = backend_with(SMALL), randn(blocks, n, n + more).astype(np.float64)
    r = x @ x.transpose(0, 2, 1)
    given = x.transpose(0, 2, 1) if tall and more else x
    assert relative_error(values(backend.gram(paddle.to_tensor(given.astype(np.float32).copy()))), r) < 1e-5
    a, b = (paddle.to_tensor(each.astype(np.float32)) for each in (r, r @ r / n))
    assert relative_error(values(backend.symmetric(a, b, 0.5, b, -3.0)), r @ r @ (0.5 * r - 3 * np.eye(n)) / n) < 1e-5


@pytest.mark.default_products
@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(128, 128), (96, 400), (448, 128)])
def test_a_tiled_step_is_as_close_to_float64(monkeypatch, shape, method):
    grad, errors = randn(*shape) * np.logspace(0, -2, shape[1]), []
    for rates in (Rates(), SMALL):
        monkeypatch.setattr(PaddleBackend, "rates", rates)
        param = parameter(np.zeros(shape))
        optimizer = Muon(0.05, [param], backend="paddle", ns_method=method, muon_exclude_patterns=[])
        (change,) = step(optimizer, [param], [grad])
        errors.append(relative_error(change, MuonReference(np.zeros(shape)).step(grad, 0.05)))
    assert errors[1] <= 1.1 * errors[0] + 1e-5


@pytest.mark.simulated
@pytest.mark.default_products
@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(128, 128), (96, 400), (448, 128), (40, 400)])
def test_the_cost_model_counts_the_flops_and_the_copies_that_the_device_sees(monkeypatch, shape, method):
    counts = []
    for rates in (Rates(), SMALL):
        monkeypatch.setattr(PaddleBackend, "rates", rates)
        optimizer = Muon(0.05, [parameter(randn(*shape))], backend="paddle", ns_method=method, muon_exclude_patterns=[])
        with counted() as each:
            optimizer.muon_engine.ortho(paddle.ones([2, *shape]))
        counts.append(each)
        assert each["flops"] == 2 * method_cost(method, *shape, QUINTIC, rates, with_copies=False)
    copied = (counts[1]["bytes"] - counts[0]["bytes"]) * SMALL.tiling.flops_per_byte
    assert counts[1]["flops"] + copied == 2 * method_cost(method, *shape, QUINTIC, SMALL)


def test_llama_3_8b_takes_at_most_85_percent_of_the_flops_of_whole_products():
    rows = [row for row in shapes.read_model(shapes.DEFAULT_FILE, "llama3-8b") if row.rule == "muon"]
    blocks = [(row.shape[0], width) for row in rows for width in row.widths * row.count]

    def total(rates, **options):
        methods = (cheapest_method(*block, QUINTIC, rates, "float16") for block in blocks)
        return sum(method_cost(method, *block, QUINTIC, rates, **options) for method, block in zip(methods, blocks))

    assert total(PaddleBackend.rates, with_copies=False) <= 0.85 * total(Rates())
    assert total(PaddleBackend.rates) < total(Rates())


@given(st.sampled_from(["wide", "tall", "square"]), st.integers(1, 300), st.integers(1, 8))
def test_a_product_is_tiled_only_where_the_tiles_fill_a_card_and_it_gains(kind, sixty_fours, ratio):
    tiling, n = Tiling(), 64 * sixty_fours
    inner = n if kind == "square" else ratio * n
    cut = tiling.cut(kind, n, inner)
    assert cut.strips == 1 or (n // cut.strips >= 2048 and tiling.cost(cut) < 2 * n * n * inner)
    assert replace(tiling, flops_per_byte=1e9).cut(kind, n, inner).strips == 1
