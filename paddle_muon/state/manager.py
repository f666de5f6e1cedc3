"""Creates the state that this rank owns, lends it to a step, and restores it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory, optimizers
from ..backends.select import make_backend
from ..core.device import Device, common_device
from ..core.interrupts import signals_deferred
from ..core.options import Options
from ..distributed.assignment import Load
from ..distributed.backend_agreement import settle_backend
from ..distributed.distributor import Distributor
from ..distributed.flat_slice_rule import FlatSliceRule
from ..distributed.mesh_distributor import BUILD_IT_LAST, MeshDistributor
from ..distributed.state_layout import laid_out
from ..distributed.topology import Topology
from ..distributed.transport import Transport
from ..ortho.methods import Orthogonalizer
from ..ortho.schedules import Schedule
from ..params.hyperparameters import Hyperparameters, adam_settings
from ..params.param_set import ParamSet
from ..params.specs import ParamSpec, with_bias_segments
from ..params.storage import overlapping
from ..rules import RULES
from ..rules.base import Rule, Slot
from . import limits
from .batches import Batch, ParamState, batch_key, make_batches
from .encodings import MASTER, encoding_for, require_encodable
from .masters import EditWatch, fingerprint, is_freed
from .offload import default_group_bytes, make_store
from .slices import StateSlice, StateSource, slices_of
from .store import State
from .views import StateViews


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


class StepCounts:
    """How many steps made an update, and how many were skipped."""

    def __init__(self) -> None:
        self.values = np.zeros(2, np.int64)
        """Both, in an array, so that Paddle's distributed checkpoint can load into them."""
        self.skipped_in_a_row = 0

    @property
    def updates(self) -> int:
        return int(self.values[0])

    @property
    def skipped(self) -> int:
        return int(self.values[1])

    def count(self, *, updated: bool) -> None:
        self.values[0 if updated else 1] += 1
        self.skipped_in_a_row = 0 if updated else self.skipped_in_a_row + 1

    def record(self) -> dict[str, int]:
        return dict(zip(("step", "skipped_steps"), self.values.tolist()))

    def restore(self, updates: int, skipped: int = 0) -> None:
        self.values[:] = updates, skipped
        self.skipped_in_a_row = 0


