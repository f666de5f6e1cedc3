"""Where the state is kept. A store lends: it hands out one batch's state on the device, and takes it back."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass

import paddle
from paddle import Tensor

from .._paddle import memory

State = dict[str, Tensor]
"""Flat vectors by slot name."""
Sizes = dict[str, tuple[int, str]]
"""Each vector's length and dtype."""


@dataclass(frozen=True)
class StateRange:
    """A range of each slot of one key's state."""

    key: Hashable
    starts: dict[str, int]
    sizes: Sizes

    def of(self, state: State) -> State:
        return {slot: memory.span(state[slot], at, at + self.sizes[slot][0]) for slot, at in self.starts.items()}


def units_of(state: State, all_units: int, first: int, units: int) -> State:
    """Of a batch's state, stored or decoded, that of some consecutive units."""
    sizes = {name: vector.shape[0] // all_units for name, vector in state.items()}
    return {name: memory.span(state[name], first * size, (first + units) * size) for name, size in sizes.items()}


class Store:
    """Keeps state on the device, so lending costs nothing."""

    on_disk = False

    def __init__(self) -> None:
        self._homes: dict[Hashable, State] = {}

    def add(self, sizes: dict[Hashable, Sizes]) -> None:
        """Makes zeroed state for each key. If it raises, it has added none."""
        self._homes |= {key: {slot: self._zeros(*each) for slot, each in own.items()} for key, own in sizes.items()}

    def _zeros(self, length: int, dtype: str) -> Tensor:
        return paddle.zeros([length], dtype)

    def home(self, key: Hashable) -> State:
        """The state where it rests. Writing to it changes the state."""
        return self._homes[key]

    def lend(self, ranges: Sequence[StateRange], *, write: bool = True) -> Generator[State, None, None]:
        """Each range's state in turn, valid until the next is asked for. The caller must run it to its end."""
        for part in ranges:
            yield part.of(self._homes[part.key])

    def synchronize(self) -> None:
        """Waits until the host can read and write what `home` gave."""

    def clear(self) -> None:
        self._homes = {}
