"""The one cost model. It picks each shape's method, and weighs matrices for the sharding plan.

Costs are in FLOPs of a plain matrix product. They come from constants, not from timings, so that every rank
and every run makes the same choices.
"""

from __future__ import annotations

from ..backends.base import Rates
from .schedules import Schedule, spectral_dtype


def method_cost(method: str, rows: int, cols: int, schedule: Schedule, rates: Rates) -> float:
    n, m = sorted((rows, cols))
    long_product, square_product = 2.0 * n * n * m, 2.0 * n**3
    form, symmetric = rates.symmetric * long_product, rates.symmetric * square_product
    form_and_apply, steps = form + long_product, len(schedule.steps)
    if method == "standard":
        return steps * (form_and_apply + symmetric)
    if method == "gram":
        segments = len(schedule.segments)
        return segments * form_and_apply + (4 * steps - 3 * segments) * symmetric
    if method == "spectral":
        flat, small = rates.polynomial or (100.0, 0.0)
        polynomial = (flat + (small / n) ** 2) * square_product
        in_fp32 = spectral_dtype(schedule) == "float32"
        return form_and_apply + polynomial if in_fp32 else 2 * form_and_apply + 4 * polynomial
    return form + 0.5 * long_product


def cheapest_method(rows: int, cols: int, schedule: Schedule, rates: Rates, dtype: str) -> str:
    methods = ["standard"]
    if dtype != "bfloat16":
        methods.append("gram")
    if dtype == "float32" and rates.polynomial:
        methods.append("spectral")
    return min(methods, key=lambda method: method_cost(method, rows, cols, schedule, rates))
