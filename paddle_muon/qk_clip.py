"""QK-clip (Kimi K2, arXiv 2507.20534): shrinks the heads whose attention logits have grown too large."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ._paddle import memory, optimizers
from .core.device import Device
from .core.validation import require_number
from .params.infos import Band, Blocks, HeadsInfo, MLAInfo, QKVInfo
from .params.specs import ParamSlice, ParamSpec
from .params.storage import storage
from .state.manager import find_state
from .step.engine import WeightEdits


@dataclass
class _Target:
    """A parameter whose column c is multiplied by g[heads[c]] ** powers[c]."""

    spec: ParamSpec
    heads: Tensor
    powers: Tensor

    def scales(self, gains: Tensor) -> Tensor:
        device = Device.of(gains)  # The model may have moved since it was watched.
        self.heads, self.powers = device.fetch(self.heads), device.fetch(self.powers)
        return paddle.gather(gains, self.heads) ** self.powers


class _Watch:
    """One attention layer. It is the function that the layer calls with its largest logits."""

    def __init__(self, specs: Sequence[ParamSpec]) -> None:
        self.specs, self.name = specs, specs[0].name
        self.heads = 0
        """Zero while the first pass has yet to show the layout."""
        self.targets: list[_Target] = []
        self._largest: Tensor | None = None

    def take_largest(self) -> Tensor:
        """Since the last call, on the default device."""
        largest, self._largest = self._largest, None
        return paddle.zeros([self.heads], "float32") if largest is None else Device.default().fetch(largest)

    def __call__(self, logits: Tensor) -> None:
        if not self.heads and isinstance(logits, Tensor) and logits.ndim == 1:
            self.heads = logits.shape[0]
        if not isinstance(logits, Tensor) or list(logits.shape) != [self.heads]:
            raise ValueError(
                f"{self.name} has {self.heads} heads on this rank, so report a tensor of shape [{self.heads}], not "
                f"{getattr(logits, 'shape', type(logits).__name__)}. For [batch, heads, q, k]: logits.max([0, 2, 3])."
            )
        device = Device.of(storage(self.specs[0].param))
        with device.plain_arithmetic():
            logits, largest = memory.fp32(device.fetch(memory.flat(logits))), self.take_largest()
            # An overflowed logit would zero its head's weights for good.
            self._largest = paddle.maximum(largest, paddle.where(logits.isfinite(), logits, largest))


class QKClip:
    """After each step, scales the Q and K weights of every head whose largest logit S passed `threshold`.

    With g = threshold / S, a head with a key of its own has its Q and K multiplied by sqrt(g). Where keys are
    shared, Q takes all of g. Biases and master weights move too.

    Args:
        optimizer: A `Muon` that was built with `model=`, wrapped or not. It can have one `QKClip`.
        threshold: The largest attention logit to allow.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Muon, QKClip, QKVInfo
        >>> qkv_proj = paddle.nn.Linear(64, 3 * 64)
        >>> optimizer = Muon(model=qkv_proj, muon_param_info_map={"weight": QKVInfo(4, order="concatenated")})
        >>> report = QKClip(optimizer, threshold=100.0).watch(qkv_proj.weight)
        >>> logits = paddle.randn([8, 4, 16, 16])  # In the layer's forward: [batch, heads, queries, keys].
        >>> report(logits.max([0, 2, 3]))
    """

    def __init__(self, optimizer: Any, threshold: float = 100.0) -> None:
        self._threshold = require_number("threshold", threshold, positive=True)
        self._state = find_state(optimizer)
        engine = optimizers.muon_in(optimizer).muon_engine
        if engine.weight_edits is not None:
            raise ValueError("This optimizer has a QKClip already. Use its watch() for every layer.")
        self._watches: list[_Watch] = []
        engine.weight_edits = self._take_edits

    def watch(self, *weights: Tensor) -> Callable[[Tensor], None]:
        """Watches one attention layer.

        Args:
            weights: Its fused QKV weight, or its Q weight and its K weight. For MLA, `q_b_proj`'s and `kv_b_proj`'s.

        Returns:
            A function to call in each forward pass with the largest logit of each of this rank's heads.
        """
        if len(weights) not in (1, 2):
            raise TypeError("watch takes one layer's fused QKV weight, or its Q weight and its K weight.")
        specs = [self._spec(weight) for weight in weights]
        watched = {spec.index for watch in self._watches for spec in watch.specs}
        if watched & {spec.index for spec in specs} or len(set(specs)) < len(specs):
            raise ValueError(f"{specs[0].name} is watched twice. Call watch once for each layer.")
        watch = _Watch(specs)
        if not self._state.watch or all(spec.choice.info for spec in specs):
            self._aim(watch)
        self._watches.append(watch)
        return watch

    def _aim(self, watch: _Watch) -> None:
        """Finds each head's columns, by the layouts that the weights have now."""
        specs = [self._state.specs[spec.index] for spec in watch.specs]
        heads, columns = _fused(specs[0]) if len(specs) == 1 else _separate(*specs)
        if watch.heads not in (0, heads):
            raise ValueError(f"{watch.name} has {heads} heads on this rank, but {watch.heads} logits were reported.")
        targets = []
        for spec, scaled in zip(specs, columns):
            owners, powers = np.zeros(spec.param.shape[1], np.int64), np.zeros(spec.param.shape[1], np.float32)
            for by_head, power in scaled:
                owners[by_head], powers[by_head] = np.arange(heads)[:, None], power
            moved = [spec] if spec.bias is None else [spec, self._spec(spec.bias)]
            tensors = [paddle.to_tensor(array, place=Device.of(spec.storage).place) for array in (owners, powers)]
            targets += [_Target(each, *tensors) for each in moved if scaled]
        watch.specs, watch.heads, watch.targets = specs, heads, targets

    def _spec(self, param: Tensor) -> ParamSpec:
        spec = self._state.parameters.by_id.get(id(param))
        if spec is None or param.stop_gradient:
            raise ValueError(
                f"QKClip must scale {getattr(param, 'name', type(param).__name__)}, which this optimizer does not "
                "train. Pass trainable weights, such as layer.qkv_proj.weight, and train their biases too."
            )
        if not spec.in_model:
            raise ValueError(f"QKClip cannot find the bias of {spec.name}. Give Muon the model, as model=.")
        return spec

    def _take_edits(self) -> WeightEdits:
        """Scales each target's columns, by the largest logits on any data rank since the last step."""
        if not self._watches:
            return {}
        if any(spec.owned_copy for spec in self._state.specs):
            raise NotImplementedError(
                "QKClip does not support auto-parallel. Nothing was updated. Use fleet, or no QKClip."
            )
        for watch in self._watches:
            if not watch.targets or any(spec is not self._state.specs[spec.index] for spec in watch.specs):
                self._aim(watch)
        largest = paddle.concat([watch.take_largest() for watch in self._watches])
        topology = self._state.topology.with_replicas()
        for transport in (topology.sharding, topology.data):
            transport.all_reduce(largest, maximum=True).wait()
        limit = paddle.full([1], self._threshold, "float32")
        gains, start = limit / paddle.maximum(largest, limit), 0
        edits: WeightEdits = {}
        for watch in self._watches:
            gain = memory.span(gains, start, start + watch.heads)
            edits |= {each.spec.index: functools.partial(_scale_columns, each.scales(gain)) for each in watch.targets}
            start += watch.heads
        return edits


