"""The one patch to Paddle. It lets our optimizers decide how `fleet.distributed_optimizer` wraps them.

Unpatched, fleet puts its own sharder around any optimizer, ours included, and that sharder silently takes
over. Optimizers without a `_join_fleet` method pass through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer


class _Unsharded:
    """A view of the topology in which there is nothing for fleet to shard."""

    def __init__(self, hcg: Any) -> None:
        self._hcg = hcg

    def get_sharding_parallel_world_size(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hcg, name)


def chain(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those that it wraps, outermost first."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "__dict__", {}).get("_inner_opt")


def install() -> None:
    original = HybridParallelOptimizer.__init__
    if getattr(original, "_paddle_muon", False):
        return

    @functools.wraps(original)
    def init(self: Any, optimizer: Any, hcg: Any, strategy: Any) -> None:
        ours = next((link for link in chain(optimizer) if hasattr(type(link), "_join_fleet")), None)
        # `_join_fleet` returns the sharder that does all the communication, or None to leave it to fleet.
        sharder = ours._join_fleet(hcg, strategy) if ours is not None else None
        if sharder is None:
            original(self, optimizer, hcg, strategy)
            return
        original(self, optimizer if sharder is ours else sharder, _Unsharded(hcg), strategy)
        self._hcg = hcg
        self._dp_enable = False

    init._paddle_muon = True  # type: ignore[attr-defined]
    HybridParallelOptimizer.__init__ = init
