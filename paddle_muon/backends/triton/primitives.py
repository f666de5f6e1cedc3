"""The backend primitives that have a fused kernel, on the arrays of any framework. See `Backend` for each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.layout import BlockView
from ..base import TINY, Array, Backend, BlockOperands, Coefficient, is_per_block
from . import elementwise_kernels as kernels
from .framework import Framework
from .launch import RUN, Launcher, axis, interpreting, runs
from .products import Multiplier, Product
from .state_passes import StatePasses
from .tables import Table, Tables, distances

_SHORT_RUN = 256
_SHORTEST_SIDE = 256


class Primitives:
    """`plain` supplies the framework's own products, for the shapes where they are as fast.

    `every_shape` gives those to the kernels too, to test them.
    """

    def __init__(self, framework: Framework, plain: Backend, every_shape: bool = False) -> None:
        self._framework = framework
        self._plain = plain
        self._launch = Launcher(framework)
        self._multiply = Multiplier(self._launch)
        self._tables = Tables(framework)
        self.state = StatePasses(self._launch, self._tables)
        # The interpreter is there to test kernels, and CPUs may have no half-precision product.
        self._always = every_shape or interpreting()

    def _gains(self, x: Array) -> bool:
        """Depends on the block's shape alone, so that a block's result never depends on its batch."""
        if self._framework.dtype(x) == "float64":
            return False
        _, rows, cols = x.shape
        # Triton reads other sizes one element at a time, which costs all that symmetry saves.
        return self._always or (min(rows, cols) >= _SHORTEST_SIDE and rows % 16 == cols % 16 == 0)

    def gram(self, x: Array) -> Array:
        if not self._gains(x):
            return self._plain.gram(x)
        blocks, rows, cols = x.shape
        n, tall = min(rows, cols), rows > cols
        return self._multiply(Product(blocks, n, n, max(rows, cols), tall, not tall, mirror=True), x, x)

    def symmetric(self, a: Array, b: Array, alpha: float, c: Array, beta: float) -> Array:
        if not self._gains(a):
            return self._plain.symmetric(a, b, alpha, c, beta)
        blocks, n, _ = a.shape
        # B equals its transpose, whose tiles tensor cores read faster.
        return self._multiply(Product(blocks, n, n, n, transpose_b=True, mirror=True), a, b, alpha, c, beta)

    def apply(self, q: Array, x: Array, beta: float = 0.0) -> Array:
        # The kernel only saves the copy of X that baddbmm starts with, and in fp32 loses more than that.
        saves = beta and self._framework.dtype(x) != "float32"
        if not (self._gains(x) and (saves or self._always)):
            return self._plain.apply(q, x, beta)
        blocks, rows, cols = x.shape
        tall = rows > cols
        a, b = (x, q) if tall else (q, x)
        product = Product(blocks, rows, cols, min(rows, cols), transpose_b=tall)
        return self._multiply(product, a, b, 1.0, x if beta else None, beta)

    def add_identity(self, z: Array, value: float) -> Array:
        blocks, n, _ = z.shape
        out, pointer = self._framework.empty(z.shape, self._framework.dtype(z)), self._launch.pointer
        arguments = pointer(z.contiguous()), pointer(out), float(value), n, n * n, RUN
        self._launch(kernels.add_identity, blocks * runs(n * n), *arguments)
        return out

    def normalize(self, x: Array, dtype: str, norms: Any = None) -> Array:
        """`norms` is [blocks, any number] in float64, and each row adds up to its block's sum of squares."""
        x, blocks, pointer = x.contiguous(), x.shape[0], self._launch.pointer
        norms = self.squares(x) if norms is None else norms
        scales = self._framework.empty((blocks,), "float32")
        self._launch(kernels.inverse_norms, blocks, pointer(norms), pointer(scales), norms.shape[1], TINY, RUN)
        return self.scaled(x, scales, dtype)

    def squares(self, x: Array) -> Array:
        """For each block and each run of its elements, the sum of their squares in float64."""
        (blocks, rows, cols), pointer = x.shape, self._launch.pointer
        size = rows * cols
        sums = self._framework.empty((blocks, runs(size)), "float64")
        self._launch(kernels.measure, blocks * runs(size), pointer(x.contiguous()), pointer(sums), size, _run(size))
        return sums

    def scaled(self, x: Array, factors: Array, dtype: str) -> Array:
        (blocks, rows, cols), x = x.shape, x.contiguous()
        size, out = rows * cols, x if dtype == "float32" else self._framework.empty(x.shape, dtype)
        self._launch(
            kernels.rescale, blocks * runs(size), *map(self._launch.pointer, (x, factors, out)), size, _run(size)
        )
        return out

    def overlaps(self, x: Array, update: Array) -> tuple[Array, Array]:
        """For each block and each run of its elements, the inner product and the sum of the update's squares."""
        blocks, rows, cols = x.shape
        sums = [self._framework.empty((blocks, runs(rows * cols)), "float32") for _ in range(2)]
        pointers = map(self._launch.pointer, (x.contiguous(), update.contiguous(), *sums))
        self._launch(kernels.overlap, blocks * runs(rows * cols), *pointers, rows * cols, RUN)
        return sums[0], sums[1]

    def directions(
        self, parts: Sequence[BlockOperands], momentum: Coefficient, nesterov: bool, grad_scale: Any
    ) -> tuple[Array, Any, Array]:
        """The direction, and for each tile the sums of its squares and of the gradient's."""
        pointer = self._launch.pointer
        _, rows, cols = parts[0][1].shape
        blocks, tiles = sum(_tiling(view)[0] for _, view in parts), _tiling(parts[0][1])[1]
        u = self._framework.empty((blocks, rows, cols), "float32")
        squares, grad_squares = (self._framework.empty((blocks, tiles), "float64") for _ in range(2))
        first, scale_stride = 0, int(is_per_block(grad_scale))
        for (grad, moment), count, (offsets, step), layout in self._alike(parts, "grad", "moment1"):
            momenta, kept = self._coefficient(momentum, first)
            self._launch(
                kernels.advance,
                count * tiles,
                pointer(grad),
                pointer(moment),
                pointer(u, first * rows * cols),
                pointer(squares, first * tiles),
                pointer(grad_squares, first * tiles),
                pointer(grad_scale, first * scale_stride),
                momenta,
                kept,
                1.0 - kept,
                scale_stride,
                bool(nesterov),
                pointer(offsets),
                step,
                *layout,
            )
            first += count
        return u, squares, grad_squares

    def descend(self, parts: Sequence[BlockOperands], update: Array, keep: Coefficient, rate: Coefficient) -> None:
        pointer = self._launch.pointer
        update, first, tiles = update.contiguous(), 0, _tiling(parts[0][1])[1]
        for (weight, rounded), count, (offsets, step), layout in self._alike(parts, "weight", "rounded"):
            self._launch(
                kernels.descend,
                count * tiles,
                pointer(weight),
                pointer(rounded),
                pointer(update, first * update.shape[1] * update.shape[2]),
                *self._coefficient(keep, first),
                *self._coefficient(rate, first),
                pointer(offsets),
                step,
                *layout,
            )
            first += count

    def _alike(
        self, parts: Sequence[BlockOperands], *fields: str
    ) -> Iterator[tuple[Sequence[Array], int, Table, tuple[object, ...]]]:
        """Runs of parts that share a launch: the first one's arrays, the number of blocks, their table and layout."""
        rows = [(view, [getattr(operands, field) for field in fields]) for operands, view in parts]

        def kind(row: tuple[BlockView, list[Array]]) -> Any:
            return _tiling(row[0])[2], [None if array is None else array.dtype for array in row[1]]

        for (layout, _), alike in itertools.groupby(rows, kind):
            views, arrays = zip(*alike)
            columns = ([0] * len(views) if column[0] is None else distances(column) for column in zip(*arrays))
            starts = [[start + view.offset for start, view in zip(column, views)] for column in columns]
            table = self._tables.of(starts, [view.batch for view in views])
            yield arrays[0], sum(view.shape[0] for view in views), table, layout

    def _coefficient(self, value: Coefficient, first: int) -> tuple[Any, float]:
        """As the kernels take it: its values from block `first` on, or else None and the number."""
        return (self._launch.pointer(value, first), 0.0) if is_per_block(value) else (None, float(value))


def _run(size: int) -> int:
    """A shorter one for blocks that fit in it, of few lengths, since each is compiled anew."""
    return _SHORT_RUN if size <= _SHORT_RUN else RUN


@functools.lru_cache(maxsize=4096)
def _tiling(view: BlockView) -> tuple[int, int, tuple[object, ...]]:
    """A view's blocks, the tiles in each, and the kernels' ROWS, COLS, SHAPE and TILE."""
    blocks, rows, cols = view.shape
    width = min(128, 1 << (cols - 1).bit_length())
    height = min(RUN // width, 1 << (rows - 1).bit_length())
    layout = axis(view.rows), axis(view.cols), (rows, cols), (height, width)
    return blocks, -(-rows // height) * -(-cols // width), layout
