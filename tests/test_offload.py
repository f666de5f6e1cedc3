import errno
import gc
import os
import tracemalloc
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, parameter, randn, step, tensors_of, values
from paddle import nn
from simulated_device.counters import counted, no_races

from paddle_muon import Muon, MuonParamInfo, MuonShardingOptimizer, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.measured

LIMIT = 4 * 32 * 64


def build(shapes=([(32, 64)] * 16 + [(5, 16, 64), (10_000,), (3,)]), **options):
    model = nn.ParameterList([parameter(randn(*shape, seed=i), "bfloat16") for i, shape in enumerate(shapes)])
    for param in model:
        param.main_grad = None
    return model, Muon(0.02, model=model, **{"muon_max_group_bytes": LIMIT} | options)


def train(model, optimizer, seeds):
    for seed in seeds:
        step(optimizer, model, [None if i == seed else randn(*p.shape, seed=seed + i) for i, p in enumerate(model)])
    return {**tensors_of(optimizer), **dict(enumerate(map(values, model)))}


@pytest.fixture(params=["disk", pytest.param("host", marks=pytest.mark.card)])
def offload(request, tmp_path):
    return {"offload": request.param, "offload_dir": tmp_path / "scratch" if request.param == "disk" else None}


REFINED = {"normuon_beta": 0.9, "weight_decay_mode": "cautious"}
REFINED["muon_param_info_map"] = {
    "^3$": MuonParamInfo(use_hyperball=True),
    "^17$": MuonParamInfo(False, use_hyperball=True),
}


@pytest.mark.parametrize("options", [{}, REFINED], ids=["plain", "refined"])
def test_offload_changes_no_bit_through_steps_saves_and_loads(offload, options, backend, tmp_path):
    options = {"backend": backend, **options}
    want = train(*build(**options), range(3))
    model, optimizer = build(**offload, **options)
    train(model, optimizer, [0])
    save_checkpoint(tmp_path / "checkpoint", model, optimizer)
    model, optimizer = build(**offload, **options)
    load_checkpoint(tmp_path / "checkpoint", model, optimizer)
    train(model, optimizer, [1])
    last_model, last = build(**offload, **options)
    last_model.set_state_dict(model.state_dict())
    last.set_state_dict(optimizer.state_dict())
    assert_same(train(last_model, last, [2]), want)


@pytest.mark.simulated
def test_the_host_store_moves_the_state_once_each_way_and_never_holds_the_host_up():
    measured = {}
    for offload in (None, "host"):
        model, optimizer = build([(32, 64)] * 16, offload=offload, on_nonfinite="ignore")
        for param in model:
            param.main_grad = paddle.ones(param.shape)
        optimizer.step()
        gc.collect()  # Freeing another test's pinned memory would wait for the card.
        with counted() as measured[offload]:
            optimizer.step()
    counts, batch = measured["host"], 2 * LIMIT  # A momentum and a master.
    assert counts["bytes.copies.to_device"] == counts["bytes.copies.to_host"] == 16 * batch
    assert counts["syncs"] == 0
    assert counts["temporary_bytes"] - measured[None]["temporary_bytes"] <= 2 * batch + 1024


@pytest.mark.card
def test_a_state_dict_taken_straight_after_a_step_has_that_step(offload):
    (model, optimizer), (other, resident) = build(**offload), build()
    for param in (*model, *other):
        param.main_grad = paddle.ones(param.shape)
    for each in (resident, optimizer):
        each.step()
    last = optimizer.state_dict()["18.moment1_0"].numpy()
    np.testing.assert_array_equal(last, tensors_of(resident)["18.moment1_0"])


@pytest.mark.simulated
@pytest.mark.parametrize("before", ["state_dict", "a view that was kept", "clearing", "dropping the optimizer"])
def test_the_host_waits_for_the_copies_before_it_reads_or_frees_host_state(before):
    """The device cannot see the host read memory. It does see a third stream, which knows only what the host knows."""
    layer, third, target = nn.Linear(4, 4, bias_attr=False), paddle.device.Stream(), paddle.zeros([4, 4])
    optimizer = Muon(model=layer, offload="host", on_nonfinite="ignore")
    layer.weight.grad = paddle.ones([4, 4])
    kept = optimizer.sharded_state_dict(layer.sharded_state_dict()) if before == "a view that was kept" else None
    moment = kept["weight.moment1_0"].local_tensor if kept else optimizer.state_dict()["weight.moment1_0"]
    paddle.device.synchronize()
    optimizer.step()
    if before == "state_dict":
        optimizer.state_dict()
    elif before == "clearing":
        optimizer.muon_state.store.clear()
    elif before == "dropping the optimizer":
        del optimizer
        gc.collect()
    with no_races(), paddle.device.stream_guard(third):
        target.copy_(moment, False)
    third.synchronize()
    np.testing.assert_allclose(values(target), 0.05, rtol=1e-6)


