"""Keeps the ranks' collectives in one order under `shard_gradients`, whatever each rank's backward passes reach.

The ranks go through the buckets of all sharders in one order, once for each *round*. A backward pass makes one round,
and a gradient that misses its bucket waits for the next. Each round opens with an all-reduce that says which buckets
it takes. A backward pass asks for all that it can finish, and does not read the answer. Before a step the ranks *meet*:
each asks for what it has left, and joins any round that another has opened, until no rank asks for anything.

Until a step has shown the order of the gradients, a pass makes as many rounds as it needs to free them. It then ends
by joining the rounds of the ranks that needed more.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import autograd
from ..core.device import Device
from ..params.specs import ParamSpec
from .distributor import Gradients
from .schedule import CommBucket
from .transport import InFlight, Pending, Transport

_PATIENCE = 3  # A bucket leaves without its missing gradients once so many others are waiting.
# The entries of a round's all-reduce. Ranks may hold different experts, so it names buckets by their time.
_TIMES = 256
_LATE, _ALL, _IN_A_PASS, _BEGUN, _OUT_OF_ORDER, _STEPPING, _DROPPING, _DISCARDED, _ENTRIES = range(_TIMES, _TIMES + 9)


class Sender(Protocol):
    """One sharder's gradients."""

    in_flight: InFlight

    @property
    def shared_buckets(self) -> list[CommBucket]:
        """Those that go to other ranks, in the order of a backward pass."""

    def send(self, bucket: CommBucket, gradient: Callable[[ParamSpec], Tensor | None]) -> None: ...


class Meeting(NamedTuple):
    """What the ranks have learned from each other."""

    mixed: bool
    """Some came to step, and others to drop their gradients."""
    out_of_order: bool


