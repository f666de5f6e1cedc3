"""Inputs past docs/limits.md are refused by name, and those within it work."""

import io
import itertools
import json
import multiprocessing
import subprocess
import sys
import zlib

import numpy as np
import paddle
import pytest
from helpers import assert_same, make_scaler, parameter, randn, step, tensors_of, unit_muon, values
from paddle import nn

from paddle_muon import Muon, load_checkpoint, orthogonalize, save_checkpoint
from paddle_muon.checkpoint import extra as extras
from paddle_muon.checkpoint.writer import PartWriter
from paddle_muon.commands import main
from paddle_muon.core import bounds
from paddle_muon.params.name_index import NameIndex


@pytest.fixture
def saved(tmp_path):
    model = nn.Linear(4, 6)
    optimizer = Muon(model=model)
    step(optimizer, model.parameters(), [randn(4, 6), randn(6)])
    save_checkpoint(tmp_path, model, optimizer, extra="good")
    return tmp_path, model, optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 10**10}, "ns_steps: 10,000,000,000, where the limit is 100"),
        ({"ns_coeffs": itertools.repeat((2, -1.5, 0.5))}, "more rows than the limit"),
        ({"adam_beta2": 1 - 1e-9}, "fp32 rounds to 1"),
        ({"adam_beta1": 1 - 1e-9}, "fp32 rounds to 1"),
        ({"momentum": 1 - 1e-9}, "fp32 rounds to 1"),
        ({"normuon_beta": 1 - 1e-9}, "fp32 rounds to 1"),
        ({"adam_epsilon": 1e-50}, "underflows in fp32"),
        ({"weight_decay": 1e39}, "weight_decay must be in"),
        ({"learning_rate": 10**400}, "learning_rate must be in"),
        ({"momentum": 0.999, "momentum_dtype": "bfloat16"}, "round each step's change away"),
    ],
)
def test_a_setting_past_its_limit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Muon(model=nn.Linear(4, 4), **options)


def test_settings_at_their_limits_give_finite_weights():
    model = nn.Linear(4, 4)
    optimizer = Muon(model=model, ns_steps=bounds.NS_STEPS, adam_beta2=0.9999999, adam_epsilon=bounds.LEAST_EPSILON)
    changes = step(optimizer, model.parameters(), [randn(4, 4), [0, 0, 1, 1]])
    assert all(np.isfinite(change).all() and change.any() for change in changes)
    with pytest.raises(ValueError, match="where the limit is"):
        orthogonalize(paddle.ones([2, 2]), ns_steps=10**10)


@pytest.mark.parametrize("source", ["scheduler", "lr_ratio"])
@pytest.mark.parametrize("rate", [np.nan, np.inf])
def test_a_rate_that_is_not_finite_changes_nothing_and_the_run_can_go_on(source, rate):
    model, rates = nn.Linear(4, 4), {"scheduler": 1.0, "lr_ratio": 1.0}
    schedule = paddle.optimizer.lr.LambdaDecay(0.1, lambda epoch: rates["scheduler"])
    optimizer = Muon(schedule, model=model, lr_ratio=lambda param: rates["lr_ratio"])
    grads = [randn(4, 4), randn(4)]
    step(optimizer, model.parameters(), grads)
    before, rates[source] = tensors_of(optimizer) | {"weight": values(model.weight)}, rate
    schedule.step()
    with pytest.raises(ValueError, match="Nothing was updated"):
        step(optimizer, model.parameters(), grads)
    assert_same(tensors_of(optimizer) | {"weight": values(model.weight)}, before)
    rates[source] = 1.0
    schedule.step()
    assert step(optimizer, model.parameters(), grads)[0].any()


def test_a_long_name_is_indexed_in_linear_space_and_a_longer_one_refused():
    letters = "".join(np.random.default_rng(0).choice(list("abcdefgh"), bounds.NAME_LETTERS))
    assert sum(map(len, NameIndex([[letters]])._words_containing)) < 100 * len(letters)
    model = nn.Layer()
    model.add_parameter(letters, parameter(randn(4, 4)))
    assert "excluded by" in Muon(model=model, muon_exclude_patterns=[letters[5:2000], "missing"]).summary()
    model.add_parameter(letters + "x", parameter(randn(4, 4)))
    with pytest.raises(ValueError, match="Letters in the name"):
        Muon(model=model)


def test_a_huge_manifest_is_refused_unread(saved):
    with (saved[0] / "manifest.json").open("r+b") as file:
        file.truncate(8 << 30)
    with pytest.raises(ValueError, match="8,589,934,592, where the limit is"):
        load_checkpoint(*saved)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda body: body["tensors"]["model/bias"].update(shape=[9] * 200_000), "more dimensions than the limit"),
        (lambda body: body["tensors"]["model/bias"].update(shape=[2**40] * 2), "are not counts"),
        (lambda body: body["tensors"]["model/bias"].update(dtype="f4," * 10**5), "has no dtype"),
        (lambda body: body["counts"].update(step=10**30), "are not counts"),
        (lambda body: body["parameters"]["bias"].update(powers=[0.5, 1 - 1e-9]), "not below 1"),
        (lambda body: body.update(settings={"adam_beta2": [0.95, 7]}), "adam_beta2 must be in"),
    ],
)
def test_a_manifest_past_a_limit_changes_nothing(damage, message, saved):
    path, model, optimizer = saved
    document = json.loads((path / "manifest.json").read_text())
    damage(document["contents"])
    document["crc32"] = zlib.crc32(json.dumps(document["contents"], sort_keys=True).encode())
    (path / "manifest.json").write_text(json.dumps(document))
    model.weight.set_value(np.ones((4, 6), np.float32))
    with pytest.raises(ValueError, match=message):
        load_checkpoint(*saved)
    np.testing.assert_array_equal(values(model.weight), 1)
    optimizer.step()


