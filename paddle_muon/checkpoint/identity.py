"""Checks that state which is keyed by position reaches the parameter that it was saved for.

A parameter that `model=` does not hold has no lasting name: Paddle's generated ones change when a model is built
twice. So a state dict records a checksum of some of its values, and its place in the order of those names.
"""

from __future__ import annotations

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from .._paddle import memory
from ..core.device import Device
from ..core.notices import warn
from ..params.specs import ParamSpec

_SAMPLES = 32
_WAY_OUT = "List the parameters as they were listed when saved, and load the model's weights first. Or pass model=."


def describe(specs: Sequence[ParamSpec]) -> dict[ParamSpec, dict[str, Any]]:
    unnamed = [spec for spec in specs if not spec.in_model]
    samples, places = _samples(unnamed), _places(unnamed)
    return {spec: {"sample": samples.get(spec), "order": places[spec]} for spec in unnamed}


def _places(specs: Sequence[ParamSpec]) -> dict[ParamSpec, int]:
    """Among the parameters of the same shape, since only those could be mixed up."""

    def by_numbers(spec: ParamSpec) -> list[Any]:
        return [int(part) if part.isdigit() else part for part in re.split(r"([0-9]+)", spec.param.name)]

    counts: Counter[tuple[int, ...]] = Counter()
    places = {}
    for spec in sorted(specs, key=by_numbers):
        places[spec] = counts[tuple(spec.shape)]
        counts[tuple(spec.shape)] += 1
    return places


def _samples(specs: Sequence[ParamSpec]) -> dict[ParamSpec, int]:
    weights = {spec: memory.local(spec.param) for spec in specs if not spec.flat_slice}
    weights = {spec: weight for spec, weight in weights.items() if memory.has_values(weight)}
    device, picked = Device.default(), []
    for weight in weights.values():
        with Device.of(weight).plain_arithmetic():
            size = math.prod(weight.shape)
            spread = ((_SAMPLES, size // _SAMPLES),) if size >= _SAMPLES else ((size, 1),)
            picked.append(device.fetch(memory.strided(memory.flat(weight), 0, spread).contiguous().astype("float32")))
    if not picked:
        return {}
    rows = np.split(paddle.concat(picked).numpy(), np.cumsum([each.shape[0] for each in picked]))
    # Negative if the values are all equal, as in a new bias. Those could be any parameter's.
    return {spec: zlib.crc32(row.tobytes()) * (1 if np.ptp(row) else -1) for spec, row in zip(weights, rows)}


def require_same_parameters(
    saved: Mapping[ParamSpec, Mapping[str, Any]], keys: Mapping[ParamSpec, str]
) -> Callable[[], None] | None:
    """Raises if state is about to be mixed up. If the weights may come later, returns a check for the first step."""
    saved = {spec: about for spec, about in saved.items() if about.get("sample") is not None and not spec.in_model}
    owners = Counter((about["sample"], *spec.shape) for spec, about in saved.items())

    def unconfirmed(specs: Sequence[ParamSpec]) -> list[ParamSpec]:
        samples = _samples(specs)
        changed = [spec for spec in specs if samples.get(spec) != saved[spec]["sample"]]
        for spec in changed:
            if samples.get(spec, 0) > 0 and owners[(samples[spec], *spec.shape)]:
                raise ValueError(f"{spec.name} would get the state of another parameter, {keys[spec]}. {_WAY_OUT}")
        return changed

    later, places = unconfirmed(list(saved)), _places(list(saved))
    doubtful = set(later) | {spec for spec, about in saved.items() if owners[(about["sample"], *spec.shape)] > 1}
    for spec in saved:
        if spec in doubtful and places[spec] != saved[spec]["order"]:
            raise ValueError(f"{spec.name} is {keys[spec]}, but the parameters were saved in another order. {_WAY_OUT}")

    def at_first_step() -> None:
        if changed := unconfirmed(later):
            warn(
                f"{changed[0].name} does not have the values that {keys[changed[0]]} had when its state was saved, "
                "so the state may be another parameter's. Pass model= to have state matched by name."
            )

    return at_first_step if later else None
