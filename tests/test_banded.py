"""The tridiagonal form that the "blas" backend's spectral method computes in."""

import numpy as np
import pytest
from helpers import randn
from hypothesis import given
from hypothesis import strategies as st

from paddle_muon.backends.banded import Banded
from paddle_muon.backends.blas import BlasBackend

pytestmark = pytest.mark.cpu


def dense(banded):
    lower = np.full((len(banded.rows),) * 2, np.nan)
    banded.write_to(lower)
    return lower + np.tril(lower, -1).T


@given(st.integers(1, 70), st.integers(1, 30), st.integers(1, 30))
def test_banded_arithmetic_is_that_of_dense_matrices(n, first, second):
    diagonal, beside = 0.1 * randn(n).astype(np.float64), 0.5 + 0.05 * randn(n - 1, seed=1).astype(np.float64)
    t, matrix = Banded.tridiagonal(diagonal, beside), np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)
    powers = [t]
    while len(powers) < max(first, second):
        powers.append(powers[-1] * t)
    got = (powers[first - 1] * 3.0 + 2.0) * powers[second - 1]
    expected = (3 * np.linalg.matrix_power(matrix, first) + 2 * np.eye(n)) @ np.linalg.matrix_power(matrix, second)
    np.testing.assert_allclose(dense(got), expected, rtol=0, atol=1e-7 * np.abs(expected).max())


def test_a_band_is_only_as_wide_as_its_entries():
    power = Banded.tridiagonal(np.ones(200), np.full(199, 1e-4))
    for _ in range(6):
        power = power * power
    assert 1 < power.width < 6


@given(st.integers(1, 200))
def test_a_polynomial_comes_back_from_tridiagonal_form_at_any_size(n):
    x = randn(n, n + 3) / n
    r = (x @ x.T).astype(np.float64) * n
    (got,) = BlasBackend().polynomial(r.astype(np.float32)[None], lambda t: (t * t + 1.0) * t)
    np.testing.assert_allclose(got, r @ r @ r + r, rtol=0, atol=1e-5 * np.abs(r @ r @ r + r).max())


def test_a_negative_eigenvalue_from_rounding_does_not_grow():
    vectors, _ = np.linalg.qr(randn(50, 50).astype(np.float64))
    r = (vectors * np.r_[1, np.zeros(48), -2e-5]) @ vectors.T

    def gain_of(squares):
        gain = 1.0
        for _ in range(17):  # 1.5 ** 17 is 985.
            factor = squares * -0.5 + 1.5
            gain, squares = factor * gain, squares * factor * factor
        return gain

    (got,) = BlasBackend().polynomial(r.astype(np.float32)[None], gain_of)
    assert np.abs(np.linalg.eigvalsh(got)).max() < 1100


def test_entries_do_not_decay_to_subnormal_numbers():
    graded = np.geomspace(0.5, 1e-9, 100)
    power = Banded.tridiagonal(graded, graded[1:])
    for _ in range(4):
        power = power * power
    assert power.width > 8
    assert np.abs(power.rows).min() > 1e-30 * np.abs(power.rows).max()
