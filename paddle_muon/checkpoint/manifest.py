"""A checkpoint's manifest: the JSON file whose replacement commits a save. docs/checkpoints.md has the format."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from ..params.forms import Split
from .parts import STORED_AS, FilePart, Stored, checksum, sync

NAME = "manifest.json"
VERSION = 1
PARTS = re.compile(r"parts-[0-9a-f]{12}")
_FILE = re.compile(r"rank\d+-\d+\.safetensors")
_FORMAT = "paddle_muon checkpoint"


@dataclasses.dataclass
class Manifest:
    directory: str
    """The folder, beside the manifest, that holds the files."""
    files: dict[str, dict[str, int]]
    tensors: dict[str, Stored]
    parameters: dict[str, dict[str, Any]]
    scheduler: dict[str, Any] | None
    extra: Any


def plain(value: Any, what: str) -> Any:
    """`value` as JSON will give it back. Refuses what JSON would lose or change."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, bool, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item, f"{what}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(item, f"{what}[{key!r}]") for key, item in value.items()}
    found = "a dict with keys that are not strings" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise TypeError(f"{what} is {found}. A checkpoint holds numbers, strings, lists and dicts: use .tolist() or str().")


def _digest(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def write(root: Path, manifest: Manifest) -> None:
    body = dataclasses.asdict(manifest)
    draft = root / manifest.directory / NAME
    draft.write_text(json.dumps({"format": _FORMAT, "version": VERSION, "crc32": _digest(body), "contents": body}))
    for path in (draft, draft.parent, root):
        sync(path)
    os.replace(draft, root / NAME)
    sync(root)


def read(root: Path) -> Manifest:
    path = root / NAME
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Give the directory that save_checkpoint wrote.")
    try:
        document = json.loads(path.read_bytes())
        _expect(document["format"] == _FORMAT and type(document["version"]) is int, "it is not of this format")
        _expect(document["version"] >= 1, "its version is not positive")
        if document["version"] <= VERSION:
            _expect(_digest(document["contents"]) == document["crc32"], "its checksum is wrong")
            return _parse(document["contents"])
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise damaged(path, error) from None
    raise ValueError(
        f"{path} has format version {document['version']}; this paddle_muon reads up to {VERSION}. Upgrade it."
    )


def damaged(path: Path, cause: object) -> ValueError:
    detail = f"{type(cause).__name__}: {cause}" if isinstance(cause, (KeyError, TypeError, IndexError)) else cause
    return ValueError(f"{path} is damaged ({detail}). Nothing was loaded. Use an earlier checkpoint.")


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _counts(values: Any) -> tuple[int, ...]:
    _expect(all(type(value) is int and value >= 0 for value in values), f"{values!r} are not counts")
    return tuple(values)


def _parse(body: dict[str, Any]) -> Manifest:
    manifest = Manifest(**body)
    _expect(PARTS.fullmatch(manifest.directory), f"{manifest.directory!r} is not a folder of this checkpoint")
    for name, about in manifest.files.items():
        _expect(_FILE.fullmatch(name), f"{name!r} is not a file of this checkpoint")
        _counts([about["bytes"], about["crc32"]])
    manifest.tensors = {key: _parse_tensor(key, about, manifest) for key, about in body["tensors"].items()}
    for name, saved in manifest.parameters.items():
        _expect(len(saved["powers"]) == 2 and all(0 <= power < 1 for power in saved["powers"]), f"{name}'s powers")
    _expect(manifest.scheduler is None or isinstance(manifest.scheduler, dict), "the scheduler is not a dict")
    return manifest


def _parse_tensor(key: str, about: dict[str, Any], manifest: Manifest) -> Stored:
    shape, split = _counts(about["shape"]), None
    if about["split"] is not None:
        axis, degree = _counts([about["split"]["axis"], about["split"]["degree"]])
        split = Split(axis, degree, _counts(about["split"]["segments"]))
        _expect(degree > 1 and sum(split.segments) == shape[axis], f"{key} has an impossible split")
    _expect(isinstance(about["dtype"], str), f"{key} has no dtype")
    stored = Stored(about["dtype"], shape, split, [FilePart(**part) for part in about["parts"]])
    reached: dict[int, int] = {}
    for part in sorted(stored.parts, key=lambda part: _counts([part.shard, part.start, part.stop])):
        _expect(part.file in manifest.files, f"{key} lies in the unlisted file {part.file!r}")
        _expect(part.start == reached.get(part.shard, 0) < part.stop, f"{key} has a gap at element {part.start}")
        reached[part.shard] = part.stop
    size, shards = math.prod(shape), split.degree if split else 1
    whole = len(reached) == shards and all(reached.get(shard) == size for shard in range(shards))
    _expect(whole or not (size or reached), f"{key} is not whole")
    return stored


def require_loadable(root: Path, manifest: Manifest) -> None:
    """Before a new manifest replaces a good one: is every tensor whole, and every rank's file in sight?"""
    try:
        _parse(dataclasses.asdict(manifest))
    except ValueError as error:
        raise ValueError(f"The ranks' parts do not make one checkpoint: {error}. Do they hold one model?") from None
    verify_files(root, manifest, -1, 1)


def verify_files(root: Path, manifest: Manifest, rank: int, ranks: int) -> None:
    """Every rank must see every file; each reads its share of them through."""
    parts: dict[str, list[tuple[str, Stored, FilePart]]] = {name: [] for name in manifest.files}
    for key, stored in manifest.tensors.items():
        for part in stored.parts:
            parts[part.file].append((key, stored, part))
    for number, (name, about) in enumerate(manifest.files.items()):
        path = root / manifest.directory / name
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Every rank must see the whole directory.")
        if path.stat().st_size != about["bytes"]:
            raise damaged(path, f"it has {path.stat().st_size} bytes, not {about['bytes']}")
        if number % ranks != rank:
            continue
        if checksum(path) != about["crc32"]:
            raise damaged(path, "its checksum is wrong")
        try:
            with safe_open(path, "np") as file:
                for key, stored, part in parts[name]:
                    found = file.get_slice(part.name(key))
                    right_type = found[:1].dtype == STORED_AS.get(stored.dtype, stored.dtype)
                    _expect(
                        right_type and found.get_shape() == [part.stop - part.start],
                        f"{key} is not as listed",
                    )
        except Exception as error:  # safetensors has an error type of its own.
            raise damaged(path, error) from None
