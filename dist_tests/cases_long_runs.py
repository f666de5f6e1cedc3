"""Second phases, unusual backward passes, edits and interrupts, on real ranks."""

import contextlib
import signal

import numpy as np
import paddle
import pytest
from helpers import assert_same, cut_short, parameter, randn, tensors_of, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from ranks import make_model, make_muon, small_buckets, whole_state
from registry import case
from simulated_device.counters import races_excused

from paddle_muon import load_checkpoint, save_checkpoint
from paddle_muon.checkpoint.parts import PartReader
from paddle_muon.rules.muon import MuonRule


def train(context, model, optimizer, steps):
    for number in steps:
        model((number, context.rank)).backward()
        optimizer.step()
        optimizer.clear_grad()
    return {**tensors_of(optimizer), **{name: values(param) for name, param in model.named_parameters()}}


@case("sharding2", overlaps=["both", "first", "second"], main_grad=[True, False])
def a_second_sharder_takes_over_and_the_first_raises(context, overlaps, main_grad):
    def phase(model, overlap):
        context.configure(overlap)
        with small_buckets():
            return context.shard(make_muon(model))

    model, twin = (make_model("bfloat16" if main_grad else "float32", main_grad) for _ in range(2))
    first = phase(model, overlaps != "second")
    train(context, model, first, [0])
    if overlaps == "both":
        model((9, context.rank)).backward()  # These gradients are still in flight when the second is built.
    second = phase(model, overlaps != "first")
    second.clear_grad()
    twin.set_state_dict(model.state_dict())
    assert_same(train(context, model, second, [1, 2]), train(context, twin, phase(twin, False), [1, 2]))
    with pytest.raises(RuntimeError, match="newer optimizer has taken over"):
        first.step()
    assert tensors_of(first)


@case("sharding2")
def sharders_without_overlap_may_take_turns(context):
    weight = parameter(randn(4, 4))
    optimizers = [context.shard(unit_muon([weight])) for _ in range(2)]
    for optimizer in optimizers * 2:
        weight.sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    for optimizer in optimizers:
        np.testing.assert_allclose(whole_state(context, optimizer)["param_0", "moment1"], 0.0975, rtol=1e-5)


@case("sharding2")
def a_bare_muon_and_an_overlapping_sharder_may_take_over_from_each_other(context):
    context.configure(comm_overlap=True)
    weight = parameter(randn(4, 4))
    sharded, bare = context.shard(unit_muon([weight])), unit_muon([weight])
    for optimizer in (bare, sharded):
        weight.sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    np.testing.assert_allclose(tensors_of(bare)["param_0.moment1_0"], 0.05, rtol=1e-6)
    np.testing.assert_allclose(whole_state(context, sharded)["param_0", "moment1"], 0.05, rtol=1e-6)
    weight.sum().backward()
    with pytest.raises(RuntimeError, match="has sent these parameters' gradients"):
        bare.step()


@case("sharding2", "data2-sharding2", unused=["first", "last", "all"])
def the_first_overlapped_step_allows_a_rank_with_missing_gradients(context, unused):
    context.configure(comm_overlap=True)
    weights = [parameter(randn(16, 16)) for _ in range(8)]
    with small_buckets():
        optimizer = context.shard(unit_muon(weights))
    missing = {"first": [0], "last": [7], "all": range(8)}[unused]
    for number, weight in enumerate(weights):
        if context.rank or number not in missing:
            weight.sum().backward()
    optimizer.step()
    for (key, _), moment in whole_state(context, optimizer).items():
        np.testing.assert_allclose(moment, 0.05 * (1 - (int(key[-1]) in missing) / context.size), rtol=1e-5)


