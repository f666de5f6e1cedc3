"""The even layout's pure parts, against lists of every element."""

import numpy as np
import pytest
from even_model import Trip, Wave, all_to_all_seconds, wave_seconds
from exchange_model import LAUNCH_SECONDS, Cluster
from layout_cases import CASES
from plan_shards import ADAMW, EVEN, exchange
from shapes import DEFAULT_FILE, read_model
from shard_plans import Cards, imbalance, items_of, ours, shares_of

from paddle_muon import Muon
from paddle_muon.core.layout import BlockView, Layout
from paddle_muon.distributed.assignment import even_length
from paddle_muon.distributed.block_plan import deal_blocks, edges, holders
from paddle_muon.distributed.flat_blocks import block_numbers

pytestmark = pytest.mark.cpu  # It makes no step.


def read(vector, view):
    sizes, strides = zip(*view.dims)
    return np.lib.stride_tricks.as_strided(vector[view.offset :], sizes, [8 * s for s in strides]).reshape(view.shape)


@pytest.mark.parametrize("name", CASES)
def test_every_element_reaches_its_place_in_one_block_and_no_cell_lies_in_two(name):
    layout = Muon(**CASES[name].build()[1]).muon_state.specs[0].layout
    elements = np.arange(layout.units * layout.unit_size)
    numbers = block_numbers(layout, elements)
    for ranks in (2, 3, 7, 64):
        length, seen = even_length(len(elements), ranks), []
        cells = numbers.reshape(-1, layout.cell_width(length))
        assert (cells == cells[:, :1]).all()
        for bundle in (x for each in deal_blocks([layout], [length], ranks, min, 40) for own in each for x in own):
            blocks, holding = read(elements, bundle.view), holders(bundle.piece, length)
            stored = np.sort(blocks.ravel())
            np.testing.assert_array_equal(read(stored, bundle.packed(0)), blocks)
            assert np.diff(edges(bundle.piece, length)).tolist() == np.bincount(stored // length - holding[0]).tolist()
            seen += [set(numbers[block].ravel()) for block in blocks]
        assert sorted(seen, key=min) == [{number} for number in range(numbers.max() + 1)]


def test_experts_stay_where_they_are_stored_if_that_is_level():
    layout = Layout((BlockView(0, (), ((8, 4),), ((4, 1),)),), 4)
    (dealt,) = deal_blocks([layout] * 3, [32] * 3, 4, min, 1000)
    assert [[bundle.first for bundle in own] for own in dealt] == [[rank] * 3 for rank in range(4)]


def test_an_all_to_all_takes_its_busiest_network_card_and_the_next_travels_during_the_products():
    cluster = Cluster(network_gb_s=1, latency_us=8, channels=2, product_tflops=1, memory_gb_s=1e9)
    elements = np.array([[0, 5e5, 5e5, 5e5], *[[0] * 4] * 3])
    trip = Trip(elements, np.array([1e12, 0, 0, 0]), np.zeros(4), np.array([0, 0, 1, 1]))
    travel = LAUNCH_SECONDS + 8e-6 + 2 * (1e-3 + 4e-6)
    assert all_to_all_seconds(trip, cluster) == pytest.approx(travel)
    assert wave_seconds(Wave(0, [trip] * 3), cluster) == pytest.approx(3 + 2 * travel)


@pytest.mark.parametrize(
    ("model", "cards", "longer"), [("llama3-8b", Cards(64, 8), 0.01), ("deepseek-v3", Cards(256, 8, 64), 0.024)]
)
def test_the_modelled_step_is_close_to_adamws_and_the_state_is_even(model, cards, longer):
    rows = read_model(DEFAULT_FILE, model)
    found = exchange(rows, cards, Cluster(), overlap=True)
    assert found[EVEN].time.step <= (1 + longer) * found[ADAMW].time.step
    assert not found[EVEN].traffic["collectives.reduce"] + found[EVEN].traffic["collectives.broadcast"]
    assert imbalance([x.state_bytes for x in shares_of(ours(items_of(rows), cards, even=True), cards.count)]) <= 1.01


def test_a_plain_matrix_has_wide_cells_whatever_its_sides():
    layout = Layout((BlockView(0, (), ((4096, 5461),), ((5461, 1),)),))
    assert 128 <= layout.cell_width(even_length(layout.unit_size, 3)) <= 1 << 14
