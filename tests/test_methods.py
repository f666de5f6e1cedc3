"""Accuracy and stability of each orthogonalisation method."""

import numpy as np
import paddle
import pytest
from helpers import I4, IDENTITY_GAIN, parameter, randn, step, unit_muon, values
from reference import STEPS, mud, newton_schulz, relative_error

from paddle_muon import orthogonalize
from paddle_muon.backends.blas import BlasBackend
from paddle_muon.backends.paddle_ops import PaddleBackend
from paddle_muon.ortho.methods import Orthogonalizer
from paddle_muon.ortho.schedules import make_schedule


def with_spectrum(shape, spectrum):
    u, _, vt = np.linalg.svd(randn(*shape).astype(np.float64), full_matrices=False)
    return ((u * spectrum) @ vt).astype(np.float32)


def inputs(shape):
    """Gaussian; singular values from 1 to 1e-6; rank 1."""
    n = min(shape)
    return np.stack([randn(*shape), with_spectrum(shape, np.geomspace(1, 1e-6, n)), with_spectrum(shape, np.eye(n)[0])])


def run(x, **options):
    return values(orthogonalize(paddle.to_tensor(x), **options))


@pytest.mark.parametrize("shape", [(128, 512), (530, 210), (96, 96), (5, 3), (1, 7)])
@pytest.mark.parametrize("method", ["auto", "standard", "gram", "spectral"])
def test_every_method_computes_the_same_function(shape, method, backend):
    x = inputs(shape)
    got = run(x, ns_method=method, ns_matmul_dtype="float32", backend=backend)
    for result, matrix, tolerance in zip(got, x, (1e-4, 1e-2, 1e-2)):
        assert relative_error(result, newton_schulz(matrix)) < tolerance


@pytest.mark.measured
@pytest.mark.parametrize("shape", [(20, 50), (50, 20), (210, 300), (300, 210), (12, 12)])
def test_mud_matches_its_own_reference(shape, backend):
    x = randn(*shape) * np.geomspace(1, 1e-3, shape[1], dtype=np.float32) ** 0.5
    assert relative_error(run(x, ns_method="mud", backend=backend), mud(x)) < 1e-4


ITERATIONS = ("standard", "gram", "spectral")
WAYS = [("paddle", method, "float32") for method in ITERATIONS]
WAYS += [pytest.param("blas", method, "float32", marks=pytest.mark.cpu) for method in ITERATIONS]
HALF_WAYS = [("standard", "float16"), ("standard", "bfloat16"), ("gram", "float16")]
WAYS += [pytest.param("paddle", *way, marks=pytest.mark.card) for way in HALF_WAYS]


@pytest.mark.parametrize(("backend", "method", "dtype"), WAYS)
@pytest.mark.parametrize("preset", STEPS)
def test_no_schedule_blows_up_at_any_length(backend, method, dtype, preset):
    x = inputs((128, 512))
    for steps in range(STEPS[preset], 13):
        got = run(x, ns_coeff_type=preset, ns_steps=steps, ns_method=method, ns_matmul_dtype=dtype, backend=backend)
        largest = np.linalg.eigvalsh(got @ got.transpose(0, 2, 1))[:, -1] ** 0.5
        assert ((largest > 0.6) & (largest < 1.3)).all(), (steps, largest)


@pytest.mark.parametrize("preset", ["quintic", "polar_express"])
@pytest.mark.parametrize("method", ["auto", "spectral"])
def test_one_dominant_direction_does_not_blur_the_faint_ones(method, preset, backend):
    dominant = np.outer(randn(384, seed=1), randn(512, seed=2))
    x = np.stack([randn(384, 512) + weight * dominant for weight in (10, 30)])
    for got, matrix in zip(run(x, ns_method=method, ns_coeff_type=preset, backend=backend), x):
        assert relative_error(got, newton_schulz(matrix, preset)) < 5e-3
        assert np.linalg.norm(got, 2) < 1.2


def test_a_schedule_that_ends_by_shrinking_is_as_sensitive_as_without(backend):
    x, schedule = np.outer(randn(400), randn(800, seed=1)), [(3.4445, -4.775, 2.0315)] * 7 + [(0.15, 0, 0)]
    got = run(x, ns_coeffs=schedule, ns_method="spectral", backend=backend)
    assert relative_error(got, newton_schulz(x, schedule)) < 2e-3


@pytest.mark.card
@pytest.mark.default_products
@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("magnitude", [1e5, 1e20, 1e-12])
def test_fp16_products_see_a_block_that_was_normalised_in_fp32(method, magnitude):
    weight = parameter(0 * I4)
    optimizer = unit_muon([weight], backend="paddle", ns_method=method)
    (change,) = step(optimizer, [weight], [magnitude * I4])
    assert optimizer.muon_state.ortho.dtype == "float16"
    np.testing.assert_allclose(-change, IDENTITY_GAIN * I4, atol=1e-2)


