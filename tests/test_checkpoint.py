import copy
import errno
import itertools
import json
import math
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import assert_same, noticed, randn, step, tensors_of, values
from hypothesis import given, settings
from hypothesis import strategies as st
from kill_points import at_each_point
from paddle import nn
from shared_folders import no_rename

from paddle_muon import FFNInfo, Muon, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import manifest, tensor_file
from paddle_muon.checkpoint.parts import PartReader
from paddle_muon.checkpoint.writer import PartWriter, Share
from paddle_muon.commands import main
from paddle_muon.params.forms import Split

SAMPLES = Path(__file__).parent / "samples"


def build(dtype="bfloat16", main_grad=True, width=6, scheduled=True, **options):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, width), nn.Linear(width, 3))
    for param in model.parameters():
        param.set_value(np.cos(np.arange(param.size, dtype=np.float32)).reshape(param.shape))
    model.to(dtype=dtype)
    model.register_buffer("seen", paddle.zeros([], "int64"))
    for param in model.parameters() if main_grad else ():
        param.main_grad = None
    rate = (
        paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(0.1, 1, 0.9), 1, 0.05, 0.1) if scheduled else 0.1
    )
    return model, Muon(rate, model=model, **{"muon_param_info_map": {"1.weight": FFNInfo()}} | options)


def train(model, optimizer, seeds):
    for seed in seeds:
        grads = [np.sin(seed + np.arange(p.size) ** 2.0).reshape(p.shape) for p in model.parameters()]
        step(optimizer, model.parameters(), grads)
        model.seen += 1
        optimizer._learning_rate.step()
    weights = {name: values(tensor) for name, tensor in model.state_dict().items()}
    return {
        **tensors_of(optimizer),
        **weights,
        "lr": optimizer.get_lr(),
        "powers": optimizer.muon_state.powers.copy(),
    }


@pytest.mark.parametrize(
    ("dtype", "main_grad"), [("float32", False), ("float16", True), ("bfloat16", True), ("bfloat16", False)]
)
def test_resuming_is_bit_identical_and_keeps_dtypes(dtype, main_grad, backend, tmp_path):
    model, optimizer = build(dtype, main_grad, 63 * 2, backend=backend)
    train(model, optimizer, [1, 2, 3])
    extra = {"step": np.int64(3), "losses": (0.5, math.inf), "名字": None}
    save_checkpoint(tmp_path / "a" / "b", model, optimizer, extra)
    resumed = build(dtype, main_grad, 63 * 2, backend=backend)
    train(*resumed, [9])
    assert load_checkpoint(str(tmp_path / "a" / "b"), *resumed) == {"step": 3, "losses": [0.5, math.inf], "名字": None}
    assert {param.dtype for param in resumed[0].parameters()} == {getattr(paddle, dtype)}
    assert_same(train(*resumed, [4, 5, 6]), train(model, optimizer, [4, 5, 6]))


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    model, optimizer = build()
    (tmp_path / "notes.txt").write_text("mine")
    for number in range(2):
        save_checkpoint(tmp_path, model, optimizer, number)
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == ["manife", "notes.", "parts-"]
    assert load_checkpoint(tmp_path, model, optimizer) == 1


def test_the_saved_layout_wins_over_a_discovered_one(tmp_path):
    model, optimizer = build()
    train(model, optimizer, [1])
    save_checkpoint(tmp_path, model, optimizer)
    resumed = build(muon_param_info_map=None)
    with noticed("FFNInfo"):
        load_checkpoint(tmp_path, *resumed)
    assert_same(train(*resumed, [2]), train(model, optimizer, [2]))


@pytest.mark.parametrize("kind", ["checkpoint", "state dict"])
def test_version_1_samples_still_load_and_train(kind):
    """The samples hold `build(normuon_beta=0.9)` after steps 1 and 2. They must never be written again."""
    model, optimizer = build(normuon_beta=0.9)
    load_checkpoint(SAMPLES / "checkpoint-v1", model, optimizer)
    if kind == "state dict":
        _, optimizer = fresh = build(normuon_beta=0.9)
        fresh[0].set_state_dict(model.state_dict())
        model = fresh[0]
        optimizer.set_state_dict(paddle.load(str(SAMPLES / "state-dict-v1.pdopt")))
    got, want = train(model, optimizer, [3]), train(*build(normuon_beta=0.9), [1, 2, 3])
    assert got.keys() == want.keys()
    for key in want:
        np.testing.assert_allclose(
            got[key], want[key], atol=1e-2 if key[-4:] in ("ight", "bias") else 1e-3, err_msg=key
        )


