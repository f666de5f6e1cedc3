"""The state as Paddle's distributed checkpoint wants it: `ShardedWeight`s under structured names."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from .._paddle import memory
from ..core.options import Options
from ..distributed.transport import Transport
from ..params.specs import ParamSpec
from ..state.encodings import MASTER
from ..state.manager import StateManager
from . import flex_choices, flex_ranges, step_count
from .flex_choices import COUNTS
from .parts import whole_shape
from .state_dict import POWERS, suffix

_HANDED_OUT: weakref.WeakKeyDictionary[Any, _Handout] = weakref.WeakKeyDictionary()
"""By the entry that records the choices."""


class _Handout(NamedTuple):
    state: StateManager
    model_state: Mapping[str, Any]
    keys: tuple[str, ...]


def require_plain_arrays(options: Options) -> None:
    if options.momentum_dtype == "int8" or options.compact_master:
        raise NotImplementedError(
            "Paddle's distributed checkpoint, which PaddleFormers uses too, cannot reshard the state of "
            'momentum_dtype="int8" or compact_master=True. Use save_checkpoint, or momentum_dtype="bfloat16" alone.'
        )


def names_in(state: StateManager, model_state: Mapping[str, Any]) -> dict[ParamSpec, str]:
    """A model may list a parameter as a reshaped view, as PaddleFormers lists expert stacks."""
    by_tensor: dict[Any, str] = {}
    for name, weight in sorted(model_state.items()):  # So a tied weight gets the name that Paddle's optimizers give it.
        by_tensor.setdefault(id(weight.local_tensor), name)
        by_tensor.setdefault(_memory(weight.local_tensor), name)
    names = {spec: by_tensor.get(id(spec.param)) or by_tensor.get(_memory(spec.param)) for spec in state.specs}
    return {spec: name for spec, name in names.items() if name}


def _memory(tensor: paddle.Tensor) -> tuple[int, int]:
    return (tensor.data_ptr(), math.prod(tensor.shape)) if memory.has_values(tensor) else (id(tensor), -1)


def sharded_state_dict(state: StateManager, model_state: Mapping[str, Any]) -> dict[str, Any]:
    weight_type = getattr(paddle.distributed, "ShardedWeight", None)
    if weight_type is None:
        raise NotImplementedError(f"Paddle {paddle.__version__} has no ShardedWeight. Use save_checkpoint.")
    with state.saving():
        names = names_in(state, model_state)
        weights = _views(state, model_state, names, weight_type)
    key = flex_choices.key_of(names)
    weights[key] = weight_type(key, memory.from_numpy(np.zeros(1, np.int64)), (1,), (1,), (0,))
    _HANDED_OUT[weights[key]] = _Handout(state, model_state, tuple(weights))
    return weights


def _views(
    state: StateManager, model_state: Mapping[str, Any], names: Mapping[ParamSpec, str], weight_type: Any
) -> dict[str, Any]:
    weights, hand_out, tensor_rank = {}, state.views.hand_out, state.topology.tensor.rank
    ranges = flex_ranges.Ranges(state)
    for each in state.resting_slices():
        spec, slot = each.spec, each.slot
        if spec not in names:
            raise ValueError(f"{spec.name} is not in model_sharded_state_dict. Pass model.sharded_state_dict().")
        name = names[spec]
        if slot.per_element:
            model = model_state[name]
            local, whole, offset = tuple(model.local_shape), tuple(model.global_shape), tuple(model.global_offset)
        else:
            local, whole = slot.shape, tuple(whole_shape(slot.shape, slot.split))
            offset = tuple(size * tensor_rank if size != total else 0 for size, total in zip(local, whole))
        key, elements = f"{name}.{suffix(slot.name)}", slice(each.start, each.stop)
        if each.stop - each.start == math.prod(local):
            weight = weight_type(key, hand_out(memory.shaped(each.values, local)), local, whole, offset)
        else:
            weight = weight_type(key, hand_out(each.values), local, whole, offset, True, elements)
        as_table = ranges.would_be_lost(spec, slot, local)
        weights[key] = flex_ranges.in_either_form(weight, elements, as_table=as_table)
    # Every rank counts every parameter's steps, so each must load them, whichever slices it has.
    for spec, planned in state.params.items():
        if planned.rule.counts_steps and spec in names:
            for column, power in enumerate(POWERS):
                key = f"{names[spec]}.{power}"
                live = memory.from_numpy(state.powers[spec.index, column : column + 1])
                weights[key] = weight_type(key, hand_out(live), (1,), (1,), (0,))
    weights[COUNTS] = weight_type(COUNTS, hand_out(memory.from_numpy(state.counts.values)), (2,), (2,), (0,))
    return weights


def load(
    given: MutableMapping[str, Any], folder: Path, unique_id: int | None, stock: Callable[[dict[str, Any]], None]
) -> None:
    """Around `dist.load_state_dict`, which is `stock`. A script may have put a prefix before our keys."""
    records = [key for key in given if flex_choices.PREFIX in str(key) and given[key] in _HANDED_OUT]
    if not (records or flex_ranges.has_ours(given)):
        stock(given)  # type: ignore[arg-type]
        return
    everything, loaded = flex_choices.saved_shapes(folder, unique_id), []
    world = _HANDED_OUT[given[records[0]]].state.topology.world if records else Transport()

    def run(views: dict[str, Any]) -> None:
        with world.together():
            views = flex_ranges.as_saved(views, everything)
        stock(views)

    for record in records:
        prefix, handout = record.partition(flex_choices.PREFIX)[0], _HANDED_OUT[given[record]]
        saved = {key.removeprefix(prefix) for key in everything if key.startswith(prefix)}
        _follow_saved_choices(given, prefix, handout, saved)
        loaded.append((prefix, handout, saved))
    run({key: value for key, value in given.items() if key in everything or "muon_state." not in str(key)})
    for prefix, handout, saved in loaded:
        state = handout.state
        state.reload = None
        if COUNTS not in saved:
            with state.working():
                state.counts.restore(step_count.infer(state, state.powers.tolist(), None, state.topology.world))
        if state.watch and not flex_choices.is_muons(saved):
            state.reload = functools.partial(_load_adams_again, given, prefix, handout, saved, run)


def _follow_saved_choices(given: MutableMapping[str, Any], prefix: str, handout: _Handout, saved: set[str]) -> None:
    state, model_state, keys = handout
    names = names_in(state, model_state)
    with state.topology.world.together():
        apart = [key for key in keys if prefix + key not in given and key.endswith(suffix(MASTER))]
        if apart and flex_choices.is_muons(saved) and flex_choices.as_saved(names, saved):
            raise ValueError(
                "The checkpoint has other layouts than this optimizer, so its state must be made anew, and "
                f"{apart[0]} is not in this dict. Load all of sharded_state_dict() in one call."
            )
    if flex_choices.adopt(state, names, saved):
        _renew(given, prefix, handout)


def _renew(given: MutableMapping[str, Any], prefix: str, handout: _Handout) -> dict[str, Any]:
    """Puts views of the new state in the script's dict."""
    for key in handout.keys:
        given.pop(prefix + key, None)
    views = {prefix + key: view for key, view in sharded_state_dict(handout.state, handout.model_state).items()}
    given.update(views)
    return views


def _load_adams_again(
    given: MutableMapping[str, Any], prefix: str, handout: _Handout, saved: set[str], run: Callable[..., None]
) -> None:
    run({key: view for key, view in _renew(given, prefix, handout).items() if key.removeprefix(prefix) in saved})
