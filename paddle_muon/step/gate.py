"""Between reduction and update: do all ranks agree to step, and how are the gradients clipped?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer import (
    HybridParallelClipGrad,
)

from .. import internals
from ..backends.base import Backend
from ..params.entries import Entry
from .pieces import Piece
from .placement import Gradients, Placement

_KNOWN_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue)
_SHRINK = 2.0**-80  # Brings the square of any finite fp32 number, and a long sum of them, into range.


@dataclass
class Clipping:
    """Turns collected gradients into the ones to step with. The caller's tensors are left as they are."""

    scales: dict[Entry, Tensor] = field(default_factory=dict)
    bounds: dict[Entry, tuple[float, float]] = field(default_factory=dict)

    def gradient(self, piece: Piece, grads: Gradients) -> Tensor:
        """Still to be multiplied by the parameter's scale."""
        grad = piece.of(grads[piece.entry])
        bounds = self.bounds.get(piece.entry)
        return grad.astype("float32").clip(*bounds) if bounds else grad


def plain_clip(clip: Any) -> Any:
    """Fleet wraps the clip to sum it over ranks. The gate does that itself, in its one collective."""
    while isinstance(clip, HybridParallelClipGrad):
        clip = clip._clip
    return clip


def is_custom(clip: Any) -> bool:
    known = (type(clip)._dygraph_clip is kind._dygraph_clip for kind in _KNOWN_CLIPS if isinstance(clip, kind))
    return clip is not None and not any(known)


def _needs_clip(entry: Entry) -> bool:
    return getattr(entry.param, "need_clip", True)


class Gate:
    """Examines one step's gradients. `grads` is replaced if a custom clip returns new ones."""

    def __init__(
        self, backend: Backend, placement: Placement, pieces: Sequence[Piece], grads: Gradients, clip: Any
    ) -> None:
        self._backend = backend
        self._placement = placement
        self._pieces = [piece for piece in pieces if piece.entry in grads]
        self._clip = plain_clip(clip)
        self._custom = is_custom(self._clip)
        self._by_global_norm = isinstance(self._clip, nn.ClipGradByGlobalNorm) and not self._custom
        self.norm: Tensor | None = None
        self.grads = grads

    def verdict(self, check: bool, overflow: Any) -> str:
        """ "step", "overflow" (some rank's scaler found one) or "nonfinite". The same on every rank."""
        must_read = check or overflow is not None
        if not (must_read or self._by_global_norm):
            return "step"
        sums = self._sums(check, overflow, 1.0)
        if self._by_global_norm:
            self.norm = internals.span(sums, 0, 1).sqrt()
        if not must_read:
            return "step"
        clipped, others, overflows = sums.tolist()  # The step's one wait for the device.
        if overflows:
            return "overflow"
        if check and not math.isfinite(clipped + others):
            # Huge gradients overflow their squares too. Tell them from real infinities.
            sums = self._sums(check, None, _SHRINK)
            if not math.isfinite(sum(sums.tolist())):
                return "nonfinite"
            if not math.isfinite(clipped):
                self.norm = internals.span(sums, 0, 1).sqrt() * (1 / _SHRINK)
        return "step"

    def _squares(self, pieces: Sequence[Piece], shrink: float = 1.0) -> Tensor:
        grads = (piece.of(self.grads[piece.entry]) for piece in pieces)
        return self._backend.squared_norm(grad if shrink == 1 else internals.fp32(grad) * shrink for grad in grads)

    def _sums(self, check: bool, overflow: Any, shrink: float) -> Tensor:
        """Over all ranks: squares that count towards the global norm, other squares, and scalers' overflows."""
        terms: dict[tuple[int, float], list[Piece]] = {}
        for piece in self._pieces:
            entry = piece.entry
            counts = self._by_global_norm and _needs_clip(entry) and self._placement.is_first_copy(entry)
            if counts or check:
                key = (0 if counts else 1, self._placement.mean(entry) ** 2)
                terms.setdefault(key, []).append(piece)
        sums = [paddle.zeros([1], "float32")] * 3
        for (index, weight), pieces in terms.items():
            sums[index] = sums[index] + self._squares(pieces, shrink) * weight
        if isinstance(overflow, Tensor):  # The scaler made it on what was then the default device.
            overflow = internals.fp32(internals.moved(overflow, sums[2].place)).reshape([1])
        if overflow is not None:
            sums[2] = sums[2] + overflow
        vector = paddle.concat(sums)
        self._placement.topology.world.all_reduce(vector).wait()
        return vector

    def nonfinite_names(self) -> list[str]:
        """The parameters whose pieces on this rank have an infinity or a NaN."""
        bad = (p.entry.name for p in self._pieces if not math.isfinite(self._squares([p], _SHRINK).item()))
        return list(dict.fromkeys(bad))

    def clipping(self) -> Clipping:
        clip, mean = self._clip, self._placement.mean
        clipping = Clipping()
        clipped = [entry for entry in self.grads if _needs_clip(entry)]
        factors: dict[Entry, Tensor] = {}
        if self._custom:
            pairs = clip([(entry.param, grad.reshape(entry.param.shape)) for entry, grad in self.grads.items()])
            new = {id(param): grad for param, grad in pairs if grad is not None}
            self.grads = {e: internals.flat(new[id(e.param)]) for e in self.grads if id(e.param) in new}
        elif self._by_global_norm:
            factors = dict.fromkeys(clipped, self._factor(self.norm))
        elif isinstance(clip, nn.ClipGradByNorm):
            squares: dict[Entry, Tensor] = {}
            for piece in self._pieces:
                squares[piece.entry] = self._squares([piece]) + squares.get(piece.entry, 0.0)
            totals = self._placement.totals(clipped, squares, 1, "float32")
            factors = {entry: self._factor(totals[entry].sqrt() * mean(entry)) for entry in squares if entry in totals}
        elif isinstance(clip, nn.ClipGradByValue):
            clipping.bounds = {entry: (clip.min / mean(entry), clip.max / mean(entry)) for entry in clipped}
        # Pieces are updated together only if they have the very same scale tensor, so make each once.
        made: dict[tuple[int, float], Tensor] = {}
        for entry in self.grads:
            factor = factors.get(entry)
            if factor is not None or mean(entry) != 1:
                key = (id(factor), mean(entry))
                if key not in made:
                    made[key] = (paddle.ones([1], "float32") if factor is None else factor) * mean(entry)
                clipping.scales[entry] = made[key]
        return clipping

    def _factor(self, norm: Tensor) -> Tensor:
        limit = paddle.full([1], self._clip.clip_norm, "float32")
        return limit / paddle.maximum(norm, limit) if math.isfinite(self._clip.clip_norm) else paddle.ones_like(limit)