def rewrite(path, change, sign=True):
    document = json.loads((path / "manifest.json").read_text())
    change(document)
    if sign:
        document["crc32"] = manifest._digest(document.get("contents"))
    (path / "manifest.json").write_text(json.dumps(document))


def part(path):
    return next(path.glob("parts-*/rank0-0.safetensors"))


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def outside(path):
    shutil.copy(part(path), path.parent / "rank0-0.safetensors")
    rewrite(path, lambda document: document["contents"].update(directory=".."))


def escaping_file(path):
    text = (path / "manifest.json").read_text().replace("rank0-0", f"../{part(path).parent.name}/rank0-0")
    (path / "manifest.json").write_text(text)
    rewrite(path, lambda document: None)


@pytest.fixture
def saved(tmp_path):
    model, optimizer = build()
    train(model, optimizer, [1, 2])
    save_checkpoint(tmp_path / "checkpoint", model, optimizer)
    return tmp_path / "checkpoint"


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda path: os.truncate(part(path), 100), {}, r"rank0-0.safetensors is damaged \(it has 100 bytes"),
        (lambda path: flip(part(path), -1), {}, r"rank0-0.safetensors is damaged \(its checksum"),
        (lambda path: part(path).unlink(), {}, "rank0-0.safetensors is missing"),
        (lambda path: (path / "manifest.json").unlink(), {}, "manifest.json does not exist"),
        (lambda path: os.truncate(path / "manifest.json", 100), {}, "manifest.json is damaged"),
        (
            lambda path: rewrite(path, lambda d: d["contents"]["scheduler"]["state"].update(last_epoch=7), False),
            {},
            "checksum",
        ),
        (lambda path: rewrite(path, lambda d: d.update(version=9)), {}, "manifest.json has format version 9"),
        (
            lambda path: rewrite(path, lambda d: d["contents"]["tensors"].pop("moment2/1.bias")),
            {},
            "lacks 1.bias's moment2",
        ),
        (lambda path: rewrite(path, lambda d: d["contents"]["parameters"].pop("1.bias")), {}, "no state for 1.bias"),
        (lambda path: rewrite(path, lambda d: d["contents"].update(scheduler=None)), {}, "no state for a LinearWarmup"),
        (outside, {}, "'..' is not a folder of this checkpoint"),
        (escaping_file, {}, "is not a file of this checkpoint"),
        (None, {"width": 8}, r"1.weight is bfloat16 \[4, 6\] in .*, but bfloat16 \[4, 8\] here"),
        (None, {"dtype": "float16"}, "0.weight is bfloat16"),
        (None, {"multi_precision": False}, "0.weight was saved with the state"),
        (None, {"muon_param_info_map": {"1.weight": FFNInfo(order="interleaved")}}, "1.weight was saved as Muon with"),
        (None, {"muon_exclude_patterns": ["2.weight"]}, "2.weight was saved as Muon"),
    ],
)
def test_what_is_wrong_is_named_and_nothing_changes(damage, options, message, saved):
    damage and damage(saved)
    model, optimizer = build(**options)
    before = train(model, optimizer, [7])
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_checkpoint(saved, model, optimizer)
    assert_same(train(model, optimizer, []), before)


