"""The moments in a save at which something changes on disk or ranks meet."""

import contextlib
import pathlib
import shutil
from unittest import mock

from paddle_muon.checkpoint import manifest, writer
from paddle_muon.distributed.transport import Transport


@contextlib.contextmanager
def at_each_point(callback):
    """Calls `callback` before and after each of them."""

    def around(function):
        def call(*args, **options):
            callback()
            result = function(*args, **options)
            callback()
            return result

        return call

    places = [
        (writer, "write_tensors"),
        (manifest.os, "replace"),
        (manifest.os, "unlink"),
        (shutil, "rmtree"),
        (Transport, "share"),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name in [*places, (pathlib.Path, "mkdir"), (pathlib.Path, "write_text")]:
            stack.enter_context(mock.patch.object(owner, name, around(getattr(owner, name))))
        yield
