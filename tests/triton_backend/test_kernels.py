"""Each primitive against float64, in Triton's interpreter."""

import numpy as np
import paddle
import pytest

from paddle_muon._paddle import memory
from paddle_muon.backends.base import Operands
from paddle_muon.backends.triton import products
from paddle_muon.core.layout import BlockView

TOLERANCE = {"float32": 1e-6, "float16": 5e-4}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)
# Rows of a multiple of 16 bytes are read through descriptors, and the others through pointers.
shapes = pytest.mark.parametrize("shape", [(1, 1), (3, 70), (131, 259), (259, 131), (136, 264), (264, 136)])

STACKS = {
    "one element": BlockView(5, (), (), ()),
    "odd": BlockView(3, ((2, 37 * 131),), ((37, 131),), ((131, 1),)),
    "side by side": BlockView(40, ((2, 50),), ((70, 150),), ((50, 1),)),
    "transposed": BlockView(0, (), ((45, 1),), ((133, 45),)),
    "every dimension": BlockView(
        1, ((2, 9001), (2, 2), (3, 3000), (2, 1)), ((2, 1400), (3, 450), (2, 5)), ((2, 200), (3, 60), (5, 11))
    ),
}
stacks = pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
SIZE = 18100


@pytest.fixture
def random():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float32": paddle.to_tensor(rng.standard_normal(shape), "float32").astype(dtype)


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    monkeypatch.setattr(paddle, "empty", lambda shape, dtype: paddle.full(shape, np.nan, "float32").astype(dtype))


def wide(x):
    return x.astype("float64").numpy()


def assert_close(actual, expected, dtype="float32"):
    assert tuple(actual.shape) == expected.shape
    assert np.linalg.norm(wide(actual) - expected) <= TOLERANCE[dtype] * np.linalg.norm(expected)


def indices(stack):
    index = np.array(stack.offset)
    for size, stride in stack.batch + stack.rows + stack.cols:
        index = index[..., None] + np.arange(size) * stride
    assert len(np.unique(index)) == stack.size
    return index.reshape(stack.shape)


def unit(x):
    return x / np.linalg.norm(x, axis=(1, 2), keepdims=True)


@dtypes
@shapes
def test_products_match_float64(backend, random, shape, dtype):
    x = (random(2, *shape) / max(shape) ** 0.5).astype(dtype)
    tall, x64 = shape[0] > shape[1], wide(x)
    r = backend.gram(x)
    assert_close(r, x64.swapaxes(1, 2) @ x64 if tall else x64 @ x64.swapaxes(1, 2), dtype)
    r64 = wide(r)
    z = backend.symmetric(r, r, 2.0, r, 0.5)
    assert_close(z, 2 * r64 @ r64 + 0.5 * r64, dtype)
    assert_close(backend.symmetric(r, z, 0.25, z, 3.0), 0.25 * r64 @ wide(z) + 3 * wide(z), dtype)
    assert_close(backend.add_identity(r, 3.5), r64 + 3.5 * np.eye(min(shape)), dtype)
    for beta in (0.0, -3.0):
        assert_close(backend.apply(r, x, beta), (x64 @ r64 if tall else r64 @ x64) + beta * x64, dtype)


@pytest.mark.parametrize("tile", sorted({*products.candidates("float16", 8), *products.candidates("float16", 9)}))
@pytest.mark.parametrize("n", [264, 261])
def test_every_tile_mirrors_the_lower_triangle_exactly(backend, random, monkeypatch, tile, n):
    monkeypatch.setattr(products, "candidates", lambda dtype, major: (tile,))
    monkeypatch.setattr(backend._fused._multiply, "_fastest", {})
    # Small integers multiply exactly, and these factors do not commute, so the two triangles differ.
    a, b = ((x + x.transpose([0, 2, 1])).round().astype("float16") for x in (random(1, n, n), random(1, n, n)))
    full = (wide(a) @ wide(b) + 2 * wide(a))[0]
    np.testing.assert_array_equal(wide(backend.symmetric(a, b, 1.0, a, 2.0))[0], np.tril(full) + np.tril(full, -1).T)


def test_apply_covers_more_than_one_band_of_tiles(backend, random):
    x = random(1, 17 * 128 + 8, 136)
    r = backend.gram(x[:, :200])
    assert_close(backend.apply(r, x, 2.0), wide(x) @ wide(r) + 2 * wide(x))


