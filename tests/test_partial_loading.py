"""Loading the weights alone, or what matches; and arrays in `extra`."""

import logging
import random

import numpy as np
import paddle
import pytest
from helpers import assert_same, make_scaler, masters_of, no_notices, noticed, randn, step, tensors_of, values
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from paddle import nn
from test_checkpoint import SAMPLES, build, flip, part, train

from paddle_muon import Muon, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import manifest


def weights(model):
    return {name: values(tensor) for name, tensor in model.state_dict().items()}


@pytest.fixture
def run(tmp_path):
    model, optimizer = build()
    train(model, optimizer, [1, 2])
    save_checkpoint(tmp_path, model, optimizer, {"seen": np.arange(3)})
    return model, optimizer


def test_weights_alone_load_without_the_states_files(run, tmp_path):
    saved = manifest.read(tmp_path)
    for key, stored in saved.tensors.items():
        if not key.startswith(("model/", "extra/")):
            (tmp_path / saved.directory / stored.parts[0].file).unlink(missing_ok=True)
    model, optimizer = build()
    with no_notices():
        assert load_checkpoint(tmp_path, model)["seen"].tolist() == [0, 1, 2]
    assert_same(weights(model), weights(run[0]))
    with pytest.raises(FileNotFoundError, match="is missing"):
        load_checkpoint(tmp_path, model, optimizer)
    flip(part(tmp_path), -1)
    for strict in (True, False):
        with pytest.raises(ValueError, match="is damaged"):
            load_checkpoint(tmp_path, model, strict=strict)


def test_weights_alone_widen_quietly_and_round_with_a_warning(run, tmp_path):
    wide, optimizer = build("float32")
    with no_notices():
        load_checkpoint(tmp_path, wide)
    assert_same(weights(wide), weights(run[0]))
    train(wide, optimizer, [3])
    save_checkpoint(tmp_path, wide, optimizer)
    with noticed("Rounded to the model's dtype: 0.weight"):
        load_checkpoint(tmp_path, run[0])
    np.testing.assert_array_equal(values(run[0][1].weight), values(wide[1].weight.astype("bfloat16")))


def test_weights_alone_are_an_edit_to_an_optimizer_that_is_running(run, tmp_path):
    saved = weights(run[0])
    train(*run, [3, 4])
    load_checkpoint(tmp_path, run[0])
    np.testing.assert_allclose(masters_of(run[1])["1.weight.w_0"], saved["1.weight"], rtol=2**-7)


def test_the_weights_of_format_1_load_alone():
    (alone, _), (model, optimizer) = build(), build(normuon_beta=0.9)
    load_checkpoint(SAMPLES / "checkpoint-v1", alone)
    load_checkpoint(SAMPLES / "checkpoint-v1", model, optimizer)
    assert_same(weights(alone), weights(model))


def test_a_tied_weight_loads_into_a_model_that_has_untied_it(tmp_path):
    tied, untied = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    tied[1].weight = tied[0].weight
    save_checkpoint(tmp_path, tied, Muon(model=tied))
    load_checkpoint(tmp_path, untied)
    assert_same(weights(untied), weights(tied))


def with_new_head(**options):
    """`build`'s model with a wider last layer, another layer after it, and no buffer."""
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 6), nn.Linear(6, 7), nn.LayerNorm(7))
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number))
    model.to(dtype="bfloat16")
    return model, Muon(paddle.optimizer.lr.ExponentialDecay(0.1, 0.5), model=model, **options)


@pytest.mark.parametrize("offload", [False, True])
def test_what_matches_is_loaded_and_the_rest_starts_afresh(offload, run, tmp_path, caplog):
    options = {"offload": "disk", "offload_dir": tmp_path, "muon_max_group_bytes": 16} if offload else {}
    (model, optimizer), (twin, untouched) = with_new_head(**options), with_new_head()
    grads = [randn(*param.shape) for param in model.parameters()]
    step(optimizer, model.parameters(), grads)
    twin.set_state_dict(model.state_dict())
    for arguments in ((model,), (model, optimizer)):
        with pytest.raises(ValueError, match="strict=False"):
            load_checkpoint(tmp_path, *arguments)
    with noticed("Loaded 3 of the model's 7") as caught, caplog.at_level(logging.DEBUG):
        load_checkpoint(tmp_path, model, optimizer, strict=False)
    report = caught[-1]
    assert "Not loaded: 2.weight, 2.bias, 3.weight, 3.bias." in report
    assert "afresh: the learning rate scheduler, the state of 2.weight," in report
    assert "but not used: seen, 2.weight, 2.bias." in report
    assert "Loaded: 0.weight, 1.weight, 1.bias" in caplog.text
    old, fresh = (weights(each) | tensors_of(its) for each, its in (run, (twin, untouched)))
    got = weights(model) | tensors_of(optimizer)
    assert_same(got, {key: (old if key[0] in "01" else fresh)[key] for key in fresh})
    assert optimizer.metrics()["step"] == 2
    changes = [step(its, each.parameters(), grads)[3:] for each, its in ((model, optimizer), (twin, untouched))]
    np.testing.assert_equal(*changes)


