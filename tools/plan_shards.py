"""Prints how a model's optimizer would be sharded, with its memory, traffic and time. It allocates no tensor.

python tools/plan_shards.py tools/model_shapes.json --model llama3-8b --ranks 64 --per-machine 8
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
from collections import Counter
from dataclasses import asdict, fields
from pathlib import Path
from typing import NamedTuple

import even_model
from exchange_model import (
    Cluster,
    Estimate,
    Exchange,
    calls_of,
    estimate,
    forward_seconds,
    muons_exchange,
    traffic,
    update_seconds,
)
from shapes import Row, in_forward_order, read_model
from shard_plans import (
    MOMENTUM_BYTES,
    Cards,
    Encoding,
    Share,
    by_element_count,
    card_bytes,
    imbalance,
    items_of,
    machine_shares,
    ours,
    shares_of,
    zero_1_adamw,
)

OURS, EVEN, ADAMW = "paddle_muon", "even layout", "ZeRO-1 AdamW"


def report_shares(title: str, shares: list[Share]) -> None:
    print(f"{title:>8}{'Muon elements':>18}{'AdamW elements':>18}{'state MiB':>12}{'GFLOP':>12}")
    for n, s in enumerate(shares):
        print(f"{n:8}{s.muon_elements:18,}{s.adamw_elements:18,}{s.state_bytes / 2**20:12,.1f}{s.cost / 1e9:12,.1f}")
    print()


def report_balance(plans: dict[str, list[Share]], cards: Cards) -> None:
    print(f"{'plan':18}{'fullest rank, MiB':>20}{'fullest / mean':>16}{'busiest / mean':>16}{'machine / mean':>16}")
    for name, each in plans.items():
        sizes, costs = [s.state_bytes for s in each], [s.cost for s in each]
        machines = imbalance([s.state_bytes for s in machine_shares(each, cards)])
        print(f"{name:18}{max(sizes) / 2**20:20,.1f}{imbalance(sizes):16.3f}{imbalance(costs):16.3f}{machines:16.3f}")


def report_memory(rows: list[Row], device: str, cards: Cards) -> None:
    print("\nGiB on the fullest card: bf16 weights, fp32 gradients and state, without activations or temporaries")
    print(f"{'momentum_dtype':16}{'compact_master':16}{'all gradients':>16}{'shard_gradients':>18}")
    for encoding in itertools.starmap(Encoding, itertools.product(MOMENTUM_BYTES, (False, True))):
        colors = ours(items_of(rows, device, encoding), cards)
        whole, sharded = (card_bytes(colors, cards.count, encoding, each) / 2**30 for each in (False, True))
        print(f"{encoding.momentum_dtype:16}{encoding.compact_master!s:16}{whole:16,.2f}{sharded:18,.2f}")


class Modelled(NamedTuple):
    traffic: Counter[str]
    time: Estimate


def exchange(
    rows: list[Row], cards: Cards, cluster: Cluster, overlap: bool, device: str = "gpu"
) -> dict[str, Modelled]:
    items, ordered, found = items_of(rows, device), in_forward_order(rows), {}
    plans = {OURS: ours(items, cards), EVEN: ours(items, cards, even=True), ADAMW: zero_1_adamw(items, cards, overlap)}
    for name, colors in plans.items():
        calls = (
            Exchange(*[calls_of(colors, cards, overlap)] * 2)
            if name == ADAMW
            else muons_exchange(colors, cards, overlap)
        )
        counts = traffic(calls)
        if name == EVEN:
            waves = even_model.waves_of(ordered, colors, cards, device)
            counts += even_model.all_to_all_traffic(waves, 0)
            update = even_model.update_seconds(waves, colors, cluster)
        else:
            update = max(update_seconds(share, cluster) for share in shares_of(colors, cards.count))
        found[name] = Modelled(counts, estimate(calls, update, forward_seconds(ordered, cluster), cluster, overlap))
    return found


def report_exchange(rows: list[Row], device: str, cards: Cards, cluster: Cluster) -> None:
    print(
        "\nThe exchange in one step. Its times come from a model (docs/exchange.md): milliseconds with no pass running"
    )
    heads = ("calls", "collectives", "GB", "one root", "gradients", "update", "weights", "exposed", "step", "/ AdamW")
    print(f"{'plan':14}{'overlap':8}" + "".join(f"{head:>12}" for head in heads))
    for overlap in (False, True):
        found = exchange(rows, cards, cluster, overlap, device)
        for name, (counts, time) in found.items():
            number, size = (
                sum(n for key, n in counts.items() if key.startswith(x)) for x in ("collectives.", "bytes.")
            )
            rooted = counts["bytes.collectives.reduce"] + counts["bytes.collectives.broadcast"]
            cells = [
                f"{counts['collective_calls']:,}",
                f"{number:,}",
                f"{size / 1e9:,.1f}",
                f"{rooted / (size or 1):.0%}",
            ]
            cells += [f"{1000 * x:,.1f}" for x in (time.gradients, time.update, time.weights, time.exposed, time.step)]
            cells.append(f"{time.step / found[ADAMW].time.step:.4f}")
            print(f"{name:14}{'on' if overlap else 'off':8}" + "".join(f"{cell:>12}" for cell in cells))


def parse_arguments() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", type=Path, help="a file in the format of tools/model_shapes.json")
    parser.add_argument("--model", required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--per-machine", type=int, help="ranks on each machine; by default all are on one")
    parser.add_argument("--expert-parallel", type=int, default=1, help="the ranks that divide a stack of experts")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="whose cost model to use")
    parser.add_argument("--json", action="store_true")
    for each in fields(Cluster):
        flag, meaning = "--" + each.name.replace("_", "-"), f"{each.metadata['help']} (default %(default)s)"
        parser.add_argument(flag, type=type(each.default), default=each.default, help=meaning)
    args = parser.parse_args()
    for name, value in vars(args).items():
        if type(value) in (int, float) and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    try:
        rows = read_model(args.shapes, args.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    stacks = [row.shape[0] for row in rows if row.rule == "muon" and len(row.shape) == 3]
    if any(count % args.expert_parallel for count in [args.ranks, *(stacks or [1])]):
        parser.error("--expert-parallel needs a model with experts, and must divide their number and --ranks")
    return args, rows


def main() -> None:
    args, rows = parse_arguments()
    cards, items = Cards(args.ranks, args.per_machine, args.expert_parallel), items_of(rows, args.device)
    cluster = Cluster(**{each.name: getattr(args, each.name) for each in fields(Cluster)})
    ranks = shares_of(ours(items, cards), cards.count)
    machines = machine_shares(ranks, cards)
    if args.json:
        result: dict[str, object] = {"ranks": list(map(asdict, ranks)), "machines": list(map(asdict, machines))}
        for key, overlap in (("without_overlap", False), ("with_overlap", True)):
            found = exchange(rows, cards, cluster, overlap, args.device).items()
            result[key] = {name: {"traffic": counts, "seconds": asdict(time)} for name, (counts, time) in found}
        print(json.dumps(result))
        return
    report_shares("rank", ranks)
    if len(machines) > 1:
        report_shares("machine", machines)
    adamw = shares_of(zero_1_adamw(items, cards), cards.count)
    even = shares_of(ours(items, cards, even=True), cards.count)
    report_balance(
        {OURS: ranks, EVEN: even, "by element count": by_element_count(items, cards.count), ADAMW: adamw}, cards
    )
    report_memory(rows, args.device, cards)
    report_exchange(rows, args.device, cards, cluster)


if __name__ == "__main__":
    main()
