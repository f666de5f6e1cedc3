import numpy as np
import paddle
import pytest
from helpers import I4, IDENTITY_GAIN, parameter, randn, step, tensors_of, unit_muon, values
from reference import TABLES, MuonReference, newton_schulz, relative_error

from paddle_muon import Muon, MuonParamInfo, QKVInfo
from paddle_muon.ortho.methods import Orthogonalizer

METHODS = ["standard", "gram", "spectral", "mud"]


def assert_follows_reference(shape, options, reference_options, steps=3):
    weight = parameter(randn(*shape) * 0.1)
    optimizer = Muon(0.02, [weight], muon_exclude_patterns=[], **options)
    reference = MuonReference(values(weight), **reference_options)
    for seed in range(1, steps + 1):
        grad = randn(*shape, seed=seed)
        (change,) = step(optimizer, [weight], [grad])
        assert relative_error(change, reference.step(grad, 0.02)) < 1e-4
    assert relative_error(tensors_of(optimizer)["param_0.moment1_0"], reference.moment) < 1e-6


@pytest.mark.parametrize("preset", TABLES)
@pytest.mark.parametrize("shape", [(24, 24), (12, 40), (40, 12), (130, 390), (390, 130)])
def test_updates_match_the_float64_reference(preset, shape, backend):
    options = {"backend": backend, "ns_coeff_type": preset}
    assert_follows_reference(shape, options, {"ortho": lambda x: newton_schulz(x, preset)})


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("nesterov", [True, False])
def test_momentum_decay_and_scale_match_the_reference(version, nesterov, backend):
    shared = {"momentum": 0.8, "nesterov": nesterov}
    options = {"backend": backend, "muon_version": version, "weight_decay": 0.3, "muon_extra_scale_factor": 0.7}
    assert_follows_reference((20, 8), options | shared, {"version": version, "decay": 0.3, "factor": 0.7} | shared)


def test_a_custom_schedule_repeats_its_last_row(backend):
    table = [(3.0, -3.2, 1.2), (1.875, -1.25, 0.375)]
    options = {"backend": backend, "ns_coeffs": table, "ns_steps": 4}
    assert_follows_reference((9, 20), options, {"ortho": lambda x: newton_schulz(x, table, 4)})


@pytest.mark.parametrize("magnitude", [1, 1e-6, 1e-12, 1e-25, 1e-30, 1e5, 1e20, 1e30])
@pytest.mark.parametrize("method", METHODS[:3])
def test_the_update_does_not_depend_on_the_gradients_magnitude(magnitude, method, backend):
    weight = parameter(0 * I4)
    (change,) = step(unit_muon([weight], backend=backend, ns_method=method), [weight], [magnitude * I4])
    np.testing.assert_allclose(-change, IDENTITY_GAIN * I4, atol=2e-5)


@pytest.mark.parametrize(
    "options", [{"ns_method": m} for m in METHODS] + [{"normuon_beta": 0.9}, {"ns_coeff_type": "aol"}]
)
def test_a_zero_gradient_only_decays_and_leaves_other_experts_alone(options, backend):
    matrix, stack, lone = parameter(np.ones((4, 6))), parameter(np.ones((2, 4, 6))), parameter(np.ones((4, 6)))
    optimizer = unit_muon([matrix, stack, lone], 0.1, weight_decay=0.1, backend=backend, **options)
    step(optimizer, [matrix, stack, lone], [np.zeros((4, 6)), np.stack([np.zeros((4, 6)), randn(4, 6)]), randn(4, 6)])
    np.testing.assert_allclose(values(matrix), 0.99, rtol=1e-6)
    np.testing.assert_allclose(values(stack)[0], 0.99, rtol=1e-6)
    np.testing.assert_allclose(values(stack)[1], values(lone), rtol=1e-5)
    assert np.abs(values(lone) - 0.99).max() > 0.01
    assert all(np.isfinite(state).all() for state in tensors_of(optimizer).values())


@pytest.mark.parametrize("steps", [9, 10])
def test_polar_express_stays_converged_past_its_table(steps, backend):
    weight = parameter(np.zeros((16, 16)))
    optimizer = unit_muon([weight], ns_coeff_type="polar_express", ns_steps=steps, backend=backend)
    (change,) = step(optimizer, [weight], [randn(16, 16)])
    np.testing.assert_allclose(np.linalg.svd(change, compute_uv=False), 1.0, atol=1e-3)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, call = [], Orthogonalizer.__call__
    monkeypatch.setattr(Orthogonalizer, "__call__", lambda self, x, *a: sizes.append(x.shape[0]) or call(self, x, *a))
    return sizes


def test_batches_are_bounded_and_change_no_result(backend, batch_sizes):
    changes = []
    for room in (3 * 8 * 8 * 4, None):
        weights = [parameter(np.zeros((8, 8))) for _ in range(7)]
        optimizer = unit_muon(weights, backend=backend, muon_max_group_bytes=room)
        changes.append(step(optimizer, weights, [randn(8, 8, seed=seed) for seed in range(7)]))
    assert batch_sizes == [3, 3, 1, 7]
    assert relative_error(*changes) < 1e-6


def test_the_bound_holds_within_one_weight_and_below_two_to_the_31(backend, batch_sizes):
    weight = parameter(np.zeros((8, 24)))
    layouts = {weight.name: QKVInfo(4, order="grouped", mode="per_head")}
    optimizer = unit_muon([weight], backend=backend, muon_param_info_map=layouts, muon_max_group_bytes=3 * 16 * 4)
    step(optimizer, [weight], [randn(8, 24)])
    assert (max(batch_sizes), sum(batch_sizes)) == (3, 12)
    assert unit_muon([weight], muon_max_group_bytes=2**40).muon_state.options.max_elements < 2**31


@pytest.mark.parametrize(("shape", "scale"), [((4, 16), 2), ((16, 4), 1)])
def test_version_1_scales_by_a_linear_layers_own_fan_in_and_out(shape, scale, backend):
    layer = paddle.nn.Linear(*shape, bias_attr=False)
    grad = np.eye(*shape)
    (change,) = step(unit_muon(None, model=layer, backend=backend), [layer.weight], [grad])
    np.testing.assert_allclose(-change, scale * IDENTITY_GAIN * grad, atol=2e-5)


@pytest.mark.parametrize("order", ["grouped", "concatenated"])
def test_a_large_q_gradient_does_not_drown_k_and_v(order, backend):
    weight = parameter(np.zeros((4, 12)))
    columns = np.arange(12) if order == "concatenated" else np.arange(12).reshape(3, 2, 2).transpose(1, 0, 2).ravel()
    info = MuonParamInfo(qkv_info=QKVInfo(2, order=order))
    optimizer = unit_muon([weight], backend=backend, muon_param_info_map={weight.name: info})
    (change,) = step(optimizer, [weight], [np.hstack([1000 * I4, I4, I4])[:, columns]])
    np.testing.assert_allclose(-change, IDENTITY_GAIN * np.hstack([I4] * 3)[:, columns], atol=2e-5)


def test_the_default_backend_on_cpu_is_blas():
    expected = "blas" if paddle.get_device() == "cpu" else "paddle"
    assert unit_muon([parameter(I4)]).muon_state.ortho.backend.name == expected