class StateManager:
    powers: np.ndarray
    _seen: list[Any] | None
    multi_precision = True
    other_specs: Sequence[ParamSpec] = ()
    """Of the model's parameters that are not this optimizer's."""
    is_joined = False
    """Whether a wrapper has settled the topology."""
    has_stepped = False
    loads = 0
    """How often the state was restored."""
    check_at_first_step: Callable[[], None] | None = None
    """What a load could not check yet."""
    watch: Any = None
    """Until a step has settled the rules and layouts, the `LayoutWatch` that learns them."""
    reload: Callable[[], object] | None = None
    """Until then, what loads another optimizer's state again. That fits any rules."""
    _interrupted: str | None = None
    """What was changing the weights and the state, and has not finished."""

    def __init__(
        self, specs: list[ParamSpec], options: Options, device_options: DeviceOptions, topology: Topology
    ) -> None:
        self._lock = threading.RLock()  # So that one thread cannot step while another saves.
        self.options = options
        self.device_options = device_options
        self.settings_as_built: dict[str, Any] = {}
        self.when_settled: list[Callable[[], None]] = []
        self.parameters = ParamSet([])
        self.distributor = Distributor(topology)
        self._use_device(_device_of(specs))
        self.add(specs)
        self.follow_meshes()

    def __getstate__(self) -> dict[str, Any]:
        with self.working():
            return {**vars(self), "_lock": None, "_seen": None, "when_settled": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def specs(self) -> list[ParamSpec]:
        return self.parameters.specs

    @property
    def topology(self) -> Topology:
        return self.distributor.topology

    @property
    def is_even(self) -> bool:
        return any(spec.even_slice for spec in self.specs)

    @property
    def is_provisional(self) -> bool:
        """Whether the next step may still change the rule or layout of a parameter that is trained."""
        if self.watch is None or self.reload or not self.counts.updates:
            return self.watch is not None
        return not self.params.keys() >= set(self.parameters.trainable())

    # What the state depends on: the parameters, their device and the ranks.

    def add(self, specs: Sequence[ParamSpec]) -> None:
        """Takes on more parameters, or new specs for some that have no state. That is made when it is first needed."""
        is_even = self.is_even
        specs = [laid_out(spec, self.topology, is_even) for spec in specs]
        for spec in specs:
            if not spec.param.stop_gradient:
                self.describe(spec).rule.require_workable(spec)
        if self.topology.world.carries(self.device):  # Otherwise the model has yet to move, and the first step checks.
            with self.device.plain_arithmetic():
                limits.require_nonzero_for_hyperball(specs, self.topology)
        everything = list({spec.index: spec for spec in (*self.specs, *specs)}.values())
        self.settle_backend(everything, None)
        self.parameters = ParamSet(everything, self.parameters.stepped)
        self.powers = np.concatenate([self.powers, self._first_powers(everything[len(self.powers) :])])
        self.powers[[spec.index for spec in specs]] = self._first_powers(specs)

    def step_only(self, params: Sequence[Tensor]) -> None:
        """Narrows the optimizer to some of its parameters, as Paddle's own sharders do on each rank."""
        indices = {limits.require_known(self.parameters, param).index for param in params}
        self.parameters = ParamSet(self.specs, None if len(indices) == len(self.specs) else indices)

    def replace_specs(self, changed: Sequence[ParamSpec]) -> None:
        """It drops the state, which the old specs described."""
        by_index = {spec.index: spec for spec in (*self.specs, *changed)}
        self.parameters = ParamSet(with_bias_segments(list(by_index.values())), self.parameters.stepped)
        self.drop()

    def set_option(self, name: str, value: Any) -> None:
        checked = dataclasses.replace(self.options, **{name: value})
        setattr(self.options, name, getattr(checked, name))
        if name in ("adam_beta1", "adam_beta2") and not self.has_values():
            self.powers[:] = self._first_powers(self.specs)

    def _use_device(self, device: Device) -> None:
        given = self.device_options
        backend = make_backend(given.backend, device)
        ortho = Orthogonalizer(backend, given.schedule, given.ns_method, given.ns_matmul_dtype)
        require_encodable(self.options, device)
        self.store = make_store(given.offload, given.offload_dir, device)
        device.adamw_rate_dtype  # noqa: B018 Asked now, so that no step waits for the answer.
        self.set_option("max_group_bytes", given.max_group_bytes or default_group_bytes(given.offload, device))
        self.device, self.ortho = device, ortho
        self._rules = [kind(self.options, ortho) for kind in RULES]
        self._for_flat_slices: dict[Rule, Rule] = {}
        self.drop()

    def settle_backend(self, specs: Sequence[ParamSpec], world: Transport | None) -> None:
        settle_backend(self.ortho, self.device_options.backend, self.device, specs, world, started=self.has_stepped)

    def join(self, distributor: Distributor) -> None:
        """Settles the topology. This is the only place that changes it, and it does so once."""
        if isinstance(self.distributor, MeshDistributor):
            raise ValueError(f"This Muon cannot be wrapped. {BUILD_IT_LAST}")
        if self.is_joined:
            is_plain = not (distributor.shards or self.distributor.shards or self.distributor.wrapped)
            if not is_plain or distributor.topology != self.topology:
                raise ValueError("This Muon belongs to a sharder, or to other process groups, already. Wrap a new one.")
            return
        if distributor.shards:
            self.settle_backend(self.specs, distributor.topology.world)  # The owners depend on its costs.
            self.drop()
        if distributor.topology.sharding.size > 1 and not distributor.shards:
            limits.require_no_experts(self.specs, distributor.topology)
        self.distributor, self.is_joined, self._seen = distributor, True, None

    def follow_meshes(self, *, expected: bool = False) -> None:
        """Joins auto-parallel's meshes. Paddle puts a plain parameter on one when it first meets a sharded input.

        With `expected`, it does not wait for that.
        """
        on_a_mesh = [spec.name for spec in self.specs if spec.param.is_dist()]
        if isinstance(self.distributor, MeshDistributor) or not (on_a_mesh or (expected and not self.is_joined)):
            return
        if self.is_joined:
            raise ValueError(f"{on_a_mesh[0]} is an auto-parallel tensor, but fleet has wrapped Muon. {BUILD_IT_LAST}")
        with self.working():
            source = self._copied_to_host() if self.has_values() else None
            self.join(MeshDistributor())
            if source:
                self.restore(source, self.topology.world)

    def _copied_to_host(self) -> StateSource:
        vectors = {}
        for part in self.lent_slices(write=False):
            vectors[part.spec.index, part.slot.name] = memory.moved(part.values.clone(), paddle.CPUPlace())
        indices, powers = [spec.index for spec in self.params], dict(enumerate(self.powers))
        updates, skipped = self.counts.values.tolist()
        return StateSource(indices, lambda part: part.fill_from_whole(vectors), powers, updates, skipped)

    # Creating it.

    def drop(self) -> None:
        self.store.clear()
        self.distributor.reset()
        self.params: dict[ParamSpec, ParamState] = {}
        """Every parameter that has state, on this rank or on another."""
        self.batches: list[Batch] = []
        self.views = StateViews()
        self.edits = EditWatch()
        self.counts = StepCounts()
        self.powers = self._first_powers(self.specs)
        """By `ParamSpec.index`, beta1 and beta2 to the power of the next step's number, as in Paddle's AdamW."""
        self.started = False
        """Whether a step was taken, or state was loaded. Until then, master weights follow the weights."""
        self._stored: list[Batch] = []
        """The batches before the long ones were cut. Each is one key of the store."""
        self._allocated = 0
        self._following: list[Batch] = []
        self._seen = None

    def _first_powers(self, specs: Sequence[ParamSpec]) -> np.ndarray:
        betas = [adam_settings(self.options, spec.group)[:2] for spec in specs]
        return np.array(betas, np.float32).reshape(-1, 2)

    def describe(self, spec: ParamSpec) -> ParamState:
        """The rule and the state that the parameter needs, as it is now."""
        rule: Rule = next(rule for rule in self._rules if rule.applies_to(spec))
        if spec.state_slice:
            rule = self._for_flat_slices.setdefault(rule, FlatSliceRule(rule, self.topology))
        slots = rule.slots(spec)
        if self._needs_master(spec):
            slots.append(Slot.like(spec, MASTER))
        encodings = {slot.name: encoding_for(spec, slot, self.options) for slot in slots}
        return ParamState(rule, {slot.name: slot for slot in slots}, encodings, spec.param.dtype)

    def _needs_master(self, spec: ParamSpec) -> bool:
        return self.multi_precision and spec.param.dtype in memory.HALF

    def _recast(self) -> list[ParamSpec]:
        """Those whose dtype, or need of a master, has changed since their state was planned."""
        return [
            spec
            for spec, planned in self.params.items()
            if planned.dtype != spec.param.dtype or (MASTER in planned.slots) != self._needs_master(spec)
        ]

    @property
    def _is_untouched(self) -> bool:
        return not (self.started or self.views.ever_handed_out)

    def has_values(self) -> bool:
        """Whether dropping the state would lose anything. Paddle's loader fills views of it without telling us."""
        return self.started or self.has_moments()

    def has_moments(self) -> bool:
        """Whether any is not zero. It waits for the device."""
        if self._is_untouched:
            return False
        with self.device.plain_arithmetic():
            self.views.take_in()
            return any(part.values.clone().numpy().any() for part in self.resting_slices() if part.slot.name != MASTER)

    def assign(self, specs: Sequence[ParamSpec], owners: Any = None) -> None:
        """Gives owners and batches to those of `specs` that have none. It allocates no state."""
        recast = self._recast()
        if recast and self.has_values():
            spec = recast[0]
            raise RuntimeError(
                f"{spec.name} was {memory.dtype_name(self.params[spec].dtype)} when its state was made, and "
                f"is now {memory.dtype_name(spec.param.dtype)} (multi_precision={self.multi_precision}). Cast the "
                "model before the first step, or build a new optimizer."
            )
        has_frozen = self._is_untouched and not self.params.keys() <= set(specs)
        if recast or (has_frozen and not self.distributor.has_gradients):
            self.drop()
        new = {spec: self.describe(spec) for spec in specs if spec not in self.params}
        if not new:
            return
        limits.require_steppable(list(new))
        for spec, kind in new.items():
            kind.rule.require_workable(spec)
        limits.require_in_place(list(new), self.device)
        unit_loads = {spec: Load(kind.rule.cost(spec), kind.unit_bytes) for spec, kind in new.items()}
        settings = Hyperparameters(list(new), self.options).read(1.0).tolist()
        keys = {spec: batch_key(spec, new[spec], row) for spec, row in zip(new, settings)}
        for first, second in self._sharing_memory(list(new)):  # In batches of their own, they are updated in turn.
            keys |= {first: first, second: second}
        stored = make_batches(self.distributor.assign(unit_loads, owners), new, keys, self.options.max_elements)
        batches = [batch for long in stored for batch in long.cut(self.options.max_elements)]
        self.params |= new
        self.batches += batches
        self._stored += stored
        self._following += [batch for batch in batches if MASTER in batch.slots]
        self._seen = None

    def _sharing_memory(self, specs: Sequence[ParamSpec]) -> list[tuple[ParamSpec, ParamSpec]]:
        specs = [spec for spec in specs if not spec.flat_slice]
        return [(specs[i], specs[j]) for i, j in overlapping([spec.param for spec in specs])]

    def require_no_update_lost(self, specs: Sequence[ParamSpec]) -> None:
        """Of parameters that share memory, each must be updated in that memory, on this rank, and after the other."""
        alone = {batch.slices[0].spec for batch in self.batches if len(batch.slices) == 1 and MASTER not in batch.slots}
        for first, second in self._sharing_memory(specs):
            if self.topology.sharding.size > 1 or not {first, second} <= alone:
                raise ValueError(
                    f"{first.name} and {second.name} are two parameters in the same memory, so one's update would "
                    "replace the other's. To tie weights, give both layers one parameter: b.weight = a.weight."
                )

    def allocate(self) -> None:
        """Makes the state that is missing, and brings the master weights that still follow up to date."""
        if self._allocated < len(self._stored):
            self.store.add({batch: batch.sizes() for batch in self._stored[self._allocated :]})
            self._allocated = len(self._stored)
        # A master that was loaded in place rounds to its weight, and so is kept.
        for batch, state in self.lend(self._following):
            self.edits.take_in(batch, state)

    def start(self) -> None:
        """From now on the weights follow their masters, unless they are edited."""
        if self._is_untouched:  # A group's betas may have been edited.
            self.powers[:] = self._first_powers(self.specs)
        for batch in self._following:
            self.edits.remember(batch, batch.weights())
        self._following, self.started = [], True

    def mark_current(self) -> None:
        self._seen = self._observe()

    def is_current(self) -> bool:
        """Whether nothing that the state depends on has changed since `mark_current`."""
        return self._seen == self._observe()

    def _observe(self) -> list[Any]:
        """A parameter that is cast or moved has a new address."""
        seen: list[Any] = [self.parameters, self.multi_precision]
        for param in self.parameters.params:
            settings = param.stop_gradient, getattr(param, "need_clip", True), getattr(param, "regularizer", None)
            seen.append((param.is_dist() or param.data_ptr(), param.dtype, settings))
        return seen

    def owners_hold(self) -> bool:
        """Whether the next step keeps the owners: no parameter was cast, moved or frozen since they were chosen."""
        if self.is_current():
            return True
        moved = any(Device.of(spec.storage) is not self.device for spec in self.params)
        frozen = self._is_untouched and not self.params.keys() <= set(self.parameters.trainable())
        return not (moved or frozen or self._recast())

    # Lending it.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Every use of the state is inside this. Until there is state, it follows a model that has moved."""
        if not self.started and (device := _device_of(self.specs)) is not self.device:
            if self._allocated:
                limits.require_in_place(list(self.params), self.device)
            self._use_device(device)
        with signals_deferred(), self._lock, self.device.plain_arithmetic():
            if self.views.watched:
                self.views.take_in()
            yield
            if self.views.watched:  # Their holder may read them at any time.
                self.store.synchronize()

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

    def lend(
        self,
        batches: Sequence[Batch],
        *,
        write: bool = True,
        returned: Callable[[Batch], None] = lambda _: None,
        in_step: bool = False,
    ) -> Generator[tuple[Batch, State], None, None]:
        """Each batch with its state on the device, in fp32. The caller must run it to its end, or close it.

        It calls `returned` for each batch once its weights will not be read again. In a step, a backend that
        `converts` gets half-precision momentum as it is.
        """
        fused = self.ortho.backend.state_passes if in_step else None
        with contextlib.closing(self.store.lend([batch.state_range for batch in batches], write=write)) as states:
            for number, stored in enumerate(states):
                batch = batches[number]
                state = batch.decode(stored, fused) if batch.is_encoded else stored
                yield batch, state
                if write and batch.is_encoded:
                    batch.encode(state, stored, fused)
                returned(batch)

    def lent_slices(self, *, write: bool) -> Iterator[StateSlice]:
        """All the state, on the device and in fp32, a batch at a time. Each slice is valid until the next."""
        for batch, state in self.lend(self.batches, write=write):
            yield from slices_of(batch, state, self.params, encoded=False)
            if write and batch.has_compact_master:  # The weight is half of what was written.
                memory.scatter(state[MASTER], weights := [owned.weight() for owned in batch.slices])
                for owned, weight in zip(batch.slices, weights):
                    owned.put_back(weight)

    def resting_slices(self) -> Iterator[StateSlice]:
        """Live views, as and where the store keeps them: one for each slot of each parameter that has a slice here."""
        for batch in self._stored:
            yield from slices_of(batch, self.store.home(batch), self.params, encoded=True)

    # Saving and restoring it.

    @contextlib.contextmanager
    def saving(self, *, alone: bool = False) -> Iterator[StateManager]:
        """Every trainable parameter has state inside this. The masters stay as they are: an edit may yet be undone.

        A rank that may be `alone` in saving gives no owners to what was thawed: the others might choose differently.
        """
        with self.working():
            self.require_whole()
            self.follow_meshes()
            self.distributor.wait_for_weights()
            specs = self.parameters.trainable()
            self.assign(
                [spec for spec in specs if spec in self.params] if alone and self.distributor.gradients else specs
            )
            self.allocate()
            yield self

    def edited_batches(self) -> list[Batch]:
        """Those whose half-precision weights may have been edited since their last update. It waits for the device."""
        return self.edits.edited([batch for batch in self.batches if MASTER in batch.slots and self.started])

    def fingerprints(self, indices: Container[int]) -> dict[ParamSpec, int]:
        """Of the parts of those parameters that this rank owns."""
        slices = (owned for batch in self._stored for owned in batch.slices)
        return {owned.spec: fingerprint(owned) for owned in slices if owned.spec.index in indices}

    def take_in_edits(self) -> None:
        for batch, state in self.lend(self.edited_batches()):
            self.edits.take_in(batch, state)
            self.edits.remember(batch, None if is_freed(batch) else batch.weights())

    def slices_with_edits(self) -> Iterator[StateSlice]:
        """As `lent_slices`, with the masters that the next step would start from."""
        edited = set(self.edited_batches())
        for batch, state in self.lend(self.batches, write=False):
            if batch in edited:
                state = {**state, MASTER: state[MASTER].clone()}
                self.edits.take_in(batch, state, for_good=False)
            yield from slices_of(batch, state, self.params, encoded=False)

    def restore(self, source: StateSource, world: Transport) -> None:
        """Replaces the state. Every rank of `world` must call it. If one of them fails, all raise."""
        with self.working():
            with world.together():
                source.require_sound()
            self._make_room(source, world)
            with self.changing("A load"), world.together():
                if source.load_weights:
                    source.load_weights()
                    self.distributor.wait_for_weights()
                for part in self.resting_slices() if source.encoded else self.lent_slices(write=True):
                    source.fill(part)
                for load in filter(None, (source.load_settings, source.load_scheduler)):
                    load()
                self.powers[:] = self._first_powers(self.specs)
                for index, powers in source.powers.items():
                    self.powers[index] = powers
                self.counts.restore(source.updates, source.skipped)
                found = self.fingerprints(source.edited_weights)
                edited = {spec for spec in found if found[spec] == source.edited_weights[spec.index]}
                for batch in self.batches:
                    if MASTER in batch.slots:
                        self.edits.remember_loaded(batch, edited)
                self._following, self.started, self._seen = [], True, None
                self.check_at_first_step, self.reload = source.check_at_first_step, None
                self.loads += 1

    def _make_room(self, source: StateSource, world: Transport) -> None:
        """If this fails, it has lost something only if there was state."""
        has_others = not {spec.index for spec in self.params} <= set(source.indices)
        differs = source.as_saved or source.has_other_owners or has_others or self._recast()
        afresh = any(world.share(bool(differs)))  # Choosing owners takes every rank.
        had_values, was_interrupted, before = self.has_values(), self._interrupted, self.specs
        try:
            with self.changing("A load") if had_values else contextlib.nullcontext(), world.together():
                self.distributor.wait_for_weights()
                if was_interrupted:  # Its gradients may be half reduced.
                    self.distributor.clear(self.parameters.params, set_to_zero=False)
                if afresh:
                    self.replace_specs(source.as_saved)
                self.assign([self.specs[index] for index in source.indices], source.owners if afresh else None)
                if self.distributor.gradients:
                    self.distributor.gradients.prepare()
                self.allocate()
        except Exception:
            if not had_values:
                self.replace_specs(before)
            raise


def _device_of(specs: Sequence[ParamSpec]) -> Device:
    """Frozen parameters may be elsewhere."""
    trainable = [spec for spec in specs if spec.size and not spec.param.stop_gradient]
    return common_device({spec.name: spec.storage for spec in trainable or specs[:1]})


def state_in(optimizer: Any) -> StateManager | None:
    """That of the `Muon` inside any of Paddle's wrappers."""
    muon = optimizers.muon_in(optimizer)
    return None if muon is None else muon.muon_state


def find_state(optimizer: Any) -> StateManager:
    state = state_in(optimizer)
    if state is None:
        raise TypeError(f"optimizer must be a Muon, wrapped or not, but this {type(optimizer).__name__} holds none.")
    return state
