"""What the cases share: a small model, and a way to see a sharded optimizer's state whole."""

from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
from helpers import randn, values
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_muon import FFNInfo, Muon, QKVInfo
from paddle_muon.distributed.gradients import ExchangeSettings
from paddle_muon.state.manager import find_state

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD = 23, 16, 4, 2, 4
LAYOUTS = {"qkv_proj": QKVInfo(HEADS, KV_HEADS, order="grouped"), "gate_up_proj": FFNInfo()}
BACKENDS = ["paddle", "blas"] if paddle.get_device() == "cpu" else ["paddle"]


class Linear(nn.Linear):
    """Computes in fp32 whatever its weights are, since CPU Paddle has no half-precision products."""

    def forward(self, x):
        return F.linear(x, self.weight.astype("float32"), self.bias.astype("float32"))


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv_proj, self.o_proj = Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD), Linear(HEADS * HEAD, WIDTH)
        self.gate_up_proj, self.down_proj = Linear(WIDTH, 48), Linear(24, WIDTH)

    def forward(self, x):
        qkv = self.qkv_proj(x).reshape([x.shape[0], KV_HEADS, -1, HEAD]).transpose([1, 2, 0, 3])
        q, k, v = qkv[:, :-2], qkv[:, -2:-1], qkv[:, -1:]
        heads = paddle.matmul(F.softmax(paddle.matmul(q, k, transpose_y=True)), v)
        x = x + self.o_proj(heads.transpose([2, 0, 1, 3]).reshape([x.shape[0], -1]))
        gate, up = paddle.chunk(self.gate_up_proj(x), 2, -1)
        return x + self.down_proj(F.silu(gate) * up)


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.lm_head = Linear(WIDTH, VOCABULARY)

    def forward(self, seed):
        ids = paddle.to_tensor(np.random.default_rng(seed).integers(VOCABULARY, size=65))
        hidden = self.blocks(F.embedding(ids[:-1], self.embed.weight.astype("float32")))
        return F.cross_entropy(self.lm_head(hidden), ids[1:])


def make_model(dtype="bfloat16", main_grad=True):
    model = Model()
    for number, param in enumerate(model.parameters()):
        param.set_value(randn(*param.shape, seed=number) * 0.25)
    model.to(dtype=dtype)
    return MixPrecisionLayer(model, "bfloat16") if main_grad else model


def make_muon(model, learning_rate=0.02, **options):
    defaults = {"grad_clip": nn.ClipGradByGlobalNorm(0.5), "weight_decay": 0.1, "ns_matmul_dtype": "float32"}
    # AdamW turns the rounding noise in a gradient that should be zero, such as K's bias, into a full step.
    return Muon(learning_rate, model=model, muon_param_info_map=LAYOUTS, adam_epsilon=1e-4, **defaults | options)


def local_state(optimizer):
    """{(parameter, slot): (first element, values)} for this rank's slices."""
    with find_state(optimizer).saving() as state:
        return {
            (state.parameters.keys[s.spec], s.slot.name): (s.start, values(s.values)) for s in state.resting_slices()
        }


def whole_state(context, optimizer):
    """The state over the sharding group, flat. Fails unless each number has exactly one owner."""
    everyone = context.share(local_state(optimizer))
    stretches = {}
    for rank in context.hcg.get_sharding_parallel_group().ranks:
        for key, stretch in everyone[rank].items():
            stretches.setdefault(key, []).append(stretch)
    whole = {}
    for key, found in stretches.items():
        found.sort(key=lambda stretch: stretch[0])
        assert [start for start, _ in found] == np.cumsum([0] + [len(part) for _, part in found[:-1]]).tolist()
        whole[key] = np.concatenate([part for _, part in found])
    return whole


def alone_state(optimizer):
    return {key: part for key, (_, part) in local_state(optimizer).items()}


def copy_into(model, optimizer, other_model, state):
    """Gives a one-process twin the sharded run's weights and state."""
    for param, other in zip(model.parameters(), other_model.parameters()):
        param.set_value(other.detach().clone())
    with find_state(optimizer).saving() as own:
        for each in own.resting_slices():
            paddle.assign(state[own.parameters.keys[each.spec], each.slot.name].astype(np.float32), each.values)


def masters(model, state):
    """Each parameter's master weight, or the weight itself."""
    named = getattr(model, "_layers", model).named_parameters()
    return {name: state.get((name, "master"), values(param).ravel()) for name, param in named}


def small_buckets():
    """Many buckets from a small model. Fleet's setting counts whole megabytes."""
    return mock.patch.object(ExchangeSettings, "bucket_elements", 300)


def configure(context, way, **settings):
    layout = "even" if way == "even" else "whole"
    overlap, shard_gradients = way in ("overlapped", "even"), way == "sharded gradients"
    context.configure(overlap, shard_gradients=shard_gradients, state_layout=layout, **settings)