@pytest.mark.simulated
def test_the_disk_store_holds_a_few_batches_from_the_first_step_on_and_while_saving_and_loading(tmp_path):
    limit, shapes = 1 << 20, [(64, 4096)] * 16 + [(4 << 20,)]
    options = {"offload": "disk", "offload_dir": tmp_path, "backend": "paddle", "ns_steps": 1}
    model, optimizer = build(shapes=shapes, muon_max_group_bytes=limit, **options)
    for param in model:
        param.main_grad = paddle.ones(param.shape)
    tracemalloc.start()
    try:
        with counted() as counts:
            optimizer.step()
            save_checkpoint(tmp_path / "checkpoint", model, optimizer)
            load_checkpoint(tmp_path / "checkpoint", model, optimizer)
            optimizer.step()
        numpy_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counts["temporary_bytes"] + numpy_peak < 20 * limit  # The state is 80 times the limit.


def test_jobs_share_a_directory_and_leave_nothing_in_it(tmp_path):
    options = {"offload": "disk", "offload_dir": tmp_path / "made" / "here"}
    first, second = build(**options), build(**options)
    train(*first, [0])
    train(*second, [5])
    assert_same(train(*first, [1]), train(*build(), [0, 1]))
    assert not os.listdir(options["offload_dir"])


def test_a_full_disk_is_found_before_any_weight_changes(tmp_path):
    model, optimizer = build(offload="disk", offload_dir=tmp_path)
    before = [values(param) for param in model]
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("os.posix_fallocate", side_effect=full),
        pytest.raises(OSError, match=r"offload_dir=.* has no room"),
    ):
        train(model, optimizer, [0])
    np.testing.assert_equal([values(param) for param in model], before)
    optimizer.clear_grad(set_to_zero=False)
    assert_same(train(model, optimizer, [0]), train(*build(), [0]))


def test_an_unusable_directory_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write to offload_dir"):
        build(offload="disk", offload_dir=tmp_path / "file")


@pytest.mark.cpu
def test_host_offload_says_that_a_cpu_has_nothing_to_gain():
    with noticed("nothing to gain"):
        build(offload="host")


@pytest.mark.skipif(not hasattr(paddle.distributed, "ShardedWeight"), reason="Needs a later Paddle.")
@pytest.mark.parametrize("then", ["step", "freeze", "cast", "shard"])
def test_state_that_paddles_loader_put_in_place_is_never_dropped(offload, then, tmp_path):
    (model, optimizer), (other, resumed) = (build([(8, 6), (5,), (4, 4)], **offload) for _ in range(2))
    train(model, optimizer, [7])
    paddle.distributed.save_state_dict(optimizer.sharded_state_dict(model.sharded_state_dict()), str(tmp_path / "flex"))
    paddle.distributed.load_state_dict(resumed.sharded_state_dict(other.sharded_state_dict()), str(tmp_path / "flex"))
    other.set_state_dict(model.state_dict())
    if then == "shard":
        with pytest.raises(ValueError, match="load state after wrapping"):
            MuonShardingOptimizer(resumed)
    elif then == "cast":
        other.to(dtype="float32")
        with pytest.raises(RuntimeError, match="was bfloat16 when its state was made"):
            resumed.step()
        other.to(dtype="bfloat16")
    model[2].stop_gradient = other[2].stop_gradient = then == "freeze"
    assert_same(train(other, resumed, [8]), train(model, optimizer, [8]))


@pytest.mark.parametrize("options", [{"offload": "disk"}, {"offload_dir": "."}])
def test_the_disk_and_its_directory_go_together(options):
    with pytest.raises(ValueError, match="go together"):
        build(**options)


def test_a_scratch_file_that_ends_early_raises(tmp_path, monkeypatch):
    _, optimizer = build(offload="disk", offload_dir=tmp_path)
    tensors_of(optimizer)
    monkeypatch.setattr(os, "preadv", lambda *_: 0)
    with pytest.raises(OSError, match="ends early"):
        tensors_of(optimizer)


def test_the_disk_is_reserved_by_writing_where_the_system_cannot_allocate(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")
    results = []
    for options in ({"offload": "disk", "offload_dir": tmp_path}, {}):
        weight = parameter(randn(8, 12))
        optimizer = Muon(0.1, [weight], muon_exclude_patterns=[], **options)
        step(optimizer, [weight], [randn(8, 12, seed=1)])
        results.append({"weight": values(weight)})
    assert_same(*results)
