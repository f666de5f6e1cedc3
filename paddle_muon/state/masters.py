"""Keeps master weights in line with edits to their half-precision weights. Paddle marks no such write."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Sequence

import paddle
from paddle import Tensor

from .._paddle import memory
from ..core.notices import warn
from ..params.specs import ParamSlice, ParamSpec
from .batches import Batch
from .encodings import MASTER
from .store import State, units_of

_OFTEN = 5


class EditWatch:
    """Remembers a checksum of each batch's weights, from when they last agreed with their masters."""

    def __init__(self) -> None:
        self._checksums: dict[Batch, Tensor] = {}
        self._loaded: dict[ParamSlice, Tensor] = {}
        """Checksums of the weights whose masters were loaded apart from them, and may not round to them."""
        self._steps_with_edits = 0

    def count(self, edited: Iterable[Batch]) -> None:
        """Warns if the batches that were edited before a step keep losing their compact masters."""
        compact = next((batch for batch in edited if batch.has_compact_master), None)
        self._steps_with_edits = self._steps_with_edits + 1 if compact else 0
        if compact and self._steps_with_edits == _OFTEN:
            warn(
                f"Weights were edited before each of the last {_OFTEN} steps. With compact_master every edit rounds "
                f"the masters of all that are updated together, here {compact.slices[0].spec.name} and its like, so "
                "small updates to them are lost. Leave out compact_master if you mask or clamp weights."
            )

    def remember(
        self, batch: Batch, weights: Sequence[Tensor] | None, updated: Sequence[tuple[ParamSlice, int]] = ()
    ) -> None:
        """With no `weights`, the batch will count as changed."""
        if weights is None:
            self._checksums.pop(batch, None)
        else:
            self._checksums[batch] = batch.rule.ortho.backend.checksum(weights)
        for each, _ in updated if self._loaded else ():
            self._loaded.pop(each, None)

    def remember_loaded(self, batch: Batch, edited: Collection[ParamSpec]) -> None:
        """The masters win over the weights as they are now, but for those that have an edit to take in."""
        pending = {each for each in batch.slices if each.spec in edited}
        if pending and (len(pending) == len(batch.slices) or not batch.has_compact_master):
            self._checksums[batch] = batch.rule.ortho.backend.checksum(batch.weights()) + 1
        else:  # A compact master's weights may be loaded next, and that must not count as an edit.
            self.remember(batch, None if batch.has_compact_master else batch.weights())
        for each in () if batch.has_compact_master else batch.slices:
            self._loaded.pop(each, None)
            if each not in pending:
                self._loaded[each] = batch.rule.ortho.backend.checksum([each.weight_here()])

    def may_have_edits(self, edited: Iterable[Batch]) -> set[ParamSpec]:
        """The parameters in those batches, but for the ones whose loaded masters still win."""
        whole = (batch for batch in edited if not is_freed(batch))
        known = (batch for batch in whole if batch in self._checksums or not batch.has_compact_master)
        return {each.spec for batch in known for each in batch.slices if not self._is_as_loaded(batch, each)}

    def _is_as_loaded(self, batch: Batch, owned: ParamSlice) -> bool:
        before = self._loaded.get(owned)
        return before is not None and not (batch.rule.ortho.backend.checksum([owned.weight_here()]) != before).any()

    def changed(self, batch: Batch, weights: Sequence[Tensor]) -> Tensor:
        """An fp32 tensor of [1] that is zero only if the weights are as they were. It stays on the device."""
        if batch not in self._checksums:
            return paddle.ones([1], "float32")
        return (
            (batch.rule.ortho.backend.checksum(weights) != self._checksums[batch]).astype("float32").sum(keepdim=True)
        )

    def edited(self, batches: Sequence[Batch]) -> list[Batch]:
        """Those whose weights may have changed. It waits for the device."""
        whole = [batch for batch in batches if not is_freed(batch)]
        changes = paddle.concat([self.changed(batch, batch.weights()) for batch in whole]).tolist() if whole else []
        unedited = {batch for batch, changed in zip(whole, changes) if not changed}
        return [batch for batch in batches if batch not in unedited]

    def take_in(
        self, batch: Batch, state: State, weights: Sequence[Tensor] | None = None, *, for_good: bool = True
    ) -> None:
        """An element that its master no longer rounds to replaces that master. The others keep theirs.

        Given the batch's `weights`, it does that in one pass, and otherwise slice by slice. Without `for_good`,
        `state` is a copy.
        """
        if batch.has_compact_master:
            self._clear_remainders(batch, state[MASTER], weights or batch.weights())
        elif (self._loaded and any(each in self._loaded for each in batch.slices)) or not weights:
            for each, position in batch.positions():
                if memory.has_values(each.spec.storage) and not self._is_as_loaded(batch, each):
                    if for_good:
                        self._loaded.pop(each, None)
                    _follow(units_of(state, batch.units, position, each.units)[MASTER], each.weight_here())
        else:
            _follow(state[MASTER], memory.joined(weights))

    def _clear_remainders(self, batch: Batch, master: Tensor, weights: Sequence[Tensor]) -> None:
        """If any weight was edited, since nothing tells which. A remainder under a new zero may decode to NaN."""
        keep = paddle.isfinite(master)
        if batch in self._checksums:
            keep = paddle.logical_and(keep, self.changed(batch, weights) < 0.5)
        paddle.assign(paddle.where(keep, master, memory.joined(weights).astype("float32")), master)


def fingerprint(owned: ParamSlice) -> int:
    """Of its weights, on any backend. It copies them to the host."""
    return zlib.crc32(memory.host_bytes(memory.moved(owned.weight(), paddle.CPUPlace())).data)


def is_freed(batch: Batch) -> bool:
    """Whether `clear_param_storage` has freed any of its weights."""
    return not all(memory.has_values(each.spec.storage) for each in batch.slices)


def _follow(master: Tensor, weight: Tensor) -> None:
    wide, rounded = weight.astype("float32"), master.astype(weight.dtype).astype("float32")
    # Paddle's == lets floats differ by 1e-8.
    paddle.assign(paddle.where(paddle.logical_and(rounded >= wide, rounded <= wide), master, wide), master)
