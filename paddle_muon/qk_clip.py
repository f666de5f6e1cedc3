"""QK-clip (Kimi K2, arXiv 2507.20534): shrinks the heads whose attention logits have grown too large."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from . import internals
from .checks import require_number
from .device import Device
from .muon import find_muon
from .params.entries import Entry
from .params.infos import Band, Blocks, HeadsInfo, MLAInfo, QKVInfo


@dataclass
class _Target:
    """A parameter whose column c is multiplied by g[heads[c]] ** powers[c]."""

    entry: Entry
    heads: Tensor
    powers: Tensor

    def scales(self, gains: Tensor) -> Tensor:
        device = Device.of(gains)  # The model may have moved since it was watched.
        self.heads, self.powers = device.fetch(self.heads), device.fetch(self.powers)
        return paddle.gather(gains, self.heads) ** self.powers


class _Watch:
    """One attention layer. It is the function that the layer calls with its largest logits."""

    def __init__(self, name: str, heads: int, targets: list[_Target]) -> None:
        self.name, self.heads, self.targets = name, heads, targets
        self._largest: Tensor | None = None

    def take_largest(self) -> Tensor:
        """Since the last call, on the default device."""
        largest, self._largest = self._largest, None
        return paddle.zeros([self.heads], "float32") if largest is None else Device.default().fetch(largest)

    def __call__(self, logits: Tensor) -> None:
        if not isinstance(logits, Tensor) or list(logits.shape) != [self.heads]:
            raise ValueError(
                f"{self.name} has {self.heads} heads on this rank, so report a tensor of shape [{self.heads}], not "
                f"{getattr(logits, 'shape', type(logits).__name__)}. For [batch, heads, q, k]: logits.max([0, 2, 3])."
            )
        device = Device.of(self.targets[0].entry.param)
        with device.plain_arithmetic():
            logits, largest = internals.fp32(device.fetch(internals.flat(logits))), self.take_largest()
            # An overflowed logit would zero its head's weights for good.
            self._largest = paddle.maximum(largest, paddle.where(logits.isfinite(), logits, largest))


class QKClip:
    """After each step, scales the Q and K weights of every head whose largest logit S passed `threshold`.

    With g = threshold / S, a head with a key of its own has its Q and K multiplied by sqrt(g). Where keys are
    shared, Q takes all of g. Biases and master weights move too::

        report = QKClip(optimizer, threshold=100.0).watch(layer.qkv_proj.weight)
        report(logits.max([0, 2, 3]))   # in the layer's forward
    """

    def __init__(self, optimizer: Any, threshold: float = 100.0) -> None:
        self._threshold = require_number("threshold", threshold, positive=True)
        self._muon = find_muon(optimizer)
        if self._muon._column_scaler is not None:
            raise ValueError("This optimizer has a QKClip already. Use its watch() for every layer.")
        self._watches: list[_Watch] = []
        self._muon._column_scaler = self._take_scales

    def watch(self, *weights: Tensor) -> Callable[[Tensor], None]:
        """Takes one layer's fused QKV weight, or its Q and K weights (for MLA, q_b_proj and kv_b_proj).

        Returns a function to call in each forward pass with the largest logit of each of this rank's heads.
        """
        if len(weights) not in (1, 2):
            raise TypeError("watch takes one layer's fused QKV weight, or its Q weight and its K weight.")
        entries = [self._entry(weight) for weight in weights]
        watched = {target.entry for watch in self._watches for target in watch.targets}
        if watched & set(entries) or len(set(entries)) < len(entries):
            raise ValueError(f"{entries[0].name} is watched twice. Call watch once for each layer.")
        heads, columns = _fused(entries[0]) if len(entries) == 1 else _separate(*entries)
        targets = []
        for entry, scaled in zip(entries, columns):
            owners, powers = np.zeros(entry.param.shape[1], np.int64), np.zeros(entry.param.shape[1], np.float32)
            for by_head, power in scaled:
                owners[by_head], powers[by_head] = np.arange(heads)[:, None], power
            moved = [entry] if entry.bias is None else [entry, self._entry(entry.bias)]
            tensors = [paddle.to_tensor(array, place=Device.of(entry.param).place) for array in (owners, powers)]
            targets += [_Target(each, *tensors) for each in moved if scaled]
        self._watches.append(_Watch(entries[0].name, heads, targets))
        return self._watches[-1]

    def _entry(self, param: Tensor) -> Entry:
        entry = self._muon._entries_by_id.get(id(param))
        if entry is None or param.stop_gradient:
            raise ValueError(
                f"QKClip must scale {getattr(param, 'name', type(param).__name__)}, which this optimizer does not "
                "train. Pass trainable weights, such as layer.qkv_proj.weight, and train their biases too."
            )
        if not entry.in_model:
            raise ValueError(f"QKClip cannot find the bias of {entry.name}. Give Muon the model, as model=.")
        return entry

    def _take_scales(self) -> dict[Entry, Tensor]:
        """Each target's column scales, from the largest logits on any data rank since the last step."""
        if not self._watches:
            return {}
        largest = paddle.concat([watch.take_largest() for watch in self._watches])
        topology = self._muon._holdings.placement.topology_for_replicas()
        for transport in (topology.sharding, topology.data):
            transport.all_reduce(largest, maximum=True).wait()
        limit = paddle.full([1], self._threshold, "float32")
        gains, start = limit / paddle.maximum(largest, limit), 0
        scales: dict[Entry, Tensor] = {}
        for watch in self._watches:
            gain = internals.span(gains, start, start + watch.heads)
            scales |= {target.entry: target.scales(gain) for target in watch.targets}
            start += watch.heads
        return scales


