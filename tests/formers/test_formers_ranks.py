"""The real Trainer on two sharded ranks, through the real launcher."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same
from launching import launch
from tiny import HALFWAY, HalfModel, make_model, own_loop, scrambled, train, weights_of, with_lora, worst_difference

CHAIN = ["HybridParallelOptimizer", "MuonShardingOptimizer", "Muon"]
ROUNDING = 1e-3  # Two half batches sum in another order than one whole batch.


class Job:
    def __init__(self, root, worker="formers_worker.py", *arguments):
        self.root = root
        code, logs = launch(2, Path(__file__).with_name(worker), [root, *arguments], root, timeout=170)
        assert code == 0, "\n".join(log[-3000:] for log in logs)
        self.ranks = [pickle.loads((root / f"rank-{rank}.pickle").read_bytes()) for rank in range(2)]

    def __getitem__(self, case):
        results = [rank[case] for rank in self.ranks]
        for result in results:
            assert not isinstance(result, str), result
        return results

    def weights(self, case):
        first, second = (result["weights"] for result in self[case])
        assert_same(first, second)
        return first


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", ["whole", "overlap", "fp32", "data parallel", "sharded gradients"])
def test_two_ranks_update_and_log_norms_as_our_own_loop_on_one(job, case):
    twin = make_model()
    start, norms = weights_of(twin), own_loop(twin)
    assert worst_difference(job.weights(case), weights_of(twin), start) < ROUNDING
    np.testing.assert_allclose(job[case][0]["norms"], norms, rtol=1e-4)


@pytest.mark.parametrize("case", ["whole", "mixin"])
def test_our_sharder_is_the_only_one_and_each_rank_holds_half_of_the_state(job, case):
    sizes = {name: weight.size for name, weight in weights_of(make_model()).items()}
    total = sum(size * (1 if "_proj" in name else 2) for name, size in sizes.items())
    assert [result["chain"] for result in job[case]] == [CHAIN] * 2
    assert sum(result["state"] for result in job[case]) == total
    assert max(result["state"] for result in job[case]) < 0.55 * total


@pytest.mark.parametrize(("case", "unbroken"), [("resumed", "whole"), ("mixin", "whole"), ("half resumed", "half")])
def test_a_resumed_run_ends_bit_for_bit_as_the_unbroken_one(job, case, unbroken):
    assert_same(job.weights(case), job.weights(unbroken))


def test_a_checkpoint_of_two_ranks_resumes_on_one(job, installed, tmp_path):
    resumed = train(scrambled(make_model()), tmp_path, resume=job.root / "whole" / HALFWAY)
    assert worst_difference(weights_of(resumed.model), job.weights("whole"), weights_of(make_model())) < ROUNDING


def test_a_bf16_checkpoint_of_two_ranks_resumes_on_one(job, installed, tmp_path):
    checkpoint = job.root / "half" / HALFWAY
    resumed = train(scrambled(HalfModel()), tmp_path, resume=checkpoint, bf16=True, amp_master_grad=True)
    # Each rank rounds its own gradient to bf16.
    assert worst_difference(weights_of(resumed.model), job.weights("half"), weights_of(HalfModel())) < 0.05


def test_use_muon_sharding_makes_fleet_pick_our_sharder(job):
    assert job["upstream"] == [CHAIN] * 2


def test_sharded_adamw_runs_are_the_same_with_and_without_install(job):
    assert job["adamw installed"][0]["chain"] == job["adamw uninstalled"][0]["chain"]
    assert job["adamw installed"][0]["chain"][-1] == "AdamW"
    assert_same(job.weights("adamw installed"), job.weights("adamw uninstalled"))


def test_lora_under_sharding_updates_as_one_process(job, installed, tmp_path):
    model = with_lora(make_model())
    start = weights_of(model)
    alone = {name: weight for name, weight in weights_of(train(model, tmp_path).model).items() if "lora_" in name}
    assert worst_difference(job.weights("lora"), alone, start) < ROUNDING


def test_the_fp8_callback_frees_the_colours_that_the_model_has_and_changes_no_bit(job):
    assert_same(job.weights("fp8"), job.weights("half"))


def test_the_ernie_pretrain_stage_gets_our_sharder(job):
    assert job["ernie"][0]["chain"] == CHAIN
