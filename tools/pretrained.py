"""Pretrained models that a CPU fine-tunes in seconds: EleutherAI's Pythia-14M, and most of timm's ResNet-18."""

from __future__ import annotations

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
from corpus import read_text
from huggingface_hub import hf_hub_download
from paddle import Tensor, nn
from safetensors.numpy import load_file
from tokenizers import Tokenizer

PYTHIA, RESNET = "EleutherAI/pythia-14m", "timm/resnet18.a1_in1k"
WIDTH, LAYERS, HEADS, ROTATED = 128, 6, 4, 8
CONTEXT, HELD_OUT, LORA_RANK = 32, 96, 8


@functools.cache
def _weights(model: str) -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(model, "model.safetensors"))


@functools.cache
def _text() -> tuple[np.ndarray, np.ndarray]:
    """The tokens that Python's help topics have, and the text in windows of their numbers. No paragraph repeats."""
    text = "\n\n".join(dict.fromkeys(read_text(None).split("\n\n")))
    ids = Tokenizer.from_file(hf_hub_download(PYTHIA, "tokenizer.json")).encode(text).ids
    vocabulary, numbers = np.unique(ids, return_inverse=True)
    windows = numbers[: len(numbers) - len(numbers) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return vocabulary, np.random.default_rng(0).permutation(windows)


class Linear(nn.Linear):
    def __init__(self, name: str, lora: bool) -> None:
        weight = _weights(PYTHIA)[f"{name}.weight"].T.astype(np.float32)
        super().__init__(*weight.shape)
        self.weight.set_value(np.ascontiguousarray(weight))
        self.bias.set_value(_weights(PYTHIA)[f"{name}.bias"].astype(np.float32))
        self.lora = lora
        if lora:
            bound = len(weight) ** -0.5
            uniform, zeros = nn.initializer.Uniform(-bound, bound), nn.initializer.Constant()
            self.lora_A = self.create_parameter([len(weight), LORA_RANK], default_initializer=uniform)
            self.lora_B = self.create_parameter([LORA_RANK, weight.shape[1]], default_initializer=zeros)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + 2 * (x @ self.lora_A @ self.lora_B) if self.lora else super().forward(x)


def _norm(name: str) -> nn.LayerNorm:
    norm = nn.LayerNorm(WIDTH)
    norm.set_state_dict({key: _weights(PYTHIA)[f"{name}.{key}"].astype(np.float32) for key in ("weight", "bias")})
    return norm


def _rotated(x: Tensor) -> Tensor:
    angles = np.outer(np.arange(CONTEXT), 1e4 ** -np.arange(0, 1, 2 / ROTATED)).astype(np.float32)
    cos, sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
    a, b, rest = x.split([ROTATED // 2, ROTATED // 2, -1], -1)
    return paddle.concat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class Layer(nn.Layer):
    def __init__(self, name: str, lora: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = _norm(f"{name}.input_layernorm"), _norm(f"{name}.post_attention_layernorm")
        self.qkv, self.out = Linear(f"{name}.attention.query_key_value", lora), Linear(f"{name}.attention.dense", lora)
        self.up, self.down = Linear(f"{name}.mlp.dense_h_to_4h", lora), Linear(f"{name}.mlp.dense_4h_to_h", lora)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3])
        q, k, v = heads.chunk(3, -1)
        scores = paddle.matmul(_rotated(q), _rotated(k), transpose_y=True) * q.shape[-1] ** -0.5 + mask
        mixed = (F.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2)
        return x + self.out(mixed) + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Pythia(nn.Layer):
    """It keeps only the text's own tokens, since the other 46,000 would be most of the work."""

    def __init__(self, lora: bool) -> None:
        super().__init__()
        vocabulary, weights = _text()[0], _weights(PYTHIA)
        self.tokens, self.lm_head = (
            nn.Embedding(len(vocabulary), WIDTH),
            nn.Linear(WIDTH, len(vocabulary), bias_attr=False),
        )
        self.tokens.weight.set_value(weights["gpt_neox.embed_in.weight"][vocabulary].astype(np.float32))
        self.lm_head.weight.set_value(weights["embed_out.weight"][vocabulary].T.astype(np.float32, order="C"))
        self.layers = nn.LayerList([Layer(f"gpt_neox.layers.{number}", lora) for number in range(LAYERS)])
        self.norm = _norm("gpt_neox.final_layer_norm")
        for name, param in self.named_parameters():
            param.stop_gradient = lora and "lora" not in name

    def forward(self, windows: np.ndarray) -> Tensor:
        ids, mask = paddle.to_tensor(windows), paddle.triu(paddle.full([CONTEXT, CONTEXT], -1e9), 1)
        x = self.tokens(ids[:, :-1])
        for layer in self.layers:
            x = layer(x, mask)
        return F.cross_entropy(self.lm_head(self.norm(x)), ids[:, 1:])


def text_loss(model: Pythia, step: int, batch: int, seed: int) -> Tensor:
    """Each seed goes through the windows in an order of its own."""
    windows = np.random.default_rng(seed).permutation(_text()[1][HELD_OUT:])
    return model(windows.take(range(step * batch, (step + 1) * batch), 0, mode="wrap"))


@paddle.no_grad()
def held_out_text_loss(model: Pythia) -> float:
    return model(_text()[1][:HELD_OUT]).item()


class ResNet(nn.Layer):
    """With a new head for digits."""

    def __init__(self) -> None:
        super().__init__()
        whole = paddle.vision.models.resnet18()
        for name, tensor in whole.state_dict().items():
            if not name.startswith(("fc", "layer4")):
                saved = name.replace("_mean", "running_mean").replace("_variance", "running_var")
                tensor.set_value(_weights(RESNET)[saved])
        stem = (whole.conv1, whole.bn1, whole.relu, whole.maxpool)
        self.stages = nn.Sequential(*stem, whole.layer1, whole.layer2, whole.layer3)
        self.head = nn.Linear(256, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(images.tile([1, 3, 1, 1])).mean([2, 3]))
