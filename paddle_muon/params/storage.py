"""Where a tensor's elements lie on this rank. `group_sharded_parallel` at "p_g_os" leaves each rank a flat slice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from .._paddle import memory


@dataclass(frozen=True)
class FlatSlice:
    """This rank's equal part of a flattened parameter, after that is filled up with zeros."""

    rank: int
    ranks: int
    length: int
    transport: Any = field(repr=False)
    """Of the ranks that have the other parts. State dicts hold a checksum of the `repr`."""

    @property
    def start(self) -> int:
        return self.rank * self.length


@dataclass
class OwnedCopy:
    """Under auto-parallel, the elements that this rank updates, and where they start in the flattened parameter."""

    values: Tensor | None = None
    start: int = 0

    def __bool__(self) -> bool:
        return self.values is not None


def flat_slice(tensor: Tensor) -> FlatSlice | None:
    return getattr(tensor, "muon_flat_slice", None)


def storage(tensor: Tensor) -> Tensor:
    """The tensor that has its memory now. Paddle moves a slice at every pass, and drops it while it has the whole."""
    return memory.local(tensor) if flat_slice(tensor) is None or tensor.fw_storage is None else tensor.fw_storage


def own_elements(tensor: Tensor) -> tuple[int, int]:
    """Those that this rank answers for, without the padding. There may be none."""
    size, cut = math.prod(tensor.shape), flat_slice(tensor)
    return (0, size) if cut is None else (min(cut.start, size), min(cut.start + cut.length, size))


def present_elements(tensor: Tensor) -> tuple[int, int]:
    return (0, math.prod(tensor.shape)) if storage(tensor) is tensor else own_elements(tensor)


def elements_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A flat view, which may reach into the padding. Of a tensor that is not contiguous, it is a copy."""
    cut, stored = flat_slice(tensor), storage(tensor)
    first = cut.start if cut and stored is not tensor else 0
    return memory.span(memory.flat(stored), start - first, stop - first)


def overlapping(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Pairs of positions whose memory overlaps. Each tensor that shares any memory is in a pair."""
    starts = {n: x.data_ptr() for n, x in enumerate(tensors) if not x.is_dist() and memory.has_values(x)}
    pairs, furthest, end = [], 0, 0
    for number in sorted(starts, key=starts.__getitem__):
        if starts[number] < end:
            pairs.append((furthest, number))
        if (stop := memory.address(tensors[number], math.prod(tensors[number].shape))) > end:
            furthest, end = number, stop
    return pairs
