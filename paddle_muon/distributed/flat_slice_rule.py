"""Muon on flat slices, as under the even layout and "p_g_os". A rank advances its own elements' momentum.

Only the direction travels. A step calls `advance` for several batches, then `exchange`, and then `update` for each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory
from ..backends.base import TINY, Array, BlockOperands, Operands
from ..core.layout import Callback, Layout, slice_view
from ..params.specs import ParamSpec
from ..params.storage import FlatSlice
from ..rules.base import Rule, Settings, Slot, Work
from ..rules.muon import MuonRule
from .block_exchange import BlockExchange, Directions
from .flat_blocks import FlatBlocks
from .reshard import Deal
from .tensor_parallel import inverse_norms
from .topology import Topology
from .transport import Transport


def exchange(sources: Sequence[Directions], plans: dict[Any, BlockExchange]) -> None:
    """Ranks that share groups take them in the same order, or they would hang."""
    by_group: dict[Transport, list[Directions]] = {}
    for each in sources:
        by_group.setdefault(_slice_of(each.specs[0]).transport, []).append(each)
    for transport in sorted(by_group, key=lambda transport: (transport.size, transport.ranks)):
        alike = by_group[transport]
        if (key := alike[0].specs[0]) not in plans:
            plans[key] = BlockExchange(transport, alike)
        plans[key].run(alike)


class FlatSliceRule(Rule):
    """A variant of Muon. To the backend, each slice is one block."""

    blockwise = True

    def __init__(self, rule: Rule, topology: Topology) -> None:
        if not isinstance(rule, MuonRule):
            raise NotImplementedError(
                f'{type(rule).__name__} cannot update flat slices. Use state_layout="whole", or the level "os_g".'
            )
        super().__init__(rule.options, rule.ortho)
        self._rule = rule
        self._topology = topology
        self._blocks: dict[tuple[Layout, FlatSlice], FlatBlocks] = {}

    def applies_to(self, spec: ParamSpec) -> bool:
        return self._rule.applies_to(spec)

    def require_workable(self, spec: ParamSpec) -> None:
        self._rule.require_workable(spec)

    def slots(self, spec: ParamSpec) -> list[Slot]:
        ranks = _slice_of(spec).ranks
        return [
            slot if slot.per_element else replace(slot, unit_size=math.ceil(math.prod(slot.shape) / ranks))
            for slot in self._rule.slots(spec)
        ]

    def cost(self, spec: ParamSpec) -> float:
        return self._rule.cost(spec) * spec.layout.units / _slice_of(spec).ranks

    def advance(self, work: Work) -> Directions:
        """Advances the momentum. Not for a weight that a callback cuts."""
        specs, parts, settings = self._operands(work)
        backend, blocks = self.ortho.backend, self._blocks_of(work.spec)
        x = self._directions(parts, settings).reshape([-1, 1, blocks.width])
        grads = [backend.tensor(segment.grad) for segment in work.segments]
        own = blocks.by_parameter(backend.tensor(backend.safe_norms(x)))
        factors, norms = inverse_norms(own, blocks.measure(grads, math.inf), blocks)
        x = backend.scaled(x, backend.view(memory.shaped(factors, [x.shape[0], 1, 1])), self.ortho.input_dtype)
        both = None
        if work.spec.choice.sized:
            cells = (backend.cast(segment.grad, "float32").reshape([-1, 1, blocks.width]) for segment in work.segments)
            own = blocks.by_parameter(backend.tensor(backend.joined([backend.safe_norms(each) for each in cells])))
            both = paddle.stack([norms, inverse_norms(own, own, blocks)[1]]).reshape([2, -1])
        slots = self._small_slots(work.spec)
        averages = {slot.name: self._joined_state(work, slot.name) for slot in slots}
        values = memory.flat(backend.tensor(x))
        work.cache[Directions] = Directions(
            self._rule, replace(work, segments=[]), specs, values, both, slots, averages
        )
        return work.cache[Directions]

    def update(self, work: Work) -> None:
        specs, parts, settings = self._operands(work)
        backend, shape = self.ortho.backend, [len(specs), *parts[0][1].shape[1:]]
        if callback := work.spec.layout.callback:
            update, averages = self._by_callback(work, specs, parts, settings, callback)
        else:
            done: Directions = work.cache.pop(Directions)
            update, averages = done.values, done.averages
        update = backend.view(memory.shaped(update, shape))
        for name, values in averages.items():
            backend.scatter(backend.view(memory.flat(values)), [segment.state[name] for segment in work.segments])
        if work.spec.choice.hyperball and not callback:
            blocks = self._blocks_of(work.spec)

            def whole_norms(stack: Array) -> Array:
                norms = blocks.expand(blocks.whole_norms([backend.tensor(stack)]))
                return backend.at_least(backend.view(norms.unsqueeze(2)), TINY**0.5)

            cells = [len(specs), -1, blocks.width]
            weights, update = (x.reshape(cells) for x in (backend.weights(parts), backend.cast(update, "float32")))
            update = self._rule.on_sphere(weights, update, settings.rate, whole_norms).reshape(shape)
        self._rule.descend(parts, update, 1.0, settings, work.spec.choice.hyperball)

    def _operands(self, work: Work) -> tuple[list[ParamSpec], list[BlockOperands], Settings]:
        specs, length = [owned.spec for segment in work.segments for owned in segment.slices], work.spec.unit_size
        one_slice = slice_view(length)
        parts = [
            (Operands(s.grad, s.weight, s.state["moment1"], rounded=s.rounded), one_slice.repeated(s.units, length))
            for s in work.segments
        ]
        return specs, parts, work.settings_of(np.array([spec.index for spec in specs]))

    def _directions(self, parts: list[BlockOperands], settings: Settings) -> Array:
        return self.ortho.backend.directions(parts, settings.momentum, self.options.nesterov, settings.grad_scale)[0]

    def _blocks_of(self, spec: ParamSpec) -> FlatBlocks:
        if (key := (spec.layout, _slice_of(spec))) not in self._blocks:
            self._blocks[key] = FlatBlocks(*key, self._topology.tensor)
        return self._blocks[key]

    def _small_slots(self, spec: ParamSpec) -> list[Slot]:
        return [slot for slot in self.slots(spec) if not slot.per_element]

    def _joined_state(self, work: Work, name: str) -> Tensor:
        """A copy."""
        return memory.joined([self.ortho.backend.tensor(segment.state[name]) for segment in work.segments]).clone()

    def _by_callback(
        self, work: Work, specs: list[ParamSpec], parts: list[BlockOperands], settings: Settings, cut: Callback
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Only the callback knows the blocks. So one rank gets, in fp32, all that the rule measures block by block."""
        spec, rule, backend = work.spec, self._rule, self.ortho.backend

        def deal_of(size: int, length: int) -> Deal:
            if (size, length) not in work.cache:
                work.cache[size, length] = Deal(_slice_of(spec).transport, [len(specs), size], 1, length)
            return work.cache[size, length]

        deal = deal_of(spec.size, spec.unit_size)
        grads = [memory.fp32(backend.tensor(segment.grad)) for segment in work.segments]
        wanted = [backend.tensor(self._directions(parts, settings)), memory.joined(grads)]
        wanted += [backend.tensor(backend.weights(parts))] if spec.choice.hyperball else []
        wholes = [deal.gather(stack, "float32") for stack in wanted]
        deals = {slot.name: deal_of(math.prod(slot.shape), slot.unit_size) for slot in self._small_slots(spec)}
        averages = {name: deals[name].gather(self._joined_state(work, name), "float32") for name in deals}
        for row, number in enumerate(deal.own):
            rows = [memory.span(memory.flat(each), row * spec.size, (row + 1) * spec.size) for each in wholes]
            direction, grad, *weight = (backend.view(memory.shaped(each, [1, 1, spec.size])) for each in rows)
            indices = np.array([specs[number].index])
            own, state = work.settings_of(indices), {name: backend.view(x) for name, x in averages.items()}
            update = rule.by_callback(direction, grad, work, own, state, row)
            if work.sample:
                work.sample.add_block_updates(indices, update, 1.0)
            if weight:
                update = rule.slices_on_spheres(weight[0], update, own.rate, cut)
            memory.write(rows[0], backend.tensor(update))
        returned = {name: deals[name].scatter(averages[name], "float32") for name in deals}
        return deal.scatter(wholes[0], "float32"), returned


def _slice_of(spec: ParamSpec) -> FlatSlice:
    assert spec.state_slice is not None
    return spec.state_slice
