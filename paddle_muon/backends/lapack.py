"""SciPy's BLAS and LAPACK on row-major NumPy matrices, without copies and without the GIL.

`scipy.linalg`'s own wrappers hold the GIL, so threads gain nothing from them. These call the same routines
through the function pointers that SciPy publishes for Cython. Fortran sees each matrix transposed.

NumPy has a BLAS of its own, and the two fight over the cores if both run threads. So nothing here uses `@`.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_PANEL = 128
_REDUCED_TOGETHER = 24  # Columns that LAPACK brings to tridiagonal form at once.
_GROUP = 48  # Reflectors applied at once.
_ABOVE_DIAGONAL = np.triu(np.ones((_PANEL, _PANEL), bool), 1)
_IDENTITY = np.eye(_GROUP, dtype=np.float32)


@functools.cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    address = _capsule_pointer(capsule, _capsule_name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def _call(name: str, dtype: np.dtype, *arguments: bytes | int | float | np.ndarray) -> None:
    """A matrix stands for two arguments: its address and its leading dimension."""
    single = dtype == np.float32
    pointers: list[object] = []
    for value in arguments:
        if isinstance(value, np.ndarray):
            pointers.append(value.ctypes.data)
            if value.ndim == 2:
                leading = max(value.strides[0] // value.itemsize, value.shape[1])
                pointers.append(ctypes.byref(ctypes.c_int(leading)))
        elif isinstance(value, bytes):
            pointers.append(value)
        elif isinstance(value, int):
            pointers.append(ctypes.byref(ctypes.c_int(value)))
        else:
            pointers.append(ctypes.byref(ctypes.c_float(value) if single else ctypes.c_double(value)))
    _routine(("s" if single else "d") + name, len(pointers))(*pointers)


def gemm(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """out = A B."""
    rows, cols = out.shape
    _call("gemm", out.dtype, b"N", b"N", cols, rows, a.shape[1], 1.0, b, a, 0.0, out)


def syrk(x: np.ndarray, out: np.ndarray, *, columns: bool) -> None:
    """out = X Xt, or Xt X if `columns`. Computes one triangle and mirrors it."""
    inner = x.shape[0 if columns else 1]
    _call("syrk", out.dtype, b"U", b"N" if columns else b"T", len(out), inner, 1.0, x, 0.0, out)
    _mirror(out)


def commuting_product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """`gemm` where the result is known to be symmetric: computes the panels up to the diagonal only."""
    panel = max(_PANEL // 2, len(out) // 8)
    for lo in range(0, len(out), panel):
        hi = lo + panel
        gemm(a[lo:hi], b[:, :hi], out[lo:hi, :hi])
    _mirror(out)


def _mirror(x: np.ndarray) -> None:
    """Copies the lower triangle to the upper one, in panels that stay in the cache."""
    for lo in range(0, len(x), _PANEL):
        hi = lo + _PANEL
        corner = x[lo:hi, lo:hi]
        np.copyto(corner, corner.T.copy(), where=_ABOVE_DIAGONAL[: len(corner), : len(corner)])
        x[lo:hi, hi:] = x[hi:, lo:hi].T


def eigh(r: np.ndarray, empty: Callable[..., np.ndarray]) -> np.ndarray:
    """The eigenvalues of the symmetric `r`, whose rows become the eigenvectors. `empty` allocates scratch arrays."""
    n, dtype = len(r), r.dtype
    values, info = np.empty(n, dtype), np.zeros(1, np.int32)
    work, integers = empty([2 * n * n + 128 * n], dtype), np.empty(3 + 5 * n, np.int32)
    _call("syevd", dtype, b"V", b"U", n, r, values, work, len(work), integers, len(integers), info)
    if info[0]:
        raise np.linalg.LinAlgError(
            f'The eigendecomposition of a {n} x {n} block failed (LAPACK code {info[0]}). Use ns_method="gram".'
        )
    return values


def tridiagonalize(r: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """R = H T Ht. Returns T's diagonal, the one beside it, and the factors of H's reflectors, which replace `r`."""
    n = len(r)
    diagonal, beside, factors = np.empty((3, n), r.dtype)
    work, info = np.empty(_REDUCED_TOGETHER * n, r.dtype), np.zeros(1, np.int32)
    _call("sytrd", r.dtype, b"U", n, r, diagonal, beside, factors, work, len(work), info)
    return diagonal, beside[:-1], factors


def is_positive_definite(diagonal: np.ndarray, beside: np.ndarray, shift: float) -> bool:
    """Whether T + shift I is, for a tridiagonal T."""
    diagonal, info = diagonal.astype(np.float64) + shift, np.zeros(1, np.int32)
    _call("pttrf", diagonal.dtype, len(diagonal), diagonal, beside.astype(np.float64), info)
    return not info[0]


def reflect(f: np.ndarray, width: int, reflectors: np.ndarray, factors: np.ndarray) -> None:
    """F = H F Ht, for H as `tridiagonalize` leaves it, and a symmetric F with `width` diagonals below the main one.

    Reads F's lower triangle. A group of reflectors is I - Vt S V, and reaches only the first rows, so all that
    lies beyond their band is still untouched.
    """
    n, dtype = len(f), f.dtype
    triangle, overlap = np.zeros((2, _GROUP, _GROUP), dtype)
    for lo in range(0, n - 1, _GROUP):
        hi = min(lo + _GROUP, n - 1)
        count, reach = hi - lo, min(n, hi + width)
        v = reflectors[lo + 1 : hi + 1, :reach]
        np.copyto(v[:, lo:hi], _IDENTITY[:count, :count], where=~_ABOVE_DIAGONAL[:count, :count].T)
        v[:, hi:] = 0
        _call("larft", dtype, b"B", b"C", hi, count, v, factors[lo:], triangle)
        scaled, u = np.empty((2, count, reach), dtype)
        _call("gemm", dtype, b"N", b"T", reach, count, count, 1.0, v, triangle, 0.0, scaled)
        _call("symm", dtype, b"L", b"U", reach, count, 1.0, f, scaled, 0.0, u)
        _call("gemm", dtype, b"T", b"N", count, count, hi, 1.0, scaled, u, 0.0, overlap)
        _call("gemm", dtype, b"N", b"N", hi, count, count, -0.5, v, overlap, 1.0, u)
        _call("syr2k", dtype, b"U", b"N", reach, count, -1.0, v, u, 1.0, f)
    _mirror(f)


def solve_lower(lower: np.ndarray, x: np.ndarray, *, columns: bool) -> None:
    """Overwrites X with the Y of L Y = X, or of L Yt = Xt if `columns`. Reads L's lower triangle only."""
    side, transpose = (b"L", b"T") if columns else (b"R", b"N")
    _call("trsm", x.dtype, side, b"U", transpose, b"N", x.shape[1], x.shape[0], 1.0, lower, x)
