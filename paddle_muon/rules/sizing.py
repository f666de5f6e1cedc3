"""`update_size="like_adamw"`: how large AdamW's update of each block would be, from two numbers of state a block.

AdamW divides the average gradient by the root of its average square. So its update is near 1 while the gradients
agree, and near 0.2 when they are mostly noise. Here that ratio is taken between the block's norms.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..backends.base import TINY, Array, Backend, Coefficient
from ..params.forms import Split
from ..params.specs import ParamSpec
from .base import Settings, Slot

_HUGE = 1e37  # In place of a norm that has overflowed.


class Averages(NamedTuple):
    """Views of the state of some blocks, as [blocks, 1, 1]."""

    norms: Array
    """The root of the gradient's mean square norm, with the momentum's factor."""
    warmth: Array
    """The sum of that mean's weights, which rises from 0 to 1. It corrects the bias under any schedule."""

    @classmethod
    def of(cls, state: dict[str, Array], view_number: int, first: int, count: int) -> Averages:
        return cls(*(state[f"{name}{view_number}"].reshape([-1, 1, 1])[first : first + count] for name in cls._fields))


def slots(spec: ParamSpec) -> list[Slot]:
    """For each of the layout's views, as [experts, blocks]."""
    layout, split, found = spec.layout, spec.split, []
    for number, view in enumerate(layout.views):
        blocks = len(layout.callback.blocks) if layout.callback else view.shape[0]
        shape, shared = (layout.units, blocks), None
        if split and not view.split:
            between_experts = spec.choice.form.kind == "in_out" and split.axis < len(spec.shape) - 2
            axis = 0 if between_experts else 1
            shared = Split(axis, split.degree, (shape[axis],))
        found += [Slot(f"{name}{number}", blocks, shape, shared, view=number) for name in Averages._fields]
    return found


def advance(
    backend: Backend, state: Sequence[Averages], direction: Array, gradient: Array, settings: Settings, nesterov: bool
) -> Array:
    """Each block's size, from the norms of its direction and of its gradient before `settings.grad_scale`."""
    momentum = settings.momentum
    if settings.grad_scale is not None:
        gradient = gradient * backend.view(settings.grad_scale)
    direction, gradient = backend.at_most(direction, _HUGE), backend.at_most(gradient, _HUGE)
    norms, warmth = (backend.joined(arrays) for arrays in zip(*state))

    is_first = backend.cast(backend.at_most(warmth, TINY) < TINY, "float32")
    warmth = warmth * momentum + (1 - momentum)
    share = (1 - momentum) / warmth
    largest = backend.at_least(norms + gradient, TINY)  # So that the squares stay inside fp32's range.
    norms = largest * ((1 - share) * (norms / largest) ** 2.0 + share * (gradient / largest) ** 2.0) ** 0.5

    # A first direction that is not just the gradient has another optimizer's momentum in it, which has no bias.
    from_zero = gradient * _weight_of_direction(warmth, momentum, nesterov)
    is_inherited = is_first * backend.cast(abs(direction - from_zero) > from_zero * 0.01, "float32")
    warmth = backend.at_most(warmth + is_inherited, 1.0)

    backend.scatter(norms, [part.norms for part in state])
    backend.scatter(warmth, [part.warmth for part in state])
    bound = norms * _weight_of_direction(warmth, momentum, nesterov)
    return direction / backend.at_least(bound + backend.at_least(direction - bound, 0.0), TINY)


def _weight_of_direction(warmth: Array, momentum: Coefficient, nesterov: bool) -> Array:
    return warmth * momentum + (1 - momentum) if nesterov else warmth
