"""Loads the state dicts of `paddle.optimizer.AdamW`, and of the Muon in Paddle's development branch.

Both hold whole tensors under keys such as `linear_0.w_0_moment1_0`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from .._paddle import memory
from ..core.notices import warn
from ..distributed.transport import Transport
from ..params.specs import ParamSpec
from ..state.encodings import MASTER
from ..state.manager import StateManager
from ..state.slices import StateSlice, StateSource
from . import schedulers, step_count
from .state_dict import HEADER, read_vector, some

_MOMENTS, _POWERS = ("moment1", "moment2", "moment2_max"), ("beta1_pow_acc", "beta2_pow_acc")
# The numbers count the optimizers that the process has built.
_KEY = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_({'|'.join(_MOMENTS + _POWERS)})_\d+")


class _Saved:
    """Such a state dict, with the tensors that were taken from it so far."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state, self._masters = state, state.get("master_weights", {})
        self.keys: dict[str, dict[str, str]] = {}
        """By `param.name`, and then by the kind of state."""
        for key in state:
            if found := _KEY.fullmatch(str(key)):
                self.keys.setdefault(found[1], {})[found[2]] = key
        self._vectors: dict[tuple[int, str], Tensor] = {}
        self._powers: dict[int, list[float]] = {}

    def _read(self, name: str, kind: str, label: str, length: int) -> Tensor:
        return read_vector(self._state, self.keys.get(name, {}).get(kind, f"{name}_{kind}_0"), label, length)

    def take(self, manager: StateManager, spec: ParamSpec) -> None:
        """Checks and keeps what the parameter's rule can use."""
        name, needed = spec.param.name, manager.describe(spec)
        for slot in needed.slots:
            if slot in _MOMENTS:
                self._vectors[spec.index, slot] = self._read(name, slot, spec.name, spec.size)
            elif slot == MASTER and self._masters:  # If the run kept none, its weights were exact.
                self._vectors[spec.index, slot] = read_vector(self._masters, name, spec.name, spec.size)
        if needed.rule.counts_steps:
            self._powers[spec.index] = [self._read(name, kind, spec.name, 1).item() for kind in _POWERS]

    def load(self, manager: StateManager, specs: list[ParamSpec], world: Transport, load_scheduler: Any) -> None:
        """What was not taken starts afresh."""
        counted = [name for name, keys in self.keys.items() if keys.keys() >= set(_POWERS)]
        powers = [[self._read(name, kind, name, 1).item() for kind in _POWERS] for name in counted]
        step = step_count.infer(manager, powers, self._state.get(schedulers.KEY), world)
        fill = functools.partial(StateSlice.fill_from_whole, vectors=self._vectors)
        indices = [spec.index for spec in specs]
        manager.restore(StateSource(indices, fill, self._powers, step, load_scheduler=load_scheduler), world)


def is_adams(state: Mapping[str, Any]) -> bool:
    """Whether every parameter in it has a second moment."""
    kinds = _Saved(state).keys.values()
    return bool(kinds) and all("moment2" in keys for keys in kinds)


def load_upstream_muon(manager: StateManager, state: Mapping[str, Any], scheduler: LRScheduler | None) -> None:
    load_scheduler = schedulers.loader_from(scheduler, state)
    if manager.options.normuon_beta is not None:
        raise ValueError(f"This state dict has no {HEADER!r}, and so none of NorMuon's state. Leave out normuon_beta.")
    saved, specs = _Saved(state), manager.parameters.trainable()
    if not saved.keys:
        stripped = " Paddle's own sharder drops Muon's keys: use save_checkpoint." * (
            manager.topology.sharding.size > 1
        )
        raise ValueError(f"This is not an optimizer's state dict. Pass what optimizer.state_dict() gave.{stripped}")
    for spec in specs:
        if spec.is_muon and "moment2" in saved.keys.get(spec.param.name, ()):
            raise ValueError(
                f"{spec.name} takes Muon here, but the state dict has AdamW's state for it. To switch from AdamW, "
                "call load_adamw_state. Otherwise add it to muon_exclude_patterns."
            )
        saved.take(manager, spec)
    saved.load(manager, specs, Transport(), load_scheduler)


def load_adamw(
    manager: StateManager, state: Mapping[str, Any], frozen: Iterable[Tensor], scheduler: LRScheduler | None
) -> None:
    frozen = list(frozen)
    unused = _load_adamw(manager, state, frozen, scheduler)
    if scheduler and not state.get(schedulers.KEY):
        warn(f'state has no "LR_Scheduler", so the {type(scheduler).__name__} stays where it is.')
    if unused:
        warn(f"AdamW had no state for {some([spec.name for spec in unused])}, so their state starts afresh.")
    if manager.watch:  # The first pass may show that a matrix needs its second moment after all.
        manager.reload = functools.partial(_load_adamw, manager, _on_host(state), frozen, None)


def _on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_host(item) for key, item in value.items()}
    return memory.moved(value.detach().clone(), paddle.CPUPlace()) if isinstance(value, Tensor) else value


def _load_adamw(
    manager: StateManager, state: Mapping[str, Any], frozen: Iterable[Tensor], scheduler: LRScheduler | None
) -> list[ParamSpec]:
    """Returns the parameters that AdamW had no state for."""
    world, specs = manager.topology.world, manager.parameters.trainable()
    with world.together():
        if not isinstance(state, Mapping):
            raise TypeError(
                f"state must be AdamW's state dict, not a {type(state).__name__}. For a file, call paddle.load."
            )
        saved = _Saved(state)
        _require_adamws(saved, state, {param.name for param in frozen} | {spec.param.name for spec in manager.specs})
        _require_same_variant(saved, manager.options.amsgrad)
        # AdamW has no state for a parameter that never had a gradient.
        unused = [spec for spec in specs if spec.param.name not in saved.keys]
        for spec in specs:
            if spec.param.name in saved.keys:
                saved.take(manager, spec)
        load_scheduler = schedulers.loader_from(scheduler, state) if state.get(schedulers.KEY) else None
    elsewhere = set().union(*manager.topology.sharding.share(set(saved.keys)))
    with world.together():
        _require_whole(unused, elsewhere)
    saved.load(manager, specs, world, load_scheduler)
    return unused


def _require_adamws(saved: _Saved, state: Mapping[str, Any], known: set[str]) -> None:
    if HEADER in state or any("moment2" not in keys for keys in saved.keys.values()):
        raise ValueError("state is not AdamW's: it lacks second moments. For Muon's own state, call set_state_dict.")
    if not saved.keys:
        raise ValueError("state has no moments. Pass the state_dict() of a paddle.optimizer.AdamW that has stepped.")
    if unknown := sorted(saved.keys.keys() - known):
        raise ValueError(
            f"state is for {some(unknown)}, and no parameter here has such a param.name. Paddle numbers layers as a "
            "process builds them: build the model as that run did, or inside paddle.utils.unique_name.guard(). To "
            "leave a parameter's state out, drop its keys."
        )


def _require_same_variant(saved: _Saved, amsgrad: bool) -> None:
    if any("moment2_max" in keys for keys in saved.keys.values()) != amsgrad:
        raise ValueError(f"state is from AdamW(amsgrad={not amsgrad}). Pass amsgrad={not amsgrad} to Muon too.")


def _require_whole(unused: Sequence[ParamSpec], elsewhere: set[str]) -> None:
    if split_off := [spec.name for spec in unused if spec.param.name in elsewhere]:
        raise ValueError(
            f"state lacks {some(split_off)}, which another sharding rank's has. Merge the state dicts of the sharding "
            'group, and their "master_weights", and give the whole to each rank.'
        )
