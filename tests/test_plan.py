import itertools
import json
import sys

import paddle
import plan_shards
import pytest
from helpers import parameter, randn, unit_muon
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import DEFAULT_FILE, read_model
from shard_plans import MOMENTUM_BYTES, Cards, Color, Encoding, imbalance, items_of, machine_shares, ours, shares_of

from paddle_muon.distributed.assignment import Item, Load, assign, overlaps, owned_parts
from paddle_muon.distributed.buckets import Staging, cut_buckets

pytestmark = pytest.mark.cpu  # It makes no step.

DENSE, SPARSE = ["gpt2-124m", "qwen3-0.6b", "llama3-8b"], ["qwen3-30b-a3b", "deepseek-v3"]


def longest_first(items, ranks):
    loads = [0.0] * ranks
    for cost in sorted((item.unit_cost for item in items if item.unit_cost for _ in range(item.units)), reverse=True):
        loads[loads.index(min(loads))] += cost
    return max(loads)


@pytest.mark.parametrize(
    ("model", "ranks"), [*itertools.product(DENSE + SPARSE, [2, 8, 32]), *((m, 256) for m in SPARSE)]
)
def test_real_models_are_level_in_memory_and_work(model, ranks):
    items = items_of(read_model(DEFAULT_FILE, model))
    shares = shares_of(ours(items, Cards(ranks, 8)), ranks)
    assert sum(share.muon_elements + share.adamw_elements for share in shares) == sum(item.size for item in items)
    assert imbalance([share.state_bytes for share in shares]) <= (1.07 if ranks == 256 else 1.05)
    costs = [share.cost for share in shares]
    assert max(costs) <= longest_first(items, ranks) * (1 + 1e-9)
    assert ranks > 8 or imbalance(costs) <= 1.03


@pytest.mark.parametrize("ranks", [64, 256])
@pytest.mark.parametrize("model", ["llama3-8b", "llama3-70b", *SPARSE])
def test_machines_are_level_and_ranks_no_less_so(model, ranks):
    items, cards = items_of(read_model(DEFAULT_FILE, model)), Cards(ranks, 8)
    shares, on_one_machine = (shares_of(ours(items, each), ranks) for each in (cards, Cards(ranks)))
    for measure in (lambda share: share.state_bytes, lambda share: share.elements):
        assert imbalance(list(map(measure, machine_shares(shares, cards)))) <= 1.15
    costs = [sorted(share.cost for share in each) for each in (shares, on_one_machine)]
    assert costs[0] == pytest.approx(costs[1], rel=1e-12)
    assert max(s.state_bytes for s in shares) <= 1.0001 * max(s.state_bytes for s in on_one_machine)


@pytest.mark.parametrize("ranks", [3, 8, 24, 256])
@pytest.mark.parametrize("model", DENSE + SPARSE)
def test_every_range_of_a_real_model_starts_aligned_in_its_buffer_and_its_tensor(model, ranks):
    (color,) = ours(items_of(read_model(DEFAULT_FILE, model)), Cards(ranks, 8))
    for buffer in color.plan:
        sizes = [color.items[member].size for member in buffer.members]
        assert {each.start % 128 for each in buffer.ranges} == {0}
        assert {start % 128 for _, start, _, _ in owned_parts(sizes, buffer.ranges, ranks)} == {0}


@pytest.mark.parametrize("model", DENSE + SPARSE)
def test_most_of_a_real_model_goes_by_reduce_scatter(model):
    items = items_of(read_model(DEFAULT_FILE, model))
    plan = ours(items, Cards(4))[0].plan
    for muon in (True, False):
        buckets = [b for buffer in plan if bool(items[buffer.members[0]].unit_cost) == muon for b in buffer.ranges]
        assert sum(b.stop - b.start for b in buckets if b.owner is None) > 0.45 * sum(b.stop - b.start for b in buckets)


def test_collectives_follow_bytes_and_not_tensors():
    distinct = [Item(1, 100 + n, 1000.0 + n, 800) for n in range(300)] + [Item(n, 1, 0.0, 12) for n in range(1, 300)]
    assert sum(len(buffer.ranges) for buffer in assign(distinct, [Load() for _ in range(4)], 10**6)) <= 10


def test_loads_carry_over_from_one_colour_to_the_next():
    loads = [Load(), Load()]
    owners = [assign([Item(1, 16, 5.0, 128)], loads, 100)[0].ranges[0].owner for _ in range(3)]
    assign([Item(64, 1, 0.0, 8)], loads, 100)
    assert (owners, loads) == ([0, 1, 0], [Load(10, 448), Load(5, 448)])


kinds = st.sampled_from(["float32", "bfloat16"])
matrices = st.builds(
    lambda n, size, cost, kind: Item(n, size, cost, 8 * size, kind),
    st.sampled_from([1, 1, 2, 5, 8]),
    st.sampled_from([6, 16, 128]),
    st.sampled_from([1.0, 7.0]),
    kinds,
)
vectors = st.builds(lambda n, kind: Item(n, 1, 0.0, 12, kind), st.integers(1, 700), kinds)
models, machine_lists = (
    st.lists(matrices | vectors, min_size=1, max_size=20),
    st.lists(st.integers(0, 2), min_size=1, max_size=9),
)


