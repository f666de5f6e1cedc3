"""Cuts the exchange into buckets, calls and messages. It is pure, and never changes an owner.

A reduce or a broadcast must fill a pipeline as long as the ring before it runs at full speed. Those in one call fill
theirs side by side, so a bucket should hold many, and more on a longer ring. docs/exchange.md has the model.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .assignment import OwnedRange, overlaps

_IN_PLACE_FOR_EACH_RANK = 1 << 15  # Elements. A message of its own costs a hop to each rank.
_RANKS_FOR_EACH_BUFFER = 32  # Filling a ring of so many ranks takes about as long as sending Paddle's default 256 MB.
_MOST_MESSAGES = 1024  # Older NCCLs bound the size of a group.


class Part(NamedTuple):
    """Elements `start` to `stop` of one member of a group. Those past its end are padding."""

    member: Any
    start: int
    stop: int


class Message(NamedTuple):
    """One collective, which carries a range of a group."""

    group: Any
    range: OwnedRange
    parts: list[Part]
    staged: int
    """The elements that it copies to a staging buffer: all of them, or none."""


class Bucket(NamedTuple):
    """Members that a pass needs one after another, and the calls that carry all of their elements."""

    members: list[Any]
    calls: list[list[Message]]


class Staging(NamedTuple):
    """For tensors that do not lie end to end, and so must be copied to share a message."""

    room: int
    """The most elements that one call may copy."""
    in_place_from: int | None
    """None if even a tensor that travels alone must be copied."""


def overlapped_elements(buffer_elements: int, ranks: int) -> int:
    """The size of a bucket that is to travel during a forward or backward pass."""
    return buffer_elements * max(ranks, _RANKS_FOR_EACH_BUFFER) // _RANKS_FOR_EACH_BUFFER


def in_place_from(ranks: int) -> int:
    """The elements from which a weight is worth a message of its own."""
    return _IN_PLACE_FOR_EACH_RANK * ranks


def weight_staging(buffer_elements: int, ranks: int) -> Staging:
    """Large weights travel in their own memory, and small ones share a staging buffer."""
    return Staging(overlapped_elements(buffer_elements, ranks), in_place_from(ranks))


def cut_buckets(
    groups: Sequence[Any],
    sizes: Mapping[Any, int],
    machines: Sequence[Hashable],
    limit: int | None,
    staging: Staging | None = None,
    apart: Container[Any] = (),
) -> list[Bucket]:
    """In the order of a forward pass. A backward pass takes them in reverse.

    Args:
        groups: Each has `members`, the `ranges` of their elements that ranks own, and `is_even`.
        sizes: Each member's elements, in the order in which a forward pass needs them.
        machines: Each rank's.
        limit: The most elements in a bucket of several members. None makes one bucket.
        staging: None if each group lies in a flat buffer.
        apart: The first few members, if those must share no bucket with the others.
    """
    turns: dict[Any, tuple[bool, int]] = {}
    for is_apart, run in itertools.groupby(sizes, apart.__contains__):
        members = list(run)
        for member, turn in zip(members, fill([sizes[member] for member in members], limit)):
            turns[member] = is_apart, turn
    order = {member: number for number, member in enumerate(sizes)}
    for group in groups:
        if group.is_even:
            turns |= dict.fromkeys(group.members, turns[min(group.members, key=order.__getitem__)])
        elif staging is None or staging.in_place_from:  # Otherwise a bucket's tensors are held only until it leaves.
            turns |= _kept_together(group, turns, len(machines))
    members_of: dict[Hashable, list[Any]] = {}
    for member in sizes:
        members_of.setdefault(turns[member], []).append(member)
    messages: dict[Hashable, list[Message]] = {}
    for group in groups:
        for message in _messages(group, sizes, turns, len(machines), staging):
            messages.setdefault(turns[message.parts[0].member], []).append(message)
    buckets = []
    for turn_key, members in members_of.items():
        ordered = _around_the_ring(messages[turn_key], machines)
        calls = _runs(ordered, [message.staged for message in ordered], staging.room if staging else None)
        short_calls = [short for call in calls for short in _runs(call, [1] * len(call), _MOST_MESSAGES)]
        buckets.append(Bucket(members, short_calls))
    return buckets


def fill(sizes: Sequence[int], limit: int | None) -> Iterator[int]:
    """The number of each one's bucket, if a bucket holds at most `limit`, or one of them."""
    turn = filled = 0
    for size in sizes:
        if limit is not None and filled and filled + size > limit:
            turn, filled = turn + 1, 0
        filled += size
        yield turn


