"""Muon: advance the momentum, orthogonalise it block by block, and step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backends.base import TINY, Array, BlockOperands, Coefficient, Operands
from ..layout import BlockView, Callback
from ..params.specs import ParamSpec
from .base import IDLE_NORM, Rule, Settings, Slot, Work


@dataclass(frozen=True)
class BlockRange:
    """Some consecutive blocks of one of a layout's views, in one segment."""

    segment: int
    view_number: int
    first: int
    view: BlockView


@dataclass
class Job:
    """Blocks of one shape that are orthogonalised together."""

    scale: float
    ranges: list[BlockRange] = field(default_factory=list)
    params: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The `ParamSpec.index` of each block's parameter."""


class MuonRule(Rule):
    blockwise = True

    def applies_to(self, spec: ParamSpec) -> bool:
        return spec.is_muon

    def slots(self, spec: ParamSpec) -> list[Slot]:
        return [Slot.like(spec, "moment1")]

    def cost(self, spec: ParamSpec) -> float:
        return sum(count * self.ortho.cost(*shape) for shape, count in spec.layout.unit_blocks().items())

    def update(self, work: Work) -> None:
        backend, layout = self.backend, work.spec.layout
        operands = [Operands(s.grad, s.weight, s.state["moment1"], rounded=s.rounded) for s in work.segments]

        def update_blocks(task: tuple[Job, Settings]) -> None:
            job, settings = task
            parts, split = [(operands[each.segment], each.view) for each in job.ranges], job.ranges[0].view.split
            total = work.peers.total if split else unshared
            update, hint, active = backend.directions(
                parts, settings.momentum, self.options.nesterov, settings.grad_scale
            )
            if layout.callback:
                fade, update = None, self._by_callback(update, parts[0], layout.callback)
            elif split:
                active = backend.per_block(np.ones(len(job.params))) if active is None else active
                fade = self._fade(backend.norms(update), active, total)
                update = work.peers.orthogonalize(update, split, fade)
            elif active is None:
                fade, update = None, self.ortho(update, hint)
            else:
                norms, hint = backend.measure(update, hint)
                fade = self._fade(norms, active, total)
                update = self.ortho(update, hint, fade)
            update = self.refine(update, job, work)
            if work.sample:
                work.sample.add_block_updates(job.params, update, job.scale)
            if work.spec.choice.hyperball:
                self._step_on_sphere(parts, update, settings.rate if fade is None else fade * settings.rate, total)
            elif self.options.weight_decay_mode == "cautious":
                update, weights = backend.cast(update, "float32") * job.scale, backend.weights(parts)
                backend.descend(parts, with_cautious_decay(self, update, weights, settings), 1.0, settings.rate)
            else:
                backend.descend(parts, update, settings.keep, settings.rate * job.scale)

        # Collectives must keep their order, and a user's callback must stay on the caller's thread.
        in_turn = bool(layout.callback) or any(view.split for view in layout.views)
        # Tensor-parallel peers must also cut the same jobs, whatever threads each of them has.
        elements = sum(segment.units for segment in work.segments) * layout.unit_size
        limit = backend.job_elements if in_turn else backend.job_size(elements)
        if limit not in work.cache:
            side = max(map(min, layout.unit_blocks()), default=0)
            work.cache[limit] = self._cut_jobs(work, min(limit, self.options.max_elements)), side
        jobs, side = work.cache[limit]
        backend.run(update_blocks, [(job, work.settings_of(job.params)) for job in jobs], in_turn=in_turn, side=side)

    def refine(self, update: Array, job: Job, work: Work) -> Array:
        """Where a variant changes the orthogonalised blocks."""
        return update

    def _fade(self, norms: Array, active: Array, total: Callable[[Array], Array]) -> Array:
        """1 for a block that has a gradient, however small. For another, its norm over `IDLE_NORM`, at most 1."""
        backend = self.backend
        norms = backend.at_most(norms, IDLE_NORM) * (1 / IDLE_NORM)
        return backend.at_most(total(norms * norms + backend.cast(active > 0, "float32")), 1.0) ** 0.5

    def _step_on_sphere(
        self, parts: Sequence[BlockOperands], update: Array, rate: Coefficient, total: Callable[[Array], Array]
    ) -> None:
        """Hyperball: W = R unit(W - rate R unit(U)), where R is the norm of W."""
        backend = self.backend
        weight, update = backend.weights(parts), backend.cast(update, "float32")

        def norm(x: Array) -> Array:
            return backend.at_least(total(backend.sum(backend.sum(x * x, (2,)), (1,))), TINY) ** 0.5

        radius = norm(weight)
        moved = weight - update * (radius * rate / norm(update))
        backend.descend(parts, moved * (radius / norm(moved)), 0.0, -1.0)

    def _by_callback(self, direction: Array, part: BlockOperands, callback: Callback) -> Array:
        """The user's `split_concat_func` cuts the weight, and calls back for each block.

        It cuts the gradient first, to show which blocks have none.
        """
        backend, (operands, view), active = self.backend, part, []

        def blocks_of(matrix: Any) -> Array:
            return backend.view(
                matrix.detach().contiguous().astype("float32").reshape([-1, *matrix.shape[-2:]]).clone()
            )

        def look_fn(matrix: Any) -> Any:
            active.append(backend.sum(abs(blocks_of(matrix)), (1, 2)))
            return matrix

        def ortho_fn(matrix: Any) -> Any:
            blocks = blocks_of(matrix)
            update = self.ortho(blocks, None, self._fade(backend.norms(blocks), active.pop(0), unshared))
            update = backend.cast(update, "float32") * self.options.shape_scale(*matrix.shape[-2:])
            return backend.tensor(update).reshape(matrix.shape)

        grad = backend.cast(operands.grad[view.offset : view.offset + view.size], "float32") * 1
        callback.function(backend.tensor(grad).reshape(list(callback.shape)), look_fn)
        update = callback.function(backend.tensor(direction).reshape(list(callback.shape)), ortho_fn)
        return backend.view(update.contiguous().astype("float32").reshape(list(direction.shape)))

    def _cut_jobs(self, work: Work, limit: int) -> list[Job]:
        """Each has at most `limit` elements, or else one block for each rank that shares its blocks."""
        layout, jobs = work.spec.layout, []
        filling: dict[object, Job] = {}
        for number, unit in enumerate(layout.views):
            blocks, rows, cols = unit.shape
            key = (rows, cols, unit.split)
            room = 1 if layout.callback else max(layout.degree if unit.split else 1, limit // (rows * cols))
            scale = 1.0 if layout.callback else self.options.shape_scale(*unit.block_shape(layout.degree))
            for position, segment in enumerate(work.segments):
                params = np.repeat([s.spec.index for s in segment.slices], [s.units * blocks for s in segment.slices])
                first = 0
                for view in unit.repeated(segment.units, layout.unit_size).chunks(room):
                    count = view.shape[0]
                    if key not in filling or len(filling[key].params) + count > room:
                        filling[key] = Job(scale)
                        jobs.append(filling[key])
                    filling[key].ranges.append(BlockRange(position, number, first, view))
                    filling[key].params = np.append(filling[key].params, params[first : first + count])
                    first += count
        return jobs

    def require_workable(self, spec: ParamSpec) -> None:
        layout = spec.layout
        if spec.choice.hyperball:
            require_visible_blocks(spec)
        if self.ortho.method == "mud" and spec.choice.mode == "full" and spec.split and len(spec.split.segments) > 1:
            rows, cols = layout.views[0].block_shape(layout.degree)
            if layout.views[0].split == ("cols" if rows > cols else "rows"):
                raise ValueError(
                    f'ns_method="mud" depends on the order of the shorter side of {spec.name}, which tensor '
                    "parallelism shuffles. Split the weight into its parts, or use another method."
                )


def require_visible_blocks(spec: ParamSpec) -> None:
    if spec.layout.callback:
        raise ValueError(
            f"{spec.name} has a split_concat_func, which hides its blocks from NorMuon and Hyperball. "
            "Declare its layout with QKVInfo, FFNInfo, MLAInfo or Blocks."
        )


def with_cautious_decay(rule: Rule, update: Array, weight: Array, settings: Settings) -> Array:
    """Adds the decay only where it pulls the same way as the update."""
    if isinstance(settings.decay, float) and not settings.decay:
        return update
    return update + weight * rule.backend.cast(update * weight >= 0, "float32") * settings.decay


def unshared(x: Array) -> Array:
    """The total over the ranks that hold a block, if this rank holds all of it."""
    return x
