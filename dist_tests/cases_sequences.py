"""Sep and context parallelism: ranks that share each sequence."""

import numpy as np
import paddle
import pytest
from helpers import randn, values
from paddle import nn
from paddle.distributed import fleet
from ranks import make_muon as make_muon_with_layouts
from reference import relative_error
from registry import case

from paddle_muon import load_checkpoint, run_check, save_checkpoint

LENGTH = 32


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv_proj, self.gate_up_proj, self.lm_head = nn.Linear(8, 32), nn.Linear(32, 12), nn.Linear(12, 5)
        for seed, param in enumerate(self.parameters()):
            param.set_value(0.3 * randn(*param.shape, seed=seed))

    def forward(self, seed, tokens=slice(None)):
        """Some tokens' share of a sequence's mean loss."""
        x = paddle.to_tensor(randn(LENGTH, 8, seed=seed)[tokens])
        return self.lm_head(self.gate_up_proj(self.qkv_proj(x).tanh()).tanh()).square().sum() / LENGTH


def assert_matches_one_process(context, wrap, sequences, own_loss):
    model, twin = Model(), Model()
    wrapped = fleet.distributed_model(model)
    optimizer, alone = wrap(make_muon_with_layouts(model)), make_muon_with_layouts(twin)
    before = [values(param) for param in twin.parameters()]
    for number in range(3):
        own_loss(wrapped, 10 * number).backward()
        (sum(twin(10 * number + each) for each in range(sequences)) / sequences).backward()
        for each in (optimizer, alone):
            each.step()
            each.clear_grad()
        # Both rules hide a wrong factor. The norm shows it.
        assert optimizer.metrics()["grad_norm"] == pytest.approx(alone.metrics()["grad_norm"], rel=1e-4)
    for param, want, old in zip(model.parameters(), twin.parameters(), before):
        assert relative_error(values(param) - old, values(want) - old) < 1e-3
    context.assert_identical(model.parameters())
    save_checkpoint(path := context.directory / f"sequences-{context.topology}", model, optimizer)
    load_checkpoint(path, twin, alone)
    np.testing.assert_array_equal(values(twin.qkv_proj.weight), values(model.qkv_proj.weight))


@case("sep2", "sep2-sharding2", "data2-sep2", way=["sharded", "overlapped", "sharded gradients", "bare"])
def sep_ranks_sum_their_gradients(context, way):
    context.configure(way == "overlapped", shard_gradients=way == "sharded gradients")
    wrap = fleet.distributed_optimizer if way == "bare" else context.shard
    tokens = slice(context.hcg.get_sep_parallel_rank(), None, 2)
    assert_matches_one_process(
        context, wrap, context.replicas, lambda model, seed: model(seed + context.replica, tokens)
    )


@case("sep2")
def the_self_check_passes_under_sep(context):
    run_check()


@case("context2", way=["sharded", "overlapped", "sharded gradients", "bare"])
def context_ranks_are_averaged_as_sharding_ranks(context, way):
    """So the loop multiplies by their number, as PaddleFormers' Trainer does."""
    context.configure(way == "overlapped", shard_gradients=way == "sharded gradients")
    wrap = fleet.distributed_optimizer if way == "bare" else context.shard
    assert context.hcg.get_context_parallel_world_size() == 2
    tokens = slice(context.hcg.get_context_parallel_rank(), None, 2)
    assert_matches_one_process(context, wrap, 1, lambda model, seed: 2 * model(seed, tokens))
