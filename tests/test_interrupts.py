"""A step or a load either finishes, or leaves an optimizer that refuses to go on."""

import signal
import threading
from unittest import mock

import paddle
import pytest
from helpers import assert_same, cut_short, randn, set_grad, tensors_of, values
from paddle import nn

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint
from paddle_muon.checkpoint import parts, writer
from paddle_muon.rules.muon import MuonRule


@pytest.fixture(params=[None, "disk", pytest.param("host", marks=pytest.mark.card), "sharder"])
def build(request, tmp_path):
    def make():
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
        model.set_state_dict({name: randn(*param.shape) for name, param in model.named_parameters()})
        offload = None if request.param == "sharder" else request.param
        options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None}
        muon = Muon(0.01, model=model.to(dtype="bfloat16"), muon_max_group_bytes=1, **options)
        return model, MuonShardingOptimizer(muon) if request.param == "sharder" else muon

    return make


def train(model, optimizer, seeds):
    for seed in seeds:
        for param in model.parameters():
            set_grad(param, randn(*param.shape, seed=seed))
        optimizer.step()
        optimizer.clear_grad()
    return {**tensors_of(optimizer), **dict(enumerate(map(values, model.parameters())))}


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_handler_that_saves_during_a_step_saves_the_whole_step(number, build, handle, tmp_path):
    run, resumed = build(), build()
    train(*run, [1])
    handler = mock.Mock(side_effect=lambda *_: save_checkpoint(tmp_path / "saved", *run))
    handle(number, handler)
    with cut_short(MuonRule, "update", 2, lambda: signal.raise_signal(number)):
        want = train(*run, [2])
    assert handler.call_count == 1
    assert signal.getsignal(number) is handler
    load_checkpoint(tmp_path / "saved", *resumed)
    assert_same(train(*resumed, []), want)


def test_ctrl_c_waits_for_the_step_and_a_second_one_does_not(build, handle):
    handle(signal.SIGINT, signal.default_int_handler)
    run, undisturbed = build(), build()
    with cut_short(MuonRule, "update", 2, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train(*run, [1])
    assert_same(train(*run, [2]), train(*undisturbed, [1, 2]))
    twice = cut_short(MuonRule, "update", 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with twice, pytest.raises(KeyboardInterrupt):
        train(*run, [3])
    with pytest.raises(RuntimeError, match="A step has not finished"):
        run[1].step()


def test_a_signal_during_a_save_waits_for_it(build, handle, tmp_path):
    run = build()
    want = train(*run, [1])
    handle(signal.SIGTERM, lambda *_: save_checkpoint(tmp_path / "saved", *run, extra="second"))
    with cut_short(writer, "write_tensors", 0, lambda: signal.raise_signal(signal.SIGTERM)):
        save_checkpoint(tmp_path / "saved", *run, extra="first")
    resumed = build()
    assert load_checkpoint(tmp_path / "saved", *resumed) == "second"
    assert_same(train(*resumed, []), want)


def fail():
    raise OSError("Out of memory, or a bad disk.")


@pytest.mark.parametrize("way_back", ["checkpoint", "state dict"])
@pytest.mark.parametrize("during", ["step", "load"])
def test_what_was_cut_short_can_neither_step_nor_save_until_a_load(during, way_back, build, tmp_path):
    (model, optimizer), good, path = build(), build(), tmp_path / "saved"
    for run in ((model, optimizer), good):
        train(*run, [1])
    save_checkpoint(path, model, optimizer)
    train(model, optimizer, [2])
    where = (MuonRule, "update", 2) if during == "step" else (parts.PartReader, "fill", 11)
    with cut_short(*where, fail), pytest.raises(OSError):
        train(model, optimizer, [3]) if during == "step" else load_checkpoint(path, model, optimizer)
    for refused in (optimizer.step, optimizer.state_dict, lambda: save_checkpoint(path, model, optimizer)):
        with pytest.raises(RuntimeError, match=f"A {during} has not finished"):
            refused()
    if way_back == "checkpoint":
        load_checkpoint(path, model, optimizer)
    else:
        model.set_state_dict(good[0].state_dict())
        optimizer.set_state_dict(good[1].state_dict())
    assert_same(train(model, optimizer, [4]), train(*good, [4]))


def test_an_error_before_the_update_leaves_the_optimizer_usable():
    layer, ratios = nn.Linear(4, 4), [1.0] * 4
    optimizer = Muon(model=layer, lr_ratio=lambda _: ratios.pop())
    layer(paddle.ones([1, 4])).sum().backward()
    optimizer.step()
    before = tensors_of(optimizer)
    with pytest.raises(IndexError):
        optimizer.step()
    assert_same(tensors_of(optimizer), before)


@pytest.mark.parametrize("first_save", [True, False])
def test_what_killed_saves_left_is_removed_before_the_next_one_writes(first_save, tmp_path):
    layer = nn.Linear(4, 4)
    optimizer, seen = Muon(model=layer), []
    if not first_save:
        save_checkpoint(tmp_path, layer, optimizer, extra="good")
    for folder in ("parts-0123456789ab", "parts-of-mine"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rank0-0.safetensors").write_bytes(bytes(100))
    full_disk = cut_short(writer, "write_tensors", 0, lambda: seen.extend(p.name for p in tmp_path.iterdir()) or fail())
    with full_disk, pytest.raises(OSError):
        save_checkpoint(tmp_path, layer, optimizer)
    assert "parts-of-mine" in seen
    assert "parts-0123456789ab" not in seen
    assert first_save or load_checkpoint(tmp_path, layer, optimizer) == "good"


@pytest.mark.cpu
def test_a_step_on_another_thread_waits_for_a_save(build, tmp_path):
    run, resumed = build(), build()
    want = train(*run, [1])
    for param in run[0].parameters():
        set_grad(param, randn(*param.shape))
    stepping = threading.Thread(target=run[1].step)
    with cut_short(writer.PartWriter, "add_file", 1, lambda: stepping.start() or stepping.join(0.3)):
        save_checkpoint(tmp_path / "saved", *run)
    stepping.join()
    load_checkpoint(tmp_path / "saved", *resumed)
    assert_same(train(*resumed, []), want)
    assert (train(*run, [])[0] != want[0]).any()
