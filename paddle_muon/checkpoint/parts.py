"""A checkpoint's tensors: written as flat stretches, and read back as any other stretches."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from safetensors import safe_open

from .. import internals
from ..internals import numpy_dtype
from ..params.forms import Split
from .tensor_file import Entry, type_code, write_tensors

_MOST_OPEN_FILES = 64
_ALIGNMENT = 16  # Bytes: the widest dtype's.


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


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class PartWriter:
    """Writes one rank's parts, starting a new file whenever `limit` bytes have gathered in memory.

    Given `buffers`, it holds the files in memory until `write_held`. It uses the arrays of `limit` bytes in that list,
    and adds to it, so that a later writer can use them again: new memory takes several times as long to fill.
    """

    def __init__(self, directory: Path, prefix: str, limit: int, buffers: list[np.ndarray] | None = None) -> None:
        self._directory, self._prefix, self._limit = directory, prefix, max(limit, _ALIGNMENT)
        self._hold, self._buffers = buffers is not None, [] if buffers is None else buffers
        self._waiting: dict[str, Entry] = {}
        self._held: dict[str, dict[str, Entry]] = {}
        self._used = 0
        self.tensors: dict[str, Stored] = {}
        self.files: dict[str, dict[str, int]] = {}
        """The length and checksum of each. Both are zero while it is held."""

    @property
    def _file(self) -> str:
        return f"{self._prefix}-{len(self.files)}.safetensors"

    def add(self, key: str, values: Tensor, start: int, shape: Sequence[int], split: Split | None, shard: int) -> None:
        stored = self.tensors.setdefault(key, Stored(internals.dtype_name(values.dtype), tuple(shape), split, []))
        try:
            type_code(stored.dtype)
        except TypeError as error:
            raise TypeError(
                f"Cannot save {key}: {error}. Cast it, or make it a buffer with persistable=False."
            ) from None
        dtype, lo = numpy_dtype(stored.dtype), 0
        while lo < values.shape[0]:
            if len(self._buffers) == len(self._held):
                self._buffers.append(np.empty(self._limit, np.uint8))
            hi = min(lo + (self._limit - self._used) // dtype.itemsize, values.shape[0])
            part = FilePart(self._file, shard if split else 0, start + lo, start + hi)
            array = np.frombuffer(self._buffers[len(self._held)], dtype, hi - lo, self._used)
            internals.transfer(internals.from_numpy(array), internals.span(values, lo, hi), blocking=True)
            self._waiting[part.name(key)] = Entry(dtype.name, array.shape, [array])
            stored.parts.append(part)
            self._used, lo = self._used + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT, hi
            if self._limit - self._used < _ALIGNMENT:
                self.end_file()

    def end_file(self) -> None:
        if self._waiting:
            name = self._file
            self._held[name], self.files[name] = self._waiting, {"bytes": 0, "crc32": 0}
            self._waiting, self._used = {}, 0
        if not self._hold:
            self.write_held()

    def write_held(self, after_each: Callable[[], None] = lambda: None) -> None:
        """It uses no part of Paddle, so any thread may call it."""
        for name in list(self._held):
            try:
                self.files[name] = write_tensors(self._directory / name, self._held.pop(name))
            except OSError as error:
                raise OSError(f"Cannot write {self._directory / name}: {error}") from None
            after_each()


def _stretches(shape: Sequence[int], split: Split | None, shard: int) -> Iterator[tuple[int, int, int]]:
    """Where a shard lies along its split axis: (index in the shard, index in the whole, length)."""
    local = 0
    for length in split.segments if split else ():
        yield local, local * split.degree + shard * length, length  # type: ignore[union-attr]
        local += length


class PartReader:
    """Keeps files open, since opening one reads its whole index. Their mapped pages count as resident memory
    though, so it closes them all once `limit` bytes have been read."""

    def __init__(self, directory: Path, tensors: dict[str, Stored], limit: int = 1 << 20) -> None:
        self._directory, self._tensors, self._limit = directory, tensors, limit
        self._files: dict[str, Any] = {}
        self._bytes = 0

    def __enter__(self) -> PartReader:
        return self

    def __exit__(self, *_: object) -> None:
        self._files, self._bytes = {}, 0

    def _read(self, key: str, shard: int, start: int, stop: int) -> np.ndarray:
        stored = self._tensors[key]
        out = np.empty(stop - start, numpy_dtype(stored.dtype))
        for part in stored.parts:
            lo, hi = max(start, part.start), min(stop, part.stop)
            if part.shard == shard and lo < hi:
                if self._bytes >= self._limit or len(self._files) >= _MOST_OPEN_FILES:
                    self.__exit__()
                if part.file not in self._files:
                    self._files[part.file] = safe_open(self._directory / part.file, "np")
                found = self._files[part.file].get_slice(part.name(key))
                out[lo - start : hi - start] = found[lo - part.start : hi - part.start]
                self._bytes += (hi - lo) * out.itemsize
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
        internals.write(target, paddle.to_tensor(values, place=paddle.CPUPlace()))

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
        # Within a single row, only the wanted stretch is read; otherwise whole rows are.
        left, right = (start - first * our_row, stop - first * our_row) if last - first == 1 else (0, our_row)
        rows = np.empty((last - first, right - left), numpy_dtype(stored.dtype))
        for source in range(theirs.degree):
            block = None
            for at, whole, length in _stretches(shape, ours, shard if split else 0):
                for their_at, their_whole, their_length in _stretches(stored.shape, theirs, source):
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
