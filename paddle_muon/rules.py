"""The Muon and AdamW updates, written in a backend's primitives. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from .backends.base import TINY, AdamCoefficients, Array, Backend, Operands, Part
from .layout import Callback, Side
from .options import Options
from .ortho import Orthogonalizer


@dataclass(frozen=True)
class Settings:
    """What one step does to some pieces. Pieces with equal settings are updated together."""

    lr: float
    decay: float
    momentum: float = 0.0
    hyperball: bool = False
    powers: tuple[float, float] = (0.0, 0.0)
    """AdamW's beta1 and beta2, to the power of the step's number."""

    @property
    def keep(self) -> float:
        return 1 - self.lr * self.decay


class Peers(Protocol):
    """The tensor-parallel ranks that hold the rest of a block."""

    @property
    def degree(self) -> int: ...

    def orthogonalize(self, x: Array, split: Side) -> Array: ...

    def total(self, x: Array) -> Array: ...


class Rules:
    def __init__(self, options: Options, ortho: Orthogonalizer) -> None:
        self.options = options
        self.ortho = ortho
        self.backend: Backend = ortho.backend

    def muon(
        self,
        parts: Sequence[Part],
        neurons: Sequence[Array],
        settings: Settings,
        grad_scale: Any,
        peers: Peers,
    ) -> None:
        """Updates blocks of one shape. `neurons` has NorMuon's state for each part, or is empty."""
        stack = parts[0][1]
        u, norms = self.backend.directions(parts, settings.momentum, self.options.nesterov, grad_scale)
        update = peers.orthogonalize(u, stack.split) if stack.split else self.ortho(u, norms)
        del u
        if neurons:
            update = self._normuon(self.backend.cast(update, "float32"), neurons, stack.split, peers)
        scale = self.options.shape_scale(*stack.block_shape(peers.degree))
        self._descend(parts, update, scale, settings, peers.total if stack.split else _alone)

    def muon_by_callback(self, part: Part, callback: Callback, settings: Settings, grad_scale: Any) -> None:
        backend = self.backend

        def ortho_fn(matrix: Any) -> Any:
            rows, cols = matrix.shape[-2:]
            blocks = backend.view(matrix.detach().contiguous().astype("float32").reshape([-1, rows, cols]).clone())
            update = backend.cast(self.ortho(blocks), "float32") * self.options.shape_scale(rows, cols)
            return backend.tensor(update).reshape(matrix.shape)

        u, _ = backend.directions([part], settings.momentum, self.options.nesterov, grad_scale)
        update = callback.function(backend.tensor(u).reshape(list(callback.shape)), ortho_fn)
        update = backend.view(update.contiguous().astype("float32").reshape(list(u.shape)))
        self._descend([part], update, 1.0, settings, _alone)

    def _descend(
        self,
        parts: Sequence[Part],
        update: Array,
        scale: float,
        settings: Settings,
        total: Callable[[Array], Array],
    ) -> None:
        backend = self.backend
        if settings.hyperball:
            weight, update = backend.weights(parts), backend.cast(update, "float32")

            def norm(x: Array) -> Array:
                return backend.at_least(total(backend.sum(backend.sum(x * x, (2,)), (1,))), TINY) ** 0.5

            radius = norm(weight)
            moved = weight - update * (radius * settings.lr / norm(update))
            backend.descend(parts, moved * (radius / norm(moved)), 0.0, -1.0)
        elif self._cautious(settings):
            update = self._with_cautious_decay(
                backend.cast(update, "float32") * scale, backend.weights(parts), settings
            )
            backend.descend(parts, update, 1.0, settings.lr)
        else:
            backend.descend(parts, update, settings.keep, settings.lr * scale)

    def _normuon(self, update: Array, neurons: Sequence[Array], split: Side | None, peers: Peers) -> Array:
        """Evens out the output neurons, which are columns, and keeps each block's norm."""
        backend, beta = self.backend, self.options.normuon_beta or 0.0
        squares = backend.sum(update * update, (1,))
        rows = update.shape[1]
        if split == "rows":
            squares, rows = peers.total(squares), rows * peers.degree
        average, start = squares * ((1 - beta) / rows), 0
        for state in neurons:
            stop = start + state.shape[0]
            state[...] = average[start:stop] = average[start:stop] + state * beta
            start = stop
        gain = (average**0.5 + 1e-8) ** -1.0
        total = peers.total if split == "cols" else _alone
        before, after = (total(backend.sum(x, (2,))) for x in (squares, squares * gain * gain))
        return update * (gain * (before / backend.at_least(after, TINY)) ** 0.5)

    def _cautious(self, settings: Settings) -> bool:
        return self.options.weight_decay_mode == "cautious" and settings.decay > 0 and not settings.hyperball

    def _with_cautious_decay(self, update: Array, weight: Array, settings: Settings) -> Array:
        return update + weight * self.backend.cast(update * weight >= 0, "float32") * settings.decay

    def adamw(self, operands: Operands, settings: Settings, grad_scale: Any) -> None:
        if self._cautious(settings):
            update = self._adam_direction(operands, settings, grad_scale)
            update = self._with_cautious_decay(update, operands.weight, settings)
            operands.weight[...] = operands.weight - update * settings.lr
        else:
            self.backend.adamw(operands, self._coefficients(settings), settings.keep, settings.lr, grad_scale)

    def preview_adamw(self, operands: Operands, settings: Settings, grad_scale: Any) -> list[Array]:
        """W.W, W.U and U.U for the Adam direction U that this step will take. Changes nothing."""
        copies = replace(operands, moment1=operands.moment1 * 1, moment2=operands.moment2 * 1)  # type: ignore[operator]
        w, u = operands.weight, self._adam_direction(copies, settings, grad_scale)
        return [self.backend.sum(self.backend.cast(x, "float64"), (0,)) for x in (w * w, w * u, u * u)]

    def _adam_direction(self, operands: Operands, settings: Settings, grad_scale: Any) -> Array:
        """Advances the moments. A step of rate -1 from zero leaves the direction itself in the weight."""
        direction = operands.weight * 0
        self.backend.adamw(replace(operands, weight=direction), self._coefficients(settings), 1.0, -1.0, grad_scale)
        return direction

    def _coefficients(self, settings: Settings) -> AdamCoefficients:
        options = self.options
        return AdamCoefficients(options.adam_beta1, options.adam_beta2, options.adam_epsilon, *settings.powers)


def hyperball_as_adamw(settings: Settings, ww: float, wu: float, uu: float) -> Settings:
    """Hyperball's W = R unit(W - lr R unit(U)) is a plain step, with a rate and decay made from three sums."""
    rate = settings.lr * math.sqrt(ww / uu) if uu else 0.0
    if rate == 0:
        return replace(settings, lr=0.0, decay=0.0)
    keep = math.sqrt(ww / max(ww - 2 * rate * wu + rate * rate * uu, TINY))
    return replace(settings, lr=keep * rate, decay=(1 - keep) / (keep * rate))


def _alone(x: Array) -> Array:
    return x