class Looped(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(4, 4), nn.Linear(4, 4)
        self.set_state_dict({name: randn(*param.shape) for name, param in self.named_parameters()})

    def forward(self, seed, uses, **options):
        x = self.first(paddle.to_tensor(randn(8, 4, seed=seed)))
        for _ in range(uses):
            x = recompute(self.shared, x, preserve_rng_state=False, **options).tanh()
        return x.square().mean()


@case("sharding2", micro_batches=[1, 2], uses=[1, 2], reentrant=[True, False])
def recompute_gives_the_right_result_or_is_named_as_the_cause(context, micro_batches, uses, reentrant):
    def run(overlap):
        context.configure(overlap, micro_batches)
        model = Looped()
        optimizer = context.shard(unit_muon(None, 0.1, model=model))
        for number in range(2):
            for micro in range(micro_batches):
                model(100 * number + 10 * micro + context.rank, uses, use_reentrant=reentrant).backward()
            optimizer.step()
            optimizer.clear_grad()
        return tensors_of(optimizer)

    want = run(False)
    if uses > 1 and reentrant:
        with races_excused(), pytest.raises(RuntimeError, match=r"shared\.\w+ got a gradient.*use_reentrant=False"):
            run(True)
    else:
        assert_same(run(True), want)


@case("sharding2")
def micro_batches_may_have_no_parameter_in_common(context):
    context.configure(comm_overlap=True, accumulate_steps=2)
    weights = [parameter(randn(4, 4)) for _ in range(2)]
    optimizer = context.shard(unit_muon(weights))
    for weight in weights:
        weight.sum().backward()
    optimizer.step()
    np.testing.assert_allclose(list(whole_state(context, optimizer).values()), 0.05, rtol=1e-6)


@case("sharding2", "data2-sharding2", then=["step", "free the weights"])
def an_edit_reaches_whichever_rank_has_the_master(context, then):
    model = make_model()
    with small_buckets():
        optimizer = context.shard(make_muon(model, 1e-4))
    train(context, model, optimizer, [0])
    for param in model.parameters():
        param.set_value(paddle.full(param.shape, 0.5).astype("bfloat16"))
    if then == "free the weights" and hasattr(paddle.Tensor, "_clear_to_zero_allocation"):
        optimizer.clear_param_storage(None)
        optimizer.state_dict()
        optimizer.reset_param_storage()
    train(context, model, optimizer, [1])
    assert max(np.abs(values(param) - 0.5).max() for param in model.parameters()) < 0.01


@case("sharding2")
def a_read_error_on_one_rank_stops_every_rank_until_a_load(context):
    model, path = make_model(), context.directory / "unreadable"
    optimizer = context.shard(make_muon(model))
    want = train(context, model, optimizer, [0])
    save_checkpoint(path, model, optimizer)
    fault = cut_short(PartReader, "fill", 5, lambda: open(path / "gone")) if context.rank else contextlib.nullcontext()  # noqa: SIM115
    with fault, pytest.raises(OSError, match="gone"):
        load_checkpoint(path, model, optimizer)
    for refused in (optimizer.step, lambda: save_checkpoint(path, model, optimizer)):
        with pytest.raises(RuntimeError, match="A load has not finished"):
            refused()
    load_checkpoint(path, model, optimizer)
    assert_same(train(context, model, optimizer, []), want)


@case("sharding2")
def a_checkpoint_resumes_with_a_layer_frozen(context):
    model, fresh, path = make_model(), make_model(), context.directory / "to-freeze"
    optimizer = context.shard(make_muon(model))
    train(context, model, optimizer, [0])
    save_checkpoint(path, model, optimizer)
    fresh._layers.lm_head.weight.stop_gradient = True
    resumed = context.shard(make_muon(fresh))
    load_checkpoint(path, fresh, resumed)
    assert_same(whole_state(context, resumed), whole_state(context, optimizer))


@case("sharding2", sharder=["ours", "paddle's"])
def ctrl_c_finds_every_rank_with_all_the_new_weights(context, sharder):
    model = make_model("float32", main_grad=False)
    optimizer = (context.shard if sharder == "ours" else fleet.distributed_optimizer)(make_muon(model))
    before, handler = (
        [values(param) for param in model.parameters()],
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    model(context.rank).backward()
    with cut_short(MuonRule, "update", 0, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    signal.signal(signal.SIGINT, handler)
    assert all((values(param) != old).any() for param, old in zip(model.parameters(), before))
    context.assert_identical(model.parameters())
