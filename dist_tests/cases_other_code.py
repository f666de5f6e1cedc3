"""Other code that touches a sharder's gradients, weights or saved state."""

import contextlib
import copy
import weakref
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases_forward_overlap import Chain, build
from helpers import (
    assert_same,
    make_scaler,
    no_notices,
    noticed,
    parameter,
    randn,
    read_exported,
    tensors_of,
    unit_muon,
    values,
)
from paddle import nn
from paddle.distributed import fleet
from paddle.nn.utils import clip_grad_norm_, clip_grad_value_
from ranks import make_model, make_muon, small_buckets
from registry import case
from tensor_cases import shard_of

from paddle_muon import FFNInfo, Muon, MuonParamInfo, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint.writer import PartWriter
from paddle_muon.commands.exporting import export

EARLY = ["comm_overlap", "shard_gradients"]
SHAPES = [(16, 16), (40,), (12, 20), (16, 16)]


def make_weights():
    return [parameter(randn(*shape, seed=number)) for number, shape in enumerate(SHAPES)]


def loss_of(weights, seed):
    return sum(
        (weight * paddle.to_tensor(randn(*weight.shape, seed=(*seed, n)))).sum() for n, weight in enumerate(weights)
    )


def flat(weights):
    return np.concatenate([values(weight).ravel() for weight in weights])


def train(context, weights, optimizer, steps, alone=False, before_step=lambda: None):
    for number in steps:
        for rank in range(context.size) if alone else [context.rank]:
            (loss_of(weights, (number, rank)) / (context.size if alone else 1)).backward()
        before_step()
        optimizer.step()
        optimizer.clear_grad()
    return flat(weights)


def early(context, mode):
    context.configure(**{mode: True})
    return small_buckets()


@case("sharding2", mode=EARLY, kind=["AdamW", "Momentum"])
def a_stock_optimizer_that_takes_over_gets_its_gradients(context, mode, kind):
    def run(mode):
        weights = make_weights()
        with early(context, mode) if mode else contextlib.nullcontext():
            first = context.shard(unit_muon(weights, 0.01))
            train(context, weights, first, range(2))
        context.configure()
        second = fleet.distributed_optimizer(getattr(paddle.optimizer, kind)(0.01, parameters=weights))
        return train(context, weights, second, range(2, 4))

    np.testing.assert_allclose(run(mode), run(None), atol=1e-6)


@case("sharding2", mode=EARLY)
def an_optimizer_that_was_built_earlier_raises_once_and_then_gets_its_gradients(context, mode):
    weights = make_weights()
    stock = paddle.optimizer.SGD(0.5, parameters=weights)
    with early(context, mode):
        sharded = context.shard(unit_muon(weights, 0.01))
        before = train(context, weights, sharded, range(2))
    loss_of(weights, (2, context.rank)).backward()
    with pytest.raises(RuntimeError, match="has sent these parameters' gradients"):
        stock.step()
    np.testing.assert_array_equal(flat(weights), before)
    stock.clear_grad()
    sum(weight.sum() for weight in weights).backward()
    stock.step()
    np.testing.assert_allclose(flat(weights), before - 0.5, atol=1e-6)


CLIPS = {
    "norm": lambda weights: clip_grad_norm_(weights, 2.0).item(),
    "some": lambda weights: clip_grad_norm_(iter(weights[1:3]), max_norm=2.0, norm_type=1).item(),
    "largest": lambda weights: clip_grad_norm_(weights[0], 0.5, float("inf"), True).item(),
    "value": lambda weights: clip_grad_value_(weights[:3], 0.3) or 0,
}


@case("sharding2", "data2-sharding2", mode=EARLY, clip=list(CLIPS))
def paddles_clipping_functions_act_as_on_one_process(context, mode, clip):
    def run(wrap, alone):
        weights, norms = make_weights(), []
        optimizer = wrap(unit_muon(weights, 0.01, adam_epsilon=1.0))

        def before_step():
            norms.append(CLIPS[clip](weights))

        return train(context, weights, optimizer, range(3), alone, before_step), norms, optimizer.metrics()["grad_norm"]

    with early(context, mode):
        got, want = run(context.shard, False), run(lambda muon: muon, True)
    for ours, theirs in zip(got, want):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@case("sharding2", mode=EARLY, other=["an average at the start", "an optimizer after the backward pass"])
def an_optimizer_that_does_not_take_over_leaves_the_clip_right(context, mode, other):
    def run(wrap, alone):
        weights = make_weights()
        optimizer = wrap(unit_muon(weights, 0.01, adam_epsilon=1.0))
        if other == "an average at the start":
            paddle.incubate.ModelAverage(0.1, weights)

        def before_step():
            if other != "an average at the start":
                paddle.optimizer.SGD(parameters=weights)
            clip_grad_norm_(weights, 2.0)

        return train(context, weights, optimizer, range(2), alone, before_step)

    with early(context, mode):
        np.testing.assert_allclose(run(context.shard, False), run(lambda muon: muon, True), atol=1e-5)


