"""Takes normalised directions from the ranks' flat slices to the ranks that orthogonalise them, and back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory
from ..backends.paddle_ops import write_blocks
from ..params.specs import ParamSpec
from ..rules.base import Segment, Slot, Work
from ..rules.muon import BlockRange, Job, MuonRule
from .block_plan import Bundle, deal_blocks, edges, holders
from .reshard import Piece, Reshard
from .transport import Transport


@dataclass
class Directions:
    """This rank's slices of some like parameters, end to end. The exchange turns them into scaled updates."""

    rule: MuonRule
    work: Work
    specs: list[ParamSpec]
    values: Tensor
    """Each block is divided by its whole norm, so that the products' dtype can carry it."""
    norms: Tensor | None
    """For `MuonRule.sizes`, as [2, parameters * blocks]."""
    slots: list[Slot]
    averages: dict[str, Tensor]
    """The state that belongs to whole columns or blocks. It is tiny, so it travels too."""


class _Wanted(NamedTuple):
    """Part of a flattened tensor, of which this rank's slice starts at `start` of the vector `piece.key`."""

    piece: Piece
    start: int
    length: int


class _Route:
    """A `Reshard` that lays what each rank wants end to end."""

    def __init__(self, transport: Transport, wanted: Sequence[Sequence[_Wanted]]) -> None:
        me = transport.rank
        stored: list[list[Piece]] = [[] for _ in wanted]
        computed: list[list[Piece]] = [[] for _ in wanted]
        longest = 0
        for worker, items in enumerate(wanted):
            position, sent = 0, np.zeros(transport.size, int)
            for piece, start, length in items:
                ranks, cuts = holders(piece, length), edges(piece, length)
                sent[ranks.start : ranks.stop] += np.diff(cuts)
                for sender in ranks if worker == me else [me] * (me in ranks):
                    first, last = cuts[sender - ranks.start :][:2].tolist()
                    sizes = [last - first] * (first < last)
                    if sender == me:
                        boxes = piece._replace(offset=piece.offset + start - me * length).elements(first, last)
                        stored[worker] += boxes
                        sizes = [box.size for box in boxes]
                    for size in sizes if worker == me else ():
                        computed[sender].append(Piece.of(None, [size], position + first))
                        first += size
                position += piece.size
            sent[worker] = 0
            longest = max(longest, int(sent.max()))
        self.size = sum(item.piece.size for item in wanted[me])
        self.reshard = Reshard(transport, stored, computed, longest, unequal=transport.takes_unequal_parts)


@dataclass
class _Task:
    """A job of this rank's, in a round's vector."""

    source: int
    """The number of some `Directions` that have its rule."""
    job: Job
    averages: list[dict[str, tuple[int, int]]]
    """For each of the job's ranges, where its state starts and stops."""
    blocks: list[np.ndarray]
    """Their places among all the norms."""
    index: Tensor | None = None


