"""Picks a backend by name."""

from __future__ import annotations

import paddle

from ..device import Device
from ..validation import require_choice
from .base import Backend
from .blas import BlasBackend
from .paddle_ops import PaddleBackend

BACKENDS = ("paddle", "blas", "triton")


def make_backend(name: str, device: Device) -> Backend:
    require_choice("backend", name, ("auto", *BACKENDS))
    with device.plain_arithmetic():
        return _make(name, device.is_cpu)


def _make(name: str, on_cpu: bool) -> Backend:
    if name == "triton":
        from .triton.backend import TritonBackend  # Triton is optional, and slow to import.

        return TritonBackend()
    if name == "blas" and not on_cpu:
        raise ValueError('backend="blas" works on CPU tensors only. Leave it out, or use backend="paddle".')
    if on_cpu and name != "paddle":
        return BlasBackend()
    if not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]:
        raise ValueError('backend="paddle" cuts weights with strided views. Leave FLAGS_use_stride_kernel on.')
    return PaddleBackend()
