"""Metrics, schedules, partial loads, non-blocking saves and the switch from AdamW, on several ranks."""

import contextlib
import itertools
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import paddle
import pytest
from cases_checkpoint import build, train
from cases_tensor import Layer, layer_muon
from cases_topologies import make_pipeline
from helpers import ON_CARD, assert_same, cut_short, noticed, parameter, randn, read_exported, set_grad, step, values
from kill_points import at_each_point
from paddle import nn
from paddle.distributed import fleet
from ranks import BACKENDS, alone_state, make_model, make_muon, whole_state
from reference import AdamWReference, MuonReference, tensor_metrics
from registry import case
from shared_folders import nfs, no_rename
from simulated_device.counters import counted
from tensor_cases import TENSOR_CASES, layer_for, local

from paddle_muon import Muon, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import background, writer
from paddle_muon.commands import main
from paddle_muon.distributed.transport import Transport

SCHEDULES = {"momentum": lambda step: 0.5 + step / 20, "weight_decay": lambda step: 1 / (1 + step)}


@case("sharding3", "data2-sharding2", "tensor2", "tensor2-sharding2", backend=BACKENDS, offload=[False, True])
def metrics_are_of_whole_tensors_on_every_rank(context, backend, offload):
    rank = context.hcg.get_model_parallel_rank() if context.hcg.get_model_parallel_world_size() > 1 else None
    resting = {"offload": "host"} if ON_CARD else {"offload": "disk", "offload_dir": context.directory}
    for name in ("ffn", "rows", "mla-o_proj", "experts-axis0", "experts-axis2"):
        layout = TENSOR_CASES[name][0]
        wholes = [randn(*layout.shape), randn(layout.shape[-1])]
        layer, options = layer_for(name, *wholes, rank)
        options |= {"backend": backend, "grad_clip": nn.ClipGradByGlobalNorm(1.0), "metrics_every": 2, **SCHEDULES}
        optimizer = context.shard(Muon(0.05, **options, **(resting | {"muon_max_group_bytes": 40} if offload else {})))
        params, references = (
            [layer.weight, layer.bias],
            [MuonReference(wholes[0], layout.blocks), AdamWReference(wholes[1])],
        )
        for number in range(2):
            grads = [[randn(*w.shape, seed=1 + 9 * number + r) for r in range(context.replicas)] for w in wholes]
            own = [g[context.replica] for g in grads]
            step(optimizer, params, own if rank is None else [local(name, g, p, rank) for g, p in zip(own, params)])
            means = [np.mean(g, 0, np.float64) for g in grads]
            norm = np.sqrt(sum(np.sum(mean**2) for mean in means))
            want = {"step": number + 1, "skipped_steps": 0, "grad_norm": norm}
            for key, reference, mean in zip(("weight", "bias"), references, means):
                reference.momentum, reference.decay = (function(number) for function in SCHEDULES.values())
                reference.step(mean / norm, 0.05)
                want |= tensor_metrics(key, reference, mean) if number else {}
            with mock.patch.object(Transport, "_start", None), mock.patch.object(Transport, "share", None):
                got = optimizer.metrics()
            assert got.pop("step_ms") > 0
            assert got == pytest.approx(want, rel=1e-4), name


@case("sharding2", "data2-sharding2", policy=["skip", "ignore"])
def under_paddles_own_sharder_every_rank_has_every_tensors_metrics(context, policy):
    model, twin = make_model("float32", False), make_model("float32", False)
    options = {"metrics_every": 1, "on_nonfinite": policy, "grad_clip": None}
    optimizer, alone = fleet.distributed_optimizer(make_muon(model, **options)), make_muon(twin, **options)
    model(context.replica).backward()
    for replica in range(context.replicas):
        (twin(replica) / context.replicas).backward()
    optimizer.step()
    alone.step()
    assert optimizer.metrics() | {"step_ms": 0} == pytest.approx(alone.metrics() | {"step_ms": 0}, rel=1e-3, abs=1e-5)


