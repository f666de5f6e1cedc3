"""Progress bars for the commands."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from ..checkpoint import manifest as manifests
from ..checkpoint.manifest import Manifest

_DELAY = 0.5  # Seconds. Shorter work shows no bar.


def bar(title: str, total_bytes: int) -> tqdm:
    return tqdm(
        desc=title, total=total_bytes, unit="B", unit_scale=True, unit_divisor=1024, delay=_DELAY, mininterval=_DELAY
    )


def verify(root: Path, manifest: Manifest, files: Iterable[str]) -> None:
    names = sorted(files)
    manifests.require_present(root, manifest, names)
    with bar("Verifying", sum(manifest.files[name]["bytes"] for name in names)) as progress:
        manifests.verify_files(root, manifest, names, progress.update)


def size(count: float) -> str:
    """A number of bytes, such as 1.5 MiB."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{int(unit != 'B')}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