def test_a_model_with_other_tensors_is_refused(saved):
    model, optimizer = build()
    model.register_buffer("added", paddle.ones([1]))
    del model.seen
    with pytest.raises(ValueError, match="lacks added, and has seen, which the model lacks"):
        load_checkpoint(saved, model, optimizer)


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    model, optimizer = build()
    (tmp_path / "manifest.json").write_text("someone else's")
    for arguments, message in [
        ((tmp_path / "new", model, optimizer, {"rng": np.zeros(2, object)}), r"extra\['rng'\] is a ndarray of objects"),
        ((tmp_path / "new", model, optimizer, {1: 2}), "keys that are not strings"),
        ((tmp_path / "new", optimizer, model), "model must be"),
        ((tmp_path / "new", model, paddle.optimizer.SGD(0.1, model.parameters())), "must be a Muon"),
        ((tmp_path / "new", model[1], optimizer), "which model lacks"),
        ((tmp_path / "manifest.json", model, optimizer), "is a file"),
        ((tmp_path, model, optimizer), "is not a checkpoint's"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            save_checkpoint(*arguments)
    assert os.listdir(tmp_path) == ["manifest.json"]


def fill_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_keeps_the_earlier_checkpoint(saved, monkeypatch):
    before = sorted(saved.rglob("*"))
    monkeypatch.setattr("paddle_muon.checkpoint.writer.write_tensors", fill_disk)
    with pytest.raises(OSError, match="Cannot write"):
        save_checkpoint(saved, *build())
    assert sorted(saved.rglob("*")) == before


@pytest.mark.parametrize("blocking", [True, False])
def test_a_folder_that_cannot_rename_is_refused_before_anything_is_written(saved, blocking):
    before = sorted(saved.rglob("*"))
    with no_rename(), mock.patch("paddle_muon.checkpoint.writer.write_tensors") as write:
        with pytest.raises(OSError, match=rf"{saved} cannot rename a file .* Save to a disk"):
            save_checkpoint(saved, *build(), blocking=blocking)
        with pytest.raises(SystemExit, match="cannot rename a file"):
            main(["export", str(saved), str(saved / "model.safetensors")])
    assert not write.called
    assert sorted(saved.rglob("*")) == before


def test_a_large_file_is_synced_as_it_is_written(tmp_path, monkeypatch):
    taken, synced_after = [], []
    monkeypatch.setattr(tensor_file, "_SYNC_BYTES", 20_000)
    monkeypatch.setattr(os, "fsync", lambda _: synced_after.append(len(taken)))
    chunks = (taken.append(number) or np.zeros(2500, np.float32) for number in range(5))
    tensor_file.write_tensors(tmp_path / "file", {"x": tensor_file.Entry("float32", [12500])}, chunks)
    assert synced_after == [2, 4, 5]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_rank_writes_two_files_however_many_batches_it_has(blocking, tmp_path, monkeypatch):
    def large():
        model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(8)))
        return model, Muon(model=model, muon_max_group_bytes=400_000, ns_steps=1)

    monkeypatch.setattr("paddle_muon.checkpoint.save._MIB", 100_000)
    monkeypatch.setattr("paddle_muon.checkpoint.save._BUFFER_BYTES", 250_000, raising=False)
    run, resumed = large(), large()
    step(run[1], run[0].parameters(), [randn(*param.shape) for param in run[0].parameters()])
    if saving := save_checkpoint(tmp_path, *run, blocking=blocking):
        saving.wait()
    assert len(list(tmp_path.glob("parts-*/*"))) == 2
    load_checkpoint(tmp_path, *resumed)
    assert_same(tensors_of(resumed[1]), tensors_of(run[1]))
    np.testing.assert_array_equal(*(model[7].weight.numpy() for model, _ in (run, resumed)))


def places(node, trail=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*trail, key)
        yield from places(child, (*trail, key))


@pytest.mark.cpu
def test_a_fuzzed_manifest_loads_right_or_is_refused_whole(saved):
    text, wanted = (saved / "manifest.json").read_text(), train(*build(), [1, 2])
    trails, random = list(places(json.loads(text))), np.random.default_rng(0)
    junk = [None, -1, 0, 1, 2**70, 0.5, "", "x", "../x", [], [1], {}, {"a": 1}, True, "adamw", "drop"]
    model, optimizer = build()
    before, outcomes = train(model, optimizer, [7]), set()
    for number in range(900):
        *above, last = trails[random.integers(len(trails))]

        def change(node, above=above, last=last):
            for key in above:
                node = node[key]
            value = junk[random.integers(len(junk))]
            node.pop(last) if value == "drop" else node.__setitem__(last, copy.copy(value))

        (saved / "manifest.json").write_text(text)
        if number % 3:  # With a right checksum, as a faulty tool would leave it.
            rewrite(saved, change, sign=number % 3 == 1)
        else:
            flip(saved / "manifest.json", random.integers(len(text)))
        try:
            load_checkpoint(saved, model, optimizer)
        except (ValueError, FileNotFoundError) as error:
            assert any(word in str(error) for word in (str(saved), ".weight", ".bias")), (above, last)
            assert_same(train(model, optimizer, []), before)
            outcomes.add("refused")
            continue
        # A signed change to a free value, such as the scheduler's step, is a valid checkpoint of another run.
        free = {"lr", "powers"} if number % 3 == 1 else set()
        got = train(model, optimizer, [])
        assert {spec.choice.rule for spec in optimizer.muon_state.specs} == {"muon", "adamw"}
        assert_same({k: got[k] for k in got.keys() - free}, {k: wanted[k] for k in wanted.keys() - free})
        model, optimizer = build()
        train(model, optimizer, [7])
        outcomes.add("loaded")
    assert outcomes == {"loaded", "refused"}


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="A CUDA process cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_killed_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path):
    model, optimizer = build()
    wanted = [train(model, optimizer, [1])]
    save_checkpoint(tmp_path / "old", model, optimizer, 0)
    wanted.append(train(model, optimizer, [2]))
    found = []
    for point in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(point))
        if not (child := os.fork()):
            countdown = itertools.count(point, -1)
            try:
                with at_each_point(lambda c=countdown: next(c) or os.kill(os.getpid(), signal.SIGKILL)):
                    save_checkpoint(path, model, optimizer, 1)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1] != 0
        resumed = build()
        found.append(load_checkpoint(path, *resumed))
        assert_same(train(*resumed, []), wanted[found[-1]])
        save_checkpoint(path, *resumed)
        assert len(os.listdir(path)) == 2
        if not killed:
            break
    assert len(found) > 20
    assert found == sorted(found) and {0, 1} == set(found[:-1])


