"""Layers whose weights are fused, or not, and compute the same function. Each fused one splits its own output."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from helpers import randn, values
from layout_cases import qkv_labels
from paddle import nn

from paddle_muon import Blocks, FFNInfo, MLAInfo, MuonParamInfo, QKVInfo

WIDTH, TOKENS = 12, 96


class Projection(nn.Layer):
    """One weight, or with `parts` (lists of columns, or of rows) a separate weight for each."""

    def __init__(self, weight, parts=None, axis=-1):
        super().__init__()
        self.axis, self.order = axis, parts and np.argsort(np.concatenate(parts))
        self.weights = nn.ParameterList()
        for piece in [np.take(weight, part, axis) for part in parts] if parts else [weight]:
            self.weights.append(self.create_parameter(piece.shape, default_initializer=nn.initializer.Assign(piece)))

    def whole(self):
        if self.order is None:
            return self.weights[0]
        return paddle.index_select(
            paddle.concat(list(self.weights), self.axis), paddle.to_tensor(self.order), self.axis
        )

    def forward(self, x):
        return x @ self.whole()


def _columns(labels, per_head):
    found = {}
    for column, (role, head) in enumerate(labels):
        found.setdefault((role, head) if per_head else role, []).append(column)
    return list(found.values())


def _attend(q, k, v):
    """[tokens, heads, size] each."""
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose([1, 0, 2]) for x in (q, k, v))
    return (F.softmax(paddle.matmul(q, k, transpose_y=True)) @ v).transpose([1, 0, 2])


class Attention(nn.Layer):
    def __init__(self, fused, order, gate, mode):
        super().__init__()
        self.order, self.gate, self.dv = order, gate, 5 if gate == "blocks" else 3
        labels = qkv_labels(4, 2, 3, self.dv, order, gate)
        self.qkv = Projection(randn(WIDTH, len(labels)) * 0.3, None if fused else _columns(labels, mode == "per_head"))
        other = "grouped" if order == "concatenated" else "concatenated"
        self.right, self.wrong = (
            {"qkv": QKVInfo(4, 2, order=each, gate=gate, head_dim=3, v_head_dim=self.dv, mode=mode)}
            for each in (order, other)
        )
        if mode == "per_head" and gate != "blocks":  # Equal heads give the same blocks in either order.
            self.wrong = {"qkv": QKVInfo(4, 2, order=order, gate=gate, mode="qkv_sep")}

    def forward(self, x):
        groups, dv = (2 if self.order == "grouped" else 1), self.dv
        heads, kv_heads = 4 // groups, 2 // groups
        sizes = [heads * (3 + (dv if self.gate else 0)), kv_heads * 3, kv_heads * dv]
        q, k, v = paddle.split(self.qkv(x).reshape([TOKENS, groups, -1]), sizes, -1)
        gate = None
        if self.gate == "blocks":
            q, gate = paddle.split(q, [heads * 3, heads * dv], -1)
        elif self.gate == "pairs":
            q, gate = paddle.split(q.reshape([TOKENS, 4, -1]), [3, dv], -1)
        out = _attend(q.reshape([TOKENS, 4, 3]), k.reshape([TOKENS, 2, 3]), v.reshape([TOKENS, 2, dv]))
        return out if gate is None else out * F.sigmoid(gate.reshape([TOKENS, 4, dv]))


class LatentAttention(nn.Layer):
    def __init__(self, fused, mode):
        super().__init__()
        alone = mode == "per_head"

        def by_head(*sizes):
            labels = [(part, head) for head in range(3) for part, size in enumerate(sizes) for _ in range(size)]
            return None if fused else _columns(labels, alone)

        self.q_b = Projection(randn(WIDTH, 18) * 0.3, by_head(4, 2))
        self.kv_a = Projection(randn(WIDTH, 10) * 0.3, None if fused else [range(8), range(8, 10)])
        self.kv_b = Projection(randn(8, 27) * 0.3, by_head(4, 5))
        self.out = Projection(randn(15, WIDTH) * 0.3, by_head(5), axis=0)
        self.right = {
            "q_b": MLAInfo("q_b_proj", 3, (4, 2), mode=mode),
            "kv_a": MLAInfo("kv_a_proj", 3, (8, 2), mode=mode),
            "kv_b": MLAInfo("kv_b_proj", 3, (4, 5), mode=mode),
            "out": MLAInfo("o_proj", 3, mode=mode),
        }
        self.wrong = {
            "q_b": MLAInfo("q_b_proj", 3, (2, 4), mode=mode),
            "kv_a": MLAInfo("kv_a_proj", 3, (2, 8), mode=mode),
            "kv_b": MLAInfo("kv_b_proj", 3, (5, 4), mode=mode),
            "out": Blocks([4, 4, 4]),
        }

    def forward(self, x):
        latent, rope = paddle.split(self.kv_a(x), [8, 2], -1)
        k, v = paddle.split(self.kv_b(latent).reshape([TOKENS, 3, 9]), [4, 5], -1)
        k = paddle.concat([k, rope.unsqueeze(1).tile([1, 3, 1])], -1)
        return self.out(_attend(self.q_b(x).reshape([TOKENS, 3, 6]), k, v).reshape([TOKENS, -1]))


def _halves(matrix, ortho_fn):
    return paddle.concat([ortho_fn(half) for half in paddle.chunk(matrix, 2, axis=1)], axis=1)


class SwiGLU(nn.Layer):
    def __init__(self, fused, declared):
        super().__init__()
        self.interleaved = declared == "interleaved"
        parts = [range(0, 20, 2), range(1, 20, 2)] if self.interleaved else [range(10), range(10, 20)]
        self.gate_up = Projection(randn(WIDTH, 20) * 0.3, None if fused else parts)
        ways = {"blocks": Blocks([10, 10]), "callback": MuonParamInfo(split_concat_func=_halves)}
        self.right = {"gate_up": ways.get(declared) or FFNInfo(order=declared)}
        self.wrong = {"gate_up": FFNInfo(order="halves" if self.interleaved else "interleaved")}

    def forward(self, x):
        y = self.gate_up(x)
        return F.silu(y[:, 0::2]) * y[:, 1::2] if self.interleaved else F.silu(y[:, :10]) * y[:, 10:]


class Experts(nn.Layer):
    def __init__(self, fused, stacked, split):
        super().__init__()
        weight = randn(3 * WIDTH, 10) * 0.3
        if fused:
            self.experts = Projection(weight.reshape(3, WIDTH, 10) if stacked else weight)
        else:
            parts = [range(5), range(5, 10)] if split else None
            self.experts = nn.LayerList([Projection(each, parts) for each in np.split(weight, 3)])
        self.fused, count = fused, None if stacked else 3
        self.right = {"experts": MuonParamInfo(layout=FFNInfo() if split else None, num_experts=count)}
        self.wrong = {"experts": MuonParamInfo(layout=None if split else FFNInfo(), num_experts=count)}

    def forward(self, x):
        weights = self.experts.whole().reshape([3, WIDTH, 10]) if self.fused else [e.whole() for e in self.experts]
        outputs = (paddle.chunk(x[number::3] @ weights[number], 2, -1) for number in range(3))
        return paddle.concat([F.silu(gate) * up for gate, up in outputs])


class Convolution(nn.Layer):
    """One grouped convolution, or one convolution for each group."""

    def __init__(self, fused, kind):
        super().__init__()
        make = getattr(nn, kind)
        self.convs = nn.LayerList(
            [make(WIDTH, 8, 2, groups=2, bias_attr=False)] if fused else [make(6, 4, 2, bias_attr=False) for _ in "ab"]
        )
        shape = self.convs[0].weight.shape
        for conv, weight in zip(
            self.convs, np.split(randn(shape[0] * len(self.convs), *shape[1:]) * 0.3, len(self.convs))
        ):
            conv.weight.set_value(weight)
        self.space = {"1": [TOKENS], "2": [8, 12], "3": [4, 4, 6]}[kind[4]]
        self.right, self.wrong = None, {"convs": MuonParamInfo(False)}

    def forward(self, x):
        inputs = paddle.chunk(x.T.reshape([1, WIDTH, *self.space]), len(self.convs), 1)
        return paddle.concat([conv(part) for conv, part in zip(self.convs, inputs)], 1)


MODES = ("per_head", "qkv_sep")
TWINS = [
    *itertools.product([Attention], ("grouped", "concatenated"), (None, "blocks", "pairs"), MODES),
    *((LatentAttention, mode) for mode in MODES),
    *((SwiGLU, way) for way in ("halves", "interleaved", "blocks", "callback")),
    *((Experts, stacked, split) for stacked in (True, False) for split in (True, False)),
    *((Convolution, f"Conv{dims}D{kind}") for dims in "123" for kind in ("", "Transpose")),
]  # fmt: skip


def _weights(model):
    """Each projection's values in the fused arrangement, flat."""
    found = []
    for layer in model.children():
        members = list(layer) if isinstance(layer, nn.LayerList) else [layer]
        found.append(np.concatenate([values(m.whole() if hasattr(m, "whole") else m.weight).ravel() for m in members]))
    return found


def changes(twin, declare, make_optimizer, seed=0):
    """How two steps change each projection. `declare` is "right", "wrong", or None for the unfused twin."""
    model = twin[0](declare is not None, *twin[1:])
    optimizer = make_optimizer(model=model, muon_param_info_map=declare and getattr(model, declare))
    before = _weights(model)
    for step in range(2):
        out = model(paddle.to_tensor(randn(TOKENS, WIDTH, seed=2 * seed + step)))
        (out * paddle.to_tensor(randn(*out.shape, seed=9))).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return [after - old for after, old in zip(_weights(model), before)]
