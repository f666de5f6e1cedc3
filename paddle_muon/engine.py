"""The engine: one step from top to bottom, and below it, keeping the state in line with the parameters."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from . import internals
from .backends.select import make_backend
from .device import Device, common_device
from .distributed.assignment import Load
from .distributed.backend_agreement import settle_backend
from .distributed.fleet_hook import USE_OUR_SHARDER
from .distributed.mesh_placement import BUILD_IT_LAST, MeshPlacement
from .distributed.placement import Gradients, Placement
from .distributed.tensor_parallel import TensorPeers
from .distributed.topology import Topology
from .distributed.transport import Transport
from .interrupts import signals_deferred
from .options import Options
from .ortho.methods import Orthogonalizer
from .ortho.schedules import Schedule
from .params.specs import ParamSlice, ParamSpec, share_segments_with_biases
from .rules import RULES
from .rules.base import Slot, Work
from .state.batches import Batch, ParamState
from .state.encodings import MASTER, encoding_for, require_encodable
from .state.offload import default_group_bytes, make_store
from .state.optimizer_state import OptimizerState
from .state.store import State
from .step import limits
from .step.clipping import Clipping, FiniteCheck, Verdict, apply_custom_clip, is_custom
from .step.metrics import LastStep, TensorSample
from .step.plan import BatchPlan, GradientReader, Hyperparameters, SettingsTable, StepPlan

WeightEdits = dict[ParamSpec, Callable[[ParamSlice, "Tensor | None"], None]]
"""For some parameters, a function that changes a slice, and its master weight if it has one, after the update."""


@dataclass(frozen=True)
class DeviceOptions:
    """The arguments whose meaning depends on the parameters' device."""

    backend: str
    schedule: Schedule
    ns_method: str
    ns_matmul_dtype: str | None
    offload: str | None
    offload_dir: Any
    max_group_bytes: int | None


