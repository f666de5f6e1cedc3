"""A new rule needs no other change. Steps leave the weights in place, and nothing behind."""

import numpy as np
import paddle
import pytest
from helpers import allocation_bytes, live_objects, parameter, randn, set_grad, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from ranks import BACKENDS, make_model, make_muon, small_buckets, whole_state
from reference import relative_error
from registry import case
from sign_rule import reference_weight, sign_rule_added
from simulated_device.counters import counted
from step_modules import STEP_MODULES, modules_crossed
from tensor_cases import shard_of

from paddle_muon import Muon, load_checkpoint, save_checkpoint

SIGNED = {"experts": ((6, 4, 5), 6), "vector": ((50,), 50)}
"""A shape, and the number of its units."""


def signed_run(wrap=lambda muon: muon, **options):
    model = nn.Layer()
    model.matrix = parameter(randn(4, 6), "bfloat16")
    for name, (shape, _) in SIGNED.items():
        model.add_parameter(name, parameter(np.round(8 * randn(*shape)) / 8, "bfloat16")).takes_sign_rule = True
    with sign_rule_added():
        return model, wrap(Muon(0.1, model=model, weight_decay=0.5, muon_max_group_bytes=100, **options))


def signed_steps(model, optimizer, steps, noise=0.0):
    for number in steps:
        for param in model.parameters():
            param.main_grad = paddle.to_tensor(randn(*param.shape, seed=number) * 0.2 + np.float32(noise))
        optimizer.step()


def assert_signed_masters(state, steps):
    for name, (shape, units) in SIGNED.items():
        start, grads = np.round(8 * randn(*shape)) / 8, [randn(*shape, seed=number) * 0.2 for number in range(steps)]
        want = reference_weight(start, grads, units, 0.1, 0.5)
        assert relative_error(state[name, "master"] - start.ravel(), want - start.ravel()) < 1e-5, name


@case("sharding2")
def _a_new_rule_shards_offloads_and_saves(context):
    model, optimizer = signed_run(context.shard, offload="disk", offload_dir=context.directory)
    signed_steps(model, optimizer, range(2), noise=[0.125, -0.125][context.rank])
    assert_signed_masters(whole_state(context, optimizer), 2)
    assert 0 < optimizer.state_dict()["vector.velocity_0"].size < 50
    save_checkpoint(context.directory / "signed", model, optimizer)


@case("sharding3")
def _a_new_rule_resumes_on_other_ranks(context):
    model, optimizer = signed_run(context.shard)
    load_checkpoint(context.directory / "signed", model, optimizer)
    signed_steps(model, optimizer, range(2, 4))
    optimizer.set_state_dict(optimizer.state_dict())
    assert_signed_masters(whole_state(context, optimizer), 4)
    context.assert_identical(model.parameters())
    save_checkpoint(context.directory / "signed", model, optimizer)


@case("sharding2", backend=BACKENDS, overlap=[False, True], keep=[True, False])
def sharded_steps_leave_no_objects_behind(context, backend, overlap, keep):
    context.configure(overlap)
    model = make_model("float32", main_grad=False)
    with small_buckets():
        optimizer = context.shard(make_muon(model, backend=backend))

    def train(steps):
        for _ in range(steps):
            sum(param.sum() for param in model.parameters()[context.rank :]).backward()
            optimizer.step()
            optimizer.clear_grad(keep)
        return live_objects()

    before = train(3)
    assert train(12) - before < 10


@case("tensor2", backend=BACKENDS)
def tensor_parallel_steps_leave_no_objects_behind(context, backend):
    weights = [shard_of(randn(8, 8), 1, range(4)) for _ in range(3)]
    optimizer, counts = unit_muon(weights, backend=backend, normuon_beta=0.9), []
    for weight in weights:
        set_grad(weight, randn(8, 4))
    for steps in (3, 12):
        for _ in range(steps):
            optimizer.step()
        counts.append(live_objects())
    assert counts[1] - counts[0] < 10


@case("data2", on="simulated")
def saving_a_checkpoint_changes_nothing_about_later_steps(context):
    layer = nn.Linear(4, 4)
    optimizer = Muon(model=paddle.DataParallel(layer), grad_clip=nn.ClipGradByGlobalNorm(1.0))
    save_checkpoint(context.directory / "replicas", layer, optimizer)
    set_grad(layer.weight, randn(4, 4))
    with counted() as counts:
        optimizer.step()
    assert not counts.under("collectives")


