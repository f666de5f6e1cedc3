"""`run_check`: proves the install on this machine's own device."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.distributed import fleet

from . import internals
from .backends.select import BACKENDS, make_backend
from .muon import Muon
from .ortho.exact import exact, relative_error
from .ortho.schedules import make_schedule
from .parallel.transport import Transport
from .params.infos import FFNInfo
from .sharding.optimizer import MuonShardingOptimizer

_LR, _DECAY, _MOMENTUM, _STEPS = 0.02, 0.1, 0.95, 2
# A square, a tall and an odd-sized matrix, a strided pair of blocks, an expert stack, and a vector for AdamW.
_SHAPES = [(256, 256), (512, 256), (33, 50), (256, 1024), (3, 24, 40), (20_000,)]
_FUSED = 3
_HALF_PRECISION = (1, 3, 5)


def run_check() -> None:
    """Checks each available backend against float64, times it, and says which to use. Checks offload too.

    Under `paddle.distributed.launch` it also checks a sharded step against one process; every rank calls it.
    Raises a RuntimeError on a mismatch.
    """
    ranks = dist.get_world_size()
    if ranks > 1 and getattr(fleet.fleet, "_hcg", None) is None:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": ranks}
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    say = print if dist.get_rank() == 0 else lambda _: None
    say(f"paddle_muon on {paddle.get_device()}, Paddle {paddle.__version__}")
    failures: list[str] = []
    seconds: dict[str, float] = {}

    def attempt(subject: str, check: Callable[..., str], *arguments: Any) -> None:
        try:
            say(f"  {subject}: {check(*arguments)}")
        except Exception as failure:
            failures.append(f"{subject}: {failure}")
            say(f"  {subject}: FAILED: {failure}")

    def check_backend(backend: str) -> str:
        error, seconds[backend] = _check_backend(backend, wanted), _time(backend)
        return f"matches float64 to {error:.0e}; {seconds[backend] * 1e3:.1f} ms a step"

    wanted = _reference_changes()
    for backend in BACKENDS:
        try:
            make_backend(backend, internals.on_cpu())
        except (ImportError, RuntimeError, ValueError) as reason:
            say(f'  backend="{backend}": not available. {reason}')
        else:
            attempt(f'backend="{backend}"', check_backend, backend)
    for offload in ("disk", "host") if paddle.get_device().startswith("gpu") else ("disk",):
        attempt(f'offload="{offload}"', _check_offload, offload)
    if ranks > 1:
        attempt(f"a step sharded over {ranks} ranks", _check_sharding)
        shared = Transport(dist.get_group(0)).share(failures)
        failures = [f"rank {rank}, {failure}" for rank, theirs in enumerate(shared) for failure in theirs]
    if failures or not seconds:
        raise RuntimeError("paddle_muon is wrong on this machine: " + ("; ".join(failures) or "no backend runs"))
    say(f'All is well. The fastest here is backend="{min(seconds, key=seconds.__getitem__)}".')


def _gradient(number: int, step: int, rank: int = 0) -> np.ndarray:
    return np.random.default_rng([number, step, rank]).standard_normal(_SHAPES[number], np.float32)


def _build(**options: Any) -> tuple[list[Tensor], Muon]:
    """Weights of 0.5, which every dtype holds exactly."""
    params = []
    for number, shape in enumerate(_SHAPES):
        dtype = "float16" if number in _HALF_PRECISION else "float32"
        params.append(EagerParamBase.from_tensor(paddle.full(shape, 0.5, "float32").astype(dtype)))
    layouts = {params[_FUSED].name: FFNInfo(order="interleaved")}
    return params, Muon(_LR, params, weight_decay=_DECAY, momentum=_MOMENTUM, muon_param_info_map=layouts, **options)


def _train(params: list[Tensor], optimizer: Any, ranks: list[int]) -> list[np.ndarray]:
    """Steps on the mean gradient of `ranks`. Returns the weights."""
    for step in range(_STEPS):
        for number, param in enumerate(params):
            param.main_grad = paddle.to_tensor(np.mean([_gradient(number, step, rank) for rank in ranks], 0))
        optimizer.step()
    return [internals.fp32(param).numpy() for param in params]


def _reference_changes() -> list[np.ndarray]:
    schedule, changes = make_schedule("quintic", None, None), []
    for number, shape in enumerate(_SHAPES):
        weight, mean, square = np.full(shape, 0.5), np.zeros(shape), np.zeros(shape)
        for step in range(_STEPS):
            grad = _gradient(number, step).astype(np.float64)
            if len(shape) == 1:
                mean, square = 0.9 * mean + 0.1 * grad, 0.95 * square + 0.05 * grad**2
                update = mean / (1 - 0.9 ** (step + 1)) / (np.sqrt(square / (1 - 0.95 ** (step + 1))) + 1e-8)
            else:
                mean = _MOMENTUM * mean + (1 - _MOMENTUM) * grad
                update = _MOMENTUM * mean + (1 - _MOMENTUM) * grad
                for block in (
                    (update[:, 0::2], update[:, 1::2]) if number == _FUSED else update.reshape(-1, *shape[-2:])
                ):
                    block[...] = exact(block, schedule) * 0.2 * max(block.shape) ** 0.5
            weight = (1 - _LR * _DECAY) * weight - _LR * update
        changes.append(weight - 0.5)
    return changes


def _check_backend(backend: str, wanted: list[np.ndarray]) -> float:
    """The worst error of any update, with the backend's default products."""
    params, optimizer = _build(backend=backend)
    weights, state = _train(params, optimizer, [0]), optimizer.state_dict()
    tolerance = 1e-3 if internals.on_cpu() and optimizer._holdings.ortho.dtype == "float32" else 2e-2
    errors = []
    for number, (weight, want) in enumerate(zip(weights, wanted)):
        master = state[f"param_{number}.w_0"].numpy() if number in _HALF_PRECISION else weight
        errors.append(relative_error(master - 0.5, want))
        if not errors[-1] < tolerance or not np.allclose(weight, master, rtol=1e-3):
            raise RuntimeError(f"the update of a {list(want.shape)} tensor is off by {errors[-1]:.1e}")
    return max(errors)


