"""Decides which ranges of the flat buffers travel in one call. It is pure, and never changes an owner.

A reduce or a broadcast must fill a pipeline as long as the ring before it runs at full speed. Those in one call fill
theirs side by side, so a bucket should hold many, and more on a longer ring. docs/exchange.md has the model.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .assignment import Assignment, OwnedRange, overlaps, stretches

_RANKS_FOR_EACH_BUFFER = 32  # Filling a ring of so many ranks takes about as long as sending Paddle's default 256 MB.
_MOST_MESSAGES = 1024  # Older NCCLs bound the size of a group.


class Message(NamedTuple):
    """One collective."""

    buffer: int
    range: OwnedRange
    members: tuple[int, ...]


def overlapped_elements(buffer_elements: int, ranks: int) -> int:
    """The size of a bucket that is to travel during a forward or backward pass."""
    return buffer_elements * max(ranks, _RANKS_FOR_EACH_BUFFER) // _RANKS_FOR_EACH_BUFFER


def make_buckets(
    plan: Sequence[Assignment], sizes: Mapping[int, int], machines: Sequence[Hashable], limit: int | None
) -> list[list[Message]]:
    """In the order of a forward pass. A backward pass takes them in reverse.

    Args:
        plan: The buffers.
        sizes: Each member's elements, in the order in which a forward pass needs them.
        machines: Each rank's.
        limit: The elements in a bucket, or None if nothing runs meanwhile.
    """
    turns = dict(zip(sizes, fill(list(sizes.values()), limit)))
    buckets: dict[int, list[Message]] = {}
    for number, buffer in enumerate(plan):
        for message in _messages(number, buffer, sizes, turns, len(machines), limit):
            buckets.setdefault(min(turns[member] for member in message.members), []).append(message)
    ordered = [_around_the_ring(buckets[turn], machines) for turn in sorted(buckets)]
    return [each[start : start + _MOST_MESSAGES] for each in ordered for start in range(0, len(each), _MOST_MESSAGES)]


def fill(sizes: Sequence[int], limit: int | None) -> Iterator[int]:
    """The number of each one's bucket, if a bucket holds at most `limit`, or one of them."""
    turn = filled = 0
    for size in sizes:
        if limit is not None and filled and filled + size > limit:
            turn, filled = turn + 1, 0
        filled += size
        yield turn


def _messages(
    number: int, buffer: Assignment, sizes: Mapping[int, int], turns: Mapping[int, int], ranks: int, limit: int | None
) -> Iterator[Message]:
    """A large range of whole tensors is cut between turns. Any other travels whole, with its earliest member.

    Cutting a tensor's reduce-scatter would take a message for each rank.
    """
    lengths = [sizes[member] for member in buffer.members]
    within: list[list[int]] = [[] for _ in buffer.ranges]
    for position, member, _, _ in overlaps(lengths, [(each.start, each.stop) for each in buffer.ranges]):
        within[position].append(buffer.members[member])
    if limit is not None and sum(lengths) > limit // 4 and len({turns[member] for member in buffer.members}) > 1:
        owned = list(itertools.islice(stretches(lengths, buffer.ranges, ranks), len(lengths) + 1))
        if len(owned) == len(lengths):
            at, owners = 0, {member: owner for member, (*_, owner) in zip(buffer.members, owned)}
            for (_, owner), run in itertools.groupby(buffer.members, lambda member: (turns[member], owners[member])):
                members = tuple(run)
                yield Message(number, OwnedRange(at, at := at + sum(map(sizes.__getitem__, members)), owner), members)
            return

    def key(position: int) -> Hashable:
        owner = buffer.ranges[position].owner
        return position if owner is None else (owner, min(turns[member] for member in within[position]))

    for _, group in itertools.groupby(range(len(within)), key):
        positions = list(group)
        first, last = buffer.ranges[positions[0]], buffer.ranges[positions[-1]]
        members = tuple(dict.fromkeys(member for position in positions for member in within[position]))
        yield Message(number, OwnedRange(first.start, last.stop, first.owner), members)


def _around_the_ring(messages: list[Message], machines: Sequence[Hashable]) -> list[Message]:
    """So that each owner is on the machine after the last one's, and can start almost as soon as that one has."""
    positions = {machine: position for position, machine in enumerate(dict.fromkeys(machines))}
    laps: Counter[tuple[int, int]] = Counter()

    def place(message: Message) -> tuple[int, int, int]:
        owner, size = message.range.owner, (message.range.stop - message.range.start).bit_length()
        machine = -1 if owner is None else positions[machines[owner]]
        laps[size, machine] += 1
        return size, laps[size, machine], machine  # NCCL sorts a call's messages by size first.

    return sorted(messages, key=place)
