"""`momentum_dtype` and `compact_master`."""

import copy
import gc
import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import assert_same, noticed, parameter, randn, set_grad, step, tensors_of, values
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_cases import CASES
from paddle import nn
from reference import MuonReference, relative_error
from simulated_device.counters import counted
from test_checkpoint import build, train

from paddle_muon import FFNInfo, Muon, MuonParamInfo, load_checkpoint, save_checkpoint
from paddle_muon.core.device import Device

SMALLEST = {"momentum_dtype": "int8", "compact_master": True}
ENCODINGS = [{}, {"momentum_dtype": "bfloat16"}, {"compact_master": True}, SMALLEST]


def decoded(optimizer):
    """{(name, slot): flat values}"""
    found = {}
    with optimizer.muon_state.saving() as state:
        for each in state.slices_with_edits():
            found.setdefault((state.parameters.keys[each.spec], each.slot.name), []).append(each.values.numpy().copy())
    return {key: np.concatenate(parts) for key, parts in found.items()}


def half_weight(*shape, scale=1.0):
    weight = parameter(randn(*shape) * np.float32(scale), "bfloat16")
    weight.main_grad = None
    return weight


@pytest.mark.parametrize(("options", "most"), list(zip(ENCODINGS, [8, 6, 6, 3.02])), ids=str)
def test_bytes_an_element_of_a_bf16_matrix(options, most):
    weight = half_weight(96, 250)
    optimizer = Muon(0.1, [weight], muon_param_info_map={weight.name: FFNInfo()}, **options)
    step(optimizer, [weight], [randn(96, 250)])
    tensors = [value for value in optimizer.state_dict().values() if paddle.is_tensor(value)]
    assert most - 0.02 <= sum(int(x.size) * x.element_size() for x in tensors) / (96 * 250) <= most


@pytest.mark.simulated
def test_the_card_holds_no_more_than_that_between_steps():
    weights = [half_weight(128, 256) for _ in range(8)]
    for weight in weights:
        set_grad(weight, randn(128, 256))
    gc.collect()
    optimizer, before = Muon(0.1, weights, muon_exclude_patterns=[], **SMALLEST), paddle.device.memory_allocated()
    optimizer.step()
    with counted() as counts:
        optimizer.step()
    assert 3 < (paddle.device.memory_allocated() - before) / (8 * 128 * 256) <= 3.1
    assert counts["syncs"] == 1


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if "callback" not in name and "func" not in name]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_each_step_is_the_reference_from_the_stored_momentum_which_is_within_a_unit(name, dtype, backend):
    layout = CASES[name]
    model, options = layout.build()
    optimizer = Muon(0.05, backend=backend, momentum_dtype=dtype, **options)
    reference, scales = MuonReference(values(model.weight), layout.blocks), np.ones(np.prod(layout.shape), np.float32)
    for number, block in enumerate(layout.blocks):
        scales[block] = 10.0 ** -(number % 3 * 14)
    for seed in range(2):
        grad, before = randn(*layout.shape, seed=seed) * scales.reshape(layout.shape), reference.moment.ravel()
        assert relative_error(step(optimizer, [model.weight], [grad])[0], reference.step(grad, 0.05)) < 1e-4
        stored, exact = decoded(optimizer)["weight", "moment1"], reference.moment.ravel()
        for block in layout.blocks:
            unit = np.abs(exact[block]).max() / 127 if dtype == "int8" else np.abs(exact[block]) * 2**-7
            # int8 rounds a magnitude that has fallen by less than a unit down, and everything else to the nearest.
            fell = (np.abs(before) - np.abs(exact))[block] / unit
            units = np.where((dtype == "int8") & (fell > 0) & (fell < 0.501), 1.001, 0.501)
            assert (np.abs(stored - exact)[block] <= units * unit + 1e-6 * np.abs(exact[block]).max()).all()
        assert (stored != exact.astype(np.float32)).mean() > 0.5
        reference.moment = stored.astype(np.float64).reshape(layout.shape)


def test_an_outlier_costs_only_its_own_stretch_its_precision():
    weight, grad = parameter(np.zeros((50, 101))), randn(50, 101)
    grad[0, 0] = 1e6
    optimizer = Muon(0.1, [weight], muon_exclude_patterns=[], momentum_dtype="int8")
    step(optimizer, [weight], [grad])
    assert relative_error(decoded(optimizer)["param_0", "moment1"][256:], 0.05 * grad.ravel()[256:]) < 0.01


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_an_idle_block_stops_beside_one_that_goes_on(dtype):
    weight = parameter(randn(6, 20))
    options = {"muon_param_info_map": {weight.name: FFNInfo(order="interleaved")}, "momentum": 0.5, "weight_decay": 0}
    optimizer = Muon(0.1, [weight], momentum_dtype=dtype, **options)
    for number in range(160):
        grad = randn(6, 20, seed=number)
        grad[:, ::2] *= number == 0
        (change,) = step(optimizer, [weight], [grad])
    assert not change[:, ::2].any()
    assert np.abs(change[:, 1::2]).mean() > 0.01


