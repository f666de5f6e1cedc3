"""Gives parameters other rules and layouts at the start of a step, when their gradients exist already."""

from __future__ import annotations

from collections.abc import Sequence

from ..distributed.distributor import Gradients
from ..params.param_set import ParamSet
from ..params.specs import ParamSpec, with_bias_segments
from .manager import StateManager
from .masters import EditWatch


def is_blank(state: StateManager) -> bool:
    """Whether the state can be made again as it is, under other rules and owners."""
    exchange = state.distributor.gradients
    if exchange and exchange.reduced is not None:
        return False
    return state.reload is not None or not (state.counts.updates or state.views.watched or state.has_moments())


def rechoose(state: StateManager, changed: Sequence[ParamSpec], local: Gradients, *, afresh: bool) -> None:
    """It needs a blank state, or else changes only parameters that have none. `afresh` is the same on every rank."""
    by_param = {id(spec.param): spec for spec in changed}
    own = [by_param.get(id(spec.param), spec) for spec in state.specs]
    state.other_specs = with_bias_segments([by_param.get(id(spec.param), spec) for spec in state.other_specs])
    if afresh:
        state.distributor.take_back(local)
        counts, reload = state.counts, state.reload
        state.replace_specs(own)
        if reload:
            reload()
            state.views.take_in()
            state.edits = EditWatch()  # The weights may have been edited since the first load.
        state.counts = counts
    elif own != state.specs:
        specs = [old if old in state.params else new for old, new in zip(state.specs, with_bias_segments(own))]
        state.parameters = ParamSet(specs, state.parameters.stepped)
    gradients = {state.specs[spec.index]: grad for spec, grad in local.items()}
    local.clear()
    local.update(gradients)
