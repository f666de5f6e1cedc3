"""Pipelines, experts, plain data parallelism, and a bare Muon under Paddle's own sharders."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from cases_tensor import Layer, layer_muon
from helpers import I4, IDENTITY_GAIN, noticed, parameter, randn, step, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from ranks import alone_state, configure, local_state, make_model, make_muon, small_buckets
from reference import relative_error
from registry import case

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint


class Table(nn.Embedding):
    def __init__(self):
        super().__init__(11, 8)
        self.weight.set_value(randn(11, 8))
        self.position = parameter(randn(8))  # Both stages hold it, but it is not tied, and only the first uses it.

    def forward(self, ids):
        return super().forward(ids.flatten()) + self.position


def _logits(table, x):
    return paddle.matmul(x, table.weight, transpose_y=True)


def make_pipeline(context):
    parallel = context.hcg.get_model_parallel_world_size() > 1
    layers = [SharedLayerDesc("table", Table), LayerDesc(Layer, parallel, 1), LayerDesc(Layer, parallel, 2)]
    layers.append(SharedLayerDesc("table", Table, forward_func=_logits))
    return PipelineLayer(layers, topology=context.hcg.topology(), loss_fn=F.cross_entropy)


@case(
    "pipeline2-sharding2",
    "pipeline2-tensor2",
    way=["sharded", "overlapped", "forward", "sharded gradients", "bare", "even"],
)
def a_pipeline_with_tied_weights_matches_one_process(context, way):
    configure(context, way, accumulate_steps=2)
    wrap = fleet.distributed_optimizer if way == "bare" else context.shard
    stages, twin = make_pipeline(context), nn.Sequential(Table(), Layer(False, 1), Layer(False, 2))
    model = fleet.distributed_model(stages)
    with small_buckets():
        optimizer, alone = wrap(layer_muon(model)), layer_muon(twin)
    if way == "forward":
        optimizer._set_broadcast_overlap(True, model)
    before = {name: values(param) for name, param in twin.named_parameters()}
    for number in range(3):
        for replica in range(context.replicas):
            ids = paddle.to_tensor(np.random.default_rng([number, replica]).integers(11, size=(2, 64, 1)))
            for half in (slice(32), slice(32, 64)):
                (F.cross_entropy(_logits(twin[0], twin(ids[0, half])), ids[1, half]) / 2 / context.replicas).backward()
            if replica == context.replica:
                model.train_batch([ids[0].clone(), ids[1].clone()], optimizer)
        alone.step()
        alone.clear_grad()
    wholes, moments = dict(twin.named_parameters()), alone_state(alone)
    for name, param in stages.named_parameters():
        if name.endswith("position") and context.hcg.get_stage_id():
            continue
        layer, _, leaf = name.replace("shared_layers.table", "0").partition(".")
        share = slice(None) if layer == "0" else getattr(stages, layer).shares[leaf]
        old = before[f"{layer}.{leaf}"][share]
        assert relative_error(values(param) - old, values(wholes[f"{layer}.{leaf}"])[share] - old) < 1e-3, name
    # Both rules hide a wrong norm, so check a moment: counting the tied weight twice would shrink it.
    start, moment = local_state(optimizer).get(("shared_layers.table.weight", "moment1"), (0, np.zeros(0)))
    np.testing.assert_allclose(
        moment, moments["0.weight", "moment1"][start : start + len(moment)], rtol=1e-2, atol=1e-6
    )
    context.assert_identical([stages.shared_layers["table"].weight])

    save_checkpoint(context.directory / f"{context.topology}-{way}", model, optimizer)
    fresh = make_pipeline(context)
    with small_buckets():
        resumed = wrap(layer_muon(fresh))
    load_checkpoint(context.directory / f"{context.topology}-{way}", fresh, resumed)
    np.testing.assert_equal(local_state(resumed), local_state(optimizer))
    np.testing.assert_equal(*([values(p) for p in each.parameters()] for each in (fresh, stages)))


@case("pipeline2-sharding2")
def pipeline_setups_that_would_be_wrong_are_refused(context):
    stages = make_pipeline(context)
    with noticed("Pass the PipelineLayer"):
        context.shard(unit_muon(stages.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))).step()
    context.configure(comm_overlap=True)
    with pytest.raises(ValueError, match="Pass the PipelineLayer"):
        context.shard(unit_muon(stages.parameters()))
    optimizer, tied = context.shard(layer_muon(stages)), stages.shared_layers["table"].weight
    sum(param.sum() for param in stages.parameters()).backward()
    optimizer.step()
    optimizer.clear_grad()
    sum(param.sum() for param in stages.parameters()).backward()
    assert (values(tied.grad) == 1).all()  # Every other gradient has left, but this one waits for the stages' sum.
    assert optimizer._distributor.gradients._next > 0
    optimizer.clear_grad()
    configs = context.strategy.hybrid_configs["pp_configs"]
    configs.sharding_comm_overlap = True
    try:
        with pytest.raises(NotImplementedError, match="sharding_comm_overlap"):
            context.shard(layer_muon(stages))
    finally:
        configs.sharding_comm_overlap = False


class Mixture(nn.Layer):
    """Dense layers around the expert stacks that `owned` names. Each stack has three experts and a bias."""

    def __init__(self, owned, groups=()):
        super().__init__()
        self.first, self.last = parameter(randn(6, 8) * 0.3), parameter(randn(6, 4) * 0.3)
        self.experts = nn.ParameterList([parameter(randn(3, 8, 6, seed=k) * 0.3) for k in owned])
        self.biases = nn.ParameterList([parameter(randn(6, seed=k)) for k in owned])
        for key, params, group in zip(("stacks", "vectors"), (self.experts, self.biases), groups):
            params[0].color = {"color": key, "group": group}

    def forward(self, seed, stack=0):
        hidden = (paddle.to_tensor(randn(3, 32, 6, seed=seed)) @ self.first).tanh()
        return ((hidden @ self.experts[stack] + self.biases[stack]).tanh() @ self.last).square().mean()


def expert_group(context):
    """Two sets of experts, each on every second rank of a sharding group."""
    rows = sorted(set(context.share(tuple(context.hcg.get_sharding_parallel_group().ranks))))
    groups = [dist.new_group(list(row[k::2])) for row in rows for k in range(2)]
    return next(group for group in groups if context.rank in group.ranks)


@case("sharding4", "data2-sharding2", way=["plain", "overlapped", "sharded gradients", "even"])
def experts_match_one_process_and_resume(context, way):
    configure(context, way)
    stack, group = context.replica % 2, expert_group(context)

    def make(model):
        return Muon(0.02, model=model, grad_clip=nn.ClipGradByGlobalNorm(0.05), ns_matmul_dtype="float32")

    model, twin, fresh = Mixture([stack], [group] * 2), Mixture([0, 1]), Mixture([stack], [group] * 2)
    optimizer, alone = context.shard(make(model)), make(twin)
    counterparts = [twin.first, twin.last, twin.experts[stack], twin.biases[stack]]
    before = [values(param) for param in counterparts]
    for number in range(3):
        model(10 * number + context.replica).backward()
        for replica in range(4):
            twin(10 * number + replica, replica % 2).backward()
        for name, param in twin.named_parameters():  # A colour's gradient is the mean over its own group.
            param.grad.detach().scale_(1 / 4 if name in ("first", "last") else 1 / 2)
        for each in (optimizer, alone):
            each.step()
            each.clear_grad()
    for param, whole, old in zip(model.parameters(), counterparts, before):
        assert relative_error(values(param) - old, values(whole) - old) < 1e-3
    start, moment = local_state(optimizer).get(("experts.0", "moment1"))
    assert relative_error(moment, alone_state(alone)[f"experts.{stack}", "moment1"][start : start + len(moment)]) < 1e-3
    assert len(optimizer.summary().split("share of work")[1].splitlines()) == 2 + context.shards

    save_checkpoint(context.directory / f"{context.topology}-experts", model, optimizer)
    resumed = context.shard(make(fresh))
    load_checkpoint(context.directory / f"{context.topology}-experts", fresh, resumed)
    np.testing.assert_equal(local_state(resumed), local_state(optimizer))
    np.testing.assert_equal(*([values(p) for p in each.parameters()] for each in (fresh, model)))


@case("data2-sharding2")
def an_expert_group_that_spans_data_ranks_is_refused(context):
    model = Mixture([0], [context.hcg.get_data_parallel_group()])
    with pytest.raises(NotImplementedError, match=r"colour group of experts\.0"):
        MuonShardingOptimizer(Muon(model=model))


@case("data2", way=["bare", "unwrapped", "sharded"])
def plain_data_parallelism_steps_and_saves(context, way):
    layer = nn.Linear(4, 4, bias_attr=False)
    model = fleet.distributed_model(layer)
    wrap = {"bare": fleet.distributed_optimizer, "unwrapped": lambda muon: muon, "sharded": context.shard}[way]
    optimizer = wrap(unit_muon(None, model=model, grad_clip=nn.ClipGradByGlobalNorm(1.0)))
    before = values(layer.weight)
    (
        model(paddle.eye(4)) * paddle.to_tensor(3 * I4 + [1, -1][context.rank] * np.ones((4, 4), np.float32))
    ).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(before - values(layer.weight), IDENTITY_GAIN * I4, atol=3e-3)
    save_checkpoint(context.directory / f"data-{way}", model, optimizer)
    fresh = nn.Linear(4, 4, bias_attr=False)
    resumed = wrap(unit_muon(None, model=fresh))
    load_checkpoint(context.directory / f"data-{way}", fresh, resumed)
    np.testing.assert_allclose(alone_state(resumed)["weight", "moment1"], 0.05 * I4.ravel() / 2, rtol=1e-5)


@case("sharding2", "data2-sharding2", grouped=[False, True])
def a_bare_muon_under_sharding_v1_matches_one_process(context, grouped):
    def make(model):
        groups = [{"params": model.parameters()[:5]}, {"params": model.parameters()[5:], "weight_decay": 0.5}]
        return make_muon(model, parameters=groups if grouped else None)

    model, twin = make_model("float32", False), make_model("float32", False)
    optimizer, alone = fleet.distributed_optimizer(make(model)), make(twin)
    assert type(optimizer._inner_opt) is DygraphShardingOptimizer
    before = [values(param) for param in twin.parameters()]
    for number in range(2):
        model((number, context.replica)).backward()
        for replica in range(context.replicas):
            (twin((number, replica)) / context.replicas).backward()
        for each in (optimizer, alone):
            each.step()
            each.clear_grad()
    for param, whole, old in zip(model.parameters(), twin.parameters(), before):
        assert relative_error(values(param) - old, values(whole) - old) < 1e-3
    state, wanted = alone_state(optimizer), alone_state(alone)
    assert 0 < len(state) < len(wanted)
    assert all(relative_error(state[key], wanted[key]) < 1e-3 for key in state)


@case("sharding2")
def paddles_sharder_used_directly_still_skips_on_every_rank(context):
    weights = [parameter(0 * I4), parameter(0 * I4)]
    optimizer = DygraphShardingOptimizer(unit_muon(weights), context.hcg)
    with noticed("skipped"):
        assert not np.any(step(optimizer, weights, [3 * I4, np.inf * (I4 + 1)]))
    np.testing.assert_allclose(step(optimizer, weights, [3 * I4] * 2), [-IDENTITY_GAIN * I4] * 2, atol=3e-3)


@case("sharding2")
def sharders_that_slice_matrices_are_refused(context):
    weights = [parameter(I4), parameter(I4)]
    context.configure(split_param=True)
    with pytest.raises(NotImplementedError, match=r"split_param.*MuonShardingOptimizer"):
        fleet.distributed_optimizer(unit_muon(weights))
    step(context.shard(unit_muon(weights)), weights, [I4, I4])


@case("sharding2", on="card")
def paddles_sharding_v2_used_directly_is_refused(context):
    weights = [parameter(I4), parameter(I4)]
    with pytest.raises(ValueError, match=r"sliced.*MuonShardingOptimizer"):
        DygraphShardingOptimizerV2(unit_muon(weights), context.hcg)
    np.testing.assert_equal([values(weight) for weight in weights], [I4, I4])
