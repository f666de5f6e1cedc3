"""Finds each parameter's role from layer types, structured names and the model's config."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from paddle import Tensor, nn

from .._paddle import parallel, sublayers
from .forms import WeightFormat
from .infos import Blocks, HeadsInfo, LayoutInfo, MisfitError, QKVInfo
from .model_types import MODEL_TYPES, is_registered
from .models import Models, unwrap

_CONVS = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
_TRANSPOSED_CONVS = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_RNN_GATES = ((nn.LSTMCell, 4), (nn.GRUCell, 3), (nn.SimpleRNNCell, 1))
_HEAD_NAMES = {"lm_head", "head", "classifier", "score", "embed_out", "last_fc", "output_head", "output_layer"}
_TOP_LEVEL_HEAD_NAMES = {"fc", "output", "out", "logits"}
_EMBEDDING_NAME = re.compile(r"(^|_)(emb|embed|embeddings?|wte|wpe|tokens?)(_|$)")
_EXPERT = re.compile(r"expert|moe|proj|weight|mlp|ffn", re.IGNORECASE)
_LOOKS_FUSED = re.compile(
    r"qkv|query_key_value|gate_up|up_gate|q_b_proj|(^|_)(w?(kv|qk)|c_attn|key_value|w1[23])(_(?!down)|$)",
    re.IGNORECASE,
)
_TABLE_NAME = re.compile(
    r"(^|_)(table|pos|positions?|log|scale|shift|gamma|beta|alpha|query|queries|latents|codebook|prompts?|anchors|mask)(_|\d*$)"
)
_MATRIX_NAME = re.compile(
    r"weight|proj|kernel|matrix|lora|transform|query_key|^query\d*$|(^|_)(w|to|fc|linear|layer|net|mlp|ffn|mat)(_|\d*$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Discovered:
    use_muon: bool
    reason: str
    form: WeightFormat = field(default_factory=WeightFormat)
    info: LayoutInfo | None = None
    problem: str | None = None
    """Why its layout could not be found. That is an error only if nobody has declared one."""
    looks_fused: bool = False
    is_registered: bool = False
    """Whether its layout is the user's own, from `register_model_type`."""


@dataclass(frozen=True)
class Site:
    """One place where a model holds a parameter."""

    path: tuple[str, ...]
    layers: tuple[nn.Layer, ...]
    """From the model down to the layer that holds it."""

    @property
    def name(self) -> str:
        return ".".join(self.path)


def _walk(layer: nn.Layer, path: tuple[str, ...], above: tuple[nn.Layer, ...]) -> Iterator[tuple[Tensor, Site]]:
    layers = (*above, layer)
    for name, param in sublayers.own_parameters(layer).items():
        if param is not None:
            yield param, Site((*path, name), layers)
    for name, child in sublayers.own_sublayers(layer).items():
        if child is not None and not any(child is seen for seen in layers):
            yield from _walk(child, (*path, name), layers)


def looks_fused(name: str) -> bool:
    return any(map(_LOOKS_FUSED.search, name.split(".")))


def is_bias(param: Tensor, sites: Sequence[Site]) -> bool:
    named = any(re.search(r"(^|_)bias(es)?(_|\d*$)", site.path[-1]) for site in sites)
    return named or bool(re.search(r"\.b_\d+$", param.name))