class BlockExchange:
    """A plan, made once. Every rank of the group has the same one, but for which parts are its own."""

    def __init__(self, transport: Transport, sources: Sequence[Directions]) -> None:
        self._ortho, options = sources[0].rule.ortho, sources[0].rule.options
        rows = [(number, row, spec) for number, each in enumerate(sources) for row, spec in enumerate(each.specs)]
        layouts, lengths = [spec.layout for *_, spec in rows], [spec.unit_size for *_, spec in rows]
        rounds = deal_blocks(layouts, lengths, transport.size, self._ortho.cost, options.max_elements)

        def direction(bundle: Bundle) -> _Wanted:
            number, row, spec = rows[bundle.tensor]
            return _Wanted(bundle.piece._replace(key=number), row * spec.unit_size, spec.unit_size)

        def averages(bundle: Bundle) -> dict[str, _Wanted]:
            number, row, _ = rows[bundle.tensor]
            found = {}
            for slot in (slot for slot in sources[number].slots if slot.view == bundle.view_number):
                width = int(np.prod(slot.shape[2:]))
                piece = Piece.of((number, slot.name), [bundle.view.shape[0] * width], bundle.first * width)
                found[slot.name] = _Wanted(piece, row * slot.unit_size, slot.unit_size)
            return found

        self._routes = [_Route(transport, [list(map(direction, own)) for own in each]) for each in rounds]
        by_rank = [[bundle for each in rounds for bundle in each[rank]] for rank in range(transport.size)]
        self._averages = _Route(
            transport, [[x for bundle in own for x in averages(bundle).values()] for own in by_rank]
        )
        self._has_averages = any(each.slots for each in sources)

        blocks = [spec.layout.units * spec.layout.unit_blocks().total() * spec.choice.sized for *_, spec in rows]
        norms_before = np.cumsum([0, *blocks])
        self._tasks: list[list[_Task]] = []
        state_start = 0
        for each in rounds:
            tasks: dict[Hashable, _Task] = {}
            offset = 0
            for bundle in each[transport.rank]:
                (number, _, spec), view = rows[bundle.tensor], bundle.packed(offset)
                shape, sized = view.block_shape(spec.layout.degree), spec.choice.sized
                new = _Task(number, Job(options.shape_scale(*shape, sized)), [], [])
                task = tasks.setdefault((shape, view.split, sized, sources[number].rule), new)
                task.job.ranges.append(BlockRange(len(task.job.ranges), bundle.view_number, 0, view))
                task.job.params = np.append(task.job.params, [spec.index] * view.shape[0])
                task.blocks.append(norms_before[bundle.tensor] + _numbers(spec, bundle))
                task.averages.append({})
                for name, wanted in averages(bundle).items():
                    task.averages[-1][name] = state_start, state_start + wanted.piece.size
                    state_start += wanted.piece.size
                offset += view.size
            self._tasks.append(list(tasks.values()))

    def run(self, sources: Sequence[Directions]) -> None:
        """Each round's blocks travel while those of the round before are multiplied."""
        dtype, slices = self._ortho.input_dtype, {number: each.values for number, each in enumerate(sources)}
        stored = {(number, name): x for number, each in enumerate(sources) for name, x in each.averages.items()}
        averages = paddle.empty([max(self._averages.size, 1)], "float32")
        if self._has_averages:
            self._averages.reshard.gather(stored, {None: averages}, "float32")
        sized = [each.norms for each in sources if each.norms is not None]
        norms = paddle.concat(sized, 1) if sized else None

        def fetch(route: _Route) -> tuple[Tensor, Callable[[], None]]:
            whole = paddle.empty([max(route.size, 1)], dtype)
            return whole, route.reshard.start_gather(slices, {None: whole}, dtype)

        coming, leaving = [fetch(self._routes[0])], []
        for number, (route, tasks) in enumerate(zip(self._routes, self._tasks)):
            coming += map(fetch, self._routes[number + 1 : number + 2])
            whole, arrive = coming.pop(0)
            arrive()
            for task in tasks:
                self._orthogonalize(task, sources[task.source], whole, averages, norms)
            leaving.append(route.reshard.start_scatter({None: whole}, slices, dtype))
            del whole, arrive
            if len(leaving) > 1:
                leaving.pop(0)()
        leaving.pop()()
        if self._has_averages:
            self._averages.reshard.scatter({None: averages}, stored, "float32")

    def _orthogonalize(
        self, task: _Task, source: Directions, whole: Tensor, averages: Tensor, norms: Tensor | None
    ) -> None:
        backend, rule, job, sized = self._ortho.backend, source.rule, task.job, source.norms is not None
        states = ({name: backend.view(memory.span(averages, *at)) for name, at in own.items()} for own in task.averages)
        work = replace(source.work, segments=[Segment([], 0, None, None, state, None) for state in states])
        views = [blocks.view for blocks in job.ranges]
        stacks = [memory.shaped(memory.strided(whole, v.offset, v.dims).contiguous(), v.shape) for v in views]
        x, scale = memory.joined(stacks), job.scale
        del stacks
        if sized:
            task.index = paddle.to_tensor(np.concatenate(task.blocks), "int32") if task.index is None else task.index
            own = (
                memory.shaped(each, [len(job.params), 1, 1]) for each in paddle.gather(norms, task.index, 1).unbind()
            )
            scale = rule.sizes(job, work, work.settings_of(job.params), *map(backend.view, own)) * scale
        split, x = views[0].split, backend.view(x)
        x, gains = work.peers.of_normalized(x, split, sized) if split else self._ortho.of_normalized(x, sized)
        x, scale = rule.refine(x, job, work), scale * gains
        if work.sample:
            work.sample.add_block_updates(job.params, x, scale)
        x = x * scale if isinstance(scale, float) else backend.cast(x, "float32") * scale
        update, start = memory.flat(backend.tensor(x).astype(whole.dtype)), 0
        for view in views:
            write_blocks(whole, view, memory.span(update, start, start + view.size))
            start += view.size


def _numbers(spec: ParamSpec, bundle: Bundle) -> np.ndarray:
    """Of its blocks among the parameter's, which go by unit, then by view."""
    counts = [view.shape[0] for view in spec.layout.views]
    units, within = np.divmod(bundle.first + np.arange(bundle.view.shape[0]), counts[bundle.view_number])
    return units * sum(counts) + sum(counts[: bundle.view_number]) + within
