"""The real Trainer on two ranks, in the ways that Paddle allows only on cards."""

import numpy as np
import pytest
from helpers import assert_same
from test_formers_ranks import ROUNDING, Job
from tiny import make_model, own_loop, weights_of, worst_difference

pytestmark = pytest.mark.card
STAGES = ["stage2", "stage3"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("cards"), "formers_card_worker.py")


@pytest.fixture(scope="module")
def alone():
    twin = make_model()
    start, norms = weights_of(twin), own_loop(twin)
    return start, weights_of(twin), norms


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_updates_and_logs_norms_as_our_own_loop_on_one_process(job, alone, stage):
    start, end, norms = alone
    assert worst_difference(job.weights(stage), end, start) < 20 * ROUNDING  # A card's products are fp16.
    np.testing.assert_allclose(job[stage][0]["norms"], norms, rtol=1e-3)


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_resumes_bit_for_bit(job, stage):
    assert_same(job.weights(f"{stage} resumed"), job.weights(stage))


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_trains_in_bf16_with_master_gradients(job, alone, stage):
    start, end, norms = alone
    assert worst_difference(job.weights(f"{stage} bf16"), end, start) < 0.3
    np.testing.assert_allclose(job[f"{stage} bf16"][0]["norms"], norms, rtol=0.03)


@pytest.mark.parametrize("way", ["broadcast", "allgather"])
def test_weights_that_travel_during_the_forward_pass_change_no_bit_of_a_run_or_its_checkpoint(job, way):
    assert [(result["overlapped"], result["races"]) for result in job[way]] == [(True, 0)] * 2
    assert_same(job.weights(way), job.weights("stage1"))
    assert_same(job[way][0]["saved"]["weights"], job.weights("stage1"))


def test_the_trainers_average_follows_each_ranks_master_weights_and_resumes(job):
    for whole, resumed in zip(job["ema"], job["ema resumed"]):
        expected = whole["masters"][0]
        for masters in whole["masters"][1:]:
            expected = 0.5 * expected + 0.5 * masters
        np.testing.assert_allclose(whole["average"], expected, atol=1e-6)
        np.testing.assert_array_equal(resumed["average"], whole["average"])