@settings(max_examples=400)
@given(models, machine_lists, st.sampled_from([1, 50, 10**6]))
def test_every_unit_has_one_owner_who_has_one_range_of_each_item(items, machines, bucket_elements):
    ranks, loads = len(machines), [Load() for _ in machines]
    plan = assign(items, loads, bucket_elements, machines)
    assert sorted(index for buffer in plan for index in buffer.members) == list(range(len(items)))
    for buffer in plan:
        sizes = [items[index].size for index in buffer.members]
        assert len({items[index].kind for index in buffer.members}) == 1
        assert [b.start for b in buffer.ranges] + [sum(sizes)] == [0] + [b.stop for b in buffer.ranges]
        assert all(b.start < b.stop and (b.owner is not None or (b.stop - b.start) % ranks == 0) for b in buffer.ranges)
        for rank in range(ranks):
            reached = {}
            for _, member, start, stop in overlaps(sizes, [b.owned(rank, ranks) for b in buffer.ranges]):
                unit = items[buffer.members[member]].unit_size
                assert (start % unit, stop % unit, reached.get(member, start)) == (0, 0, start)
                reached[member] = stop
        if not any(items[index].unit_cost and items[index].units > 1 for index in buffer.members):
            starts = itertools.accumulate(sizes, initial=0)
            assert all(start % min(size & -size, 128) == 0 for start, size in zip(starts, sizes))
    shares = shares_of([Color(range(ranks), items, [], plan)], ranks)
    assert [(share.cost, share.state_bytes) for share in shares] == [(load.cost, load.state_bytes) for load in loads]
    assert max(load.cost for load in loads) == longest_first(items, ranks)


stagings = st.none() | st.builds(Staging, st.sampled_from([7, 100, 5000]), st.sampled_from([None, 20, 300]))


@settings(max_examples=300)
@given(models, machine_lists, st.sampled_from([None, 1, 200, 2000]), stagings, st.integers(0, 3), st.randoms())
def test_buckets_carry_each_element_once_to_its_owner_and_within_their_limits(
    items, machines, limit, staging, apart, random
):
    ranks, plan = len(machines), assign(items, [Load() for _ in machines], 50, machines)
    order = random.sample(range(len(items)), len(items))
    sizes = {member: items[member].size for member in order}
    buckets = cut_buckets(plan, sizes, machines, limit, staging, order[:apart])

    wanted = []
    for group in plan:
        for member, start, stop, owner in owned_parts([sizes[each] for each in group.members], group.ranges, ranks):
            wanted += [(group.members[member], element, owner) for element in range(start, stop)]
    sent = []
    for bucket in buckets:
        assert len({member in order[:apart] for member in bucket.members}) == 1
        for call in bucket.calls:
            assert staging is None or sum(message.staged for message in call) <= staging.room
        for _, each, parts, staged in itertools.chain(*bucket.calls):
            assert {part.member for part in parts} <= set(bucket.members)
            elements = [(member, element) for member, start, stop in parts for element in range(start, stop)]
            owners = [rank for rank in range(ranks) for _ in range(*each.owned(rank, ranks))]
            sent += [(*element, owner) for element, owner in zip(elements, owners, strict=True)]
            if staging and staging.in_place_from and staged:
                assert max(sizes[part.member] for part in parts) < staging.in_place_from
        if limit and staging and not staging.in_place_from and len(bucket.members) > 1:
            assert sum(map(sizes.get, bucket.members)) <= limit
    assert sorted(sent) == sorted(wanted)
    first_needed = [order.index(bucket.members[0]) for bucket in buckets]
    assert first_needed == sorted(first_needed)
    assert limit or len(buckets) <= 2


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("momentum", list(MOMENTUM_BYTES))
def test_the_tool_counts_the_bytes_that_the_optimizer_holds(momentum, compact):
    encoding = Encoding(momentum, compact)
    for shape, expected in (((32, 64), encoding.muon), ((2048,), encoding.adamw)):
        optimizer = unit_muon([parameter(randn(*shape), "bfloat16")], momentum_dtype=momentum, compact_master=compact)
        state = filter(paddle.is_tensor, optimizer.state_dict().values())
        assert sum(tensor.numpy().nbytes for tensor in state) == 2048 * expected


def test_the_tool_prints_memory_a_card_for_each_choice(monkeypatch, capsys, tmp_path):
    (tmp_path / "shapes.json").write_text('{"m": [{"shape": [8192, 8192], "count": 16, "rule": "muon"}]}')
    run_tool(monkeypatch, tmp_path / "shapes.json", "--model", "m", "--ranks", 4)
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["float32", "False", "8.00", "5.00"] in table  # The model has 2**30 elements.
    assert ["int8", "True", "6.75", "3.75"] in table


def run_tool(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["plan_shards.py", *map(str, arguments)])
    plan_shards.main()


def test_the_tool_prints_json_and_a_table(monkeypatch, capsys):
    run_tool(monkeypatch, DEFAULT_FILE, "--model", "deepseek-v3", "--ranks", 1024, "--json")
    ranks = json.loads(capsys.readouterr().out)["ranks"]
    assert (len(ranks), set(ranks[0])) == (1024, {"muon_elements", "adamw_elements", "cost"})
    run_tool(monkeypatch, DEFAULT_FILE, "--model", "gpt2-124m", "--ranks", 8)
    assert "ZeRO-1 AdamW" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ('{"other": []}', "Its models: other"),
        ('{"m": [{"shape": [4, 4], "rule": "Muon"}]}', "row 1: rule must be"),
        ('{"m": [{"shape": [4, "4"], "rule": "muon"}]}', "shape must hold"),
        ('{"m": [{"shape": [4, 4], "rule": "muon", "column_blocks": [3]}]}', "sum of column_blocks"),
        ('{"m": [{"shape": [4, 4], "rule": "muon", "counts": 2}]}', "may have name, count"),
    ],
)
def test_the_tool_says_what_is_wrong_with_a_file(text, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "shapes.json").write_text(text)
    with pytest.raises(SystemExit):
        run_tool(monkeypatch, tmp_path / "shapes.json", "--model", "m", "--ranks", 2)
    assert message in capsys.readouterr().err
