"""One step, from top to bottom."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import paddle
from paddle import Tensor, nn

from .._paddle import memory, optimizers
from ..distributed.distributor import Gradients
from ..distributed.flat_slice_rule import FlatSliceRule, exchange
from ..distributed.tensor_parallel import TensorPeers
from ..distributed.transport import Transport
from ..params.hyperparameters import scheduled_values
from ..params.specs import ParamSlice, ParamSpec
from ..rules.base import Work
from ..state import limits
from ..state.batches import Batch
from ..state.encodings import MASTER
from ..state.manager import StateManager
from ..state.store import State, units_of
from .clipping import Clipping, FiniteCheck
from .metrics import LastStep, TensorSample
from .plan import BatchPlan, GradientReader, Run, SettingsTable, StepPlan

Pairs = Iterable[tuple[Tensor, "Tensor | None"]]
"""Parameters, each with its gradient."""
WeightEdits = dict[int, Callable[[ParamSlice, "Tensor | None"], None]]
"""By parameter index, a function that changes a slice, and its master weight if it has one, after the update."""


class Engine:
    weight_edits: Callable[[], WeightEdits] | None = None
    last_step: LastStep | None = None
    """The last step that ran to its end."""
    _plan: StepPlan | None = None
    _clip: Any = None
    _checked: frozenset[ParamSpec] = frozenset()

    def __init__(self, state: StateManager) -> None:
        self.state = state

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state, "weight_edits": self.weight_edits}

    def step(self, pairs: Pairs, rate: float, clip: Any, overflow: Any) -> FiniteCheck:
        """`overflow` is a scaler's `found_inf`, or None."""
        state = self.state
        with state.working(), state.ortho.backend.session():
            state.require_whole()
            state.distributor.wait_for_weights()
            scheduled = scheduled_values(state.options, state.parameters.groups, state.counts.updates)
            local = self._local_gradients(pairs)
            self._follow_changes(local, clip)
            with self._measuring() as measured:
                gradients = self._reader(state.distributor.reduce(local))
                edits = self.weight_edits() if self.weight_edits else {}
                check = measured.check = FiniteCheck(state, gradients, clip, overflow, edits)
                if check.result != "finite":
                    state.distributor.finish(stepped=False)
                    state.counts.count(updated=False)
                    return check
                sample = measured.sample = self._sample(gradients)
                clipping = self._clipping(gradients, clip, check.norm)
                settings = SettingsTable(state, clipping, rate, scheduled)
                self._take_tensor_sums(clipping, settings, check.unedited)
                with state.changing("A step"):
                    for wave in self._waves(clipping, settings, edits, sample):
                        with self._lending(wave, check.unedited, write=True) as batches:
                            for batch, lent in batches:
                                self._update(batch, lent, clipping, settings, edits, sample)
                    settings.advance_powers(state.powers)
                    state.counts.count(updated=True)
                    state.distributor.finish(stepped=True)
                if sample:
                    sample.finish(state.specs, state.distributor)
        return check

    def reduce_early(self, pairs: Pairs) -> list[tuple[ParamSpec, Tensor]]:
        """Reduces the gradients ahead of the step, for a scaler or a clip, and returns this rank's share."""
        state = self.state
        with state.working():
            local = self._local_gradients(pairs)
            if not state.is_current():
                self._assign(local)
            gradients = GradientReader(self._plan_for(reduced := state.distributor.reduce(local)), reduced, 0)
            return [(owned.spec, gradients.of(owned)) for owned in gradients.plan.slices]

    def _local_gradients(self, pairs: Pairs) -> Gradients:
        """Of the trainable parameters, each in its parameter's shape."""
        parameters, local = self.state.parameters, {}
        for param, grad in pairs:
            spec = parameters.by_id.get(id(param)) or limits.require_known(parameters, param)
            is_stepped = parameters.stepped is None or spec.index in parameters.stepped
            if grad is not None and spec.size and is_stepped and not param.stop_gradient:
                local[spec] = grad if grad.shape == spec.shape else spec.fit_gradient(grad)
        return local

    def _assign(self, local: Gradients) -> None:
        state = self.state
        state.follow_meshes()
        state.distributor.catch_up(local)
        if state.check_at_first_step:
            state.check_at_first_step()
            state.check_at_first_step = None
        if state.watch:
            state.watch.settle(local)
            state.watch = state.reload = None
        state.settle_backend(state.specs, Transport() if state.has_stepped else state.topology.world)
        state.assign(state.parameters.trainable())
        while state.when_settled:
            state.when_settled.pop()()
        self._plan = None

    def _follow_changes(self, local: Gradients, clip: Any) -> None:
        """Checks the parameters and makes their state, unless they are as they were at the last step."""
        state = self.state
        if clip is self._clip and state.is_current():
            return
        self._assign(local)
        trainable, topology = state.parameters.trainable(), state.topology
        limits.require_steppable(trainable)
        limits.require_in_place(trainable, state.device)
        with contextlib.nullcontext() if state.has_stepped else topology.world.together():
            limits.require_clip_fits(clip, topology, topology.sharding.size > 1)
            state.require_no_update_lost(trainable)
            if not state.has_stepped:
                limits.require_reachable(state.device, topology)
                limits.require_ties_known(clip, trainable, topology, overlap=False)
            limits.require_nonzero_for_hyperball([spec for spec in trainable if spec not in self._checked], topology)
            self._checked = self._checked | set(trainable)
            state.allocate()
        state.start()
        state.mark_current()
        state.has_stepped, self._clip = True, clip
        self._peers = TensorPeers(topology.tensor, state.ortho)
        self._events = state.device.timing_events()

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[LastStep]:
        self.last_step, began = None, time.perf_counter()
        measured = LastStep(self.state.loads, self._events)
        if self._events:
            self._events[0].record()
        yield measured
        if self._events:
            self._events[1].record()
        measured.host_seconds = time.perf_counter() - began
        self.last_step = measured

    def _plan_for(self, gradients: Gradients) -> StepPlan:
        if self._plan is None or self._plan.specs != list(gradients):
            by_global_norm = optimizers.clips_as(self._clip, nn.ClipGradByGlobalNorm)
            self._plan = StepPlan(self.state, gradients, by_global_norm or self.state.options.on_nonfinite != "ignore")
        return self._plan

    def _reader(self, gradients: Gradients) -> GradientReader:
        plan = self._plan_for(gradients)
        return GradientReader(plan, gradients, plan.max_elements)

    def _sample(self, gradients: GradientReader) -> TensorSample | None:
        state, every = self.state, self.state.options.metrics_every
        if not every or (state.counts.updates + 1) % every:
            return None
        return TensorSample(state.ortho.backend, gradients, state.distributor.ownership)

    def _clipping(self, gradients: GradientReader, clip: Any, norm: Tensor | None) -> Clipping:
        if optimizers.is_custom_clip(clip):
            pairs = clip([(spec.param, grad) for spec, grad in gradients.by_spec.items()])
            gradients = self._reader(self._local_gradients(pairs))
        return Clipping(self.state, gradients, clip, norm)

    def _waves(
        self, clipping: Clipping, settings: SettingsTable, edits: WeightEdits, sample: TensorSample | None
    ) -> Iterator[list[BatchPlan]]:
        """The batches to update. Those of flat slices come once their directions have been to other ranks and back."""
        state, waves = self.state, clipping.plan.waves(edits)
        busy = {plan.batch for wave in waves for plan in wave}
        for batch in (batch for batch in state.batches if batch not in busy):
            state.distributor.publish(batch.slices)
        for wave in waves[:-1]:
            plans, sources = {plan.batch: plan for plan in wave}, []
            with contextlib.closing(state.lend(list(plans), in_step=True)) as lending:
                for batch, lent in lending:
                    for run in plans[batch].runs(settings):
                        with run.open(lent, clipping.gradient, write=False) as segments:
                            sources.append(
                                cast(FlatSliceRule, run.rule).advance(self._work(run, segments, settings, sample))
                            )
            exchange(sources, clipping.plan.exchanges)
            del sources
            yield wave
        yield waves[-1]

    @contextlib.contextmanager
    def _lending(self, plans: list[BatchPlan], unedited: set[Batch], *, write: bool) -> Iterator[Iterator[Any]]:
        """Each batch with its state, whose masters have taken in any edits to the weights.

        With `write`, each batch's weights are published as its state goes back.
        """
        state, by_batch = self.state, {plan.batch: plan for plan in plans}

        def with_edits(batch: Batch, lent: State) -> tuple[BatchPlan, State]:
            if MASTER in batch.slots and batch not in unedited:
                state.edits.take_in(batch, lent, by_batch[batch].weights())
            return by_batch[batch], lent

        def publish(batch: Batch) -> None:
            if write:
                state.distributor.publish(batch.slices)

        # Closing it waits for the store's copies, also if the step is cut short.
        with contextlib.closing(state.lend(list(by_batch), write=write, returned=publish, in_step=True)) as lending:
            yield (with_edits(batch, lent) for batch, lent in lending)

    def _update(
        self,
        plan: BatchPlan,
        lent: State,
        clipping: Clipping,
        settings: SettingsTable,
        edits: WeightEdits,
        sample: TensorSample | None,
    ) -> None:
        batch = plan.batch
        for run in plan.runs(settings):
            with run.open(lent, clipping.gradient) as segments:
                batch.rule.update(self._work(run, segments, settings, sample))
                if sample:
                    sample.add_weights(segments)
        for owned, position in plan.positions if edits else ():
            if edit := edits.get(owned.spec.index):
                edit(owned, units_of(lent, batch.units, position, owned.units).get(MASTER))
        if MASTER in batch.slots:  # A step that reads nothing back can use a checksum only on the device.
            useful = self.state.options.on_nonfinite != "ignore" or batch.has_compact_master
            self.state.edits.remember(batch, plan.weights() if useful else None, plan.members)

    def _work(self, run: Run, segments: Any, settings: SettingsTable, sample: TensorSample | None) -> Work:
        first = None if run.rule.blockwise else settings.of(run.first_index)
        return Work(run.spec, segments, settings.of, first, self._peers, run.cache, sample)

    def _take_tensor_sums(self, clipping: Clipping, settings: SettingsTable, unedited: set[Batch]) -> None:
        """A tensor's slices may lie in other batches and on other ranks, so its sums take a pass of their own."""
        state, plan = self.state, clipping.plan
        if not plan.summed:
            return
        wanted = [batch for batch in plan.batches if batch.members and batch.batch.rule.tensor_sums]
        sums: dict[ParamSpec, Tensor] = {}
        with self._lending(wanted, unedited, write=False) as batches:
            for batch, lent in batches:
                for run in batch.runs(settings):
                    with run.open(lent, clipping.gradient, write=False) as segments:
                        parts = run.rule.partial_sums(self._work(run, segments, settings, None))
                    own = paddle.concat([memory.flat(state.ortho.backend.tensor(part)) for part in parts])
                    sums[run.spec] = own + sums.get(run.spec, 0.0)
        for rule, specs in plan.summed.items():
            totals = state.distributor.ownership.totals(specs, sums, rule.tensor_sums, "float64")
            for spec, values in zip(specs, paddle.stack([totals[spec] for spec in specs]).tolist()):
                settings.set_rate_and_decay(spec, rule.rate_and_decay(settings.of([spec.index]), values))
