"""Prints how a model's optimizer state and work would be sharded. It allocates no tensor.

python tools/plan_shards.py tools/model_shapes.json --model gpt2-124m --ranks 8
"""

from __future__ import annotations

import argparse
import heapq
import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from shapes import Row, read_model

from paddle_muon.backends.base import Rates
from paddle_muon.backends.blas import BlasBackend
from paddle_muon.distributed.assignment import Assignment, Item, Load, assign, overlaps
from paddle_muon.ortho.cost import cheapest_method, method_cost
from paddle_muon.ortho.schedules import make_schedule

BUCKET_ELEMENTS = 256 << 18
MOMENTUM_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1 + 4 / 256}


@dataclass(frozen=True)
class Encoding:
    """The bytes of state for an element of a bf16 weight."""

    momentum_dtype: str = "float32"
    compact_master: bool = False

    @property
    def muon(self) -> float:
        return MOMENTUM_BYTES[self.momentum_dtype] + (2 if self.compact_master else 4)

    @property
    def adamw(self) -> int:
        return 8 + (2 if self.compact_master else 4)


PLAIN = Encoding()


@dataclass
class Share:
    muon_elements: int = 0
    adamw_elements: int = 0
    cost: float = 0.0

    @property
    def elements(self) -> int:
        return self.muon_elements + self.adamw_elements

    @property
    def state_bytes(self) -> float:
        return self.bytes_with(PLAIN)

    def bytes_with(self, encoding: Encoding) -> float:
        return encoding.muon * self.muon_elements + encoding.adamw * self.adamw_elements

    def take(self, item: Item, elements: int) -> None:
        if item.unit_cost:
            self.muon_elements += elements
            self.cost += elements // item.unit_size * item.unit_cost
        else:
            self.adamw_elements += elements


def items_of(rows: list[Row], device: str = "gpu", encoding: Encoding = PLAIN) -> list[Item]:
    schedule = make_schedule("quintic", None, None)
    rates, dtype = (Rates(), "float16") if device == "gpu" else (BlasBackend.rates, "float32")
    items = []
    for row in rows:
        item = Item(row.size, 1, 0.0, encoding.adamw)
        if row.rule == "muon":
            blocks = [(row.shape[-2], width) for width in row.widths]
            cost = sum(method_cost(cheapest_method(*b, schedule, rates, dtype), *b, schedule, rates) for b in blocks)
            unit = row.shape[-2] * row.shape[-1]
            item = Item(row.size // unit, unit, cost, round(encoding.muon * unit))
        items += [item] * row.count
    return items


def shares_of(items: list[Item], plan: list[Assignment], ranks: int) -> list[Share]:
    shares = [Share() for _ in range(ranks)]
    for buffer in plan:
        owned = [
            (r, b.owned(r, ranks)) for b in buffer.buckets for r in (range(ranks) if b.owner is None else [b.owner])
        ]
        sizes = [items[index].size for index in buffer.members]
        for number, member, start, stop in overlaps(sizes, [stretch for _, stretch in owned]):
            shares[owned[number][0]].take(items[buffer.members[member]], stop - start)
    return shares


def ours(items: list[Item], ranks: int) -> tuple[list[Share], list[Assignment]]:
    plan = assign(items, [Load() for _ in range(ranks)], BUCKET_ELEMENTS)
    return shares_of(items, plan, ranks), plan


def by_element_count(items: list[Item], ranks: int) -> list[Share]:
    """Whole Muon tensors, largest first, to the rank with the fewest elements. AdamW's are split equally."""
    adamw = sum(item.size for item in items if not item.unit_cost)
    shares = [Share(adamw_elements=len(range(rank, adamw, ranks))) for rank in range(ranks)]
    heap = [(0, rank) for rank in range(ranks)]
    for item in sorted((item for item in items if item.unit_cost), key=lambda item: -item.size):
        elements, rank = heap[0]
        heapq.heapreplace(heap, (elements + item.size, rank))
        shares[rank].take(item, item.size)
    return shares


def zero_1_adamw(items: list[Item], ranks: int) -> list[Share]:
    total = sum(item.size for item in items)
    return [Share(adamw_elements=len(range(rank, total, ranks))) for rank in range(ranks)]


def imbalance(values: list[float]) -> float:
    """The largest over the mean."""
    return max(values) * len(values) / sum(values) if any(values) else 1.0


def card_bytes(shares: list[Share], encoding: Encoding, shard_gradients: bool) -> float:
    """The fullest card's bf16 weights, fp32 gradients and state."""
    total = sum(share.elements for share in shares)
    return max(2 * total + 4 * (s.elements if shard_gradients else total) + s.bytes_with(encoding) for s in shares)


def report_memory(rows: list[Row], device: str, ranks: int) -> None:
    print("\nGiB on the fullest card: bf16 weights, fp32 gradients and state, without activations or temporaries")
    print(f"{'momentum_dtype':16}{'compact_master':16}{'all gradients':>16}{'shard_gradients':>18}")
    for encoding in itertools.starmap(Encoding, itertools.product(MOMENTUM_BYTES, (False, True))):
        shares, _ = ours(items_of(rows, device, encoding), ranks)
        whole, sharded = (card_bytes(shares, encoding, each) / 2**30 for each in (False, True))
        print(f"{encoding.momentum_dtype:16}{encoding.compact_master!s:16}{whole:16,.2f}{sharded:18,.2f}")


def report(items: list[Item], ranks: int) -> None:
    shares, plan = ours(items, ranks)
    print(f"{'rank':>6}{'Muon elements':>18}{'AdamW elements':>18}{'state MiB':>12}{'GFLOP':>12}")
    for rank, s in enumerate(shares):
        print(f"{rank:6}{s.muon_elements:18,}{s.adamw_elements:18,}{s.state_bytes / 2**20:12,.1f}{s.cost / 1e9:12,.1f}")
    print(f"\n{'plan':18}{'fullest rank, MiB':>20}{'fullest / mean':>16}{'busiest / mean':>16}")
    baselines = {"by element count": by_element_count(items, ranks), "ZeRO-1 AdamW": zero_1_adamw(items, ranks)}
    for name, each in {"paddle_muon": shares, **baselines}.items():
        sizes, costs = [s.state_bytes for s in each], [s.cost for s in each]
        print(f"{name:18}{max(sizes) / 2**20:20,.1f}{imbalance(sizes):16.3f}{imbalance(costs):16.3f}")
    buckets = [bucket for buffer in plan for bucket in buffer.buckets]
    even = sum(b.stop - b.start for b in buckets if b.owner is None) / sum(item.size for item in items)
    print(f"\n{len(buckets):,} buckets for {len(items):,} tensors; {even:.0%} of the elements go by reduce-scatter.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", type=Path, help="a file in the format of tools/model_shapes.json")
    parser.add_argument("--model", required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="whose cost model to use")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.ranks < 1:
        parser.error("--ranks must be positive")
    try:
        rows = read_model(args.shapes, args.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    items = items_of(rows, args.device)
    if args.json:
        print(json.dumps({"ranks": [asdict(share) for share in ours(items, args.ranks)[0]]}))
    else:
        report(items, args.ranks)
        report_memory(rows, args.device, args.ranks)


if __name__ == "__main__":
    main()