@case("sharding2", on="simulated", every=[None, 1])
def metrics_add_no_wait_to_a_sharded_step(context, every):
    model = make_model()
    optimizer = context.shard(make_muon(model, metrics_every=every))
    for number in range(2):
        model(number).backward()
        with counted() as counts:
            optimizer.step()
        optimizer.clear_grad()
    assert counts["syncs"] == 1


@case("sharding2")
def too_many_skipped_steps_raise_on_every_rank(context):
    weight = parameter(randn(4, 4))
    optimizer = context.shard(Muon(0.1, [weight], muon_exclude_patterns=[], max_skipped_steps=2))
    for notice in (noticed(""), pytest.raises(FloatingPointError, match="max_skipped_steps=2")):
        with notice:
            step(optimizer, [weight], [np.full((4, 4), np.nan if context.rank else 1)])


@case("sharding2", "data2-sharding2")
def a_non_blocking_save_makes_no_collective_after_it_returns(context):
    path, go = context.directory / f"{context.topology}-background", threading.Event()
    model, optimizer = build(context, **SCHEDULES)
    train(context, model, optimizer, range(2))
    real, threads = Transport.share, set()
    with (
        cut_short(writer, "write_tensors", 0, lambda: go.wait(60 * (context.rank == 1))),
        mock.patch.object(Transport, "share", lambda *a: threads.add(threading.current_thread()) or real(*a)),
    ):
        saving = save_checkpoint(path, model, optimizer, blocking=False)
        wanted = train(context, model, optimizer, range(2, 4))
        assert not any(context.share((path / "manifest.json").exists()))
        go.set()
        if context.rank == 0:  # One rank may wait alone, and move the checkpoint at once.
            saving.wait()
            path.rename(path.with_suffix(".moved"))
        context.share(None)
        saving.wait()
    assert threads == {threading.main_thread()}
    resumed = build(context, **SCHEDULES)
    load_checkpoint(path.with_suffix(".moved"), *resumed)
    assert_same(train(context, *resumed, range(2, 4)), wanted)


@case("sharding2", blocking=[True, False], slow_rank=[0, 1])
def ranks_on_nfs_see_each_others_files_at_once(context, blocking, slow_rank):
    path, run, resumed = context.directory / f"nfs-{blocking}-{slow_rank}" / "run", build(context), build(context)
    late = cut_short(writer, "write_tensors", 0, lambda: time.sleep(0.1 * (context.rank == slow_rank)))
    with nfs(), late, mock.patch.multiple(background, _PATIENCE=5, _GRACE=5):
        assert not (path / "manifest.json").exists()  # As a script asks before it resumes.
        context.share(None)
        for extra in ("first", "second"):
            if saving := save_checkpoint(path, *run, extra, blocking=blocking):
                saving.wait()
            assert load_checkpoint(path, *resumed) == extra


@case("sharding2", blocking=[True, False])
def a_folder_that_cannot_rename_is_refused_on_every_rank(context, blocking):
    path = context.directory / f"object-store-{blocking}"
    with no_rename(), pytest.raises(OSError, match="cannot rename"):
        save_checkpoint(path, *build(context), blocking=blocking)
    context.share(None)
    assert not os.listdir(path)


def fill_disk(*_):
    raise OSError("No space left")


@case("sharding3", victim=[0, 2], room_for_a_report=[True, False])
def one_ranks_error_in_the_background_reaches_every_rank(context, victim, room_for_a_report):
    path = context.directory / f"failing-{victim}-{room_for_a_report}"
    run = build(context)
    save_checkpoint(path, *run, "old")
    with contextlib.ExitStack() as patches:
        if context.rank == victim:
            patches.enter_context(mock.patch.object(writer, "write_tensors", fill_disk))
        if not room_for_a_report:
            patches.enter_context(mock.patch.object(type(path), "write_text", fill_disk))
        saving = save_checkpoint(path, *run, "new", blocking=False)
        saving.settle()
    with pytest.raises(OSError, match="non-blocking save" + ".*No space left" * room_for_a_report):
        saving.wait() if victim else save_checkpoint(path.with_name(f"after-{path.name}"), *run)
    assert load_checkpoint(path, *run) == "old"
    assert len(os.listdir(path)) == 2
    with contextlib.suppress(OSError):
        saving.wait()


