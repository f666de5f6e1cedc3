"""Stand-ins for the file systems that clusters share."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def nfs():
    """A name that was missing stays so, until this process opens its directory or makes it. See nfs(5), lookupcache."""
    missing = set()
    real = {name: getattr(os, name) for name in ("stat", "scandir", "listdir", "mkdir", "open", "rename", "replace")}

    def stat(path, **options):
        if isinstance(path, int):
            return real["stat"](path, **options)
        path = Path(path).absolute()
        if not missing.intersection([path, *path.parents]):
            with contextlib.suppress(FileNotFoundError):
                return real["stat"](path, **options)
            missing.add([each for each in (path, *path.parents) if not os.access(each, os.F_OK)][-1])
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))

    def listing(name):
        def call(path):
            if not isinstance(path, int):
                stat(path)
                missing.difference_update([each for each in list(missing) if each.parent == Path(path).absolute()])
            return real[name](path)

        return call

    def making(name, position):
        def call(*arguments, **options):
            missing.discard(Path(arguments[position]).absolute())
            return real[name](*arguments, **options)

        return call

    calls = {name: listing(name) for name in ("scandir", "listdir")}
    calls |= {name: making(name, at) for name, at in {"mkdir": 0, "open": 0, "rename": 1, "replace": 1}.items()}
    with mock.patch.multiple(os, stat=stat, **calls):
        yield


def no_rename():
    """As a mounted object store."""
    refuse = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    return mock.patch.multiple(os, rename=refuse, replace=refuse)
