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
from paddle.nn import Layer

from .. import internals
from ..device import Device
from ..interrupts import signals_deferred
from .mesh_placement import BUILD_IT_LAST
from .placement import SHARDERS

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
    self._dp_enable = self._sep_enable = False


def _clear_main_grads(original: Callable[..., None], self: Any, set_to_zero: bool = True) -> None:
    """It clears what the parameters hold, and tells the optimizer inside nothing."""
    ours = _find_ours(self)
    if ours is not None and ours.muon_engine.placement.hides_gradients:
        ours.clear_grad(set_to_zero)
    else:
        original(self, set_to_zero)


def _clear_layer_gradients(original: Callable[..., None], self: Layer, set_to_zero: bool = True) -> None:
    """It too would miss the gradients that `shard_gradients` has taken away."""
    sharders = {each for each in SHARDERS.values() if each.hides_gradients and each.reducing_early}
    params = {id(param): param for param in self.parameters()} if sharders else {}
    for sharder in sharders:
        inside = {id(spec.param) in params for spec in sharder.buffers}
        if len(inside) > 1:
            raise NotImplementedError(
                "With shard_gradients, clear_gradients() cannot drop only one layer's gradients. Call the optimizer's "
                "clear_grad(), or set stop_gradient before the backward pass."
            )
        if True in inside:
            with Device.of(next(iter(sharder.buffers)).param).plain_arithmetic():
                sharder.clear_grad([spec.param for spec in sharder.buffers], set_to_zero)
    original(self, set_to_zero)


def _set_forward_overlap(original: Callable[..., None], /, self: Any, *arguments: Any, **options: Any) -> None:
    """Fleet's wrapper passes on only the calls that turn it on."""
    original(self, *arguments, **options)
    ours = _find_ours(self)
    if hasattr(type(ours), original.__name__) and not getattr(self, original.__name__.removeprefix("_set")):
        getattr(ours, original.__name__)(False)


def step_and_send(original: Callable[..., Any], self: Any) -> Any:
    """For a sharder of Paddle's. It sends the new weights after Muon's own step, so signals must wait for that too."""
    with signals_deferred() if _find_ours(self) is not None else contextlib.nullcontext():
        return original(self)


def _refuse_shard_optimizer(
    original: Callable[..., None], self: Any, optimizer: Any, *others: Any, **options: Any
) -> None:
    """Its own message says only that it wants AdamW or SGD."""
    if _find_ours(optimizer) is not None:
        raise TypeError(f"dist.shard_optimizer cannot take Muon. {BUILD_IT_LAST}")
    original(self, optimizer, *others, **options)


def install() -> None:
    internals.wrap_method(internals.ShardOptimizer, "__init__", _refuse_shard_optimizer)
    internals.wrap_method(HybridParallelOptimizer, "__init__", _init_hybrid)
    for name in ("_set_broadcast_overlap", "_set_all_gather_overlap_forward"):
        if hasattr(HybridParallelOptimizer, name):
            internals.wrap_method(HybridParallelOptimizer, name, _set_forward_overlap)
    internals.wrap_method(MixPrecisionOptimizer, "clear_grad", _clear_main_grads)
    internals.wrap_method(DygraphShardingOptimizer, "step", step_and_send)


def install_for_sharded_gradients() -> None:
    internals.wrap_method(Layer, "clear_gradients", _clear_layer_gradients)