class Engine:
    """All that `Muon` does, apart from Paddle's optimizer protocol."""

    state: OptimizerState
    _plan: StepPlan | None
    _seen: list[Any] | None
    """What `_observe` gave at the last step. None if the next step must look at everything again."""
    _clip: Any = None
    _interrupted: str | None = None
    """What was changing the weights and the state, and has not finished."""
    first_step_check: Callable[[], None] | None = None
    """For what a load could not check yet."""
    is_joined: bool = False
    has_stepped: bool = False

    def step(self, pairs: Iterable[Any], lr: float, clip: Any, overflow: Any) -> tuple[Verdict, list[str]]:
        """Takes (parameter, gradient) pairs. Returns the verdict, and the parameters here that are not finite."""
        with self.working(), self.ortho.backend.session():
            self.require_whole()
            self.placement.require_current()
            self.placement.wait_for_weights()
            options, clip = self.options, internals.plain_clip(clip)
            scheduled = options.scheduled_values(self.groups, self.state.counts.updates)
            self.last_step.begin()
            given = self.gradients_by_spec(pairs)
            self._prepare_step(given, clip)
            backend, grads = self.ortho.backend, self.placement.collect(given)
            edits = self.weight_edits() if self.weight_edits else {}
            plan, reader = self._plan_for(grads), GradientReader(grads, options.max_elements)
            check, checked = FiniteCheck(plan, reader, self.placement, backend, clip), options.on_nonfinite != "ignore"
            watched = {each.batch: each.half_weights for each in plan.busy(edits) if checked and each.half_weights}
            changes = [self.state.edits.changed(batch, weights()) for batch, weights in watched.items()]
            verdict, sample = check.verdict(checked, overflow, changes), None
            culprits = check.nonfinite_names() if verdict == "nonfinite" else []
            if verdict != "step":
                self.placement.finish(stepped=False)
                self.state.counts.count(updated=False, nonfinite=verdict == "nonfinite")
            else:
                unchanged = {batch for batch, changed in zip(watched, check.also_read) if not changed}
                self.state.edits.count(batch for batch in watched if batch not in unchanged)
                if options.metrics_every and (self.state.counts.updates + 1) % options.metrics_every == 0:
                    sample = TensorSample(backend)
                    sample.add_gradients(plan.slices, reader, self.placement)
                if is_custom(clip):
                    grads = apply_custom_clip(clip, grads)
                    plan, reader = self._plan_for(grads), GradientReader(grads, 0)
                clipping = Clipping(plan, reader, self.placement, backend, clip, check.norm)
                self._update(
                    plan, clipping, plan.hyperparameters.read(options, lr, scheduled), edits, unchanged, sample
                )
            self.last_step.end(check.total_norm, sample)
        return verdict, culprits

    def _update(
        self,
        plan: StepPlan,
        clipping: Clipping,
        hyperparameters: np.ndarray,
        edits: WeightEdits,
        unchanged: set[Batch],
        sample: TensorSample | None,
    ) -> None:
        """Each batch borrows its state, takes its rule, and hands its weights on."""
        state, busy = self.state, plan.busy(edits)
        limits.warn_if_momentum_cannot_fade(self.options.momentum_dtype, hyperparameters[:, 2])
        table = SettingsTable(plan, hyperparameters, state.powers, clipping.scale, clipping.labels, self.ortho.backend)
        if self._summed:
            self._take_tensor_sums(plan, clipping, table, unchanged)
        with self.changing("A step"), self._lending(busy, unchanged, write=True) as batches:
            for idle in set(plan.batches).difference(busy):
                self.placement.updated(idle.batch.slices)
            for planned, lent in batches:
                batch = planned.batch
                for run in planned.runs(table):
                    with run.open(lent, clipping.gradient) as segments:
                        batch.rule.update(Work(run.spec, segments, table.of, self._peers, run.cache, sample))
                        if sample:
                            sample.add_weights(segments)
                for each, position in batch.positions() if edits else ():
                    if each.spec in edits:
                        edits[each.spec](each, batch.state_of(lent, position, each.units).get(MASTER))
                if planned.half_weights:  # A step that reads nothing back can use a checksum only on the device.
                    useful = self.options.on_nonfinite != "ignore" or batch.has_compact_master
                    state.edits.remember(batch, planned.half_weights() if useful else None, planned.members)
            state.powers[self._counted] *= table.betas(self._counted)
            state.counts.count(updated=True)
            self.placement.finish(stepped=True)
        if sample:
            sample.finish(self.specs, self.placement)

    @contextlib.contextmanager
    def _lending(self, batches: list[BatchPlan], unchanged: set[Batch], *, write: bool) -> Iterator[Iterator[Any]]:
        """Each batch with its state, whose masters have taken in any edits to the weights."""

        def up_to_date(planned: BatchPlan, state: State) -> tuple[BatchPlan, State]:
            if planned.half_weights and planned.batch not in unchanged:
                self.state.edits.take_in(planned.batch, state, planned.half_weights())
            return planned, state

        def returned(batch: Batch) -> None:
            self.placement.updated(batch.slices if write else ())

        # Closing it waits for the store's copies, also if the step is cut short.
        with contextlib.closing(
            self.state.lend([each.batch for each in batches], write=write, returned=returned)
        ) as lent:
            yield (up_to_date(batches[number], state) for number, (_, state) in enumerate(lent))

    def _take_tensor_sums(
        self, plan: StepPlan, clipping: Clipping, table: SettingsTable, unchanged: set[Batch]
    ) -> None:
        """A tensor's slices may lie in other batches and on other ranks, so its sums take a pass of their own."""
        wanted = [each for each in plan.batches if each.members and each.batch.rule.tensor_sums]
        sums: dict[ParamSpec, Tensor] = {}
        with self._lending(wanted, unchanged, write=False) as batches:
            for planned, lent in batches:
                for run in planned.runs(table):
                    with run.open(lent, clipping.gradient, write=False) as segments:
                        parts = planned.batch.rule.partial_sums(Work(run.spec, segments, table.of, self._peers, {}))
                    sums[run.spec] = paddle.concat(list(map(self.ortho.backend.tensor, parts))) + sums.get(
                        run.spec, 0.0
                    )
        for rule in self._rules:
            if specs := [spec for spec in self._summed if self.state.params[spec].rule is rule]:
                totals = self.placement.totals(specs, sums, rule.tensor_sums, "float64")
                for spec, values in zip(specs, paddle.stack([totals[spec] for spec in specs]).tolist()):
                    table.set_rate_and_decay(spec, rule.rate_and_decay(table.of(np.array([spec.index])), values))

    def gradients_by_spec(self, pairs: Iterable[Any]) -> Gradients:
        """Of the trainable parameters, each in its parameter's shape."""
        by_id, grads = self._specs_by_id, {}
        for param, grad in pairs:
            spec = by_id.get(id(param)) or self.spec_of(param)
            if grad is not None and spec.size and not param.stop_gradient:
                grads[spec] = grad if grad.shape == spec.shape else spec.fit_gradient(grad)
        return grads if self._stepped_here is None else {s: g for s, g in grads.items() if s in self._stepped_here}

    def reduce_for_scaler(self) -> list[Tensor]:
        """Reduces the parameters' gradients ahead of the step, and returns this rank's share."""
        given = self.gradients_by_spec(zip(self._params, internals.gradients(self._params)))
        self.placement.require_current()
        self.place(self.trainable())
        return self.placement.reduce_for_scaler(given)

    def _plan_for(self, grads: Gradients) -> StepPlan:
        if self._plan is None or self._plan.specs != list(grads):
            needed = self.options.on_nonfinite != "ignore" or internals.clips_as(self._clip, nn.ClipGradByGlobalNorm)
            self._plan = StepPlan(self.state.batches, grads, self.placement, needed)
            rules = {spec: self.state.params[spec].rule for spec in grads}
            self._counted = np.array([spec.index for spec, rule in rules.items() if rule.counts_steps], int)
            self._summed = [spec for spec, rule in rules.items() if rule.tensor_sums]
        return self._plan

    def _prepare_step(self, given: Gradients, clip: Any) -> None:
        """Does nothing if the parameters are as they were at the last step."""
        if clip is self._clip and self._seen == self._observe():
            return
        self.follow_meshes()
        trainable, topology = self.trainable(), self.topology
        self.placement.catch_up(trainable, given)
        if self.first_step_check:
            self.first_step_check()
            self.first_step_check = None
        self._settle_backend(self.specs, Transport() if self.has_stepped else topology.world)
        self.place(trainable)
        limits.require_steppable(trainable)
        limits.require_in_place(trainable, self.device)
        with contextlib.nullcontext() if self.has_stepped else topology.world.together():
            limits.require_clip_fits(clip, topology, topology.sharding.size > 1)
            if not self.has_stepped:
                limits.require_reachable(self.device, topology)
                limits.require_ties_known(clip, trainable, topology, overlap=False)
                limits.require_nonzero_for_hyperball(trainable, topology)
            self.state.allocate()
        if not (self.state.started or self.state.views.ever_handed_out):  # A group's betas may have been edited.
            self._restart_powers()
        self.has_stepped, self._clip = True, clip
        self.state.start()
        self.placement.pack([batch.slices for batch in self.state.batches])
        self._seen, self._plan = self._observe(), None

    def _observe(self) -> list[Any]:
        """All that the state and the plan depend on. A parameter that is cast or moved has a new address."""
        each = [
            (
                p.is_dist() or p.data_ptr(),
                p.dtype,
                p.stop_gradient,
                getattr(p, "need_clip", True),
                getattr(p, "regularizer", None),
            )
            for p in self._params
        ]
        return [self.multi_precision, each]

    # Setting up.

    def __init__(
        self, specs: list[ParamSpec], options: Options, device_options: DeviceOptions, topology: Topology
    ) -> None:
        self._lock = threading.RLock()  # So that one thread cannot step while another saves.
        self.specs: list[ParamSpec] = []
        self.options, self._device_options = options, device_options
        self.multi_precision = True
        self.weight_edits: Callable[[], WeightEdits] | None = None
        self.placement = Placement(topology)
        self._stepped_here: set[ParamSpec] | None = None
        self._use_device(_device_of(specs))
        self.add(specs)
        self.follow_meshes()

    @property
    def topology(self) -> Topology:
        return self.placement.topology

    def add(self, specs: Sequence[ParamSpec]) -> None:
        """Takes on more parameters. Their state is made when it is first needed."""
        for spec in specs:
            self.describe_state(spec).rule.require_workable(spec)
        if self.topology.world.carries(self.device):  # Otherwise the model has yet to move, and the first step checks.
            with self.device.plain_arithmetic():
                limits.require_nonzero_for_hyperball(specs, self.topology)
        self._settle_backend([*self.specs, *specs], None)
        self.specs += specs
        self._params = [spec.param for spec in self.specs]
        self.groups = list({id(spec.group): spec.group for spec in self.specs}.values())
        vars(self).pop("_specs_by_id", None)
        self.state.count_steps_of(self.specs)

    def join(self, placement: Placement) -> None:
        """Settles the topology. This is the only place that changes it, and it does so once."""
        if isinstance(self.placement, MeshPlacement):
            raise ValueError(f"This Muon cannot be wrapped. {BUILD_IT_LAST}")
        if self.is_joined:
            if (
                placement.topology != self.topology
                or placement.shards
                or self.placement.shards
                or self.placement.wrapped
            ):
                raise ValueError("This Muon belongs to a sharder, or to other process groups, already. Wrap a new one.")
            return
        if placement.shards:
            self._settle_backend(self.specs, placement.topology.world)  # The owners depend on its costs.
            self.drop_state()
        self.placement, self.is_joined, self._seen = placement, True, None
        self._peers = TensorPeers(self.topology.tensor, self.ortho)

    def follow_meshes(self, *, expected: bool = False) -> None:
        """Joins auto-parallel's meshes. Paddle puts a plain parameter on one when it first meets a sharded input.

        With `expected`, it does not wait for that.
        """
        spec = next((spec for spec in self.specs if spec.param.is_dist() or (expected and not self.is_joined)), None)
        if spec is None or isinstance(self.placement, MeshPlacement):
            return
        if self.is_joined:
            raise ValueError(f"{spec.name} is an auto-parallel tensor, but fleet has wrapped Muon. {BUILD_IT_LAST}")
        if not self.has_values():
            self.join(MeshPlacement())
            return
        with self.working():
            old, host = self.state, paddle.CPUPlace()
            kept = {
                (s.spec, s.slot.name): internals.moved(s.values.clone(), host) for s in old.lent_slices(write=False)
            }
            self.join(MeshPlacement())
            with self.loading(self.topology.world, list(old.params)) as state:
                for each in state.lent_slices(write=True):
                    internals.write(each.values, internals.span(kept[each.spec, each.slot.name], each.start, each.stop))
                state.powers, state.counts = old.powers, old.counts

    def step_only(self, params: Sequence[Tensor]) -> None:
        """Narrows the optimizer to some of its parameters, as Paddle's sharding V1 does on each rank."""
        specs = set(map(self.spec_of, params))
        self._stepped_here, self._seen = None if len(specs) == len(self.specs) else specs, None

    def set_option(self, name: str, value: Any) -> None:
        setattr(self.options, name, getattr(dataclasses.replace(self.options, **{name: value}), name))
        if name in ("adam_beta1", "adam_beta2") and not self.has_values():
            self._restart_powers()

    def _restart_powers(self) -> None:
        self.state.powers[:] = [self.state.betas(spec) for spec in self.specs]

    def _settle_backend(self, specs: Sequence[ParamSpec], world: Transport | None) -> None:
        settle_backend(self.ortho, self.backend_asked, self.device, specs, world, started=self.has_stepped)

    @property
    def backend_asked(self) -> str:
        return self._device_options.backend

    def _use_device(self, device: Device) -> None:
        given = self._device_options
        backend = make_backend(given.backend, device)
        ortho = Orthogonalizer(backend, given.schedule, given.ns_method, given.ns_matmul_dtype)
        require_encodable(self.options, device)
        store = make_store(given.offload, given.offload_dir, device)
        device.adamw_rate_dtype  # noqa: B018 Asked now, so that no step waits for the answer.
        self.set_option("max_group_bytes", given.max_group_bytes or default_group_bytes(given.offload, device))
        self.device, self.ortho, self._peers = device, ortho, TensorPeers(self.topology.tensor, ortho)
        self.last_step = LastStep(device)
        self._rules = [kind(self.options, ortho) for kind in RULES]
        self.drop_state(store)

    def drop_state(self, store: Any = None) -> None:
        if store is None:
            store = self.state.store
            store.clear()
        self.state = OptimizerState(store, self.options, self.specs)
        self.placement.forget()
        self._seen = self._plan = None

    def __getstate__(self) -> dict[str, Any]:
        with self.working():
            kept = {
                name: value for name, value in vars(self).items() if name not in ("_specs_by_id", "_lock", "last_step")
            }
        return kept | {"_seen": None, "_plan": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock(), last_step=LastStep(state["device"]))

    # Keeping the state in line with the parameters.

    @functools.cached_property
    def _specs_by_id(self) -> dict[int, ParamSpec]:
        return {id(spec.param): spec for spec in self.specs}

    def find_spec(self, param: Any) -> ParamSpec | None:
        return self._specs_by_id.get(id(param))

    def spec_of(self, param: Any) -> ParamSpec:
        spec = self.find_spec(param)
        if spec is None and isinstance(param, Tensor) and param.is_dist() and not param.stop_gradient:
            raise ValueError(f"{param.name} is not one of this optimizer's parameters. {BUILD_IT_LAST}")
        if spec is None:
            raise ValueError(
                f"{getattr(param, 'name', param)} is not one of this optimizer's parameters. To add it, call "
                "_add_param_group({'params': [...]}). If a sharder fused or sliced the parameters, Muon cannot see "
                f"its matrices. {USE_OUR_SHARDER}"
            )
        return spec

    def trainable(self) -> list[ParamSpec]:
        return self.stepped_here([spec for spec in self.specs if spec.size and not spec.param.stop_gradient])

    def stepped_here(self, specs: list[ParamSpec]) -> list[ParamSpec]:
        return specs if self._stepped_here is None else [spec for spec in specs if spec in self._stepped_here]

    def describe_state(self, spec: ParamSpec) -> ParamState:
        """The rule and the state that the parameter needs, as it is now."""
        rule = self.placement.rule_for(spec, next(rule for rule in self._rules if rule.applies_to(spec)))
        slots = rule.slots(spec) + [Slot.like(spec, MASTER)] * self._needs_master(spec)
        encodings = {slot.name: encoding_for(spec, slot, self.options) for slot in slots}
        return ParamState(rule, {slot.name: slot for slot in slots}, encodings, spec.param.dtype)

    def _needs_master(self, spec: ParamSpec) -> bool:
        return self.multi_precision and spec.param.dtype in internals.HALF

    def has_values(self) -> bool:
        """Whether there is state that it would be a loss to drop."""
        with self.device.plain_arithmetic():
            return self.state.has_values()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Every use of the state is inside this. Until there is state, it follows a model that has moved."""
        if not self.state.started and (device := _device_of(self.specs)) is not self.device:
            if self.state.is_allocated:
                limits.require_in_place(list(self.state.params), self.device)
            self._use_device(device)
        with signals_deferred(), self._lock, self.device.plain_arithmetic():
            if self.state.views.watched:
                self.state.views.take_in()
            yield
            if self.state.views.watched:  # Their holder may read them at any time.
                self.state.store.synchronize()

    @contextlib.contextmanager
    def changing(self, what: str) -> Iterator[None]:
        """If the block does not reach its end, the optimizer refuses to step or save until a load has."""
        self._interrupted = what
        yield
        self._interrupted = None

    def require_whole(self) -> None:
        if self._interrupted:
            raise RuntimeError(
                f"{self._interrupted} has not finished, so the weights and the optimizer's state are partly old and "
                "partly new. Go on from a checkpoint: call load_checkpoint, or load the model and call set_state_dict."
            )

    @contextlib.contextmanager
    def saving(self) -> Iterator[OptimizerState]:
        """The state of every trainable parameter, made now if need be."""
        with self.working():
            self.require_whole()
            self.follow_meshes()
            self.placement.wait_for_weights()
            self.place(self.trainable())
            self.state.allocate()
            self.state.take_in_edits()
            yield self.state

    @contextlib.contextmanager
    def loading(
        self,
        world: Transport,
        specs: list[ParamSpec],
        restored: Mapping[ParamSpec, ParamSpec] | None = None,
        assignment: Any = None,
    ) -> Iterator[OptimizerState]:
        """State for `specs`, for the caller to overwrite.

        Args:
            world: The ranks that load together. If one of them fails, all raise.
            restored: The saved rule and layout of some of them. With it, the state starts afresh on this rank.
            assignment: With `restored`, the owners to repeat, as `Placement.describe` gave them.
        """
        was_interrupted = self._interrupted
        with self.working():
            # Making room may fail. That loses something only if there was state.
            guard = self.changing("A load") if self.has_values() else self._choices_undone_on_failure()
            with guard, world.together():
                self.placement.wait_for_weights()
                if was_interrupted:  # Its gradients may be half reduced.
                    self.placement.clear_grad(self._params, set_to_zero=False)
                if restored is not None:
                    self.drop_state()
                    self.placement.follow(assignment)
                    for spec, saved in restored.items():
                        spec.choice, spec.layout, spec.split = saved.choice, saved.layout, saved.split
                    share_segments_with_biases(self.specs)
                self.place(specs, replacing=True)
                self.placement.prepare()
                self.state.allocate()
            with self.changing("A load"), world.together():
                yield self.state
                self.state.start(loaded=True)
                self._seen = self.first_step_check = None
                self.last_step.forget()

    @contextlib.contextmanager
    def _choices_undone_on_failure(self) -> Iterator[None]:
        """Each parameter's rule and layout, for an optimizer whose state has no values yet."""
        before = [(spec.choice, spec.layout, spec.split) for spec in self.specs]
        try:
            yield
        except Exception:
            for spec, choices in zip(self.specs, before):
                spec.choice, spec.layout, spec.split = choices
            self.placement.follow(None)
            self.drop_state()
            raise

    def placement_holds(self) -> bool:
        """Whether the next step keeps the owners: no parameter was cast, moved or frozen since they were chosen."""
        if self._seen == self._observe():
            return True
        moved = any(Device.of(spec.storage) is not self.device for spec in self.state.params)
        return not (moved or self._recast() or self._has_unwanted_state(self.trainable()))

    def _recast(self) -> list[ParamSpec]:
        planned = self.state.params.items()
        return [s for s, was in planned if (was.dtype, MASTER in was.slots) != (s.param.dtype, self._needs_master(s))]

    def _has_unwanted_state(self, specs: Sequence[ParamSpec]) -> bool:
        untouched = not (self.state.started or self.state.views.ever_handed_out)
        return untouched and not self.state.params.keys() <= set(specs)

    def place(self, specs: Sequence[ParamSpec], *, replacing: bool = False) -> None:
        """Gives owners and batches to those of `specs` that have none. It allocates no state."""
        recast = self._recast()
        if recast and not replacing and self.state.has_values():
            spec = recast[0]
            raise RuntimeError(
                f"{spec.name} was {internals.dtype_name(self.state.params[spec].dtype)} when its state was made, and "
                f"is now {internals.dtype_name(spec.param.dtype)} (multi_precision={self.multi_precision}). Cast the "
                "model before the first step, or build a new optimizer."
            )
        if recast or self._has_unwanted_state(specs) or (replacing and not self.state.params.keys() <= set(specs)):
            self.drop_state()
        new = {spec: self.describe_state(spec) for spec in specs if spec not in self.state.params}
        if not new:
            return
        limits.require_steppable(list(new))
        limits.require_in_place(list(new), self.device)
        loads = {s: Load(n.rule.cost(s), n.unit_bytes) for s, n in new.items()}
        settings = Hyperparameters(list(new)).read(self.options, 1.0)
        keys = {spec: _batch_key(spec, new[spec], row) for spec, row in zip(new, settings.tolist())}
        self.state.add(new, self.placement.place(loads), keys)
        self._seen = None


