"""`infer_param_infos`, on layers whose structure the test chose, and on Paddle's own models."""

import contextlib
import copy
import pickle
import random
import re

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from helpers import assert_same, noticed, randn, values
from hypothesis import given, settings
from hypothesis import strategies as st
from image_models import ViT
from inference_models import TOKENS, WIDTH, Block, Design, Functional, attend, blocks_of, data, renamed
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from paddle.vision import models

import paddle_muon
from paddle_muon import Blocks, FFNInfo, HeadsInfo, MLAInfo, Muon, MuonParamInfo, QKVInfo, infer_param_infos

ADAMW = MuonParamInfo(False)


def inferred(model, forward=None):
    """By each parameter's name."""
    infos = infer_param_infos(model, forward or (lambda: model(data())))
    assert infos.unknown == {}
    assert eval(repr(infos), vars(paddle_muon)) == infos
    names = [name for name, _ in model.named_parameters()]
    return {name: value for key, value in infos.items() for name in names if re.search(key, name)}


@st.composite
def designs(draw):
    gate = draw(st.sampled_from([None, "blocks", "pairs"]))
    return Design(
        kv_heads=draw(st.integers(1, 3)),
        group=draw(st.integers(1, 3)),
        width=draw(st.integers(2, 6)),
        value_width=draw(st.integers(2, 6)),
        parts="".join(draw(st.permutations("qkvg" if gate == "blocks" else "qkv"))),
        pairs=gate == "pairs",
        inner=draw(st.integers(2, 9)),
        spelling=draw(st.sampled_from(["matmul", "einsum"])),
        **{name: draw(st.booleans()) for name in ("grouped", "interleaved", "gate_first", "normed")},
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(designs(), st.sampled_from(["qkv_sep", "per_head"]))
def test_the_inferred_layout_trains_as_the_unfused_twin_does(design, mode):
    fused, twin = Block(design), Block(design, fused=False)
    heads = {part: design.kv_heads * (design.group if part in "qg" else 1) for part in twin.a.columns}
    by_hand = {rf"a\.maps\.{number}\.": HeadsInfo(count) for number, count in enumerate(heads.values())}
    for model, infos in ((fused, infer_param_infos(fused, lambda: fused(data()))), (twin, by_hand)):
        optimizer = Muon(0.02, model=model, muon_param_info_map=infos, muon_qkv_update_mode=mode)
        for seed in range(2):
            model(data(seed)).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    for got, want in zip(fused.a.parts() + fused.c.parts(), twin.a.parts() + twin.c.parts()):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_unfused_projections_get_their_heads_and_rope_cuts_nothing():
    model = Block(Design(width=8), fused=False)
    assert inferred(model) == {f"a.maps.{n}.weight": HeadsInfo(heads) for n, heads in enumerate([4, 2, 2])}


def test_zero_weights_zero_inputs_and_dropout_hide_nothing():
    model = nn.Sequential(Block(Design(grouped=True)), nn.Dropout(0.9))
    for param in model.parameters():
        param.set_value(paddle.zeros_like(param))
    want = {"0.a.maps.0.weight": QKVInfo(4, 2, order="grouped"), "0.c.maps.0.weight": FFNInfo()}
    assert inferred(model, lambda: model(data() * 0)) == want


def latent_attention(m, x, rope_first=False):
    shared, latent = (x @ m.b).split([2, 6], -1)
    nope, v = (F.layer_norm(latent, 6) @ m.c).reshape([2, TOKENS, 3, 9]).split([4, 5], -1)
    k = [nope, shared.unsqueeze(2).expand([2, TOKENS, 3, 2])]
    return x + attend(x @ m.a, paddle.concat(k[::-1] if rope_first else k, -1), v, 3) @ m.d


def stacked_experts(m, x, weight=None):
    gate, up = (x.reshape([1, -1, WIDTH]) @ (m.b if weight is None else weight)).chunk(2, -1)
    scores = F.softmax(x.reshape([-1, WIDTH]) @ m.a).T.unsqueeze(-1)
    return x + (((F.silu(gate) * up) @ m.c) * scores).sum(0).reshape(x.shape)


def chosen_experts(m, x):
    scores, chosen = (x[0] @ m.a).topk(1)
    return x[0] + sum(F.relu(x[0] @ w) * scores * (chosen == n).astype("float32") for n, w in enumerate([m.b, m.c]))


class FlashAttention(paddle.autograd.PyLayer):
    """As a card's kernel shows in the graph: one node."""

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return paddle.to_tensor(attend(q, k, v, q.shape[2]).numpy())

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad.reshape(each.shape) for each in ctx.saved_tensor())


