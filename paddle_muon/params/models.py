"""Reads the `model` argument."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle import nn

from .._paddle.sublayers import unwrap

OneOrMoreModels = nn.Layer | Sequence[nn.Layer] | Mapping[str, nn.Layer]


class Models(nn.LayerDict):
    """Several models. Each one's names start with its key, or its position in a list."""


def as_model(model: Any) -> nn.Layer:
    if isinstance(model, nn.Layer):
        return model
    listed = isinstance(model, (list, tuple))
    members = {str(number): each for number, each in enumerate(model)} if listed else model
    if not isinstance(members, Mapping) or not all(isinstance(each, nn.Layer) for each in members.values()):
        found = next(each for each in members.values() if not isinstance(each, nn.Layer)) if listed else model
        raise TypeError(f"model must be a paddle.nn.Layer, or a list or a dict of them, not {type(found).__name__}.")
    if not members or not all(isinstance(key, str) and key for key in members):
        raise ValueError("A list or a dict for model= must hold a model, and a dict's keys must be names.")
    return Models({key: unwrap(each) for key, each in members.items()})
