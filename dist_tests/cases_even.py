"""The even layout: all state is cut by element, and blocks travel to the ranks that orthogonalise them."""

import json
from unittest import mock

import numpy as np
import paddle
import pytest
from cases_forward_overlap import ROWS
from cases_parity import ALL, assert_parity, every_layout_matches_the_reference, state_size
from cases_refinements import a_refinement_matches_one_process_through_a_resume
from even_model import all_to_all_traffic, waves_of
from exchange_model import muons_exchange, traffic
from helpers import assert_same, parameter, randn, set_grad, values
from paddle import nn
from ranks import BACKENDS, make_model, make_muon, small_buckets, whole_state
from reference import MuonReference, relative_error
from registry import case
from shapes import in_forward_order
from shard_plans import Cards, items_of, ours
from simulated_device.counters import counted
from simulated_device.poses.collectives import GROUPS

from paddle_muon import Blocks, FFNInfo, Muon, MuonParamInfo, MuonShardingOptimizer, load_checkpoint, save_checkpoint
from paddle_muon.distributed.transport import Transport
from paddle_muon.state.manager import find_state

WAYS = {
    "plain": ({}, {}),
    "overlapped": ({"comm_overlap": True}, {"muon_qkv_update_mode": "per_head", "muon_max_group_bytes": 400}),
    "sharded gradients": ({"shard_gradients": True}, {"normuon_beta": 0.9, "update_size": "like_adamw"}),
}


@case(*ALL, way=list(WAYS), measured=True, slow=lambda topology, way: topology[0] == "d" and way != "plain")
def the_even_layout_matches_one_process_with_even_state(context, way):
    sharder, options = WAYS[way]
    context.configure(state_layout="even", **sharder)
    with small_buckets():
        optimizer, alone = assert_parity(context, backend=BACKENDS[way == "plain" and -1], **options)
    assert state_size(optimizer) <= 1.03 * state_size(alone) / context.shards


@case("sharding3", backend=BACKENDS)
def every_layout_matches_the_reference_when_even(context, backend):
    context.configure(state_layout="even")
    every_layout_matches_the_reference(context, backend)


@case("sharding2", "sharding3", default_products=True, measured=True, dtype=["float32", "int8"])
def each_block_keeps_its_own_magnitude_on_the_way_and_an_idle_one_stays(context, dtype):
    """Of the second weight, the third rank has only padding."""
    context.configure(state_layout="even")
    weight, tiny = parameter(randn(10, 25)), parameter(randn(2, 2))
    layout = {f"^{weight.name}$": Blocks([5] * 5)}
    options = {"muon_param_info_map": layout, "muon_exclude_patterns": [], "weight_decay": 0, "momentum_dtype": dtype}
    optimizer = context.shard(Muon(0.05, [weight, tiny], **options))
    blocks = np.split(np.arange(250).reshape(10, 25), 5, 1)
    references = MuonReference(values(weight), blocks, decay=0), MuonReference(values(tiny), decay=0)
    for step in range(2):
        grads = [randn(10, 25, seed=step) * np.repeat([1e-25, 1e25, 1, 1e-6, 1 - step], 5), randn(2, 2, seed=step)]
        before = [values(weight), values(tiny)]
        for param, grad in zip((weight, tiny), grads):
            set_grad(param, grad)
        optimizer.step()
        for param, old, reference, grad in zip((weight, tiny), before, references, grads):
            got, want = values(param) - old, reference.step(grad, 0.05)
            assert relative_error(got, want) < 0.03, (step, param.shape)
    np.testing.assert_array_equal(values(weight)[:, 20:], before[0][:, 20:])


def train(context, run, steps):
    for step in steps:
        run[0]((step, context.replica)).backward()
        run[1].step()
        run[1].clear_grad()


def build(context, layout, **options):
    context.configure(state_layout=layout)
    model = make_model()
    return model, context.shard(make_muon(model, normuon_beta=0.9, update_size="like_adamw", **options))


