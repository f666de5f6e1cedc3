"""Cutting a range of a flattened tensor into boxes."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_muon.distributed.reshard import boxes_of


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_boxes_of_a_range_are_its_elements_in_order(shape, data):
    start, stop = (data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    whole, boxes = np.arange(math.prod(shape)).reshape(shape), list(boxes_of(shape, start, stop))
    assert [n for box in boxes for n in whole[np.ix_(*box)].ravel()] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape))
