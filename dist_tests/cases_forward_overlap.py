"""Weights that travel during the next forward pass; and the calls of a step, beside those that the planner counts."""

import copy
import gc
import types
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
from cases_tensor import Layer, layer_muon
from exchange_model import muons_exchange, traffic
from helpers import assert_same, noticed, parameter, randn, tensors_of, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from ranks import make_model, make_muon, small_buckets
from registry import case
from shapes import Row, in_forward_order
from shard_plans import Cards, items_of, ours
from simulated_device.counters import counted, races_excused
from simulated_device.poses import posing
from simulated_device.poses.collectives import GROUPS

from paddle_muon import load_checkpoint, save_checkpoint
from paddle_muon._paddle import sublayers
from paddle_muon.distributed.transport import Pending, Transport

ASIDE = types.SimpleNamespace()


def _from_a_global():
    return ASIDE.weight


class Chain(nn.Layer):
    """Its layers run in another order than they were made in. `way` is how else the last of them is read, earlier."""

    def __init__(self, way=None):
        super().__init__()
        self.way, self.layers = way, nn.LayerList([nn.Linear(16, 16, bias_attr=False) for _ in range(6)])
        for number, layer in enumerate(self.layers):
            layer.weight.set_value(randn(16, 16, seed=number) / 4)
        last = self.layers[0].weight
        self.tied = last if way == "tied" else None
        self.aside = {"list": [last], "closure": lambda: last}.get(way)
        ASIDE.weight = last if way == "helper" else None

    def _view(self):
        self.aside = self.layers[0].weight.detach() if self.aside is None else self.aside
        return self.aside

    def forward(self, seed):
        x = paddle.to_tensor(randn(4, 16, seed=seed))
        early = {
            "by the parent": lambda: self.layers[0].weight,
            "tied": lambda: self.tied,
            "list": lambda: self.aside[0],
            "closure": lambda: self.aside(),
            "view": self._view,
            "helper": _from_a_global,
            "parameters": lambda: self.layers.parameters()[0],
            "sometimes": lambda: self.layers[0].weight if seed >= 20 else None,
        }.get(self.way, lambda: None)()
        x = x if early is None else x @ early
        for number in (3, 5, 1, 4, 2, 0):
            x.stop_gradient = False
            x = (recompute(self.layers[number], x) if self.way == "recompute" else self.layers[number](x)).tanh()
        return x.square().sum()


def build(context, model, overlap, make=lambda model: unit_muon(None, 0.05, model=model)):
    optimizer = context.shard(make(model))
    optimizer._set_all_gather_overlap_forward(overlap, model)
    return model, optimizer


def train(context, run, steps=range(4)):
    losses = []
    for number in steps:
        losses.append(run[0](10 * number + context.replica))
        losses[-1].backward()
        run[1].step()
        run[1].clear_grad()
    return {"losses": np.array(list(map(values, losses)))}


def everything(run):
    return {name: values(param) for name, param in run[0].state_dict().items()} | tensors_of(run[1])


WAYS = [
    "own layer",
    "by the parent",
    "tied",
    "list",
    "closure",
    "parameters",
    "sometimes",
    "recompute",
    "view",
    "helper",
]


@case("sharding2", way=WAYS)
def forward_overlap_changes_no_bit_however_a_weight_is_read(context, way):
    with small_buckets():
        want, got = (train(context, run := build(context, Chain(way), on)) | everything(run) for on in (False, True))
    assert_same(got, want)


class Indexed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([parameter(randn(16, 16, seed=seed) / 4) for seed in range(3)])

    def forward(self, original):
        """Its argument is named as one of the wrapper's own."""
        return ((original @ self.weights[0]).tanh() @ self.weights[1] @ self.weights[2]).square().sum()


@case("sharding2")
def a_model_that_is_compiled_after_the_first_step_waits_for_its_weights(context):
    def run(overlap):
        model, optimizer = build(context, Indexed(), overlap)
        built = (lambda seed: model(original=paddle.to_tensor(randn(4, 16, seed=seed))), optimizer)
        train(context, built, [0])
        paddle.jit.to_static(model, full_graph=True, backend=None)
        return train(context, built, range(1, 4)) | everything((model, optimizer))

    assert_same(run(True), run(False))


@case("sharding3", "data2-sharding2", mode=["plain", "comm_overlap", "shard_gradients"])
def forward_overlap_changes_no_bit_of_a_bf16_transformer(context, mode):
    def run(overlap):
        context.configure(**{} if mode == "plain" else {mode: True})
        built = build(context, fleet.distributed_model(make_model()), overlap, make_muon)
        return train(context, built, range(3)) | everything(built)

    with small_buckets():
        assert_same(run(True), run(False))