@pytest.mark.parametrize("options", [{"muon_exclude_patterns": ["2.weight"]}, {"normuon_beta": 0.9}], ids=str)
def test_a_weight_whose_rule_has_changed_keeps_its_value_but_not_its_state(options, run, tmp_path):
    model, optimizer = build(**options)
    with noticed("Loaded 6 of the model's 6 .* the state of 2.weight"):
        load_checkpoint(tmp_path, model, optimizer, strict=False)
    assert_same(weights(model), weights(run[0]))
    state = tensors_of(optimizer)
    assert not state["2.weight.moment1_0"].any()
    np.testing.assert_array_equal(state["2.bias.moment2_0"], tensors_of(run[1])["2.bias.moment2_0"])


def test_a_checkpoint_in_which_nothing_matches_is_refused_even_if_not_strict(run, tmp_path):
    for stranger in (nn.Sequential(run[0]), nn.Sequential(nn.Linear(3, 3))):
        with pytest.raises(ValueError, match=r"No tensor in .* has a name and shape of the model's"):
            load_checkpoint(tmp_path, stranger, strict=False)
    with paddle.LazyGuard():
        lazy = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="has no memory"):
        load_checkpoint(tmp_path, lazy, strict=False)


@settings(max_examples=25)
@given(
    arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    st.booleans(),
)
def test_any_array_in_extra_comes_back_as_it_was(tmp_path_factory, array, nested):
    path, model = tmp_path_factory.mktemp("extra"), nn.Linear(2, 2)
    array = array.T
    save_checkpoint(path, model, Muon(model=model), {"a": [None, {"": array}]} if nested else array)
    got = load_checkpoint(path, model)
    got = got["a"][1][""] if nested else got
    assert (type(got), got.dtype, got.shape, got.tobytes()) == (np.ndarray, array.dtype, array.shape, array.tobytes())


def test_tensors_in_extra_keep_their_dtype_and_shape(tmp_path):
    base = paddle.to_tensor(randn(4, 6))
    tensors = [base.astype("bfloat16"), base[:, ::2], base[1], base.sum(), base > 0, paddle.zeros([0, 3], "int64")]
    save_checkpoint(tmp_path, *build(), tensors)
    for got, want in zip(load_checkpoint(tmp_path, *build()), tensors, strict=True):
        assert (got.dtype, got.shape, str(got.place)) == (want.dtype, want.shape, str(want.place))
        np.testing.assert_array_equal(got.numpy(), want.numpy())


@pytest.mark.cpu  # The simulated device's kernels do not use its generators.
def test_the_generators_go_on_from_their_saved_states(tmp_path):
    generator = np.random.default_rng(1)

    def draw():
        return paddle.rand([3]).tolist(), np.random.normal(), generator.random(), random.random()

    draw()
    states = [paddle.get_rng_state(), np.random.get_state(), generator.bit_generator.state, random.getstate()]
    save_checkpoint(tmp_path, *build(), states)
    model, optimizer = build()
    paddle.set_rng_state(states[0])
    wanted = draw()
    paddles, numpys, generator.bit_generator.state, (version, words, spare) = load_checkpoint(
        tmp_path, model, optimizer
    )
    paddle.set_rng_state(paddles)
    np.random.set_state(numpys)
    random.setstate((version, tuple(words), spare))
    assert draw() == wanted


@pytest.mark.card
def test_a_scalers_state_fits_in_extra(tmp_path):
    save_checkpoint(tmp_path, *build(), paddle.amp.GradScaler(init_loss_scaling=8.0).state_dict())
    scaler = make_scaler()
    scaler.load_state_dict(load_checkpoint(tmp_path, *build()))
    assert scaler.scale(paddle.ones([1])).item() == 8
