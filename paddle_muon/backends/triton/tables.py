"""Lets one launch reach many tensors: it takes the first one's pointer, and a table of offsets from there."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.layout import Dims, block_offsets
from ..base import Array
from .framework import Framework

_ALIGNMENT = 16  # Elements. If the compiler knows that offsets are multiples of this, it loads 16 bytes at a time.


class Table(NamedTuple):
    offsets: Array
    """With a row for each block, in multiples of `step` elements."""
    step: int


class Tables:
    """Offsets stay the same from step to step unless tensors move, so a table is uploaded once."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._upload = functools.lru_cache(maxsize=4096)(self._make)

    def of(self, starts: Sequence[Sequence[int]], batches: Sequence[Dims] = ()) -> Table:
        """`starts` has a column of offsets for each pointer. With `batches`, each entry stands for several blocks."""
        return self._upload(tuple(map(tuple, starts)), tuple(batches))

    def _make(self, starts: tuple[tuple[int, ...], ...], batches: tuple[Dims, ...]) -> Table:
        rows = np.array(starts, np.int64).T
        if batches:
            rows = np.concatenate([row + block_offsets(dims)[:, None] for row, dims in zip(rows, batches)])
        step = 1 if (rows % _ALIGNMENT).any() else _ALIGNMENT
        return Table(self._framework.integers((rows // step).ravel()), step)


def distances(arrays: Sequence[Array]) -> list[int]:
    """In elements, from the first of these arrays of one dtype."""
    first, size = arrays[0].data_ptr(), arrays[0].element_size()
    return [(array.data_ptr() - first) // size for array in arrays]
