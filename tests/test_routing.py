"""Which parameter gets which rule and layout, and how the summary says so."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import no_notices, noticed, values
from paddle import nn
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_muon import Blocks, FFNInfo, MLAInfo, Muon, MuonParamInfo, QKVInfo


def module(config=None, **members):
    """Layers stay layers, and lists become parameters of that shape."""
    layer = nn.Layer()
    layer.config = config
    for name, member in members.items():
        setattr(layer, name, layer.create_parameter(member) if isinstance(member, list) else member)
    return layer


def linear(rows, cols):
    return nn.Linear(rows, cols, bias_attr=False)


def routes(**options):
    """{name: the reason for AdamW, or Muon's {(in, out): count}}."""
    return {
        e.name: {shape: n * e.layout.units for shape, n in e.layout.unit_blocks().items()}
        if e.is_muon
        else e.choice.reason
        for e in Muon(**options).muon_state.specs
    }


def test_each_kind_of_parameter_is_found():
    experts = module(gate_up_proj=[3, 8, 10], gate_up_proj_bias=[3, 10])
    model = module(
        cls_token=[1, 1, 8],
        pos_embed=[1, 5, 8],
        words=nn.Embedding(20, 8),
        norm=nn.LayerNorm([4, 8], bias_attr=False),
        moe=module(gate=linear(8, 3), experts=experts),
        other_moe=module(router=module(weight=[3, 8])),
        glu=module(gate=linear(8, 6), up=linear(8, 6), gate_proj=linear(8, 7)),
        conv=nn.Conv1D(3, 8, 5, bias_attr=False),
        depthwise=nn.Conv2D(8, 16, 3, groups=8, bias_attr=False),
        gray=nn.Conv2D(1, 8, 3, bias_attr=False),
        adapted=module(lora_A=[8, 2], lora_B=[2, 8]),
        project=linear(8, 20),
    )
    assert routes(model=model) == {
        "cls_token": "embedding",
        "pos_embed": "embedding",
        "words.weight": "embedding",
        "norm.weight": "norm",
        "moe.gate.weight": "router",
        "moe.experts.gate_up_proj": {(8, 10): 3},
        "moe.experts.gate_up_proj_bias": "bias",
        "other_moe.router.weight": "router",
        "glu.gate.weight": {(8, 6): 1},
        "glu.up.weight": {(8, 6): 1},
        "glu.gate_proj.weight": {(8, 7): 1},
        "conv.weight": {(15, 8): 1},
        "depthwise.weight": "depthwise convolution",
        "gray.weight": {(9, 8): 1},
        "adapted.lora_A": {(8, 2): 1},
        "adapted.lora_B": {(2, 8): 1},
        "project.weight": "output head",
    }


@pytest.mark.parametrize("order", [("embed", "project"), ("project", "embed")])
def test_a_tied_weight_takes_one_adamw_update(order):
    layers = {"embed": nn.Embedding(6, 4), "project": linear(6, 4)}
    layers["project"].weight = layers["embed"].weight
    model = module(**{name: layers[name] for name in order}, hidden=linear(4, 4))
    assert routes(model=model) == {f"{order[0]}.weight": "tied embedding", "hidden.weight": {(4, 4): 1}}
    before = values(model.embed.weight)
    model.embed.weight.sum().backward()
    Muon(0.1, model=model, weight_decay=0).step()
    np.testing.assert_allclose(before - values(model.project.weight), 0.1, rtol=1e-4)


def test_without_a_model_generated_names_give_the_layer_types():
    layers = [
        nn.Embedding(9, 4),
        nn.Conv1D(3, 8, 5),
        nn.Conv2DTranspose(3, 8, 2),
        nn.Conv2D(4, 4, 3, groups=4),
        module(w=[2, 3, 4]),
    ]
    params = [layer.parameters()[0] for layer in layers]
    found = list(routes(parameters=params, muon_exclude_patterns=[]).values())
    assert found == ["embedding", {(15, 8): 1}, {(12, 8): 1}, "depthwise convolution", {(3, 4): 2}]


def _images(model):
    return model(paddle.randn([2, 3, 32, 32]))


@pytest.mark.parametrize(
    ("build", "forward", "adamw_matrices", "examples"),
    [
        (
            lambda: paddle.vision.models.resnet18(num_classes=10), _images,
            lambda name, p: name == "fc.weight", {"conv1.weight": {(147, 64): 1}},
        ),
        (
            lambda: paddle.vision.models.mobilenet_v2(num_classes=10), _images,
            lambda name, p: name == "classifier.1.weight" or p.shape[1] == 1, {"features.0.0.weight": {(27, 32): 1}},
        ),
        (
            lambda: nn.Transformer(16, 2, 1, 1, 24), lambda model: model(*paddle.randn([2, 2, 5, 16])),
            lambda name, p: False, {"decoder.layers.0.linear2.weight": {(24, 16): 1}},
        ),
        (
            lambda: nn.LSTM(5, 7, 2, direction="bidirect"), lambda model: model(paddle.randn([2, 3, 5]))[0],
            lambda name, p: False, {"weight_ih_l0": {(5, 7): 4}, "weight_ih_l1_reverse": {(14, 7): 4}},
        ),
    ],
    ids=["resnet18", "mobilenet_v2", "Transformer", "LSTM"],
)  # fmt: skip
def test_paddles_own_models_are_routed_and_step(build, forward, adamw_matrices, examples):
    model = build()
    found = routes(model=model)
    trainable = {name: param for name, param in model.named_parameters() if not param.stop_gradient}
    assert {name for name, route in found.items() if isinstance(route, dict)} == {
        name for name, param in trainable.items() if param.ndim > 1 and not adamw_matrices(name, param)
    }
    assert examples.items() <= found.items()
    before = {name: values(param) for name, param in trainable.items() if param.ndim > 1}
    out = forward(model)
    (out * paddle.randn(out.shape)).sum().backward()
    Muon(model=model, weight_decay=0).step()
    assert all(0 < np.abs(values(trainable[name]) - old).max() < 0.1 for name, old in before.items())


def decoder(model_type, **members):
    config = SimpleNamespace(
        model_type=model_type, num_attention_heads=4, num_key_value_heads=2,
        qk_nope_head_dim=3, qk_rope_head_dim=2, v_head_dim=4, kv_lora_rank=6,
    )  # fmt: skip
    return module(config, layers=nn.LayerList([module(**members)]))


@pytest.mark.parametrize(
    ("model_type", "qkv", "ffn"),
    [("phi3", "concatenated", "halves"), ("gpt_oss", "grouped", "interleaved")]
    + [(name, "grouped", "halves") for name in ("llama", "gemma3", "gemma3_text", "ernie4_5", "qwen3")],
)
def test_known_model_types_get_their_fused_layouts(model_type, qkv, ffn):
    model = decoder(model_type, qkv_proj=nn.Linear(8, 24), experts=module(gate_up_proj=[2, 8, 10]))
    found = [spec.choice.info for spec in Muon(model=model).muon_state.specs if spec.is_muon]
    assert found == [QKVInfo(4, 2, order=qkv, mode="qkv_sep"), FFNInfo(order=ffn)]


@pytest.mark.parametrize(("heads", "blocks"), [(32, {(8, 384): 1, (8, 64): 2}), (56, {(8, 896): 1})])
def test_a_known_type_whose_heads_are_not_of_the_configs_size_is_not_cut(heads, blocks):
    config = SimpleNamespace(
        model_type="qwen3_vl_moe_text", num_attention_heads=24, num_key_value_heads=4, head_dim=16, hidden_size=320
    )
    with no_notices() if heads == 32 else noticed("Muon takes it whole"):
        layers = nn.LayerList([module(qkv_proj=linear(8, heads * 16))])
        found = routes(model=module(config, layers=layers), infer_layouts=False)
    assert list(found.values()) == [blocks]


def test_unfused_and_latent_projections_split_by_head():
    llama = decoder("llama", q_proj=linear(8, 12), v_proj=linear(8, 6), o_proj=linear(12, 8))
    assert list(routes(model=llama).values()) == [{(8, 12): 1}, {(8, 6): 1}, {(12, 8): 1}]
    assert list(routes(model=llama, muon_qkv_update_mode="split_head").values()) == [
        {(8, 3): 4},
        {(8, 3): 2},
        {(12, 8): 1},
    ]
    attention = nn.MultiHeadAttention(8, 2, bias_attr=False)
    assert list(routes(model=attention, muon_qkv_update_mode="per_head").values()) == [{(8, 4): 2}] * 3 + [{(8, 8): 1}]
    shapes = {
        "q_a_proj": (8, 7),
        "q_b_proj": (7, 20),
        "kv_a_proj_with_mqa": (8, 8),
        "kv_b_proj": (6, 28),
        "o_proj": (16, 8),
    }
    deepseek = decoder("deepseek_v3", **{name: linear(*shape) for name, shape in shapes.items()})
    assert list(routes(model=deepseek, muon_qkv_update_mode="per_head").values()) == [
        {(8, 7): 1}, {(7, 3): 4, (7, 2): 4}, {(8, 6): 1, (8, 2): 1}, {(6, 3): 4, (6, 4): 4}, {(4, 8): 4},
    ]  # fmt: skip


def test_nothing_is_guessed_from_a_name_and_the_summary_says_so():
    optimizer = Muon(model=decoder("unheard_of", qkv_proj=linear(8, 24)))
    assert "1 of 8x24" in optimizer.summary()
    assert "looks fused, but is undeclared" in optimizer.summary()


def test_the_users_word_wins():
    model = decoder("llama", qkv_proj=nn.Linear(8, 24), a=linear(8, 8), b=linear(8, 8), lm_head=linear(8, 9))
    layer = model.layers[0]
    declared = {
        "qkv_proj": Blocks([20, 4]),
        "lm_head": MuonParamInfo(),
        r"\.[ab]\.": FFNInfo(),
        layer.b.weight.name: MuonParamInfo(intermediate_size=4),
    }
    assert list(routes(model=model, muon_param_info_map=declared, muon_exclude_patterns=[r"\.[ab]\."]).values()) == [
        {(8, 20): 1, (8, 4): 1}, "bias", r"excluded by '\\.[ab]\\.'", {(8, 4): 2}, {(8, 9): 1},
    ]  # fmt: skip


def test_lora_b_takes_its_layers_layout_and_lora_a_does_not():
    for model_type, declared in (("llama", None), ("other", {"qkv_proj": QKVInfo(4, 2, 2)})):
        model = decoder(model_type, qkv_proj=module(lora_A=[8, 2], lora_B=[2, 24]))
        found = routes(model=model, muon_param_info_map=declared)
        assert list(found.values()) == [{(8, 2): 1}, {(2, 12): 1, (2, 6): 2}]


def test_it_sees_through_wrappers():
    model = decoder("llama", qkv_proj=linear(8, 24), lm_head=linear(8, 9))
    wrapped = MixPrecisionLayer(model, "bfloat16")
    for kind in (paddle.DataParallel, MetaParallelBase):
        outer = kind.__new__(kind)  # Their constructors need ranks.
        nn.Layer.__init__(outer)
        outer._layers, wrapped = wrapped, outer
    assert routes(model=wrapped) == routes(model=model)


def test_the_summary_folds_layers_and_totals_each_rule():
    blocks = nn.LayerList([module(qkv=nn.Linear(16, 32)) for _ in range(4)])
    blocks[2].qkv.weight.stop_gradient = True
    optimizer = Muon(
        1e-3, blocks.parameters(), model=blocks, muon_param_info_map={"qkv": QKVInfo(4, 2, order="grouped")}
    )
    *table, backend, provisional = optimizer.summary().splitlines()[2:]
    assert provisional.startswith("Provisional")
    assert backend.startswith("Backend: ")
    assert [" ".join(line.split()) for line in table] == [
        "{0-1,3}.qkv.weight 3 [16, 32] Muon 1 of 16x16 + 2 of 16x8 0.8, 0.8 declared by 'qkv'",
        "{0-3}.qkv.bias 4 [32] AdamW bias",
        "2.qkv.weight 1 [16, 32] frozen stop_gradient",
        "",
        "Muon: 3 tensors, 1,536 elements (92.3%)",
        "AdamW: 4 tensors, 128 elements (7.7%)",
    ]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"qkv": QKVInfo(4, 1, order="grouped")}, r"qkv.weight has 32 columns, which QKVInfo.* into 6 equal heads"),
        ({"qkv": FFNInfo(), "weight": MuonParamInfo(False)}, "qkv.weight matches both 'qkv' .* and 'weight'"),
        ({"*.qkv": FFNInfo()}, "not a regular expression"),
        ({"norm": FFNInfo()}, r"norm.weight, of shape \[8\], is not a matrix"),
        ({"qkv.bias": FFNInfo()}, "qkv.bias.* is not a matrix"),
        ({"conv": FFNInfo()}, "conv.weight.* grouped or transposed"),
        ({"qkv": Blocks([8], axis=2)}, "along axis 2"),
        ({"qkv": MuonParamInfo(num_experts=3)}, "num_experts=3"),
        ({"qkv": MuonParamInfo(intermediate_size=8)}, "not twice intermediate_size=8"),
        ({"qkv": MuonParamInfo(split_concat_func=lambda m, f: f(m[:, :4]))}, r"into \[8, 4\]"),
        ({"qkv": MuonParamInfo(split_concat_func=lambda m: m)}, "failed on qkv.weight"),
        ({"qkv": FFNInfo}, "must be a MuonParamInfo"),
        ([FFNInfo()], "must be a dict"),
    ],
)
def test_a_map_that_cannot_work_is_refused(declared, message):
    model = module(qkv=nn.Linear(8, 32), norm=nn.LayerNorm(8), conv=nn.Conv2D(4, 4, 1, groups=2))
    with pytest.raises((ValueError, TypeError), match=message):
        Muon(model=model, muon_param_info_map=declared)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: QKVInfo(8, 2), "needs order="),
        (lambda: QKVInfo(8, 3, order="grouped"), "head_num=8 must be kv_head_num=3 times"),
        (lambda: QKVInfo(8, 2, 2), "num_key_value_groups=2"),
        (lambda: QKVInfo(8.5, order="grouped"), "head_num must be a positive integer"),
        (lambda: MLAInfo("q_a_proj", 4), "param_name"),
        (lambda: Blocks([]), "sizes"),
        (lambda: Blocks([1], axis="rows"), "axis"),
        (lambda: MuonParamInfo(layout=FFNInfo(), intermediate_size=4), "Keep one"),
        (lambda: MuonParamInfo(qkv_info=(4, 2)), "qkv_info must be"),
        (lambda: MuonParamInfo(split_concat_func=3), "must be a function"),
        (lambda: Muon(model=decoder("llama", qkv_proj=linear(8, 25))), "25 columns"),
        (lambda: Muon(model=module(SimpleNamespace(model_type="llama"), q_proj=linear(4, 4))), "config is incomplete"),
    ],
)
def test_a_bad_declaration_is_refused(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()


def test_a_parameter_listed_twice_is_refused():
    model = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="weight is listed twice"):
        Muon(parameters=[{"params": model.parameters()}, {"params": [model.weight]}], model=model)


