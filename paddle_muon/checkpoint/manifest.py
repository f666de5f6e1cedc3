"""A checkpoint's manifest: the JSON file whose replacement commits a save. docs/checkpoints.md has the format."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import reprlib
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from .._paddle.memory import numpy_dtype
from ..core import bounds
from ..params.forms import Split
from .folders import exists, refresh, sync
from .parts import FilePart, Stored, checksum

NAME = "manifest.json"
VERSION = 3
PARTS = re.compile(r"parts-[0-9a-f]{12}")
_FILE = re.compile(r"rank\d+-\d+\.safetensors")
_DTYPE = re.compile(r"[a-z]{3,8}[0-9]{0,3}")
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
    """With null in place of each of `arrays`."""
    arrays: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    counts: dict[str, int] | None = None
    """The updates made and the steps skipped. Format 1 lacks them."""
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    """From each further name of a tied weight, to the name that it is stored under."""
    ranks: int | None = None
    """How many saved it. Formats 1 and 2 lack this and the rest."""
    settings: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    frozen: list[str] = dataclasses.field(default_factory=list)
    """The frozen weights that have no state."""
    layouts: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Of the fused weights that have no state."""

    @property
    def weights(self) -> dict[str, Stored]:
        """The model's parameters and buffers, by name."""
        return {key.removeprefix("model/"): each for key, each in self.tensors.items() if key.startswith("model/")}

    def files_without_state(self) -> set[str]:
        """Those that the weights and `extra` lie in."""
        wanted = (each for key, each in self.tensors.items() if key.startswith(("model/", "extra/")))
        return {part.file for stored in wanted for part in stored.parts}


class DamagedError(ValueError):
    """A checkpoint is not as it was written."""


def _digest(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def write(root: Path, manifest: Manifest) -> None:
    body = dataclasses.asdict(manifest)
    draft = root / manifest.directory / NAME
    text = json.dumps({"format": _FORMAT, "version": VERSION, "crc32": _digest(body), "contents": body})
    way_out = "The earlier checkpoint stays. Put long lists in extra as NumPy arrays."
    bounds.require_within("Bytes in the manifest", len(text), bounds.MANIFEST_BYTES, way_out)
    draft.write_text(text)
    for path in (draft, draft.parent, root):
        sync(path)
    os.replace(draft, root / NAME)
    sync(root)


def remove_parts(root: Path, but: str | None) -> None:
    for old in root.iterdir():
        if PARTS.fullmatch(old.name) and old.name != but:
            shutil.rmtree(old, ignore_errors=True)


def remove_unused_parts(root: Path) -> None:
    """Those of saves that failed or were killed. They could fill the disk before any save succeeds."""
    try:
        remove_parts(root, but=read(root).directory)
    except FileNotFoundError:
        remove_parts(root, but=None)
    except ValueError:  # The manifest is damaged or newer, so it cannot say which are in use.
        pass


def read(root: Path) -> Manifest:
    path = root / NAME
    if not (exists(path) and path.is_file()):
        raise FileNotFoundError(f"{path} does not exist. Give the directory that save_checkpoint wrote.")
    way_out = "No save wrote that. Use an earlier checkpoint."
    bounds.require_within(f"Bytes in {path}", path.stat().st_size, bounds.MANIFEST_BYTES, way_out)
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


def damaged(path: Path, cause: object) -> DamagedError:
    detail = f"{type(cause).__name__}: {cause}" if isinstance(cause, (KeyError, TypeError, IndexError)) else cause
    return DamagedError(f"{path} is damaged ({detail}). Nothing was loaded. Use an earlier checkpoint.")


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _counts(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value <= bounds.COUNT for value in values):
        raise ValueError(f"{reprlib.repr(values)} are not counts from 0 to {bounds.COUNT:,}")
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
    if manifest.counts is not None:
        _counts([manifest.counts["step"], manifest.counts["skipped_steps"]])
    _counts([manifest.ranks or 0])
    _expect(all(len([*change]) == 2 for change in manifest.settings.values()), "a setting is not a pair")
    _expect({*manifest.frozen, *manifest.layouts.keys()} <= manifest.weights.keys(), "a frozen weight is missing")
    _expect(set(manifest.aliases.values()) <= manifest.weights.keys(), "an alias names no weight")
    _expect(all(f"extra/{n}" in manifest.tensors for n, _ in enumerate([*manifest.arrays])), "extra lacks an array")
    return manifest


def _parse_tensor(key: str, about: dict[str, Any], manifest: Manifest) -> Stored:
    _expect(
        len(about["shape"]) <= bounds.DIMENSIONS, f"{key} has more dimensions than the limit of {bounds.DIMENSIONS}"
    )
    shape, split = _counts(about["shape"]), None
    _counts([math.prod(shape)])
    if about["split"] is not None:
        axis, degree = _counts([about["split"]["axis"], about["split"]["degree"]])
        split = Split(axis, degree, _counts(about["split"]["segments"]))
        _expect(degree > 1 and sum(split.segments) == shape[axis], f"{key} has an impossible split")
    _expect(_DTYPE.fullmatch(about["dtype"]) and numpy_dtype(about["dtype"]).itemsize, f"{key} has no dtype")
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


def require_whole(manifest: Manifest) -> None:
    """Before a new manifest replaces a good one: does it have every element of every tensor?"""
    try:
        _parse(dataclasses.asdict(manifest))
    except ValueError as error:
        raise ValueError(f"The ranks' parts do not make one checkpoint: {error}. Do they hold one model?") from None


def require_present(root: Path, manifest: Manifest, names: Iterable[str]) -> None:
    refresh(root / manifest.directory)
    for name in names:
        path, size = root / manifest.directory / name, manifest.files[name]["bytes"]
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Every rank must see the whole directory.")
        if path.stat().st_size != size:
            raise damaged(path, f"it has {path.stat().st_size} bytes, not {size}")


def verify_files(
    root: Path, manifest: Manifest, names: Iterable[str], progress: Callable[[int], Any] = lambda _: None
) -> None:
    """Reads these files through. `progress` hears the bytes of each."""
    parts: dict[str, list[tuple[str, Stored, FilePart]]] = {name: [] for name in manifest.files}
    for key, stored in manifest.tensors.items():
        for part in stored.parts:
            parts[part.file].append((key, stored, part))
    for name in names:
        path, about = root / manifest.directory / name, manifest.files[name]
        if checksum(path) != about["crc32"]:
            raise damaged(path, "its checksum is wrong")
        try:
            with safe_open(path, "np") as file:
                for key, stored, part in parts[name]:
                    found = file.get_slice(part.name(key))
                    right_type = found[:1].dtype == numpy_dtype(stored.dtype)
                    _expect(
                        right_type and found.get_shape() == [part.stop - part.start],
                        f"{key} is not as listed",
                    )
        except Exception as error:  # safetensors has an error type of its own.
            raise damaged(path, error) from None
        progress(about["bytes"])
