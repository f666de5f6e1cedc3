"""`metrics()`, and `max_skipped_steps`."""

import copy
import json
import math
from unittest import mock

import numpy as np
import pytest
from helpers import make_scaler, parameter, randn, set_grad, step, values
from paddle import nn
from reference import AdamWReference, MuonReference, positions, tensor_metrics
from sign_rule import sign_rule_added
from simulated_device.counters import counted
from simulated_device.poses import events

from paddle_muon import FFNInfo, Muon, MuonParamInfo, load_checkpoint, save_checkpoint

SHAPES = {"fused": (6, 20), "twin": (6, 20), "experts": (3, 8, 5), "bias": (45,), "gain": ()}


class Halving:
    """A clip of the user's own, which changes the gradients in place."""

    def __call__(self, pairs):
        return [(param, grad.scale_(0.5)) for param, grad in pairs]


class HalvingClip(Halving, nn.clip.ClipGradBase):
    pass


CLIPS = {
    "none": (None, lambda grads: grads),
    "global": (nn.ClipGradByGlobalNorm(1.0), lambda grads: [g / norm_of(grads) for g in grads]),
    "tensor": (nn.ClipGradByNorm(0.01), lambda grads: [g * min(1, 0.01 / norm_of([g])) for g in grads]),
    "value": (nn.ClipGradByValue(0.5), lambda grads: [g.clip(-0.5, 0.5) for g in grads]),
    "custom": (HalvingClip(), lambda grads: [g / 2 for g in grads]),
}


def norm_of(grads):
    return math.sqrt(sum(np.sum(np.square(grad, dtype=np.float64)) for grad in grads))


def build(dtype="float32", hyperball=False, **options):
    model = nn.Layer()
    for seed, (name, shape) in enumerate(SHAPES.items()):
        model.add_parameter(name, parameter(randn(*shape, seed=seed), dtype))
        if dtype != "float32":
            getattr(model, name).main_grad = None
    declared = {"fused|twin": MuonParamInfo(layout=FFNInfo(), use_hyperball=hyperball)}
    return model, Muon(
        **{"learning_rate": 0.05, "weight_decay": 0.3} | options, model=model, muon_param_info_map=declared
    )


def gradients(seed):
    return [randn(*shape, seed=10 * seed + number) for number, shape in enumerate(SHAPES.values())]


def assert_metrics_match(model, optimizer, clip="none", lr=0.05, muon=None, adamw=None):
    halves, muon = np.split(positions((6, 20)), 2, 1), muon or {}
    references = [MuonReference(values(p), halves, decay=0.3, **muon) for p in (model.fused, model.twin)]
    muon.pop("hyperball", None)
    references.append(MuonReference(values(model.experts), list(positions((3, 8, 5))), decay=0.3, **muon))
    references += [AdamWReference(values(p), decay=0.3, **adamw or {}) for p in (model.bias, model.gain)]
    for number in range(1, 5):
        grads = gradients(number)
        step(optimizer, model.parameters(), grads)
        want = {"step": number, "skipped_steps": 0, "grad_norm": norm_of(grads)}
        for name, reference, grad, clipped in zip(SHAPES, references, grads, CLIPS[clip][1](grads)):
            reference.step(clipped, lr)
            want |= tensor_metrics(name, reference, grad) if number % 2 == 0 else {}
        got = optimizer.metrics()
        assert {type(value) for value in got.values()} == {int, float}
        assert got.pop("step_ms") > 0
        assert got == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("policy", ["skip", "ignore"])
def test_metrics_match_the_reference_under_any_clip(clip, policy, backend):
    assert_metrics_match(*build(backend=backend, grad_clip=CLIPS[clip][0], on_nonfinite=policy, metrics_every=2), clip)


@pytest.mark.parametrize("offload", [None, "disk", pytest.param("host", marks=pytest.mark.card)])
def test_metrics_are_of_whole_masters_when_tensors_go_in_chunks(offload, backend, tmp_path):
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None, "muon_max_group_bytes": 64}
    assert_metrics_match(*build("bfloat16", backend=backend, metrics_every=2, **options))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"normuon_beta": 0.9}, {"muon": {"normuon_beta": 0.9}}),
        ({"weight_decay_mode": "cautious"}, {"muon": {"cautious": True}, "adamw": {"cautious": True}}),
        ({"hyperball": True}, {"muon": {"hyperball": True}}),
        ({"learning_rate": 0.0}, {"lr": 0.0}),
    ],
    ids=str,
)
def test_the_update_is_measured_before_the_rate_and_the_decay(ours, theirs, backend):
    assert_metrics_match(*build(backend=backend, metrics_every=2, **ours), **copy.deepcopy(theirs))


def test_sampling_changes_no_weight(backend):
    runs = [build("bfloat16", backend=backend, metrics_every=every) for every in (None, 1)]
    for seed in range(2):
        changes = [step(optimizer, model.parameters(), gradients(seed)) for model, optimizer in runs]
        np.testing.assert_equal(*changes)


