"""Writes one rank's share of a checkpoint. Each file is large, since a shared file system is slow to make many."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from paddle import Tensor

from .._paddle import memory
from .._paddle.memory import numpy_dtype
from ..params.forms import Split
from .parts import FilePart, Stored
from .tensor_file import Entry, type_code, write_tensors

_ALIGNMENT = 16  # Bytes: the widest dtype's.


@dataclass(frozen=True)
class Share:
    """Elements `start` to `stop` of a flattened tensor, of which this rank has the tensor-parallel shard `shard`."""

    key: str
    dtype: str
    shape: Sequence[int]
    start: int
    stop: int
    split: Split | None = None
    shard: int = 0

    def __post_init__(self) -> None:
        try:
            type_code(self.dtype)
        except TypeError as error:
            raise TypeError(
                f"Cannot save {self.key}: {error}. Cast it, or make it a buffer with persistable=False."
            ) from None


class PartWriter:
    """Takes tensors to their file through a buffer of `buffer_bytes` in host memory.

    Given `buffers`, it holds the files in memory until `write_held`. It uses the arrays in that list, and adds to it,
    so that a later writer can use them again: new memory takes several times as long to fill.
    """

    def __init__(
        self, directory: Path, prefix: str, buffer_bytes: int, buffers: list[np.ndarray] | None = None
    ) -> None:
        self._directory, self._prefix = directory, prefix
        self._buffer_bytes = max(buffer_bytes, _ALIGNMENT)
        self._hold = buffers is not None
        self._buffers = [] if buffers is None else buffers
        self._current = self._used = 0
        self._held: dict[str, tuple[dict[str, Entry], list[np.ndarray]]] = {}
        self.tensors: dict[str, Stored] = {}
        self.files: dict[str, dict[str, int]] = {}
        """The length and checksum of each. Both are zero while it is held."""

    def add_file(self, shares: Sequence[Share], values: Iterable[Tensor]) -> None:
        """`values` gives a vector for each share in turn. Each need be valid only until the next is taken."""
        name = f"{self._prefix}-{len(self.files)}.safetensors"
        entries = dict(self._add_part(share, name) for share in shares)
        if not entries:
            return
        chunks = (chunk for vector in values for chunk in self._copy_to_host(vector))
        if self._hold:
            self._held[name] = entries, list(chunks)
            self.files[name] = {"bytes": 0, "crc32": 0}
        else:
            self._write(name, entries, chunks)

    def write_held(self, progress: Callable[[], None]) -> None:
        """It calls `progress` after each buffer. It uses no part of Paddle, so any thread may call it."""

        def reported(chunks: list[np.ndarray]) -> Iterator[np.ndarray]:
            for chunk, following in zip(chunks, [*chunks[1:], None]):
                yield chunk
                if following is None or following.base is not chunk.base:
                    progress()

        for name in list(self._held):
            entries, chunks = self._held.pop(name)
            self._write(name, entries, reported(chunks))

    def _add_part(self, share: Share, file: str) -> tuple[str, Entry]:
        part = FilePart(file, share.shard if share.split else 0, share.start, share.stop)
        self.tensors.setdefault(share.key, Stored(share.dtype, tuple(share.shape), share.split, [])).parts.append(part)
        return part.name(share.key), Entry(numpy_dtype(share.dtype).name, [share.stop - share.start])

    def _copy_to_host(self, vector: Tensor) -> Iterator[np.ndarray]:
        dtype, start = numpy_dtype(memory.dtype_name(vector.dtype)), 0
        while start < vector.shape[0]:
            chunk = self._room(dtype, vector.shape[0] - start)
            source = memory.span(vector, start, start + len(chunk))
            memory.transfer(memory.from_numpy(chunk), source, blocking=True)
            yield chunk
            start += len(chunk)

    def _room(self, dtype: np.dtype, wanted: int) -> np.ndarray:
        """For at most so many elements."""
        if not self._hold:
            self._used = 0
        elif self._buffer_bytes - self._used < _ALIGNMENT:
            self._current, self._used = self._current + 1, 0
        if self._current == len(self._buffers):
            self._buffers.append(np.empty(self._buffer_bytes, np.uint8))
        count = min(wanted, (self._buffer_bytes - self._used) // dtype.itemsize)
        chunk = np.frombuffer(self._buffers[self._current], dtype, count, self._used)
        self._used += -(-chunk.nbytes // _ALIGNMENT) * _ALIGNMENT
        return chunk

    def _write(self, name: str, entries: dict[str, Entry], chunks: Iterable[np.ndarray]) -> None:
        try:
            self.files[name] = write_tensors(self._directory / name, entries, chunks)
        except OSError as error:
            raise OSError(f"Cannot write {self._directory / name}: {error}") from None