@case("sharding3", layouts=[("even", "whole"), ("whole", "even")])
def a_checkpoint_moves_between_the_layouts_and_a_state_dict_keeps_its_own(context, layouts):
    first, moved, kept = (build(context, layouts[number]) for number in (0, 1, 1))
    train(context, first, [0])
    save_checkpoint(context.directory / layouts[0], *first)
    load_checkpoint(context.directory / layouts[0], *moved)
    kept[0].set_state_dict(first[0].state_dict())
    kept[1].set_state_dict(first[1].state_dict())
    assert_same(whole_state(context, moved[1]), whole_state(context, first[1]))
    for run, layout in ((first, layouts[0]), (moved, layouts[1]), (kept, layouts[0])):
        train(context, run, [1])
        assert json.loads(run[1].state_dict()["muon_state"]).get("state_layout", "whole") == layout
    wanted = whole_state(context, first[1])
    assert_same(whole_state(context, kept[1]), wanted)
    for key, got in whole_state(context, moved[1]).items():
        assert relative_error(got, wanted[key]) < 1e-3, key


@case("sharding3", offload=[False, True])
def small_state_resumes_bit_for_bit_when_even(context, offload):
    options = {"momentum_dtype": "int8", "compact_master": True}
    options |= {"offload": "disk", "offload_dir": context.directory} if offload else {}
    first, resumed = (build(context, "even", **options) for _ in range(2))
    train(context, first, [0])
    save_checkpoint(context.directory / f"small{offload}", *first)
    load_checkpoint(context.directory / f"small{offload}", *resumed)
    for run in (first, resumed):
        train(context, run, [1])
    assert_same(*({name: values(x) for name, x in run[0].state_dict().items()} for run in (first, resumed)))


@case("sharding2")
def auto_is_even_only_with_overlap_and_few_matrices_on_several_machines_that_take_unequal_parts(context):
    for machines, layers, overlap, is_even in (("ab", 7, 1, 1), ("aa", 7, 1, 0), ("ab", 8, 1, 0), ("ab", 7, 0, 0)):
        context.configure(bool(overlap))
        with mock.patch.object(Transport, "machines", list(machines)):
            optimizer = context.shard(Muon(model=nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))))
        assert find_state(optimizer).is_even == bool(is_even and paddle.get_device() != "cpu")
    with pytest.raises(ValueError, match="state_layout"):
        MuonShardingOptimizer(Muon(model=nn.Linear(8, 8)), state_layout="equal")


@case("sharding4", on="simulated")
def the_blocks_of_one_fused_weight_go_to_all_cards_with_no_rooted_collective_and_no_more_syncs(context):
    def counts_under(layout):
        context.configure(state_layout=layout)
        params = [parameter(randn(*shape)) for shape in ((4, 32, 128), (32, 16), (33,))]
        declared = {f"^{params[0].name}$": FFNInfo()}
        optimizer = context.shard(Muon(0.05, params, muon_param_info_map=declared, muon_exclude_patterns=[]))
        for _ in range(2):
            for param in params:
                set_grad(param, randn(*param.shape))
            with counted() as counts:
                optimizer.step()
        return counts

    even = counts_under("even")
    flops = context.share(even["flops"])
    assert max(flops) <= 1.15 * np.mean(flops)
    assert set(even.under("collectives")) == {"reduce_scatter", "all_gather", "all_to_all", "all_reduce"}
    assert even["syncs"] == counts_under("whole")["syncs"]