class Discovery:
    """Knows where `model` holds each parameter. With no model, only Paddle's generated names tell layer types."""

    def __init__(self, model: nn.Layer | None) -> None:
        self._sites: dict[int, list[Site]] = {}
        self._params: list[Tensor] = []
        for param, site in _walk(unwrap(model), (), ()) if model is not None else ():
            if id(param) not in self._sites:
                self._params.append(param)
            self._sites.setdefault(id(param), []).append(site)
        self._heads = self._find_heads()
        if isinstance(model, Models):
            self._heads.update(*(Discovery(each)._heads for each in model.values()))

    @property
    def parameters(self) -> list[Tensor]:
        return self._params

    def sites(self, param: Tensor) -> list[Site]:
        return self._sites.get(id(param), [])

    def find(self, param: Tensor) -> Discovered:
        sites = self.sites(param)
        if is_bias(param, sites):
            return Discovered(False, "bias")
        if len(param.shape) < 2:
            return Discovered(False, "norm" if any(map(_in_norm, sites)) else "vector")
        if not sites:
            return _without_model(param)
        if any(map(_in_embedding, sites)):
            return Discovered(False, "tied embedding" if len(sites) > 1 else "embedding")
        if id(param) in self._heads:
            return Discovered(False, "output head")
        if any(map(_in_norm, sites)):
            return Discovered(False, "norm")
        if any(_is_router(param, site) for site in sites):
            return Discovered(False, "router")
        # The deepest site has the most telling layer type: an LSTM also holds its cells' weights.
        return _by_layer(param, max(sites, key=lambda site: len(site.path)))

    def _find_heads(self) -> set[int]:
        """Layers named as a head; and the last matrix, if it is named as one or maps to a vocabulary."""
        matrices = [(p, site) for p in self._params if len(p.shape) == 2 for site in self.sites(p)]
        tables = [p.shape for p, site in matrices if _in_embedding(site)]
        linear = [(p, site) for p, site in matrices if not _in_embedding(site) and not is_bias(p, [site])]
        last_under: dict[tuple[str, ...], Tensor] = {}
        heads = set()
        for param, site in linear:
            named = [i for i, part in enumerate(site.path) if part in _HEAD_NAMES]
            if named and not any(part.isdigit() for part in site.path[: named[0]]):
                last_under[site.path[: named[0] + 1]] = param
            if type(site.layers[-1]).__name__.lower().endswith(("lmhead", "lmheadpipe")) or "lm_head" in site.path:
                heads.add(id(param))
        if linear and sum(len(p.shape) > 1 for p in self._params) > 1:
            param, site = linear[-1]
            # A position table can have a hidden layer's shape too, but then other layers share that shape.
            unique = sum(other.shape == param.shape for other, _ in linear) == 1
            to_vocabulary = unique and any(list(param.shape) == [d, words] != [words, d] for words, d in tables)
            if to_vocabulary or (len(site.path) == 2 and site.path[0] in _TOP_LEVEL_HEAD_NAMES):
                heads.add(id(param))
        return heads | {id(param) for param in last_under.values()}


def _in_embedding(site: Site) -> bool:
    layer = site.layers[-1]
    if isinstance(layer, (nn.Linear, *_CONVS)):
        return False
    by_type = isinstance(layer, nn.Embedding) or re.search(r"Embeddings?(Pipe)?$", type(layer).__name__)
    return bool(by_type or _EMBEDDING_NAME.search(site.path[-1]))


def _in_norm(site: Site) -> bool:
    return bool(re.search(r"Norm(\dD)?$", type(site.layers[-1]).__name__))


def _is_router(param: Tensor, site: Site) -> bool:
    """`gate` also names a SwiGLU projection. That one has a twin of its shape, and no experts beside it."""
    path = site.path[:-1] if site.path[-1] == "weight" else site.path
    if any(part == "router" or part.startswith("router_") or part.endswith("_router") for part in path[-2:]):
        return True
    if not path or path[-1] not in ("gate", "gate_weight", "shared_expert_gate") or len(param.shape) != 2:
        return False
    parent = site.layers[len(path) - 1]
    others = [(name, other) for name, other in parent.named_parameters() if other is not param]
    beside_experts = any("expert" in name or len(other.shape) == 3 for name, other in others)
    return beside_experts or not any(other.shape == param.shape for _, other in others)


def _is_conv(layer: nn.Layer) -> bool:
    """Quantisation-aware training's wrappers, and deformable convolutions, have a convolution's settings."""
    return sublayers.convolution_groups(layer) is not None


def _wraps_transposed_conv(layer: nn.Layer) -> bool:
    return not isinstance(layer, _CONVS) and "Transpose" in type(layer).__name__