@case("data2")
def many_tiny_weights_train_under_data_parallel(context):
    layers, twin = (nn.Sequential(*(nn.Linear(4, 4, bias_attr=False) for _ in range(130))) for _ in range(2))
    for layer in (*layers, *twin):
        layer.weight.set_value(np.eye(4, dtype=np.float32))
    model = paddle.DataParallel(layers)
    optimizer, alone = fleet.distributed_optimizer(Muon(1e-4, model=model)), Muon(1e-4, model=twin)
    for number in range(2):
        inputs = [paddle.to_tensor(randn(9, 4, seed=2 * number + rank)) for rank in range(2)]
        model(inputs[context.rank]).square().mean().backward()
        twin(paddle.concat(inputs)).square().mean().backward()
        for each in (optimizer, alone):
            each.step()
            each.clear_grad(set_to_zero=False)
    changes = ([values(layer.weight) - np.eye(4) for layer in each] for each in (layers, twin))
    assert relative_error(*map(np.array, changes)) < 1e-2


@case("sharding2")
def an_optimizer_joins_one_topology_only(context):
    muon = make_muon(make_model())
    context.shard(muon)
    with pytest.raises(ValueError, match="Wrap a new one"):
        fleet.distributed_optimizer(muon)


@case("sharding2", mode=["plain", "comm_overlap", "shard_gradients"])
def the_sharder_leaves_each_weight_in_its_own_memory(context, mode):
    if not hasattr(paddle.Tensor, "_holder_size"):
        return  # Paddle 3.0 does not tell the size of an allocation.
    context.configure(mode == "comm_overlap", shard_gradients=mode == "shard_gradients")
    model = nn.LayerList([nn.Linear(8, 8) for _ in range(6)] + [nn.Linear(256, 256)])
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number))
    views = [param.detach()[:2] for param in model.parameters()]
    before = [(values(param), param.data_ptr(), allocation_bytes(param)) for param in model.parameters()]
    optimizer = context.shard(Muon(0.1, model=model, ns_steps=1))
    sum((param * (context.rank + 1)).sin().sum() for param in model.parameters()).backward()
    optimizer.step()
    context.assert_identical(model.parameters())
    for param, view, (old, *memory) in zip(model.parameters(), views, before):
        assert [param.data_ptr(), allocation_bytes(param)] == memory
        assert (values(view) != old[:2]).any()
        np.testing.assert_array_equal(values(view), values(param)[:2])
    for tensor in filter(paddle.is_tensor, optimizer.state_dict().values()):
        assert allocation_bytes(tensor) <= tensor.numpy().nbytes + 256


@case("sharding2")
def a_sharded_step_crosses_at_most_14_modules(context):
    weights = [parameter(randn(8, 8), "bfloat16") for _ in range(2)]
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = context.shard(unit_muon(weights, 0.01, grad_clip=clip, backend="paddle"))
    for number in range(2):
        for weight in weights:
            set_grad(weight, randn(8, 8, seed=number))
        crossed = modules_crossed(optimizer.step)
        optimizer.clear_grad()
    added = {f"distributed/{name}.py" for name in ("sharded_distributor", "gradients", "weights", "transport")}
    assert crossed == STEP_MODULES | added | {"sharded_optimizer.py"}, crossed - STEP_MODULES
    assert len(crossed) <= 14


@case("sharding2", mode=["plain", "comm_overlap", "shard_gradients"])
def a_weight_may_get_new_memory_on_one_rank_only(context, mode):
    context.configure(mode == "comm_overlap", shard_gradients=mode == "shard_gradients")

    def train(moves):
        model = make_model("float32", main_grad=False)
        optimizer = context.shard(make_muon(model))
        for number in range(3):
            model((number, context.rank)).backward()
            optimizer.step()
            optimizer.clear_grad()
            if moves:
                model.lm_head.weight.detach().clone()._share_buffer_to(model.lm_head.weight)
        return np.concatenate([values(param).ravel() for param in model.parameters()])

    np.testing.assert_array_equal(train(context.rank == 0), train(False))


@case("sharding2")
def the_sharder_refuses_two_parameters_in_one_memory(context):
    weights = [parameter(randn(4, 6)) for _ in range(2)]
    weights[0]._share_buffer_to(weights[1])
    with pytest.raises(ValueError, match="in the same memory"):
        context.shard(unit_muon(weights)).step()
