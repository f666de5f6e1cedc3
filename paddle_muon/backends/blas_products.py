"""Products of stacks of NumPy matrices, each by the BLAS call that is fastest at its size."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from . import lapack
from .cpu import Workspace, has_small_kernels

MIRRORED_FROM = 384
"""From this side on, each block has a BLAS call for one triangle. Below it, one batched NumPy call is faster."""
_SMALL_KERNEL = 10**6  # The most multiplications for which `has_small_kernels` holds.
_TILE = 32, 64
_SYRK_FROM = 64
_CONFLICTING = 128  # The columns of a matrix with rows of a multiple of this fall in few of the cache's sets.
_PADDING = 16  # Added to such rows while NumPy mirrors the triangle, which it does by columns.


def gram_is_faster(n: int) -> bool:
    """Than a general product, for the square of a symmetric n x n matrix."""
    return n >= (MIRRORED_FROM if has_small_kernels() else _SYRK_FROM)


def _batched(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """In tiles, where that gets OpenBLAS to use its faster kernels."""
    (blocks, rows, inner), cols = a.shape, b.shape[2]
    down, across = _TILE
    if not has_small_kernels() or rows * inner * cols <= _SMALL_KERNEL or rows % down or cols % across:
        return np.matmul(a, b, out=out)
    np.matmul(
        a.reshape(blocks, 1, -1, down, inner),
        b.reshape(blocks, inner, -1, 1, across).transpose(0, 2, 3, 1, 4),
        out=out.reshape(blocks, -1, down, cols // across, across).transpose(0, 3, 1, 2, 4),
    )
    return out


class Products:
    """Its results are in the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def gram(self, x: np.ndarray, *, columns: bool) -> np.ndarray:
        """X Xt, or Xt X if `columns`."""
        left, right = (x.transpose(0, 2, 1), x) if columns else (x, x.transpose(0, 2, 1))
        blocks, n, inner = left.shape
        out = self._workspace.empty((blocks, n, n), x.dtype)
        if n >= MIRRORED_FROM:
            for block, result in zip(np.ascontiguousarray(x), out):
                lapack.syrk(block, result, columns=columns)
        elif inner < MIRRORED_FROM and has_small_kernels():  # They beat syrk, at twice the arithmetic.
            _batched(left, self._workspace.copy(right), out)
        elif n % _CONFLICTING:  # Given one array twice, NumPy calls syrk, and then mirrors the triangle.
            np.matmul(left, right, out=out)
        else:
            out[...] = np.matmul(left, right, out=self._workspace.empty((blocks, n, n + _PADDING), x.dtype)[..., :n])
        return out

    def general(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._product(a, b, lapack.gemm)

    def commuting(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of symmetric matrices whose product is symmetric too."""
        return self._product(a, b, lapack.commuting_product)

    def _product(self, a: np.ndarray, b: np.ndarray, each: Callable[..., None]) -> np.ndarray:
        out = self._workspace.empty((len(a), a.shape[1], b.shape[2]), a.dtype)
        if a.shape[2] < MIRRORED_FROM:
            return _batched(a, b, out)
        for left, right, result in zip(np.ascontiguousarray(a), np.ascontiguousarray(b), out):
            each(left, right, result)
        return out