def _conv(param: Tensor, transposed: bool, groups: int) -> Discovered:
    if groups > 1 and (param.shape[0] == groups if transposed else param.shape[1] == 1):
        return Discovered(False, "depthwise convolution")
    outputs, inputs = (
        (param.shape[1], param.shape[0] // groups) if transposed else (param.shape[0] // groups, param.shape[1])
    )
    if 1 in (outputs, inputs * math.prod(param.shape[2:])):
        return Discovered(False, "vector")
    if transposed:
        return Discovered(True, "transposed convolution", WeightFormat("transposed_conv", groups))
    return Discovered(True, "convolution", WeightFormat("out_in", groups))


def _matrix(param: Tensor, reason: str, *, expert: bool = True) -> Discovered:
    if min(param.shape[-2:]) == 1:
        return Discovered(False, "vector")
    if len(param.shape) == 3 and param.shape[0] == 1 and not expert:
        return Discovered(False, "embedding, by its shape [1, length, width]")
    return Discovered(True, reason if len(param.shape) == 2 else "expert stack")


def _without_model(param: Tensor) -> Discovered:
    layer = re.sub(r"_\d+\.w_\d+$", "", param.name).replace("_", "")
    if layer.endswith("embedding"):
        return Discovered(False, "embedding")
    if len(param.shape) > 3 or (len(param.shape) == 3 and layer.startswith("conv")):
        # Only the layer knows its groups. One input channel for each filter is taken for depthwise.
        return _conv(param, layer.endswith("transpose"), param.shape[0] if param.shape[1] == 1 else 1)
    return _matrix(param, "linear")


def _by_layer(param: Tensor, site: Site) -> Discovered:
    found = _by_layer_type(param, site)
    lora = lora_factor(site)
    if not found.use_muon or found.info or lora == "a":
        return found
    path = [part for part in site.path if not re.fullmatch(r"weight|lora_[bB]|default", part)] or [""]
    if len(site.layers) > 1 and isinstance(site.layers[-2], nn.MultiHeadAttention) and path[-1] != "out_proj":
        return replace(found, info=HeadsInfo(site.layers[-2].num_heads))
    config = _config(site)
    rows = MODEL_TYPES.get(getattr(config, "model_type", ""), {})
    known = next((rows[end] for start in range(len(path)) if (end := ".".join(path[start:])) in rows), None)
    if known and not (lora and path[-1] == "o_proj"):
        try:
            info = known(config)
        except AttributeError as error:
            problem = (
                f"{site.name} belongs to a {config.model_type} model whose config is incomplete ({error}). "
                "Complete the config, or declare the layout in muon_param_info_map."
            )
            return replace(found, problem=problem)
        if not _fits_head_size(info, param, config):
            reason = f"{found.reason}; fused, but not as {config.model_type} is: whole"
            return replace(found, reason=reason, looks_fused=True)
        reason = f"{found.reason}, known from {config.model_type}"
        return replace(found, reason=reason, info=info, is_registered=is_registered(known))
    name = next((part for part in reversed(path) if not re.fullmatch(r"conv|linear|\d+", part)), "")
    inputs, outputs = param.shape[:2] if isinstance(site.layers[-1], nn.Linear) else sorted(param.shape[:2])
    widened = outputs > inputs > 0 and outputs % inputs == 0
    if _LOOKS_FUSED.search(name) or (widened and re.match(r"in_proj(_|$)", name)):
        return replace(found, reason=f"{found.reason}; looks fused, but is undeclared: whole", looks_fused=True)
    return found


def _fits_head_size(info: LayoutInfo, param: Tensor, config: Any) -> bool:
    """A model may report another's type. Qwen3.5 does, and its gate's columns would pass for wider heads."""
    head_dim, heads = getattr(config, "head_dim", None), getattr(config, "num_attention_heads", None)
    if not isinstance(info, QKVInfo) or info.head_dim or info.v_head_dim or not head_dim or info.head_num != heads:
        return True
    hcg = parallel.hybrid_group()
    degree = hcg.get_model_parallel_world_size() if hcg and getattr(param, "is_distributed", False) else 1
    # Some configs carry a default head_dim that their model does not read.
    for size in {head_dim, getattr(config, "hidden_size", 0) // heads or head_dim}:
        with contextlib.suppress(MisfitError):
            replace(info, head_dim=size).cut(param.shape[-1] * degree, 1)
            return True
    return False


def _by_layer_type(param: Tensor, site: Site) -> Discovered:
    layer, leaf = site.layers[-1], site.path[-1]
    if _is_conv(layer) and len(param.shape) > 2:  # Also weight_norm's weight_v.
        return _conv(
            param,
            isinstance(layer, _TRANSPOSED_CONVS) or _wraps_transposed_conv(layer),
            sublayers.convolution_groups(layer),
        )
    if len(param.shape) > 3:
        return Discovered(False, f"{len(param.shape)}-D, in a layer of unknown type")
    for cell, gates in _RNN_GATES:
        if isinstance(layer, cell) and leaf in ("weight_ih", "weight_hh") and 1 not in param.shape:
            by_gate = Blocks([param.shape[0] // gates] * gates, axis=0)
            return Discovered(True, "recurrent, by gate", WeightFormat("out_in"), by_gate)
    if isinstance(layer, nn.Bilinear) or (_TABLE_NAME.search(leaf.lower()) and not _MATRIX_NAME.search(leaf)):
        return Discovered(False, "not a linear map")
    expert = bool(_EXPERT.search(site.name + type(layer).__name__))
    return _matrix(param, "LoRA" if lora_factor(site) else "linear", expert=expert)


def lora_factor(site: Site) -> str | None:
    """ "a" or "b" for a LoRA factor, else None."""
    return next((part[-1].lower() for part in site.path if re.fullmatch(r"lora_[aAbB]", part)), None)


def _config(site: Site) -> Any:
    """The innermost config that names a model type: a vision tower has its own."""
    for depth in reversed(range(len(site.layers))):
        # A model that PaddleFleet builds has its builder as `config`, and its own as `config_to_save`.
        configs = (getattr(site.layers[depth], name, None) for name in ("config", "config_to_save"))
        config = next((each for each in configs if isinstance(getattr(each, "model_type", None), str)), None)
        if config is not None:
            if any(re.search("vision|visual|audio", part) for part in site.path[depth:]):
                return None
            return getattr(config, "text_config", None) or config
    return None