@case("sharding2", mode=["plain", *EARLY])
def one_rank_may_take_a_state_dict_between_two_thaws(context, mode):
    def run(wrap, alone):
        weights = make_weights()
        weights[2].stop_gradient = weights[3].stop_gradient = True
        optimizer = wrap(unit_muon(weights, 0.01))
        train(context, weights, optimizer, [0], alone)
        weights[2].stop_gradient = False
        if context.rank == 0:
            optimizer.state_dict()
        weights[3].stop_gradient = False
        return train(context, weights, optimizer, [1], alone)

    context.configure(**{} if mode == "plain" else {mode: True})
    np.testing.assert_allclose(run(context.shard, False), run(lambda muon: muon, True), atol=1e-5)


@case("sharding2", mode=EARLY)
def what_cannot_follow_gradients_that_have_left_is_refused(context, mode):
    weights, other = make_weights(), parameter(randn(3))
    with early(context, mode):
        optimizer = context.shard(unit_muon(weights, 0.01))
        before = train(context, weights, optimizer, [0])
    (loss_of(weights, (1,)) + other.sum()).backward()
    with pytest.raises(NotImplementedError, match="only one parameter's"):
        weights[0].clear_gradient()
    with pytest.raises(NotImplementedError, match="minimize cannot leave parameters out"):
        optimizer._inner_opt.minimize(None, no_grad_set=weights[:1])
    with pytest.raises(NotImplementedError, match="Clip each optimizer's parameters apart"):
        clip_grad_norm_([*weights, other], 1.0)
    with pytest.raises(NotImplementedError, match="positive norm_type"):
        clip_grad_norm_(weights, 1.0, 0)
    clip_grad_norm_(weights, 1.0)
    loss_of(weights, (2,)).backward()
    with pytest.raises(RuntimeError, match="backward pass came after clip_grad_norm_"):
        optimizer.step()
    np.testing.assert_array_equal(flat(weights), before)
    optimizer.clear_grad()
    assert (train(context, weights, optimizer, [3]) != before).any()


@case("sharding2", dtype=["float32", "bfloat16"])
def scaling_overlapped_gradients_is_right_or_refused(context, dtype):
    weights = [parameter(randn(16, 16), dtype) for _ in range(3)]
    with early(context, "comm_overlap"):
        optimizer = context.shard(unit_muon(weights, 0.01))
        for number in range(2):
            sum(weight.astype("float32").sum() for weight in weights).backward()
            with paddle.no_grad():
                for weight in weights:
                    weight.grad.scale_(0.25)
            copy_has_left = number and dtype == "bfloat16"
            with pytest.raises(RuntimeError, match="or changed after") if copy_has_left else contextlib.nullcontext():
                optimizer.step()
                assert optimizer.metrics()["grad_norm"] == pytest.approx(0.25 * 16 * 3**0.5)
            optimizer.clear_grad()


@case("sharding2", second=["plain", *EARLY], first=EARLY)
def sharders_with_different_options_allow_a_rank_that_skips_all_of_one(context, first, second):
    def run(alone):
        weights, optimizers = make_weights(), []
        for half, mode in ((weights[:2], first), (weights[2:], second)):
            context.configure(**{} if mode == "plain" else {mode: True})
            muon = unit_muon(half, 0.01)
            optimizers.append(muon if alone else context.shard(muon))
        for number in range(4):
            for rank in range(2) if alone else [context.rank]:
                # With comm_overlap beside a plain sharder, a rank must reach some of its parameters.
                skipped = 1 if (first, second) == ("comm_overlap", "plain") else 2
                (loss_of(weights[skipped * (rank == number % 2) :], (number, rank)) / (1 + alone)).backward()
            for optimizer in reversed(optimizers):
                optimizer.step()
                optimizer.clear_grad()
        return flat(weights)

    with small_buckets():
        np.testing.assert_allclose(run(False), run(True), atol=1e-5)


@case("sharding2", "sharding3", mode=EARLY)
def hyperball_on_an_adamw_parameter_works_with_gradients_that_leave_early(context, mode):
    def run(wrap, alone):
        weights = make_weights()
        declared = {weight.name: MuonParamInfo(False, use_hyperball=True) for weight in weights[1:3]}
        optimizer = wrap(unit_muon(weights, 0.01, muon_param_info_map=declared, muon_max_group_bytes=256))
        return train(context, weights, optimizer, range(3), alone)

    with early(context, mode):
        np.testing.assert_allclose(run(context.shard, False), run(lambda muon: muon, True), atol=1e-5)


