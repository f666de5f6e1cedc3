"""The user's weights stay in their own memory, and what the optimizer hands out costs its own size."""

import gc
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import allocation_bytes, parameter, randn, step, values
from paddle import nn
from reference import MuonReference, relative_error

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


@pytest.mark.cpu
@pytest.mark.parametrize("sharded", [False, True])
def test_the_state_is_freed_after_several_state_dicts(sharded, tmp_path):
    model = nn.Linear(64, 64)
    optimizer = Muon(model=model, offload="disk", offload_dir=tmp_path)
    if sharded and not hasattr(model, "sharded_state_dict"):
        pytest.skip("This Paddle has no distributed state dicts.")
    saved = [optimizer.sharded_state_dict(model.sharded_state_dict()) if sharded else optimizer.state_dict()]
    saved.append(optimizer.state_dict())
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del saved, optimizer
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("width", [8, 300])
def test_two_parameters_in_one_memory_get_both_updates_as_under_adamw(width, backend):
    start, grads = randn(width, width + 1), [randn(width, width + 1, seed=seed) for seed in (1, 2)]
    weights = [parameter(start), parameter(start)]
    weights[0]._share_buffer_to(weights[1])
    optimizer = Muon(0.05, weights, weight_decay=0, muon_exclude_patterns=[], backend=backend)
    wanted = sum(MuonReference(start, decay=0).step(grad, 0.05) for grad in grads)
    assert relative_error(step(optimizer, weights, grads)[0], wanted) < 1e-3


@pytest.mark.parametrize(("dtype", "steps_before"), [("bfloat16", 0), ("float32", 1)])
def test_two_parameters_in_one_memory_are_refused_where_an_update_would_be_lost(dtype, steps_before):
    weights = [parameter(randn(4, 6), dtype) for _ in range(2)]
    optimizer = Muon(0.05, weights, muon_exclude_patterns=[])
    for _ in range(steps_before):
        step(optimizer, weights, [randn(4, 6)] * 2)
    weights[0]._share_buffer_to(weights[1])
    before = values(weights[0])
    with pytest.raises(ValueError, match="in the same memory"):
        step(optimizer, weights, [randn(4, 6)] * 2)
    np.testing.assert_array_equal(values(weights[0]), before)
