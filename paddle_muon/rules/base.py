"""What an update rule declares, and what it is given to update."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..backends.base import AdamCoefficients, Array, Coefficient
from ..core.layout import Side
from ..core.options import Options
from ..ortho.methods import Orthogonalizer
from ..params.forms import Split
from ..params.specs import ParamSlice, ParamSpec


@dataclass(frozen=True)
class Slot:
    """One fp32 state tensor of a parameter, such as its momentum. It starts at zero."""

    name: str
    unit_size: int
    """How many of its numbers belong to each unit of the parameter. Ranks divide it between units."""
    shape: tuple[int, ...]
    """On one tensor-parallel rank."""
    split: Split | None
    per_element: bool = False
    """Whether it has one number for each element of the parameter."""
    dtype: str = "float32"
    """Only an encoding of the state sets another."""
    view: int | None = None
    """The number of the layout's view whose blocks it belongs to. Its shape then starts with [experts, blocks]."""

    @staticmethod
    def like(spec: ParamSpec, name: str) -> Slot:
        return Slot(name, spec.unit_size, tuple(spec.shape), spec.split, per_element=True)


@dataclass(frozen=True)
class Settings:
    """One step's hyperparameters. Each is a float, or for a blockwise rule may be an array of [blocks, 1, 1]."""

    rate: Coefficient
    decay: Coefficient
    keep: Coefficient
    """What the decay leaves of a weight: 1 - rate decay."""
    momentum: Coefficient
    adam: AdamCoefficients
    grad_scale: Any
    """What the gradient is still to be multiplied by: None, or a Paddle tensor of [1] or [blocks, 1, 1]."""


@dataclass(frozen=True)
class Segment:
    """Some consecutive slices of a batch, as flat arrays of the backend. A rule updates them in place."""

    slices: Sequence[ParamSlice]
    units: int
    grad: Array
    """Read only."""
    weight: Array
    """In fp32: the master weight, where there is one."""
    state: dict[str, Array]
    rounded: Array | None
    """The half-precision weight, where the backend's `descend` refreshes that too."""


class Peers(Protocol):
    """The tensor-parallel ranks that hold the rest of a block."""

    @property
    def degree(self) -> int: ...

    def orthogonalize(self, x: Array, active: Array, split: Side, sized: bool) -> tuple[Array, Coefficient]:
        """A block whose `active` is zero on every rank gives zero. With the result come its gains, if `sized`."""

    def of_normalized(self, x: Array, split: Side, sized: bool) -> tuple[Array, Coefficient]:
        """The same for blocks that are divided by their whole norms, and so can travel in the products' dtype."""

    def whole_norms(self, norms: Array) -> Array:
        """From those of this rank's shards, at any magnitude."""

    def total(self, x: Array) -> Array: ...


class UpdateSample(Protocol):
    """Takes a rule's update, before the rate and the decay, for `metrics()`."""

    def add_update(self, segment: Segment, update: Array) -> None: ...

    def add_block_updates(self, indices: np.ndarray, update: Array, scale: Coefficient) -> None:
        """`indices` has the `ParamSpec.index` of each block's parameter."""


@dataclass(frozen=True)
class Work:
    """What a rule updates in one call: the slices of one batch that have a gradient."""

    spec: ParamSpec
    """The first parameter. The others have its layout and dtype."""
    segments: Sequence[Segment]
    settings_of: Callable[[np.ndarray], Settings]
    """Takes the `ParamSpec.index` of each block's parameter."""
    settings: Any
    """For a rule that is not blockwise, the `Settings` of all of its slices."""
    peers: Peers
    cache: dict[Any, Any]
    """The rule's own. It lasts for as long as the same slices are updated together."""
    sample: UpdateSample | None = None
    """Only in a step that `metrics_every` picks. A rule that leaves it alone has no `update_rms`."""


class Rule(ABC):
    """An optimizer's mathematics, and the state that it needs. Sharding, offload and checkpoints follow from this."""

    blockwise = False
    """If set, it updates blocks with the backend's block primitives, and its slices may have different settings."""
    counts_steps = False
    """Whether it reads the powers in `Settings.adam`."""
    tensor_sums = 0
    """How many sums over the whole tensor it needs before it can update any slice. See `partial_sums`."""

    def __init__(self, options: Options, ortho: Orthogonalizer) -> None:
        self.options = options
        self.ortho = ortho

    @abstractmethod
    def applies_to(self, spec: ParamSpec) -> bool: ...

    @abstractmethod
    def slots(self, spec: ParamSpec) -> list[Slot]:
        """Its state for this parameter. A master weight is added for it."""

    @abstractmethod
    def update(self, work: Work) -> None: ...

    def require_workable(self, spec: ParamSpec) -> None:  # noqa: B027
        """Raises if it cannot update this parameter."""

    def cost(self, spec: ParamSpec) -> float:
        """The FLOPs for one unit, by which ranks share the work. With zero they share by memory alone."""
        return 0.0

    def partial_sums(self, work: Work) -> list[Array]:
        """One slice's share of each of `tensor_sums`, in float64. It must change nothing."""
        raise NotImplementedError

    def rate_and_decay(self, settings: Settings, sums: Sequence[float]) -> tuple[float, float]:
        """What `update` is to use for a tensor with these sums."""
        raise NotImplementedError
