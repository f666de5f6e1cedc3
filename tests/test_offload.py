import errno
import os
import tracemalloc
from unittest import mock

import numpy as np
import paddle
import pytest
from counting import counted
from helpers import assert_same, parameter, randn, step, tensors_of, values
from paddle import nn

from paddle_muon import Muon, MuonParamInfo, load_checkpoint, save_checkpoint
from paddle_muon.state.offload import DiskStore, HostStore

LIMIT = 4 * 32 * 64


class LateCopier:
    """Copies nothing until it is waited for, and then in order, as a busy copy stream would."""

    def __init__(self):
        self.queue, self.started, self.done, self.homes, self.device = [], 0, 0, [], set()

    def host_zeros(self, length):
        self.homes.append(paddle.zeros([length]))
        return self.homes[-1]

    def _on_host(self, tensor):
        return any(0 <= tensor.data_ptr() - home.data_ptr() < 4 * home.shape[0] for home in self.homes)

    def start(self, pairs):
        for target, source in pairs:
            assert self._on_host(target) != self._on_host(source)
        self.queue.append(pairs)
        self.started += 1
        return self.started

    def wait(self, ticket, *, host=False):
        while self.done < ticket:
            for target, source in self.queue.pop(0):
                paddle.assign(source, target)
            self.done += 1


class EagerCopier(LateCopier):
    """The other extreme: a copy that overtakes computation would overwrite a buffer that is still in use."""

    def start(self, pairs):
        ticket = super().start(pairs)
        self.wait(ticket)
        return ticket


def build(store=None, shapes=([(32, 64)] * 16 + [(5, 16, 64), (10_000,), (3,)]), **options):
    model = nn.ParameterList([parameter(randn(*shape, seed=i), "bfloat16") for i, shape in enumerate(shapes)])
    for param in model:
        param.main_grad = None
    with mock.patch("paddle_muon.muon.make_store", lambda *_: store) if store else np.errstate():
        return model, Muon(0.02, model=model, **{"muon_max_group_bytes": LIMIT} | options)


def train(model, optimizer, seeds):
    for seed in seeds:
        step(optimizer, model, [None if i == seed else randn(*p.shape, seed=seed + i) for i, p in enumerate(model)])
    return {**tensors_of(optimizer), **dict(enumerate(map(values, model)))}


@pytest.fixture(params=["disk", "disk, through a device", "host, late", "host, eager"])
def make_store(request, tmp_path):
    def make():
        if request.param.startswith("host"):
            return HostStore(LateCopier() if "late" in request.param else EagerCopier())
        return DiskStore(str(tmp_path / "scratch"), on_cpu=request.param == "disk" and paddle.get_device() == "cpu")

    if "device" in request.param and paddle.get_device() == "cpu":  # Make `to` copy, as it does for a GPU.
        with mock.patch.object(paddle.Tensor, "to", lambda x, *a, to=paddle.Tensor.to, **k: to(x, *a, **k).clone()):
            yield make
    else:
        yield make


REFINED = {"normuon_beta": 0.9, "weight_decay_mode": "cautious"}
REFINED["muon_param_info_map"] = {
    "^3$": MuonParamInfo(use_hyperball=True),
    "^17$": MuonParamInfo(False, use_hyperball=True),
}


@pytest.mark.parametrize("options", [{}, REFINED], ids=["plain", "refined"])
def test_offload_changes_no_bit_through_steps_saves_and_loads(make_store, options, backend, tmp_path):
    options = {"backend": backend, **options}
    want = train(*build(**options), range(3))
    model, optimizer = build(make_store(), **options)
    train(model, optimizer, [0])
    save_checkpoint(tmp_path / "checkpoint", model, optimizer)
    model, optimizer = build(make_store(), **options)
    load_checkpoint(tmp_path / "checkpoint", model, optimizer)
    train(model, optimizer, [1])
    last_model, last = build(make_store(), **options)
    last_model.set_state_dict(model.state_dict())
    last.set_state_dict(optimizer.state_dict())
    assert_same(train(last_model, last, [2]), want)


def test_the_host_store_waits_for_every_copy_and_holds_two_batches(tmp_path):
    copier, sizes, empty = LateCopier(), [], paddle.empty
    model, optimizer = build(HostStore(copier), shapes=[(32, 64)] * 16, backend="paddle")
    actions = [lambda: step(optimizer, model, [randn(32, 64)] * 16)]
    actions += [
        lambda: save_checkpoint(tmp_path, model, optimizer),
        lambda: load_checkpoint(tmp_path, model, optimizer),
    ]
    for action in [*actions, actions[0]]:
        ahead, started = [], copier.started
        wait = copier.wait
        with (
            mock.patch("paddle.empty", lambda shape, dtype: sizes.append(shape[0]) or empty(shape, dtype)),
            mock.patch.object(copier, "wait", lambda t, w=wait, a=ahead, **k: a.append(len(copier.queue)) or w(t, **k)),
        ):
            action()
        assert copier.started >= started + 16
        assert not copier.queue
        assert max(ahead) <= 3  # The last batch's return, this one's arrival, and the next one's.
    assert set(sizes) == {2 * 32 * 64}
    assert len(sizes) == 2 * 5  # Two buffers for each pass; the first step also fills the masters.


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
    assert counts.temporary_bytes + numpy_peak < 20 * limit  # The state is 80 times the limit.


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


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="About CPU.")
def test_host_offload_says_that_a_cpu_has_nothing_to_gain():
    with pytest.warns(UserWarning, match="nothing to gain"):
        build(offload="host")