@settings(max_examples=30)
@given(st.integers(-38, 30), st.sampled_from(["skip", "ignore"]), st.integers(1, 3))
def test_a_compact_master_holds_any_fp32_value_to_one_unit_in_the_last_place(exponent, policy, steps):
    weights = [[half_weight(9, 7, scale=10.0**exponent), half_weight(33, scale=10.0**exponent)] for _ in range(2)]
    rate = 10.0 ** (exponent - 3)  # Too small to move a weight by itself.
    runs = [
        Muon(rate, own, muon_exclude_patterns=[], weight_decay=0, on_nonfinite=policy, compact_master=compact)
        for own, compact in zip(weights, (False, True))
    ]
    for seed, (optimizer, own) in itertools.product(range(steps), zip(runs, weights)):
        step(optimizer, own, [randn(*weight.shape, seed=seed) for weight in own])
    want, got = map(decoded, runs)
    for key in want:
        assert np.abs(got[key].view(np.int32).astype(np.int64) - want[key].view(np.int32)).max() <= steps


def test_masters_halfway_between_two_weights_and_at_the_ends_of_the_range_survive(tmp_path):
    bits = [0x3F808000, 0x3F818000, 0x3F7F8000, 0x3F7FFFFF, 0x00000001, 0x00008000, 0x7F7F7FFF, 0x00800000, 0]
    masters = np.array([*bits, *(each | 1 << 31 for each in bits)], np.uint32).view(np.float32)
    weight = half_weight(len(masters))
    with noticed("plain AdamW"):
        optimizer = Muon(0.1, [weight], compact_master=True)
    moments = {f"{weight.name}_{kind}_0": 0 * masters for kind in ("moment1", "moment2")}
    powers = {f"{weight.name}_beta{n}_pow_acc_0": np.float32([0.9]) for n in (1, 2)}
    optimizer.load_adamw_state(moments | powers | {"master_weights": {weight.name: masters}})
    got = decoded(optimizer)["param_0", "master"]
    assert np.abs(got.view(np.int32).astype(np.int64) - masters.view(np.int32)).max() == 1
    for array in (got, masters):
        np.testing.assert_array_equal(values(paddle.to_tensor(array).astype("bfloat16")), values(weight))


@pytest.mark.parametrize("policy", ["skip", "ignore"])
@pytest.mark.parametrize("seen_by", ["step", "save"])
def test_an_edit_clears_the_remainders_of_its_batch_alone(policy, seen_by, backend):
    edited, other = half_weight(4, 6), half_weight(5, 5)
    optimizer = Muon(1e-3, [edited, other], muon_exclude_patterns=[], on_nonfinite=policy, backend=backend, **SMALLEST)
    step(optimizer, [edited, other], [randn(4, 6), randn(5, 5)])
    before, new = decoded(optimizer), values(edited) * (np.arange(6) > 2)
    edited.set_value(paddle.to_tensor(new, "float32").astype("bfloat16"))
    if seen_by == "step":
        optimizer.set_lr(0.0)
        step(optimizer, [edited, other], [randn(4, 6), randn(5, 5)])
    after = decoded(optimizer)
    np.testing.assert_array_equal(after["param_0", "master"], new.ravel())
    np.testing.assert_array_equal(after["param_1", "master"], before["param_1", "master"])
    assert (after["param_1", "master"] != values(other).ravel()).any()


@pytest.mark.parametrize("options", ENCODINGS[1:], ids=str)
@pytest.mark.parametrize("offload", ["disk", pytest.param("host", marks=pytest.mark.card)])
def test_offload_and_a_copy_change_no_bit(options, offload, backend, tmp_path):
    options = options | {"normuon_beta": 0.9, "muon_max_group_bytes": 28, "backend": backend}
    run = build(**options, offload=offload, offload_dir=tmp_path if offload == "disk" else None)
    train(*run, [1, 2])
    copied = copy.deepcopy(run)
    for param in copied[0].parameters():
        param.main_grad = None
    assert_same(train(*copied, [3]), train(*build(**options), [1, 2, 3]))