HOLDERS = {
    "list": lambda model: model.parameters(),
    "state dict": lambda model: model.state_dict(),
    "detached": lambda model: [param.detach() for param in model.parameters()],
    "weak": lambda model: [weakref.ref(param) for param in model.parameters()],
    "views": lambda model: [param.detach()[:3] for param in model.parameters()],
    "data": lambda model: [param.data for param in model.parameters()],
}


@case("sharding2", on="card", holder=[*HOLDERS, "the optimizer's", "on the optimizer"], made_at=[0, 2])
def an_average_that_holds_the_weights_itself_sees_the_new_ones(context, holder, made_at):
    def run(overlap):
        (model, optimizer), held, total = build(context, Chain(), overlap), (), 0
        for number in range(4):
            model(10 * number + context.rank).backward()
            if number == (0 if holder == "views" else made_at):  # A later view of a view cannot be seen.
                held = (
                    optimizer._parameter_list
                    if holder == "the optimizer's"
                    else HOLDERS.get(holder, HOLDERS["list"])(model)
                )
                optimizer._inner_opt._inner_opt.kept = held if holder == "on the optimizer" else None
            optimizer.step()
            optimizer.clear_grad()
            for item in held.values() if isinstance(held, dict) else held:
                total += values((item() if holder == "weak" else item) * 1)
        return total

    with small_buckets():
        np.testing.assert_array_equal(run(True), run(False))


@case("sharding2", wrapped=[False, True], measured=True)
def what_fleet_and_main_grad_hold_does_not_end_the_overlap_with_the_forward_pass(context, wrapped):
    model = make_model()
    model = fleet.distributed_model(model) if wrapped else model
    _, optimizer = build(context, model, True, make_muon)
    with no_notices():
        for number in range(3):
            model(number).backward()
            optimizer.step()
            optimizer.clear_grad()
    assert optimizer.muon_state.distributor.weights._needed_at_once == []


@case("sharding2", mode=["plain", *EARLY])
def a_nan_weight_stops_every_rank(context, mode):
    weights = [parameter(randn(4, 4)), parameter(np.full(3, np.nan))]
    context.configure(**{} if mode == "plain" else {mode: True})
    optimizer = context.shard(unit_muon(weights))
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        for _ in range(100):
            (weights[0].sum() * weights[1].sum()).backward()
            optimizer.step()
            optimizer.clear_grad()


