"""What a release saved still loads and gives that release's results."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from frozen_runs import AFTER, BEFORE, EXTRA, Run
from helpers import RELEASES, assert_frozen_results, assert_same, tensors_of

from paddle_muon import load_checkpoint


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
class TestRelease:
    @pytest.mark.parametrize("name", ["bf16", "normuon"])
    @pytest.mark.parametrize("saved_as", ["checkpoint", "state dict"])
    def test_one_process_goes_on_as_the_release_did(self, release, name, saved_as, backend):
        run = Run(name, backend=backend)
        run.load(release / name, saved_as)
        assert_frozen_results(run, release / name)

    @pytest.mark.parametrize("name", ["sharded", "tensor-parallel"])
    def test_a_checkpoint_of_two_ranks_goes_on_in_one_process(self, release, name, backend):
        run = Run(name, backend=backend)
        load_checkpoint(release / name / "checkpoint", run.model, run.optimizer)
        run.train(AFTER)
        masters = tensors_of(run.optimizer)
        later = [np.load(release / name / f"later-rank{rank}.npz") for rank in range(2)]
        for key, weight in run.weights().items():
            master = masters[f"{key}.w_0"]
            if name == "sharded":
                stretches = [each[f"{key}.w_0"].ravel() for each in later if f"{key}.w_0" in each]
                np.testing.assert_allclose(master.ravel(), np.concatenate(stretches), atol=1e-5, err_msg=key)
                np.testing.assert_allclose(weight, later[0][key], rtol=2**-7)
                continue
            for rank in range(2):
                share = Run.local_part(key, master, rank)
                np.testing.assert_allclose(share, later[rank][f"{key}.w_0"], atol=1e-5, err_msg=key)


later_formats = pytest.mark.parametrize(
    "sample", sorted(Path(__file__).parent.glob("samples/format-*")), ids=lambda p: p.name
)


@pytest.mark.parametrize("saved_as", ["checkpoint", "state dict"])
@later_formats
def test_a_later_format_goes_on_as_it_did(sample, saved_as, backend):
    run = Run("bf16", backend=backend)
    run.load(sample / "bf16", saved_as)
    assert run.optimizer.metrics()["step"] == len(BEFORE)
    assert_frozen_results(run, sample / "bf16")


@pytest.mark.parametrize("saved_as", ["checkpoint", "state dict"])
@later_formats
def test_a_later_format_gives_back_encoded_state(sample, saved_as):
    run, saved = Run("encoded"), paddle.load(str(sample / "encoded/rank0.pdopt"))
    run.load(sample / "encoded", saved_as)
    assert_same(tensors_of(run.optimizer), {key: x.numpy() for key, x in saved.items() if paddle.is_tensor(x)})


@later_formats
def test_a_later_format_gives_back_the_arrays_in_extra(sample):
    np.testing.assert_equal(load_checkpoint(sample / "bf16/checkpoint", Run("bf16").model), EXTRA)
