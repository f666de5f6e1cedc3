"""Muon on the flat slices of "p_g_os". Each rank advances its own elements, and only the direction travels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..backends.base import TINY, BlockOperands, Operands
from ..backends.paddle_ops import read_blocks, write_blocks
from ..core.layout import BlockView, Callback, Layout
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Rule, Segment, Slot, Work
from ..rules.muon import Job, MuonRule
from .reshard import Deal
from .tensor_parallel import normalize
from .topology import Topology


class FlatBlocks:
    """The `BlockShards` of some like parameters' slices. Those are [parameters, elements]; results, [..., blocks]."""

    def __init__(self, spec: ParamSpec, topology: Topology) -> None:
        self._topology = topology
        layout, start = spec.layout, topology.sharding.rank * spec.unit_size
        is_split = [bool(view.split) for view in layout.views for _ in range(view.shape[0])] * layout.units
        self._is_split = paddle.to_tensor(is_split) if any(is_split) else None
        self._is_one_block = len(is_split) == 1
        if self._is_one_block:
            return
        elements = np.arange(start, start + spec.unit_size).clip(max=spec.size - 1)  # Padding joins the last block.
        units, within = np.divmod(elements, layout.unit_size)
        blocks = units * (len(is_split) // layout.units) + _block_numbers(layout)[within]
        self._block_of = paddle.to_tensor(blocks, "int32")
        # Blocks of which this rank has equally many elements are measured together.
        lengths = np.bincount(blocks, minlength=len(is_split))
        self._by_length = paddle.to_tensor(np.lexsort((blocks, lengths[blocks])), "int32")
        self._kinds = np.transpose(np.unique(lengths, return_counts=True)).tolist()
        self._in_order = paddle.to_tensor(np.argsort(np.argsort(lengths, kind="stable")), "int32")

    def norms(self, x: Tensor, order: float) -> Tensor:
        count, start, norms = x.shape[0], 0, []
        if self._is_one_block:
            return memory.shaped(kernels.row_norms(x, order), [count, 1])
        for length, blocks in self._kinds:
            if length:
                rows = paddle.gather(x, memory.span(self._by_length, start, start + blocks * length), 1)
                found = kernels.row_norms(memory.shaped(rows, [count * blocks, length]), order)
            else:
                found = paddle.zeros([count * blocks], "float32")
            norms.append(memory.shaped(found, [count, blocks]))
            start += blocks * length
        return paddle.gather(paddle.concat(norms, 1), self._in_order, 1)

    def combine(self, values: Tensor, *, maximum: bool = False) -> Tensor:
        self._topology.sharding.all_reduce(values, maximum=maximum).wait()
        if self._is_split is None:
            return values
        with_peers = values.clone()
        self._topology.tensor.all_reduce(with_peers, maximum=maximum).wait()
        return paddle.where(paddle.tile(self._is_split, [*values.shape[:-1], 1]), with_peers, values)

    def expand(self, values: Tensor) -> Tensor:
        return values if self._is_one_block else paddle.gather(values, self._block_of, 1)


def _block_numbers(layout: Layout) -> np.ndarray:
    """For each element of a unit, the number of its block."""
    numbers, first = np.empty(layout.unit_size, np.int32), 0
    for view in layout.views:
        sizes, strides = zip(*view.dims)
        target = np.lib.stride_tricks.as_strided(numbers[view.offset :], sizes, [4 * stride for stride in strides])
        count, rows, cols = view.shape
        target[...] = np.arange(first, first + count, dtype=np.int32).repeat(rows * cols).reshape(sizes)
        first += count
    return numbers


def _row(matrix: Tensor, row: int) -> Tensor:
    return memory.span(memory.flat(matrix), row * matrix.shape[1], (row + 1) * matrix.shape[1])


def _of_job(job: Job, by_view: list[Tensor]) -> Tensor:
    parts = [memory.span(by_view[b.view_number], b.first, b.first + b.view.shape[0]) for b in job.ranges]
    return memory.shaped(memory.joined(parts), [len(job.params), 1, 1])


class FlatSliceRule(Rule):
    """A variant of Muon, for flat slices. The ranks share out a batch's parameters, and orthogonalise them whole."""

    blockwise = True

    def __init__(self, rule: Rule, topology: Topology) -> None:
        if not isinstance(rule, MuonRule):
            raise NotImplementedError(f'{type(rule).__name__} cannot update flat slices. Use the level "os_g".')
        super().__init__(rule.options, rule.ortho)
        self._rule = rule
        self._topology = topology
        self._blocks: dict[Layout, FlatBlocks] = {}

    def applies_to(self, spec: ParamSpec) -> bool:
        return self._rule.applies_to(spec)

    def require_workable(self, spec: ParamSpec) -> None:
        self._rule.require_workable(spec)

    def slots(self, spec: ParamSpec) -> list[Slot]:
        ranks = self._topology.sharding.size
        return [
            slot if slot.per_element else replace(slot, unit_size=math.ceil(math.prod(slot.shape) / ranks))
            for slot in self._rule.slots(spec)
        ]

    def update(self, work: Work) -> None:
        backend, length = self.ortho.backend, work.spec.unit_size
        specs = [owned.spec for segment in work.segments for owned in segment.slices]
        settings = work.settings_of(np.array([spec.index for spec in specs]))
        width = math.gcd(length, 128)  # A slice is one block to the backend, whose kernels work best on long rows.
        one_slice = BlockView(0, (), ((length // width, width),), ((width, 1),))
        parts = []
        for segment in work.segments:
            operands = Operands(segment.grad, segment.weight, segment.state["moment1"], rounded=segment.rounded)
            parts.append((operands, one_slice.repeated(segment.units, length)))
        direction, _, _ = backend.directions(parts, settings.momentum, self.options.nesterov, settings.grad_scale)
        grad = memory.joined([read_blocks(operands.grad, view) for operands, view in parts])
        if work.spec.layout.callback:
            result = self._by_callback(work, specs, parts, direction, grad, work.spec.layout.callback)
        else:
            result = self._by_blocks(work, specs, parts, direction, grad, settings.rate)
        self._rule.descend(parts, result, 1.0, settings, work.spec.choice.hyperball)

    def _deal(self, work: Work, count: int, size: int, length: int) -> Deal:
        if (size, length) not in work.cache:
            work.cache[size, length] = Deal(self._topology.sharding, [count, size], 1, length)
        return work.cache[size, length]

    def _by_blocks(
        self, work: Work, specs: list[ParamSpec], parts: list[BlockOperands], x: Tensor, grad: Tensor, rate: float
    ) -> Tensor:
        """The scaled update, or under Hyperball the new weights."""
        spec, count = work.spec, len(specs)
        if spec.layout not in self._blocks:
            self._blocks[spec.layout] = FlatBlocks(spec, self._topology)
        blocks = self._blocks[spec.layout]

        def rows(stack: Tensor) -> Tensor:
            return memory.shaped(stack, [count, spec.unit_size])

        def for_each_element(values: Tensor) -> Tensor:
            expanded = blocks.expand(values)
            return memory.shaped(expanded, x.shape if expanded.shape[1] > 1 else [count, 1, 1])

        def whole_norms(stack: Tensor) -> Tensor:
            squares = blocks.combine(blocks.norms(rows(stack), 2.0) ** 2)
            return for_each_element(self.ortho.backend.at_least(squares, TINY).sqrt())

        norms = []
        if spec.choice.sized:
            squares = paddle.stack([blocks.norms(rows(stack), 2.0) for stack in (x, grad)]) ** 2
            norms = blocks.combine(squares).sqrt().unbind()
        mask = self._rule.mask(normalize(rows(x), blocks.norms(rows(grad), math.inf), blocks))
        deal = self._deal(work, count, spec.size, spec.unit_size)
        whole = deal.gather(x, self.ortho.input_dtype)
        with self._averages(work, count) as state:
            if deal.own:
                own = slice(deal.own.start, deal.own.stop)
                self._orthogonalize(work, specs[own], memory.flat(whole), [each[own] for each in (mask, *norms)], state)
        update = memory.shaped(deal.scatter(whole, self.ortho.dtype), x.shape)
        if not spec.choice.hyperball:
            return update
        weights = self.ortho.backend.weights(parts)
        return self._rule.on_sphere(weights, memory.fp32(update), rate, whole_norms)

    @contextlib.contextmanager
    def _averages(self, work: Work, count: int) -> Iterator[dict[str, Tensor]]:
        """The state that belongs to whole columns or blocks. It is tiny, so it travels too."""
        slots = [slot for slot in self.slots(work.spec) if not slot.per_element]
        deals = {slot.name: self._deal(work, count, math.prod(slot.shape), slot.unit_size) for slot in slots}
        stored = {name: [segment.state[name] for segment in work.segments] for name in deals}
        state = {name: deals[name].gather(memory.joined(stored[name]), "float32") for name in deals}
        yield state
        for name in deals:
            memory.scatter(memory.flat(deals[name].scatter(state[name], "float32")), stored[name])

    def _orthogonalize(
        self, work: Work, specs: list[ParamSpec], whole: Tensor, by_block: list[Tensor], state: dict[str, Tensor]
    ) -> None:
        """Turns the directions of these parameters, which lie end to end in `whole`, into their scaled updates.

        `by_block` has the mask, and then any norms for `MuonRule.sizes`, each as [parameters, blocks].
        """
        layout = work.spec.layout
        slices = [ParamSlice(spec, 0, layout.units) for spec in specs]
        flat_state = {name: memory.flat(values) for name, values in state.items()}
        work = replace(work, segments=[Segment(slices, len(slices) * layout.units, None, None, flat_state, None)])
        counts, sized = [view.shape[0] for view in layout.views], work.spec.choice.sized
        by_view = [
            [memory.flat(part) for part in each.reshape([-1, sum(counts)]).split(counts, 1)] for each in by_block
        ]
        for job in self._rule.jobs(work, self.options.max_elements):
            x = memory.joined([read_blocks(whole, blocks.view) for blocks in job.ranges])
            mask, *norms = (_of_job(job, values) for values in by_view)
            split, scale = job.ranges[0].view.split, job.scale
            if sized:
                scale = self._rule.sizes(job, work, work.settings_of(job.params), *norms) * scale
            update = work.peers.orthogonalize(x, split, mask, sized) if split else self.ortho.whole(x, mask, sized)
            update = self._rule.refine(update, job, work)
            if work.sample:
                work.sample.add_block_updates(job.params, update, scale)
            update = (memory.fp32(update) * scale).astype(whole.dtype)
            for blocks, values in zip(job.ranges, paddle.split(update, [b.view.shape[0] for b in job.ranges])):
                write_blocks(whole, blocks.view, values)

    def _by_callback(
        self, work: Work, specs: list[ParamSpec], parts: list[BlockOperands], x: Tensor, grad: Tensor, cut: Callback
    ) -> Tensor:
        """Only the callback knows the blocks. So it gets, in fp32, all that the rule measures block by block."""
        spec, rule = work.spec, self._rule
        deal = self._deal(work, len(specs), spec.size, spec.unit_size)
        wanted = [x, grad, self.ortho.backend.weights(parts)] if spec.choice.hyperball else [x, grad]
        wholes = [deal.gather(stack, "float32") for stack in wanted]
        with self._averages(work, len(specs)) as state:
            for row, number in enumerate(deal.own):
                direction, own_grad, *weight = (memory.shaped(_row(each, row), [1, 1, spec.size]) for each in wholes)
                indices = np.array([specs[number].index])
                settings = work.settings_of(indices)
                update = rule.by_callback(direction, own_grad, work, settings, state, row)
                if work.sample:
                    work.sample.add_block_updates(indices, update, 1.0)
                if weight:
                    update = rule.slices_on_spheres(weight[0], update, settings.rate, cut)
                memory.write(direction, update)
        return memory.shaped(deal.scatter(wholes[0], "float32"), x.shape)
