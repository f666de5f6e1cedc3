"""The checks that need every rank. Each compares the ranks' weights with those of one process."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from .._paddle import amp, parallel
from ..checkpoint.load import load_checkpoint
from ..checkpoint.save import save_checkpoint
from ..core.device import Device
from ..distributed.topology import Topology
from ..distributed.transport import Transport
from ..sharded_optimizer import MuonShardingOptimizer
from .local import offload_options
from .workload import START, Model, WrongResult, made_up

# fp32 products, since half-precision ones would magnify the rounding of the ranks' sums.
_OPTIONS = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(1.0), "ns_matmul_dtype": "float32"}
_STEPS = 3
_MOST_TENSOR_PARALLEL_RANKS = 8


def join() -> Transport:
    """All the ranks. If the caller has not set fleet up, they become one sharding group."""
    if parallel.hybrid_group() is None:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": dist.get_world_size()}
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    return Transport(dist.get_group(0))


def _fleet_with(hcg: Any = None, **sharding_configs: Any) -> contextlib.AbstractContextManager[None]:
    """Gives fleet a plain strategy for a while, and perhaps other groups."""
    strategy = fleet.DistributedStrategy()
    for name, value in sharding_configs.items():
        setattr(strategy.hybrid_configs["sharding_configs"], name, value)
    return parallel.fleet_with(strategy, hcg or parallel.hybrid_group())


def _replicas() -> tuple[list[int], list[int]]:
    """This rank's data-parallel replica, and all of them."""
    topology = Topology.of(fleet.get_hybrid_communicate_group())
    own = topology.data.rank * topology.sharding.size + topology.sharding.rank
    return [own], list(range(topology.data.size * topology.sharding.size))


def _sharded(model: Model, **options: Any) -> Any:
    return fleet.distributed_optimizer(MuonShardingOptimizer(model.muon(**_OPTIONS, **options)))


def _train(model: Model, optimizer: Any, steps: Sequence[int], replicas: Sequence[int]) -> None:
    for step in steps:
        model.step(optimizer, model.gradients(step, replicas))


def _one_process() -> list[np.ndarray]:
    model = Model()
    _train(model, model.muon(**_OPTIONS), range(_STEPS), _replicas()[1])
    return model.weights()


def _compare(model: Model, wanted: Sequence[np.ndarray]) -> str:
    errors = []
    for param, got, want in zip(model, model.weights(), wanted):
        # A half-precision weight may round the other way, by one unit in its last place.
        last_place = {paddle.float16: 2**-11, paddle.bfloat16: 2**-8}.get(param.dtype, 0)
        difference = np.abs(got - want)
        rounded_apart = (difference <= last_place) & (np.mean(difference > 0) < 0.01)
        errors.append(np.linalg.norm(np.where(rounded_apart, 0, difference)) / np.linalg.norm(want - START))
    if not np.max(errors) < 1e-3:
        raise WrongResult(f"it differs from one process by {np.max(errors):.1e}")
    return f"matches one process to {np.max(errors):.0e}"


def check_sharding() -> str:
    with _fleet_with():
        model = Model()
        _train(model, _sharded(model), range(_STEPS), _replicas()[0])
    return _compare(model, _one_process())


def check_amp_with_overlap() -> str:
    """The usual bf16 recipe, with two backward passes to a step."""
    device, (own, replicas) = Device.default(), _replicas()
    if not device.is_cpu and "bfloat16" not in device.product_dtypes:
        return f"not checked, since {device.name} has no bf16"
    with _fleet_with(comm_overlap=True, accumulate_steps=2), amp.amp_settings_kept():
        model, twin = Model(dtypes=["float32"] * 6), Model(dtypes=["bfloat16"] * 6)
        if device.is_cpu:  # There amp.decorate does nothing.
            model.to(dtype="bfloat16")
        paddle.amp.decorate(model, level="O2", dtype="bfloat16", master_grad=True)
        optimizer, alone = _sharded(model), twin.muon(**_OPTIONS)
        for step in range(_STEPS):
            for batch in (2 * step, 2 * step + 1):
                with paddle.amp.auto_cast(enable=not device.is_cpu, level="O2", dtype="bfloat16"):
                    loss = model(model.gradients(batch, own))
                loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            twin.step(alone, list(map(np.add, *(twin.gradients(2 * step + i, replicas) for i in range(2)))))
    return _compare(model, twin.weights())


def _tensor_parallel_groups() -> Any:
    """The caller's, if they have tensor parallelism. Otherwise, the same view of a few neighbouring ranks."""
    hcg, ranks = fleet.get_hybrid_communicate_group(), dist.get_world_size()
    group = hcg.get_model_parallel_group()
    if hcg.get_model_parallel_world_size() == 1:
        size = next((n for n in range(_MOST_TENSOR_PARALLEL_RANKS, 1, -1) if ranks % n == 0), ranks)
        starts = range(0, ranks, size)
        groups = [dist.new_group(list(range(i, i + size))) for i in starts] if size < ranks else [dist.get_group(0)]
        group = groups[dist.get_rank() // size]
    return SimpleNamespace(
        get_model_parallel_group=lambda: group,
        get_model_parallel_world_size=lambda: group.nranks,
        get_sharding_parallel_group=lambda: None,
        get_data_parallel_group=lambda: None,
        get_pipe_parallel_world_size=lambda: 1,
        get_sep_parallel_world_size=lambda: 1,
        get_stage_id=lambda: 0,
    )


def check_tensor_parallelism() -> str:
    """Two matrices that the ranks share by columns, and one by rows."""
    hcg = _tensor_parallel_groups()
    peers, axes = Transport(hcg.get_model_parallel_group()), (1, 1, 0)
    twin = Model([(40, 16 * peers.size)] * 2 + [(16 * peers.size, 24)], ["float32"] * 3)
    model, alone = Model([(40, 16)] * 2 + [(16, 24)], ["float32"] * 3), twin.muon(ns_matmul_dtype="float32")
    for param, axis in zip(model, axes):
        param.is_distributed, param.split_axis = True, axis

    def shards(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.split(array, peers.size, axis)[peers.rank].copy() for array, axis in zip(arrays, axes)]

    with _fleet_with(hcg):
        optimizer = model.muon(ns_matmul_dtype="float32")
    for step in range(_STEPS):
        gradients = [made_up(param.shape, number, step) for number, param in enumerate(twin)]
        twin.step(alone, gradients)
        model.step(optimizer, shards(gradients))
    return f"{_compare(model, shards(twin.weights()))}, on {peers.size} ranks"


def check_resume(offload: str | None) -> str:
    """Stops after a step, and goes on with a new model and optimizer."""
    world, own = Transport(dist.get_group(0)), _replicas()[0]
    with _fleet_with(), offload_options(offload) as options, tempfile.TemporaryDirectory() as directory:
        model, resumed = Model(), Model()
        optimizer, other = _sharded(model, **options), _sharded(resumed, **options)
        _train(model, optimizer, [0], own)
        first_ranks = world.share(directory)[0]
        shared = all(world.share(os.path.isdir(first_ranks)))
        if shared:
            save_checkpoint(first_ranks, model, optimizer)
            load_checkpoint(first_ranks, resumed, other)
        else:
            path = os.path.join(directory, "state")
            with world.together():
                paddle.save(optimizer.state_dict(), path)
                state = paddle.load(path)
            resumed.set_state_dict(model.state_dict())
            other.set_state_dict(state)
        _train(resumed, other, range(1, _STEPS), own)
    note = ", through state dicts. To check save_checkpoint, set TMPDIR to a directory that all ranks share"
    return _compare(resumed, _one_process()) + ("" if shared else note)
