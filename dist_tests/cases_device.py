"""What only an accelerator shows: AMP, a real scaler, and tensors in several places. And the self-check."""

import contextlib
import io
import os
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from cases_overlap import train
from helpers import ON_CARD, assert_same, make_scaler, parameter, randn, step, tensors_of, unit_muon, values
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet
from ranks import alone_state, make_model, make_muon, small_buckets, whole_state
from reference import relative_error
from registry import case
from simulated_device.poses import posing

from paddle_muon import Muon, MuonParamInfo, MuonShardingOptimizer, load_checkpoint, run_check, save_checkpoint
from paddle_muon._paddle import memory
from paddle_muon.distributed.transport import Pending, Transport
from paddle_muon.selftest import cluster
from paddle_muon.state.offload import DiskStore


def amp_model():
    model = nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number) * 0.3)
    return model


def amp_muon(model):
    return Muon(0.02, model=model, grad_clip=nn.ClipGradByGlobalNorm(0.5), adam_epsilon=1e-4)


def amp_loss(model, dtype, seed):
    with paddle.amp.auto_cast(level="O2", dtype=dtype):
        return F.cross_entropy(model(paddle.to_tensor(randn(40, 12, seed=seed))), paddle.arange(40) % 5)


@case(
    "sharding2", on="card", overlap=[False, True], micro_batches=[1, 2], decorate=["first", "last"], keep=[True, False]
)
def master_grad_matches_one_process(context, overlap, micro_batches, decorate, keep):
    context.configure(overlap, micro_batches)
    model, twin, amp = amp_model(), amp_model(), {"level": "O2", "dtype": "bfloat16", "master_grad": True}
    twin, alone = paddle.amp.decorate(twin, amp_muon(twin), **amp)
    with small_buckets():
        if decorate == "first":
            optimizer = context.shard(paddle.amp.decorate(model, amp_muon(model), **amp)[1])
        else:
            optimizer = fleet.distributed_optimizer(
                paddle.amp.decorate(model, MuonShardingOptimizer(amp_muon(model)), **amp)[1]
            )
        for number in range(3):
            for micro in range(micro_batches):
                amp_loss(model, "bfloat16", 100 * number + 10 * micro + context.rank).backward()
                for rank in range(2):
                    (amp_loss(twin, "bfloat16", 100 * number + 10 * micro + rank) / 2).backward()
            for each in (optimizer, alone):
                each.step()
                each.clear_grad(set_to_zero=keep)
            state, wanted = whole_state(context, optimizer), alone_state(alone)
            for key in wanted:
                assert relative_error(state[key], wanted[key]) < 1e-4, (number, key)
            twin.set_state_dict(model.state_dict())
    assert model[0].weight.dtype == paddle.bfloat16
    context.assert_identical(model.parameters())


@case("sharding2", on="card", overlap=[False, True], keep=[True, False])
def master_grad_allows_a_weight_that_only_one_rank_uses(context, overlap, keep):
    context.configure(overlap)
    model = nn.LayerList([nn.Linear(4, 4, bias_attr=False) for _ in range(2)])
    optimizer = context.shard(paddle.amp.decorate(model, Muon(model=model), "O2", "bfloat16", master_grad=True)[1])
    for user in (0, 1, 0):
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            loss = sum(layer(paddle.eye(4)).sum() for layer in model[: 1 + (context.rank == user)])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=keep)
    state = whole_state(context, optimizer)
    for name, mean in (("0.weight", 1), ("1.weight", 0.5)):
        np.testing.assert_allclose(state[name, "moment1"], mean * (1 - 0.95**3), rtol=1e-5)


@case("sharding2", change=["cast", "freeze"])
def a_change_between_wrapping_and_the_first_step_is_not_reduced_twice(context, change):
    context.configure(comm_overlap=True)
    model = nn.ParameterList([parameter(randn(4, 4), "bfloat16" if change == "cast" else "float32") for _ in range(3)])
    optimizer = context.shard(unit_muon(None, model=model))
    if change == "cast":
        model.to(dtype="float32")
    else:
        model[0].stop_gradient = True
    sum(weight.sum() for weight in model).backward()
    optimizer.step()
    for moment in whole_state(context, optimizer).values():
        np.testing.assert_allclose(moment, 0.05, rtol=1e-6)


