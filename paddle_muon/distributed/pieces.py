"""Copies boxes of tensors between ranks, by all-to-alls of equal parts and of a bounded size."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import internals
from ..layout import compact
from .transport import Transport

Box = tuple[range, ...]
"""The indices along each axis."""

ROUND_ELEMENTS = 1 << 26
"""The most that a rank sends in one call, and receives."""


def boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` of a flattened tensor, in order, as at most two boxes for each axis."""
    if start >= stop or not shape:
        yield from [()] * (start < stop)
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def within(number: int) -> Iterator[Box]:
        inner = boxes_of(shape[1:], max(start - number * row, 0), min(stop - number * row, row))
        return ((range(number, number + 1), *box) for box in inner)

    if start % row:
        yield from within(first - 1)
    if first < last:
        yield (range(first, last), *map(range, shape[1:]))
    if stop % row and first <= last:
        yield from within(last)


class Piece(NamedTuple):
    """A box within one of this rank's vectors."""

    key: Hashable
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, key: Hashable, shape: Sequence[int], offset: int = 0) -> Piece:
        return cls(key, offset, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def narrowed(self, box: Box) -> Piece:
        offset = self.offset + sum(indices.start * stride for indices, stride in zip(box, self.strides))
        return self._replace(offset=offset, shape=tuple(map(len, box)))

    def stretch(self, start: int, stop: int) -> list[Piece]:
        return [self.narrowed(box) for box in boxes_of(self.shape, max(start, 0), min(stop, self.size))]

    def view(self, vectors: Mapping[Any, Tensor]) -> Tensor:
        return internals.strided(
            vectors[self.key], self.offset, compact(tuple(zip(self.shape, self.strides))) or ((1, 1),)
        )


class PieceExchange:
    """Every rank of the group must build it, and run it."""

    def __init__(self, transport: Transport, sent: Sequence[list[Piece]], received: Sequence[list[Piece]]) -> None:
        """Each has a list for every rank. A sender and its receiver list the same shapes, in the same order."""
        self._transport, rank = transport, transport.rank
        self._own = list(zip(sent[rank], received[rank]))
        lengths = (sum(piece.size for piece in pieces) for peer, pieces in enumerate(sent) if peer != rank)
        longest = max(transport.share(max(lengths, default=0)))
        rounds = -(-longest * transport.size // ROUND_ELEMENTS)
        self._part = -(-longest // max(rounds, 1))
        self._rounds = list(zip(self._by_round(sent, rounds), self._by_round(received, rounds)))

    def _by_round(self, by_rank: Sequence[list[Piece]], rounds: int) -> list[list[tuple[Piece, int]]]:
        """Each piece with its place in the round's buffer."""
        placed: list[list[tuple[Piece, int]]] = [[] for _ in range(rounds)]
        for peer, pieces in enumerate(by_rank):
            position = 0
            for piece in pieces if peer != self._transport.rank else ():
                begin = position
                for number in range(begin // self._part, -(-(begin + piece.size) // self._part)):
                    for each in piece.stretch(number * self._part - begin, (number + 1) * self._part - begin):
                        placed[number].append((each, peer * self._part + position % self._part))
                        position += each.size
        return placed

    def run(self, sources: Mapping[Any, Tensor], targets: Mapping[Any, Tensor], dtype: Any, *, add: bool) -> None:
        """Writes to the targets, which have `dtype`, or adds to them."""

        def put(piece: Piece, values: Tensor) -> None:
            target = piece.view(targets)
            values = values if values.dtype == dtype else values.astype(dtype)
            paddle.assign(internals.shaped(values + internals.flat(target) if add else values, target.shape), target)

        for source, target in self._own:
            put(target, internals.flat(source.view(sources)))
        for sent, received in self._rounds:
            outgoing = paddle.zeros([self._part * self._transport.size], dtype)
            for piece, at in sent:
                internals.write(internals.span(outgoing, at, at + piece.size), piece.view(sources))
            incoming = paddle.empty_like(outgoing)
            self._transport.all_to_all(incoming, outgoing).wait()
            for piece, at in received:
                put(piece, internals.span(incoming, at, at + piece.size))