def linear_attention(m, x):
    q, k, v = (x @ m.a).split([4, 4, 6], -1)
    return x + F.relu(q) @ (F.relu(k).transpose([0, 2, 1]) @ v) @ m.b


def graph_attention(m, x):
    source, target = paddle.to_tensor([0, 1, 2]), paddle.to_tensor([1, 2, 3])
    scores = ((x[0] @ m.a)[target] * (x[0] @ m.b)[source]).sum(-1, keepdim=True).exp()
    return x[0].index_add(target, 0, scores * (x[0] @ m.c)[source]) @ m.d


def masked_experts(m, x):
    scores = F.sigmoid(x @ m.a)
    scores = scores * F.one_hot(scores.argmax(-1), 2)
    return x + sum(scores[..., n : n + 1] * (x @ w) for n, w in enumerate([m.b, m.c]))


def state_space(m, x):
    step, into, out_of = (x @ m.a).split([2, 3, 3], -1)
    state = (F.softplus(step @ m.b)[..., None] * into[:, :, None]).cumsum(1)
    return x + (state @ out_of[..., None])[..., 0]


def recurrent_attention(m, x):
    q, k, v = (x @ m.a).split([4, 4, 6], -1)
    state, outputs = paddle.zeros([2, 4, 6]), []
    for t in range(TOKENS):
        state = 0.9 * state + k[:, t, :, None] * v[:, t, None, :]
        outputs.append((q[:, t, :, None] * state).sum(1))
    return x + paddle.stack(outputs, 1) @ m.b


def side_by_side(m, x):
    q, k, v = (x @ m.a).split([4, 4, 6], -1)
    memory = (x @ m.b.T).transpose([0, 2, 1]) @ x[..., :4]
    return x + (paddle.matmul(q, memory, transpose_y=True) + paddle.matmul(k, memory, transpose_y=True) + v) @ m.b


def complex_rope(m, x):
    q, k, v = (x @ m.a).chunk(3, -1)
    turn = paddle.as_complex(paddle.ones([TOKENS, 6, 2]))
    q, k = (paddle.as_real(paddle.as_complex(y.reshape([2, TOKENS, 6, 2]).clone()) * turn) for y in (q, k))
    return x + attend(q, k, v, 3)


def written_heads(m, x):
    q, k, v = (y.reshape([2, TOKENS, 3, 4]) for y in (x @ m.a).chunk(3, -1))
    buffer = paddle.zeros_like(q)
    buffer[..., :1] = q[..., 3:]
    buffer[..., 1:] = q[..., :3]
    return x + attend(buffer, k, v, 3)


def keys_first(m, x):
    q, k, v = (x @ m.a).split([12, 4, 8], -1)
    scores = paddle.matmul(k[:, None], q.reshape([2, TOKENS, 3, 4]).transpose([0, 2, 3, 1]))
    return x + paddle.matmul(F.softmax(scores, -2), v[:, None], transpose_x=True).sum([1, 3])[..., None]


def refined_boxes(m, x):
    """As in RT-DETR, each layer's head moves the box of the layer before."""
    box, boxes = F.sigmoid(x[..., :4]), []
    for head in (m.b, m.c):
        x = x + box @ m.a
        boxes.append(F.sigmoid(x @ head + paddle.log(box / (1 - box))))
        box = boxes[-1].detach()
    return boxes


def derivatives(m, x):
    x.stop_gradient = False
    return paddle.grad((x @ m.a).tanh() @ m.b, x, create_graph=True)[0].square()


def swapped(x):
    return x + x.index_select(paddle.arange(WIDTH) ^ paddle.ones([WIDTH], "int64"), -1)