def test_a_pattern_that_matches_nothing_names_the_nearest():
    model = module(attention=module(qkv_proj=linear(4, 12)), mlp=linear(4, 4))
    with noticed(r"'qvk_proj' in muon_param_info_map .* Nearest: attention.qkv_proj.weight"):
        Muon(model=model, muon_param_info_map={"qvk_proj": FFNInfo()})


def test_lookalikes_are_told_apart():
    model = module(
        learned=[1, 6, 8],
        experts=module(down=[1, 6, 8]),
        positions=nn.Embedding(16, 8),
        normed=nn.utils.weight_norm(nn.Conv1D(4, 6, 3, bias_attr=False)),
        up=linear(8, 16),
        last=linear(8, 16),
    )
    found = routes(model=model)
    assert found["learned"].startswith("embedding")
    assert (found["experts.down"], found["normed.weight_v"], found["last.weight"]) == (
        {(6, 8): 1},
        {(12, 6): 1},
        {(8, 16): 1},
    )


def test_a_declaration_makes_up_for_an_incomplete_config():
    model = module(SimpleNamespace(model_type="llama"), qkv_proj=linear(4, 12))
    assert routes(model=model, muon_param_info_map={"qkv": QKVInfo(2, order="grouped")}) == {
        "qkv_proj.weight": {(4, 4): 3}
    }
