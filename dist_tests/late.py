"""A transport that behaves as NCCL may: data moves only at `wait()`. Gloo blocks, and so hides a missing wait."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import values

from paddle_muon.parallel import transport
from paddle_muon.parallel.transport import Pending, Transport


def _reduce_scatter(part, vector, group, sync_op):
    """For gloo, which has none. It keeps only the promise of the real one: `part` gets this rank's sum."""
    total = vector.clone()
    dist.all_reduce(total, group=group)
    vector.fill_(1e30)
    paddle.assign(paddle.split(total, group.nranks)[group.rank], part)
    return SimpleNamespace(wait=lambda: None)


@contextlib.contextmanager
def late_transport():
    """Yields a list of (name, bytes) for every collective, which tests may add their own events to."""
    log, open_tasks, start = [], [], Transport._start

    def start_late(self, collective, *arguments, **options):
        if self.size == 1:
            return Pending()
        tensors = [argument for argument in arguments if isinstance(argument, paddle.Tensor)]
        log.append((collective.__name__.strip("_"), max(int(t.size) * t.element_size() for t in tensors)))
        before = [values(tensor) for tensor in tensors]

        def wait():
            for tensor, old in zip(tensors, before):
                np.testing.assert_array_equal(values(tensor), old, "A tensor changed while it was in flight.")
            open_tasks.remove(wait)
            start(self, collective, *arguments, **options).wait()

        open_tasks.append(wait)
        return Pending([SimpleNamespace(wait=wait)])

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Transport, "_start", start_late))
        if paddle.get_device() == "cpu":
            stack.enter_context(mock.patch.object(transport, "has_reduce_scatter", lambda group: group is not None))
            stack.enter_context(mock.patch.object(dist.stream, "reduce_scatter", _reduce_scatter))
        yield log
    assert not open_tasks, f"{len(open_tasks)} collectives were never waited for."