SQUARES = dict.fromkeys("abc", (12, 12))
MLA = {"a": (12, 18), "b": (12, 8), "c": (6, 27), "d": (15, 12)}
MLA_FOUND = {"b": MLAInfo("kv_a_proj", 3, [2, 6]), "c": MLAInfo("kv_b_proj", 3, [4, 5]), "d": MLAInfo("o_proj", 3)}
CONCATENATED = QKVInfo(3, order="concatenated")
CASES = {
    "MLA": (latent_attention, MLA, MLA_FOUND | {"a": MLAInfo("q_b_proj", 3, [4, 2])}),
    "MLA with rope first": (
        lambda m, x: latent_attention(m, x, True),
        MLA,
        MLA_FOUND | {"a": MLAInfo("q_b_proj", 3, [2, 4])},
    ),
    "stacked experts": (
        stacked_experts,
        {"a": (12, 3), "b": (3, 12, 8), "c": (3, 4, 12)},
        {"a": ADAMW, "b": FFNInfo()},
    ),
    "flattened experts": (
        lambda m, x: stacked_experts(m, x, m.b.reshape([3, 12, 8])),
        {"a": (12, 3), "b": (36, 8), "c": (3, 4, 12)},
        {"a": ADAMW, "b": MuonParamInfo(layout=FFNInfo(), num_experts=3)},
    ),
    "top-k router": (chosen_experts, {"a": (12, 2), "b": (12, 12), "c": (12, 12)}, {"a": ADAMW}),
    "swiglu": (
        lambda m, x: x + paddle._C_ops.swiglu(x @ m.a, None) @ m.b,
        {"a": (12, 8), "b": (4, 12)},
        {"a": FFNInfo()},
    ),
    "up times gate": (
        lambda m, x: x + ((halves := (x @ m.a).chunk(2, -1))[1] * F.silu(halves[0])) @ m.b,
        {"a": (12, 8), "b": (4, 12)},
        {"a": FFNInfo()},
    ),
    "swish is no gate": (lambda m, x: x + ((y := x @ m.a) * F.sigmoid(y)) @ m.b, {"a": (12, 8), "b": (8, 12)}, {}),
    "kv": (
        lambda m, x: x + attend(x @ m.a, *(x @ m.b).chunk(2, -1), 3),
        {"a": (12, 12), "b": (12, 24)},
        {"a": HeadsInfo(3), "b": QKVInfo(3, order="concatenated", parts="kv")},
    ),
    "sliced weight": (
        lambda m, x: x + attend(*(x @ w for w in m.a.chunk(3, 1)), 3),
        {"a": (12, 36)},
        {"a": CONCATENATED},
    ),
    "out by in": (
        lambda m, x: x + attend(*paddle.matmul(x, m.a, transpose_y=True).chunk(3, -1), 3),
        {"a": (36, 12)},
        {"a": Blocks([12] * 3, axis=0)},
    ),
    "interleaved by column": (
        lambda m, x: x + attend(*(x @ m.a).reshape([2, TOKENS, 12, 3]).unbind(-1), 3),
        {"a": (12, 36)},
        {"a": Blocks([1] * 3, repeats=12)},
    ),
    "fused kernel": (
        lambda m, x: x + FlashAttention.apply(*(x @ m.a).reshape([2, TOKENS, 3, 3, 4]).unbind(2)),
        {"a": (12, 36)},
        {"a": CONCATENATED},
    ),
    "linear attention": (linear_attention, {"a": (12, 14), "b": (6, 12)}, {"a": Blocks([4, 4, 6])}),
    "tables": (
        lambda m, x: x + (x * m.a + m.b[paddle.arange(TOKENS)]) @ m.c,
        {"a": (TOKENS, 12), "b": (9, 12), "c": (12, 12)},
        {"a": ADAMW, "b": ADAMW},
    ),
    "before a value head": (lambda m, x: (x @ m.a).tanh() @ m.b, {"a": (12, 8), "b": (8, 1)}, {"b": ADAMW}),
    "summed heads and losses": (
        lambda m, x: ((y := x @ m.a) @ m.b + y @ m.c).mean() + y.square().mean(),
        {"a": (12, 8), "b": (8, 3), "c": (8, 3)},
        {"b": ADAMW, "c": ADAMW},
    ),
    "a norm before a gate": (lambda m, x: x + F.glu(F.layer_norm(x @ m.a, 24)), {"a": (12, 24)}, {"a": FFNInfo()}),
    "recurrent linear attention": (recurrent_attention, {"a": (12, 14), "b": (6, 12)}, {"a": Blocks([4, 4, 6])}),
    "two products side by side": (side_by_side, {"a": (12, 14), "b": (6, 12)}, {"a": Blocks([4, 4, 6])}),
    "rope in complex numbers": (complex_rope, {"a": (12, 36)}, {"a": CONCATENATED}),
    "heads written into a buffer": (written_heads, {"a": (12, 36)}, {"a": CONCATENATED}),
    "keys times queries": (
        keys_first,
        {"a": (12, 24)},
        {"a": QKVInfo(3, 1, order="concatenated", parts="qkv", head_dim=4, v_head_dim=8)},
    ),
    "refined boxes": (refined_boxes, {"a": (4, 12), "b": (12, 4), "c": (12, 4)}, {"b": ADAMW, "c": ADAMW}),
    "a loss of derivatives": (derivatives, {"a": (12, 8), "b": (8, 2)}, {"b": ADAMW}),
    "half of the channels pass by": (
        lambda m, x: x + paddle.concat([(y := x @ m.a)[..., :6], y[..., 6:] @ m.b], -1),
        {"a": (12, 12), "b": (6, 6)},
        {},
    ),
    "a denoiser": (
        lambda m, x: x + (((x @ m.a).tanh() @ m.b).tanh() @ m.c).tanh() @ m.d,
        SQUARES | {"d": (12, 12)},
        {"d": ADAMW},
    ),
    "a rollout": (
        lambda m, x: [x := (x @ m.a).tanh() @ m.b for _ in range(3)],
        {"a": (12, 8), "b": (8, 12)},
        {"b": ADAMW},
    ),
    "a named head that also feeds a later stage": (
        lambda m, x: (y := (x @ m.a) @ m.lm_head).mean() + (y @ m.b).mean(),
        {"a": (12, 8), "lm_head": (8, 5), "b": (5, 3)},
        {"b": ADAMW},
    ),
    "einsum": (
        lambda m, x: x + F.glu(paddle.einsum("btd,df->btf", x, m.a)) @ m.b,
        {"a": (12, 8), "b": (4, 12)},
        {"a": FFNInfo()},
    ),
    "a norm after a bare weight": (lambda m, x: x + F.layer_norm(x @ m.a, 8) @ m.b, {"a": (12, 8), "b": (8, 12)}, {}),
    "a penalty on the weights": (
        lambda m, x: ((x @ m.a).tanh() @ m.b).mean() + m.a.square().sum() + m.b.square().sum(),
        {"a": (12, 8), "b": (8, 3)},
        {"b": ADAMW},
    ),
    "gathering rows routes nothing": (graph_attention, SQUARES | {"d": (12, 3)}, {"d": ADAMW}),
    "rope by index routes nothing": (
        lambda m, x: x + attend(swapped(x @ m.a), swapped(x @ m.b), x @ m.c, 3),
        SQUARES,
        dict.fromkeys("abc", HeadsInfo(3)),
    ),
    "a masked router": (masked_experts, SQUARES | {"a": (12, 2)}, {"a": ADAMW}),
    "a state space": (state_space, {"a": (12, 8), "b": (2, 12)}, {"a": Blocks([2, 3, 3])}),
    "a misleading name": (
        lambda m, x: (x @ m.lm_head) @ m.qkv,
        {"lm_head": (12, 8), "qkv": (8, 6)},
        {"lm_head": MuonParamInfo(), "qkv": ADAMW},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_by_what_is_computed(case):
    function, shapes, want = CASES[case]
    model = Functional(function, **shapes)
    assert inferred(model) == want
    Muon(model=model, muon_param_info_map={f"^{name}$": value for name, value in want.items()})


def test_a_convolution_may_be_fused_too():
    class Pointwise(nn.Layer):
        def __init__(self):
            super().__init__()
            self.a = nn.Sequential(nn.Conv1D(12, 36, 1), nn.BatchNorm1D(36), nn.Conv1D(36, 36, 3, padding=1, groups=36))

        def forward(self, x):
            return x + attend(*self.a(x.transpose([0, 2, 1])).transpose([0, 2, 1]).chunk(3, -1), 3)

    assert inferred(Pointwise()) == {"a.0.weight": CONCATENATED}


def test_lora_on_a_frozen_model_gets_the_layout_of_its_base():
    shapes = {"base": (12, 36), "a": (12, 2), "b": (2, 36), "out": (12, 12)}
    model = Functional(lambda m, x: attend(*(x @ m.base + x @ m.a @ m.b).chunk(3, -1), 3) @ m.out, **shapes)
    model.base.stop_gradient = model.out.stop_gradient = True
    assert inferred(model) == {"b": CONCATENATED}


VISION = {
    "LeNet": (models.LeNet, (1, 28, 28), ["fc.2"]),
    "ResNet": (models.resnet18, (3, 32, 32), ["fc"]),
    "MobileNetV3": (lambda: models.mobilenet_v3_small(scale=0.5), (3, 32, 32), ["classifier.3"]),
    "ShuffleNet": (models.shufflenet_v2_x0_25, (3, 32, 32), ["_fc"]),
    "SqueezeNet": (models.squeezenet1_1, (3, 64, 64), ["_conv9"]),
}


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("name", VISION)
def test_a_vision_model_has_its_head_and_nothing_else_under_any_names(name):
    make, shape, heads = VISION[name]
    model, images = make(), paddle.to_tensor(randn(2, *shape))
    wanted = [dict(model.named_parameters())[f"{head}.weight"] for head in heads]
    names = {id(param): name for name, param in renamed(model).named_parameters()}
    assert inferred(model, lambda: model(images)) == {names[id(param)]: ADAMW for param in wanted}


def test_a_vit_under_any_names():
    model, images = ViT(), paddle.to_tensor(randn(2, 1, 28, 28))
    want = [(model.positions, ADAMW), (model.head.weight, ADAMW), *((b.qkv.weight, CONCATENATED) for b in model.blocks)]
    names = {id(param): name for name, param in renamed(model).named_parameters()}
    assert inferred(model, lambda: model(images)) == {names[id(param)]: value for param, value in want}
    assert len(infer_param_infos(model, lambda: model(images))) == 3  # One pattern serves all the layers.


@pytest.mark.parametrize("normalize_before", [False, True])
def test_in_paddles_transformer_there_is_nothing_to_declare(normalize_before):
    model = nn.Transformer(WIDTH, 3, 2, 2, 24, normalize_before=normalize_before)
    assert inferred(model, lambda: model(data(), data(1))) == {}


class Unwatchable(paddle.autograd.PyLayer):
    """As a kernel of one's own: no operator leads from its input to its result."""

    @staticmethod
    def forward(ctx, x):
        return paddle.to_tensor(x.numpy()[..., :4])

    @staticmethod
    def backward(ctx, grad):
        return grad.tile([1, 1, 3])


def test_what_it_cannot_tell_is_left_out_with_the_reason():
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.unused = nn.Linear(12, 12), nn.Linear(4, 12), nn.Linear(12, 3)
            self.odd = Functional(self.mix, a=(12, 8), b=(4, 12))

        def mix(self, m, x):
            gate, up = (x @ m.a).index_select(paddle.to_tensor([0, 1, 3, 6, 2, 4, 5, 7]), -1).chunk(2, -1)
            return x + (gate * up) @ m.b

        def forward(self, x):
            return Unwatchable.apply(self.last(Unwatchable.apply(self.first(self.odd(x)))))

    model = Model()
    with noticed("left out") as heard:
        infos = infer_param_infos(model, lambda: model(data()))
    assert (infos, len(heard)) == ({}, 1)
    reasons = {"first.weight": "may split", "last.weight": "may hide", "unused.weight": "did not", "odd.a": "no layout"}
    assert infos.unknown.keys() == reasons.keys()
    assert all(words in infos.unknown[name] and f"Left out {name}" in repr(infos) for name, words in reasons.items())


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_sees_into_recomputed_segments(reentrant):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(Design()))
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    found = inferred(model, lambda: recompute(model[1], model[0](data()), **options))
    assert found == {"1.a.maps.0.weight": QKVInfo(4, 2, order="concatenated"), "1.c.maps.0.weight": FFNInfo()}


UNCLEAR = {
    "rescaled": (lambda m, x: (x @ m.first) @ (m.a / x.std()), {"first": (12, 12), "a": (12, 3)}),
    "added to": (lambda m, x: x + x @ (m.a + m.b.T @ m.b), {"a": (12, 12), "b": (2, 12)}),
    "some ranges": (lambda m, x: x + x @ m.a[:12], {"a": (24, 12)}),
    "its name says": (lambda m, x: x + x @ m.head, {"head": (12, 12)}),
}


@pytest.mark.parametrize("words", UNCLEAR)
def test_a_doubtful_weight_is_left_out_and_misleads_about_no_other(words):
    function, shapes = UNCLEAR[words]
    model = Functional(function, **shapes)
    with noticed("left out"):
        infos = infer_param_infos(model, lambda: model(data()))
    assert infos == {}
    assert words in infos.unknown["head" if "head" in shapes else "a"]


def test_an_embedding_stays_a_table_however_it_is_used():
    model = nn.LayerList([nn.Embedding(WIDTH, 8), nn.Linear(8, 3)])
    assert inferred(model, lambda: model[1](data() @ model[0].weight)) == {"0.weight": ADAMW, "1.weight": ADAMW}


@pytest.mark.cpu
def test_a_recurrent_model():
    model = nn.LayerList([nn.Linear(WIDTH, 8), nn.LSTM(8, 6), nn.Linear(6, 3)])
    assert inferred(model, lambda: model[2](model[1](model[0](data()))[0])) == {"2.weight": ADAMW}


@pytest.mark.cpu
@pytest.mark.parametrize("full_graph", [False, True])
def test_it_sees_into_to_static_which_trains_afterwards(full_graph):
    model = paddle.jit.to_static(nn.Sequential(nn.Linear(WIDTH, 8), nn.GLU(), nn.Linear(4, 3)), full_graph=full_graph)
    assert inferred(model) == {"0.weight": FFNInfo(), "2.weight": ADAMW}
    model(data()).sum().backward()
    assert all(param.grad is not None for param in model.parameters())


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_everything_as_it_was(fails):
    model = nn.Sequential(nn.BatchNorm1D(TOKENS), Block(Design()), nn.Dropout(), nn.Linear(WIDTH, 3))
    model.register_buffer("count", paddle.zeros([1]))
    model[3].weight.stop_gradient = True
    MixPrecisionLayer(model, "bfloat16")
    batch = data()
    model(batch).sum().backward()

    def everything():
        tensors = model.state_dict() | {p.name: p.main_grad for p in model.parameters() if not p.stop_gradient}
        flags = [(id(each), each.stop_gradient) for each in (*model.parameters(), batch)]
        return {name: values(each) for name, each in tensors.items()}, flags

    def forward():
        model.count.add_(paddle.ones([1]))
        output = model(batch) * random.random() * np.random.rand()
        return 1 / 0 if fails else output

    def seeded():
        paddle.seed(1), random.seed(1), np.random.seed(1)
        return lambda: (paddle.rand([1]).item(), random.random(), np.random.rand())

    before, next_numbers, draw = everything(), seeded()(), seeded()
    with paddle.no_grad(), pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        assert len(infer_param_infos(model, forward)) == 2
    assert draw() == next_numbers
    assert_same(everything()[0], before[0])
    assert everything()[1] == before[1]
    assert not any(layer._forward_pre_hooks for layer in model.sublayers())


def test_the_result_can_be_copied_and_serves_several_models():
    both = {"left": Block(Design()), "right": nn.Linear(WIDTH, 3)}
    infos = infer_param_infos(both, lambda: {"loss": [both["right"](both["left"](data()))]})
    assert copy.deepcopy(infos) == pickle.loads(pickle.dumps(infos)) == infos
    found = blocks_of(both, infos)
    assert (found["right.weight"], len(found["left.a.maps.0.weight"])) == ("adamw", 3)


def test_a_wrong_forward_is_named():
    model = Block(Design())
    for forward in (model, model(data())):
        with pytest.raises(TypeError, match="lambda: model"):
            infer_param_infos(model, forward)
    with pytest.raises(ValueError, match="returned no tensor that has a gradient"):
        infer_param_infos(model, lambda: model(data()).numpy())


SELECTING = {
    "where": lambda x: paddle.where(x > 0, x, paddle.zeros_like(x)),
    "where_": lambda x: paddle.where_(x > 0, x + 0, paddle.zeros_like(x)),
    "masked_fill": lambda x: x.masked_fill(x < 0, 0.0),
    "clip_": lambda x: (x + 0).clip_(0),
    "relu_": lambda x: F.relu_(x + 0),
    "fmax": lambda x: paddle.fmax(paddle.zeros_like(x), x),
    **{name: getattr(F, name) for name in ("relu6", "hardtanh", "hardsigmoid", "hardswish", "softshrink", "gelu")},
}


@pytest.mark.parametrize("activation", SELECTING)
def test_a_fused_weight_is_found_behind_units_that_no_token_activates(activation):
    class Layer(nn.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 20), nn.Linear(10, WIDTH)
            for layer in (self.a, self.b):
                layer.bias.set_value(np.resize(np.float32([-100, 0.5, 0.5, 0.5, -100]), layer.bias.shape))

        def forward(self, x):
            qkv = SELECTING[activation](self.a(x)).reshape([2, TOKENS, 3, 3, 4]).transpose([2, 0, 3, 1, 4])
            mixed = F.softmax(qkv[0] @ qkv[1].transpose([0, 1, 3, 2])) @ qkv[2]
            x = x + mixed.transpose([0, 2, 1, 3]).flatten(2)
            gate, up = self.b(x).chunk(2, -1)
            return x + self.c(SELECTING[activation](gate) * up)

    found = inferred(Layer())
    assert found["a.weight"] == QKVInfo(3, order="concatenated")
    assert found["b.weight"] == FFNInfo()