@case("sharding2", "sharding3", "sharding4", on="simulated", default_products=True, overlap=[False, True])
def the_device_sees_the_calls_and_bytes_that_the_planner_counts_when_even(context, overlap):
    context.configure(overlap, state_layout="even")
    rows, cards = in_forward_order(ROWS), Cards(context.size, 2)
    params = [parameter(randn(*row.shape), "bfloat16") for row in rows]
    adamw = [f"^{param.name}$" for param, row in zip(params, rows) if row.rule == "adamw"]
    with small_buckets():
        optimizer = context.shard(Muon(0.05, params, muon_exclude_patterns=adamw, muon_max_group_bytes=4 * 300))
        for _ in range(2):
            for param in params:
                param.main_grad = paddle.ones(param.shape)
            GROUPS.clear()
            with counted() as counts:
                optimizer.step()
    with mock.patch("shard_plans.RATES", optimizer.muon_state.ortho.backend.rates):
        colors = ours(items_of(ROWS), cards, 300, even=True)
        planned = all_to_all_traffic(waves_of(rows, colors, cards, "gpu", 300), context.rank)
    planned += traffic(muons_exchange(colors, cards, overlap, 300))
    messages = counts.under("collectives").total() - counts["collectives.all_reduce"]
    counts["collective_calls"] = messages - GROUPS["collectives"] + GROUPS["calls"]
    seen = {key: n for key, n in counts.items() if "collective" in key and "all_reduce" not in key}
    assert seen == planned, (seen, planned)


@case("sharding2", refinement=["cautious", "hyperball", "qk_clip"], measured=True)
def a_refinement_matches_one_process_when_even(context, refinement):
    context.configure(state_layout="even")
    with mock.patch.object(context, "directory", context.directory / "even"):
        context.directory.mkdir(exist_ok=True)
        a_refinement_matches_one_process_through_a_resume(context, refinement, BACKENDS[-1])


@case(
    "sharding2", "sharding3", on="card", measured=True, layouts=[("even", "even"), ("even", "whole"), ("whole", "even")]
)
def paddles_checkpoint_keeps_ranges_that_are_shorter_than_a_row_or_an_expert(context, layouts):
    def build_with(layout):
        context.configure(state_layout=layout)
        model = nn.Layer()
        model.conv, model.table = nn.Conv2D(5, 2, 2), nn.Embedding(2, 70)
        for name, shape in {
            "experts": (2, 6, 5),
            "short": (2, 12),
            "plain": (7, 5),
            "stack": (5, 6, 4),
            "rows": (4, 9),
        }.items():
            setattr(model, name, parameter(randn(*shape)))
        return model, context.shard(Muon(0.05, model=model, normuon_beta=0.9))

    (model, optimizer), (fresh, resumed) = map(build_with, layouts)
    for param in model.parameters():
        set_grad(param, randn(*param.shape))
    optimizer.step()
    path = str(context.directory / "-".join([context.topology, *layouts]))
    paddle.distributed.save_state_dict(optimizer.sharded_state_dict(model.sharded_state_dict()), path)
    paddle.distributed.load_state_dict(resumed.sharded_state_dict(fresh.sharded_state_dict()), path)
    assert_same(whole_state(context, resumed), whole_state(context, optimizer))


@case("sharding2", measured=True)
def ranks_with_unlike_shares_of_adamw_make_the_same_collectives_under_overlap(context):
    """One vector has no gradient, one lies on the first rank alone, and a callback cuts a matrix."""

    def train(layout):
        context.configure(True, state_layout=layout)
        params = [parameter(randn(*shape)) for shape in ((8,), (1,), (8, 50), (8,), (8, 51), (8, 52))]
        halves = MuonParamInfo(split_concat_func=lambda x, ortho: paddle.concat([ortho(x[:4]), ortho(x[4:])]))
        options = {"muon_param_info_map": {f"^{params[2].name}$": halves}, "muon_exclude_patterns": []}
        with small_buckets():
            optimizer = context.shard(Muon(0.05, params, muon_max_group_bytes=200, update_size="like_adamw", **options))
            sum((param**3).sum() for param in params[1:]).backward()
            optimizer.step()
        return [values(param) for param in params]

    for even, whole in zip(train("even"), train("whole")):
        np.testing.assert_allclose(even, whole, atol=1e-5)
