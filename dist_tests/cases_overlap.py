"""Overlap, what travels, and faults."""

import copy
import gc
from unittest import mock

import numpy as np
import paddle
import pytest
from cases_parity import assert_parity
from helpers import assert_same, make_scaler, parameter, randn, set_grad, step, tensors_of, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.regularizer import L1Decay, L2Decay
from ranks import make_model, make_muon, small_buckets
from registry import case
from simulated_device.counters import counted, races_excused, totals

from paddle_muon import MuonShardingOptimizer
from paddle_muon._paddle import autograd, memory
from paddle_muon.rules.muon import MuonRule


@small_buckets()
def train(context, micro_batches=2, scaler=None, after_backward=lambda: None, dtype="bfloat16", **options):
    model = make_model(dtype, main_grad=dtype != "float32")
    optimizer = context.shard(make_muon(model, muon_max_group_bytes=128, **options))
    for number in range(3):
        for micro in range(micro_batches):
            loss = model((number, context.rank, micro))
            (scaler.scale(loss) if scaler else loss).backward()
        after_backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.clear_grad(set_to_zero=number != 1)
    return {**tensors_of(optimizer), **{name: values(param) for name, param in model.named_parameters()}}


@case("sharding3", "data2-sharding2")
def overlap_matches_one_process(context):
    context.configure(comm_overlap=True, accumulate_steps=2)
    with small_buckets():
        assert_parity(context, micro_batches=2)


@case("sharding2", "data2-sharding2", dtype=["bfloat16", "float32"])
def overlap_changes_no_bit(context, dtype):
    want = train(context, dtype=dtype)
    context.configure(comm_overlap=True, accumulate_steps=2)
    assert_same(train(context, dtype=dtype), want)


@case("sharding2", on="simulated", overlap=[False, True])
def gradients_leave_during_backward_and_weights_during_the_step(context, overlap):
    context.configure(overlap)
    model = make_model()
    with small_buckets():
        optimizer = context.shard(make_muon(model, muon_max_group_bytes=128))
        model(context.rank).backward()
        optimizer.step()  # The first step shows how many passes there are.
    with counted() as backward:
        model(context.rank).backward()
    assert backward.under("collectives").keys() == ({"reduce", "reduce_scatter"} if overlap else set())
    gathers, rule = [], MuonRule.update

    def sent():
        return totals()["collectives.all_gather"] + totals()["collectives.broadcast"]

    with mock.patch.object(MuonRule, "update", lambda *a: gathers.append(sent()) or rule(*a)):
        before = sent()
        optimizer.step()
    assert (gathers[-1] > before) == overlap


@case("sharding2", "sharding4", on="simulated")
def the_traffic_is_that_of_zero_1_in_few_collectives(context):
    calls = []
    for layers in (8, 32):
        params = [parameter(randn(*shape), "bfloat16") for shape in [(64, 64), (32, 96), (64,)] * layers + [(64, 33)]]
        optimizer = context.shard(unit_muon(params, grad_clip=nn.ClipGradByGlobalNorm(1.0)))
        for param in params:
            param.main_grad = paddle.ones(param.shape)
        optimizer.step()
        gc.collect()  # Freeing an earlier case's offloaded state waits for the device.
        with counted() as counts:
            optimizer.step()
        elements = sum(int(param.size) for param in params)
        assert (4 + 2) * elements <= counts.under("bytes.collectives").total() <= 1.02 * (4 + 2) * elements
        assert counts["syncs"] == 1
        calls.append(counts.under("collectives"))
    assert calls[1].total() <= min(calls[0].total() + 2 * context.size, 24), calls


@case("sharding2", steps_before=[0, 1])
def too_many_backward_passes_are_an_error_on_every_rank(context, steps_before):
    context.configure(comm_overlap=True, accumulate_steps=2)
    model = make_model()
    optimizer = context.shard(make_muon(model))
    for _ in range(steps_before):
        for micro in range(2):
            model(micro).backward()
        optimizer.step()
    before = [values(param) for param in model.parameters()]
    for micro in range(3 if context.rank == 0 else 2):
        with races_excused():
            model(micro).backward()
    with pytest.raises(RuntimeError, match=r"3 backward passes .*accumulate_steps is 2"):
        optimizer.step()
    np.testing.assert_equal([values(param) for param in model.parameters()], before)
    optimizer.clear_grad()
    for micro in range(2):
        model(micro).backward()
    optimizer.step()
    assert all((values(param) != old).any() for param, old in zip(model.parameters()[1:2], before[1:2]))