@pytest.mark.parametrize("options", ENCODINGS[1:], ids=str)
@pytest.mark.parametrize("way", ["checkpoint", "weights first", "weights second"])
def test_resuming_is_bit_identical(options, way, backend, tmp_path):
    (model, optimizer), (fresh, resumed) = (build(width=126, backend=backend, **options) for _ in range(2))
    train(model, optimizer, [1, 2])
    train(fresh, resumed, [9])
    if way == "checkpoint":
        save_checkpoint(tmp_path, model, optimizer)
        load_checkpoint(tmp_path, fresh, resumed)
    else:
        paddle.save(optimizer.state_dict(), str(tmp_path / "state"))
        loads = [(fresh, model.state_dict()), (resumed, paddle.load(str(tmp_path / "state")))]
        for target, state in loads if way == "weights first" else loads[::-1]:
            target.set_state_dict(state)
    assert_same(train(fresh, resumed, [3, 4]), train(model, optimizer, [3, 4]))


@pytest.mark.parametrize(("saved", "loaded"), itertools.permutations(ENCODINGS, 2), ids=str)
def test_a_checkpoint_loads_with_any_other_encoding(saved, loaded, tmp_path):
    first, second = build(**saved), build(**loaded)
    train(*first, [1, 2])
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    got = decoded(second[1])
    for key, want in decoded(first[1]).items():
        rounded = key[1] == "moment1" and "momentum_dtype" in loaded
        np.testing.assert_allclose(got[key], want, rtol=2e-7, atol=rounded * np.abs(want).max() / 250)


@pytest.mark.skipif(not hasattr(dist, "ShardedWeight"), reason="This Paddle has no ShardedWeight.")
def test_paddles_distributed_checkpoint_takes_bf16_momentum_and_refuses_the_rest(tmp_path):
    (model, optimizer), (fresh, resumed) = (build(momentum_dtype=paddle.bfloat16) for _ in range(2))
    train(model, optimizer, [1])
    dist.save_state_dict(optimizer.sharded_state_dict(model.sharded_state_dict()), str(tmp_path))
    dist.load_state_dict(resumed.sharded_state_dict(fresh.sharded_state_dict()), str(tmp_path))
    fresh.set_state_dict(model.state_dict())
    assert_same(tensors_of(resumed), tensors_of(optimizer))
    with pytest.raises(NotImplementedError, match="Use save_checkpoint"):
        build(compact_master=True)[1].sharded_state_dict(model.sharded_state_dict())


@pytest.mark.measured
def test_what_cannot_work_is_refused_by_name(monkeypatch):
    callback = {"muon_param_info_map": {"1.weight": MuonParamInfo(split_concat_func=lambda m, f: f(m))}}
    for options, message in [
        ({"momentum_dtype": "float16"}, "momentum_dtype must be one of"),
        ({"compact_master": 1}, "compact_master must be one of"),
        ({"compact_master": True, "dtype": "float16"}, "0.weight is float16"),
        ({"compact_master": True, "multi_precision": False}, "needs master weights"),
        ({"momentum_dtype": "int8", **callback}, "1.weight has a split_concat_func"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(**options)
    model = nn.Linear(4, 4)
    optimizer = Muon(model=model, compact_master=True)
    model.to(dtype="float16")
    with pytest.raises(ValueError, match="weight is float16"):
        step(optimizer, [model.weight], [randn(4, 4)])
    for options, name in (({"momentum_dtype": "int8"}, "momentum_dtype"), ({"compact_master": True}, "compact_master")):
        with pytest.raises(ValueError, match=f"Use the {name} that it was saved with. A checkpoint loads with any"):
            build()[1].set_state_dict(build(**options)[1].state_dict())
    monkeypatch.setitem(vars(Device.default()), "rounds_to_nearest", False)
    with pytest.raises(NotImplementedError, match="round to nearest"):
        build(compact_master=True)


def test_bf16_refuses_a_scheduled_momentum_that_it_would_keep_from_fading():
    weight = parameter(randn(4, 4))
    optimizer = Muon(1.0, [weight], momentum=lambda step: 0.995, momentum_dtype="bfloat16", muon_exclude_patterns=[])
    with pytest.raises(ValueError, match=r"at most 0\.99"):
        step(optimizer, [weight], [randn(4, 4)])
    np.testing.assert_array_equal(values(weight), randn(4, 4))


def test_compact_masters_warn_of_edits_at_every_step_but_not_of_a_few(caplog):
    weight = parameter(randn(4, 4), "bfloat16")
    optimizer = Muon(0.1, [weight], compact_master=True, muon_exclude_patterns=[])
    for number in range(16):
        if number % 5 or number > 10:
            weight.set_value(weight * 2)
        step(optimizer, [weight], [randn(4, 4)])
        assert ("mask or clamp" in caplog.text) == (number == 15)
