"""The primitives in NumPy and BLAS, on views of Paddle's CPU memory."""

from __future__ import annotations

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._paddle import memory
from ..core.layout import BlockView, block_offsets
from . import lapack, paddle_ops
from .banded import Banded
from .base import TINY, AdamCoefficients, Backend, BlockOperands, Coefficient, Job, Operands, Rates
from .blas_products import MIRRORED_FROM, Products, gram_is_faster
from .cpu import Workspace, native_threads, share_out, strided, thread_count

_LARGEST_COMPLETION = 10.0  # What completing a square may add to the diagonal. More would round its digits away.
_LONGEST_JOB = 8  # Times `job_elements`.
_LEAST_JOB = 1 << 16  # Elements. Handing less to another thread costs more than it saves.
_THREADED_FROM = 512  # For shorter sides, BLAS's threads spend longer meeting than they save.
_THREADED_REDUCTION_FROM = 768
_HARMLESS = 2e-7  # Rounding gives R negative eigenvalues. Past this size, a gain of 1,000 could make them explode.
_CHUNK = 1 << 17  # Elements: few enough to stay in the cache, and enough that threads seldom wait for the GIL.


@functools.lru_cache(maxsize=4096)
def _memory_order(view: BlockView) -> tuple[Sequence[int], ...]:
    """The sizes of its axes; their order from the longest stride down; and their sizes and strides in that order."""
    order = sorted(range(len(view.dims)), key=lambda axis: -view.dims[axis][1])
    return [size for size, _ in view.dims], order, *zip(*(view.dims[axis] for axis in order))


