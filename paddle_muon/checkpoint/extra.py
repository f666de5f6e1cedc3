"""A checkpoint's `extra`: JSON in the manifest, with its arrays, tensors and generator states beside the weights.

The manifest has the first rank's. Another rank's, if it differs, lies in that rank's file, JSON and all.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..core import bounds
from ..core.notices import warn
from . import manifest as manifests
from .manifest import Manifest
from .parts import PartReader

Arrays = list[tuple[dict[str, Any], np.ndarray]]
"""Each with its `kind` and its `place`, which is the keys and indices that lead to it; and its bytes."""


def plain(value: Any, what: str, arrays: Arrays | None = None, place: tuple[Any, ...] = ()) -> Any:
    """`value` as JSON will give it back. Refuses what JSON would lose or change, unless `arrays` can take it."""
    if len(place) > bounds.EXTRA_DEPTH:
        raise ValueError(
            f"{what[:80]}... is nested deeper than the limit of {bounds.EXTRA_DEPTH}. Does it hold itself?"
        )
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item, f"{what}[{i}]", arrays, (*place, i)) for i, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(item, f"{what}[{key!r}]", arrays, (*place, key)) for key, item in value.items()}
    if arrays is not None and (encoded := _encode(value)):
        try:
            _decode(*encoded, place=paddle.CPUPlace())
        except ValueError as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"{what} could not be read back ({cause}). Save its fields as plain arrays.") from None
        arrays.append(({"kind": encoded[0], "place": list(place)}, np.frombuffer(bytearray(encoded[1]), np.uint8)))
        return None
    found = "a dict with keys that are not strings" if isinstance(value, dict) else f"a {type(value).__name__}"
    found += " of objects" * (type(value) is np.ndarray and value.dtype.hasobject)
    found += f" of {memory.dtype_name(value.dtype)}" if isinstance(value, Tensor) else ""
    others = "" if arrays is None else "NumPy arrays, tensors, Paddle's generator states, "
    raise TypeError(f"{what} is {found}. It may hold numbers, strings, {others}lists and dicts: convert it to those.")


def _encode(value: Any) -> tuple[str, bytes] | None:
    if isinstance(value, kernels.GeneratorState):
        return "generator", json.dumps(value.__getstate__()).encode()
    if isinstance(value, Tensor) and "float8" not in str(value.dtype).lower():  # NumPy would make it int8.
        kind, value = "tensor", memory.flat(value).clone().numpy().reshape(value.shape)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
        kind = "array"
    else:
        return None
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return kind, file.getvalue()


def _decode(kind: str, data: bytes, place: Any = None) -> Any:
    if kind == "generator":
        state = kernels.GeneratorState.__new__(kernels.GeneratorState)
        state.__setstate__(tuple(json.loads(data)))
        return state
    convert: Any = {"array": np.asarray, "tensor": functools.partial(paddle.to_tensor, place=place)}[kind]
    return convert(np.load(io.BytesIO(data), allow_pickle=False, max_header_size=bounds.ARRAY_HEADER_BYTES))


class Packed:
    """One rank's `extra`, ready to be written."""

    def __init__(self, extra: Any) -> None:
        self._arrays: Arrays = []
        self.value = plain(extra, "extra", self._arrays)
        self.places = [place for place, _ in self._arrays]
        self._text = json.dumps({"extra": self.value, "arrays": self.places}).encode()
        digest = hashlib.sha256(self._text)
        for _, data in self._arrays:
            digest.update(data.data)
        self.digest = None if extra is None else digest.hexdigest()

    def tensors(self, rank: int, firsts_digest: str | None) -> dict[str, np.ndarray]:
        """The bytes that this rank writes, by key."""
        if rank and self.digest in (None, firsts_digest):
            return {}
        found = {f"{_prefix(rank)}/{number}": data for number, (_, data) in enumerate(self._arrays)}
        return found | ({_prefix(rank): np.frombuffer(bytearray(self._text), np.uint8)} if rank else {})


def _prefix(rank: int) -> str:
    return f"extra/rank{rank}" if rank else "extra"


def read(root: Path, manifest: Manifest, reader: PartReader) -> Any:
    """This rank's own if there are as many ranks as saved it, and otherwise the first rank's."""

    def data_of(key: str) -> bytes:
        shape = manifest.tensors[key].shape
        return reader.read(key, 0, shape[0], shape).tobytes()

    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    if ranks != manifest.ranks and ranks > 1 and any(key.startswith("extra/rank") for key in manifest.tensors):
        warn(f"{root} has an extra for each of {manifest.ranks} ranks. These {ranks} all get the first rank's.")
    if ranks != manifest.ranks or _prefix(rank) not in manifest.tensors:
        rank = 0
    try:
        own = json.loads(data_of(_prefix(rank))) if rank else {"extra": manifest.extra, "arrays": manifest.arrays}
        top = [own["extra"]]
        for number, about in enumerate(own["arrays"]):
            holder, last = top, 0
            for key in about["place"]:
                holder, last = holder[last], key
            holder[last] = _decode(about["kind"], data_of(f"{_prefix(rank)}/{number}"))
    except (KeyError, TypeError, IndexError, ValueError, MemoryError, OverflowError, RecursionError) as error:
        raise manifests.damaged(root / manifests.NAME, f"extra: {str(error).splitlines()[:1]}") from None
    return top[0]
