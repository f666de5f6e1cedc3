"""Has every rank use the Triton kernels, or none. Otherwise they would choose different owners, and replicas drift."""

from __future__ import annotations

from collections.abc import Sequence

import paddle.distributed as dist

from .. import internals
from ..backends.base import Backend
from ..backends.select import refusal, without_kernels
from ..device import Device
from ..ortho.methods import Orthogonalizer
from ..params.specs import ParamSpec
from .transport import Transport

KEY = "paddle_muon/kernels"
_WEIGHT_DTYPES = ("float32", "float16", "bfloat16")


def settle_backend(
    ortho: Orthogonalizer, asked: str, device: Device, specs: Sequence[ParamSpec], world: Transport, *, started: bool
) -> None:
    """Tries the kernels on any new block shape of `specs`. Every rank of `world` must call it.

    Args:
        asked: The `backend` argument. If it is "auto", `ortho` changes to Paddle's operators where need be.
        started: Whether a step was taken. The ranks then no longer meet here, so none can change alone.
    """
    if asked != "triton" and not (asked == "auto" and device.is_cuda):
        return
    uses_kernels = ortho.backend.name == "triton"
    with device.plain_arithmetic():
        problem = _problem_with(ortho.backend, specs, ortho.dtype) if uses_kernels else ortho.backend.why_no_kernels
    if asked == "triton" or (started and uses_kernels and dist.get_world_size() > 1):
        with world.together():
            if problem:
                raise refusal(device, f"{problem} Nothing was updated.")
        return
    if not started:
        labelled = problem and f"On rank {dist.get_rank()}: {problem}"
        problems = world.share(_through_the_store(labelled))
        problem = problem or next(filter(None, problems), None)
    if problem and uses_kernels:
        ortho.use(without_kernels(device, problem))


def _problem_with(backend: Backend, specs: Sequence[ParamSpec], dtype: str) -> str | None:
    for spec in specs:
        weight_dtype = internals.dtype_name(spec.param.dtype)
        if spec.is_muon and not spec.param.stop_gradient and weight_dtype in _WEIGHT_DTYPES:  # noqa: SIM102
            if problem := backend.problem_with(spec.layout, weight_dtype, dtype):
                return problem
    return None


def _through_the_store(problem: str | None) -> str | None:
    """This rank's problem, or else one that any rank has reported so far.

    Under a plain `DataParallel` the optimizer knows of no other rank, and a collective could wait for ever. But each
    rank reports as its optimizer is built, and the first backward pass comes between that and the first step.
    """
    if dist.get_world_size() == 1 or not dist.is_initialized():
        return problem
    store = internals.global_store()
    if problem:
        store.set(f"{KEY}/problem", problem)
    reports = store.add(f"{KEY}/count", int(bool(problem)))
    if problem or not reports:
        return problem
    return store.get(f"{KEY}/problem").decode()
