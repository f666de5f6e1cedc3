"""Finds what of a checkpoint fits the model, the optimizer and the scheduler that it is loaded into."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle.optimizer.lr import LRScheduler

from .._paddle import memory
from ..core.notices import logger, warn
from ..params.forms import Split, build_layout
from ..params.specs import ParamSpec, lay_out
from ..state.manager import StateManager
from . import choices, schedulers, settings
from . import manifest as manifests
from .inventory import ModelTensor
from .manifest import DamagedError, Manifest
from .parts import whole_shape
from .state_dict import match, require_slots, some

_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}


def require_same_tensors(root: Path, manifest: Manifest, held: Iterable[str], everywhere: set[str]) -> None:
    missing = sorted(set(held) - manifest.weights.keys() - manifest.aliases.keys())
    unknown = sorted(manifest.weights.keys() - {manifest.aliases.get(name, name) for name in everywhere})
    problems = [f"lacks {some(missing)}"] * bool(missing)
    problems += [f"has {some(unknown)}, which the model lacks"] * bool(unknown)
    if problems:
        raise ValueError(
            f"{root / manifests.NAME} {', and '.join(problems)}. Build the model as it was when saved, or load what "
            "matches with strict=False."
        )


class Selection:
    """What a load will read. With `strict`, anything that does not fit raises; otherwise it is left out."""

    def __init__(
        self, root: Path, manifest: Manifest, held: dict[str, ModelTensor], everywhere: set[str], strict: bool
    ) -> None:
        self._path, self._manifest, self._held, self._strict = root / manifests.NAME, manifest, held, strict
        self._saved, self._everywhere = manifest.weights, everywhere
        self._saved |= {alias: self._saved[name] for alias, name in manifest.aliases.items() if alias in held}
        self.weights: list[str] = []
        self.states: dict[ParamSpec, str] = {}
        self.as_saved: list[ParamSpec] = []
        """New specs, for those whose saved rule or layout differs from today's."""
        self.load_scheduler: Callable[[], None] | None = None
        self.load_settings: Callable[[], None] | None = None
        self._fresh: list[str] = []
        if strict:
            require_same_tensors(root, manifest, held, everywhere)

    def key(self, kind: str, name: str) -> str:
        """Of a tensor in the checkpoint. A weight that was tied is stored under one of its names."""
        return f"{kind}/{self._manifest.aliases.get(name, name)}"

    def _if_it_fits(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._strict else _leaving_out_misfits()

    def add_scheduler(self, scheduler: LRScheduler) -> None:
        def outline(state: Any) -> Any:
            return {key: outline(value) if isinstance(value, dict) else None for key, value in state.items()}

        saved, now = self._manifest.scheduler or {}, schedulers.record(scheduler)
        if saved.get("type") == now["type"] and outline(saved) == outline(now):
            self.load_scheduler = schedulers.loader(scheduler, saved["state"], saved["attributes"])
        if self.load_scheduler:
            return
        if self._strict:  # A constant rate may follow a schedule; the reverse would silently start the schedule over.
            raise ValueError(
                f"{self._path} has no state for a {type(scheduler).__name__}. Load with the learning rate "
                "that was saved, or with a constant one, and then call set_lr_scheduler."
            )
        self._fresh.append("the learning rate scheduler")

    def add_settings(self, muon: Any) -> None:
        with self._reading_record("settings"):
            self.load_settings = settings.loader(muon, self._manifest.settings)

    def add_states(self, state: StateManager) -> None:
        held, parameters = self._held, self._manifest.parameters
        found = {item.spec: name for name, item in held.items()}
        names = {spec: found[spec] for spec in state.specs if spec in found}
        was_frozen = set(self._manifest.frozen)
        needed = [spec for spec in state.parameters.trainable() if names[spec] not in was_frozen]
        if self._strict:
            here = [name for name in parameters if name in held or name not in self._everywhere]
            frozen = {name for name, item in held.items() if item.tensor.stop_gradient and not item.spec}
            match(here, needed, names, frozen)
        for spec, name in names.items():
            if name in parameters:
                with self._if_it_fits():
                    self._add_state(state, spec, name)
        self._fresh += [f"the state of {names[spec]}" for spec in needed if spec not in self.states]

    def _add_state(self, state: StateManager, spec: ParamSpec, name: str) -> None:
        about = self._manifest.parameters[name]
        self._require_fit("model", name, spec.param.shape, spec.split, spec.param.dtype)
        with self._reading_record(name):
            saved = choices.restore(spec, about)
            slots = state.describe(saved or spec).slots
            require_slots(spec, about["slots"], slots)
        for slot in slots.values():
            self._require_fit(slot.name, name, slot.shape, slot.split, "float32")
        self.states[spec] = name
        if saved:
            self.as_saved.append(saved)

    def add_weights(self, *, convert: bool) -> None:
        """With `convert`, one floating-point dtype may be read as another."""
        self._repair_splits()
        for name, item in self._held.items():
            if name in self._saved:
                with self._if_it_fits():
                    dtype, saved = memory.dtype_name(item.tensor.dtype), self._saved[name].dtype
                    dtype = saved if convert and {dtype, saved} <= _BITS.keys() else dtype
                    self._require_fit("model", name, item.tensor.shape, item.split, dtype)
                    self.split(name)  # It may raise.
                    self.weights.append(name)
        elsewhere = (self._everywhere - self._held.keys()) & self._saved.keys()
        if self._held and not (self.weights or elsewhere):
            raise ValueError(
                f"No tensor in {self._path} has a name and shape of the model's: it has {some(list(self._saved))}, "
                f"and the model has {some(list(self._held))}. Pass the very layer that was saved."
            )

    def _record(self, name: str) -> dict[str, Any] | None:
        return self._manifest.parameters.get(name) or self._manifest.layouts.get(name)

    def _repair_splits(self) -> None:
        """A fused weight may have been saved without its layout, as frozen ones were in formats 1 and 2."""
        names = {id(item.tensor): name for name, item in self._held.items()}
        for name, item in self._held.items():
            stored, spec = self._saved.get(name), item.known
            if not (stored and stored.split and spec and spec.choice.info) or self._record(name):
                continue
            with self._if_it_fits():
                choice = spec.choice
                _, stored.split = build_layout(name, stored.shape, choice.form, choice.info, choice.mode, stored.split)
                bias = self._saved.get(names.get(id(spec.bias), ""))
                if bias and bias.split and stored.split and sum(bias.split.segments) == sum(stored.split.segments):
                    bias.split = replace(bias.split, segments=stored.split.segments)

    def split(self, name: str, specs: Sequence[ParamSpec] = ()) -> Split | None:
        """A fused weight's shard holds a share of each of its parts. The optimizer or the checkpoint knows those.

        `specs` are the optimizer's, once it has taken on the saved layouts.
        """
        item, theirs, record = self._held[name], self._saved[name].split, self._record(name)
        ours = specs[item.spec.index].split if item.spec and item.known and specs else item.split
        if (
            ours is None
            or item.spec in self.states
            or len(ours.segments) > 1
            or (item.known and item.known.choice.info)
        ):
            return ours
        if theirs:
            if any(length * theirs.degree % ours.degree for length in theirs.segments):
                raise ValueError(f"{ours.degree} tensor-parallel ranks cannot share the parts of {name} equally.")
            return replace(ours, segments=tuple(length * theirs.degree // ours.degree for length in theirs.segments))
        weight = name.removesuffix("bias") + "weight"
        if (
            name.endswith("bias") and weight in self._held and weight in self._saved
        ):  # A bias is dealt out as its weight's columns are.
            columns = self.split(weight, specs)
            shared = columns and sum(columns.segments) == sum(ours.segments)
            return replace(ours, segments=columns.segments) if columns and shared else ours
        with self._reading_record(name):
            return lay_out(name, item.tensor, choices.saved_choice(name, record))[1] if record else ours

    @contextlib.contextmanager
    def _reading_record(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError, OverflowError) as error:
            raise manifests.damaged(self._path, f"{name}: {error!r}") from None
        except ValueError as error:
            raise ValueError(f"{self._path}: {error}") from None

    def _require_fit(self, kind: str, name: str, shape: Any, split: Split | None, dtype: Any) -> None:
        path, stored = self._path, self._manifest.tensors.get(self.key(kind, name))
        what = name if kind == "model" else f"{name}'s {kind}"
        if stored is None:
            raise manifests.damaged(path, f"it lacks {what}")
        needed = (memory.dtype_name(dtype), whole_shape(shape, split))
        if (stored.dtype, stored.whole_shape) != needed:
            raise ValueError(
                f"{what} is {stored.dtype} {stored.whole_shape} in {path}, but {needed[0]} {needed[1]} here. "
                "Build and cast the model as it was when saved, or load what matches with strict=False."
            )
        if split and stored.split and split.axis != stored.split.axis:
            raise ValueError(
                f"{what} is split along axis {stored.split.axis} in {path}, but {split.axis} here. "
                "Load and save it on one process first."
            )

    def report(self) -> None:
        """Warns of all that was not loaded as it was saved. The debug log has the lists in full."""
        dtypes = {
            name: (self._saved[name].dtype, memory.dtype_name(self._held[name].tensor.dtype)) for name in self.weights
        }
        lists = {
            "Not loaded": [name for name in self._held if name not in dtypes],
            "Started afresh": self._fresh,
            "In the checkpoint, but not used": [
                name
                for name in self._saved
                if name not in dtypes and (name in self._held or name not in self._everywhere)
            ],
            "Rounded to the model's dtype": [
                name for name, (saved, here) in dtypes.items() if saved != here and _BITS[saved] >= _BITS[here]
            ],
        }
        if not any(lists.values()):
            return
        for title, names in {"Loaded": self.weights, **lists}.items():
            logger().debug("%s: %s", title, ", ".join(names) or "nothing")
        loaded = f"Loaded {len(self.weights)} of the model's {len(self._held)} tensors from {self._path.parent}."
        warn(" ".join([loaded, *(f"{title}: {some(names, 20)}." for title, names in lists.items() if names)]))


@contextlib.contextmanager
def _leaving_out_misfits() -> Iterator[None]:
    try:
        yield
    except DamagedError:
        raise
    except ValueError:
        pass
