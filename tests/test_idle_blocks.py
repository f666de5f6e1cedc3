"""A block whose gradient is all zero takes no step. One that has a gradient, however faint, does."""

import numpy as np
import paddle
import pytest
from helpers import parameter, randn, step, values
from reference import AdamWReference, MuonReference, mud, newton_schulz, positions, relative_error

from paddle_muon import FFNInfo, Muon, MuonParamInfo


def by_halves(matrix, ortho_fn):
    return paddle.concat([ortho_fn(half) for half in paddle.split(matrix, 2, -1)], -1)


WAYS = {
    **{method: ({"ns_method": method}, {}, {}) for method in ("standard", "gram", "spectral")},
    "mud": ({"ns_method": "mud"}, {}, {"ortho": mud}),
    "aol": ({"ns_coeff_type": "aol"}, {}, {"ortho": lambda x: newton_schulz(x, "aol")}),
    "normuon": ({"normuon_beta": 0.9}, {}, {"normuon_beta": 0.9}),
    "hyperball": ({}, {"use_hyperball": True}, {"hyperball": True}),
    "callback": ({}, {"layout": None, "split_concat_func": by_halves}, {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_idle_block_rests_and_a_faint_one_goes_on(way, backend):
    (options, declared, theirs), shape = WAYS[way], (2, 6, 16)
    weight, blocks = parameter(0.01 * randn(*shape)), [half for e in positions(shape) for half in np.split(e, 2, 1)]
    info = MuonParamInfo(**{"layout": FFNInfo(), **declared})
    optimizer = Muon(
        0.01,
        [weight],
        momentum=0.5,
        weight_decay=0,
        muon_param_info_map={weight.name: info},
        backend=backend,
        **options,
    )
    reference, moved = MuonReference(values(weight), blocks, momentum=0.5, decay=0, **theirs), []
    for number in range(6):
        grad = randn(*shape, seed=number)
        grad[0, :, :8] *= 1e-5 * (number == 0)  # Idle.
        grad[0, :, 8:] *= 1e-30
        grad[1, 0, ::8] = 0  # These two have gradients, though not in their first elements.
        reference.weight = values(weight)
        (change,), want = step(optimizer, [weight], [grad]), reference.step(grad, 0.01)
        moved.append([np.linalg.norm(change.ravel()[block]) for block in blocks])
        for block, size in zip(blocks, moved[0]):
            assert np.linalg.norm((change - want).ravel()[block]) < 2e-3 * size, number
    assert moved[-1][0] < 1e-4 * moved[0][0]
    assert min(moved[-1][1:]) > 0.5 * min(moved[0])


DTYPES = ["float32", "bfloat16", "int8"]


@pytest.mark.default_products
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_gradient_moves_a_layer_no_further_than_twice_as_far_as_under_adamw(dtype):
    weight, adamw = parameter(np.zeros((8, 12))), AdamWReference(np.zeros((8, 12)), decay=0)
    optimizer = Muon(1.0, [weight], weight_decay=0, muon_exclude_patterns=[], momentum_dtype=dtype)
    for number in range(100):
        step(optimizer, [weight], [randn(8, 12) * (number == 0)])
        adamw.step(randn(8, 12) * (number == 0), 1.0)
    assert 0 < np.linalg.norm(values(weight)) <= 2 * np.linalg.norm(adamw.weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("way", ["standard", "mud", "aol", "normuon"])
@pytest.mark.parametrize("part", [np.s_[:2], np.s_[:, :3]], ids=["rows", "columns"])
def test_a_part_of_a_block_that_gets_no_gradient_comes_to_rest(part, way, dtype):
    weight = parameter(np.zeros((8, 12)))
    options = {"weight_decay": 0, "muon_exclude_patterns": [], "momentum_dtype": dtype, **WAYS[way][0]}
    optimizer = Muon(1.0, [weight], momentum=0.8, **options)
    for number in range(150):
        grad = 1 + randn(8, 12, seed=number)
        grad[part] *= number == 0
        weight.set_value(np.zeros((8, 12), np.float32))
        (change,) = step(optimizer, [weight], [grad])
    assert np.abs(change[part]).max() < 1e-4 * np.abs(change).max()


def test_hyperball_lets_an_idle_adamw_tensor_stop(backend):
    vector = parameter(randn(9))
    declared = {vector.name: MuonParamInfo(False, use_hyperball=True)}
    optimizer = Muon(0.01, [vector], adam_beta1=0.5, muon_param_info_map=declared, backend=backend)
    reference = AdamWReference(randn(9), betas=(0.5, 0.95), hyperball=True)
    for number in range(50):
        (change,) = step(optimizer, [vector], [randn(9, seed=1) * (number == 0)])
        reference.step(randn(9, seed=1) * (number == 0), 0.01)
    assert np.abs(change).max() < 1e-6
    assert relative_error(values(vector) - randn(9), reference.weight - randn(9)) < 1e-3
