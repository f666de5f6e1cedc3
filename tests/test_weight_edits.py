"""Edits to half-precision weights reach their masters."""

import numpy as np
import paddle
import pytest
from helpers import assert_same, masters_of, parameter, randn, step, tensors_of, values
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn
from simulated_device.counters import counted

from paddle_muon import Muon, MuonParamInfo, MuonShardingOptimizer, load_checkpoint, save_checkpoint
from paddle_muon._paddle import memory
from paddle_muon.backends.select import make_backend
from paddle_muon.core.device import Device

SHAPES = [(6, 8), (6, 8), (3, 4, 6), (11, 5), (7,), (5,)]


def build(dtype="bfloat16", wrap=lambda muon: muon, **options):
    model = nn.ParameterList([parameter(randn(*shape, seed=i), dtype) for i, shape in enumerate(SHAPES)])
    declared = {"^3$": MuonParamInfo(False), "^5$": MuonParamInfo(False, use_hyperball=True)}
    return model, wrap(Muon(0.01, model=model, muon_param_info_map=declared, muon_max_group_bytes=400, **options))


def train(model, optimizer, seeds, missing=()):
    for seed in seeds:
        step(optimizer, model, [None if i in missing else randn(*p.shape, seed=seed) for i, p in enumerate(model)])


def everything(model, optimizer):
    return {**dict(enumerate(map(values, model))), **tensors_of(optimizer), **masters_of(optimizer)}


def assign(param, array):
    param.set_value(paddle.to_tensor(np.float32(array)).astype(param.dtype))


def edit(model):
    """A reset layer, two matrices that swap rows, new embedding rows, and one element."""
    new = [values(param) for param in model]
    new[2] = np.full(SHAPES[2], 0.5)
    new[0][[1, 4]] = new[0][[4, 1]]
    new[3][[2, 9]] = 0.25
    new[5][4] = 3
    for param, array in zip(model, new):
        assign(param, array)


@pytest.mark.parametrize("wrap", [lambda muon: muon, MuonShardingOptimizer], ids=["bare", "sharder"])
@pytest.mark.parametrize("then", ["step", "step without them", "skipped step", "state_dict", "checkpoint"])
@pytest.mark.parametrize(
    "options", [{}, {"on_nonfinite": "ignore"}, {"offload": "disk"}, {"dtype": "float16"}], ids=str
)
def test_an_edited_element_takes_its_value_and_the_others_keep_their_masters(options, then, wrap, backend, tmp_path):
    options = options | {"backend": backend, "offload_dir": tmp_path if "offload" in options else None}
    (model, optimizer), (twin, told) = build(wrap=wrap, **options), build(wrap=wrap, **options)
    train(model, optimizer, [1, 2])
    state = {key: value.clone() if paddle.is_tensor(value) else value for key, value in optimizer.state_dict().items()}
    before = [values(param) for param in model]
    edit(model)
    for number, (param, old) in enumerate(zip(model, before)):  # The twin is given the right masters outright.
        master = np.where(values(param) != old, values(param), values(state[f"{number}.w_0"]))
        state[f"{number}.w_0"] = paddle.to_tensor(np.float32(master))
    twin.set_state_dict(model.state_dict())
    told.set_state_dict(state)

    if then == "state_dict":
        state, weights = optimizer.state_dict(), model.state_dict()
        model, optimizer = build(wrap=wrap, **options)
        model.set_state_dict(weights)
        optimizer.set_state_dict(state)
    elif then == "checkpoint":
        save_checkpoint(tmp_path / "saved", model, optimizer)
        model, optimizer = build(wrap=wrap, **options)
        load_checkpoint(tmp_path / "saved", model, optimizer)
    elif then == "skipped step" and "on_nonfinite" not in options:
        step(optimizer, model, [np.full(param.shape, np.inf) for param in model])
    for run in ((model, optimizer), (twin, told)):
        train(*run, [3], missing=(0, 2, 3) if then == "step without them" else ())
        train(*run, [4])
    assert_same(everything(model, optimizer), everything(twin, told))
    assert np.abs(values(model[2]) - 0.5).max() < 0.1


@pytest.mark.parametrize("policy", ["skip", "ignore"])
def test_swapping_other_weights_in_and_out_changes_nothing(policy, backend):
    runs = [build(backend=backend, on_nonfinite=policy) for _ in range(2)]
    for run in runs:
        train(*run, [1, 2])
    own = {name: value.clone() for name, value in runs[0][0].state_dict().items()}
    runs[0][0].set_state_dict(build()[0].state_dict())
    runs[0][0].set_state_dict(own)
    for run in runs:
        train(*run, [3])
    assert_same(*(everything(*run) for run in runs))


