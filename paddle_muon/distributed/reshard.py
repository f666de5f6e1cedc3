"""Takes tensors from the ranks that store their parts to the ranks that compute with them, and back.

Tensor parallelism, the even layout, "p_g_os" and auto-parallel differ only in the pieces that they list.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._paddle import memory
from ..core.layout import compact
from .transport import InFlight, Transport

Box = tuple[range, ...]
"""The indices along each axis."""

Vectors = Mapping[Any, Tensor]
"""This rank's flat tensors, by the keys of the pieces."""

ROUND_ELEMENTS = 1 << 26
"""The most that a rank sends in one call, and receives."""

OWN_PART = 128
"""What a rank sends itself among unequal parts, since Paddle takes no empty tensor. It keeps the others aligned."""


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

    def elements(self, start: int, stop: int) -> list[Piece]:
        return [self.narrowed(box) for box in boxes_of(self.shape, max(start, 0), min(stop, self.size))]

    def view(self, vectors: Vectors) -> Tensor:
        return memory.strided(
            vectors[self.key], self.offset, compact(tuple(zip(self.shape, self.strides))) or ((1, 1),)
        )


class _Copy(NamedTuple):
    piece: Piece
    in_buffer: Piece


class _Side(NamedTuple):
    """What the stored or the computed vectors put in one call's buffer, or take from it."""

    copies: list[_Copy]
    lengths: list[int]
    """Of each rank's part."""


class Reshard:
    """A plan, made once. It travels in all-to-alls of equal parts, which are safe on every kind of card, or in one."""

    def __init__(
        self,
        transport: Transport,
        stored: Sequence[list[Piece]],
        computed: Sequence[list[Piece]],
        longest: int,
        *,
        unequal: bool = False,
    ) -> None:
        """Two ranks list the same elements for each other, in the same order. For itself a rank lists equal pieces.

        Args:
            stored: For each rank, what this one stores and that one computes with.
            computed: For each rank, what that one stores and this one computes with.
            longest: The most elements that any rank sends to any other.
            unequal: Sends everything in one call, with no padding.
        """
        self._transport, self._unequal = transport, unequal
        self._own = stored[transport.rank], computed[transport.rank]
        rounds = math.ceil(longest * transport.size / ROUND_ELEMENTS)
        self._part = math.ceil(longest / max(rounds, 1))
        self._rounds = [
            [self._unpadded(by_rank)] if unequal and longest else self._padded(by_rank, rounds)
            for by_rank in (stored, computed)
        ]

    def _unpadded(self, by_rank: Sequence[list[Piece]]) -> _Side:
        placed, lengths, position = [], [], 0
        for peer, pieces in enumerate(by_rank):
            is_own, start = peer == self._transport.rank, position
            for piece in () if is_own else pieces:
                placed.append((piece, position))
                position += piece.size
            position += OWN_PART * is_own
            lengths.append(position - start)
        return _Side(_copies(placed), lengths)

    def _padded(self, by_rank: Sequence[list[Piece]], rounds: int) -> list[_Side]:
        placed: list[list[tuple[Piece, int]]] = [[] for _ in range(rounds)]
        for peer, pieces in enumerate(by_rank):
            if peer == self._transport.rank:
                continue
            position = 0
            for piece in pieces:
                begin, end = position, position + piece.size
                while position < end:
                    number, offset = divmod(position, self._part)
                    start = position - begin
                    for cut in piece.elements(start, start + self._part - offset):
                        placed[number].append((cut, peer * self._part + position % self._part))
                        position += cut.size
        return [_Side(_copies(each), [self._part] * self._transport.size) for each in placed]

    def gather(self, stored: Vectors, computed: Vectors, dtype: Any, *, add: bool = False) -> None:
        """Writes to `computed`, which has `dtype`, or adds to it."""
        self._start(stored, computed, dtype, 0, add)()

    def scatter(self, computed: Vectors, stored: Vectors, dtype: Any) -> None:
        """Writes to `stored`, which has `dtype`."""
        self.start_scatter(computed, stored, dtype)()

    def start_gather(self, stored: Vectors, computed: Vectors, dtype: Any) -> Callable[[], None]:
        """Returns what ends it. The sources have been read by then."""
        return self._start(stored, computed, dtype, 0, False)

    def start_scatter(self, computed: Vectors, stored: Vectors, dtype: Any) -> Callable[[], None]:
        return self._start(computed, stored, dtype, 1, False)

    def _start(self, sources: Vectors, targets: Vectors, dtype: Any, side: int, add: bool) -> Callable[[], None]:
        def put(piece: Piece, values: Tensor) -> None:
            target = piece.view(targets)
            memory.write(target, memory.flat(values).astype(dtype) + memory.flat(target) if add else values)

        def unpack(incoming: Tensor, copies: list[_Copy]) -> None:
            for piece, in_buffer in copies:
                put(piece, in_buffer.view({None: incoming}))

        for source, target in zip(self._own[side], self._own[1 - side]):
            put(target, source.view(sources))
        in_flight = InFlight()
        for sent, received in zip(self._rounds[side], self._rounds[1 - side]):
            in_flight.wait()
            outgoing = (paddle.empty if self._unequal else paddle.zeros)([sum(sent.lengths)], dtype)
            for piece, in_buffer in sent.copies:
                memory.write(in_buffer.view({None: outgoing}), piece.view(sources))
            incoming = paddle.empty([sum(received.lengths)], dtype)
            if self._unequal:
                pending = self._transport.all_to_all_unequal(incoming, outgoing, received.lengths, sent.lengths)
            else:
                pending = self._transport.all_to_all(incoming, outgoing)
            in_flight.add(pending, then=functools.partial(unpack, incoming, received.copies))
            del incoming, outgoing, pending
        return in_flight.wait