class Rounds:
    def __init__(self, ranks: Transport) -> None:
        self.ranks = ranks
        self.senders: dict[int, Sender] = {}
        """By their sharder's number. They are the same on every rank, so a discarded one stays until all agree."""
        self.begun = False
        """Whether this rank has made a round since the last meeting."""
        self._sharders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.is_learning = True
        self._sent_in_pass = False
        self._order: list[int] = []
        self._order_seen: dict[Sender, None] = {}
        self.arrange()

    # Which sharders take part. Every rank must call these, between rounds.

    def enter(self, number: int, sharder: object, sender: Sender) -> None:
        self.senders[number], self._sharders[number] = sender, sharder
        self.arrange()

    def leave(self, number: int) -> None:
        self.senders.pop(number, None)
        self.arrange()

    def drop_discarded(self) -> None:
        """Python frees a discarded sharder at different times on different ranks."""
        alive = self.ranks.share([number for number in self.senders if number in self._sharders])
        self.senders = {number: self.senders[number] for number in set(alive[0]).intersection(*alive)}
        self.arrange()

    def arrange(self) -> None:
        """After any sender's buckets have changed. By default the newest sharder's come first, as a decoder's do."""
        numbers = dict.fromkeys([*self._order, *sorted(self.senders, reverse=True)])
        senders = (self.senders[number] for number in numbers if number in self.senders)
        self._queue = [(sender, bucket) for sender in senders for bucket in sender.shared_buckets if not bucket.late]
        self._next = 0
        self._waiting: dict[CommBucket, set[ParamSpec]] = {}

    # During a backward pass.

    def note_pass(self) -> None:
        """Hears that a backward pass has reached a sharder's parameters."""
        if self._queue:
            autograd.when_backward_returns(self._end_pass)

    def offer(self, sender: Sender, bucket: CommBucket, finished: ParamSpec) -> None:
        """Hears of a finished gradient, and sends the buckets whose turn has come."""
        self._waiting.setdefault(bucket, set()).add(finished)
        if self.is_learning:
            self._order_seen[sender] = None
        while self._waiting and (self._next or self.is_learning or not self._sent_in_pass):
            _, head = self._queue[self._next]
            is_complete = len(self._waiting.get(head, ())) >= len(head.trainable())
            others = len(self._waiting) - (head in self._waiting)
            if not is_complete and others < _PATIENCE:
                break
            self._send_next()

    def _end_pass(self) -> None:
        """So that ranks which used different parameters have made the same collectives before the script makes any."""
        with Device.of(self._queue[0][1].specs[0].param).plain_arithmetic():
            while self._next or not self._sent_in_pass:
                self._send_next()
            while self.is_learning and self._ask([_IN_A_PASS])[_ALL]:
                self._join_round(None, {})
        self._sent_in_pass = False

    def _ask(self, entries: Iterable[int]) -> list[int]:
        pending, vector = self._open(entries)
        pending.wait()
        return vector.tolist()

    def _join_round(self, own: Sender | None, local: Gradients) -> None:
        for sender, bucket in self._queue:
            self._send(sender, bucket, local if sender is own else None)

    def _open(self, entries: Iterable[int]) -> tuple[Pending, Tensor]:
        asked = np.zeros(_ENTRIES, np.int32)
        asked[list(entries)] = 1
        vector = paddle.assign(asked)
        return self.ranks.all_reduce(vector, maximum=True), vector

    def _send_next(self, own: Sender | None = None, local: Gradients | None = None) -> None:
        sender, bucket = self._queue[self._next]
        if self._next == 0:
            sender.in_flight.add(self._open([_ALL])[0])
        self.begun = self._sent_in_pass = True
        self._send(sender, bucket, local if sender is own else None)
        self._next = (self._next + 1) % len(self._queue)

    def _send(self, sender: Sender, bucket: CommBucket, local: Gradients | None) -> None:
        """Without `local` it takes only the gradients that were offered. The others may be another optimizer's."""
        offered = self._waiting.pop(bucket, ())

        def gradient(spec: ParamSpec) -> Tensor | None:
            if local is not None:
                return local.pop(spec, None)
            return autograd.gradient(spec.param) if spec in offered else None

        sender.send(bucket, gradient)

    # Before a step.

    def meet(self, own: Sender | None, local: Gradients, *, dropping: bool = False, reorder: bool = False) -> Meeting:
        """Every rank must call it, for the same sharder. It takes what it sends of that one's out of `local`."""
        self._waiting = {}  # What was offered stays with its parameter, for its own sharder's step to find.
        while self._next:
            self._send_next(own, local)
        buckets = own.shared_buckets if own else []
        flags = {
            _DROPPING if dropping else _STEPPING: True,
            _BEGUN: self.begun,
            _OUT_OF_ORDER: reorder,
            _DISCARDED: any(number not in self._sharders for number in self.senders),
        }
        while True:
            left = [_entry(bucket) for bucket in buckets if any(spec in local for spec in bucket.specs)]
            asked = self._ask([*left, *filter(flags.get, flags)])
            if asked[_IN_A_PASS] and not asked[_ALL]:  # That rank takes part in no other kind of round.
                continue
            if asked[_ALL]:
                self._join_round(own, local)
            elif own and any(asked[:_ALL]):
                for bucket in (bucket for bucket in buckets if asked[_entry(bucket)]):
                    self._send(own, bucket, local)
            else:
                break
        for sender in self.senders.values():
            sender.in_flight.wait()
        self.begun = self._sent_in_pass = False
        if self.is_learning and asked[_BEGUN]:
            self._learn_order()
        if asked[_DISCARDED]:
            self.drop_discarded()
        return Meeting(bool(asked[_STEPPING] and asked[_DROPPING]), bool(asked[_OUT_OF_ORDER]))

    def _learn_order(self) -> None:
        """Of the sharders, as the ranks saw their gradients come."""
        if len(self.senders) > 1:
            numbers = {sender: number for number, sender in self.senders.items()}
            seen = self.ranks.share([numbers[sender] for sender in self._order_seen if sender in numbers])
            self._order = max(seen, key=len)
            self.arrange()
        self.is_learning, self._order_seen = False, {}


def _entry(bucket: CommBucket) -> int:
    return _LATE if bucket.late else int(bucket.time * _TIMES)


_BY_RANKS: weakref.WeakValueDictionary[tuple[int, ...], Rounds] = weakref.WeakValueDictionary()


def rounds_of(ranks: Transport) -> Rounds:
    """Those that all sharders over these ranks share. Every rank must call it."""
    rounds = _BY_RANKS.setdefault(ranks.ranks, Rounds(ranks))
    rounds.ranks = ranks
    rounds.drop_discarded()
    return rounds
