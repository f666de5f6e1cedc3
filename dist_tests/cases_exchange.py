"""Gradients that are missing, infinite or have moved; ranks with nothing; state dicts."""

import json
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import (
    I4,
    IDENTITY_GAIN,
    ON_CARD,
    assert_same,
    make_scaler,
    noticed,
    parameter,
    randn,
    set_grad,
    step,
    tensors_of,
    unit_muon,
    values,
)
from paddle import nn
from paddle.distributed import fleet
from ranks import BACKENDS, alone_state, make_model, make_muon, whole_state
from reference import relative_error
from registry import case

from paddle_muon import MuonShardingOptimizer


@case("sharding2", backend=BACKENDS)
def the_update_comes_from_the_whole_mean(context, backend):
    weights = [parameter(0 * I4) for _ in range(3)]
    optimizer = context.shard(unit_muon(weights, backend=backend))
    changes = step(optimizer, weights, [I4 + [1, -1][context.rank] * randn(4, 4)] * 3)
    state = whole_state(context, optimizer)
    for number, change in enumerate(changes):
        np.testing.assert_allclose(-change, IDENTITY_GAIN * I4, atol=3e-3)
        np.testing.assert_allclose(state[f"param_{number}", "moment1"], 0.05 * I4.ravel(), atol=1e-7)
    context.assert_identical(weights)


@case("sharding2", "data2", dtype=["float32", "bfloat16"], grad_dtype=["float32", "bfloat16"], sharded=[False, True])
def apply_gradients_takes_gradients_that_the_parameters_never_had(context, dtype, grad_dtype, sharded):
    context.configure(shard_gradients=sharded)
    model, twin = make_model(dtype, False), make_model(dtype, False)
    optimizer, alone = MuonShardingOptimizer(make_muon(model), **context.sharder_options), make_muon(twin)
    for number in range(2):
        for params, each in ((model.parameters(), optimizer), (twin.parameters(), alone)):
            grads = [paddle.to_tensor(randn(*param.shape, seed=number)).astype(grad_dtype) for param in params]
            each.apply_gradients(list(zip(params, grads))[number:])
    want = alone_state(alone)
    for key, got in whole_state(context, optimizer).items():
        assert relative_error(got, want[key]) < 1e-4, key


@case("sharding2", "data2-sharding2", scaler=["none", "plain", "fleet"] if ON_CARD else ["none"], culprit=[0, 1])
def inf_on_any_rank_skips_the_step_on_every_rank(context, scaler, culprit):
    def train(factors):
        params = [parameter(randn(4, 6)), parameter(randn(5))]
        optimizer = context.shard(unit_muon(params, 0.1))
        scaling = {
            "none": lambda: None,
            "plain": make_scaler,
            "fleet": lambda: fleet.distributed_scaler(make_scaler()),
        }[scaler]()
        for factor in factors:
            loss = (params[0] * paddle.to_tensor(randn(4, 6, seed=context.rank)) * factor).sum() + params[1].sum()
            if scaling:
                scaling.scale(loss).backward()
                scaling.step(optimizer)
                scaling.update()
            else:
                loss.backward()
                optimizer.step()
            optimizer.clear_grad()
        return {**tensors_of(optimizer), **dict(enumerate(map(values, params)))}, scaling

    with noticed("skipped") if scaler == "none" else np.errstate():
        got, scaling = train([1.0, float("inf") if context.rank == culprit else 1.0, 1.0])
    assert_same(got, train([1.0, 1.0])[0])
    assert scaling is None or scaling._scale.item() == 512


@case("sharding2", overlap=[False, True])
def eight_samples_give_one_update_however_they_are_split(context, overlap):
    results = []
    for micro_batches in (1, 2, 4):
        context.configure(overlap, micro_batches)
        layer = nn.Linear(3, 5)
        layer.set_state_dict({"weight": randn(3, 5), "bias": randn(5)})
        optimizer = context.shard(unit_muon(None, 0.1, model=layer))
        for _ in range(2):
            for samples in np.split(randn(8, 3)[context.rank :: 2], micro_batches):
                ((layer(paddle.to_tensor(samples)) ** 2).mean() / micro_batches).backward()
            optimizer.step()
            optimizer.clear_grad()
        results.append(values(layer.weight) - randn(3, 5))
    assert max(relative_error(result, results[0]) for result in results) < 1e-4


