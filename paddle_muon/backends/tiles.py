"""Symmetric products from plain ones: the upper tiles are computed, and mirrored. Nothing here imports a framework.

The result is cut into equal strips of rows, and one product gives a strip's tiles from the diagonal on. With two strips
that is 3 tiles of 4, and with four 10 of 16.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

Kind = Literal["wide", "tall", "square"]
"""X Xt, Xt X, or A B + C for symmetric matrices."""

_ALIGNMENT = 16  # Tensor cores are fastest on multiples of this.
_COPY = 4  # Bytes to read and write one half-precision number.


class Cut(NamedTuple):
    strips: int
    flops: float
    copied_bytes: float


@dataclass(frozen=True)
class Tiling:
    least_side: int = 2048
    """Of a tile. A smaller product leaves most of a card idle."""
    flops_per_byte: float = 160.0
    """What a card multiplies in the time that it moves one byte: 400 TFLOP/s over 2,500 GB/s."""

    def cut(self, kind: Kind, n: int, inner: int) -> Cut:
        """The cheapest way to an n x n result whose sums have `inner` terms."""
        possible = [1] + [k for k in (2, 4) if n % (k * _ALIGNMENT) == 0 and n // k >= self.least_side]
        return min((_cut(kind, n, inner, strips) for strips in possible), key=self.cost)

    def cost(self, cut: Cut) -> float:
        return cut.flops + self.flops_per_byte * cut.copied_bytes


def _cut(kind: Kind, n: int, inner: int, strips: int) -> Cut:
    upper = (strips + 1) / (2 * strips)
    if strips == 1:
        return Cut(1, 2.0 * n * n * inner, 0.0)
    # Whole rows need no copy, and ranges of columns do.
    later_columns = n * inner * (strips - 1) / 2
    operands = {
        "wide": 0.0,
        "tall": later_columns + n * inner * (strips - 1) / strips,
        "square": later_columns + n * n * (upper - 1 / strips),
    }
    # The lower tiles are transposed, all strips but the first are joined, and then the strips themselves.
    result = n * n * ((1 - upper) + (1 - 1 / strips) + 1)
    return Cut(strips, 2.0 * n * n * inner * upper, _COPY * (operands[kind] + result))


class Matrices(Protocol):
    """What tiling needs of a framework. Every array is contiguous, and [blocks, rows, cols]."""

    def part(self, x: Any, block: int, rows: range, cols: range, transposed: bool = False) -> Any:
        """One block's worth. Whole rows that are not transposed must be a view."""

    def join(self, parts: Sequence[Any], axis: int) -> Any: ...


def gram(matrices: Matrices, x: Any, strips: int, product: Callable[[Any, Any], Any]) -> Any:
    """`product` takes two parts of X, and transposes the one that `Backend.gram` would."""
    blocks, rows, cols = x.shape

    def vectors(block: int, some: range) -> Any:
        return matrices.part(x, block, *((range(rows), some) if rows > cols else (some, range(cols))))

    def strip(block: int, own: range, onward: range) -> Any:
        first = vectors(block, own)
        return product(first, first if own == onward else vectors(block, onward))

    return _mirrored(matrices, blocks, min(rows, cols), strips, strip)


def symmetric(matrices: Matrices, a: Any, b: Any, c: Any, strips: int, product: Callable[[Any, Any, Any], Any]) -> Any:
    """`product` takes parts of A, B and C."""
    (blocks, n, _), part = a.shape, matrices.part

    def strip(block: int, own: range, onward: range) -> Any:
        return product(part(a, block, own, range(n)), part(b, block, range(n), onward), part(c, block, own, onward))

    return _mirrored(matrices, blocks, n, strips, strip)


def _mirrored(matrices: Matrices, blocks: int, n: int, strips: int, strip: Callable[[int, range, range], Any]) -> Any:
    side, finished = n // strips, []
    for block in range(blocks):
        above: list[Any] = []
        for start in range(0, n, side):
            # Each earlier strip begins further left, so this strip's columns lie further into it.
            columns = (range(lo, lo + side) for lo in range(start, 0, -side))
            left = [matrices.part(each, 0, range(side), some, True) for each, some in zip(above, columns)]
            above.append(strip(block, range(start, start + side), range(start, n)))
            finished.append(matrices.join([*left, above[-1]], 2) if left else above[-1])
    return matrices.join(finished, 0).reshape([blocks, n, n])
