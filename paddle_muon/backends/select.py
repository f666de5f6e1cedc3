"""Picks a backend by name. On an NVIDIA card, "auto" takes the Triton kernels if they work there."""

from __future__ import annotations

import functools

import paddle

from ..core.device import Device
from ..core.notices import logger
from ..core.validation import require_choice
from .base import Backend
from .blas import BlasBackend
from .paddle_ops import PaddleBackend
from .triton import trial

BACKENDS = ("paddle", "blas", "triton")


def make_backend(name: str, device: Device) -> Backend:
    require_choice("backend", name, ("auto", *BACKENDS))
    if name == "blas" and not device.is_cpu:
        raise ValueError('backend="blas" works on CPU tensors only. Leave it out, or use backend="paddle".')
    if name in ("auto", "blas") and device.is_cpu:
        return BlasBackend()
    if not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]:
        raise ValueError("Muon cuts weights with strided views. Leave FLAGS_use_stride_kernel on.")
    with device.plain_arithmetic():
        if name == "triton":
            return _kernels_or_error(device)
        if name == "auto" and device.is_cuda:
            return _kernels_or_operators(device)
        return PaddleBackend()


def _kernels_or_error(device: Device) -> Backend:
    if problem := trial.problem(device, retry=True):
        raise refusal(device, problem)
    return _kernels(device)


def _kernels_or_operators(device: Device) -> Backend:
    if problem := trial.problem(device):
        return without_kernels(device, problem)
    try:
        return _kernels(device)
    except Exception as error:  # What has changed since the trial, such as the C compiler that Triton needs.
        return without_kernels(device, trial.describe(error))


@functools.cache
def _kernels(device: Device) -> Backend:
    """One for each device, since it remembers what it has tuned and compared."""
    from .triton.backend import TritonBackend  # A broken Triton may crash on import, so its trial comes first.

    return TritonBackend()


def refusal(device: Device, problem: str) -> Exception:
    """For a user who asked for the kernels."""
    kind = ImportError if problem == trial.NOT_INSTALLED else RuntimeError
    return kind(f'backend="triton" cannot run on {device.name}. {problem} Or use backend="paddle".')


def without_kernels(device: Device, problem: str) -> Backend:
    """For a user who did not."""
    _announce(problem)
    with device.plain_arithmetic():
        backend = PaddleBackend()
    backend.why_no_kernels = problem
    return backend


@functools.cache
def _announce(problem: str) -> None:
    logger().warning(
        'Muon uses Paddle\'s operators, not its faster Triton kernels. %s backend="paddle" silences this.', problem
    )