def test_products_read_views(backend, random):
    x = random(2, 40, 24).transpose([0, 2, 1])
    assert_close(backend.gram(x), wide(x) @ wide(x).swapaxes(1, 2))


@stacks
@pytest.mark.parametrize(
    ("dtype", "nesterov", "scale"),
    [("float32", True, None), ("float16", False, 0.25), ("bfloat16", True, 3.0)],
)
def test_directions_advance_only_their_blocks(backend, random, stack, dtype, nesterov, scale):
    operands = [Operands(random(SIZE, dtype=dtype), None, random(SIZE)) for _ in range(2)]
    index, moments, expected = indices(stack), [wide(ops.moment1) for ops in operands], []
    for ops, moment in zip(operands, moments):
        fresh = 0.1 * (scale or 1) * wide(ops.grad)[index]
        moment[index] = 0.9 * moment[index] + fresh
        expected.append(0.9 * moment[index] + fresh if nesterov else moment[index])
    grad_scale = paddle.full([1], scale, "float32") if scale else None
    u, norms, _ = backend._fused.directions([(ops, stack) for ops in operands], 0.9, nesterov, grad_scale)
    assert_close(u, np.concatenate(expected))
    assert_close(backend.normalize(u, "float32", norms), unit(np.concatenate(expected)))
    for ops, moment in zip(operands, moments):
        assert_close(ops.moment1, moment)


@dtypes
@pytest.mark.parametrize("with_norms", [True, False])
def test_blocks_are_normalised_at_any_magnitude_and_zero_stays_zero(backend, random, dtype, with_norms):
    x = random(4, 37, 131) * paddle.to_tensor([1e-30, 1.0, 1e30, 0.0]).reshape([4, 1, 1])
    stack = BlockView(0, ((4, 37 * 131),), ((37, 131),), ((131, 1),))
    operands = Operands(x.flatten(), None, paddle.zeros([stack.size]))
    u, norms, _ = backend.directions([(operands, stack)], 0.0, False, None)
    result = backend.normalize(u, dtype, norms if with_norms else None)
    assert result.dtype == getattr(paddle, dtype)
    assert_close(result[:3], unit(wide(x)[:3]), dtype)
    assert not wide(result)[3].any()


def test_norms_add_up_more_tiles_than_one_program_reads_at_once(backend, random):
    x, squares = random(2, 3, 3), random(2, 5000).astype("float64") ** 2
    expected = wide(x) / np.sqrt(wide(squares).sum(1))[:, None, None]
    assert_close(backend.normalize(x, "float32", squares), expected)


@stacks
@pytest.mark.parametrize(("dtype", "half"), [("float32", False), ("float16", True)])
def test_descend_moves_only_its_blocks_and_refreshes_the_half_weight(backend, random, stack, dtype, half):
    weights = [random(SIZE), random(SIZE)]
    operands = [Operands(None, w, None, rounded=w.astype("float16") if half else None) for w in weights]
    update = random(2 * stack.shape[0], *stack.shape[1:], dtype=dtype)
    index, expected = indices(stack), [wide(w) for w in weights]
    for w, share in zip(expected, np.split(wide(update), 2)):
        w[index] = 0.9 * w[index] - 0.3 * share
    backend.descend([(ops, stack) for ops in operands], update, 0.9, 0.3)
    for ops, w in zip(operands, expected):
        assert_close(ops.weight, w)
        if half:
            np.testing.assert_array_equal(ops.rounded.numpy(), ops.weight.numpy().astype(np.float16))


def test_offsets_past_32_bits_do_not_wrap(backend, random, tmp_path):
    stride = 2**30 + 8
    # A sparse file: only the pages that are touched exist.
    mapped = np.memmap(tmp_path / "weight", np.float32, "w+", shape=2 * stride + 4)
    weight = memory.from_numpy(np.asarray(mapped))
    update = random(1, 3, 4)
    backend.descend([(Operands(None, weight, None), BlockView(0, (), ((3, stride),), ((4, 1),)))], update, 1.0, -1.0)
    np.testing.assert_array_equal(mapped[-4:], update.numpy()[0, 2])
