"""SciPy's BLAS and LAPACK on row-major NumPy matrices, without copies and without the GIL.

`scipy.linalg`'s own wrappers hold the GIL, so threads gain nothing from them. These call the same routines
through the function pointers that SciPy publishes for Cython. Fortran sees each matrix transposed.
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
_ABOVE_DIAGONAL = np.triu(np.ones((_PANEL, _PANEL), bool), 1)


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


def eigh(r: np.ndarray, values: np.ndarray, empty: Callable[..., np.ndarray]) -> np.ndarray:
    """The eigenvectors of the symmetric `r`, as columns. Overwrites `r`. `empty` allocates scratch arrays.

    These are the three stages of LAPACK's syevd. Run apart, the first can take the faster triangle and the last
    can work along rows in wider panels, which together save about a sixth.
    """
    n, dtype = len(r), r.dtype
    beside, factors, info = np.empty(n, dtype), np.empty(n, dtype), np.zeros(1, np.int32)
    work, integers, rows = empty([n * n + 64 * n], dtype), np.empty(3 + 5 * n, np.int32), empty([n, n], dtype)
    _call("sytrd", dtype, b"U", n, r, values, beside, factors, work, len(work), info)
    _call("stedc", dtype, b"I", n, values, beside, rows, work, len(work), integers, len(integers), info)
    if info[0]:
        raise np.linalg.LinAlgError(
            f'The eigendecomposition of a {n} x {n} block failed (LAPACK code {info[0]}). Use ns_method="gram".'
        )
    vectors = work[: n * n].reshape(n, n)
    for lo in range(0, n, _PANEL):
        vectors[:, lo : lo + _PANEL] = rows[lo : lo + _PANEL].T
    width = 32 if n < 512 else 64
    triangle = np.zeros((width, width), dtype)
    for lo in range(0, n - 1, width):
        hi = min(lo + width, n - 1)
        reflectors = r[lo + 1 :]
        _call("larft", dtype, b"B", b"C", hi, hi - lo, reflectors, factors[lo:], triangle)
        _call("larfb", dtype, b"R", b"T", b"B", b"C", n, hi, hi - lo, reflectors, triangle, vectors, rows)
    return vectors


def solve_lower(lower: np.ndarray, x: np.ndarray, *, columns: bool) -> None:
    """Overwrites X with the Y of L Y = X, or of L Yt = Xt if `columns`. Reads L's lower triangle only."""
    side, transpose = (b"L", b"T") if columns else (b"R", b"N")
    _call("trsm", x.dtype, side, b"U", transpose, b"N", x.shape[1], x.shape[0], 1.0, lower, x)