@case("tensor2-sharding2")
def forward_overlap_leaves_fleet_its_tensor_parallel_broadcasts(context):
    class Wrapped(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = Layer(True, 1), nn.LayerNorm(8)

        def forward(self, seed):
            return (self.norm(self.layer(paddle.to_tensor(randn(32, 8, seed=seed)))) ** 3).sum()

    with small_buckets():
        want, got = (
            train(context, run := build(context, Wrapped(), on, layer_muon)) | everything(run) for on in (0, 1)
        )
    assert_same(got, want)


@case("sharding2", on="simulated")
def the_step_returns_before_the_weights_arrive_and_they_come_as_the_forward_pass_needs_them(context):
    with small_buckets():
        run, twin = build(context, Chain(), True), build(context, Chain(), False)
        wait, waits = Pending.wait, []
        for each in (twin, run):
            train(context, each, range(2))
    with mock.patch.object(Pending, "wait", lambda self: waits.append("wait") or wait(self)):
        run[1].metrics()
        for layer in run[0].layers:
            layer.register_forward_post_hook(lambda *_: waits.append("layer"))
        with counted() as counts:
            run[0](0)
    assert waits == ["wait", "layer"] * 6 and not counts["syncs"]

    for each in (twin, run):
        train(context, each, [2])
    weights = [dict.get(sublayers.own_parameters(layer), "weight") for layer in run[0].layers]  # With no wait.
    with races_excused():
        assert any(((a - b).abs().max() > 0).item() for a, b in zip(weights, twin[0].parameters()))
    run[1].wait_for_weights()
    np.testing.assert_equal([values(weight) for weight in weights], [values(each) for each in twin[0].parameters()])


@case("sharding2", reader=["checkpoint", "state dict", "copy", "edit", "load", "skip", "off", "newer", "dropped"])
def whatever_follows_a_step_sees_the_weights_that_were_in_flight(context, reader):
    def run(overlap):
        path, (model, optimizer) = context.directory / "in-flight", build(context, Chain(), overlap)
        if reader == "load":
            state = copy.deepcopy(optimizer.state_dict())
        train(context, (model, optimizer), range(2))
        weights = [dict.get(sublayers.own_parameters(layer), "weight") for layer in model.layers]  # With no wait.
        if reader == "checkpoint":
            save_checkpoint(path, model, optimizer)
            load_checkpoint(path, model := Chain())
        elif reader == "copy":
            model = copy.deepcopy(model)
            assert type(sublayers.own_parameters(model.layers[0])).__name__ == "OrderedDict"
        elif reader == "edit":
            model.set_state_dict(Chain().state_dict())
        elif reader == "dropped":
            engine = weakref.ref(optimizer.muon_state)
            optimizer = fleet.fleet.user_defined_optimizer = None
            gc.collect()
            assert engine() is None
        else:
            {
                "state dict": optimizer.state_dict,
                "load": lambda: optimizer.set_state_dict(state),
                "skip": lambda: (optimizer.clear_grad(False), optimizer.step(), optimizer.wait_for_weights()),
                "off": lambda: optimizer._set_broadcast_overlap(False, None),
                "newer": lambda: context.shard(unit_muon(weights)),
            }[reader]()
            return dict(enumerate(map(values, weights)))
        return dict(enumerate(map(values, model.parameters())))

    with small_buckets():
        assert_same(run(True), run(False))


@case("sharding2")
def forward_overlap_says_what_is_wrong(context):
    model, optimizer = build(context, Chain(), False)
    with pytest.raises(TypeError, match="layers must be the model"):
        optimizer._set_broadcast_overlap(True, None)
    with pytest.raises(ValueError, match="Some ranks turn the overlap"):
        optimizer._set_broadcast_overlap(bool(context.rank), model)
    model.aside = model.parameters()
    optimizer._set_broadcast_overlap(True, model)
    with noticed("Most weights, such as layers.0.weight, must arrive before"):
        train(context, (model, optimizer), [0])


@case("sharding2")
def overlapped_gradients_come_to_leave_in_the_order_of_the_backward_pass(context):
    context.configure(comm_overlap=True)
    events, reduce = [], Transport.reduce_to_owners
    with (
        small_buckets(),
        mock.patch.object(Transport, "reduce_to_owners", lambda *a: events.append("send") or reduce(*a)),
    ):
        model, optimizer = build(context, Chain(), False)
        for param in model.parameters():
            param.register_hook(lambda _: events.append("gradient"))
        train(context, (model, optimizer), [0])
        events.clear()
        train(context, (model, optimizer), [1])
    assert events == ["gradient", "send"] * 6


ROWS = [Row("embed", (50, 16), 1, "adamw"), Row("head", (16, 50), 1, "adamw"), Row("norm", (16,), 9, "adamw")]
ROWS += [Row("up", (16, 24), 5), Row("down", (8, 16), 4), Row("experts", (6, 8, 4), 3)]


@case("sharding2", "sharding3", "sharding4", on="simulated", overlap=[False, True])
def the_device_sees_the_calls_and_bytes_that_the_planner_counts(context, overlap):
    context.configure(overlap, state_layout="whole")
    rows, cards = in_forward_order(ROWS), Cards(context.size, 2)
    params = [parameter(randn(*row.shape), "bfloat16") for row in rows]
    adamw = [f"^{param.name}$" for param, row in zip(params, rows) if row.rule == "adamw"]
    with small_buckets(), mock.patch.object(Transport, "machines", cards.machines(range(context.size))):
        optimizer = context.shard(unit_muon(params, muon_exclude_patterns=adamw))
        for _ in range(2):
            for param in params:
                param.main_grad = paddle.ones(param.shape)
            GROUPS.clear()
            with counted() as counts:
                optimizer.step()
    with mock.patch("shard_plans.RATES", optimizer.muon_state.ortho.backend.rates):
        exchange = muons_exchange(ours(items_of(ROWS), cards, 300), cards, overlap, 300)
    planned = traffic(exchange)
    messages = counts.under("collectives").total() - counts["collectives.all_reduce"]
    counts["collective_calls"] = messages - GROUPS["collectives"] + GROUPS["calls"]
    seen = {key: n for key, n in counts.items() if "collective" in key and "all_reduce" not in key}
    assert seen == planned, (seen, planned)
    assert (len(exchange.gradients) == 1) != overlap


@case("sharding3", on="simulated", kind=["xpu", "plug-in"])
def the_back_ends_that_cannot_group_calls_give_the_same_bits_as_nccl(context, kind):
    def run():
        GROUPS.clear()
        built = build(context, make_model(), False, make_muon)
        return train(context, built, range(2)) | everything(built)

    with small_buckets():
        want = run()
        assert GROUPS["calls"]
        with posing(kind=kind):
            assert_same(run(), want)
        assert not GROUPS