def _copies(placed: Sequence[tuple[Piece, int]]) -> list[_Copy]:
    """Ranges that follow each other in a vector, and lie evenly spaced in the buffer, take one copy for all."""
    copies = []
    runs: dict[tuple[Hashable, int, int], list[int]] = {}  # By their vector, their end and their ranges' size.
    for piece, start in sorted(placed, key=lambda each: each[0].offset):
        if piece.strides != (1,) or (piece.key, piece.offset + piece.size, piece.size) in runs:
            copies.append(_Copy(piece, Piece.of(None, [piece.size], start)))
            continue
        starts = runs.get((piece.key, piece.offset, piece.size), [])
        if starts and start > starts[-1] and (len(starts) == 1 or start - starts[-1] == starts[1] - starts[0]):
            del runs[piece.key, piece.offset, piece.size]
        else:
            starts = []
        starts.append(start)
        runs[piece.key, piece.offset + piece.size, piece.size] = starts
    for (key, end, size), starts in runs.items():
        count, step = len(starts), starts[-1] - starts[-2] if len(starts) > 1 else size
        piece = Piece.of(key, [count * size], end - count * size)
        copies.append(_Copy(piece, Piece(None, starts[0], (count, size), (step, 1))))
    return copies


class Deal:
    """A `Reshard` for a stack of tensors, of which every rank stores an equal shard. Each goes whole to one rank."""

    def __init__(self, transport: Transport, shape: Sequence[int], axis: int, length: int) -> None:
        """The whole stack has `shape`. A rank stores `length` indices of `axis`, which may reach past its end."""
        each = math.ceil(shape[0] / transport.size)

        def dealt(rank: int) -> range:
            return range(shape[0])[rank * each : (rank + 1) * each]

        def shard(rank: int) -> range:
            return range(shape[axis])[rank * length : (rank + 1) * length]

        def pieces(within: Sequence[int], tensors: range, indices: range) -> list[Piece]:
            box = [tensors, *map(range, within[1:])]
            box[axis] = indices
            return [Piece.of(None, within).narrowed(tuple(box))] if all(box) else []

        self.own = dealt(transport.rank)
        """The tensors that this rank computes with."""
        self._whole_shape = [len(self.own), *shape[1:]]
        self._shard_shape = [*shape[:axis], length, *shape[axis + 1 :]]
        peers, own_length = range(transport.size), len(shard(transport.rank))
        stored = [pieces(self._shard_shape, dealt(peer), range(own_length)) for peer in peers]
        computed = [pieces(self._whole_shape, range(len(self.own)), shard(peer)) for peer in peers]
        self._reshard = Reshard(transport, stored, computed, each * math.prod(self._shard_shape[1:]))

    def gather(self, shards: Tensor, dtype: str) -> Tensor:
        """This rank's tensors, whole. They travel, and are returned, in `dtype`."""
        whole = paddle.empty([math.prod(self._whole_shape)], dtype)
        self._reshard.gather({None: memory.flat(shards)}, {None: whole}, dtype)
        return memory.shaped(whole, self._whole_shape) if self.own else whole

    def scatter(self, whole: Tensor, dtype: str) -> Tensor:
        """The reverse. What reaches past the end is zero."""
        shards = paddle.zeros([math.prod(self._shard_shape)], dtype)
        self._reshard.scatter({None: memory.flat(whole)} if self.own else {}, {None: shards}, dtype)
        return memory.shaped(shards, self._shard_shape)
