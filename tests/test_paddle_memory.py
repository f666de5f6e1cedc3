"""What we rely on in Paddle's private API, so that an upgrade that changes it fails here first."""

import numpy as np
import paddle
import pytest
from helpers import parameter, values

from paddle_muon._paddle import autograd, memory


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_strided_view_of_a_span_reads_and_writes_in_place(dtype):
    base = paddle.arange(20, dtype="float32").astype(dtype)
    view = memory.strided(memory.span(base, 4, 20), 1, ((2, 6), (2, 2)))
    assert values(view.clone()).tolist() == [[5, 7], [11, 13]]
    memory.write(view, paddle.zeros([4]))
    assert np.flatnonzero(values(base) == 0).tolist() == [0, 5, 7, 11, 13]


@pytest.mark.parametrize("start", [0, 2, 16])
def test_the_bits_of_a_span_are_its_own_memory(start):
    base = paddle.arange(32, dtype="float32").astype("bfloat16")
    bits = memory.bits(memory.span(base, start, start + 8))
    assert bits.clone().numpy().tobytes() == base.numpy()[start : start + 8].tobytes()
    assert bits.data_ptr() == memory.address(base, start)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_view_with_its_own_size_shares_its_memory_and_keeps_it_alive(dtype):
    base = paddle.arange(32, dtype="float32").astype(dtype)
    view = memory.with_own_size(memory.shaped(memory.span(base, 4, 10), [2, 3]))
    assert view.data_ptr() == memory.address(base, 4)
    del base
    paddle.zeros([32], dtype)
    assert values(view).tolist() == [[4, 5, 6], [7, 8, 9]]


def test_a_rehomed_parameter_keeps_its_shape_and_its_home_through_loading_and_release():
    param, buffer = parameter(np.ones((2, 3))), paddle.zeros([8])
    memory.rehome(param, memory.span(buffer, 2, 8))
    param.set_value(np.full((2, 3), 4, np.float32))
    assert values(buffer).tolist() == [0, 0, 4, 4, 4, 4, 4, 4]
    if memory.CAN_RELEASE:
        memory.release(param)
        assert list(param.shape) == [2, 3]
        assert not (param._is_initialized() and param._holder_size())


@pytest.mark.parametrize("before", ["nothing", "a gradient", "a cleared gradient"])
def test_backward_accumulates_into_an_attached_gradient_and_then_calls_the_hook(before):
    param, buffer, seen = parameter(np.ones((2, 3))), paddle.zeros([6]), []
    if before != "nothing":
        param.sum().backward()
    if before == "a cleared gradient":
        param.clear_gradient(True)
    autograd.attach_gradient(param, buffer)
    autograd.after_backward(param, lambda: seen.append(buffer.sum().item()))
    for _ in range(2):
        (param + param).sum().backward()
    assert seen == [12, 24]


def test_numpy_and_paddle_share_memory_both_ways():
    array = np.zeros(4, np.float32)
    memory.to_numpy(memory.span(memory.from_numpy(array), 1, 3))[:] = 2
    assert array.tolist() == [0, 2, 2, 0]
    with pytest.raises(ValueError, match="float32"):
        memory.to_numpy(paddle.ones([2], "float64"))


def test_host_memory_is_viewed_in_place_whatever_the_current_device():
    array, tracer, elsewhere = (
        np.zeros(6, np.float32),
        paddle.base.framework._dygraph_tracer(),
        paddle.base.core.Place(),
    )
    tensor, place = memory.from_numpy(array), tracer._expected_place
    tracer._expected_place = elsewhere
    try:
        view = memory.flat(memory.shaped(memory.span(tensor, 2, 6), [2, 2]))
    finally:
        tracer._expected_place = place
    assert view.data_ptr() == array[2:].ctypes.data


def test_a_transfer_writes_into_the_view():
    array = np.zeros(4, np.float32)
    memory.transfer(memory.span(memory.from_numpy(array), 1, 3), paddle.ones([2]), blocking=True)
    assert array.tolist() == [0, 1, 1, 0]
