"""Checkpoints across ranks."""

import itertools
import os
import pickle
import signal

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from frozen_runs import Run
from helpers import RELEASES, assert_frozen_results, assert_same, parameter, randn, step, values
from kill_points import at_each_point
from paddle.distributed import fleet
from ranks import local_state, make_model, make_muon, small_buckets, whole_state
from registry import case
from tensor_cases import TENSOR_CASES, layer_for, local

from paddle_muon import Muon, load_checkpoint, save_checkpoint


def build(context=None, **options):
    model = make_model()
    model._layers.spare_experts = parameter(randn(3, 4, 6), "bfloat16")  # Never used, so never stepped.
    muon = make_muon(model, paddle.optimizer.lr.ExponentialDecay(0.02, 0.9), normuon_beta=0.9, **options)
    return model, context.shard(muon) if context else muon


def train(context, model, optimizer, steps):
    for number in steps:
        model((number, context.replica)).backward()
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
    return snapshot(model, optimizer, whole_state(context, optimizer))


def snapshot(model, optimizer, state):
    powers = optimizer.muon_state.powers.copy()
    return {
        **state,
        **{name: values(p) for name, p in model.named_parameters()},
        "lr": optimizer.get_lr(),
        "powers": powers,
    }


@case("sharding2", "data2-sharding2", offload=[False, True])
def resuming_is_bit_identical(context, offload):
    options = {"muon_max_group_bytes": 2000}
    first, second = (context.directory / f"{context.topology}-{offload}-{name}" for name in ("first", "second"))
    model, optimizer = build(context, **options)
    train(context, model, optimizer, range(3))
    save_checkpoint(first, model, optimizer, extra={"rank": context.rank})
    options |= {"offload": "disk", "offload_dir": context.directory / "scratch"} if offload else {}
    passing = build(context, **options)
    assert load_checkpoint(first, *passing) == {"rank": context.rank}
    save_checkpoint(second, *passing)  # With no step between.
    resumed = build(context, **options)
    load_checkpoint(second, *resumed)
    assert_same(train(context, *resumed, range(3, 6)), train(context, model, optimizer, range(3, 6)))


@case("sharding2")
def damage_that_one_rank_finds_fails_every_rank(context):
    path = context.directory / "damaged"
    model, optimizer = build(context)
    save_checkpoint(path, model, optimizer)
    before = train(context, model, optimizer, range(1))
    (victim,) = path.glob("parts-*/rank1-0.safetensors")
    if context.rank == 0:
        data = bytearray(victim.read_bytes())
        data[-5] ^= 1
        victim.write_bytes(data)
    with pytest.raises(ValueError, match=r"rank1-0\.safetensors is damaged"):
        load_checkpoint(path, model, optimizer)
    assert_same(train(context, model, optimizer, []), before)
    with pytest.raises((TypeError, RuntimeError), match="extra is a set"):
        save_checkpoint(path, model, optimizer, extra={1} if context.rank else None)


@case("sharding2")
def ranks_that_do_not_share_the_directory_commit_nothing(context):
    model, optimizer = build(context)
    with pytest.raises(FileNotFoundError, match="Every rank must see the whole directory"):
        save_checkpoint(context.directory / f"local-{context.rank}", model, optimizer)
    assert not list(context.directory.glob(f"local-{context.rank}/*"))


@case("sharding2")
def _save_at_two_ranks(context):
    context.configure(state_layout=(context.directory / "layout").read_text())
    model, optimizer = build(context)
    (context.directory / f"wanted{context.rank}").write_bytes(pickle.dumps(train(context, model, optimizer, range(3))))
    save_checkpoint(context.directory / "two", model, optimizer)
    if hasattr(dist, "ShardedWeight"):
        dist.save_state_dict(
            optimizer.sharded_state_dict(model._layers.sharded_state_dict()), str(context.directory / "flex")
        )


@case("sharding3")
def _load_and_save_at_three_ranks(context):
    context.configure(state_layout=(context.directory / "layout").read_text())
    wanted = pickle.loads((context.directory / "wanted0").read_bytes())
    with small_buckets():
        model, optimizer = build(context, offload="disk", offload_dir=context.directory, muon_max_group_bytes=500)
    load_checkpoint(context.directory / "two", model, optimizer)
    assert_same(train(context, model, optimizer, []), wanted)
    save_checkpoint(context.directory / "three", model, optimizer)
    if hasattr(dist, "ShardedWeight"):
        model, optimizer = build(context)
        dist.load_state_dict(
            optimizer.sharded_state_dict(model._layers.sharded_state_dict()), str(context.directory / "flex")
        )
        with optimizer.muon_state.saving() as loaded:
            np.testing.assert_array_equal(loaded.powers, wanted["powers"])
        for (name, slot), state in whole_state(context, optimizer).items():
            if slot != "master":  # The weights were not loaded, and a master that disagrees with its weight yields.
                np.testing.assert_array_equal(state, wanted[name, slot])