@case("sharding2", on="card", kind=["plain", "fleet"], groups=[False, True])
def any_scaler_works_with_comm_overlap(context, kind, groups):
    weights = make_weights()
    scaler = fleet.distributed_scaler(make_scaler(64.0)) if kind == "fleet" else make_scaler(64.0)
    with early(context, "comm_overlap"):
        optimizer = context.shard(unit_muon([{"params": weights}] if groups else weights, 0.01))
        for _ in range(3):
            scaler.scale(sum(weight.sum() for weight in weights)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert optimizer.metrics()["grad_norm"] == pytest.approx(len(flat(weights)) ** 0.5)
            optimizer.clear_grad()


@case("sharding2", "data2", "tensor2")
def a_bare_muon_under_fleet_loads_its_own_state_dict(context):
    def build():
        with paddle.utils.unique_name.guard():  # Fleet syncs weights in the order of these names.
            model = make_model("float32", main_grad=False)
        return model, fleet.distributed_optimizer(make_muon(model, paddle.optimizer.lr.ExponentialDecay(0.02, 0.9)))

    def go_on(model, optimizer, number):
        model((number, context.replica)).backward()
        optimizer.step()
        optimizer.clear_grad()
        return tensors_of(optimizer) | dict(enumerate(map(values, model.parameters())))

    first, second = build(), build()
    go_on(*first, 0)
    second[0].set_state_dict(first[0].state_dict())
    second[1].set_state_dict(copy.deepcopy(first[1].state_dict()))
    assert_same(go_on(*second, 1), go_on(*first, 1))


@case("sharding2", sharder=["ours", "paddle's"])
def a_setting_that_is_written_to_fleets_wrapper_takes_effect(context, sharder):
    weight = parameter(np.ones((4, 4)))
    optimizer = (context.shard if sharder == "ours" else fleet.distributed_optimizer)(unit_muon([weight], 0.5))
    optimizer._weight_decay = 0.2
    (weight * 0).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(values(weight), 0.9, rtol=1e-6)


@case("sharding2")
def paddles_sharder_is_refused_for_experts(context):
    weight = parameter(randn(4, 4))
    weight.color = {"color": "experts", "group": [dist.new_group([rank]) for rank in range(2)][context.rank]}
    with pytest.raises(NotImplementedError, match="would mix the ranks' experts"):
        fleet.distributed_optimizer(unit_muon([weight]))


@case("sharding2", how=["sharder", "auto-parallel"])
def dist_save_state_dict_refuses_the_ranks_own_parts_of_the_state(context, how):
    model = nn.Linear(8, 8)
    if how == "auto-parallel":
        model.weight = dist.shard_tensor(model.weight, dist.ProcessMesh([0, 1]), [dist.Replicate()])
    optimizer = context.shard(Muon(model=model)) if how == "sharder" else Muon(model=model)
    tensors = {key: value for key, value in optimizer.state_dict().items() if paddle.is_tensor(value)}
    with pytest.raises(ValueError, match=r"Use paddle_muon\.save_checkpoint"):
        dist.save_state_dict({"optimizer": tensors}, str(context.directory / "refused"))
    assert not (context.directory / "refused").exists()


@case("sharding3", "data2", blocking=[True, False])
def each_rank_gets_its_own_extra_back(context, blocking):
    model, path = nn.Linear(4, 4), context.directory / f"extras-{context.topology}"
    optimizer = context.shard(Muon(model=model))
    own = {"offset": 7 * context.rank, "order": np.arange(1 + context.rank)}
    first = {"offset": 0, "order": np.arange(1)}
    for given, wanted in ((own, own), (None if context.rank else own, first), (first, first)):
        saving = save_checkpoint(path, model, optimizer, given, blocking=blocking)
        saving and saving.wait()
        np.testing.assert_equal(load_checkpoint(path, model, optimizer), wanted)
        np.testing.assert_equal(load_checkpoint(path, model), wanted)
        notice = noticed("These 5 all get the first rank's") if wanted is own else no_notices()
        with mock.patch("paddle.distributed.get_world_size", lambda: 5), notice:
            np.testing.assert_equal(load_checkpoint(path, model), first)
        dist.barrier()


@case("sharding2", handled=[False, True])
def the_save_after_a_failed_one_writes_and_raises_only_what_no_rank_has_seen(context, handled):
    model, path = nn.Linear(4, 4), context.directory / f"after-a-failure-{handled}"
    optimizer = context.shard(Muon(model=model))
    with mock.patch.object(PartWriter, "write_held", side_effect=OSError("disk full")):
        saving = save_checkpoint(path, model, optimizer, 1, blocking=False)
        saving.settle()
    if handled and context.rank == 1:
        with pytest.raises(OSError, match="disk full"):
            saving.wait()
    with contextlib.nullcontext() if handled else pytest.raises(OSError, match=r"disk full.*the save before this one"):
        save_checkpoint(path, model, optimizer, 2)
    assert load_checkpoint(path, model) == 2
    save_checkpoint(path, model, optimizer, 3)


class Adapted(nn.Layer):
    """A frozen [gate, up] weight with its bias, beside a trained matrix."""

    WEIGHT, BIAS = randn(6, 12), randn(12, seed=1)

    def __init__(self, rank=None, fill=1):
        super().__init__()
        self.gate_up, self.adapter = nn.Layer(), parameter(randn(6, 3))
        columns = np.arange(12).reshape(2, 2, 3)[:, rank or 0].ravel()
        for name, whole in (("weight", self.WEIGHT * fill), ("bias", self.BIAS * fill)):
            param = parameter(whole) if rank is None else shard_of(whole, whole.ndim - 1, columns)
            param.stop_gradient = True
            self.gate_up.add_parameter(name, param)


@case("tensor2", listed=["by model=", "not at all"], declared=["always", "only when loading"])
def a_frozen_fused_weight_keeps_its_columns_at_any_degree(context, listed, declared):
    def muon(model, knows=True):
        parameters = None if listed == "by model=" else [model.adapter]
        return Muon(0.01, parameters, model=model, muon_param_info_map={"gate_up": FFNInfo()} if knows else None)

    def assert_holds(model, rank):
        assert_same(*({key: values(x) for key, x in each.state_dict().items()} for each in (model, Adapted(rank))))

    path, model = context.directory / "frozen-fused", Adapted(context.rank)
    save_checkpoint(path, model, muon(model, declared == "always"))
    whole = Adapted(fill=0)
    load_checkpoint(path, whole, None if declared == "always" else muon(whole))
    assert_holds(whole, None)
    if declared == "always":
        export(path, exported := context.directory / f"frozen-fused-{context.rank}.safetensors")
        np.testing.assert_array_equal(read_exported(exported)["gate_up.weight"], Adapted.WEIGHT)
    dist.barrier()
    save_checkpoint(path, whole, muon(whole))
    load_checkpoint(path, divided := Adapted(context.rank, fill=0))
    assert_holds(divided, context.rank)