@case("sharding2", "data2-sharding2", overlap=[False, True])
def unused_weights_neither_hang_nor_decay(context, overlap):
    context.configure(overlap)
    unused, rare, common, vector = parameter(I4), parameter(I4), parameter(I4), parameter(np.ones(9))
    optimizer = context.shard(unit_muon([unused, rare, common, vector], 0.1, weight_decay=0.1))
    (common.sum() + (rare.trace() if context.rank == context.size - 1 else 0)).backward()
    optimizer.step()
    np.testing.assert_array_equal(values(unused), I4)
    np.testing.assert_array_equal(values(vector), 1)
    np.testing.assert_allclose(values(rare), (0.99 - 0.1 * IDENTITY_GAIN) * I4, atol=1e-3)
    np.testing.assert_allclose(
        whole_state(context, optimizer)["param_1", "moment1"], 0.05 * I4.ravel() / context.size, rtol=1e-6
    )
    for set_to_zero in (True, False):  # Zeros count as a gradient; a dropped one does not.
        before = values(rare)
        optimizer.clear_grad(set_to_zero)
        optimizer.step()
        assert (values(rare) != before).any() == set_to_zero


@case("sharding2")
def settings_survive_the_flat_buffer_and_every_gradient_is_cleared(context):
    params = [parameter(I4), *(parameter(np.ones(40)) for _ in range(3))]
    params[3].optimize_attr["learning_rate"] = 0.5
    optimizer = context.shard(unit_muon(params, 0.1, weight_decay=0.1, apply_decay_param_fun=params[2].name.__ne__))
    for param in params:
        set_grad(param, np.zeros(param.shape))
    optimizer.step()
    np.testing.assert_allclose([values(p) for p in params[1:]], np.repeat([[0.99], [1], [0.995]], 40, 1), rtol=1e-6)
    sum(param.sum() for param in params).backward()
    optimizer.clear_grad()
    assert not any(values(param.grad).any() for param in params)


def assert_equals_one_process(context, shapes, dtypes=None, clear=True, **options):
    def build():
        params = [parameter(randn(*shape, seed=i), (dtypes or {}).get(i, "float32")) for i, shape in enumerate(shapes)]
        for param in params if dtypes else ():
            param.main_grad = None
        return params, unit_muon(
            params, 0.1, grad_clip=nn.ClipGradByGlobalNorm(1.0), ns_matmul_dtype="float32", **options
        )

    (params, muon), (twins, alone) = build(), build()
    optimizer = context.shard(muon)
    for seed in range(3):
        for param, twin in zip(params, twins):
            grads = [randn(*param.shape, seed=10 * seed + rank) for rank in range(context.size)]
            for target, grad in ((param, grads[context.rank]), (twin, np.mean(grads, 0))):
                set_grad(target, grad) if dtypes else (target * paddle.to_tensor(grad)).sum().backward()
        for each in (optimizer, alone):
            each.step()
            clear and each.clear_grad()
        optimizer.set_state_dict(optimizer.state_dict())
    for param, twin in zip(params, twins):
        np.testing.assert_allclose(values(param), values(twin), atol=1e-5 if param.dtype == paddle.float32 else 2e-2)
    context.assert_identical(params)


@case("sharding4", matrices=[1, 3, 5], vector=[1, 5])
def a_rank_may_hold_nothing(context, matrices, vector):
    assert_equals_one_process(context, [(4, 6)] * matrices + [(vector,)])


@case("sharding2", shape=[(4, 6), (7,)])
def one_rule_may_have_nothing(context, shape):
    assert_equals_one_process(context, [shape] * 3)


@case("sharding3")
def mixed_dtypes_and_expert_stacks_share_a_step(context):
    shapes = [(4, 6), (4, 6), (4, 6), (5, 3, 4), (7,), (7,), (300,)]
    assert_equals_one_process(context, shapes, {0: "bfloat16", 1: "float16", 3: "bfloat16", 4: "bfloat16"})


