"""Our table of model types, against the columns that each real model's forward pass uses."""

import collections
import importlib

import numpy as np
import paddle
import pytest
from helpers import randn, step
from tiny import HEADS, INNER, KV_HEADS, LENGTH, MODEL_TYPES, WIDTH, make_model

from paddle_muon import Muon, orthogonalize


class ReachedAttentionError(Exception):
    """Carries Q, K and V out of the forward pass, each as [batch, head, position, width]."""


def head_columns(model, model_type, monkeypatch):
    """For each weight name and role, the columns that each head depends on, as the gradient shows."""

    def attention(_, query, key, value, **__):
        raise ReachedAttentionError({"q": query, "k": key, "v": value})

    module = importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")
    monkeypatch.setattr(module, "ALL_ATTENTION_FUNCTIONS", collections.defaultdict(lambda: attention))
    with pytest.raises(ReachedAttentionError) as reached:
        model(input_ids=paddle.arange(1, LENGTH + 1).unsqueeze(0))
    weights = {name: p for name, p in model.named_parameters() if "layers.0." in name and name.endswith("_proj.weight")}
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    for role, states in reached.value.args[0].items():
        assert states.shape[1] == (HEADS if role == "q" else KV_HEADS)
        for head in range(states.shape[1]):
            probe = (states[:, head] * paddle.randn(states[:, head].shape)).sum()
            grads = paddle.grad(probe, list(weights.values()), retain_graph=True, allow_unused=True)
            for name, grad in zip(weights, grads):
                if grad is not None and grad.numpy().any():
                    found[name][role].append(np.flatnonzero(grad.numpy().any(0)))
    return found


def linear_columns(mlp, weight):
    """A mask of the columns in which the output is linear. Those are `up`; the activation bends the gate's."""
    x, original = paddle.to_tensor(randn(1, LENGTH, WIDTH)), weight.numpy()

    def output(column, factor):
        changed = original.copy()
        changed[..., column] *= factor
        weight.set_value(changed)
        result = mlp(x)
        return (result if isinstance(result, paddle.Tensor) else result[0]).numpy()

    bends = [np.abs(output(c, 0) + output(c, 2) - 2 * output(c, 1)).max() for c in range(weight.shape[-1])]
    return np.array(bends) < 1e-5


def assert_update_has_blocks(model, name, blocks, **options):
    """Muon, knowing only the model, must orthogonalise each of these sets of columns alone."""
    weight = dict(model.named_parameters())[name]
    assert sorted(np.concatenate(blocks)) == list(range(weight.shape[-1]))
    grad, want = randn(*weight.shape), np.zeros(weight.shape)
    for columns in blocks:
        block = paddle.to_tensor(np.ascontiguousarray(grad[..., columns]))
        want[..., columns] = -0.2 * max(block.shape[-2:]) ** 0.5 * orthogonalize(block).numpy()
    (got,) = step(Muon(1.0, [weight], model=model, weight_decay=0, **options), [weight], [grad])
    np.testing.assert_allclose(got, want, atol=2e-3)


@pytest.mark.parametrize("mode", ["per_head", "qkv_sep"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_attention_weights_are_cut_where_the_forward_pass_cuts_them(model_type, mode, monkeypatch):
    model = make_model(model_type)
    found = head_columns(model, model_type, monkeypatch)
    assert len(found) == (3 if model_type in ("llama", "gpt_oss") else 1)
    for name, roles in found.items():
        heads = [columns for role in roles.values() for columns in role]
        blocks = heads if mode == "per_head" else [np.concatenate(role) for role in roles.values()]
        assert_update_has_blocks(model, name, blocks, muon_qkv_update_mode=mode)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_gate_and_up_are_cut_where_the_forward_pass_cuts_them(model_type):
    model = make_model(model_type)
    mlp = model.model.layers[0].mlp
    inputs = {
        name: param
        for name, param in model.named_parameters()
        if "layers.0.mlp" in name and "_proj" in name and "down" not in name and "bias" not in name
    }
    masks = {name: linear_columns(mlp, weight) for name, weight in inputs.items()}
    assert len(masks) == (2 if model_type == "llama" else 1)
    assert sum(mask.sum() for mask in masks.values()) == INNER
    for name, up in masks.items():
        assert_update_has_blocks(model, name, [np.flatnonzero(mask) for mask in (up, ~up) if mask.any()])