def test_only_what_was_measured_is_reported():
    with sign_rule_added():
        model, optimizer = build(metrics_every=1)
        model.twin.takes_sign_rule, model.bias.need_clip = True, False
        optimizer._grad_clip = nn.ClipGradByGlobalNorm(1.0)
        assert optimizer.metrics() == {"step": 0, "skipped_steps": 0}
        grads = [None, *gradients(1)[1:]]
        step(optimizer, model.parameters(), grads)
    got = json.loads(json.dumps(optimizer.metrics()))
    assert got["grad_norm"] == pytest.approx(norm_of(grads[1:]))
    assert [key for key in got if key.endswith(("fused", "twin"))] == ["weight_rms/twin", "grad_norm/twin"]
    assert copy.deepcopy((model, optimizer))[1].metrics() == {"step": 1, "skipped_steps": 0}


def test_a_norm_beyond_fp32s_squares_is_still_right(backend):
    model, optimizer = build(backend=backend, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    grads = [grad * np.float32(1e30) for grad in gradients(1)]
    step(optimizer, model.parameters(), grads)
    assert optimizer.metrics()["grad_norm"] == pytest.approx(norm_of(grads), rel=1e-5)


def spoiled(seed):
    return [*gradients(seed)[:-1], np.float32("nan")]


def test_a_run_stops_after_so_many_nonfinite_steps_in_a_row(tmp_path):
    model, optimizer = build(max_skipped_steps=3, metrics_every=1)
    for grads in (spoiled(0), spoiled(1), gradients(2), spoiled(3), spoiled(4)):
        step(optimizer, model.parameters(), grads)
    got = optimizer.metrics()
    assert (got["step"], got["skipped_steps"], len(got)) == (1, 4, 4)
    assert math.isnan(got["grad_norm"])
    save_checkpoint(tmp_path, model, optimizer)
    before = values(model.fused)
    with pytest.raises(FloatingPointError, match=r"gain is not finite, and 3 steps in a row .*max_skipped_steps=3"):
        step(optimizer, model.parameters(), spoiled(5))
    np.testing.assert_array_equal(values(model.fused), before)
    load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.metrics() == {"step": 1, "skipped_steps": 4}
    step(optimizer, model.parameters(), spoiled(6))


@pytest.mark.card
def test_a_scalers_overflows_are_skipped_steps():
    (model, optimizer), scaler = build(max_skipped_steps=9), make_scaler()
    for factor in (np.inf, np.inf, np.inf, 3.0):
        scaler.scale((model.bias * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad(set_to_zero=False)
    got = optimizer.metrics()
    assert (got["step"], got["skipped_steps"], got["grad_norm"]) == (1, 3, pytest.approx(3 * 45**0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics_every": 0}, "metrics_every must be a positive integer"),
        ({"metrics_every": True}, "metrics_every must be a positive integer"),
        ({"max_skipped_steps": 1.5}, "max_skipped_steps must be a positive integer"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


@pytest.mark.simulated
@pytest.mark.parametrize(("policy", "syncs"), [("skip", 1), ("ignore", 0)])
def test_measuring_adds_no_wait_and_between_samples_no_kernel_for_each_tensor(policy, syncs):
    def count(tensors, every):
        params = [parameter(randn(4, 1 << 12)) for _ in range(tensors)]
        optimizer = Muon(0.01, params, muon_exclude_patterns=[], on_nonfinite=policy, metrics_every=every)
        for param in params:
            set_grad(param, randn(*param.shape))
        optimizer.step()
        with counted() as counts:
            optimizer.step()
        assert counts["syncs"] == syncs
        return counts

    assert count(6, 3).launches == count(6, None).launches < count(6, 2).launches
    if policy == "ignore":  # Here the norm is taken for the metrics alone.
        assert count(6, None)["kernels.squared_l2_norm"] == count(2, None)["kernels.squared_l2_norm"] == 1


@pytest.mark.simulated
def test_where_events_can_be_timed_the_step_only_records_them():
    with mock.patch.object(events.Event, "elapsed_time", return_value=12.5) as timed:
        model, optimizer = build(on_nonfinite="ignore")
        step(optimizer, model.parameters(), gradients(0))
        for param, grad in zip(model.parameters(), gradients(1)):
            set_grad(param, grad)
        calls = mock.Mock()
        calls.attach_mock(timed, "elapsed_time")
        with mock.patch.multiple(events.Event, record=calls.record, synchronize=calls.synchronize):
            optimizer.step()
            assert [call[0] for call in calls.mock_calls] == ["record", "record"]
            assert optimizer.metrics()["step_ms"] == 12.5
        assert [call[0] for call in calls.mock_calls[2:]] == ["synchronize", "elapsed_time"]
        with counted() as counts:
            optimizer.step()
    assert counts["syncs"] == 0
