"""The orthogonalisation methods, on [blocks, rows, cols], and the object that picks one for each shape.

`standard`, `gram` and `spectral` compute one function. Each takes a normalised X and its Gram matrix R.
"""

from __future__ import annotations

from typing import Any

from ..backends.base import TINY, Array, Backend, Coefficient
from ..core.validation import require_choice
from .cost import cheapest_method, method_cost
from .schedules import Schedule, spectral_dtype

METHODS = ("auto", "standard", "gram", "spectral", "mud")
_SLOPE_OF_SIGNS = 0.8  # The cosine between a normally distributed matrix and its signs.
_MOST_GAIN = 2.0  # Over AdamW's size. Beyond that, the faint directions would take large steps of noise.
_IDLE = 1e-6  # A block's result is either zero, or has a norm near 1 or more.
_MUD_FLOOR = 1e-5
_MUD_FAINT = 1e-7  # Of the block's norm.


class Orthogonalizer:
    """A schedule, a method and a precision, bound to a backend."""

    def __init__(self, backend: Backend, schedule: Schedule, method: str, dtype: str | None) -> None:
        require_choice("ns_method", method, METHODS)
        require_choice("ns_matmul_dtype", dtype, (None, "float32", "float16", "bfloat16"))
        if method == "gram" and dtype == "bfloat16":
            raise ValueError(
                'ns_method="gram" diverges with ns_matmul_dtype="bfloat16". Use "float16", which is as fast, '
                'or ns_method="standard".'
            )
        if method in ("spectral", "mud"):
            if dtype not in (None, "float32"):
                raise ValueError(f'ns_method="{method}" runs in float32. Leave out ns_matmul_dtype="{dtype}".')
            dtype = "float32"
        if dtype is not None and dtype not in backend.product_dtypes:
            raise ValueError(
                f'backend="{backend.name}" cannot multiply in ns_matmul_dtype="{dtype}" on this device. '
                f"Leave it out, or use one of {backend.product_dtypes}."
            )
        self.backend = backend
        self.schedule = schedule
        self.method = method
        self._chosen: dict[tuple[int, int], str] = {}
        self.dtype = dtype or backend.product_dtypes[0]
        self.input_dtype = "float32" if schedule.preconditioned else self.dtype
        """For normalised blocks. The preconditioner magnifies small rows, which half precision would have lost."""

    def use(self, backend: Backend) -> None:
        """Changes to another backend, with the same arrays and dtypes."""
        self.backend, self._chosen = backend, {}

    def method_for(self, rows: int, cols: int) -> str:
        """Depends on the block's shape alone, so a block's result never depends on its batch."""
        if self.method != "auto":
            return self.method
        if (rows, cols) not in self._chosen:
            self._chosen[rows, cols] = cheapest_method(rows, cols, self.schedule, self.backend.rates, self.dtype)
        return self._chosen[rows, cols]

    def cost(self, rows: int, cols: int) -> float:
        return method_cost(self.method_for(rows, cols), rows, cols, self.schedule, self.backend.rates)

    def __call__(self, x: Array, norms: Any = None, mask: Array | None = None) -> Array:
        """Orthogonalises each fp32 block of `x`, which it may overwrite. The result is fp32 or `dtype`.

        `mask` is 1 for each block, or 0 for one whose result is to be zero.
        """
        return self._iterate(self._normalized(x, norms, mask))

    def with_gains(self, x: Array, norms: Any = None, mask: Array | None = None) -> tuple[Array, Array]:
        """The result, and for each block the factor that makes it descend as steeply as a step of signs would.

        Both steps are taken at the same size, root mean square, for a block of full rank. The fewer directions
        dominate a block, the less of an orthogonal step goes downhill, and the larger is the factor.
        """
        return self._with_gains(self._normalized(x, norms, mask))

    def _with_gains(self, x: Array) -> tuple[Array, Array]:
        backend, shorter = self.backend, min(x.shape[1:])
        result = self._iterate(x)
        slope, norm = backend.overlaps(backend.cast(x, "float32") if self._is_wide(x) else x, result)
        steepest, largest = slope * (1 / _SLOPE_OF_SIGNS), norm * (1 / _MOST_GAIN)
        return result, shorter**0.5 / backend.at_least(largest + backend.at_least(steepest - largest, 0.0), _IDLE)

    def of_normalized(self, x: Array, with_gains: bool) -> tuple[Array, Coefficient]:
        """For blocks that other ranks have normalised. Without gains, the factor is 1."""
        x = self.backend.cast(x, "float64" if self._is_wide(x) else self.input_dtype)
        return self._with_gains(x) if with_gains else (self._iterate(x), 1.0)

    def _dtype_for(self, x: Array) -> str:
        method = self.method_for(x.shape[1], x.shape[2])
        if method == "spectral":  # Without BLAS's blocked sums, an fp32 Gram matrix blurs a long block's spectrum.
            return spectral_dtype(self.schedule) if self.backend.rates.polynomial else "float64"
        return self.dtype

    def _is_wide(self, x: Array) -> bool:
        return self._dtype_for(x) == "float64"

    def _normalized(self, x: Array, norms: Any, mask: Array | None) -> Array:
        return self.backend.normalize(x, "float64" if self._is_wide(x) else self.input_dtype, norms, mask)

    def _iterate(self, x: Array) -> Array:
        backend, schedule, dtype = self.backend, self.schedule, self._dtype_for(x)
        method = self.method_for(x.shape[1], x.shape[2])
        if method == "mud":
            return mud(backend, x)
        r = backend.gram(x)
        if schedule.preconditioned:
            x, r = (backend.cast(value, dtype) for value in precondition(backend, x, r))
        x = {"standard": standard, "gram": gram, "spectral": spectral}[method](backend, x, r, schedule)
        return backend.cast(x, "float32") if dtype == "float64" else x


def standard(backend: Backend, x: Array, r: Array, schedule: Schedule) -> Array:
    """X = a X + (b R + c R R) X at each step."""
    for number, (a, b, c) in enumerate(schedule.steps):
        if number:
            r = backend.gram(x)
        z, a = backend.fold_identity(backend.quadratic(r, c, b), a)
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


def precondition(backend: Backend, x: Array, r: Array) -> tuple[Array, Array]:
    """AOL: divides each vector along the shorter side by the root of its absolute row sum in R."""
    blocks, n, _ = r.shape
    # The floor is where R's products underflow. Scaling such rows up fully would break the bound on R.
    scale = backend.at_least(backend.sum(abs(r), (2,)), 1e-30) ** -0.5
    across = scale.reshape([blocks, 1, n])
    return x * (across if _is_tall(x) else scale), r * scale * across


def mud(backend: Backend, x: Array) -> Array:
    """MUD (arXiv 2603.17970): one triangular whitening pass. It is not the polar factor."""
    # A vector whose momentum has died away must not be normalised back to life.
    alive = backend.at_most(_squares(backend, x) ** 0.5 * (1 / _MUD_FAINT), 1.0)
    x = _unit_vectors(backend, x)
    return _unit_vectors(backend, backend.solve_lower(backend.gram(x), x, _MUD_FLOOR)) * alive


def _is_tall(x: Array) -> bool:
    return x.shape[1] > x.shape[2]


def _squares(backend: Backend, x: Array) -> Array:
    return backend.sum(x * x, (1 if _is_tall(x) else 2,))


def _unit_vectors(backend: Backend, x: Array) -> Array:
    return x * backend.at_least(_squares(backend, x), TINY) ** -0.5
