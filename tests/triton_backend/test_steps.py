"""Whole optimizer steps through the kernels, against the float64 reference."""

import numpy as np
import pytest
from helpers import parameter, randn, step, values
from layout_cases import CASES
from paddle import nn
from reference import MuonReference, newton_schulz, relative_error

from paddle_muon import Muon
from paddle_muon.backends.triton.backend import TritonBackend

TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """Comparing each shape with Paddle's operators is slow in the interpreter, and has tests of its own."""
    monkeypatch.setattr(TritonBackend, "problem_with", lambda *args: None)


def assert_follows(reference, optimizer, param, dtype, steps=2):
    for seed in range(steps):
        grad = randn(*param.shape, seed=seed)
        (change,) = step(optimizer, [param], [grad])
        assert relative_error(change, reference.step(grad, 0.05)) < TOLERANCE[dtype]


@dtypes
@pytest.mark.parametrize("name", CASES)
def test_each_layout_matches_the_reference(name, dtype):
    model, options = CASES[name].build()
    # Products are slow in the interpreter, and never see the layout.
    optimizer = Muon(0.05, backend="triton", ns_matmul_dtype=dtype, ns_steps=1, **options)
    reference = MuonReference(values(model.weight), CASES[name].blocks, ortho=lambda x: newton_schulz(x, steps=1))
    assert_follows(reference, optimizer, model.weight, dtype, steps=1)


@dtypes
@pytest.mark.parametrize("method", ["standard", "gram"])
@pytest.mark.parametrize("shape", [(131, 259), (259, 131)])
def test_odd_sizes_of_several_tiles_match_the_reference(shape, method, dtype):
    param = parameter(randn(*shape, seed=9))
    options = {"ns_method": method, "ns_matmul_dtype": dtype, "muon_exclude_patterns": []}
    assert_follows(
        MuonReference(values(param)), Muon(0.05, [param], backend="triton", **options), param, dtype, steps=1
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ns_coeff_type": "aol"}, {"ortho": lambda x: newton_schulz(x, "aol")}),
        ({"ns_method": "spectral", "ns_steps": 7}, {"ortho": lambda x: newton_schulz(x, steps=7)}),
        ({"normuon_beta": 0.9}, {"normuon_beta": 0.9}),
        ({"update_size": "like_adamw"}, {"sized": True}),
        ({"weight_decay_mode": "cautious"}, {"cautious": True}),
    ],
)
def test_options_that_mix_kernels_with_paddles_operators_match_the_reference(options, expected):
    param = parameter(randn(21, 45, seed=9))
    optimizer = Muon(0.05, [param], backend="triton", muon_exclude_patterns=[], **options)
    assert_follows(MuonReference(values(param), **expected), optimizer, param, "float32")


@pytest.mark.parametrize("shape", [(9, 15), (67, 1001)], ids=["joined", "alone"])
def test_half_precision_weights_are_their_masters_rounded(shape):
    params = [parameter(randn(*shape, seed=seed), "float16") for seed in (8, 9)]
    references = [MuonReference(values(param)) for param in params]
    optimizer = Muon(0.05, params, backend="triton", multi_precision=True, muon_exclude_patterns=[])
    grads = [randn(*shape, seed=seed).astype(np.float16) for seed in (0, 1)]
    step(optimizer, params, grads)
    for param, reference, grad in zip(params, references, grads):
        reference.step(grad, 0.05)
        expected = reference.weight.astype(np.float16)
        # A few masters lie so near the middle of two fp16 numbers that they round the other way.
        assert np.mean(param.numpy() == expected) > 0.98


@pytest.mark.parametrize("shape", [(9, 15), (67, 1001)], ids=["joined", "alone"])
def test_blocks_with_their_own_rates_share_a_batch(shape):
    params = [parameter(randn(*shape, seed=seed), "float16") for seed in (8, 9)]
    references = [
        MuonReference(values(p), momentum=m, ortho=lambda x: newton_schulz(x, steps=1))
        for p, m in zip(params, (0.95, 0.5))
    ]
    groups = [{"params": params[0]}, {"params": params[1], "learning_rate": 0.5, "momentum": 0.5}]
    optimizer = Muon(0.05, groups, backend="triton", muon_exclude_patterns=[], ns_steps=1)
    for seed in range(2):
        grad = randn(*shape, seed=seed).astype(np.float16)
        step(optimizer, params, [grad] * 2)
        for reference, lr in zip(references, (0.05, 0.025)):
            reference.step(grad, lr)
    for param, reference in zip(params, references):
        assert np.mean(param.numpy() == reference.weight.astype(np.float16)) > 0.98


@dtypes
def test_an_idle_block_fades_out_beside_a_faint_one(dtype):
    param = parameter(np.zeros((2, 9, 15)))
    blocks = list(np.arange(270).reshape(2, 9, 15))
    reference = MuonReference(values(param), blocks, momentum=0.5)
    optimizer = Muon(0.05, [param], backend="triton", ns_matmul_dtype=dtype, momentum=0.5, muon_exclude_patterns=[])
    for sizes in ([1e-10, 1e-25], [0, 1e-25]):
        grad = randn(2, 9, 15) * np.float32(sizes)[:, None, None]
        (change,) = step(optimizer, [param], [grad])
        for got, want in zip(change, reference.step(grad, 0.05)):
            assert relative_error(got, want) < TOLERANCE[dtype]


def test_each_tensors_own_clip_factor_reaches_the_kernels():
    params = [parameter(randn(9, 15, seed=seed)) for seed in (8, 9)]
    references = [MuonReference(values(param)) for param in params]
    optimizer = Muon(0.05, params, backend="triton", muon_exclude_patterns=[], grad_clip=nn.ClipGradByNorm(1.0))
    for seed, sizes in enumerate([(1, 100), (100, 1)]):
        grads = [randn(9, 15, seed=seed) * size for size in sizes]
        for change, reference, grad in zip(step(optimizer, params, grads), references, grads):
            assert relative_error(change, reference.step(grad / np.linalg.norm(grad), 0.05)) < 1e-4
