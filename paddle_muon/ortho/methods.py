"""The orthogonalisation methods, on normalised [blocks, rows, cols].

`standard`, `gram` and `spectral` compute one function. Each takes X and its Gram matrix R.
"""

from __future__ import annotations

from typing import Any

from ..backends.base import TINY, Array, Backend
from .schedules import Schedule

_MUD_FLOOR = 1e-5


def standard(backend: Backend, x: Array, r: Array, schedule: Schedule) -> Array:
    """X = a X + (b R + c R R) X at each step."""
    for number, (a, b, c) in enumerate(schedule.steps):
        if number:
            r = backend.gram(x)
        z, a = backend.fold_identity(backend.symmetric(r, r, c, r, b), a)
        x = backend.apply(z, x, a)
    return x


def gram(backend: Backend, x: Array, r: Array, schedule: Schedule) -> Array:
    """Gram Newton-Schulz (Zhang, Amsel, Chen, Dao): collects the steps' factors in an n x n matrix Q.

    Rounding gives R negative eigenvalues that grow at each step, so each segment forms R anew from X.
    """
    for number, segment in enumerate(schedule.segments):
        if number:
            r = backend.gram(x)
        q = None
        for left, (a, b, c) in zip(reversed(range(len(segment))), segment):
            z, a = backend.fold_identity(backend.symmetric(r, r, c, r, b), a)
            q = backend.add_identity(z, a) if q is None else backend.symmetric(q, z, 1.0, q, a)
            if left:
                r = backend.symmetric(r, z, 1.0, r, a)
                r = backend.symmetric(z, r, 1.0, r, a)
        x = backend.apply(q, x)
    return x


def spectral(backend: Backend, x: Array, r: Array, schedule: Schedule) -> Array:
    """Runs the iteration on R's spectrum alone, where steps are cheap."""

    def gain_of(squares: Any) -> Any:
        gain = 1.0
        for left, (a, b, c) in zip(reversed(range(len(schedule.steps))), schedule.steps):
            factor = (squares * c + b) * squares + a
            gain = factor * gain
            if left:
                squares = squares * factor * factor
        return gain

    return backend.apply(backend.polynomial(r, gain_of), x)


def spectral_dtype(schedule: Schedule) -> str:
    """Past a gain of 1,000 the rounding errors of an fp32 R become singular values far above 1.

    A preconditioned R has larger eigenvalues, so its fp32 form stops being cheap sooner.
    """
    return "float32" if schedule.gain <= (200 if schedule.preconditioned else 1000) else "float64"


def precondition(backend: Backend, x: Array, r: Array) -> tuple[Array, Array]:
    """AOL: divides each vector along the shorter side by the root of its absolute row sum in R."""
    blocks, n, _ = r.shape
    # The floor is where R's products underflow. Scaling such rows up fully would break the bound on R.
    scale = backend.at_least(backend.sum(abs(r), (2,)), 1e-30) ** -0.5
    across = scale.reshape([blocks, 1, n])
    return x * (across if _is_tall(x) else scale), r * scale * across


def mud(backend: Backend, x: Array) -> Array:
    """MUD (arXiv 2603.17970): one triangular whitening pass. It is not the polar factor."""
    x = _unit_vectors(backend, x)
    return _unit_vectors(backend, backend.solve_lower(backend.gram(x), x, _MUD_FLOOR))


def _is_tall(x: Array) -> bool:
    return x.shape[1] > x.shape[2]


def _unit_vectors(backend: Backend, x: Array) -> Array:
    return x * backend.at_least(backend.sum(x * x, (1 if _is_tall(x) else 2,)), TINY) ** -0.5
