"""What a release saved still loads and gives that release's results, and its public signatures still hold."""

import inspect
import json
import pydoc

import numpy as np
import pytest
from frozen_runs import AFTER, Run
from helpers import RELEASES, assert_frozen_results, tensors_of

import paddle_muon.compat  # noqa: F401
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

    def test_every_call_that_the_release_took_is_still_taken(self, release):
        for name, released in json.loads((release / "signatures.json").read_text()).items():
            now = list(inspect.signature(pydoc.locate(name)).parameters.values())
            found = {p.name: [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in now}
            for position, parameter in enumerate(released):
                argument, kind, default = parameter
                assert found[argument][:2] == [argument, kind], name
                assert default is None or found[argument][2] == default, name
                assert kind != "POSITIONAL_OR_KEYWORD" or now[position].name == argument, name
            for added in found.keys() - {argument for argument, _, _ in released}:
                assert found[added][2] is not None or found[added][1].startswith("VAR_"), f"{name} now needs {added}"
