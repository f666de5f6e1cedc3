"""Process groups, and what `fleet.init` has set up."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Container, Iterator
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import fleet

PLUG_INS_SPLIT_UNEQUALLY = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)


@contextlib.contextmanager
def grouped_collectives(group: Any, tasks: Callable[[], list[Any]]) -> Iterator[None]:
    """The asynchronous collectives in the block start together at its end. `tasks` must then give all of theirs."""
    group.process_group._start_coalescing()
    try:
        yield
    finally:
        group.process_group._end_coalescing(tasks())


def global_store() -> Any:
    """The keys and values that all ranks share, once `init_parallel_env` has run."""
    return core.create_or_get_global_tcp_store()


def hybrid_group() -> Any:
    """Fleet's hybrid communicate group, or None before `fleet.init`."""
    return getattr(fleet.fleet, "_hcg", None)


def strategy() -> Any:
    """Fleet's own copy of the strategy, or None before `fleet.init`."""
    return getattr(fleet.fleet, "_user_defined_strategy", None)


@contextlib.contextmanager
def fleet_with(strategy: Any, hcg: Any) -> Iterator[None]:
    """Gives fleet another strategy and other groups, and afterwards its own again."""
    before = dict(vars(fleet.fleet))
    vars(fleet.fleet).update(_user_defined_strategy=strategy, _hcg=hcg)
    try:
        yield
    finally:
        vars(fleet.fleet).clear()
        vars(fleet.fleet).update(before)


def data_parallel_group(params: Container[int]) -> Any:
    """That of the `DataParallel` which holds one of these parameters, by their `id`. Else None."""
    for thing in gc.get_objects() if paddle.distributed.get_world_size() > 1 else ():
        if issubclass(type(thing), paddle.DataParallel) and any(id(param) in params for param in thing.parameters()):
            return getattr(thing, "group", None)
    return None
