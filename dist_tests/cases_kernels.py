"""Ranks on the interpreted Triton kernels, which "auto" has chosen."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases_default_products import assert_matches_the_reference
from helpers import parameter, randn, step
from paddle import nn
from paddle.distributed import fleet
from ranks import configure
from registry import case

from paddle_muon import Muon, run_check
from paddle_muon.backends.triton import trial
from paddle_muon.distributed import backend_agreement
from paddle_muon.state.manager import find_state

_KEYS = (f"test/{number}" for number in itertools.count())


def backend_of(optimizer):
    return find_state(optimizer).ortho.backend


@contextlib.contextmanager
def failing_on(context, rank):
    """As a job of its own, whose store has heard of no failure. With None for `rank`, every trial passes."""
    problem = "The kernels' trial failed. Its process crashed." if context.rank == rank else None
    with mock.patch.object(backend_agreement, "KEY", next(_KEYS)), mock.patch.object(trial, "problem") as tried:
        tried.return_value = problem
        yield


@case("sharding2", on="kernels", default_products=True, way=["plain", "overlapped", "sharded gradients", "even"])
def a_sharded_run_on_the_kernels_matches_the_reference(context, way):
    configure(context, way)
    large = [(256, 272)] * 2 * (way == "plain")  # The product kernel takes no smaller ones.
    with failing_on(context, None):  # A real trial takes the interpreter minutes. test_kernel_choice.py makes one.
        optimizer = assert_matches_the_reference(context, context.shard, large)
    assert backend_of(optimizer).name == "triton"


@case("tensor2", on="kernels", default_products=True)
def a_tensor_parallel_run_on_the_kernels_matches_the_reference(context):
    with failing_on(context, None):
        assert backend_of(assert_matches_the_reference(context, fleet.distributed_optimizer)).name == "triton"


@case("sharding2", on="kernels", default_products=True, rank=[0, 1], wrap=["ours", "fleet's"])
def one_ranks_failed_trial_takes_every_rank_off_the_kernels(context, rank, wrap):
    with failing_on(context, rank):
        wrappers = {"ours": context.shard, "fleet's": fleet.distributed_optimizer}
        optimizer = assert_matches_the_reference(context, wrappers[wrap])
    assert backend_of(optimizer).name == "paddle"
    assert ("On rank" in optimizer.summary()) == (context.rank != rank)
    assert "Its process crashed" in optimizer.summary()


@case("sharding2", on="kernels", default_products=True, rank=[0, 1])
def replicas_that_the_optimizer_does_not_know_of_take_the_same_backend(context, rank):
    model = paddle.DataParallel(nn.Linear(24, 40))
    with failing_on(context, rank):
        optimizer = Muon(0.05, model.parameters(), muon_exclude_patterns=[])
        model(paddle.to_tensor(randn(30, 24, seed=context.rank))).square().sum().backward()
        optimizer.step()
    assert backend_of(optimizer).name == "paddle"
    context.assert_identical(model.parameters())


@case("sharding2", on="kernels", default_products=True)
def a_replica_that_reports_its_problem_too_late_raises(context):
    weight = parameter(randn(8, 12))
    with failing_on(context, 1):
        with mock.patch.object(dist, "is_initialized", return_value=False):  # Before init_parallel_env.
            optimizer = Muon(0.05, [weight], muon_exclude_patterns=[])
        if context.rank == 0:
            step(optimizer, [weight], [randn(8, 12, seed=1)])
        dist.barrier()
        if context.rank == 1:
            with pytest.raises(RuntimeError, match=r'crashed.*other ranks already use.*backend="paddle"'):
                step(optimizer, [weight], [randn(8, 12, seed=1)])
            np.testing.assert_array_equal(weight.numpy(), randn(8, 12))


@case("sharding2", on="kernels", default_products=True)
def one_optimizers_failure_leaves_the_kernels_to_another(context):
    weights = [parameter(randn(8, 12)), parameter(randn(12, 8))]
    with failing_on(context, 1):
        Muon(0.05, weights[:1], muon_exclude_patterns=[])
        trial.problem.return_value = None
        dist.barrier()
        optimizer = Muon(0.05, weights[1:], muon_exclude_patterns=[])
        step(optimizer, weights[1:], [randn(12, 8)])
    assert backend_of(optimizer).name == "triton"


@case("sharding2", on="kernels", default_products=True)
def ranks_on_a_mesh_take_the_same_backend_before_they_choose_owners(context):
    weight = dist.shard_tensor(parameter(randn(8, 12)), dist.ProcessMesh([0, 1]), [dist.Replicate()])
    with failing_on(context, 1):
        assert backend_of(Muon(0.05, [weight], muon_exclude_patterns=[])).name == "paddle"


@case("sharding2", on="kernels", default_products=True)
def a_shape_that_fails_after_the_first_step_raises_since_the_ranks_no_longer_meet(context):
    params = [parameter(randn(8, 12)), parameter(randn(13, 8))]
    params[1].stop_gradient = True
    with failing_on(context, None):
        optimizer = context.shard(Muon(0.05, params, muon_exclude_patterns=[]))
    step(optimizer, params, [randn(8, 12), None])
    params[1].stop_gradient = False
    wrong = mock.patch("paddle_muon.backends.triton.backend.compare_products", side_effect=OSError("A fault"))
    with wrong, pytest.raises(RuntimeError, match=r'13 x 8.*Nothing was updated.*backend="paddle"'):
        step(optimizer, params, [randn(8, 12), randn(13, 8)])
    np.testing.assert_array_equal(params[1].numpy(), randn(13, 8))


@case("sharding2", on="kernels", default_products=True)
def the_self_check_passes_where_only_one_rank_has_working_kernels(context):
    unchecked = mock.patch("paddle_muon.backends.triton.backend.TritonBackend.problem_with", return_value=None)
    with failing_on(context, 1), unchecked:
        run_check()
