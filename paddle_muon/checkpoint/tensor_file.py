"""Writes a safetensors file a chunk at a time, and finds the tensors in one.

The library's own writer needs every tensor in memory at once, and has no bf16 for NumPy. Its reader maps the file, so
all that was read counts as resident memory.
"""

from __future__ import annotations

import functools
import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from .._paddle.memory import numpy_dtype

_SYNC_BYTES = 256 << 20  # One sync of a whole large file could take so long that other ranks gave the save up.


class Entry(NamedTuple):
    dtype: str
    shape: Sequence[int]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


@functools.cache
def type_code(dtype: str) -> str:
    """The format's name for a dtype. Asking the library shows that it can read the file back."""
    try:
        sample = safetensors.numpy.save({"x": np.zeros(1, numpy_dtype(dtype))})
    except Exception:  # safetensors has an error type of its own.
        raise TypeError(f"safetensors {safetensors.__version__} cannot hold {dtype}") from None
    header = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])
    return "BF16" if dtype == "bfloat16" else header["x"]["dtype"]


def widest_first(dtypes: Mapping[str, str]) -> list[str]:
    """The order of these names in which each tensor starts on a multiple of its width."""
    return sorted(dtypes, key=lambda name: -numpy_dtype(dtypes[name]).itemsize)


def write_tensors(path: Path, entries: Mapping[str, Entry], chunks: Iterable[np.ndarray]) -> dict[str, int]:
    """Returns the file's length and checksum, once it is on the disk. Other threads run while it writes.

    `chunks` are contiguous vectors that hold the entries' elements, in order. Each is written before the next is taken.
    """
    header, end = {}, 0
    for name, entry in entries.items():
        offsets = [end, end + entry.bytes]
        header[name] = {"dtype": type_code(entry.dtype), "shape": list(entry.shape), "data_offsets": offsets}
        end += entry.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    checksum = zlib.crc32(head)
    with path.open("wb") as file:
        unsynced = file.write(head)
        for chunk in chunks:
            unsynced += file.write(chunk.data)
            checksum = zlib.crc32(chunk.data, checksum)
            if unsynced >= _SYNC_BYTES:
                os.fsync(file.fileno())
                unsynced = 0
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(head) + end, "crc32": checksum}


def read_offsets(path: Path) -> dict[str, int]:
    """The byte at which each tensor starts, in a file that was verified."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {name: 8 + length + about["data_offsets"][0] for name, about in header.items() if name != "__metadata__"}
