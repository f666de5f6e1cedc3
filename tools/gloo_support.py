"""What Paddle's fleet needs in order to run on CPU, with gloo. On GPUs none of it applies.

These are gaps in Paddle's own CPU support, not in paddle_muon, so they live here and not in the package.
"""

from __future__ import annotations

import os
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import collective


def separate_group_stores() -> None:
    """Call before `fleet.init`. With three ranks or more, gloo's sub-groups race for the same store keys.

    Each sub-group gets a store of its own, on the master's port plus the group's id.
    """
    if paddle.get_device() != "cpu":
        return
    create = collective._new_process_group_impl
    stores = []

    def create_apart(backend: str, store: Any, rank: int, size: int, *args: Any, **options: Any) -> Any:
        group = options.get("group_id", 0)
        if group:
            master = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
            host, port = master.rsplit(":", 1)
            if rank:
                store.wait(f"group-{group}")
            own = core.TCPStore(host, int(port) + 10 + group, rank == 0, 1 if rank == 0 else 0, timeout=120)
            if not rank:
                store.set(f"group-{group}", "serving")
            stores.append(own)
            store = own
        return create(backend, store, rank, size, *args, **options)

    collective._new_process_group_impl = create_apart


def allow_model_parallel_layers() -> None:
    """Gives tensor-parallel layers, pipelines and distributed checkpoints the calls that CPU builds lack."""
    if paddle.get_device() != "cpu":
        return
    gloo = core.ProcessGroupGloo
    gloo.all_reduce_on_calc_stream = lambda group, x, op=core.ReduceOp.SUM: group.all_reduce(x, op, True)
    gloo.send_on_calc_stream = lambda group, x, peer: group.send(x, peer, True)
    gloo.recv_on_calc_stream = lambda group, x, peer: group.recv(x, peer, True)
    paddle._C_ops.c_identity = lambda x, *_: x.clone()
    paddle.distributed.ParallelEnv._device_id = 0
    paddle.Tensor.cuda = lambda x, *_, **__: x
