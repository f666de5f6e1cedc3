"""python -m paddle_muon export DIR OUT.safetensors"""

from __future__ import annotations

import math
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..checkpoint import manifest as manifests
from ..checkpoint.folders import require_rename
from ..checkpoint.manifest import Manifest
from ..checkpoint.parts import PartReader
from ..checkpoint.state_dict import some
from ..checkpoint.tensor_file import Entry, widest_first, write_tensors
from ..params.discovery import looks_fused
from .progress import bar, size, verify

_CHUNK = 1 << 21  # Elements.


def export(root: Path, output: Path) -> None:
    """Writes a checkpoint's whole weights to one safetensors file, under their structured names."""
    manifest = manifests.read(root)
    _require_usable(root, manifest, output)
    verify(root, manifest, manifest.files_without_state())
    weights = manifest.weights
    sources = {name: name for name in weights} | manifest.aliases
    total = sum(weights[name].bytes for name in sources.values())
    draft = output.with_name(f".{secrets.token_hex(6)}.partial")
    reader = PartReader(root / manifest.directory, manifest.tensors)
    names = widest_first({name: weights[source].dtype for name, source in sources.items()})
    entries = {name: Entry(weights[sources[name]].dtype, weights[sources[name]].whole_shape) for name in names}
    with bar("Writing", total) as progress:

        def chunks(name: str) -> Iterator[np.ndarray]:
            shape = weights[name].whole_shape
            for start in range(0, math.prod(shape), _CHUNK):
                chunk = reader.read(f"model/{name}", start, min(start + _CHUNK, math.prod(shape)), shape)
                yield chunk
                progress.update(chunk.nbytes)

        try:
            write_tensors(draft, entries, (chunk for name in names for chunk in chunks(sources[name])))
            os.replace(draft, output)
        except OSError as error:
            raise OSError(f"Cannot write {output}: {error}") from None
        finally:
            draft.unlink(missing_ok=True)
    for note in _notes(manifest):
        print(f"Note: {note}", file=sys.stderr)
    print(f"Wrote {len(entries)} tensors, {size(total)}, to {output}")


def _require_usable(root: Path, manifest: Manifest, output: Path) -> None:
    if "__metadata__" in manifest.weights.keys() | manifest.aliases.keys():
        raise ValueError("safetensors reserves the name __metadata__, which a weight has. Rename it, and save again.")
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a directory. Name a file, such as {output / 'model.safetensors'}.")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"The directory {output.parent} does not exist. Make it first.")
    place = output.parent.resolve()
    if place == (root / manifest.directory).resolve() or place / output.name == root.resolve() / manifests.NAME:
        raise ValueError(f"{output} would be one of the checkpoint's own files. Choose another path.")
    require_rename(output.parent, inside=output.parent)


def _notes(manifest: Manifest) -> Iterator[str]:
    weights = manifest.weights
    if numbered := [name for name in weights if "#" in name]:
        yield f"ranks held different tensors under one name, such as experts. Each keeps its number: {some(numbered)}."
    described = manifest.parameters.keys() | manifest.layouts.keys()
    plain = (name for name, stored in weights.items() if stored.split and len(stored.split.segments) == 1)
    if unknown := [
        name for name in plain if name not in described and len(weights[name].shape) > 1 and looks_fused(name)
    ]:
        yield (
            f"{some(unknown)} had no layout, so their shards were joined in rank order. If a shard holds [gate, up] or "
            "[Q, K, V], load the checkpoint with a Muon whose muon_param_info_map says so, and save it again."
        )
