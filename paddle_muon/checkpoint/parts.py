"""A checkpoint's tensors: stored as flat parts, and read back as any other ranges."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory
from .._paddle.memory import numpy_dtype
from ..params.forms import Split
from .tensor_file import read_offsets


@dataclass(frozen=True)
class FilePart:
    """Elements `start` to `stop` of one tensor-parallel rank's shard of a tensor, flattened."""

    file: str
    shard: int
    start: int
    stop: int

    def name(self, key: str) -> str:
        return f"{key}[{self.start}:{self.stop}]"


@dataclass
class Stored:
    """A tensor in a checkpoint."""

    dtype: str
    shape: tuple[int, ...]
    """Of one shard."""
    split: Split | None
    parts: list[FilePart]

    @property
    def whole_shape(self) -> list[int]:
        return whole_shape(self.shape, self.split)

    @property
    def bytes(self) -> int:
        return math.prod(self.whole_shape) * numpy_dtype(self.dtype).itemsize


def whole_shape(shape: Sequence[int], split: Split | None) -> list[int]:
    return [size * (split.degree if split and axis == split.axis else 1) for axis, size in enumerate(shape)]


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            value = zlib.crc32(chunk, value)
    return value


def _ranges(shape: Sequence[int], split: Split | None, shard: int) -> Iterator[tuple[int, int, int]]:
    """Where a shard lies along its split axis: (index in the shard, index in the whole, length)."""
    local = 0
    for length in split.segments if split else ():
        yield local, local * split.degree + shard * length, length  # type: ignore[union-attr]
        local += length


class PartReader:
    def __init__(self, directory: Path, tensors: dict[str, Stored]) -> None:
        self._directory, self._tensors = directory, tensors
        self._offsets = functools.cache(lambda file: read_offsets(directory / file))

    def _read(self, key: str, shard: int, start: int, stop: int) -> np.ndarray:
        stored = self._tensors[key]
        out = np.empty(stop - start, numpy_dtype(stored.dtype))
        for part in stored.parts:
            lo, hi = max(start, part.start), min(stop, part.stop)
            if part.shard == shard and lo < hi:
                target = out[lo - start : hi - start].view(np.uint8)
                with (self._directory / part.file).open("rb") as file:
                    file.seek(self._offsets(part.file)[part.name(key)] + (lo - part.start) * out.itemsize)
                    if file.readinto(target.data) < len(target):
                        raise OSError(f"{self._directory / part.file} ends early. Has it changed since it was checked?")
        return out

    def read(
        self, key: str, start: int, stop: int, shape: Sequence[int], split: Split | None = None, shard: int = 0
    ) -> np.ndarray:
        """Some elements of a shard of this shape, flattened, however the saved ranks shared the tensor."""
        theirs = self._tensors[key].split
        # At one degree each rank had the shard that it has now, even if only one side knows the weight's fused parts.
        if (theirs and theirs.degree) == (split and split.degree):
            return self._read(key, shard if split else 0, start, stop)
        return self._reshard(key, start, stop, shape, split, shard)

    def fill(self, key: str, target: Tensor, start: int, shape: Sequence[int], split: Split | None, shard: int) -> None:
        values = self.read(key, start, start + target.shape[0], shape, split, shard)
        memory.write(target, paddle.to_tensor(values, place=paddle.CPUPlace()))

    def _reshard(
        self, key: str, start: int, stop: int, shape: Sequence[int], split: Split | None, shard: int
    ) -> np.ndarray:
        stored = self._tensors[key]
        axis = (split or stored.split).axis  # type: ignore[union-attr]
        ours = split or Split(axis, 1, (shape[axis],))
        theirs = stored.split or Split(axis, 1, (stored.shape[axis],))
        inner = math.prod(shape[axis + 1 :])
        our_row, their_row = shape[axis] * inner, stored.shape[axis] * inner
        first, last = start // our_row, -(-stop // our_row)
        # Within a single row, only the wanted range is read; otherwise whole rows are.
        left, right = (start - first * our_row, stop - first * our_row) if last - first == 1 else (0, our_row)
        rows = np.empty((last - first, right - left), numpy_dtype(stored.dtype))
        for source in range(theirs.degree):
            block = None
            for at, whole, length in _ranges(shape, ours, shard if split else 0):
                for their_at, their_whole, their_length in _ranges(stored.shape, theirs, source):
                    lo = max(left, (at + max(whole, their_whole) - whole) * inner)
                    hi = min(right, (at + min(whole + length, their_whole + their_length) - whole) * inner)
                    shift = (whole - at + their_at - their_whole) * inner
                    if lo < hi and len(rows) == 1:
                        base = first * their_row + shift
                        rows[0, lo - left : hi - left] = self._read(key, source, base + lo, base + hi)
                    elif lo < hi:
                        if block is None:
                            block = self._read(key, source, first * their_row, last * their_row).reshape(len(rows), -1)
                        rows[:, lo:hi] = block[:, lo + shift : hi + shift]
        skipped = start - first * our_row - left
        return rows.reshape(-1)[skipped : skipped + stop - start]