def _scale_columns(scales: Tensor, owned: ParamSlice, master: Tensor | None) -> None:
    weight, columns = owned.weight(), scales.shape[0]
    values = weight.astype("float32") if master is None else master
    if owned.spec.is_muon and not owned.spec.state_slice:
        scaled = values.reshape([-1, columns]) * scales
    else:  # A range of elements may begin and end within a row.
        scaled = values * paddle.gather(scales, paddle.arange(*owned.elements) % columns)
    for target in (weight,) if master is None else (master, weight):
        memory.write(target, scaled)
    owned.put_back(weight)


Scaled = list[tuple[np.ndarray, float]]
"""Columns of one weight, as [heads, width], each with the power of g that they take."""


def _bands(spec: ParamSpec, kinds: tuple[type, ...], wanted: str) -> Sequence[np.ndarray]:
    """The columns of each band of the weight's layout, as [heads, width]."""
    info, shape = spec.choice.info, spec.param.shape
    by_rows = getattr(info, "param_name", "") == "o_proj" or getattr(info, "axis", 1) not in (1, -1)
    if info is None or not isinstance(info, kinds) or by_rows or len(shape) != 2 or spec.choice.form.kind != "in_out":
        raise ValueError(f"QKClip cannot find the heads of {spec.name}. Declare it in muon_param_info_map as {wanted}.")
    if isinstance(info, HeadsInfo):
        info = HeadsInfo(info.head_num, "per_head")
    degree = spec.split.degree if spec.split and spec.split.axis == 1 else 1
    bands = info.cut(shape[1], degree).bands
    return [_columns(band) for role in ("q", "k", "part") for band in bands if band.role == role]


def _columns(band: Band) -> np.ndarray:
    columns = np.full([1], band.offset)
    for count, stride in (*band.heads, (band.width, band.step)):
        columns = (columns[:, None] + stride * np.arange(count)).ravel()
    return columns.reshape(-1, band.width)


def _shares(q: np.ndarray, k: np.ndarray) -> tuple[Scaled, Scaled]:
    return ([(q, 0.5)], [(k, 0.5)]) if len(q) == len(k) else ([(q, 1.0)], [])


def _fused(spec: ParamSpec) -> tuple[int, list[Scaled]]:
    bands = _bands(spec, (QKVInfo,), "a QKVInfo, or pass the Q and K weights")
    if len(bands) != 2:
        raise ValueError(f"{spec.name} is a {spec.choice.info!r}. QKClip needs Q and K in one weight, or each alone.")
    q, k = bands
    for_q, for_k = _shares(q, k)
    return len(q), [for_q + for_k]


def _separate(query: ParamSpec, key: ParamSpec) -> tuple[int, list[Scaled]]:
    kinds, wanted = (HeadsInfo, MLAInfo, Blocks), "Blocks([head_dim] * heads), or an MLAInfo with head_split_sizes"
    q, k = _bands(query, kinds, wanted), _bands(key, kinds, wanted)
    latent = getattr(key.choice.info, "param_name", "") == "kv_b_proj"
    if (len(q), len(k)) != ((2, 2) if latent else (1, 1)) or q[0].shape[1] != k[0].shape[1] or len(q[0]) % len(k[0]):
        raise ValueError(
            f"{query.name} ({query.choice.info!r}) and {key.name} ({key.choice.info!r}) do not have matching heads. "
            f"Pass Q first and K second, each declared as {wanted}."
        )
    for_q, for_k = _shares(q[0], k[0])
    # MLA's rotary key is shared by all heads, so the rotary part of Q takes the whole gain.
    return len(q[0]), [for_q + [(rotary, 1.0) for rotary in q[1:]], for_k]
