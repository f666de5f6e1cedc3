"""Patches to Paddle that let our optimizers decide how Paddle's distributed wrappers treat them.

Unpatched, `fleet.distributed_optimizer` puts its own sharder around any optimizer, ours included, and that sharder
silently takes over. Other optimizers pass through untouched.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from .. import internals
from ..interrupts import signals_deferred

USE_OUR_SHARDER = "Use fleet.distributed_optimizer(MuonShardingOptimizer(Muon(...))) instead."


class _Unsharded:
    """A view of the topology in which there is nothing for fleet to shard."""

    def __init__(self, hcg: Any) -> None:
        self._hcg = hcg

    def get_sharding_parallel_world_size(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hcg, name)


def _find_ours(optimizer: Any) -> Any:
    return next(
        (link for link in internals.wrapped_optimizers(optimizer) if hasattr(type(link), "on_fleet_wrap")), None
    )


def _init_hybrid(original: Callable[..., None], self: Any, optimizer: Any, hcg: Any, strategy: Any) -> None:
    ours = _find_ours(optimizer)
    # `on_fleet_wrap` returns the sharder that does all the communication, or None to leave it to fleet.
    sharder = ours.on_fleet_wrap(hcg, strategy) if ours is not None else None
    if sharder is None:
        original(self, optimizer, hcg, strategy)
        return
    original(self, optimizer if sharder is ours else sharder, _Unsharded(hcg), strategy)
    self._hcg = hcg
    self._dp_enable = False


def _clear_main_grads(original: Callable[..., None], self: Any, set_to_zero: bool = True) -> None:
    """It clears what the parameters hold, and tells the optimizer inside nothing."""
    ours = _find_ours(self)
    if ours is not None and ours.muon_engine.placement.hides_gradients:
        ours.clear_grad(set_to_zero)
    else:
        original(self, set_to_zero)


def step_and_send(original: Callable[..., Any], self: Any) -> Any:
    """For a sharder of Paddle's. It sends the new weights after Muon's own step, so signals must wait for that too."""
    with signals_deferred() if _find_ours(self) is not None else contextlib.nullcontext():
        return original(self)


def install() -> None:
    internals.wrap_method(HybridParallelOptimizer, "__init__", _init_hybrid)
    internals.wrap_method(MixPrecisionOptimizer, "clear_grad", _clear_main_grads)
    internals.wrap_method(DygraphShardingOptimizer, "step", step_and_send)