def _in_chunks(
    parts: Sequence[BlockOperands], blocks: np.ndarray, fields: Sequence[str], *factors: Coefficient, write: bool = True
) -> Iterator[list[Any]]:
    """Matching chunks of `blocks`, of the parts' `fields` and of `factors`, short enough to stay in the cache together.

    They follow the fields' memory, since `blocks` is in the cache already. A strided field comes as a copy, on which
    NumPy is faster. With `write`, the last field's copy is put back.
    """
    start = 0
    for operands, view in parts:
        shape, order, sizes, strides = _memory_order(view)
        arrays = [strided(getattr(operands, field), view.offset, sizes, strides) for field in fields]
        own = slice(start, start + view.shape[0])
        start = own.stop
        mine = blocks[own].reshape(shape).transpose(order)
        spread = [
            x if isinstance(x, float) else np.broadcast_to(x[own], view.shape).reshape(shape).transpose(order)
            for x in factors
        ]
        step = max(1, sizes[0] * _CHUNK // view.size)
        for lo in range(0, sizes[0], step):
            chunks = [array[lo : lo + step] for array in arrays]
            dense = [np.ascontiguousarray(each) for each in chunks]
            yield [mine[lo : lo + step], *dense, *(x if isinstance(x, float) else x[lo : lo + step] for x in spread)]
            if write and dense[-1] is not chunks[-1]:
                chunks[-1][...] = dense[-1]


@functools.lru_cache(maxsize=4096)
def _first_elements(view: BlockView) -> np.ndarray:
    return view.offset + block_offsets(view.batch)


def _have_gradients(parts: Sequence[BlockOperands]) -> np.ndarray | None:
    """Each block's first element nearly always settles it."""
    if all(np.count_nonzero(operands.grad[_first_elements(view)]) == view.shape[0] for operands, view in parts):
        return None

    def look(grad: np.ndarray, view: BlockView) -> np.ndarray:
        sizes, strides = zip(*view.batch, *view.rows, *view.cols, (1, 1))
        return strided(grad, view.offset, sizes, strides).any(tuple(range(len(view.batch), len(sizes)))).ravel()

    return np.concatenate([look(operands.grad, view) for operands, view in parts]).astype(np.float32).reshape(-1, 1, 1)


def _add_to_diagonals(z: np.ndarray, value: float) -> np.ndarray:
    diagonals = z.reshape(len(z), -1)[:, :: z.shape[1] + 1]
    diagonals += value
    return z


def _inner_products(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In chunks: a longer fp32 sum drifts, and a block whose norm is left above 1 may diverge."""
    rows, columns = x.reshape(len(x), 1, -1), y.reshape(len(y), -1, 1)
    starts = range(0, rows.shape[2], _CHUNK)
    return functools.reduce(np.add, (rows[..., lo : lo + _CHUNK] @ columns[:, lo : lo + _CHUNK] for lo in starts))


def _squares(x: np.ndarray) -> np.ndarray:
    return _inner_products(x, x)


class BlasBackend(Backend):
    name = "blas"
    rates = Rates(symmetric=0.62, polynomial=(4.0, 800.0))
    join_below = 1 << 11
    job_elements = 1 << 18

    def __init__(self) -> None:
        self._threads = self._blas_threads = 1
        self._workspace = Workspace()
        self._products = Products(self._workspace)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._threads = thread_count()
        with native_threads("blas", 1), native_threads("openmp", 1):
            yield

    def run(self, work: Callable[[Job], None], jobs: Sequence[Job], *, in_turn: bool = False, side: int = 0) -> None:
        """One thread for each job, unless so few are left that BLAS's own threads do better."""
        few = len(jobs) if in_turn else len(jobs) % self._threads
        if not in_turn and (2 * few > self._threads or side < _THREADED_FROM):
            few = 0
        many, last = jobs[: len(jobs) - few], jobs[len(jobs) - few :]
        if self._threads > 1 and len(many) > 1:
            share_out(work, many, self._threads)
        else:
            super().run(work, many)
        if last:
            self._blas_threads = self._threads if side >= _THREADED_FROM else 1
            with native_threads("blas", self._blas_threads):
                super().run(work, last)
            self._blas_threads = 1

    def _on_one_thread(self) -> contextlib.AbstractContextManager[Any]:
        return native_threads("blas", 1) if self._blas_threads > 1 else contextlib.nullcontext()

    def job_size(self, elements: int, aspect: int) -> int:
        """Equal jobs, and as many for each thread. Of long blocks, only the Gram matrices need stay in the cache."""
        most = self.job_elements * min(aspect, _LONGEST_JOB)
        jobs = -(-elements // (most * self._threads)) * self._threads
        return max(_LEAST_JOB, -(-elements // jobs))

    def view(self, tensor: Any) -> np.ndarray:
        return memory.to_numpy(tensor)

    def tensor(self, x: np.ndarray) -> Any:
        return memory.from_numpy(np.array(x, order="C"))

    def per_block(self, values: Any) -> np.ndarray:
        return values.astype(np.float32).reshape(-1, 1, 1)

    def cast(self, x: np.ndarray, dtype: str) -> np.ndarray:
        return x.astype(dtype, copy=False)

    def sum(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return x.sum(axes, keepdims=True)

    def at_least(self, x: np.ndarray, floor: float) -> np.ndarray:
        return np.maximum(x, floor)

    def at_most(self, x: np.ndarray, ceiling: float) -> np.ndarray:
        return np.minimum(x, ceiling)

    def norms(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.sqrt(_squares(x))

    def safe_norms(self, x: np.ndarray) -> np.ndarray:
        norms = self.norms(x)
        return norms if ((norms > 1e-12) & (norms < 1e18)).all() else super().safe_norms(x)

    def joined(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def overlaps(self, x: np.ndarray, update: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        update = self.cast(update, "float32")
        return _inner_products(self.cast(x, "float32"), update), self.norms(update)

    def normalize(self, x: np.ndarray, dtype: str, norms: Any = None, mask: np.ndarray | None = None) -> np.ndarray:
        with np.errstate(all="ignore"):
            squares = _squares(x)
            in_range = (squares > 1e-20) & (squares < 1e30)
            if not in_range.all():  # Some squares left fp32's range.
                x /= np.where(in_range, 1, np.maximum(np.abs(x).max((1, 2), keepdims=True), TINY))
                squares = _squares(x)
            x *= np.maximum(squares, TINY) ** -0.5 * (1 if mask is None else mask)
        return self.cast(x, dtype)

    def gram(self, x: np.ndarray) -> np.ndarray:
        return self._products.gram(x, columns=x.shape[1] > x.shape[2])

    def _shifted(self, z: np.ndarray, alpha: float, beta: float) -> np.ndarray:
        """alpha Z + beta I. In fp32, folding the accumulate term into a factor like this loses nothing."""
        if alpha == 1 and beta == 0:
            return z
        return _add_to_diagonals(np.multiply(z, alpha, out=self._workspace.empty(z.shape, z.dtype)), beta)

    def symmetric(self, a: np.ndarray, b: np.ndarray, alpha: float, c: np.ndarray, beta: float) -> np.ndarray:
        # A small product is not quite symmetric, and squaring it with syrk would triple the Gram method's error.
        if a is not b or a.shape[1] < MIRRORED_FROM:
            return self._products.commuting(c, self._shifted(b if c is a else a, alpha, beta))
        out = self._products.gram(a, columns=True)
        out *= alpha
        out += np.multiply(c, beta, out=self._workspace.empty(c.shape, c.dtype))
        return out

    def quadratic(self, r: np.ndarray, alpha: float, beta: float) -> np.ndarray:
        """By completing the square, where syrk is faster than a general product."""
        if not (beta**2 < 4 * alpha * _LARGEST_COMPLETION and gram_is_faster(r.shape[1])):
            return super().quadratic(r, alpha, beta)
        root = math.sqrt(alpha)
        shift = beta / (2 * root)
        return _add_to_diagonals(self._products.gram(self._shifted(r, root, shift), columns=True), -(shift**2))

    def apply(self, q: np.ndarray, x: np.ndarray, beta: float = 0.0) -> np.ndarray:
        q = self._shifted(q, 1.0, beta)
        return self._products.general(x, q) if x.shape[1] > x.shape[2] else self._products.general(q, x)

    def fold_identity(self, z: np.ndarray, value: float) -> tuple[np.ndarray, float]:
        return _add_to_diagonals(z, value), 0.0

    def add_identity(self, z: np.ndarray, value: float) -> np.ndarray:
        return self._shifted(z, 1.0, value)

    def polynomial(self, r: np.ndarray, function: Callable[[Any], Any]) -> np.ndarray:
        r = np.ascontiguousarray(r)
        # The many short BLAS calls gain little from threads, and crawl if those have to share a core.
        with self._on_one_thread() if r.shape[1] < _THREADED_REDUCTION_FROM else contextlib.nullcontext():
            for block in r:
                if not math.isfinite(block.trace()):
                    block[...] = np.nan  # It flows on, as in the other methods.
                elif block.dtype != np.float32 or not self._through_tridiagonal(block, function):
                    self._through_eigenvalues(block, function)
        return r

    def _through_eigenvalues(self, r: np.ndarray, function: Callable[[Any], Any]) -> None:
        """In float64. It serves long schedules, whose polynomials would fill the band, and blocks that need it."""
        vectors = r.astype(np.float64)
        values = lapack.eigh(vectors, self._workspace.empty)
        roots = np.maximum(function(np.maximum(values, 0.0)), 0.0) ** 0.5
        lapack.syrk((vectors * roots[:, None]).astype(r.dtype, copy=False), r, columns=True)

    def _through_tridiagonal(self, r: np.ndarray, function: Callable[[Any], Any]) -> bool:
        """With R = H T Ht, f(R) is H f(T) Ht. That is faster than finding T's eigenvectors.

        Returns False, and leaves R alone, if fp32 has blurred the small eigenvalues too much.
        """
        reflectors = self._workspace.copy(r)
        diagonal, beside, factors = lapack.tridiagonalize(reflectors)
        if not lapack.is_positive_definite(diagonal, beside, _HARMLESS):
            return False
        with self._on_one_thread():
            result = function(Banded.tridiagonal(diagonal, beside))
        result.write_to(r)
        lapack.reflect(r, result.width, reflectors, factors)
        return True

    def solve_lower(self, g: np.ndarray, x: np.ndarray, floor: float) -> np.ndarray:
        solved = np.array(x, order="C")
        for lower, block in zip(g, solved):
            np.fill_diagonal(lower, np.maximum(lower.diagonal(), floor))
            lapack.solve_lower(lower, block, columns=x.shape[1] > x.shape[2])
        return solved

    def _blocks(self, parts: Sequence[BlockOperands]) -> np.ndarray:
        return self._workspace.empty((sum(view.shape[0] for _, view in parts), *parts[0][1].shape[1:]))

    def directions(
        self, parts: Sequence[BlockOperands], momentum: Coefficient, nesterov: bool, grad_scale: Any
    ) -> tuple[np.ndarray, Any, np.ndarray | None]:
        scale = (
            1.0 if grad_scale is None else grad_scale.item() if len(grad_scale.shape) == 1 else self.view(grad_scale)
        )
        blocks, factors = self._blocks(parts), (momentum, (1 - momentum) * scale)
        for u, grad, moment, kept, added in _in_chunks(parts, blocks, ("grad", "moment1"), *factors):
            fresh = grad * added
            moment *= kept
            moment += fresh
            if nesterov:
                fresh += moment * kept
            u[...] = fresh if nesterov else moment
        return blocks, None, _have_gradients(parts)

    def weights(self, parts: Sequence[BlockOperands]) -> np.ndarray:
        blocks = self._blocks(parts)
        for share, weight in _in_chunks(parts, blocks, ("weight",), write=False):
            share[...] = weight
        return blocks

    def descend(self, parts: Sequence[BlockOperands], update: np.ndarray, keep: Coefficient, rate: Coefficient) -> None:
        for step, weight, kept, taken in _in_chunks(parts, update, ("weight",), keep, rate):
            if not (isinstance(kept, float) and kept == 1):
                weight *= kept
            step = np.ascontiguousarray(step)
            step *= taken
            weight -= step

    def adamw(
        self, operands: Operands, coefficients: AdamCoefficients, keep: float, rate: float, grad_scale: Any
    ) -> None:
        grad = operands.grad
        if grad_scale is not None:
            grad = np.multiply(grad, grad_scale.item(), out=self._workspace.empty(grad.shape))
        arrays: tuple[Any, ...] = (grad, operands.weight, operands.moment1, operands.moment2, operands.moment2_max)
        tensors = (memory.from_numpy(array) for array in arrays if array is not None)
        paddle_ops.adamw(Operands(*tensors), coefficients, keep, rate, None)

    def squared_norm(self, tensors: Iterable[Any]) -> Any:
        total, step = 0.0, 8 * _CHUNK
        with np.errstate(all="ignore"):
            for tensor in tensors:
                vector = self.view(memory.fp32(tensor))
                for lo in range(0, len(vector), step):
                    total += float(np.dot(vector[lo : lo + step], vector[lo : lo + step]))
            return memory.from_numpy(np.array([total], np.float32))

    def checksum(self, tensors: Sequence[Any]) -> Any:
        value = 0
        for tensor in tensors:
            value = zlib.crc32(memory.host_bytes(tensor).data, value)
        return memory.from_numpy(np.array([value], np.int64))
