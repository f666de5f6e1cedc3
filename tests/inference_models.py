"""Layers that fuse their weights in every way, under names that tell nothing."""

from dataclasses import dataclass

import numpy as np
import paddle
import paddle.nn.functional as F
from helpers import randn
from paddle import nn

from paddle_muon import Muon

WIDTH, TOKENS = 12, 5


def data(seed=0):
    return paddle.to_tensor(randn(2, TOKENS, WIDTH, seed=seed))


def renamed(model):
    """Gives every sublayer a meaningless name. The old one still works in `forward`."""
    for layer in model.sublayers(include_self=True):
        if not isinstance(layer, (nn.Sequential, nn.LayerList, nn.LayerDict)):
            children = dict(layer._sub_layers)
            layer._sub_layers.clear()
            layer._sub_layers.update({f"x{number}": child for number, child in enumerate(children.values())})
            vars(layer).update(children)
    return model


def blocks_of(model, infos=None, mode="qkv_sep"):
    """For each parameter, "adamw" or the sets of elements that Muon orthogonalises alone."""
    found = {}
    for spec in Muon(model=model, muon_param_info_map=infos, muon_qkv_update_mode=mode).muon_state.specs:
        found[spec.name] = set() if spec.is_muon else "adamw"
        for unit in spec.layout.views if spec.is_muon else ():
            view = unit.repeated(spec.layout.units, spec.layout.unit_size)
            index = np.array(view.offset)
            for size, stride in view.dims:
                index = np.add.outer(index, np.arange(size) * stride)
            found[spec.name] |= {np.sort(each).tobytes() for each in index.reshape(view.shape[0], -1)}
    return found


def rope(x):
    """On the first half of each head, by halves."""
    half = x.shape[-1] // 4
    if not half:
        return x
    angle = paddle.arange(TOKENS, dtype="float32")[:, None]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return paddle.concat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin(), rest], -1)


@dataclass
class Design:
    kv_heads: int = 2
    group: int = 2
    width: int = 4
    value_width: int = 4
    parts: str = "qkv"
    grouped: bool = False
    pairs: bool = False
    inner: int = 6
    interleaved: bool = False
    gate_first: bool = True
    spelling: str = "matmul"
    normed: bool = False

    def columns(self):
        """Which columns of the two fused weights each part has."""
        sizes = {"q": self.width, "k": self.width, "v": self.value_width, "g": self.value_width}
        labels = []
        for _ in range(self.kv_heads if self.grouped else 1):
            for part in self.parts:
                heads = (self.group if part in "qg" else 1) * (1 if self.grouped else self.kv_heads)
                labels += ([part] * sizes[part] + ["g"] * sizes["g"] * (self.pairs and part == "q")) * heads
        pair = ["gate", "up"] if self.gate_first else ["up", "gate"]
        both = (labels, np.tile(pair, self.inner) if self.interleaved else np.repeat(pair, self.inner))
        return [{str(part): np.flatnonzero(np.array(each) == part) for part in dict.fromkeys(each)} for each in both]


class Projection(nn.Layer):
    """Several parts, from one fused Linear or from one each. Both have the same values."""

    def __init__(self, columns, fused, seed):
        super().__init__()
        self.columns, self.fused = columns, fused
        whole = 0.3 * randn(WIDTH, sum(map(len, columns.values())), seed=seed)
        self.maps = nn.LayerList(map(linear, [whole] if fused else [whole[:, each] for each in columns.values()]))

    def forward(self, x):
        if not self.fused:
            return {part: layer(x) for part, layer in zip(self.columns, self.maps)}
        output = self.maps[0](x)
        return {part: output.index_select(paddle.to_tensor(each), -1) for part, each in self.columns.items()}

    def parts(self):
        weights = [layer.weight.numpy() for layer in self.maps]
        return [weights[0][:, each] for each in self.columns.values()] if self.fused else weights


def linear(values):
    layer = nn.Linear(*values.shape, bias_attr=False)
    layer.weight.set_value(np.ascontiguousarray(values))
    return layer


class Block(nn.Layer):
    def __init__(self, design, fused=True):
        super().__init__()
        self.design = design
        self.a, self.c = (Projection(columns, fused, seed) for seed, columns in enumerate(design.columns()))
        self.b = linear(0.3 * randn(design.kv_heads * design.group * design.value_width, WIDTH, seed=2))
        self.d = linear(0.3 * randn(design.inner, WIDTH, seed=3))

    def forward(self, x):
        design, parts = self.design, self.a(x)
        widths = {"q": design.width, "k": design.width, "v": design.value_width}
        q, k, v = (parts[p].reshape([2, TOKENS, -1, size]).transpose([0, 2, 1, 3]) for p, size in widths.items())
        if design.normed:
            q, k = (each * (each * each).mean(-1, keepdim=True).add(paddle.ones([1])).rsqrt() for each in (q, k))
        q, k, v = rope(q), rope(k).repeat_interleave(design.group, 1), v.repeat_interleave(design.group, 1)
        if design.spelling == "einsum":
            mixed = paddle.einsum("bhij,bhjd->bhid", F.softmax(paddle.einsum("bhjd,bhid->bhij", k, q)), v)
        else:
            mixed = F.softmax(paddle.matmul(q, k, transpose_y=True)) @ v
        mixed = mixed.transpose([0, 2, 1, 3]).flatten(2)
        x = x + self.b(mixed * F.sigmoid(parts["g"]) if "g" in parts else mixed)
        parts = self.c(x)
        return x + self.d(F.silu(parts["gate"]) * parts["up"])


class Functional(nn.Layer):
    """Bare parameters of the given shapes, and a function of the layer and the input."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for seed, (name, shape) in enumerate(shapes.items()):
            start = nn.initializer.Assign(0.3 * randn(*shape, seed=seed))
            self.add_parameter(name, self.create_parameter(list(shape), default_initializer=start))

    def forward(self, x):
        return self.function(self, x)


def attend(q, k, v, heads):
    q, k, v = (each.reshape([2, TOKENS, heads, -1]).transpose([0, 2, 1, 3]) for each in (q, k, v))
    return (F.softmax(q @ k.transpose([0, 1, 3, 2])) @ v).transpose([0, 2, 1, 3]).flatten(2)