@case("sharding2", stuck=[0, 1])
def a_rank_that_makes_no_progress_is_not_awaited_for_ever(context, stuck):
    path, go, run = context.directory / f"stuck-{stuck}", threading.Event(), build(context)
    with (
        mock.patch.object(background, "_PATIENCE", 0.5),
        cut_short(writer, "write_tensors", 0, lambda: go.wait(60 * (context.rank == stuck))),
        mock.patch.object(background, "_GRACE", 0.1),
    ):
        saving = save_checkpoint(path, *run, blocking=False)
        if context.rank != stuck:
            with pytest.raises(OSError, match=f"Rank {stuck} has made no progress"):
                saving.wait()
        context.share(None)
        go.set()
        with contextlib.suppress(OSError):
            saving.wait()


@case("sharding2")
def a_non_blocking_save_that_cannot_work_is_refused_at_once(context):
    run = build(context)
    with pytest.raises(FileNotFoundError, match="Every rank must see the whole directory"):
        save_checkpoint(context.directory / f"apart-{context.rank}", *run, blocking=False)
    with pytest.raises(ValueError, match="Give all the same value"):
        save_checkpoint(context.directory / "mixed", *run, blocking=bool(context.rank))


@case("sharding2")
def _die_while_saving_in_the_background(context):
    victim, point = map(int, (context.directory / "victim").read_text().split())
    (model, optimizer), points = build(context, **SCHEDULES), itertools.count()
    train(context, model, optimizer, range(1))
    save_checkpoint(context.directory / "run", model, optimizer, 1, blocking=False)
    train(context, model, optimizer, range(1, 3))
    background.finish_earlier_save()

    def maybe_die():
        in_background = threading.current_thread() is not threading.main_thread()
        if in_background and context.rank == victim and next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    with at_each_point(maybe_die):
        saving = save_checkpoint(context.directory / "run", model, optimizer, 3, blocking=False)
        train(context, model, optimizer, range(3, 4))
        saving.wait()


@case("sharding2")
def _resume_as_if_never_killed(context):
    resumed = build(context, **SCHEDULES)
    first = load_checkpoint(context.directory / "run", *resumed)
    assert_same(train(context, *resumed, range(first, 5)), train(context, *build(context, **SCHEDULES), range(5)))


@case("tensor2-sharding2")
def the_exported_weights_are_those_of_one_process(context):
    path, model, twin = context.directory / "to-export", Layer(True), Layer(False)
    optimizer, alone = context.shard(layer_muon(model)), layer_muon(twin)
    for number, (layer, its) in itertools.product(range(2), ((model, optimizer), (twin, alone))):
        for (name, param), whole in zip(layer.named_parameters(), twin.parameters()):
            set_grad(param, randn(*whole.shape, seed=number)[layer.shares[name]])
        its.step()
    save_checkpoint(path, model, optimizer, blocking=False).wait()
    main(["export", str(path), str(output := context.directory / f"exported-{context.rank}")])
    exported = read_exported(output)
    assert exported.keys() == twin.state_dict().keys()
    for (name, param), whole in zip(model.named_parameters(), twin.parameters()):
        np.testing.assert_array_equal(exported[name][model.shares[name]], values(param))
        np.testing.assert_allclose(exported[name], values(whole), atol=1e-6)


