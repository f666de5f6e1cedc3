"""Keeps master weights in line with edits to their half-precision weights. Paddle marks no such write."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSlice
from .batches import Batch
from .store import State

MASTER = "master"


class EditWatch:
    """Remembers a checksum of each batch's weights, from when they last agreed with their masters."""

    def __init__(self) -> None:
        self._checksums: dict[Batch, Tensor] = {}
        self._loaded: dict[ParamSlice, Tensor] = {}
        """Checksums of the weights whose masters were loaded apart from them, and may not round to them."""

    def remember(
        self, batch: Batch, weights: Sequence[Tensor] | None, updated: Sequence[tuple[ParamSlice, int]] = ()
    ) -> None:
        """With no `weights`, the batch will count as changed."""
        if weights is None:
            self._checksums.pop(batch, None)
        else:
            self._checksums[batch] = batch.rule.backend.checksum(weights)
        for each, _ in updated if self._loaded else ():
            self._loaded.pop(each, None)

    def remember_loaded(self, batch: Batch) -> None:
        self.remember(batch, weights_of(batch))
        self._loaded |= {each: batch.rule.backend.checksum([_weight(each)]) for each in batch.slices}

    def changed(self, batch: Batch, weights: Sequence[Tensor]) -> Tensor:
        """An fp32 tensor of [1] that is zero only if the weights are as they were. It stays on the device."""
        if batch not in self._checksums:
            return paddle.ones([1], "float32")
        return (batch.rule.backend.checksum(weights) != self._checksums[batch]).astype("float32").sum(keepdim=True)

    def take_in(self, batch: Batch, state: State, weights: Sequence[Tensor] | None = None) -> None:
        """An element that its master no longer rounds to replaces that master. The others keep theirs.

        Given the batch's `weights`, it does that in one pass, and otherwise slice by slice.
        """
        backend = batch.rule.backend
        if (self._loaded and any(each in self._loaded for each in batch.slices)) or not weights:
            for each, position in batch.positions():
                if not internals.has_values(each.spec.param):
                    continue
                before = self._loaded.get(each)
                if before is None or (backend.checksum([_weight(each)]) != before).any().item():
                    self._loaded.pop(each, None)
                    _follow(batch.state_of(state, position, each.units)[MASTER], _weight(each))
        else:
            _follow(state[MASTER], weights[0] if len(weights) == 1 else paddle.concat(weights))


def is_freed(batch: Batch) -> bool:
    """Whether `clear_param_storage` has freed any of its weights."""
    return not all(internals.has_values(each.spec.param) for each in batch.slices)


def weights_of(batch: Batch) -> list[Tensor]:
    return [_weight(each) for each in batch.slices]


def _weight(owned: ParamSlice) -> Tensor:
    """On the state's device, since a model may be saved while it is parked elsewhere."""
    return internals.moved(owned.weight(), internals.default_place())


def _follow(master: Tensor, weight: Tensor) -> None:
    wide, rounded = weight.astype("float32"), master.astype(weight.dtype).astype("float32")
    # Paddle's == lets floats differ by 1e-8.
    paddle.assign(paddle.where(paddle.logical_and(rounded >= wide, rounded <= wide), master, wide), master)