@pytest.mark.parametrize("method", ["auto", "standard", "gram", "spectral", "mud"])
def test_a_block_does_not_depend_on_its_batch(method, backend):
    x = randn(40, 24)
    company = np.stack([1e25 * randn(40, 24, seed=1), x, np.zeros_like(x), np.full_like(x, 1e-25)])
    alone, batched = (run(each, ns_method=method, backend=backend) for each in (x, company))
    assert relative_error(batched[1], alone) < 1e-5


@pytest.mark.parametrize(("preset", "lengths"), [("quintic", [2, 3]), ("simple", [3, 2]), ("polar_express", [1, 1, 3])])
def test_gram_restarts_where_its_authors_rule_says(preset, lengths):
    assert [len(segment) for segment in make_schedule(preset, None, None).segments] == lengths


def test_auto_chooses_by_shape_and_backend():
    quintic = make_schedule("quintic", None, None)
    blas = Orthogonalizer(BlasBackend(), quintic, "auto", None)
    assert [blas.method_for(*shape) for shape in ((64, 64), (768, 64), (768, 768))] == ["standard", "gram", "spectral"]
    assert Orthogonalizer(BlasBackend(), make_schedule("aol", None, 6), "auto", None).method_for(768, 768) == "standard"


@pytest.mark.card
@pytest.mark.default_products
def test_auto_chooses_by_dtype():
    quintic = make_schedule("quintic", None, None)
    half, bf16 = (Orthogonalizer(PaddleBackend(), quintic, "auto", dtype) for dtype in (None, "bfloat16"))
    assert [half.method_for(512, cols) for cols in (512, 760, 776)] == ["standard", "standard", "gram"]
    assert bf16.method_for(512, 4096) == "standard"


def test_orthogonalize_keeps_shape_and_dtype_and_leaves_its_argument_alone(backend):
    x = paddle.to_tensor(randn(2, 3, 6, 4)).astype("bfloat16").transpose([0, 1, 3, 2])
    before = values(x.clone())
    got = orthogonalize(x, backend=backend)
    assert (got.shape, got.dtype) == (x.shape, x.dtype)
    assert relative_error(values(got)[1, 2], newton_schulz(before[1, 2])) < 1e-2
    full = paddle.to_tensor(randn(4, 4))
    orthogonalize(full, backend=backend)
    np.testing.assert_array_equal(full.numpy(), randn(4, 4))
    assert orthogonalize(paddle.zeros([0, 4, 4])).shape == [0, 4, 4]
    for bad in (paddle.ones([4]), paddle.ones([4, 4], "int32"), I4):
        with pytest.raises((TypeError, ValueError), match="x must"):
            orthogonalize(bad)


def with_outliers(shape, size, kind):
    x = randn(*shape)
    if kind == "rank one":
        return x + np.outer(randn(shape[0], seed=1), randn(shape[1], seed=2)) * np.float32(size / 400)
    x[{"entry": (3, 5), "entries": ([3, 300, 399], [5, 17, 400]), "row": 7, "column": (..., 7)}[kind]] *= size
    return x


@pytest.mark.parametrize("kind", ["entry", "entries", "row", "column", "rank one"])
@pytest.mark.parametrize("shape", [(400, 420), (640, 500)])
@pytest.mark.cpu
def test_an_outlier_of_any_size_leaves_the_default_accurate(shape, kind):
    x = np.stack([with_outliers(shape, size, kind) for size in (1e3, 1e4, 3e4, 1e5, 3e5, 1e6)])
    for got, matrix in zip(run(x), x):
        assert relative_error(got, newton_schulz(matrix)) < 1e-2


@pytest.mark.parametrize("method", ["auto", "standard", "gram", "spectral"])
@pytest.mark.parametrize("smallest", [1e-3, 1e-4, 1e-6])
def test_a_very_long_ill_conditioned_block_is_accurate(smallest, method, backend):
    x = with_spectrum((200_000, 4), np.geomspace(1, smallest, 4))
    for block in (x, x.T.copy()):
        assert relative_error(run(block, ns_method=method, backend=backend), newton_schulz(block)) < 5e-3


@pytest.mark.parametrize("shape", [(128, 512), (300, 210)])
def test_muds_largest_singular_value_is_at_most_the_root_of_the_shorter_side(shape, backend):
    gaussian, *others = np.linalg.norm(run(inputs(shape), ns_method="mud", backend=backend), 2, (1, 2))
    assert gaussian < 3
    assert max(others) <= 1.001 * min(shape) ** 0.5