def tensor_run(name, rank=None):
    layout = TENSOR_CASES[name][0]
    layer, options = layer_for(name, randn(*layout.shape), randn(layout.shape[-1]), rank)
    options["update_size"] = "like_adamw"
    return layer, Muon(0.05, normuon_beta=0.9, muon_max_group_bytes=200, ns_matmul_dtype="float32", **options)


def tensor_step(name, layer, optimizer, seed, rank=None):
    shape = TENSOR_CASES[name][0].shape
    grads = [randn(*shape, seed=seed), randn(shape[-1], seed=seed)]
    params = [layer.weight, layer.bias]
    return step(optimizer, params, grads if rank is None else [local(name, g, p, rank) for g, p in zip(grads, params)])


@case("tensor2", "tensor2-sharding2")
def _move_between_tensor_degrees(context):
    """Saves its own run, and loads the one that a single process saved."""
    rank = context.hcg.get_model_parallel_rank()
    wrap = context.shard if context.shards > 1 else fleet.distributed_optimizer
    for name in TENSOR_CASES:
        layer, muon = tensor_run(name, rank)
        optimizer = wrap(muon)
        load_checkpoint(context.directory / f"one-{name}", layer, optimizer)
        save_checkpoint(context.directory / f"back-{name}", layer, optimizer)
        tensor_step(name, layer, optimizer, 2, rank)
        save_checkpoint(context.directory / f"stepped-{name}", layer, optimizer)
        fresh, resumed = tensor_run(name, rank)
        load_checkpoint(context.directory / f"stepped-{name}", fresh, wrap(resumed))
        np.testing.assert_equal(local_state(resumed), local_state(optimizer))


@case("sharding2")
def _die_while_saving(context):
    victim, point = map(int, (context.directory / "victim").read_text().split())
    model, optimizer = build(context)
    path, points = context.directory / "checkpoint", itertools.count()
    for steps in (1, 2):
        wanted = train(context, model, optimizer, [steps])
        if context.rank == 0:
            (context.directory / f"wanted{steps}").write_bytes(pickle.dumps(wanted))

        def maybe_die(steps=steps):
            if steps == 2 and context.rank == victim and next(points) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        with at_each_point(maybe_die):
            save_checkpoint(path, model, optimizer, extra=steps)


@case("sharding2")
def _die_while_training(context):
    model, optimizer = build(context)
    train(context, model, optimizer, range(1))
    if context.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    train(context, model, optimizer, range(1))


@case("sharding2")
def ranks_may_hold_different_numbers_of_experts(context):
    own_group = [dist.new_group([rank]) for rank in range(2)][context.rank]

    def make(seed):
        model = paddle.nn.Layer()
        model.experts = paddle.nn.ParameterList(
            [parameter(randn(4, 4, seed=seed + k)) for k in range(1 + context.rank)]
        )
        model.dense = paddle.nn.ParameterList([parameter(randn(4, 6, seed=seed + k)) for k in range(3)])
        for expert in model.experts:
            expert.color = {"color": "experts", "group": own_group}
        return model, context.shard(Muon(model=model))

    saved, loaded = make(0), make(10)
    save_checkpoint(context.directory / "uneven", *saved)
    load_checkpoint(context.directory / "uneven", *loaded)
    np.testing.assert_equal(*([values(p) for p in model.parameters()] for model, _ in (loaded, saved)))


@case("sharding2")
def state_loaded_before_paddles_sharder_wraps_it_is_refused(context):
    _, muon = build()
    muon.set_state_dict(muon.state_dict())
    with pytest.raises(ValueError, match="Load state after"):
        fleet.distributed_optimizer(muon)


@case("sharding2", "tensor2", saved_as=["checkpoint", "state dict"])
def what_a_release_saved_goes_on_as_that_release_did(context, saved_as):
    for release in RELEASES:
        if context.shards == 2:
            name, options = "sharded", {"wrap": context.shard}
        else:
            name, options = "tensor-parallel", {"tensor_rank": context.rank}
        run = Run(name, **options)
        run.load(release / name, "state dict")
        if saved_as == "checkpoint":  # Under the state dict's plan, so that each rank holds what it held then.
            run.train([50])
            run.load(release / name, saved_as)
        assert_frozen_results(run, release / name)