sizes = st.integers(1, 3)


@settings(max_examples=120)
@given(sizes, sizes, st.lists(sizes, min_size=1, max_size=3), sizes, sizes, st.integers(4, 200), st.data())
def test_any_stretch_of_any_shard_reads_back_at_any_other_degree(
    tmp_path_factory, outer, inner, segments, before, after, limit, data
):
    whole = randn(outer, 6 * sum(segments), inner)

    def shard(degree, rank):
        parts = np.split(whole, 6 * np.cumsum(segments[:-1]), 1)
        local = np.concatenate([np.split(part, degree, 1)[rank] for part in parts], 1)
        return local, Split(1, degree, tuple(6 * size // degree for size in segments)) if degree > 1 else None

    directory = tmp_path_factory.mktemp("parts")
    writer = PartWriter(directory, "rank", 8 * limit)
    for rank in range(before):
        local, split = shard(before, rank)
        cut = data.draw(st.integers(1, local.size - 1))
        shares = [Share("x", "float32", local.shape, *ends, split, rank) for ends in ((0, cut), (cut, local.size))]
        writer.add_file(shares, map(paddle.to_tensor, np.split(local.ravel(), [cut])))
    rank = data.draw(st.integers(0, after - 1))
    local, split = shard(after, rank)
    start = data.draw(st.integers(0, local.size - 1))
    target = paddle.zeros([data.draw(st.integers(1, local.size - start))])
    PartReader(directory, writer.tensors).fill("x", target, start, local.shape, split, rank)
    np.testing.assert_array_equal(target.numpy(), local.ravel()[start : start + target.shape[0]])


@pytest.mark.skipif(not hasattr(dist, "ShardedWeight"), reason="This Paddle has no ShardedWeight.")
@pytest.mark.parametrize("offload", [False, True])
def test_paddles_distributed_checkpoint_holds_the_state(offload, tmp_path):
    options = {"normuon_beta": 0.9, "muon_max_group_bytes": 40}
    model, optimizer = build(**options)
    train(model, optimizer, [1, 2])
    state = optimizer.sharded_state_dict(model.sharded_state_dict())
    assert {key for key in state if key.startswith("1.")} == {
        *(f"1.weight.{name}" for name in ("moment1_0", "w_0", "neurons0_0")),
        *(f"1.bias.{name}" for name in ("moment1_0", "moment2_0", "w_0", "beta1_pow_acc_0", "beta2_pow_acc_0")),
    }
    dist.save_state_dict(state, str(tmp_path / "flex"))
    fresh, resumed = build(**options, **({"offload": "disk", "offload_dir": tmp_path} if offload else {}))
    dist.load_state_dict(resumed.sharded_state_dict(fresh.sharded_state_dict()), str(tmp_path / "flex"))
    fresh.set_state_dict(model.state_dict())  # The weights may come second.
    resumed._learning_rate.set_state_dict(optimizer._learning_rate.state_dict())
    assert_same(train(fresh, resumed, [3]), train(model, optimizer, [3]))


def test_warm_restarts_a_strided_buffer_and_the_umask_all_survive(tmp_path):
    def make(seed):
        layer = nn.Linear(3, 3)
        layer.register_buffer("table", paddle.to_tensor(randn(2, 3, seed=seed)).T)
        return layer, Muon(paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, 2), model=layer)

    (model, optimizer), (fresh, resumed) = make(0), make(1)
    for _ in range(3):
        optimizer._learning_rate.step()
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, fresh, resumed)
    for each in (optimizer, resumed):
        each._learning_rate.step()
    assert resumed.get_lr() == optimizer.get_lr()
    np.testing.assert_array_equal(values(fresh.table), randn(2, 3).T)
    assert part(tmp_path).stat().st_mode == (tmp_path / "manifest.json").stat().st_mode
    with pytest.raises(ValueError, match="no state for a StepDecay"):
        load_checkpoint(tmp_path, fresh, Muon(paddle.optimizer.lr.StepDecay(0.1, 1), model=fresh))