@case("sharding2")
def a_batch_may_be_dropped_but_a_sent_gradient_not_replaced(context):
    context.configure(comm_overlap=True)
    weights = [parameter(randn(4, 4)) for _ in range(3)]
    optimizer = context.shard(unit_muon(weights))
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    sum(weight.sum() for weight in weights[context.rank :]).backward()
    optimizer.clear_grad()
    sum(weight.sum() for weight in weights).backward()
    weights[0].main_grad = paddle.ones([4, 4])
    with pytest.raises(RuntimeError, match="was replaced or changed after"):
        optimizer.step()


@case("sharding2", on="card", overlap=[False, True])
def fleets_scaler_unscales_main_grad(context, overlap):
    want = train(context, dtype="float16")
    context.configure(overlap, accumulate_steps=2)
    got = train(context, scaler=fleet.distributed_scaler(make_scaler(16.0)), dtype="float16")
    for key in want:  # Gradients pass through fp16, where scaling changes what underflows.
        np.testing.assert_allclose(got[key], want[key], atol=0.05 * np.abs(want[key]).max())


@case("sharding3", difference=["momentum", "shape", "count", "dtype", "rule", "bucket"])
def ranks_that_disagree_all_fail_and_name_the_difference(context, difference):
    def differs(what):
        return difference == what and context.rank == 2

    context.configure(comm_buffer_size_MB=1 if differs("bucket") else 256)
    model = nn.Sequential(nn.Linear(4, 5 if differs("shape") else 4), *[nn.Linear(4, 4)] * differs("count"))
    model.to(dtype="bfloat16" if differs("dtype") else "float32")
    muon = unit_muon(
        None, model=model, momentum=0.9 if differs("momentum") else 0.95, muon_exclude_patterns=["0"] * differs("rule")
    )
    message = {
        "momentum": r"momentum: rank 0 has 0.95, and rank 2 has 0.9\.",
        "shape": r"0.weight \[4, 4\].* rank 2 has 0.weight \[4, 5\]",
        "count": "rank 0 has none, and rank 2 has 1.weight",
        "dtype": "float32.*bfloat16",
        "rule": "'muon'.*'adamw'",
        "bucket": "comm_buffer_size_MB",
    }
    with pytest.raises(ValueError, match=message[difference]):
        MuonShardingOptimizer(muon)


@case("sharding2", offload=[False, True])
def freed_weights_come_back_with_their_values(context, offload):
    experts, dense = parameter(randn(3, 4, 6), "bfloat16"), parameter(randn(4, 4), "bfloat16")
    bias, full = parameter(randn(9), "bfloat16"), parameter(randn(4, 4))
    experts.color = bias.color = {"color": "experts", "group": context.hcg.get_sharding_parallel_group()}
    full.color = {"color": "full"}
    params = [experts, bias, dense, full]
    options = {"offload": "disk", "offload_dir": context.directory} if offload else {}
    optimizer = context.shard(unit_muon(params, **options))
    if not memory.CAN_RELEASE:
        with pytest.raises(NotImplementedError, match="Upgrade"):
            optimizer.clear_param_storage("experts")
        return
    for _ in range(2):  # Before the first step, and after one.
        before = [values(param) for param in params]
        for color in ("experts", "experts", "a colour that this model lacks"):
            optimizer.clear_param_storage(color)
        assert [bool(p._is_initialized() and p._holder_size()) for p in params] == [False, False, True, True]
        optimizer.reset_param_storage()
        np.testing.assert_equal([values(param) for param in params], before)
        step(optimizer, params, [randn(*param.shape) for param in params])
    optimizer.clear_param_storage(None)
    set_grad(full, randn(4, 4))
    optimizer.step()
    context.assert_identical(params)
    with pytest.raises(ValueError, match="No parameter of colour 'full' has a master"):
        optimizer.clear_param_storage("full")