def _time(backend: str) -> float:
    width = 256 if internals.on_cpu() else 2048
    params = [EagerParamBase.from_tensor(paddle.zeros([width, n * width], "float32")) for n in (1, 1, 1, 1, 4, 4)]
    for param in params:  # From NumPy, so that the caller's random state stays as it is.
        param.main_grad = paddle.to_tensor(np.random.default_rng(0).standard_normal(param.shape, np.float32))
    optimizer, times = Muon(_LR, params, backend=backend, muon_exclude_patterns=[]), []  # type: ignore[arg-type]
    for _ in range(3):
        start = time.perf_counter()
        optimizer.step()
        params[-1].sum().item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return min(times)


def _check_offload(offload: str) -> str:
    """Steps, moves the state to a new optimizer, and steps again."""

    def run(**options: Any) -> list[np.ndarray]:
        (params, first), (others, second) = (_build(muon_max_group_bytes=1 << 16, **options) for _ in range(2))
        _train(params, first, [0])
        for param, other in zip(params, others):
            other.set_value(param)
        second.set_state_dict(first.state_dict())
        return _train(others, second, [0])

    with tempfile.TemporaryDirectory() as directory:
        offloaded = run(offload=offload, offload_dir=directory if offload == "disk" else None)
    if not all(np.array_equal(ours, theirs) for ours, theirs in zip(offloaded, run())):
        raise RuntimeError("it changes the result")
    return "changes no result"


def _check_sharding() -> str:
    options = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(1.0), "ns_matmul_dtype": "float32"}
    params, muon = _build(**options)
    optimizer = fleet.distributed_optimizer(MuonShardingOptimizer(muon))
    topology = muon._holdings.placement.topology
    replicas = topology.data.size * topology.sharding.size
    got = _train(params, optimizer, [topology.data.rank * topology.sharding.size + topology.sharding.rank])
    want = _train(*_build(**options), list(range(replicas)))
    # A half-precision weight may round the other way, by one unit in its last place.
    slack = [2**-11 if number in _HALF_PRECISION else 0 for number in range(len(_SHAPES))]
    excess = (np.maximum(np.abs(ours - theirs) - unit, 0) for ours, theirs, unit in zip(got, want, slack))
    error = np.max([np.linalg.norm(e) / np.linalg.norm(theirs - 0.5) for e, theirs in zip(excess, want)])
    if not error < 1e-3:
        raise RuntimeError(f"it differs from one process by {error:.1e}")
    return f"matches one process to {error:.0e}"