@case("sharding2", on="card", overlap=[False, True], master_grad=[False, True], culprit=[0, 1])
def an_fp16_overflow_on_one_rank_skips_the_step_on_every_rank(context, overlap, master_grad, culprit):
    context.configure(overlap)

    def run(factors):
        model = amp_model()
        _, muon = paddle.amp.decorate(model, amp_muon(model), level="O2", dtype="float16", master_grad=master_grad)
        optimizer, scaler = context.shard(muon), fleet.distributed_scaler(make_scaler(64.0))
        for factor in factors:
            scaler._scale = paddle.full([], 64.0)
            scaler.scale(amp_loss(model, "float16", context.rank).astype("float32") * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            yield scaler._scale.item(), {**tensors_of(optimizer), **dict(enumerate(map(values, model.parameters())))}

    scales, states = zip(*run([1.0, 1e6 if context.rank == culprit else 1.0, 1.0]))
    assert scales == (64, 32, 64)
    assert_same(states[1], states[0])
    assert_same(states[2], list(run([1.0, 1.0]))[-1][1])
    assert (states[2][0] != states[1][0]).any()


@case("sharding2", on="card", overlap=[False, True], measured=True)
def the_default_device_does_not_matter(context, overlap):
    context.configure(overlap)
    want, card = train(context, 1), paddle.get_device()
    model, other = make_model(), make_model()
    with memory.place_guard(paddle.CPUPlace()), small_buckets():
        optimizer, resumed = (context.shard(make_muon(each, muon_max_group_bytes=128)) for each in (model, other))
        for number in range(3):
            paddle.set_device(card)
            loss = model((number, context.rank, 0))
            loss.backward()
            paddle.set_device("cpu")
            optimizer.step()
            optimizer.clear_grad(set_to_zero=number != 1)
        save_checkpoint(context.directory / "elsewhere", model, optimizer)
        load_checkpoint(context.directory / "elsewhere", other, resumed)
        resumed.set_state_dict(resumed.state_dict())
    assert_same({**tensors_of(resumed), **{name: values(p) for name, p in other.named_parameters()}}, want)


@case("sharding2", on="card", measured=True)
def cpu_parameters_are_refused_where_the_ranks_talk_through_cards(context):
    with pytest.raises(ValueError, match=r"on cpu, which the ranks' .* backend cannot send"):
        MuonShardingOptimizer(make_muon(make_model().to("cpu")))


@case("sharding2", offload=[None, "disk", "host"] if ON_CARD else [None, "disk"])
def paddles_distributed_checkpoint_resumes_bit_for_bit(context, offload):
    if not hasattr(dist, "ShardedWeight"):
        return

    def build():
        model = make_model()
        options = {"offload": offload, "offload_dir": context.directory if offload == "disk" else None}
        with small_buckets():
            return model, context.shard(make_muon(model, muon_max_group_bytes=2000, **options))

    def state_of(model, optimizer):
        return optimizer.sharded_state_dict(model._layers.sharded_state_dict())

    def go_on(model, optimizer, steps):
        for number in steps:
            model((number, context.rank)).backward()
            optimizer.step()
            optimizer.clear_grad()

    first, second, third, path = build(), build(), build(), str(context.directory / f"flex-{offload}")
    go_on(*first, [0, 1])
    dist.save_state_dict(state_of(*first), path)
    kept = state_of(*second)
    dist.load_state_dict(kept, path)
    dist.load_state_dict(state_of(*third), path)  # This dict is dropped at once.
    for model, _ in (second, third):
        model.set_state_dict(first[0].state_dict())
    for run in (first, third, second):
        go_on(*run, [2, 3])
    still_live = {key: weight.local_tensor.numpy() for key, weight in kept.items()}
    assert_same(still_live, {key: weight.local_tensor.numpy() for key, weight in state_of(*first).items()})
    for model, optimizer in (second, third):
        assert_same(tensors_of(optimizer), tensors_of(first[1]))
        np.testing.assert_equal(*([values(p) for p in each.parameters()] for each in (model, first[0])))


def checked():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_check()
    return output.getvalue()


def only_the_cluster():
    return mock.patch("paddle_muon.selftest.local.check_backend", lambda name, watch: watch.seconds.update({name: 1}))


@case("sharding2", "tensor2-sharding2", "pipeline2-sharding2", measured=True)
def run_check_passes_in_the_callers_topology_and_leaves_it_as_it_was(context):
    context.configure(comm_overlap=context.size == 2, accumulate_steps=5)
    before, random_state = dict(vars(fleet.fleet)), paddle.get_rng_state("cpu")[0].current_seed()
    with only_the_cluster():
        output = checked()
    assert vars(fleet.fleet) == before
    assert paddle.get_rng_state("cpu")[0].current_seed() == random_state
    assert not amp_global_state().use_master_grad
    if context.rank == 0:
        for subject in ("bf16 AMP step with comm_overlap", "tensor-parallel step", "resume", 'resume, offload="disk"'):
            assert f"{subject}: matches one process" in output
        assert f"{context.size} ranks over" in output.split("For a bug report:")[1]
        assert ('resume, offload="host": matches' in output) == ON_CARD
        assert "state dicts" not in output


@case("sharding2")
def run_check_resumes_through_state_dicts_where_ranks_share_no_directory(context):
    is_directory, owner = os.path.isdir, context.rank == 0
    elsewhere = mock.patch("paddle_muon.selftest.cluster.os", wraps=os)
    with only_the_cluster(), elsewhere as patched:
        patched.path.isdir = lambda path: owner and is_directory(path)
        assert ("set TMPDIR" in checked()) == owner


@case("sharding2", broken=["reduction", "all-to-all", "disk"])
def run_check_names_what_is_broken_on_every_rank(context, broken):
    def no_exchange(self, incoming, outgoing):
        paddle.assign(outgoing, incoming)
        return Pending()

    fault, message = {
        "reduction": (
            mock.patch.multiple(Transport, reduce=lambda *_: Pending(), reduce_scatter=lambda *_: Pending()),
            "sharded over 2 ranks: it differs.*comm_overlap: it differs",
        ),
        "all-to-all": (mock.patch.object(Transport, "all_to_all", no_exchange), ": rank 0, a tensor-parallel step"),
        "disk": (
            mock.patch.object(DiskStore, "_transfer", lambda self, call, window, buffer: buffer.fill(0))
            if context.rank == 1
            else contextlib.nullcontext(),
            'rank 1, offload="disk".*resume, offload="disk": it differs',
        ),
    }[broken]
    with only_the_cluster(), fault, pytest.raises(RuntimeError, match=message):
        checked()


@case("sharding2", on="simulated", measured=True, kind=["cuda", "xpu", "plug-in", "gloo"])
def a_value_is_shared_while_the_default_device_is_one_that_the_group_cannot_use(context, kind):
    if kind == "gloo":
        assert Transport(dist.new_group([0, 1], backend="gloo")).share(context.rank) == [0, 1]
        return
    with posing(kind=kind), memory.place_guard(paddle.CPUPlace()):
        assert Transport(dist.get_group(0)).share(context.rank) == [0, 1]


@case("sharding2", measured=True)
def each_rank_gets_the_sum_of_its_part_and_hears_of_anothers_error(context):
    world, vector = Transport(dist.get_group(0)), paddle.to_tensor(np.float32([1, 2, 3, 4]) * (1 + context.rank))
    world.reduce_scatter(vector).wait()
    assert values(world.part(vector, context.rank)).tolist() == [[3, 6], [9, 12]][context.rank]
    with pytest.raises(ValueError, match=["^On rank 1: bad", "^bad"][context.rank]), world.together():
        if context.rank == 1:
            raise ValueError("bad")


@case("sharding2", on="simulated", measured=True)
def the_self_check_leaves_amp_out_on_a_card_without_bf16(context):
    with posing(capability=(7, 0)):
        assert cluster.check_amp_with_overlap() == f"not checked, since gpu:{context.rank} has no bf16"


@case("tensor2", on="card", measured=True)
def a_tensor_parallel_model_may_move_to_its_card_after_its_optimizer_is_built(context):
    results = []
    for built_on in ("cpu", paddle.get_device()):
        model = nn.Linear(4, 6, bias_attr=False)
        model.weight.set_value(randn(4, 6, seed=context.rank))
        model.to(built_on)
        model.weight.is_distributed, model.weight.split_axis = True, 1
        optimizer = Muon(0.1, model=model, muon_param_info_map={"weight": MuonParamInfo(True, use_hyperball=True)})
        model.to(paddle.get_device())
        results.append(step(optimizer, [model.weight], [randn(4, 6, seed=2 + context.rank)])[0])
    np.testing.assert_array_equal(*results)
    assert np.abs(results[0]).max() > 0