Scaled = list[tuple[np.ndarray, float]]
"""Columns of one weight, as [heads, width], each with the power of g that they take."""


def _bands(entry: Entry, kinds: tuple[type, ...], wanted: str) -> Sequence[np.ndarray]:
    """The columns of each band of the weight's layout, as [heads, width]."""
    info, shape = entry.route.info, entry.param.shape
    by_rows = getattr(info, "param_name", "") == "o_proj" or getattr(info, "axis", 1) not in (1, -1)
    if info is None or not isinstance(info, kinds) or by_rows or len(shape) != 2 or entry.route.form.kind != "in_out":
        raise ValueError(
            f"QKClip cannot find the heads of {entry.name}. Declare it in muon_param_info_map as {wanted}."
        )
    if isinstance(info, HeadsInfo):
        info = HeadsInfo(info.head_num, "per_head")
    degree = entry.split.degree if entry.split and entry.split.axis == 1 else 1
    return [_columns(band) for band in info.cut(shape[1], degree).bands if band.role in ("q", "k", "part")]


def _columns(band: Band) -> np.ndarray:
    columns = np.full([1], band.offset)
    for count, stride in (*band.heads, (band.width, band.step)):
        columns = (columns[:, None] + stride * np.arange(count)).ravel()
    return columns.reshape(-1, band.width)


def _shares(q: np.ndarray, k: np.ndarray) -> tuple[Scaled, Scaled]:
    return ([(q, 0.5)], [(k, 0.5)]) if len(q) == len(k) else ([(q, 1.0)], [])


def _fused(entry: Entry) -> tuple[int, list[Scaled]]:
    q, k = _bands(entry, (QKVInfo,), "a QKVInfo, or pass the Q and K weights")
    for_q, for_k = _shares(q, k)
    return len(q), [for_q + for_k]


def _separate(query: Entry, key: Entry) -> tuple[int, list[Scaled]]:
    kinds, wanted = (HeadsInfo, MLAInfo, Blocks), "Blocks([head_dim] * heads), or an MLAInfo with head_split_sizes"
    q, k = _bands(query, kinds, wanted), _bands(key, kinds, wanted)
    latent = getattr(key.route.info, "param_name", "") == "kv_b_proj"
    if (len(q), len(k)) != ((2, 2) if latent else (1, 1)) or q[0].shape[1] != k[0].shape[1] or len(q[0]) % len(k[0]):
        raise ValueError(
            f"{query.name} ({query.route.info!r}) and {key.name} ({key.route.info!r}) do not have matching heads. "
            f"Pass Q first and K second, each declared as {wanted}."
        )
    for_q, for_k = _shares(q[0], k[0])
    # MLA's rotary key is shared by all heads, so the rotary part of Q takes the whole gain.
    return len(q[0]), [for_q + [(rotary, 1.0) for rotary in q[1:]], for_k]