@case("tensor2", saved_by=["one process", "two ranks"], frozen=[False, True])
def fused_weights_load_without_their_optimizer_at_any_degree(context, saved_by, frozen):
    """With `frozen`, an optimizer is given, but no longer has the fused weight."""
    path = context.directory / f"fused-{saved_by}-{frozen}"
    for name, (layout, _, _) in TENSOR_CASES.items():
        wholes = [randn(*layout.shape), randn(layout.shape[-1])]
        layer, options = layer_for(name, *wholes, context.rank if saved_by == "two ranks" else None)
        save_checkpoint(path, layer, Muon(**options))
        fresh, _ = layer_for(name, *(0 * whole for whole in wholes), context.rank)
        if frozen:
            fresh.weight.stop_gradient = fresh.bias.stop_gradient = True
            fresh.adapter = parameter(randn(2, 2))
        with noticed("Not loaded: adapter") if frozen else contextlib.nullcontext():
            load_checkpoint(path, fresh, Muon(model=fresh) if frozen else None, strict=not frozen)
        for param, whole in zip((fresh.weight, fresh.bias), wholes):
            np.testing.assert_array_equal(values(param), local(name, whole, param, context.rank), err_msg=name)


@case("pipeline2-sharding2")
def a_pipelines_weights_load_alone_and_its_stages_report_their_own_tensors(context):
    saved, fresh = make_pipeline(context), make_pipeline(context)
    optimizer = context.shard(layer_muon(saved, metrics_every=1))
    step(optimizer, saved.parameters(), [np.ones(param.shape) for param in saved.parameters()])
    norms = {f"grad_norm/{name}": int(param.size) ** 0.5 for name, param in saved.named_parameters()}
    assert {key: value for key, value in optimizer.metrics().items() if "grad_norm/" in key} == pytest.approx(norms)
    save_checkpoint(context.directory / "pipeline", saved, optimizer)
    load_checkpoint(context.directory / "pipeline", fresh)
    np.testing.assert_equal(*([values(param) for param in each.parameters()] for each in (fresh, saved)))


@case("tensor2")
def an_undivided_model_loads_on_one_rank_of_a_tensor_parallel_job(context):
    teacher, path = nn.Linear(3, 3), context.directory / "teacher"
    teacher.set_state_dict({"weight": randn(3, 3), "bias": randn(3)})
    save_checkpoint(path, teacher, Muon(model=teacher))
    if context.rank == 0:
        load_checkpoint(path, fresh := nn.Linear(3, 3))
        np.testing.assert_array_equal(values(fresh.weight), randn(3, 3))


@case("sharding2")
def one_rank_may_load_weights_for_evaluation_alone_and_all_may_load_what_matches(context):
    path, (model, optimizer) = context.directory / "evaluated", build(context)
    wanted = train(context, model, optimizer, range(1))
    save_checkpoint(path, model, optimizer)
    other = make_model()
    if context.rank == 1:
        with noticed("not used: spare_experts"):
            load_checkpoint(path, other, strict=False)
        np.testing.assert_array_equal(values(other._layers.embed.weight), values(model._layers.embed.weight))
    other._layers.added = parameter(randn(9), "bfloat16")
    resumed = context.shard(make_muon(other, normuon_beta=0.9))
    with noticed("the state of added"):
        load_checkpoint(path, other, resumed, strict=False)
    fresh = {"moment1": np.zeros(9), "moment2": np.zeros(9), "master": values(other._layers.added)}
    for (name, slot), state in whole_state(context, resumed).items():
        np.testing.assert_array_equal(state, fresh[slot] if name == "added" else wanted[name, slot])


@case("sharding3")
def adamws_state_is_shared_out(context):
    model = make_model("float32", False)
    adamw = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    model(0).backward()
    adamw.step()
    state, alone = adamw.state_dict(), make_muon(model)
    alone.load_adamw_state(state)
    optimizer = context.shard(make_muon(model))
    own_part = {key: value for key, value in state.items() if context.rank != 1 or "embedding" not in key}
    with pytest.raises(ValueError, match=r"lacks embed\.weight, which another sharding rank's has"):
        optimizer.load_adamw_state(own_part)
    optimizer.load_adamw_state(state)
    assert_same(whole_state(context, optimizer), alone_state(alone))
    assert optimizer.metrics()["step"] == 1
