"""The kernels around the update, against Paddle's operators."""

import numpy as np
import paddle
import pytest
from helpers import parameter, randn, step, values
from layout_cases import CASES
from reference import relative_error

from paddle_muon import Muon
from paddle_muon.backends.triton.backend import TritonBackend
from paddle_muon.rules.base import Slot
from paddle_muon.state.encodings import Int8, Remainder


def test_the_squared_norm_takes_tensors_of_any_sizes_and_dtypes(backend, monkeypatch):
    monkeypatch.setattr("paddle_muon.backends.triton.backend._MEASURED_TOGETHER", 5000)
    kinds = [(3, "float32"), (2050, "float16"), (3, "float32"), (2050, "float16"), (2050, "bfloat16"), (7, "float32")]
    tensors = [paddle.to_tensor(randn(size, seed=n)).astype(dtype) for n, (size, dtype) in enumerate(kinds)]
    expected = sum(np.sum(np.float64(values(each)) ** 2) for each in tensors)
    assert backend.squared_norm(iter(tensors)).item() == pytest.approx(expected, 1e-6)


def test_the_checksum_sees_any_change_and_any_move_however_the_weights_are_cut(backend):
    rng, weights = np.random.default_rng(0), randn(4200).astype(np.float16)

    def checksum(array, *cuts):
        return backend.checksum([paddle.to_tensor(part) for part in np.split(array, cuts)]).item()

    before = checksum(weights)
    assert before == checksum(weights, 1, 2100, 4199) == checksum(weights, 1400, 2800)
    for i, j in rng.choice(4200, (10, 2), replace=False):
        swapped, nudged = weights.copy(), weights.copy()
        swapped[[i, j]], nudged[i] = weights[[j, i]], np.nextafter(weights[i], np.float16(9))
        assert before not in (checksum(swapped), checksum(nudged))


@pytest.mark.parametrize("name", list(CASES)[::4])
def test_int8_is_stored_as_by_paddles_operators(backend, name):
    spec = Muon(**CASES[name].build()[1]).muon_state.specs[0]
    encoding = Int8(Slot.like(spec, "moment1"), spec.layout)
    ours, theirs = (
        {x.name: paddle.zeros([x.unit_size * spec.layout.units]).astype(x.dtype) for x in encoding.slots}
        for _ in range(2)
    )
    for factor in (1.0, 0.97):  # The first element holds its chunk's scale, and the others fall by less than a half.
        momentum = paddle.to_tensor(np.append(np.float32(9), randn(spec.size - 1) * np.float32(factor)))
        encoding.encode(momentum, ours, None, backend.state_passes)
        encoding.encode(momentum, theirs, None, None)
        decoded = encoding.decode(ours, None, backend.state_passes)
        np.testing.assert_array_equal(decoded.numpy(), encoding.decode(theirs, None, None).numpy())


def test_a_compact_master_is_stored_as_by_paddles_operators(backend):
    master = paddle.to_tensor(np.append(randn(2050), np.float32([0, -0.0, 1 + 2**-8, 1e-30])))
    weight, encoding = master.astype("bfloat16"), Remainder(Slot("master", 1, (), None))
    ours, theirs = ({"master_remainder": paddle.zeros(master.shape, "int16")} for _ in range(2))
    encoding.encode(master, ours, lambda: weight, backend.state_passes)
    encoding.encode(master, theirs, lambda: weight, None)
    decoded = encoding.decode(ours, lambda: weight, backend.state_passes)
    np.testing.assert_array_equal(decoded.numpy(), encoding.decode(theirs, lambda: weight, None).numpy())


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("momentum", ["float32", "bfloat16", "int8"])
def test_steps_of_many_tensors_with_small_state_are_those_of_paddles_operators(momentum, joined, monkeypatch):
    monkeypatch.setattr(TritonBackend, "problem_with", lambda *args: None)
    monkeypatch.setattr(TritonBackend, "join_below", 1000 * joined)

    def changes(backend):
        params = [parameter(randn(*shape, seed=n)) for n, shape in enumerate([(9, 15)] * 3 + [(5,), (6,), (5,)])]
        options = {"momentum_dtype": momentum, "ns_matmul_dtype": "float32", "muon_exclude_patterns": []}
        optimizer = Muon(0.05, params, backend=backend, **options)
        return [step(optimizer, params, [randn(*p.shape, seed=s + n) for n, p in enumerate(params)]) for s in (10, 20)]

    for ours, theirs in zip(changes("triton")[-1], changes("paddle")[-1]):
        assert relative_error(ours, theirs) < (1e-2 if momentum == "bfloat16" else 1e-4)  # The interpreter truncates.
