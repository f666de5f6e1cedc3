import functools
import math
from dataclasses import replace

import numpy as np
import paddle
import pytest
from helpers import ON_CARD, randn, step, unit_muon, values
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_cases import CASES, qkv_labels
from reference import MuonReference, newton_schulz, relative_error
from twins import TWINS, changes

from paddle_muon import Blocks, FFNInfo, MLAInfo, Muon, QKVInfo
from paddle_muon.backends.base import Operands
from paddle_muon.backends.blas import BlasBackend
from paddle_muon.backends.paddle_ops import PaddleBackend
from paddle_muon.params.forms import WeightFormat, build_layout


@pytest.mark.parametrize("name", CASES)
def test_each_layout_matches_the_float64_reference(name, backend):
    case = CASES[name]
    model, options = case.build()
    optimizer = Muon(0.05, backend=backend, muon_version=2, **options)
    reference = MuonReference(values(model.weight), case.blocks, version=2)
    for seed in range(3):
        grad = randn(*case.shape, seed=seed)
        (change,) = step(optimizer, [model.weight], [grad])
        assert relative_error(change, reference.step(grad, 0.05)) < 1e-4
    assert relative_error(values(optimizer.state_dict()["weight.moment1_0"]), reference.moment) < 1e-6


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: "-".join([twin[0].__name__, *map(str, twin[1:])]))
def test_a_fused_model_trains_like_its_unfused_twin(twin, backend):
    make = functools.partial(Muon, 0.01, backend=backend, infer_layouts=False)
    for unfused, right, wrong in zip(*(changes(twin, declare, make) for declare in (None, "right", "wrong"))):
        assert relative_error(right, unfused) < 1e-3
        assert relative_error(wrong, unfused) > 0.1


@pytest.mark.parametrize("name", CASES)
def test_no_block_shares_its_norm_with_another(name, backend):
    case = CASES[name]
    model, options = case.build()
    grad, want = np.zeros(case.shape), np.zeros(case.shape)
    for number, block in enumerate(case.blocks):
        grad.flat[block] = np.eye(*block.shape) * (1e-3 if number else 1e3)
        scale = max(1, block.shape[1] / block.shape[0]) ** 0.5
        want.flat[block] = newton_schulz(np.eye(*block.shape), "simple") * scale
    (change,) = step(unit_muon(None, backend=backend, **options), [model.weight], [grad])
    np.testing.assert_allclose(-change, want, atol=1e-4)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.info and name not in ("callback", "experts-flat")]
)
def test_sizes_that_do_not_add_up_are_refused(name):
    case = CASES[name]
    _, options = replace(case, shape=tuple(size + 1 for size in case.shape)).build()
    with pytest.raises(ValueError, match=r"^weight(,| has \d+ (columns|rows), which)"):
        Muon(**options)


counts = st.integers(1, 3)


@st.composite
def declarations(draw):
    """A shape, a form and a declaration that fits them."""
    heads, d, dv, other, experts = (draw(counts) for _ in range(5))
    sizes = draw(st.lists(counts, min_size=1, max_size=4))
    order, gate = draw(st.sampled_from(["grouped", "concatenated"])), draw(st.sampled_from([None, "blocks", "pairs"]))
    queries = heads * draw(counts)
    info, length = draw(
        st.sampled_from(
            [
                (
                    QKVInfo(queries, heads, order=order, gate=gate, head_dim=d, v_head_dim=dv),
                    len(qkv_labels(queries, heads, d, dv, order, gate)),
                ),
                (FFNInfo(order=draw(st.sampled_from(["halves", "interleaved"]))), 2 * d),
                (MLAInfo("kv_b_proj", heads, sizes), heads * sum(sizes)),
                (MLAInfo("kv_a_proj", heads, sizes), sum(sizes)),
                (MLAInfo("o_proj", heads), heads * d),
                (Blocks(sizes), sum(sizes)),
                (None, d),
            ]
        )
    )
    rows, cols = (length, other) if getattr(info, "param_name", "") == "o_proj" else (other, length)
    forms = [
        ((rows, cols), WeightFormat()),
        ((experts, rows, cols), WeightFormat()),
        ((experts * rows, cols), WeightFormat("in_out", experts)),
    ]
    if info is None:
        forms += [
            ((experts * rows, cols, *sizes[:3]), WeightFormat(kind, experts)) for kind in ("out_in", "transposed_conv")
        ]
    return *draw(st.sampled_from(forms)), info


@settings(max_examples=300)
@given(
    declarations(),
    st.sampled_from(["per_head", "qkv_sep", "full"]),
    st.integers(1, 5),
    st.sampled_from([PaddleBackend] if ON_CARD else [PaddleBackend, BlasBackend]),
)
def test_cutting_and_joining_is_the_identity(declaration, mode, limit, backend_type):
    shape, form, info = declaration
    layout, _ = build_layout("weight", shape, form, info, mode, None)
    backend, size = backend_type(), math.prod(shape)
    source, target = paddle.arange(1, size + 1, dtype="float32"), paddle.zeros([size])
    cut, join = (Operands(None, backend.view(tensor), None) for tensor in (source, target))
    for whole in layout.views:
        for stack in whole.repeated(layout.units, layout.unit_size).chunks(limit):
            assert stack.shape[0] <= limit
            # Adding, rather than assigning, also shows an element that two blocks claim.
            backend.descend([(join, stack)], backend.weights([(cut, stack)]) * 1, 1.0, -1.0)
    np.testing.assert_array_equal(target.numpy(), np.arange(1, size + 1))
