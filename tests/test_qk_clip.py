import numpy as np
import paddle
import pytest
from helpers import randn, step, tensors_of, values
from layout_cases import qkv_labels
from paddle import nn

from paddle_muon import Blocks, MLAInfo, Muon, QKClip, QKVInfo

LOGITS = np.array([400.0, 50.0, 200.0, 100.0], np.float32)
GAINS = np.minimum(1, 100 / LOGITS)


def clip_once(widths, layouts, backend, dtype="float32", **options):
    """Each column's factor, in each layer's weight, after a step at rate 0. Biases and masters must agree."""
    model = nn.LayerList([nn.Linear(5, width, bias_attr=nn.initializer.Normal()) for width in widths]).to(dtype=dtype)
    declared = {rf"^{number}\.": layout for number, layout in enumerate(layouts)}
    optimizer = Muon(
        0.0, model=model, muon_param_info_map=declared, backend=backend, muon_max_group_bytes=28, **options
    )
    report = QKClip(optimizer).watch(*(layer.weight for layer in model))
    before = {name: values(param) for name, param in model.named_parameters()}
    for logits in (
        LOGITS / 2,
        LOGITS,
        LOGITS * np.inf,
        LOGITS * np.nan,
    ):  # Micro-batches; the largest finite one counts.
        report(paddle.to_tensor(logits))
    for _ in range(2):  # The second step has no report, and clips nothing.
        step(optimizer, model.parameters(), [randn(*param.shape) for param in model.parameters()])
    state, factors = tensors_of(optimizer), {}
    for name, param in model.named_parameters():
        master = state.get(f"{name}.w_0", values(param))
        np.testing.assert_allclose(values(param), master, rtol=2**-8)
        factors[name] = master / before[name]
    for number in range(len(widths)):
        np.testing.assert_allclose(factors[f"{number}.weight"], np.tile(factors[f"{number}.bias"], (5, 1)), rtol=1e-5)
    return [factors[f"{number}.bias"] for number in range(len(widths))]


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize("order", ["grouped", "concatenated"])
@pytest.mark.parametrize(("gate", "mode", "dtype"), [(None, "full", "float32"), ("pairs", "per_head", "bfloat16")])
def test_a_fused_weight_has_its_heads_scaled(kv_heads, order, gate, mode, dtype, backend):
    labels = qkv_labels(4, kv_heads, 3, 3, order, gate)
    (factors,) = clip_once([len(labels)], [QKVInfo(4, kv_heads, order=order, gate=gate, mode=mode)], backend, dtype)
    powers = {"q": 0.5, "k": 0.5} if kv_heads == 4 else {"q": 1}
    np.testing.assert_allclose(factors, [GAINS[head] ** powers.get(role, 0) for role, head in labels], rtol=1e-5)


def test_the_parts_may_come_in_any_order(backend):
    (factors,) = clip_once([24], [QKVInfo(4, 2, order="concatenated", parts="kvq")], backend)
    np.testing.assert_allclose(factors, [1] * 12 + list(np.repeat(GAINS, 3)), rtol=1e-5)
    with pytest.raises(ValueError, match="needs Q and K"):
        clip_once([24], [QKVInfo(4, order="concatenated", parts="kv")], backend)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("excluded", [None, ["0.weight"]])
def test_separate_weights_have_their_heads_scaled_under_either_rule(kv_heads, excluded, backend):
    layouts = [Blocks([3] * 4), Blocks([3] * kv_heads)]
    q, k = clip_once([12, 3 * kv_heads], layouts, backend, "bfloat16", muon_exclude_patterns=excluded)
    np.testing.assert_allclose(q, np.repeat(GAINS ** (0.5 if kv_heads == 4 else 1), 3), rtol=1e-5)
    np.testing.assert_allclose(k, np.repeat(GAINS**0.5, 3) if kv_heads == 4 else 1, rtol=1e-5)


def test_latent_attention_gives_the_rotary_query_the_whole_gain(backend):
    q, kv = clip_once([20, 28], [MLAInfo("q_b_proj", 4, (3, 2)), MLAInfo("kv_b_proj", 4, (3, 4))], backend)
    np.testing.assert_allclose(q.reshape(4, 5), GAINS[:, None] ** np.repeat([0.5, 1], [3, 2]), rtol=1e-5)
    np.testing.assert_allclose(kv.reshape(4, 7), GAINS[:, None] ** np.repeat([0.5, 0], [3, 4]), rtol=1e-5)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_it_holds_exploding_logits_near_the_threshold(kv_heads, backend):
    def peaks(clipped):
        """The loss asks for ever larger logits."""
        paddle.seed(0)
        layer, x = nn.Linear(16, (4 + 2 * kv_heads) * 4), paddle.to_tensor(randn(32, 16))
        optimizer = Muon(
            0.03,
            model=layer,
            muon_param_info_map={"weight": QKVInfo(4, kv_heads, order="concatenated")},
            backend=backend,
        )
        report, seen = QKClip(optimizer, 100.0).watch(layer.weight) if clipped else lambda _: None, []
        for _ in range(300):
            q, k, _ = (
                part.reshape([32, -1, 4]).transpose([1, 0, 2]) for part in layer(x).split([16, 4 * kv_heads, -1], -1)
            )
            logits = paddle.matmul(q, k.repeat_interleave(4 // kv_heads, 0), transpose_y=True) / 2
            report(logits.max([1, 2]))
            seen.append(logits.max().item())
            (-(logits * paddle.eye(32)).mean()).backward()
            optimizer.step()
            optimizer.clear_grad()
        return np.array(seen)

    held, free = peaks(True), peaks(False)
    assert held[-50:].min() > 85 and held.max() < 115
    assert free[-1] > 500


def test_what_it_cannot_clip_is_refused():
    model = nn.LayerDict({name: nn.Linear(4, 12) for name in ("qkv", "q", "k", "plain", "frozen")})
    model["frozen"].bias.stop_gradient = True
    declared = {"qkv|frozen": QKVInfo(2, order="grouped"), r"^q\.": Blocks([3] * 4), r"^k\.": Blocks([4] * 3)}
    optimizer = Muon(model=model, muon_param_info_map=declared, infer_layouts=False)
    clip = QKClip(optimizer)
    report = clip.watch(model["qkv"].weight)
    for attempt, message in [
        (lambda: QKClip(optimizer), "has a QKClip already"),
        (lambda: QKClip(optimizer, 0), "threshold"),
        (clip.watch, "fused QKV weight"),
        (lambda: clip.watch(model["qkv"].weight), "watched twice"),
        (lambda: clip.watch(model["plain"].weight), "cannot find the heads of plain.weight"),
        (lambda: clip.watch(model["q"].weight, model["k"].weight), "do not have matching heads"),
        (lambda: clip.watch(model["frozen"].weight), "train their biases too"),
        (
            lambda: QKClip(Muon(1e-3, model.parameters(), muon_exclude_patterns=[])).watch(model["q"].weight),
            "as model=",
        ),
        (lambda: report(paddle.ones([8, 2])), r"shape \[2\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()


def test_paddles_own_attention_needs_no_declaration():
    attention = nn.MultiHeadAttention(8, 4)
    optimizer = Muon(0.0, model=attention)
    before = values(attention.k_proj.weight)
    QKClip(optimizer).watch(attention.q_proj.weight, attention.k_proj.weight)(paddle.to_tensor(LOGITS))
    optimizer.step()
    np.testing.assert_allclose(values(attention.k_proj.weight), before * np.repeat(GAINS**0.5, 2), rtol=1e-5)
