"""Muon: advance the momentum, orthogonalise it block by block, and step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backends.base import TINY, Array, BlockOperands, Coefficient, Operands
from ..core.layout import BlockView, Callback
from ..params.specs import ParamSpec
from . import sizing
from .base import Rule, Settings, Slot, Work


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


def unshared(x: Array) -> Array:
    """The total over the ranks that hold a block, if this rank holds all of it."""
    return x


class MuonRule(Rule):
    blockwise = True

    def applies_to(self, spec: ParamSpec) -> bool:
        return spec.is_muon

    def slots(self, spec: ParamSpec) -> list[Slot]:
        return [Slot.like(spec, "moment1"), *(sizing.slots(spec) if spec.choice.sized else ())]

    def cost(self, spec: ParamSpec) -> float:
        return sum(count * self.ortho.cost(*shape) for shape, count in spec.layout.unit_blocks().items())

    def update(self, work: Work) -> None:
        backend, layout = self.ortho.backend, work.spec.layout
        operands = [Operands(s.grad, s.weight, s.state["moment1"], rounded=s.rounded) for s in work.segments]
        # Collectives must keep their order, and a user's callback must stay on the caller's thread.
        in_turn = bool(layout.callback) or any(view.split for view in layout.views)
        # Tensor-parallel peers must also cut the same jobs, whatever threads each of them has.
        elements = sum(segment.units for segment in work.segments) * layout.unit_size
        limit = backend.job_elements if in_turn else backend.job_size(elements, layout.least_aspect)
        if limit not in work.cache:
            side = max(map(min, layout.unit_blocks()), default=0)
            work.cache[limit] = self.jobs(work, min(limit, self.options.max_elements)), side
        jobs, side = work.cache[limit]
        tasks = [(job, work.settings_of(job.params)) for job in jobs]
        backend.run(lambda task: self._update_blocks(work, operands, *task), tasks, in_turn=in_turn, side=side)

    def _update_blocks(self, work: Work, operands: list[Operands], job: Job, settings: Settings) -> None:
        backend, callback = self.ortho.backend, work.spec.layout.callback
        parts = [(operands[blocks.segment], blocks.view) for blocks in job.ranges]
        x, hint, active = backend.directions(parts, settings.momentum, self.options.nesterov, settings.grad_scale)
        split, sized, scale = job.ranges[0].view.split, work.spec.choice.sized, job.scale
        if sized and not callback:
            norms = backend.norms_after_directions(parts, x, hint, active)
            if split:
                both = work.peers.whole_norms(backend.joined(norms))
                norms = both[: len(job.params)], both[len(job.params) :]
            scale = self.sizes(job, work, settings, *norms) * scale
        if callback:
            (whole, view), blocks = parts[0], job.ranges[0]
            grad = whole.grad[view.offset : view.offset + view.size]
            x = self.by_callback(x, grad, work, settings, work.segments[blocks.segment].state, blocks.first)
        elif split:
            active = backend.per_block(np.ones(len(job.params))) if active is None else active
            x, gains = work.peers.orthogonalize(x, active, split, sized)
            scale = scale * gains
        elif sized:
            x, gains = self.ortho.with_gains(x, hint, None if active is None else self.mask(active))
            scale = scale * gains
        else:
            x = self.ortho(x, hint, None if active is None else self.mask(active))
        x = self.refine(x, job, work)
        if work.sample:
            work.sample.add_block_updates(job.params, x, scale)
        if work.spec.choice.hyperball:
            weights, x = backend.weights(parts), backend.cast(x, "float32")
            if callback:
                x = self.slices_on_spheres(weights, x, settings.rate, callback)
            else:
                measure = functools.partial(self._norms, total=work.peers.total if split else unshared)
                x = self.on_sphere(weights, x, settings.rate, measure)
        self.descend(parts, x, scale, settings, work.spec.choice.hyperball)

    def sizes(self, job: Job, work: Work, settings: Settings, direction: Array, gradient: Array) -> Array:
        """Advances the averages of the job's blocks by these norms, and returns the size of AdamW's steps."""
        state = [
            sizing.Averages.of(work.segments[part.segment].state, part.view_number, part.first, part.view.shape[0])
            for part in job.ranges
        ]
        return sizing.advance(self.ortho.backend, state, direction, gradient, settings, self.options.nesterov)

    def descend(
        self, parts: Sequence[BlockOperands], update: Array, scale: Coefficient, settings: Settings, hyperball: bool
    ) -> None:
        """Steps the weights. Under Hyperball, `update` holds the new ones."""
        backend = self.ortho.backend
        if hyperball:
            backend.descend(parts, update, 0.0, -1.0)
        elif self.options.weight_decay_mode == "cautious":
            scaled = backend.cast(update, "float32") * scale
            decayed = with_cautious_decay(self, scaled, backend.weights(parts), settings)
            backend.descend(parts, decayed, 1.0, settings.rate)
        else:
            backend.descend(parts, update, settings.keep, settings.rate * scale)

    def refine(self, update: Array, job: Job, work: Work) -> Array:
        """Where a variant changes the orthogonalised blocks."""
        return update

    def mask(self, active: Array) -> Array:
        """0 for a block whose gradient is all zero. Its momentum, normalised, would move it at full speed for ever."""
        return self.ortho.backend.cast(active > 0, "float32")

    def on_sphere(self, weight: Array, update: Array, rate: Coefficient, norms: Callable[[Array], Array]) -> Array:
        """Hyperball's new weights: R unit(W - rate R unit(U)), where R is the norm of W."""
        radius = norms(weight)
        moved = weight - update * (radius * rate / norms(update))
        return moved * (radius / norms(moved))

    def _norms(self, x: Array, total: Callable[[Array], Array] = unshared) -> Array:
        backend = self.ortho.backend
        squares = backend.sum(backend.sum(x * x, (2,)), (1,))
        return backend.at_least(total(squares), TINY) ** 0.5

    def _sliced(self, callback: Callback, x: Array, change: Callable[[Array], Array]) -> Array:
        """The user's `split_concat_func` cuts `x`, has `change` work on each slice's blocks, and joins the results."""
        backend = self.ortho.backend

        def on_slice(matrix: Any) -> Any:
            blocks = matrix.detach().contiguous().astype("float32").reshape([-1, *matrix.shape[-2:]]).clone()
            return backend.tensor(change(backend.view(blocks))).reshape(matrix.shape)

        joined = callback.function(backend.tensor(x).reshape(list(callback.shape)), on_slice)
        return backend.view(joined.contiguous().astype("float32").reshape(list(x.shape)))

    def _slices(self, callback: Callback, x: Array) -> list[Array]:
        found: list[Array] = []

        def keep(blocks: Array) -> Array:
            found.append(blocks)
            return blocks * 1

        self._sliced(callback, x * 1, keep)
        return found

    def by_callback(
        self, direction: Array, grad: Array, work: Work, settings: Settings, state: dict[str, Array], number: int
    ) -> Array:
        """The scaled update of the `number`-th tensor in `state`. The gradient is cut first, to measure its blocks."""
        backend, callback, sized = self.ortho.backend, work.spec.layout.callback, work.spec.choice.sized
        assert callback is not None
        slices = self._slices(callback, backend.cast(grad, "float32"))
        active = [backend.sum(abs(blocks), (1, 2)) for blocks in slices]
        norms = [backend.safe_norms(blocks) for blocks in slices if sized]
        first = number * len(callback.blocks)
        del slices

        def orthogonalized(blocks: Array) -> Array:
            nonlocal first
            (count, rows, cols), mask = blocks.shape, self.mask(active.pop(0))
            scale = self.options.shape_scale(rows, cols, sized)
            if not sized:
                return backend.cast(self.ortho(blocks, None, mask), "float32") * scale
            averages, first = [sizing.Averages.of(state, 0, first, count)], first + count
            size = sizing.advance(
                backend, averages, backend.safe_norms(blocks), norms.pop(0), settings, self.options.nesterov
            )
            update, gains = self.ortho.with_gains(blocks, None, mask)
            return backend.cast(update, "float32") * (size * gains * scale)

        return self._sliced(callback, direction, orthogonalized)

    def slices_on_spheres(self, weight: Array, update: Array, rate: float, callback: Callback) -> Array:
        before = self._slices(callback, weight)
        return self._sliced(callback, update, lambda u: self.on_sphere(before.pop(0), u, rate, self._norms))

    def jobs(self, work: Work, limit: int) -> list[Job]:
        """Each has at most `limit` elements, or else one block for each rank that shares its blocks."""
        layout, jobs = work.spec.layout, []
        filling: dict[object, Job] = {}
        for number, unit in enumerate(layout.views):
            blocks, rows, cols = unit.shape
            key = (rows, cols, unit.split)
            room = 1 if layout.callback else max(layout.degree if unit.split else 1, limit // (rows * cols))
            fan_in, fan_out = unit.block_shape(layout.degree)
            scale = 1.0 if layout.callback else self.options.shape_scale(fan_in, fan_out, work.spec.choice.sized)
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
        if self.ortho.method == "mud" and spec.choice.mode == "full" and spec.split and len(spec.split.segments) > 1:
            rows, cols = layout.views[0].block_shape(layout.degree)
            if layout.views[0].split == ("cols" if rows > cols else "rows"):
                raise ValueError(
                    f'ns_method="mud" depends on the order of the shorter side of {spec.name}, which tensor '
                    "parallelism shuffles. Split the weight into its parts, or use another method."
                )


def with_cautious_decay(rule: Rule, update: Array, weight: Array, settings: Settings) -> Array:
    """Adds the decay only where it pulls the same way as the update."""
    if isinstance(settings.decay, float) and not settings.decay:
        return update
    return update + weight * rule.ortho.backend.cast(update * weight >= 0, "float32") * settings.decay