def _batch_key(spec: ParamSpec, state: ParamState, settings: list[float]) -> Hashable:
    """A rule that takes scalars is faster if its batch has one setting, so those that differ now are kept apart."""
    slots = tuple((slot.name, slot.unit_size) for slot in state.slots.values())
    kind: tuple[Any, ...] = (
        state.rule,
        spec.layout.views,
        spec.layout.callback,
        spec.choice.hyperball,
        state.dtype,
        slots,
    )
    kind += (spec.size,) * spec.is_gathered
    return kind if state.rule.blockwise else (*kind, *settings)


def _device_of(specs: Sequence[ParamSpec]) -> Device:
    """Frozen parameters may be elsewhere."""
    trainable = [spec for spec in specs if spec.size and not spec.param.stop_gradient]
    return common_device({spec.name: spec.storage for spec in trainable or specs[:1]})


def engine_in(optimizer: Any) -> Engine | None:
    """That of the `Muon` inside any of fleet's wrappers."""
    attributes = (getattr(link, "__dict__", {}) for link in internals.wrapped_optimizers(optimizer))
    return next((each["muon_engine"] for each in attributes if "muon_engine" in each), None)


def find_engine(optimizer: Any) -> Engine:
    engine = engine_in(optimizer)
    if engine is None:
        raise TypeError(f"optimizer must be a Muon, wrapped or not, but this {type(optimizer).__name__} holds none.")
    return engine
