"""What checkpoints need of a file system, which may be NFS or a mounted object store."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refresh(directory: Path) -> None:
    """Shows what other machines have changed in it. NFS remembers "no such file" until the directory is opened."""
    with contextlib.suppress(OSError):  # Whoever uses the directory next has the better message.
        os.scandir(directory).close()


def exists(path: Path) -> bool:
    """Also if another machine has only just made it, or the folders that it lies in."""
    if path.parent != path and not path.parent.is_dir():
        exists(path.parent)
    refresh(path.parent)
    return path.exists()


def require_rename(directory: Path, *, inside: Path) -> None:
    """Tries it on two empty files in `inside`. Many mounts of object stores can write a file, but not rename it."""
    source, target = (inside / f".{secrets.token_hex(6)}.probe" for _ in range(2))
    try:
        source.touch()
        target.touch()
        try:
            os.replace(source, target)
        except OSError as error:
            raise OSError(
                f"{directory} cannot rename a file ({error.strerror}), so a save there could not be atomic. Nothing "
                "was written. Save to a disk or to NFS, and copy the result."
            ) from None
    finally:
        for path in (source, target):
            with contextlib.suppress(OSError):
                path.unlink()
