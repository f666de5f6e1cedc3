"""The package's sharding plan for a list of shapes, and two others to compare it with. No tensor is allocated."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shapes import Row, in_forward_order

from paddle_muon.backends.blas import BlasBackend
from paddle_muon.backends.triton.framework import RATES
from paddle_muon.distributed.assignment import Assignment, Item, Load, OwnedRange, assign, assign_evenly, owned_parts
from paddle_muon.distributed.buckets import fill, in_place_from, overlapped_elements
from paddle_muon.ortho.cost import cheapest_method, method_cost
from paddle_muon.ortho.schedules import make_schedule

BUCKET_ELEMENTS = 256 << 18
SCHEDULE = make_schedule("quintic", None, None)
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
            self.cost += elements / item.unit_size * item.unit_cost
        else:
            self.adamw_elements += elements


@dataclass(frozen=True)
class Cards:
    """The sharding group."""

    count: int
    per_machine: int | None = None
    expert_degree: int = 1
    """So many consecutive ranks divide each stack of experts between them."""

    def machines(self, ranks: Sequence[int]) -> list[int]:
        return [rank // (self.per_machine or self.count) for rank in ranks]


@dataclass
class Color:
    """Parameters that are sharded over one group. The other expert groups are like the first."""

    ranks: range
    """Each stands for itself and the `ranks.step - 1` after it."""
    items: list[Item]
    positions: list[int]
    """Of the items, among all in the model."""
    plan: list[Assignment]


def block_cost(rows: int, cols: int, device: str) -> float:
    rates, dtype = (RATES, "float16") if device == "gpu" else (BlasBackend.rates, "float32")
    return method_cost(cheapest_method(rows, cols, SCHEDULE, rates, dtype), rows, cols, SCHEDULE, rates)


def items_of(rows: list[Row], device: str = "gpu", encoding: Encoding = PLAIN) -> list[Item]:
    """In forward order."""

    @functools.cache
    def item(row: Row) -> Item:
        if row.rule != "muon":
            return Item(row.size, 1, 0.0, encoding.adamw)
        cost = sum(block_cost(row.shape[-2], width, device) for width in row.widths)
        unit = row.shape[-2] * row.shape[-1]
        return Item(row.size // unit, unit, cost, round(encoding.muon * unit))

    return [item(row) for row in in_forward_order(rows)]


def _colors(items: list[Item], cards: Cards) -> list[Color]:
    degree = cards.expert_degree
    stacks = [i for i, item in enumerate(items) if degree > 1 and item.unit_cost and item.units > 1]
    others = sorted(set(range(len(items))).difference(stacks))
    experts = [replace(items[i], units=items[i].units // degree) for i in stacks]
    colors = [
        Color(range(0, cards.count, degree), experts, stacks, []),
        Color(range(cards.count), [items[i] for i in others], others, []),
    ]
    return [color for color in colors if color.items]


def ours(items: list[Item], cards: Cards, buffer_elements: int = BUCKET_ELEMENTS, *, even: bool = False) -> list[Color]:
    colors, loads = _colors(items, cards), [Load() for _ in range(cards.count)]
    for color in colors:
        if even:
            ranks = len(color.ranks)
            color.plan = assign_evenly(color.items, ranks, buffer_elements, in_place_from(ranks))
            continue
        own = [loads[rank] for rank in color.ranks]
        color.plan = assign(color.items, own, buffer_elements, cards.machines(color.ranks))
        loads = [replace(load) for load in own for _ in range(color.ranks.step)]
    return colors


def zero_1_adamw(items: list[Item], cards: Cards, overlap: bool = False) -> list[Color]:
    """At its best: no padding, and a single buffer, split equally, for each of the calls that ours would make."""
    colors = _colors(items, cards)
    for color in colors:
        color.items = [Item(item.size, 1, 0.0, PLAIN.adamw) for item in color.items]
        buffers: dict[int, list[int]] = {}
        limit = overlapped_elements(BUCKET_ELEMENTS, len(color.ranks)) if overlap else None
        for member, number in enumerate(fill([item.size for item in color.items], limit)):
            buffers.setdefault(number, []).append(member)
        for members in buffers.values():
            size = sum(color.items[member].size for member in members)
            color.plan.append(Assignment(tuple(members), (OwnedRange(0, size, None),)))
    return colors


def shares_of(colors: list[Color], ranks: int) -> list[Share]:
    shares = [Share() for _ in range(ranks)]
    for color in colors:
        for buffer in color.plan:
            items = [color.items[member] for member in buffer.members]
            for member, start, stop, owner in owned_parts(
                [item.size for item in items], buffer.ranges, len(color.ranks)
            ):
                for rank in range(color.ranks[owner], color.ranks[owner] + color.ranks.step):
                    shares[rank].take(items[member], stop - start)
    return shares


def machine_shares(shares: list[Share], cards: Cards) -> list[Share]:
    step = cards.per_machine or cards.count
    machines = (shares[start : start + step] for start in range(0, len(shares), step))
    return [Share(*map(sum, zip(*(vars(share).values() for share in each)))) for each in machines]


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


def imbalance(values: list[float]) -> float:
    """The largest over the mean."""
    return max(values) * len(values) / sum(values) if any(values) else 1.0


def card_bytes(colors: list[Color], ranks: int, encoding: Encoding, shard_gradients: bool) -> float:
    """The fullest card's bf16 weights, fp32 gradients and state."""
    total, shares = sum(item.size for color in colors for item in color.items), shares_of(colors, ranks)
    return max(2 * total + 4 * (s.elements if shard_gradients else total) + s.bytes_with(encoding) for s in shares)