@case("sharding2", color=["dense_weight_no_hook", "moe_weight_no_hook"], shard_gradients=[False, True])
def a_weight_of_a_no_hook_colour_may_get_its_gradient_several_times_in_a_pass(context, color, shard_gradients):
    def run(overlap):
        context.configure(overlap, shard_gradients=overlap and shard_gradients)
        shared, other = (nn.Linear(8, 8, nn.initializer.Assign(randn(8, 8, seed=seed)), False) for seed in (1, 2))
        shared.weight.color = {"color": color}
        optimizer = context.shard(unit_muon([shared.weight, other.weight], 0.1))
        for number in range(2):
            x = other(paddle.to_tensor(randn(4, 8, seed=10 * number + context.rank)))
            recompute(shared, recompute(shared, x).tanh()).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return np.array([values(shared.weight), values(other.weight)])

    np.testing.assert_allclose(run(True), run(False), atol=1e-5)


@case("sharding3", shard_gradients=[False, True])
def regularizers_and_a_groups_betas_give_the_update_of_one_process(context, shard_gradients):
    def run(wrap, grad_of):
        params = [parameter(randn(*shape)) for shape in ((6, 6), (4, 5), (301,), (7,))]
        params[0].regularizer, params[2].regularizer = L2Decay(0.2), L1Decay(0.1)
        groups = [{"params": params[:3]}, {"params": params[3:], "beta1": 0.5}]
        optimizer = wrap(unit_muon(groups, 0.1, grad_clip=nn.ClipGradByGlobalNorm(1.0), amsgrad=True))
        for number in range(3):
            step(optimizer, params, [grad_of(param.shape, 10 * number + 1) for param in params])
        return np.concatenate([values(param).ravel() for param in params])

    context.configure(shard_gradients=shard_gradients)
    got = run(context.shard, lambda shape, seed: randn(*shape, seed=seed + context.rank))
    want = run(lambda muon: muon, lambda shape, seed: np.mean([randn(*shape, seed=seed + n) for n in range(3)], 0))
    np.testing.assert_allclose(got, want, atol=1e-4)


@case("sharding2", mode=["comm_overlap", "shard_gradients"])
def a_trainer_may_scale_the_gradients_that_have_left(context, mode):
    def norm(factor):
        model = make_model()
        optimizer = context.shard(make_muon(model))
        model(context.rank).backward()
        optimizer.muon_state.distributor.gradients.in_flight.wait()
        for grad in filter(lambda grad: grad is not None, autograd.gradients(model.parameters())):
            grad.scale_(factor)
        optimizer.muon_state.distributor.gradients.scale_hidden(lambda param: factor)
        optimizer.step()
        return optimizer.metrics()["grad_norm"]

    context.configure(**{mode: True})
    assert norm(0.25) == pytest.approx(norm(1.0) / 4)


@case("sharding2", method=["set_state_dict", "load_state_dict"])
def loading_state_first_brings_freed_weights_back(context, method):
    if not memory.CAN_RELEASE:
        return
    weight = parameter(randn(4, 6), "bfloat16")
    optimizer = context.shard(unit_muon([weight]))
    state = copy.deepcopy(optimizer.state_dict())
    step(optimizer, [weight], [randn(4, 6, seed=1)])
    before = values(weight)
    optimizer.clear_param_storage(None)
    getattr(optimizer._inner_opt, method)(state)
    assert memory.has_values(weight)
    np.testing.assert_array_equal(values(weight), before)


@case("sharding2", spoiled=["missing", "another's"])
def one_ranks_bad_scheduler_state_stops_every_rank_before_anything_changes(context, spoiled):
    weight = parameter(randn(2, 4, 6))
    optimizer = context.shard(unit_muon([weight], paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)))
    state = copy.deepcopy(optimizer.state_dict())
    step(optimizer, [weight], [randn(2, 4, 6, seed=1)])
    before = tensors_of(optimizer)
    if context.rank == 1:
        state.pop("LR_Scheduler") if spoiled == "missing" else state.update(LR_Scheduler={"last_epoch": 3})
    with pytest.raises(ValueError, match="LR_Scheduler"):
        optimizer.set_state_dict(state)
    assert_same(tensors_of(optimizer), before)
