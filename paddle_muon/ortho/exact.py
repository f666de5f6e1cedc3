"""The standard iteration in NumPy float64: the simple reference beside the fast paths."""

from __future__ import annotations

import numpy as np

from .schedules import Schedule


def exact(matrix: np.ndarray, schedule: Schedule) -> np.ndarray:
    """For a schedule with no preconditioner."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = np.array(matrix.T if tall else matrix, np.float64)
    x /= np.linalg.norm(x)
    for a, b, c in schedule.steps:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if tall else x


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