@case("sharding3", "data2-sharding2")
def gradients_that_are_not_cleared_go_on_accumulating(context):
    assert_equals_one_process(context, [(4, 6)] * 4 + [(50,), ()], clear=False)


@case("sharding2", on="cpu")
def sparse_gradients_are_reduced(context):
    table = nn.Embedding(6, 4, sparse=True)
    optimizer = context.shard(unit_muon(None, model=table))
    for _ in range(2):
        table(paddle.to_tensor([context.rank, 3, 3])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    moment = whole_state(context, optimizer)["weight", "moment1"].reshape(6, 4)[:, 0]
    np.testing.assert_allclose(moment, 0.19 * np.array([0.5, 0.5, 0, 2, 0, 0]), rtol=1e-5)


def train(context, model, optimizer, steps, between=lambda: None):
    for number in steps:
        model((number, context.rank)).backward()
        optimizer.step()
        optimizer.clear_grad()
        between()
    return {**tensors_of(optimizer), **{name: values(param) for name, param in model.named_parameters()}}


@case("sharding2")
def tensors_that_leave_their_buffers_are_brought_back(context):
    model, other = make_model(), make_model()

    def disturb():
        other.to(dtype="float32").to(dtype="bfloat16")
        other.parameters()[3].main_grad = None

    want = train(context, model, context.shard(make_muon(model)), range(3))
    assert_same(train(context, other, context.shard(make_muon(other)), range(3), disturb), want)


@case("sharding2")
def a_cast_after_wrapping_and_a_weight_that_thaws_are_planned_for(context):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].weight.stop_gradient = True
    optimizer = context.shard(unit_muon(model.parameters(), model=model))
    model.to(dtype="bfloat16")
    step(optimizer, [model[1].weight], [I4])
    model[0].weight.stop_gradient = False
    if context.rank == 0:
        optimizer.state_dict()  # It must not wait for the other rank.
    (change,) = step(optimizer, [model[0].weight], [I4])
    np.testing.assert_allclose(-change, IDENTITY_GAIN * I4, atol=1e-2)
    assert ("0.weight", "master") in whole_state(context, optimizer)


@case("sharding2", "sharding3", main_grad=[True, False])
def a_state_dict_resumes_bit_for_bit_and_only_on_its_own_rank(context, main_grad):
    dtype = "bfloat16" if main_grad else "float32"
    model = make_model(dtype, main_grad)
    optimizer = context.shard(make_muon(model))
    train(context, model, optimizer, range(3))
    paths = [str(context.directory / f"shard-{context.size}-{rank}") for rank in range(context.size)]
    paddle.save(optimizer.state_dict(), paths[context.rank])
    other = make_model(dtype, main_grad)
    other.set_state_dict(model.state_dict())
    # The saved plan must win over another, or a better planner would strand state dicts.
    with mock.patch("paddle_muon.distributed.assignment._SLACK", -1):
        resumed = context.shard(make_muon(other))
    assert len({str(json.loads(each.state_dict()["muon_state"])["plan"]) for each in (resumed, optimizer)}) == 2
    with pytest.raises(ValueError, match="shard of sharding rank 1"):
        resumed.set_state_dict(paddle.load(paths[1 if context.rank == 0 else context.rank]))
    with pytest.raises(ValueError, match="this is rank 0 of 1"):
        make_muon(make_model(dtype, main_grad)).set_state_dict(paddle.load(paths[0]))
    resumed.set_state_dict(paddle.load(paths[context.rank]))
    assert_same(train(context, other, resumed, range(3, 6)), train(context, model, optimizer, range(3, 6)))


@case("sharding2")
def the_summary_gives_each_ranks_load(context):
    optimizer = context.shard(make_muon(make_model()))
    held = context.share(4 * sum(tensor.size for tensor in tensors_of(optimizer).values()))
    rows = [line.split() for line in optimizer.summary().splitlines()[-3:-1]]
    assert rows == [[str(rank), f"{size:,}", "50.0%"] for rank, size in enumerate(held)]


@case("sharding2")
def unsupported_setups_are_refused_by_name(context):
    class Custom(nn.ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            return pairs

    with pytest.raises(NotImplementedError, match="grad_clip is a Custom"):
        context.shard(make_muon(make_model(), grad_clip=Custom(1.0)))
