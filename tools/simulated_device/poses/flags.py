"""The flags that only a GPU build has, after paddle/common/flags.cc."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from .asking import POSE, answer

GPU_FLAGS = {"FLAGS_gemm_use_half_precision_compute_type": False}


class _Flags:
    def _holder(self, name: str) -> Any:
        return GPU_FLAGS if POSE.kind == "cuda" and name in GPU_FLAGS else core.globals()

    def __contains__(self, name: str) -> bool:
        return name in self._holder(name)

    def __getitem__(self, name: str) -> Any:
        return self._holder(name)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._holder(name)[name] = value


def install() -> None:
    answer(core, "globals", _Flags)
