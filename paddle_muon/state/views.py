"""Views of the state that are handed out: in a state dict, or for Paddle's distributed checkpoint to load into."""

from __future__ import annotations

import weakref
from collections import deque

from paddle import Tensor

from .._paddle import memory

ONE_RANKS_SHARD = "muon_one_ranks_shard"
"""An attribute of a state dict's tensor, if other ranks have other values under its key."""


class StateViews:
    """Gives each view its own size, and keeps what is loaded into a view from being lost.

    `dist.load_state_dict` often gives a tensor new memory instead of writing to the old, above all on the host.
    """

    def __init__(self) -> None:
        self.watched: deque[tuple[Tensor, Tensor]] = deque()
        self.ever_handed_out = False
        self._by_address: dict[int, Tensor | None] = {}

    def __getstate__(self) -> dict[str, object]:
        """Nobody holds views of a copy."""
        return vars(self) | {"watched": deque(), "_by_address": {}}

    def with_own_size(self, home: Tensor) -> Tensor | None:
        """A new view, or None if the device has no such views."""
        address = home.data_ptr()
        if address not in self._by_address:
            self._by_address[address] = memory.with_own_size(home)
        view = self._by_address[address]
        return None if view is None else memory.shaped(view, home.shape)

    def hand_out(self, home: Tensor) -> Tensor:
        """A new view of `home`, which may be loaded into."""
        self.ever_handed_out = True
        view = self.with_own_size(home)
        self.watched.append((memory.shaped(home, home.shape) if view is None else view, home))
        return self.watched[-1][0]

    def take_in(self) -> None:
        """Copies each view that has left its memory back into it, and makes it a view again."""
        kept: deque[tuple[Tensor, Tensor]] = deque()
        while self.watched:
            view, home = self.watched.popleft()
            if view.data_ptr() != home.data_ptr():
                memory.write(home, view)
                exact = self.with_own_size(home)
                memory.alias(view, home if exact is None else exact)
            # The caller may drop a view just after loading, so it is held until here, and then only if they hold it.
            reference = weakref.ref(view)
            del view
            if (alive := reference()) is not None:
                kept.append((alive, home))
        self.watched = kept