def _kept_together(group: Any, turns: Mapping[Any, tuple[bool, int]], ranks: int) -> dict[Any, tuple[bool, int]]:
    """A few tensors that all ranks share equally travel with the earliest, since each alone has too few owners."""
    own = [turns[member] for member in group.members]
    if len(own) >= ranks or group.ranges[0].owner is not None or len({is_apart for is_apart, _ in own}) > 1:
        return {}
    return dict.fromkeys(group.members, min(own))


def _runs(items: Sequence[Any], sizes: Sequence[int], limit: int | None) -> list[list[Any]]:
    runs: dict[int, list[Any]] = {}
    for turn, item in zip(fill(sizes, limit), items):
        runs.setdefault(turn, []).append(item)
    return list(runs.values())


def _messages(
    group: Any, sizes: Mapping[Any, int], turns: Mapping[Any, Hashable], ranks: int, staging: Staging | None
) -> Iterator[Message]:
    """A range travels whole if it can. Otherwise each owner's share is cut into messages of that owner's own."""
    lengths = [sizes[member] for member in group.members]
    alone_from = staging and staging.in_place_from

    def parts_of(ranges: list[tuple[int, int]]) -> list[list[Part]]:
        parts: list[list[Part]] = [[] for _ in ranges]
        for number, member, start, stop in overlaps(lengths, ranges):
            parts[number].append(Part(group.members[member], start, stop))
        return parts

    def company(part: Part) -> Hashable:
        """Parts may share a message if this is equal."""
        alone = alone_from and sizes[part.member] >= alone_from
        return turns[part.member], part.member if alone else None

    def together(parts: list[Part]) -> list[list[Part]]:
        if not alone_from:  # A message is then a range of a buffer.
            return [list(neighbours) for _, neighbours in itertools.groupby(parts, company)]
        by_company: dict[Hashable, list[Part]] = {}
        for part in parts:
            by_company.setdefault(company(part), []).append(part)
        return list(by_company.values())

    def message(start: int, owner: int | None, parts: list[Part]) -> Message:
        size = sum(part.stop - part.start for part in parts)
        in_place = staging is None or (alone_from and len(parts) == 1)
        return Message(group, OwnedRange(start, start + size, owner), parts, 0 if in_place else size)

    def fits(whole: Message) -> bool:
        return len(set(map(company, whole.parts))) == 1 and (staging is None or whole.staged <= staging.room)

    if group.is_even:
        parts, padding = (
            [Part(member, 0, sizes[member]) for member in group.members],
            group.ranges[0].stop - sum(lengths),
        )
        whole = message(0, None, [*parts[:-1], parts[-1]._replace(stop=lengths[-1] + padding)])
        yield whole._replace(staged=whole.range.stop) if padding and staging else whole
        return
    for owned, parts in zip(group.ranges, parts_of([(each.start, each.stop) for each in group.ranges])):
        if fits(whole := message(owned.start, owned.owner, parts)):
            yield whole
            continue
        start = owned.start
        owners = range(ranks) if owned.owner is None else [owned.owner]
        for owner, share in zip(owners, parts_of([owned.owned(owner, ranks) for owner in owners])):
            for alike in together(share):
                for run in _within_room(alike, staging):
                    yield (cut := message(start, owner, run))
                    start = cut.range.stop


def _within_room(parts: list[Part], staging: Staging | None) -> list[list[Part]]:
    if staging is None or (staging.in_place_from and len(parts) == 1):
        return [parts]
    short = []
    for member, start, stop in parts:
        short += [Part(member, first, min(first + staging.room, stop)) for first in range(start, stop, staging.room)]
    return _runs(short, [part.stop - part.start for part in short], staging.room)


def _around_the_ring(messages: list[Message], machines: Sequence[Hashable]) -> list[Message]:
    """So that each owner is on the machine after the last one's, and can start almost as soon as that one has."""
    positions = {machine: position for position, machine in enumerate(dict.fromkeys(machines))}
    laps: dict[tuple[int, int], dict[int | None, int]] = {}

    def place(message: Message) -> tuple[int, int, int]:
        """NCCL sorts a call's messages by size first. Those of one owner follow each other with no wait."""
        owner, size = message.range.owner, int(4 * math.log2(message.range.stop - message.range.start))
        machine = -1 if owner is None else positions[machines[owner]]
        owners = laps.setdefault((size, machine), {})
        return size, owners.setdefault(owner, len(owners)), machine

    return sorted(messages, key=place)
