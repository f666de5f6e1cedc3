"""What an adapter gives the kernels, and what they cost. Nothing here imports Triton or a framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..base import Array, Rates

RATES = Rates(symmetric=0.55)
"""On an H200 in fp16, beside cuBLAS: 0.48 to 0.58 at a side of 4,096, and 0.5 to 0.9 at 512 to 1,024."""


class Framework(Protocol):
    """Its arrays also have `shape`, `dtype`, `data_ptr()`, `element_size()` and `contiguous()`, as PyTorch's do."""

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        """Memory on the current device, which is not reused before work on the current stream is done."""

    def integers(self, values: np.ndarray) -> Array:
        """An int64 vector on the current device."""

    def dtype(self, x: Array) -> str:
        """A name such as "float16"."""

    def device(self) -> int:
        """The index of the current CUDA device."""

    def capability(self, device: int) -> tuple[int, int]: ...

    def stream(self, device: int) -> int:
        """The current `cudaStream_t`."""

    def synchronize(self) -> None: ...
