"""The two forms in which a tensor's state goes into Paddle's distributed checkpoint."""

import paddle
import paddle.distributed as dist
import pytest

from paddle_muon.checkpoint.flex_ranges import as_saved, in_either_form


@pytest.fixture
def second_of_two_shards():
    elements = slice(3, 8)
    weight = dist.ShardedWeight("w", paddle.zeros([5]), (2, 6), (2, 12), (0, 6), True, elements)
    return {"w": in_either_form(weight, elements, as_table=False)}


@pytest.mark.parametrize(("saved", "offset"), [((2, 12), (0, 6)), ((2, 1, 12), (1, 0, 3))])
def test_a_load_takes_the_form_that_was_saved(second_of_two_shards, saved, offset):
    assert as_saved(second_of_two_shards, {"w": saved})["w"].global_offset == offset


def test_a_table_of_another_tensor_parallel_degree_is_refused(second_of_two_shards):
    with pytest.raises(ValueError, match="the tensor-parallel degree that saved it"):
        as_saved(second_of_two_shards, {"w": (4, 1, 6)})
