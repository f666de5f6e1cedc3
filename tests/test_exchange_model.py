"""The model of the exchange, against cases that can be worked out by hand, and the buckets that it led to."""

import json
from dataclasses import replace

import pytest
from exchange_model import (
    CHUNK_BYTES,
    LAUNCH_SECONDS,
    Call,
    Cluster,
    Exchange,
    call_seconds,
    calls_of,
    estimate,
    update_seconds,
)
from plan_shards import ADAMW, OURS, exchange
from shapes import DEFAULT_FILE, read_model
from shard_plans import Cards, Share, items_of, ours
from test_plan import run_tool

from paddle_muon.distributed.assignment import OwnedRange

pytestmark = pytest.mark.cpu  # It makes no step.

MACHINES = Cards(64, 8).machines(range(64))
CLUSTER = Cluster(link_gb_s=200, network_gb_s=10, latency_us=4, channels=2)
RING, BYTES = 80e9, 8 << 20
HOP = 4e-6 + CHUNK_BYTES / (RING / 2)


def seconds(*owners, machines=MACHINES):
    return call_seconds(Call([OwnedRange(0, BYTES, each) for each in owners], machines, 0), 1, CLUSTER) - LAUNCH_SECONDS


def test_a_reduce_scatter_costs_what_nccls_own_formula_says():
    assert seconds(None) == pytest.approx(63 * 4e-6 + 63 / 64 * BYTES / RING)
    assert seconds(None, machines=[0] * 8) == pytest.approx(7 * 4e-6 + 7 / 8 * BYTES / 200e9)
    assert seconds(None, machines=[0, 1]) == pytest.approx(4e-6 + BYTES / 2 / 10e9)


@pytest.mark.parametrize(
    ("owners", "hops"),
    [([0], 63), ([0, 1], 63), ([0, 0, 1, 1], 63), ([0, 8, 16, 24], 71), ([0, 1, 2, 3], 126), ([8, 0, 0, 0], 119)],
)
def test_broadcasts_fill_the_ring_side_by_side_and_then_follow_each_other_round_it(owners, hops):
    assert seconds(*owners) == pytest.approx(len(owners) * BYTES / RING + hops * HOP)


def test_overlap_hides_all_but_the_call_that_the_passes_end_and_begin_with():
    calls = [Call([OwnedRange(0, BYTES, None)], MACHINES, position) for position in range(3)]
    update, reached = update_seconds(Share(cost=5.7e12), CLUSTER), [0.0, 1.0, 2.0, 3.0]
    gradients, weights = (call_seconds(calls[0], width, CLUSTER) for width in (4, 2))
    for overlap, exposed in ((False, 3), (True, 1)):
        got = estimate(Exchange(calls, calls), update, reached, CLUSTER, overlap)
        assert (got.gradients, got.update, got.weights) == pytest.approx((exposed * gradients, 0.01, exposed * weights))
        assert got.step == pytest.approx(18 + got.exposed)


@pytest.mark.parametrize(("model", "cards"), [("llama3-8b", Cards(64, 8)), ("deepseek-v3", Cards(256, 8, 64))])
def test_without_overlap_a_step_makes_two_calls_for_each_group_and_sends_adamws_bytes(model, cards):
    found = exchange(read_model(DEFAULT_FILE, model), cards, Cluster(), overlap=False)
    muon, adamw = (found[name].traffic for name in (OURS, ADAMW))
    assert muon["collective_calls"] == (4 if cards.expert_degree > 1 else 2)
    assert len({sum(n for key, n in each.items() if key.startswith("bytes")) for each in (muon, adamw)}) == 1


@pytest.mark.parametrize("ranks", [8, 64, 256])
def test_with_overlap_a_bucket_is_one_tensor_or_grows_with_the_ring(ranks):
    cards, items = Cards(ranks, 8), items_of(read_model(DEFAULT_FILE, "llama3-8b"))
    calls = calls_of(ours(items, cards), cards, overlap=True)
    limit = (256 << 18) * max(1, ranks // 32)
    for call in calls:
        assert sum(each.stop - each.start for each in call.ranges) <= 1.3 * max(limit, items[call.position].size)
    assert len(calls) <= 2 * sum(item.size for item in items) / limit


def test_the_order_of_the_owners_in_a_call_saves_time():
    cards = Cards(256, 8)
    (call,) = calls_of(ours(items_of(read_model(DEFAULT_FILE, "llama3-8b")), cards), cards, overlap=False)
    by_rank = replace(call, ranges=sorted(call.ranges, key=lambda each: each.owner))
    assert call_seconds(call, 4, Cluster()) < 0.6 * call_seconds(by_rank, 4, Cluster())


def test_the_tool_prints_machines_and_times_that_follow_its_options(monkeypatch, capsys):
    def run(*options):
        run_tool(monkeypatch, DEFAULT_FILE, "--model", "gpt2-124m", "--ranks", 12, "--per-machine", 8, *options)
        return capsys.readouterr().out

    fast, slow = (json.loads(run("--json", "--network-gb-s", rate)) for rate in (45, 1))
    assert len(fast["machines"]) == 2
    assert (
        10 * fast["without_overlap"][OURS]["seconds"]["weights"] < slow["without_overlap"][OURS]["seconds"]["weights"]
    )
    assert " machine " in (text := run()) and "/ AdamW" in text


@pytest.mark.parametrize("options", [("--per-machine", 0), ("--tflops", "nan"), ("--expert-parallel", 2)])
def test_the_tool_names_an_option_that_cannot_be(monkeypatch, capsys, options):
    with pytest.raises(SystemExit):
        run_tool(monkeypatch, DEFAULT_FILE, "--model", "gpt2-124m", "--ranks", 8, *options)
    assert f"error: {options[0]} " in capsys.readouterr().err