@pytest.mark.parametrize("count", [10**30, -1, 2.5])
def test_a_state_dict_with_an_impossible_step_changes_nothing(count, saved):
    optimizer, state = saved[2], saved[2].state_dict()
    state["muon_state"] = json.dumps(json.loads(state["muon_state"]) | {"step": count})
    with pytest.raises(ValueError, match="The saved step"):
        optimizer.set_state_dict(state)
    optimizer.step()
    assert optimizer.metrics()["step"] == 2


@pytest.mark.parametrize("shape", [(10**15,), (10**30,), (1,) * 200_000])
def test_an_array_with_a_huge_header_is_damage(shape, saved, monkeypatch):
    np.lib.format.write_array_header_2_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with monkeypatch.context() as patch:
        patch.setattr(extras, "_encode", lambda value: ("array", header.getvalue()))
        patch.setattr(extras, "_decode", lambda *_, **__: None)
        save_checkpoint(*saved, extra=np.zeros(1))
    with pytest.raises(ValueError, match=r"is damaged \(extra"):
        load_checkpoint(*saved)


def records(fields):
    return np.ones(2, [(f"field_{number}", "f4") for number in range(fields)])


def test_a_record_array_of_many_fields_comes_back(saved):
    save_checkpoint(*saved, extra=records(600))
    np.testing.assert_array_equal(load_checkpoint(*saved), records(600))


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("kind", ["records", "cycle", "integer", "text"])
def test_an_extra_that_could_not_be_read_back_leaves_the_good_checkpoint(kind, blocking, saved, monkeypatch):
    monkeypatch.setattr(bounds, "MANIFEST_BYTES", 10_000)
    cycle = []
    cycle.append(cycle)
    extra = {"records": records(20_000), "cycle": cycle, "integer": 10**5000, "text": "x" * 10_000}[kind]
    with pytest.raises((ValueError, OSError), match=r"read back|limit"):
        save_checkpoint(*saved, extra=extra, blocking=blocking).wait()
    assert load_checkpoint(*saved) == "good"


def test_a_weight_named_as_safetensors_metadata_is_saved_but_not_exported(tmp_path):
    model = nn.Layer()
    model.add_parameter("__metadata__", parameter(randn(4, 4)))
    save_checkpoint(tmp_path, model, Muon(model=model), extra=1)
    assert load_checkpoint(tmp_path, model) == 1
    with pytest.raises(SystemExit, match="reserves the name __metadata__"):
        main(["export", str(tmp_path), str(tmp_path / "out.safetensors")])
    assert not (tmp_path / "out.safetensors").exists()


def test_a_tilde_is_the_home_directory(saved, monkeypatch):
    path, model, optimizer = saved
    monkeypatch.setenv("HOME", str(path / "home"))
    monkeypatch.chdir(path)
    save_checkpoint("~/run", model, optimizer, extra=5)
    assert load_checkpoint("~/run", model) == 5
    main(["export", "~/run", "~/out.safetensors"])
    assert {each.name for each in (path / "home").iterdir()} == {"run", "out.safetensors"}
    assert not (path / "~").exists()


@pytest.mark.parametrize("scaled", [False, pytest.param(True, marks=pytest.mark.card)])
def test_a_nan_weight_stops_the_run_at_the_hundredth_skipped_step(scaled):
    weight = parameter(np.full((2, 2), np.nan))
    optimizer, scaler = unit_muon([weight]), make_scaler() if scaled else paddle.amp.GradScaler(enable=False)
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        for _ in range(101):
            scaler.scale((weight * weight).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
    assert optimizer.metrics()["skipped_steps"] == 100


@pytest.mark.cpu
def test_notices_and_a_failed_last_save_reach_a_script_that_turns_warnings_off(tmp_path):
    script = f"""
import atexit, warnings
atexit.register(print, "an earlier handler ran")
warnings.simplefilter("ignore")
import paddle, paddle_muon
from paddle_muon.checkpoint.writer import PartWriter
model = paddle.nn.Linear(4, 4)
optimizer = paddle_muon.Muon(model=model, muon_exclude_patterns=["typo"])
(model.weight.sum() * float("nan")).backward()
optimizer.step()
PartWriter.write_held = lambda *_: open("/no/such/file")
paddle_muon.save_checkpoint({str(tmp_path)!r}, model, optimizer, blocking=False)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    for notice in ("'typo' in muon_exclude_patterns matches no", "skipped this step", "/no/such/file"):
        assert notice in result.stderr
    assert (result.returncode, result.stdout) == (1, "an earlier handler ran\n")


@pytest.mark.parametrize("method", ["_append_optimize_op", "_create_param_lr"])
def test_an_override_that_would_never_be_called_is_refused(method):
    with pytest.raises(TypeError, match=f"overrides {method}"):
        type("Custom", (Muon,), {method: lambda *_: None})(model=nn.Linear(4, 4))


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_failed_last_save_fails_a_forked_child_too(saved):
    def child():
        PartWriter.write_held = lambda *_: 1 / 0
        save_checkpoint(*saved, blocking=False)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 1


def test_a_clip_or_a_regularizer_that_is_no_number_is_refused():
    weight = parameter(randn(4, 4))
    with pytest.raises(ValueError, match="clip_norm=nan"):
        step(unit_muon([weight], grad_clip=nn.ClipGradByGlobalNorm(np.nan)), [weight], [randn(4, 4)])
    weight.regularizer = paddle.regularizer.L2Decay(np.nan)
    with pytest.raises(ValueError, match="has the coefficient nan"):
        unit_muon([weight])
