"""Launches the kernels of `state_kernels.py`. Tensors of one size and dtype share a launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ...core.layout import BlockView
from ..base import TINY, Array
from . import state_kernels as kernels
from .launch import RUN, Launcher, axis, runs
from .tables import Table, Tables, distances


class StatePasses:
    def __init__(self, launch: Launcher, tables: Tables) -> None:
        self._launch = launch
        self._tables = tables

    def _alike(self, arrays: Sequence[Array], *, placed: bool) -> Iterator[tuple[Array, int, int, Table]]:
        """The first of each kind, their number, their size and their table. It may add where each starts among all."""
        kinds: dict[Hashable, list[tuple[Array, int]]] = {}
        sizes = [math.prod(array.shape) for array in arrays]
        for array, size, start in zip(arrays, sizes, itertools.accumulate(sizes, initial=0)):
            kinds.setdefault((size, array.dtype), []).append((array, start))
        for members in kinds.values():
            alike, starts = zip(*members)
            table = self._tables.of([distances(alike), *[starts] * placed])
            yield alike[0], len(alike), math.prod(alike[0].shape), table

    def _sums(self, kernel: Any, arrays: Sequence[Array], dtype: str, *, placed: bool) -> list[Array]:
        found, pointer = [], self._launch.pointer
        for first, count, size, (offsets, step) in self._alike(arrays, placed=placed):
            found.append(self._launch.framework.empty([count * runs(size)], dtype))
            self._launch(kernel, count * runs(size), *map(pointer, (first, found[-1], offsets)), step, size, RUN)
        return found

    def squares(self, arrays: Sequence[Array]) -> list[Array]:
        """Vectors of float64 that add up to the sum of their squares."""
        return self._sums(kernels.measure_many, arrays, "float64", placed=False)

    def checksums(self, arrays: Sequence[Array]) -> list[Array]:
        """Vectors of int64, whose sum does not depend on where the elements are cut into arrays."""
        return self._sums(kernels.checksum, arrays, "int64", placed=True)

    def scatter(self, vector: Array, targets: Sequence[Array]) -> None:
        """All have one dtype."""
        for first, count, size, (offsets, step) in self._alike(targets, placed=True):
            pointers = map(self._launch.pointer, (first, vector, offsets))
            self._launch(kernels.copy_many, count * runs(size), *pointers, step, size, RUN)

    def remainders(self, master: Array, weight: Array, remainder: Array, *, encode: bool) -> None:
        kernel, size = kernels.encode_remainders if encode else kernels.decode_remainders, master.shape[0]
        self._launch(kernel, runs(size), *map(self._launch.pointer, (master, weight, remainder)), size, RUN)

    def int8(
        self, values: Array, integers: Array, scales: Array, view: BlockView, length: int, slack: float | None
    ) -> None:
        """Encodes the chunks of `length` in that view, or with no `slack` decodes them."""
        pointer, total, (blocks, rows, cols) = self._launch.pointer, scales.shape[0], view.shape
        width = 1 << (length - 1).bit_length()
        height = RUN // width
        layout = axis(view.batch), axis(view.rows), axis(view.cols), (rows, cols, total // blocks, length)
        arguments = pointer(values, view.offset), pointer(integers, view.offset), pointer(scales), total, *layout
        if slack is None:
            self._launch(kernels.decode_int8, -(-total // height), *arguments, (height, width))
        else:
            self._launch(kernels.encode_int8, -(-total // height), *arguments, (height, width), TINY, slack)
