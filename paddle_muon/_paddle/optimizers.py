"""What Paddle's optimizers, clips and regularizers keep inside."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import nn

from .names import find

_CLIP_WRAPPERS = (find("HybridParallelClipGrad"), find("GroupShardedClipGrad"))
_KNOWN_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue)


def muon_in(optimizer: Any) -> Any:
    """The `Muon` inside any of Paddle's wrappers, or None."""
    return next((link for link in wrapped_optimizers(optimizer) if "muon_state" in getattr(link, "__dict__", ())), None)


def scheduler_of(optimizer: Any) -> Any:
    """None if its rate is a number."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def own_attributes(thing: Any) -> list[Any]:
    """Of an optimizer or its wrapper, those that lead to the parameters, without what a script has added. Else none."""
    attributes = getattr(thing, "__dict__", {}) if not isinstance(thing, (list, tuple, dict)) else {}
    names = ("_inner_opt", "_stepped_params", "_param_groups", "_muon_groups", "_group_watch", "muon_state")
    return [attributes[name] for name in names if name in attributes]


def groups_of(muon: Any) -> list[dict[str, Any]]:
    return muon._muon_groups


def set_clip(optimizer: Any, clip: Any) -> None:
    optimizer._grad_clip = clip


def clip_of(optimizer: Any) -> Any:
    """Without what fleet wraps it in to sum it over ranks. The step does that itself, in its one collective."""
    clip = optimizer._grad_clip
    while isinstance(clip, _CLIP_WRAPPERS):
        clip = clip._clip
    return clip


def wrapped_optimizers(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those that it wraps, outermost first."""
    while optimizer is not None:
        yield optimizer
        attributes = getattr(optimizer, "__dict__", {})
        inner = attributes.get("_inner_opt", attributes.get("_optim"))
        optimizer = None if inner is optimizer else inner  # Stage 3 makes an optimizer its own `_optim`.


def coefficient(regularizer: Any) -> float:
    """Of an `L1Decay` or an `L2Decay`. Zero for None."""
    return 0.0 if regularizer is None else regularizer._coeff


def clips_as(clip: Any, kind: Any) -> bool:
    """Whether it is one of Paddle's clips, or a subclass that clips in the same way."""
    return isinstance(clip, kind) and type(clip)._dygraph_clip is kind._dygraph_clip


def is_custom_clip(clip: Any) -> bool:
    return clip is not None and not any(clips_as(clip, kind) for kind in _KNOWN_CLIPS)


def with_only_views(sharded_state_dict: Any) -> Any:
    """Stands in for an optimizer, before a loader that would otherwise make state in its accumulators."""
    return SimpleNamespace(
        sharded_state_dict=sharded_state_dict, _inner_opt=None, _parameter_list=[], _create_accumulators=lambda *_: None
    )
