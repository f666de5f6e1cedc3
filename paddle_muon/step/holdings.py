"""This rank's pieces and their state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..device import Device, common_device
from ..options import Options
from ..ortho import Orthogonalizer
from ..params.entries import Entry
from ..params.forms import Split
from ..state.store import State, Store
from ..state.views import WritableViews
from .pieces import Batch, Piece, make_batches, slots_of
from .placement import Placement, Weights


@dataclass(frozen=True)
class Shard:
    """Numbers `start` to `stop` of one slot of one parameter's state, flattened."""

    entry: Entry
    slot: str
    start: int
    stop: int
    values: Tensor


class Holdings:
    def __init__(
        self,
        entries: list[Entry],
        options: Options,
        equip: Callable[[Device], tuple[Orthogonalizer, Store]],
        placement: Placement,
        likeness: Callable[[Entry], Hashable],
    ) -> None:
        self.entries = entries
        self.options = options
        self._equip = equip
        self.device = device_of(entries)
        self.ortho, self.store = equip(self.device)
        self.views = WritableViews()
        self.placement = placement
        self._likeness = likeness
        self.multi_precision = True
        self.started = False
        """Whether the state is worth keeping: a step was taken, or state was loaded."""
        self.batches: list[Batch] = []
        self._shelves: list[Batch] = []
        """The batches before the long ones were cut. The store keeps each one's state in one place."""
        self.placed: dict[Entry, tuple[object, bool]] = {}
        """Every parameter with state on some rank; its dtype, and whether it has a master weight."""
        self._unallocated: list[Batch] = []
        self._unsettled: list[Batch] = []
        # Kept on the host as Paddle's AdamW keeps them: beta1 and beta2 to the power of the next step's number.
        self.powers = np.empty((len(entries), 2), np.float32)
        self.powers[:] = options.adam_beta1, options.adam_beta2

    @property
    def pieces(self) -> list[Piece]:
        return [piece for batch in self.batches for piece in batch.pieces]

    def _traits(self, entry: Entry) -> tuple[object, bool]:
        return entry.param.dtype, self.multi_precision and entry.param.dtype in internals.HALF

    def slots(self, entry: Entry) -> dict[str, int]:
        return slots_of(entry, self._traits(entry)[1], self.options.normuon_beta is not None)

    def slot_geometry(self, entry: Entry, slot: str) -> tuple[tuple[int, ...], Split | None]:
        """A slot's shape on this rank, and how tensor parallelism shares it."""
        if not slot.startswith("neurons"):
            return tuple(entry.param.shape), entry.split
        layout, split = entry.layout, entry.split
        stack = layout.stacks[int(slot.removeprefix("neurons"))]
        shape = (layout.units, stack.shape[0], stack.shape[2])
        if split is None or stack.split == "rows":
            return shape, None
        between_experts = entry.route.form.kind == "in_out" and split.axis < len(entry.param.shape) - 2
        axis = 2 if stack.split else 0 if between_experts else 1
        whole = axis == 2 and shape[2] == sum(split.segments)
        return shape, Split(axis, split.degree, split.segments if whole else (shape[axis],))

    def weigh(self, entry: Entry) -> Weights:
        blocks = entry.layout.unit_blocks().items() if entry.is_muon else ()
        return Weights(sum(n * self.ortho.cost(*shape) for shape, n in blocks), 4 * sum(self.slots(entry).values()))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Every use of the state is inside this. Until there is state, it follows a model that has moved."""
        if not self.started and (device := device_of(self.entries)) is not self.device:
            if len(self._unallocated) < len(self._shelves):
                self.require_in_place(list(self.placed))
            equipment = self._equip(device)
            self.reset()
            self.device, (self.ortho, self.store) = device, equipment
        with self.device.plain_arithmetic():
            self.views.take_in()
            yield
            if self.views:  # Their holder may read them at any time.
                self.store.synchronize()

    def require_in_place(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if Device.of(entry.param) is not self.device or internals.is_pinned(entry.param):
                raise ValueError(
                    f"{entry.name} is on {entry.param.place}, but the optimizer's state is on {self.device.name}. "
                    f'Move it back with model.to("{self.device.name}"). To change device, build a new optimizer, '
                    "and give it this one's state_dict()."
                )

    def has_values(self) -> bool:
        """Whether dropping the state would lose anything. Paddle's loader fills views of it without telling us."""
        if self.started or not self.views.ever_handed_out:
            return self.started
        with self.device.plain_arithmetic():
            self.views.take_in()
            return any(shard.values.numpy().any() for shard in self.resting_shards() if shard.slot != "master")

    def _may_replan(self) -> bool:
        return not (self.started or self.views.ever_handed_out)

    def plan_holds(self) -> bool:
        """Whether the next step will keep the plan: no parameter was cast, moved or frozen since it was made."""
        return all(
            traits == self._traits(entry)
            and Device.of(entry.param) is self.device
            and not (entry.param.stop_gradient and self._may_replan())
            for entry, traits in self.placed.items()
        )

    def reset(self) -> None:
        self.store.clear()
        self.views = WritableViews()
        self.placement.forget()
        self.batches, self._shelves, self._unallocated, self._unsettled, self.placed = [], [], [], [], {}
        self.powers[:] = self.options.adam_beta1, self.options.adam_beta2
        self.started = False

    def plan(self, entries: Sequence[Entry]) -> None:
        """Places those of `entries` that are new. Allocates no state."""
        recast = [entry for entry, traits in self.placed.items() if traits != self._traits(entry)]
        if recast and self.has_values():
            entry = recast[0]
            raise RuntimeError(
                f"{entry.name} was {internals.dtype_name(self.placed[entry][0])} when its state was made, and is "
                f"now {internals.dtype_name(entry.param.dtype)} (multi_precision={self.multi_precision}). Cast the "
                "model before the first step, or build a new optimizer."
            )
        if recast or (self._may_replan() and not set(self.placed) <= set(entries)):
            self.reset()
        new = [entry for entry in entries if entry not in self.placed]
        if new:
            for entry in new:
                require_steppable(entry)
            self.require_in_place(new)
            pieces = self.placement.place(new, self.weigh)
            shelves = make_batches(pieces, self.slots, self._likeness, self.options.max_elements)
            batches = [batch for shelf in shelves for batch in shelf.cut(self.options.max_elements)]
            self.placed |= {entry: self._traits(entry) for entry in new}
            self.batches += batches
            self._shelves += shelves
            self._unallocated += shelves
            self._unsettled += [batch for batch in batches if "master" in batch.slots]

    def allocate(self) -> None:
        """Makes the state. Until `start`, master weights follow any change to the weights."""
        if self._unallocated:
            self.store.add({batch: batch.lengths() for batch in self._unallocated})
            self._unallocated = []
        for batch, state in self.lend(self._unsettled):
            for piece, position in batch.placed():
                weight, master = piece.weight(), batch.share(state, position, piece.units)["master"]
                # A master that was loaded in place rounds to its weight, and is the more exact of the two.
                wide = weight.astype("float32")
                paddle.assign(paddle.where(master.astype(weight.dtype).astype("float32") == wide, master, wide), master)

    def start(self) -> None:
        self._unsettled = []
        self.started = True

    def lend(self, batches: Sequence[Batch], *, write: bool = True) -> Iterator[tuple[Batch, State]]:
        if batches:
            for number, state in enumerate(self.store.lend([batch.window() for batch in batches], write=write)):
                yield batches[number], state

    def shards(self, batch: Batch, state: State) -> Iterator[Shard]:
        """The one description of the state, for state dicts and checkpoints."""
        for piece, position in batch.placed():
            for slot, values in batch.share(state, position, piece.units).items():
                width = batch.slots[slot]
                yield Shard(piece.entry, slot, piece.first * width, piece.last * width, values)

    def resting_shards(self) -> Iterator[Shard]:
        """Live views, wherever the store keeps them: one for each slot of each parameter that has a piece here."""
        for batch in self._shelves:
            yield from self.shards(batch, self.store.home(batch))


def device_of(entries: Sequence[Entry]) -> Device:
    """Frozen parameters may be elsewhere."""
    trainable = [entry for entry in entries if not entry.param.stop_gradient and entry.size]
    return common_device({entry.name: entry.param for entry in trainable or entries[:1]})


def require_steppable(entry: Entry) -> None:
    param = entry.param
    if param.dtype not in (paddle.float32, *internals.HALF):
        raise TypeError(
            f"{entry.name} is {internals.dtype_name(param.dtype)}. Muon updates float32, bfloat16 and float16 "
            "parameters: cast it, or leave it out of parameters."
        )
    if not param._is_initialized() or not param.is_contiguous():
        raise ValueError(f"{entry.name} has no contiguous memory of its own. Initialise it, or make it contiguous.")
