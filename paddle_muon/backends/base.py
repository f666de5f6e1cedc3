"""The primitives that `ortho/` and `rules/` are written in.

Arrays are a backend's own type. Beyond these methods, callers use only `shape`, `reshape`, slicing and
broadcasting arithmetic, which NumPy arrays and Paddle tensors share.
"""

from __future__ import annotations

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from ..core.layout import BlockView, Layout

Array = Any
Coefficient = Any
"""A float, or an fp32 array of [blocks, 1, 1] that gives each block its own value."""
Job = TypeVar("Job")

TINY = 1e-37
"""The least divisor. It is just above fp32's smallest normal number, so it only keeps 0 / 0 at zero."""


def is_per_block(x: Any) -> bool:
    return len(getattr(x, "shape", ())) == 3


@dataclass(frozen=True)
class Rates:
    """What a backend's primitives cost, relative to a plain matrix product of the same size."""

    symmetric: float = 1.0
    polynomial: tuple[float, float] | None = None
    """(a, b) where that of an fp32 n x n matrix costs a + (b / n)^2 products; None where it never pays."""


@dataclass(frozen=True)
class Operands:
    """Flat, equally long arrays of some consecutive parameter slices. The rules update them in place."""

    grad: Array
    """Read only. fp32, except on a backend with `converts` set."""
    weight: Array
    """fp32: the master weight where there is one."""
    moment1: Array
    moment2: Array | None = None
    moment2_max: Array | None = None
    """For AMSGrad."""
    rounded: Array | None = None
    """The half-precision weight, given only to a backend with `converts` set, which must refresh it."""


BlockOperands = tuple[Operands, BlockView]
"""Some blocks of some operands. The `parts` of one call have equal block shapes, and stack in order."""


@dataclass(frozen=True)
class AdamCoefficients:
    beta1: float
    beta2: float
    epsilon: float
    beta1_pow: float
    beta2_pow: float
    """These two are the betas to the power of this step's number."""


class StateKernels(Protocol):
    """Passes over state and weights that a backend has kernels for. `state/encodings.py` defines their results."""

    def scatter(self, vector: Array, targets: Sequence[Array]) -> None: ...

    def remainders(self, master: Array, weight: Array, remainder: Array, *, encode: bool) -> None: ...

    def int8(
        self, values: Array, integers: Array, scales: Array, view: BlockView, length: int, slack: float | None
    ) -> None: ...


