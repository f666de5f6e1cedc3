"""Orthogonalisation: matrices in, matrices out. Nothing here imports Paddle."""

from __future__ import annotations

from typing import Any

from ..backends.base import Array, Backend
from ..checks import require_choice
from . import methods
from .cost import cheapest_method, method_cost
from .schedules import Schedule

METHODS = ("auto", "standard", "gram", "spectral", "mud")
_ITERATIONS = {"standard": methods.standard, "gram": methods.gram, "spectral": methods.spectral}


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

    def method_for(self, rows: int, cols: int) -> str:
        """Depends on the block's shape alone, so a block's result never depends on its batch."""
        if self.method != "auto":
            return self.method
        if (rows, cols) not in self._chosen:
            self._chosen[rows, cols] = cheapest_method(rows, cols, self.schedule, self.backend.rates, self.dtype)
        return self._chosen[rows, cols]

    def cost(self, rows: int, cols: int) -> float:
        return method_cost(self.method_for(rows, cols), rows, cols, self.schedule, self.backend.rates)

    def __call__(self, x: Array, norms: Any = None) -> Array:
        """Orthogonalises each fp32 block of `x`, which it may overwrite. The result is fp32 or `dtype`."""
        backend, schedule = self.backend, self.schedule
        method = self.method_for(x.shape[1], x.shape[2])
        if method == "mud":
            return methods.mud(backend, backend.normalize(x, "float32", norms))
        dtype = methods.spectral_dtype(schedule) if method == "spectral" else self.dtype
        # The preconditioner magnifies small rows, which half precision would have lost by then.
        widen = schedule.preconditioned and dtype != "float64"
        x = backend.normalize(x, "float32" if widen else dtype, norms)
        r = backend.gram(x)
        if schedule.preconditioned:
            x, r = (backend.cast(value, dtype) for value in methods.precondition(backend, x, r))
        x = _ITERATIONS[method](backend, x, r, schedule)
        return backend.cast(x, "float32") if dtype == "float64" else x