@pytest.mark.parametrize("policy", ["skip", "ignore"])
@pytest.mark.parametrize("edited", [False, True])
def test_loaded_masters_win_over_all_but_a_later_edit(policy, edited, backend):
    (model, optimizer), (fresh, resumed) = (build(backend=backend, on_nonfinite=policy) for _ in range(2))
    train(model, optimizer, range(5))
    resumed.set_state_dict(optimizer.state_dict())  # The weights are never loaded.
    for each in (model, fresh) if edited else ():
        assign(each[1], np.ones(SHAPES[1]))
    for run in ((model, optimizer), (fresh, resumed)):
        train(*run, [7], missing=[0])
        train(*run, [8])
    assert_same(everything(fresh, resumed), everything(model, optimizer))


def test_an_edit_after_load_checkpoint_is_kept(backend, tmp_path):
    (model, optimizer), (fresh, resumed) = build(backend=backend), build(backend=backend)
    train(model, optimizer, [1, 2])
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, fresh, resumed)
    for run in ((model, optimizer), (fresh, resumed)):
        edit(run[0])
        train(*run, [3])
    assert_same(everything(fresh, resumed), everything(model, optimizer))


@pytest.mark.measured
@given(
    st.sampled_from([1, 2, 3, 64, 2038, 2041, 2042, 2043, 7001]),
    st.sampled_from(["swap", "roll", "negate", "bit"]),
    st.data(),
)
def test_the_checksum_sees_any_change_and_any_move(backend, length, change, data):
    old = np.float32(np.round(randn(length) * 16) / 16)
    new, (i, j) = old.copy(), sorted(data.draw(st.integers(0, length - 1)) for _ in range(2))
    if change == "swap":
        new[[i, j]] = new[[j, i]]
    elif change == "roll":
        new = np.roll(new, j)
    else:
        new[i : j + 1 : 2] *= -1 if change == "negate" else 1 + 2**-7
    tensors = [paddle.to_tensor(each).astype("bfloat16") for each in (old, new)]
    checksum = make_backend(backend, Device.default()).checksum
    same_bits = tensors[0].numpy().tobytes() == tensors[1].numpy().tobytes()
    assert np.array_equal(*(checksum([each]).numpy() for each in tensors)) == same_bits


@pytest.mark.parametrize("width", [2 * 1019, 2 * 1021, 2048])
def test_the_checksum_sees_negated_columns_at_the_widths_of_its_grids(backend, width):
    old = randn(8, width)
    new = old.copy()
    new[:4, [1, 3]] *= -1
    checksum = make_backend(backend, Device.default()).checksum
    assert not np.array_equal(*(checksum([paddle.to_tensor(x.ravel()).astype("bfloat16")]).numpy() for x in (old, new)))


@pytest.mark.measured
@given(st.sampled_from([1, 2, 3, 64, 2043, 7001]), st.integers(0, 40), st.sampled_from(["bfloat16", "float16"]))
def test_the_checksum_is_the_same_wherever_in_a_buffer_the_weights_lie(backend, length, start, dtype):
    weights = memory.span(paddle.to_tensor(randn(start + length + 3)).astype(dtype), start, start + length)
    checksum = make_backend(backend, Device.default()).checksum
    np.testing.assert_array_equal(checksum([weights]).numpy(), checksum([weights.clone()]).numpy())


@pytest.mark.parametrize("row", [0, 17, 39])
def test_an_edit_anywhere_in_a_weight_that_takes_several_batches_is_kept(row, backend):
    table = parameter(randn(40, 10), "bfloat16")
    optimizer = Muon(0.01, [table], muon_exclude_patterns=["."], muon_max_group_bytes=400, backend=backend)
    train([table], optimizer, [1])
    edited = values(table)
    edited[row] = 8
    assign(table, edited)
    train([table], optimizer, [2])
    assert np.abs(values(table) - edited).max() < 0.1


@pytest.mark.simulated
def test_watching_for_edits_costs_no_wait_and_far_fewer_bytes_than_comparing():
    counts, elements = {}, 8 * 128 * 128
    for policy in ("skip", "ignore"):
        params = [parameter(randn(128, 128), "bfloat16") for _ in range(8)]
        for param in params:
            param.main_grad = paddle.ones(param.shape)
        optimizer = Muon(0.01, params, muon_exclude_patterns=[], on_nonfinite=policy, ns_steps=1)
        optimizer.step()
        with counted() as counts[policy]:
            optimizer.step()
    assert (counts["skip"]["syncs"], counts["ignore"]["syncs"]) == (1, 0)
    assert "kernels.where" not in counts["skip"]
    assert counts["ignore"]["bytes"] - counts["skip"]["bytes"] > 15 * elements


@pytest.mark.parametrize("loaded", [False, True])
def test_weights_that_were_swapped_out_for_a_save_come_back(loaded, backend, tmp_path):
    model, optimizer = build(backend=backend)
    train(model, optimizer, [1])
    if loaded:
        optimizer.set_state_dict(optimizer.state_dict())
    own = values(model[0])
    assign(model[0], own + 5)
    save_checkpoint(tmp_path, model, optimizer)
    assign(model[0], own)
    train(model, optimizer, [2])
    assert np.abs(values(model[0]) - own).max() < 0.1