class Backend(ABC):
    name: str
    rates = Rates()
    product_dtypes: tuple[str, ...] = ("float32",)
    """The dtypes that it can multiply in, fastest safe one first."""
    join_below = sys.maxsize
    """Slices with fewer elements are concatenated, so that they share each elementwise call."""
    job_elements = sys.maxsize
    """The most elements of square blocks that it wants in one job of `run`, unless one block is larger."""
    converts = False
    """Whether `directions` takes half-precision gradients and momentum, and `descend` writes `Operands.rounded`."""
    state_passes: StateKernels | None = None
    why_no_kernels: str | None = None
    """If "auto" chose it on an NVIDIA card, what was wrong with the Triton kernels."""

    def problem_with(self, layout: Layout, weight_dtype: str, dtype: str, slice_length: int = 0) -> str | None:
        """Why it cannot be trusted with such a weight and products in `dtype`, in a sentence. It may try them out.

        `slice_length` is that of this rank's flat slice of the weight's state, if it is cut so.
        """
        return None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Holds threads and workspaces for the length of one step."""
        yield

    def run(self, work: Callable[[Job], None], jobs: Sequence[Job], *, in_turn: bool = False, side: int = 0) -> None:
        """Calls `work` on each job: in order and on this thread if `in_turn`, else as suits the backend.

        `side` is the shorter side of the matrices that the jobs multiply.
        """
        for job in jobs:
            work(job)

    def job_size(self, elements: int, aspect: int) -> int:
        """The most that a job should hold, of so many elements in blocks at least `aspect` times as long as wide."""
        return self.job_elements

    def view(self, tensor: Any) -> Array:
        """A Paddle tensor's memory as an array."""
        return tensor

    def tensor(self, x: Array) -> Any:
        """An array as a Paddle tensor."""
        return x

    # Small arithmetic.

    @abstractmethod
    def per_block(self, values: Any) -> Coefficient:
        """From a NumPy vector with a value for each block."""

    @abstractmethod
    def cast(self, x: Array, dtype: str) -> Array: ...

    @abstractmethod
    def sum(self, x: Array, axes: tuple[int, ...]) -> Array:
        """Keeps the summed axes, with size 1."""

    @abstractmethod
    def at_least(self, x: Array, floor: float) -> Array: ...

    @abstractmethod
    def at_most(self, x: Array, ceiling: float) -> Array: ...

    @abstractmethod
    def norms(self, x: Array) -> Array:
        """Each block's Frobenius norm, as [blocks, 1, 1]. It may overflow or underflow."""

    def safe_norms(self, x: Array) -> Array:
        """The same of fp32 blocks, at any magnitude."""
        return self.cast(self.norms(self.cast(x, "float64")), "float32")

    def scaled(self, x: Array, factors: Array, dtype: str) -> Array:
        """Each fp32 block times its factor, cast to `dtype`. May overwrite `x`."""
        return self.cast(x * factors, dtype)

    @abstractmethod
    def joined(self, arrays: Sequence[Array]) -> Array:
        """Along their first axis. A single one is not copied."""

    def scatter(self, x: Array, targets: Sequence[Array]) -> None:
        """Cuts `x` along its first axis, and copies the parts into contiguous arrays of its dtype."""
        start = 0
        for target in targets:
            target[...] = x[start : start + target.shape[0]]
            start += target.shape[0]

    def overlaps(self, x: Array, update: Array) -> tuple[Array, Array]:
        """For each block in fp32, the inner product of the two, and the norm of `update`."""
        update = self.cast(update, "float32")
        return self.sum(self.sum(self.cast(x, "float32") * update, (2,)), (1,)), self.norms(update)

    # Linear algebra on [blocks, rows, cols]. A block is *tall* if rows > cols, and n is its shorter side.

    @abstractmethod
    def normalize(self, x: Array, dtype: str, norms: Any = None, mask: Array | None = None) -> Array:
        """Each fp32 block over its Frobenius norm, at any magnitude, cast to `dtype`. May overwrite `x`.

        `norms` is the hint from `directions`, or None. `mask` is 0 for the blocks that are to be zero, and else 1.
        """

    @abstractmethod
    def gram(self, x: Array) -> Array:
        """The n x n product: X Xt, or Xt X if tall."""

    @abstractmethod
    def symmetric(self, a: Array, b: Array, alpha: float, c: Array, beta: float) -> Array:
        """alpha A B + beta C, for symmetric A and B that commute. C is A or B."""

    def quadratic(self, r: Array, alpha: float, beta: float) -> Array:
        """alpha R R + beta R, for an R that `gram` has returned."""
        return self.symmetric(r, r, alpha, r, beta)

    @abstractmethod
    def apply(self, q: Array, x: Array, beta: float = 0.0) -> Array:
        """Q X + beta X, or X Q + beta X if tall, for symmetric Q."""

    @abstractmethod
    def add_identity(self, z: Array, value: float) -> Array:
        """Z + value I."""

    def fold_identity(self, z: Array, value: float) -> tuple[Array, float]:
        """Z + value I as a matrix, and the multiple of I that is left to later products. May overwrite `z`.

        In half precision all of it is left: it would swamp Z's diagonal.
        """
        return z, value

    @abstractmethod
    def polynomial(self, r: Array, function: Callable[[Any], Any]) -> Array:
        """A polynomial of the Gram matrix R, positive on its eigenvalues. May overwrite `r`.

        `function` evaluates it with + and * alone, on whatever float64 form of R is cheap to compute with.
        """

    @abstractmethod
    def solve_lower(self, g: Array, x: Array, floor: float) -> Array:
        """Solves L Y = X along X's shorter side. L is G's lower triangle, its diagonal at least `floor`."""

    # Elementwise work on state. `grad_scale` multiplies G. It is None, or an fp32 tensor of [1] or [blocks, 1, 1].

    @abstractmethod
    def directions(
        self, parts: Sequence[BlockOperands], momentum: Coefficient, nesterov: bool, grad_scale: Any
    ) -> tuple[Array, Any, Array | None]:
        """Advances the momentum of `parts`.

        Returns their U as new fp32 blocks; a hint for `normalize`; and [blocks, 1, 1] numbers that are zero for the
        blocks whose gradient is all zero, or None if it knows that there are no such blocks.
        """

    def norms_after_directions(
        self, parts: Sequence[BlockOperands], x: Array, hint: Any, active: Array | None
    ) -> tuple[Array, Array]:
        """Of each block's direction and unscaled gradient, given what `directions` has just returned."""
        gradients = self.weights([(replace(operands, weight=operands.grad), view) for operands, view in parts])
        return self.safe_norms(x), self.safe_norms(gradients)

    @abstractmethod
    def weights(self, parts: Sequence[BlockOperands]) -> Array:
        """The weights of `parts` as blocks, not to be written to."""

    @abstractmethod
    def descend(self, parts: Sequence[BlockOperands], update: Array, keep: Coefficient, rate: Coefficient) -> None:
        """W = keep W - rate update. May overwrite `update`."""

    @abstractmethod
    def adamw(
        self, operands: Operands, coefficients: AdamCoefficients, keep: float, rate: float, grad_scale: Any
    ) -> None:
        """Advances both moments, then W = keep W - rate (bias-corrected Adam direction)."""

    @abstractmethod
    def squared_norm(self, tensors: Iterable[Any]) -> Any:
        """The sum of squares over one or more flat Paddle tensors, as an fp32 tensor of shape [1]."""

    @abstractmethod
    def checksum(self, tensors: Sequence[Any]) -> Any:
        """Of flat half-precision Paddle tensors, end to end: an int64 vector that an edit changes.

        No edit of one element escapes it. One of several could, but only by a coincidence.
        """
