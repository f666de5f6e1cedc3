"""A checkpoint's `extra`: JSON in the manifest, with its arrays, tensors and generator states beside the weights."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from . import manifest as manifests
from .manifest import Manifest
from .parts import PartReader

Arrays = list[tuple[dict[str, Any], np.ndarray]]
"""Each with its `kind` and its `place`, which is the keys and indices that lead to it; and its bytes."""


def plain(value: Any, what: str, arrays: Arrays | None = None, place: tuple[Any, ...] = ()) -> Any:
    """`value` as JSON will give it back. Refuses what JSON would lose or change, unless `arrays` can take it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item, f"{what}[{i}]", arrays, (*place, i)) for i, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(item, f"{what}[{key!r}]", arrays, (*place, key)) for key, item in value.items()}
    if arrays is not None and (encoded := _encode(value)):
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


def _decode(kind: str, data: bytes) -> Any:
    if kind == "generator":
        state = kernels.GeneratorState.__new__(kernels.GeneratorState)
        state.__setstate__(tuple(json.loads(data)))
        return state
    convert = {"array": np.asarray, "tensor": paddle.to_tensor}[kind]
    return convert(np.load(io.BytesIO(data), allow_pickle=False))


def read(root: Path, manifest: Manifest, reader: PartReader) -> Any:
    """Puts the arrays back in `manifest.extra`, and returns it."""
    top = [manifest.extra]
    try:
        for number, about in enumerate(manifest.arrays):
            shape = manifest.tensors[f"extra/{number}"].shape
            holder, last = top, 0
            for key in about["place"]:
                holder, last = holder[last], key
            holder[last] = _decode(about["kind"], reader.read(f"extra/{number}", 0, shape[0], shape).tobytes())
    except (KeyError, TypeError, IndexError) as error:
        raise manifests.damaged(root / manifests.NAME, error) from None
    return top[0]
