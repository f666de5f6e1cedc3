"""Has every rank use the Triton kernels, or none. Otherwise they would choose different owners, and replicas drift."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence

import paddle
import paddle.distributed as dist

from .._paddle import memory, parallel
from ..backends.base import Backend
from ..backends.select import refusal, without_kernels
from ..core.device import Device
from ..ortho.methods import Orthogonalizer
from ..params.specs import ParamSpec
from .transport import Transport

KEY = "paddle_muon/kernels"
_NO_PROBLEM = "none"
_WEIGHT_DTYPES = ("float32", "float16", "bfloat16")


def settle_backend(
    ortho: Orthogonalizer,
    asked: str,
    device: Device,
    specs: Sequence[ParamSpec],
    world: Transport | None,
    *,
    started: bool,
) -> None:
    """Tries the kernels on any new block shape of `specs`, which are all of the optimizer's.

    Args:
        asked: The `backend` argument. If it is "auto", `ortho` changes to Paddle's operators where need be.
        world: The ranks that the optimizer knows of, which must all call this. None while it is being built.
        started: Whether a step was taken. The ranks then no longer meet here, so none can change alone.
    """
    if asked != "triton" and not (asked == "auto" and device.is_cuda):
        return
    uses_kernels, problem = ortho.backend.name == "triton", ortho.backend.why_no_kernels
    if uses_kernels:
        with device.plain_arithmetic():
            problem = _problem_with(ortho.backend, specs, ortho.dtype)
    if asked == "triton":
        with (world or Transport()).together():
            if problem:
                raise refusal(device, f"{problem} Nothing was updated.")
        return
    if not started:
        theirs = _problem_of_any_rank(problem and f"On rank {dist.get_rank()}: {problem}", device, specs, world)
        problem = problem or theirs
    elif problem and uses_kernels and dist.get_world_size() > 1:
        raise _too_late(problem)
    if problem and uses_kernels:
        ortho.use(without_kernels(device, problem))


def _too_late(problem: str) -> Exception:
    return RuntimeError(
        f"{problem} The other ranks already use the Triton kernels, and all must use the same backend. "
        'Nothing was updated on this rank. Restart the job with backend="paddle".'
    )


def _problem_with(backend: Backend, specs: Sequence[ParamSpec], dtype: str) -> str | None:
    for spec in specs:
        weight_dtype = memory.dtype_name(spec.param.dtype)
        if spec.is_muon and not spec.param.stop_gradient and weight_dtype in _WEIGHT_DTYPES:
            slice_length = spec.state_slice.length if spec.state_slice else 0
            if problem := backend.problem_with(spec.layout, weight_dtype, dtype, slice_length):
                return problem
    return None


def _problem_of_any_rank(
    problem: str | None, device: Device, specs: Sequence[ParamSpec], world: Transport | None
) -> str | None:
    if world is not None and world.size == dist.get_world_size():
        return next(filter(None, world.share(problem)), None)
    if not dist.is_initialized():
        return problem
    # Under a plain `DataParallel` the optimizer knows of no other rank, and a collective could wait for ever. So the
    # first rank to vote decides. One with a problem votes as its optimizer is built, and the others at their first
    # step. The first backward pass lies between, and it cannot end on the card until every rank has reached it.
    ballot = f"{KEY}/{zlib.crc32(repr([spec.shape for spec in specs]).encode())}"
    if world is None:
        if problem:
            _vote(ballot, problem)
        return problem
    paddle.device.synchronize(device.place)
    _vote(ballot, problem or _NO_PROBLEM)
    if _outcome(ballot) != _NO_PROBLEM:
        return _outcome(ballot)
    if problem:
        raise _too_late(problem)
    return None


@functools.cache  # A call to the store can take 40 ms.
def _vote(ballot: str, choice: str) -> None:
    store = parallel.global_store()
    if store.add(f"{ballot}/votes", 1) == 1:
        store.set(f"{ballot}/outcome", choice)


@functools.cache
def _outcome(ballot: str) -> str:
    return parallel.global_store().get(f"{ballot}/outcome").decode()
