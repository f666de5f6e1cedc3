"""Decides which rank owns what. It is pure: shapes in, owners out, the same on every rank.

Under the whole layout, each matrix goes to the rank with the least work, the most expensive first. AdamW parameters are
then split by element, so that every rank holds the same number of bytes. Nothing is padded. Where the ranks' shares
must still differ, the large ones go to different machines. Under the even layout, every buffer is cut into equal parts.

A rank owns at most one range of each parameter, because Paddle's distributed checkpoint can describe no more.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

_ALIGNMENT = 128  # Elements. GPU kernels want a tensor to start on such a boundary if its size is a multiple.
_SLACK = 0.01  # Memory that a rank may hold above the level, so that more elements go by reduce-scatter.


@dataclass(frozen=True)
class Item:
    """A parameter, as equal units that no rank divides: matrices for Muon, elements for AdamW."""

    units: int
    unit_size: int
    unit_cost: float
    """Zero for AdamW."""
    unit_bytes: int
    kind: str = ""
    """Only items of one kind share a buffer."""

    @property
    def size(self) -> int:
        return self.units * self.unit_size


@dataclass
class Load:
    cost: float = 0.0
    state_bytes: int = 0


@dataclass(frozen=True)
class OwnedRange:
    """Consecutive elements of a buffer, which one collective can carry."""

    start: int
    stop: int
    owner: int | None
    """None if every rank owns an equal part, in rank order."""

    def owned(self, rank: int, ranks: int) -> tuple[int, int]:
        if self.owner is None:
            part = (self.stop - self.start) // ranks
            return self.start + rank * part, self.start + (rank + 1) * part
        return self.start, self.stop if self.owner == rank else self.start


@dataclass(frozen=True)
class Assignment:
    """The items that lie end to end in one flat buffer, and the ranks that own its parts."""

    members: tuple[int, ...]
    ranges: tuple[OwnedRange, ...]
    is_even: bool = False
    """If set, it has one range, of equal parts. That may reach past the last item, and always travels whole."""


def even_length(size: int, ranks: int) -> int:
    """Of each rank's part. If it must be padded anyway, it ends where a GPU's vector loads can start."""
    grain = min(_ALIGNMENT, 1 << (size // (ranks * 256)).bit_length()) if size % ranks else 1
    return -(-size // (ranks * grain)) * grain


def assign_evenly(items: Sequence[Item], ranks: int, bucket_elements: int, alone_from: int) -> list[Assignment]:
    """Each of Muon's tensors has a buffer of its own. AdamW's share theirs, if smaller than `alone_from`."""
    runs: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, item in enumerate(items):
        key = index if item.unit_cost or item.size >= alone_from else (item.kind, item.unit_bytes)
        run, length = filling.get(key, ([], 0))
        if not run or length + item.size > bucket_elements:
            run, length = [], 0
            runs.append(run)
        run.append(index)
        filling[key] = run, length + item.size
    lengths = (even_length(sum(items[index].size for index in run), ranks) for run in runs)
    return [
        Assignment(tuple(_aligned(items, run)), (OwnedRange(0, length * ranks, None),), is_even=True)
        for run, length in zip(runs, lengths)
    ]


def assign(
    items: Sequence[Item], loads: list[Load], bucket_elements: int, machines: Sequence[Hashable] = ()
) -> list[Assignment]:
    """`loads` has each rank's load from earlier plans, and is updated. `machines` names each rank's, if they differ."""
    lanes: dict[tuple[object, ...], list[int]] = {}
    for index, item in enumerate(items):
        key = (
            item.kind,
            item.unit_size,
            item.unit_cost,
            item.unit_bytes,
            bool(item.unit_cost) and item.units > 1,
        )
        lanes.setdefault(key, []).append(index)
    matrices = sorted(
        (lane for lane in lanes.values() if items[lane[0]].unit_cost),
        key=lambda lane: -items[lane[0]].unit_cost,
    )
    ranks = len(loads)
    buffers: list[Assignment] = []
    leftovers: dict[tuple[str, int], list[int]] = {}
    before = list(loads)
    dealt = _deal(items, matrices, loads)
    if len(set(machines)) > 1:
        shares = _spread(
            before, loads, sum(item.units * item.unit_bytes for item in items if not item.unit_cost), machines
        )
        loads[:], dealt = [loads[share] for share in shares], [[counts[share] for share in shares] for counts in dealt]
    for lane, counts in zip(matrices, dealt):
        units = items[lane[0]].units
        totals = enumerate(itertools.accumulate((items[index].units for index in lane), initial=0))
        even, each = max(
            (n, total // ranks) for n, total in totals if total % ranks == 0 and total <= min(counts) * ranks
        )
        buffers += _even_buffers(items, lane[:even], ranks, bucket_elements)
        counts = [count - each for count in counts]
        if units > 1:
            buffers += _ragged_buffers(items, lane[even:], counts, bucket_elements)
            continue
        # Whole matrices of any shape can share their owner's buckets.
        owners = (rank for rank, count in enumerate(counts) for _ in range(count))
        for index, owner in zip(lane[even:], owners):
            leftovers.setdefault((items[index].kind, owner), []).append(index)
    for (_, owner), members in leftovers.items():
        buffers += _owned_buffers(items, members, owner, bucket_elements)
    for lane in lanes.values():
        if not items[lane[0]].unit_cost:
            buffers += _element_buffers(items, lane, loads, bucket_elements)
    return buffers


def _element_buffers(
    items: Sequence[Item], lane: list[int], loads: list[Load], bucket_elements: int
) -> list[Assignment]:
    """Splits as many tensors evenly as the fullest rank has room for, and gives the rest to the emptiest ranks."""
    ranks, unit_bytes = len(loads), items[lane[0]].unit_bytes
    level = (sum(load.state_bytes for load in loads) + unit_bytes * sum(items[i].units for i in lane)) / ranks
    room = (level * (1 + _SLACK) - max(load.state_bytes for load in loads)) * ranks / unit_bytes
    even, ragged = [], []
    for index in sorted(lane, key=lambda index: -items[index].units):
        if items[index].units <= room:
            even.append(index)
            room -= items[index].units
        else:
            ragged.append(index)
    # Ranges start where a GPU's vector loads can, unless there is so little to share that the ranks would be uneven.
    grain = min(_ALIGNMENT, 1 << (sum(items[i].units for i in lane) // (ranks * 64)).bit_length())
    buffers = list(_even_buffers(items, _aligned(items, even), ranks, bucket_elements, grain))
    for each in (each for buffer in buffers for each in buffer.ranges):
        for rank, load in enumerate(loads):
            start, stop = each.owned(rank, ranks)
            load.state_bytes += (stop - start) * unit_bytes
    grains, rest = divmod(sum(items[index].units for index in ragged), grain)
    counts = [count * grain for count in _pour(grains, grain * unit_bytes, loads)]
    last = max((rank for rank, count in enumerate(counts) if count), default=0)
    counts[last] += rest
    loads[last].state_bytes += rest * unit_bytes
    return [*buffers, *_ragged_buffers(items, _aligned(items, ragged), counts, bucket_elements)]


def _deal(items: Sequence[Item], lanes: list[list[int]], loads: list[Load]) -> list[list[int]]:
    """How many units of each lane each rank takes."""
    heap = [(load.cost, load.state_bytes, rank) for rank, load in enumerate(loads)]
    heapq.heapify(heap)
    dealt = []
    for lane in lanes:
        item, counts = items[lane[0]], [0] * len(loads)
        for _ in range(sum(items[index].units for index in lane)):
            cost, state_bytes, rank = heap[0]
            heapq.heapreplace(heap, (cost + item.unit_cost, state_bytes + item.unit_bytes, rank))
            counts[rank] += 1
        dealt.append(counts)
    for cost, state_bytes, rank in heap:
        loads[rank] = Load(cost, state_bytes)
    return dealt


def _spread(before: list[Load], after: list[Load], bytes_to_pour: int, machines: Sequence[Hashable]) -> list[int]:
    """Whose share each rank takes over: the largest first, each to the machine that holds least.

    Only ranks that had equal loads before trade shares, so the ranks stay as level as they were.
    """
    final = [replace(load) for load in after]
    _pour(bytes_to_pour, 1, final)
    free: dict[tuple[float, int], dict[Hashable, list[int]]] = {}
    held = dict.fromkeys(machines, 0)
    for rank, (load, machine) in enumerate(zip(before, machines)):
        free.setdefault((load.cost, load.state_bytes), {}).setdefault(machine, []).append(rank)
        held[machine] += load.state_bytes
    shares = [0] * len(before)
    for share in sorted(range(len(before)), key=lambda share: (-final[share].state_bytes, -final[share].cost)):
        peers = free[before[share].cost, before[share].state_bytes]
        machine = min((machine for machine, ranks in peers.items() if ranks), key=held.__getitem__)
        shares[peers[machine].pop(0)] = share
        held[machine] += final[share].state_bytes - before[share].state_bytes
    return shares


def _pour(units: int, unit_bytes: int, loads: list[Load]) -> list[int]:
    """Fills the emptiest ranks up to one level."""

    def below(level: int) -> list[int]:
        return [max(0, (level - load.state_bytes) // unit_bytes) for load in loads]

    low, high = 0, max(load.state_bytes for load in loads) + (units + 1) * unit_bytes
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if sum(below(middle)) <= units else (low, middle)
    counts = below(low)
    next_in_line = (rank for rank, (now, then) in enumerate(zip(counts, below(high))) if then > now)
    for rank in list(itertools.islice(next_in_line, units - sum(counts))):
        counts[rank] += 1
    for load, count in zip(loads, counts):
        load.state_bytes += count * unit_bytes
    return counts


def _aligned(items: Sequence[Item], members: Sequence[int]) -> list[int]:
    """Odd sizes last, so that every member starts as aligned as its own size, without padding."""
    return sorted(members, key=lambda index: (-min(items[index].size & -items[index].size, _ALIGNMENT), index))


def _even_buffers(
    items: Sequence[Item], lane: list[int], ranks: int, bucket_elements: int, grain: int = 1
) -> Iterator[Assignment]:
    """Runs of whole items, each run shared equally. Elements that do not divide go to the last rank."""
    members: list[int] = []
    units = 0
    for index, following in zip(lane, [*lane[1:], None]):
        item = items[index]
        members.append(index)
        units += item.units
        full = following is None or units * item.unit_size + items[following].size > bucket_elements
        if full and not (item.unit_cost and units % ranks):
            shared, end = (units - units % (ranks * grain)) * item.unit_size, units * item.unit_size
            ranges = (OwnedRange(0, shared, None), OwnedRange(shared, end, ranks - 1))
            yield Assignment(tuple(members), tuple(each for each in ranges if each.start < each.stop))
            members, units = [], 0


def _ragged_buffers(
    items: Sequence[Item], lane: list[int], counts: list[int], bucket_elements: int
) -> Iterator[Assignment]:
    """Each rank's units in turn."""
    remaining = iter(lane)
    members: list[int] = []
    ranges: list[OwnedRange] = []
    filled = length = 0
    for owner, count in enumerate(counts):
        while count:
            unit = items[lane[0]].unit_size
            units = min(count, max(1, bucket_elements // unit))
            ranges.append(OwnedRange(filled, filled + units * unit, owner))
            count, filled = count - units, filled + units * unit
            while length < filled:
                members.append(next(remaining))
                length += items[members[-1]].size
            if length == filled:  # Short buffers can be filled, and their sources freed, one at a time.
                yield Assignment(tuple(members), tuple(ranges))
                members, ranges, filled, length = [], [], 0, 0


def _owned_buffers(items: Sequence[Item], members: list[int], owner: int, bucket_elements: int) -> Iterator[Assignment]:
    filling: list[int] = []
    length = 0
    for index in [*sorted(members), None]:
        if filling and (index is None or length + items[index].size > bucket_elements):
            yield Assignment(tuple(_aligned(items, filling)), (OwnedRange(0, length, owner),))
            filling, length = [], 0
        if index is not None:
            filling.append(index)
            length += items[index].size


def owned_parts(sizes: Sequence[int], ranges: Sequence[OwnedRange], ranks: int) -> Iterator[tuple[int, int, int, int]]:
    """What every rank owns of a buffer, in its order: (member, start, stop within the member, owner)."""
    owners = [(each, rank) for each in ranges for rank in (range(ranks) if each.owner is None else [each.owner])]
    for number, member, start, stop in overlaps(sizes, [each.owned(rank, ranks) for each, rank in owners]):
        yield member, start, stop, owners[number][1]


def overlaps(sizes: Sequence[int], ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int, int, int]]:
    """Where ascending ranges of a buffer meet its members: (range, member, start, stop within the member)."""
    member = offset = 0
    total = sum(sizes)
    for number, (start, stop) in enumerate(ranges):
        while start < stop:
            if start >= total:  # The rest is padding.
                break
            while offset + sizes[member] <= start:
                offset += sizes[member]
                member += 1
            end = min(stop, offset + sizes[member])
            yield number, member, start - offset, end - offset
            start = end
