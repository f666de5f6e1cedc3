"""What replaces methods of fleet's wrappers, and of the passes that a sharder overlaps with. patches.py says why."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...checkpoint import flex, flex_ranges
from ...core.interrupts import signals_deferred
from ...distributed.forward_overlap import note_view, wait_for_all_weights
from ...distributed.mesh_distributor import BUILD_IT_LAST
from ...state.views import ONE_RANKS_SHARD
from .. import autograd, optimizers
from . import patches

Method = Callable[..., Any]

_SETTINGS = frozenset(
    (
        "_learning_rate",
        "_grad_clip",
        "_weight_decay",
        "_momentum",
        "_beta1",
        "_beta2",
        "_epsilon",
        "_lr_ratio",
        "_apply_decay_param_fun",
    )
)


class _Unsharded:
    """A view of the topology in which there is nothing for fleet to shard."""

    def __init__(self, hcg: Any) -> None:
        self._hcg = hcg

    def get_sharding_parallel_world_size(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hcg, name)


def _find_ours(optimizer: Any) -> Any:
    """Our sharder if there is one, else the Muon, else None."""
    links = optimizers.wrapped_optimizers(optimizer)
    return next((link for link in links if hasattr(type(link), "on_fleet_wrap")), None)


def init_hybrid(original: Method, /, *arguments: Any, **options: Any) -> None:
    call = patches.bound(original, *arguments, **options)
    self, optimizer, hcg, strategy, *others = call.args
    ours = _find_ours(optimizer)
    # `on_fleet_wrap` returns the sharder that does all the communication, or None to leave it to fleet.
    sharder = None if ours is None else ours.on_fleet_wrap(hcg, strategy)
    if sharder is None:
        original(*arguments, **options)
        return
    original(self, optimizer if sharder is ours else sharder, _Unsharded(hcg), strategy, *others, **call.kwargs)
    self._hcg = hcg
    self._dp_enable = self._sep_enable = False


def set_overlap(original: Method, self: Any, /, *arguments: Any, **options: Any) -> None:
    original(self, *arguments, **options)
    ours, name = _find_ours(self), original.__name__
    is_on = getattr(self, name.removeprefix("_set"))
    if hasattr(type(ours), name) and not is_on:
        getattr(ours, name)(False)


def set_attribute(original: Method, self: Any, name: str, value: Any, /) -> None:
    ours = _find_ours(self) if name in _SETTINGS else None
    if ours is None:
        original(self, name, value)
    else:
        setattr(ours, name, value)


def set_state_dict(original: Method, self: Any, /, *arguments: Any, **options: Any) -> None:
    ours = _find_ours(self)
    if ours is None:
        original(self, *arguments, **options)
    else:
        ours.set_state_dict(*arguments, **options)


def save_state_dict(original: Method, /, *arguments: Any, **options: Any) -> Any:
    _refuse_shards(patches.bound(original, *arguments, **options).args[0])
    return original(*arguments, **options)


def box_of_range(original: Method, /, shape: Any, flat_start: int, flat_end: int) -> Any:
    return flex_ranges.smallest_box(shape, flat_start, flat_end), *original(shape, flat_start, flat_end)[1:]


def load_state_dict(original: Method, /, *arguments: Any, **options: Any) -> None:
    call = patches.bound(original, *arguments, **options)
    given, path, *others = call.args
    unique_id = call.arguments.get("unique_id")
    flex.load(given, Path(path), unique_id, lambda views: original(views, path, *others, **call.kwargs))


def _refuse_shards(state: Any) -> None:
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if getattr(value, ONE_RANKS_SHARD, False):
            raise ValueError(
                f"{key} is this rank's own part of Muon's state, which dist.save_state_dict would take for a replica "
                "of the other ranks' parts, and drop. Use paddle_muon.save_checkpoint, or paddle.save on every rank."
            )
        _refuse_shards(value)


def clear_main_grads(original: Method, self: Any, /, *arguments: Any, **options: Any) -> None:
    ours = _find_ours(self)
    if ours is not None and (ours.muon_state.distributor.sends_early or ours.muon_state.distributor.gradients):
        ours.clear_grad(*arguments, **options)
    else:
        original(self, *arguments, **options)


def step_and_send(original: Method, self: Any, /, *arguments: Any, **options: Any) -> Any:
    with contextlib.nullcontext() if _find_ours(self) is None else signals_deferred():
        return original(self, *arguments, **options)


def refuse_shard_optimizer(original: Method, /, *arguments: Any, **options: Any) -> None:
    if any(_find_ours(argument) is not None for argument in (*arguments, *options.values())):
        raise TypeError(f"dist.shard_optimizer cannot take Muon. {BUILD_IT_LAST}")
    original(*arguments, **options)


def run_backward(original: Method, /, *arguments: Any, **options: Any) -> None:
    with autograd.backward_pass():
        original(*arguments, **options)


def view_of_weight(original: Method, self: Any, /, *arguments: Any, **options: Any) -> Any:
    view = original(self, *arguments, **options)
    note_view(view)
    return view


def call_compiled(original: Method, /, *arguments: Any, **options: Any) -> Any:
    wait_for_all_weights()
    return original(*arguments, **options)
