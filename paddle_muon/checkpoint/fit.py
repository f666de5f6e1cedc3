"""Checks that a checkpoint fits the model, the optimizer and the scheduler that it is loaded into."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from paddle.optimizer.lr import LRScheduler

from .. import internals
from ..engine import Engine
from ..params.forms import Split
from ..params.specs import ParamSpec
from . import choices, schedulers
from . import manifest as manifests
from .manifest import Manifest
from .parts import whole_shape
from .state_dict import require_slots, some


def require_same_tensors(root: Path, manifest: Manifest, held: Iterable[str], everywhere: set[str]) -> None:
    saved = {key.removeprefix("model/") for key in manifest.tensors if key.startswith("model/")}
    missing, unknown = sorted(set(held) - saved), sorted(saved - everywhere)
    if missing or unknown:
        problems = [f"lacks {some(missing)}"] * bool(missing) + [f"has {some(unknown)}, which the model lacks"] * bool(
            unknown
        )
        raise ValueError(f"{root / manifests.NAME} {', and '.join(problems)}. Build the model as it was when saved.")


def require_same_scheduler(root: Path, manifest: Manifest, scheduler: LRScheduler | None) -> None:
    def outline(state: Any) -> Any:
        return {key: outline(value) if isinstance(value, dict) else None for key, value in state.items()}

    # A constant rate may follow a schedule; the reverse would silently start the schedule over.
    if scheduler is None:
        return
    saved, now = manifest.scheduler or {}, schedulers.record(scheduler)
    if saved.get("type") != now["type"] or outline(saved) != outline(now):
        raise ValueError(
            f"{root / manifests.NAME} has no state for a {type(scheduler).__name__}. Load with the learning rate "
            "that was saved, or with a constant one, and then call set_lr_scheduler."
        )


def restored_choices(
    root: Path, manifest: Manifest, specs: list[ParamSpec], names: dict[ParamSpec, str], engine: Engine
) -> Iterator[tuple[ParamSpec, ParamSpec]]:
    """Checks each parameter's saved state. Yields those whose saved choice differs."""
    for spec in specs:
        name, about = names[spec], manifest.parameters[names[spec]]
        require_fit(root, manifest, "model", name, spec.param.shape, spec.split, spec.param.dtype)
        try:
            saved = choices.restore(spec, about)
            slots = engine.describe_state(saved or spec).slots
            require_slots(spec, about["slots"], slots)
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise manifests.damaged(root / manifests.NAME, f"{name}: {error!r}") from None
        except ValueError as error:
            raise ValueError(f"{root / manifests.NAME}: {error}") from None
        for slot in slots.values():
            require_fit(root, manifest, slot.name, name, slot.shape, slot.split, "float32")
        if saved:
            yield spec, saved


def require_fit(
    root: Path, manifest: Manifest, kind: str, name: str, shape: Any, split: Split | None, dtype: Any
) -> None:
    path, stored = root / manifests.NAME, manifest.tensors.get(f"{kind}/{name}")
    what = name if kind == "model" else f"{name}'s {kind}"
    if stored is None:
        raise manifests.damaged(path, f"it lacks {what}")
    needed = (internals.dtype_name(dtype), whole_shape(shape, split))
    if (stored.dtype, stored.whole_shape) != needed:
        raise ValueError(
            f"{what} is {stored.dtype} {stored.whole_shape} in {path}, but {needed[0]} {needed[1]} here. "
            "Build and cast the model as it was when saved."
        )
    if split and stored.split and split.axis != stored.split.axis:
        raise ValueError(
            f"{what} is split along axis {stored.split.axis} in {path}, but {split.axis} here. "
            "Load and save it on one process first."
        )
