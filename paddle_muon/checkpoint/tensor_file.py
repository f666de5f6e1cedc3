"""Writes a safetensors file a chunk at a time.

The library's own writer needs every tensor in memory at once, and has no bf16 for NumPy.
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

from ..internals import numpy_dtype


class Entry(NamedTuple):
    dtype: str
    shape: Sequence[int]
    chunks: Iterable[np.ndarray]
    """Its elements in order, as contiguous vectors."""


@functools.cache
def type_code(dtype: str) -> str:
    """The format's name for a dtype. Asking the library shows that it can read the file back."""
    try:
        sample = safetensors.numpy.save({"x": np.zeros(1, numpy_dtype(dtype))})
    except Exception:  # safetensors has an error type of its own.
        raise TypeError(f"safetensors {safetensors.__version__} cannot hold {dtype}") from None
    header = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])
    return "BF16" if dtype == "bfloat16" else header["x"]["dtype"]


def write_tensors(path: Path, entries: Mapping[str, Entry]) -> dict[str, int]:
    """Returns the file's length and checksum, once it is on the disk. Other threads run while it writes."""
    # The widest first, so that each starts on a multiple of its width.
    names = sorted(entries, key=lambda name: -numpy_dtype(entries[name].dtype).itemsize)
    header, end = {}, 0
    for name in names:
        dtype, shape, _ = entries[name]
        start, end = end, end + math.prod(shape) * numpy_dtype(dtype).itemsize
        header[name] = {"dtype": type_code(dtype), "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    checksum = zlib.crc32(head)
    with path.open("wb") as file:
        file.write(head)
        for name in names:
            for chunk in entries[name].chunks:
                file.write(chunk.data)
                checksum = zlib.crc32(chunk.data, checksum)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(head) + end, "crc32": checksum}
