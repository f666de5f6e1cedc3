"""A checkpoint's tensors: written as flat stretches, and read back as any other stretches."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from safetensors import safe_open
from safetensors.numpy import save_file

from .. import internals
from ..params.forms import Split

_MOST_OPEN_FILES = 64
STORED_AS = {"bfloat16": "uint16"}
"""NumPy has no bfloat16, so its bits are stored as integers."""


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
    """Writes one rank's parts, starting a new file whenever `limit` bytes have gathered in memory."""

    def __init__(self, directory: Path, prefix: str, limit: int) -> None:
        self._directory, self._prefix, self._limit = directory, prefix, limit
        self._waiting: dict[str, np.ndarray] = {}
        self._bytes = 0
        self.tensors: dict[str, Stored] = {}
        self.files: dict[str, dict[str, int]] = {}

    @property
    def _file(self) -> str:
        return f"{self._prefix}-{len(self.files)}.safetensors"

    def add(self, key: str, values: Tensor, start: int, shape: Sequence[int], split: Split | None, shard: int) -> None:
        stored = self.tensors.setdefault(key, Stored(internals.dtype_name(values.dtype), tuple(shape), split, []))
        step = max(1, self._limit // values.element_size())
        for lo in range(0, values.shape[0], step):
            hi = min(lo + step, values.shape[0])
            part = FilePart(self._file, shard if split else 0, start + lo, start + hi)
            # On a view, numpy() would copy and keep the whole allocation.
            array = self._waiting[part.name(key)] = internals.span(values, lo, hi).clone().numpy()
            stored.parts.append(part)
            self._bytes += array.nbytes
            if self._bytes >= self._limit:
                self.flush()

    def flush(self) -> None:
        if self._waiting:
            path = self._directory / self._file
            try:
                save_file(self._waiting, path)
            except Exception as error:  # safetensors has an error type of its own for a full disk.
                raise OSError(f"Cannot write {path}: {error}") from None
            path.chmod(self._directory.stat().st_mode & 0o666)  # safetensors ignores the umask.
            sync(path)
            self.files[path.name] = {"bytes": path.stat().st_size, "crc32": checksum(path)}
            self._waiting, self._bytes = {}, 0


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

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._files, self._bytes = {}, 0

    def _read(self, key: str, shard: int, start: int, stop: int) -> np.ndarray:
        stored = self._tensors[key]
        out = np.empty(stop - start, STORED_AS.get(stored.dtype, stored.dtype))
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

    def fill(self, key: str, target: Tensor, start: int, shape: Sequence[int], split: Split | None, shard: int) -> None:
        """Reads elements `start` onwards of this rank's shard, however the saved ranks shared the tensor."""
        stored, stop = self._tensors[key], start + target.shape[0]
        if stored.split == split:
            values = self._read(key, shard if split else 0, start, stop)
        else:
            values = self._reshard(key, start, stop, shape, split, shard)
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
        rows = np.empty((last - first, right - left), STORED_AS.get(stored.dtype, stored.dtype))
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
