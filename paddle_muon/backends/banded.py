"""Polynomials of one symmetric tridiagonal matrix, in float64, with the arithmetic of numbers.

The iteration's polynomials have degrees in the thousands, yet stay within about a hundred diagonals. A Gram matrix of
trace 1 has few large eigenvalues, which the reduction to tridiagonal form confines to a corner, and over the small ones
the polynomials vary slowly. Nothing relies on that but speed: each product measures its own width.
"""

from __future__ import annotations

import numpy as np

from .cpu import strided

_NEGLIGIBLE = 1e-9  # Relative to the largest entry: a hundredth of what fp32 has rounded away already.
_FLOOR = 1e-18  # Added to all entries, likewise. Else some decay to subnormal numbers, which halve the speed.
_PANEL = 8


class Banded:
    """`rows[i, width + j - i]` is entry (i, j). A number stands for that multiple of the identity."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.width = rows.shape[1] // 2

    @classmethod
    def tridiagonal(cls, diagonal: np.ndarray, beside: np.ndarray) -> Banded:
        rows = np.zeros((len(diagonal), 3))
        rows[1:, 0], rows[:, 1], rows[:-1, 2] = beside, diagonal, beside
        return cls(rows)

    def __add__(self, number: float) -> Banded:
        rows = self.rows.copy()
        rows[:, self.width] += number
        return Banded(rows)

    def __mul__(self, other: Banded | float) -> Banded:
        if not isinstance(other, Banded):
            return Banded(self.rows * other)
        left, right = sorted((self, other), key=lambda each: each.width)
        n, width = len(self.rows), left.width + right.width
        panels = left._panels(0) @ right._panels(left.width)
        count, _, length = panels.shape
        # Row i of a panel has its band from column i on.
        band = strided(panels, 0, (count, _PANEL, 2 * width + 1), (_PANEL * length, length + 1, 1))
        rows = band.reshape(count, -1)  # Long rows, which NumPy reduces several times as fast.
        largest = np.abs(rows).max(0).reshape(_PANEL, -1).max(0)
        top = largest.max()
        kept = min(n - 1, np.abs(np.flatnonzero(largest > _NEGLIGIBLE * top) - width).max(initial=0))
        return Banded(rows.reshape(-1, 2 * width + 1)[:n, width - kept : width + kept + 1] + _FLOOR * top)

    def write_to(self, out: np.ndarray) -> None:
        """Fills the lower triangle of a dense, contiguous matrix, and leaves next to nothing above it."""
        n, width = len(out), self.width
        out[...] = 0
        out[0, 0] = self.rows[0, width]
        if n > 1:  # What the first rows have left of the matrix lands above the diagonal.
            strided(out, n + 1 - width, (n - 1, width + 1), (n + 1, 1))[...] = self.rows[1:, : width + 1]

    def _panels(self, extra: int) -> np.ndarray:
        """Each run of rows, and `extra` more on both sides, over the columns that their band reaches. Zero outside."""
        count, height = -(-len(self.rows) // _PANEL), _PANEL + 2 * extra
        # With rows only one panel's length apart, the dense matrix folds up, yet no panel meets another row's band.
        length = height + 2 * self.width
        folded = np.zeros((count * _PANEL + 2 * extra + 1) * (length + 1))
        strided(folded, extra * (length + 1), self.rows.shape, (length + 1, 1))[...] = self.rows
        return strided(folded, 0, (count, height, length), (_PANEL * (length + 1), length, 1))
