"""The real Trainer under tensor, pipeline and expert parallelism, beside our own loop on one process."""

import sys

import numpy as np
import pytest
from helpers import assert_same
from test_formers_ranks import ROUNDING, Job
from tiny import ExpertModel, make_model, own_loop, weights_of, worst_difference

pytestmark = pytest.mark.card
MASKING = "create_causal_mask_and_row_indices"


@pytest.mark.parametrize("kind", ["tensor", "pipeline", "expert"])
def test_it_updates_as_one_process_and_resumes_bit_for_bit(kind, tmp_path, monkeypatch):
    twin = ExpertModel() if kind == "expert" else make_model()
    if kind == "pipeline":  # Given no mask, the pipelined model makes no causal one.
        monkeypatch.setattr(sys.modules[type(twin).__module__], MASKING, lambda **_: (None, None))
    np.savez(tmp_path / "start", **weights_of(twin))
    norms = own_loop(twin, ns_matmul_dtype="float32", **{"weight_decay": 0.0} if kind == "pipeline" else {})
    np.savez(tmp_path / "end", **weights_of(twin))
    job = Job(tmp_path, "formers_parallel_worker.py", kind)
    if kind == "expert":
        np.testing.assert_allclose(job["sharded"][0]["norms"], norms, rtol=1e-4)
    for whole, resumed in zip(job["whole"], job["resumed"]):
        assert worst_difference(whole["weights"], whole["alone"], whole["start"]) < ROUNDING
        np.testing.assert_allclose(whole["norms"], norms, rtol=1e-4)
        assert_same(resumed["weights"], whole["weights"])
