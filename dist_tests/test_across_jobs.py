"""What one job saves, another loads; and jobs that are killed."""

import pickle

import numpy as np
import paddle.distributed as dist
import pytest
from cases_checkpoint import build, snapshot, tensor_run, tensor_step
from cases_design import assert_signed_masters, signed_run, signed_steps
from helpers import assert_same, tensors_of, values
from launching import ROOT, Job, launch
from ranks import alone_state
from tensor_cases import TENSOR_CASES

from paddle_muon import load_checkpoint, save_checkpoint


def run(topology, ranks, case, directory):
    Job(topology, ranks, directory, [case]).check(case)


@pytest.mark.parametrize("layout", ["whole", pytest.param("even", marks=pytest.mark.slow)])
def test_state_is_bit_identical_from_two_ranks_to_three_to_one(layout, tmp_path):
    (tmp_path / "layout").write_text(layout)
    run("sharding2", 2, "_save_at_two_ranks", tmp_path)
    run("sharding3", 3, "_load_and_save_at_three_ranks", tmp_path)
    wanted = pickle.loads((tmp_path / "wanted0").read_bytes())
    model, optimizer = build()
    load_checkpoint(tmp_path / "three", model, optimizer)
    assert_same(snapshot(model, optimizer, alone_state(optimizer)), wanted)
    if hasattr(dist, "ShardedWeight"):
        fresh, resumed = build()
        fresh.set_state_dict(model.state_dict())
        dist.load_state_dict(resumed.sharded_state_dict(fresh._layers.sharded_state_dict()), str(tmp_path / "flex"))
        assert_same(snapshot(fresh, resumed, alone_state(resumed)), wanted | {"lr": 0.02})


@pytest.mark.parametrize(
    ("topology", "ranks"), [("tensor2", 2), pytest.param("tensor2-sharding2", 4, marks=pytest.mark.slow)]
)
@pytest.mark.cpu
def test_state_moves_between_tensor_degrees_for_every_layout(topology, ranks, tmp_path):
    def everything(layer, optimizer):
        return {**tensors_of(optimizer), "weight": values(layer.weight), "bias": values(layer.bias)}

    runs = {name: tensor_run(name) for name in TENSOR_CASES}
    for name, (layer, optimizer) in runs.items():
        tensor_step(name, layer, optimizer, 1)
        save_checkpoint(tmp_path / f"one-{name}", layer, optimizer)
    run(topology, ranks, "_move_between_tensor_degrees", tmp_path)
    for name, original in runs.items():
        loaded = tensor_run(name)
        load_checkpoint(tmp_path / f"back-{name}", *loaded)
        assert_same(everything(*loaded), everything(*original))
        # A step in between shows that each number went to the right place, and not merely there and back.
        load_checkpoint(tmp_path / f"stepped-{name}", *loaded)
        tensor_step(name, *original, 2)
        got = everything(*loaded)
        for key, want in everything(*original).items():
            np.testing.assert_allclose(got[key], want, atol=1e-5, err_msg=f"{name} {key}")


def test_a_rule_added_in_one_file_shards_offloads_saves_and_resumes(tmp_path):
    run("sharding2", 2, "_a_new_rule_shards_offloads_and_saves", tmp_path)
    run("sharding3", 3, "_a_new_rule_resumes_on_other_ranks", tmp_path)
    model, optimizer = signed_run()
    load_checkpoint(tmp_path / "signed", model, optimizer)
    signed_steps(model, optimizer, [4])
    assert_signed_masters(alone_state(optimizer), 5)


def test_a_killed_rank_ends_the_job_with_an_error(tmp_path):
    code, _ = launch(2, ROOT / "dist_tests/worker.py", ["sharding2", tmp_path, "_die_while_training"], tmp_path, 120)
    assert code != 0


KILLS = [(0, point) for point in (3, 5, 7, 9, 10, 13, 15, 16, 17, 18, 19, 21, 23, 26)]
KILLS += [(1, point) for point in (3, 5, 8, 9, 11, 13, 14, 15)]


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "point"), KILLS)
def test_a_killed_save_leaves_one_whole_checkpoint(victim, point, tmp_path):
    (tmp_path / "victim").write_text(f"{victim} {point}")
    code, _ = launch(2, ROOT / "dist_tests/worker.py", ["sharding2", tmp_path, "_die_while_saving"], tmp_path, 120)
    assert code != 0, "The save ended before this point."
    model, optimizer = build()
    steps = load_checkpoint(tmp_path / "checkpoint", model, optimizer)
    wanted = pickle.loads((tmp_path / f"wanted{steps}").read_bytes())
    assert_same(snapshot(model, optimizer, alone_state(optimizer)), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "point"), [(0, 1), (0, 8), (0, 10), (1, 1), (1, 5)])
def test_a_run_with_schedules_that_is_killed_in_a_non_blocking_save_resumes_bit_for_bit(victim, point, tmp_path):
    (tmp_path / "victim").write_text(f"{victim} {point}")
    arguments = ["sharding2", tmp_path, "_die_while_saving_in_the_background"]
    code, _ = launch(2, ROOT / "dist_tests/worker.py", arguments, tmp_path, 120)
    assert code != 0, "The save ended before this point."
    run("sharding2", 2, "_resume_as_if_never_killed", tmp_path)


LAST_STEP = """
from cases_forward_overlap import Chain, build, everything, train
from helpers import assert_same
from worker import Context

context = Context("sharding2", ".")
context.configure()
train(context, plain := build(context, Chain(), False))
want = everything(plain)
train(context, overlapped := build(context, Chain(), True))
if context.rank == 0:
    assert_same(everything(overlapped), want)
"""


@pytest.mark.card
def test_a_rank_may_exit_while_its_weights_are_in_flight(tmp_path):
    (tmp_path / "train.py").write_text(LAST_STEP)
    status, logs = launch(2, tmp_path / "train.py", [], tmp_path)
    assert status == 0, logs
