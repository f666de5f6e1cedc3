"""The user's weights stay in their own memory, and what the optimizer hands out costs its own size."""

import gc

import numpy as np
import paddle
import pytest
from helpers import allocation_bytes, parameter, randn, step, values
from paddle import nn

from paddle_muon import Muon


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("frozen_heap", [False, True])
def test_views_and_ties_follow_many_tiny_weights(dtype, frozen_heap, backend):
    model = nn.LayerList([nn.Linear(4, 6) for _ in range(130)]).to(dtype=dtype)
    weights, tied = [layer.weight for layer in model], parameter(randn(4, 6), dtype)
    weights[3]._share_buffer_to(tied)
    rows, addresses = weights[8].detach()[:2], [param.data_ptr() for param in model.parameters()]
    if frozen_heap:
        gc.freeze()
    try:
        changes = step(Muon(0.05, model=model, backend=backend), weights, [randn(4, 6)] * 130)
    finally:
        gc.unfreeze()
    assert changes[3].any() and changes[8].any()
    np.testing.assert_array_equal(values(tied), values(weights[3]))
    np.testing.assert_array_equal(values(rows), values(weights[8])[:2])
    assert [param.data_ptr() for param in model.parameters()] == addresses


@pytest.mark.parametrize("offload", [None, "disk", pytest.param("host", marks=pytest.mark.card)])
@pytest.mark.parametrize("momentum", ["float32", "bfloat16", "int8"])
def test_each_tensor_of_a_state_dict_has_an_allocation_of_its_own_size(offload, momentum, tmp_path):
    model = nn.LayerList([nn.Linear(64, 64) for _ in range(8)]).to(dtype="bfloat16")
    directory = tmp_path if offload == "disk" else None
    optimizer = Muon(model=model, offload=offload, offload_dir=directory, momentum_dtype=momentum)
    step(optimizer, model.parameters(), [randn(*param.shape) for param in model.parameters()])
    tensors = list(filter(paddle.is_tensor, optimizer.state_dict().values()))
    assert len(tensors) >= 8 * 5
    for tensor in tensors:
        assert allocation_bytes(tensor) <= tensor.numpy().nbytes + 256
