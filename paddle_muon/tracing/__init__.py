"""`infer_param_infos`: what each weight is, from how one forward pass uses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..checkpoint.state_dict import some
from ..core.notices import warn
from ..params.discovery import Discovery
from ..params.models import OneOrMoreModels, as_model, unwrap
from ..params.specs import tensor_split
from ..params.storage import flat_slice
from .columns import Columns
from .fitting import UntoldError
from .graph import Graph, Weight, address_of
from .report import InferredMap
from .roles import Finding, describe
from .selections import marks_carried
from .watching import operands_kept, stand_ins, tensors_in

_CERTAIN = ("bias", "norm", "depthwise convolution", "recurrent, by gate")


def infer_param_infos(model: OneOrMoreModels, forward: Callable[[], Any]) -> dict[str, Any]:
    """Watches one forward pass, and returns a `muon_param_info_map` of the fused weights, heads, routers and tables.

    It goes by what the pass computes, not by names. Print the result to read or paste it. A weight that it cannot tell
    is left out, with a warning, and the result's `unknown` has the reason for each. The pass runs on copies, so
    weights, gradients, buffers and random state stay as they were.

    Args:
        model: The model, or a list or a dict of several, whole on this process.
        forward: Takes no arguments, runs the model on a small batch, and returns the outputs or the loss.

    Examples:
        >>> import paddle
        >>> from paddle_muon import Muon, infer_param_infos
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(8, 32), paddle.nn.GLU(), paddle.nn.Linear(16, 4))
        >>> infos = infer_param_infos(model, lambda: model(paddle.randn([2, 8])))
        >>> list(infos.values())[0]
        FFNInfo(order='halves')
        >>> optimizer = Muon(model=model, muon_param_info_map=infos)
    """
    if not callable(forward) or isinstance(forward, paddle.nn.Layer):
        raise TypeError(f"forward must be a function such as lambda: model(batch), not a {type(forward).__name__}.")
    model = unwrap(as_model(model))
    discovery = Discovery(model)
    names = {id(param): [site.name for site in discovery.sites(param)] for param in discovery.parameters}
    for param in discovery.parameters:
        _require_whole(names[id(param)][0], param)
    found = {id(param): discovery.find(param) for param in discovery.parameters}
    findings: dict[str, Finding | None] = {name: None for each in names.values() for name in each}
    unknown: dict[str, str] = {}
    with stand_ins(model) as recording:
        with operands_kept(recording), marks_carried():
            outputs = [each for each in tensors_in(forward()) if address_of(each)]
        if not outputs:
            raise ValueError(
                "forward() returned no tensor that has a gradient. Return the loss or the raw outputs, alone or in a "
                "list or a dict. Run in training mode and outside no_grad, and do not call backward()."
            )
        weights = {
            id(p): Weight(p, recording.copies[id(p)], _mixes_channels(p, found[id(p)].reason))
            for p in discovery.parameters
            if p.ndim > 1 and p.is_floating_point() and found[id(p)].reason not in ("bias", "norm")
        }
        leaves = {
            address_of(tensor): [weights[id(param)]] if id(param) in weights else []
            for param in discovery.parameters
            for tensor in (param, recording.copies[id(param)])
        }
        graph = Graph(outputs, recording.calls, leaves)
        addresses = {node.address for node in graph.nodes}
        for weight in weights.values():
            weight.escaped = address_of(weight.param) in addresses
        all_seen = all(each.escaped or address_of(each.copy) in addresses for each in weights.values())
        with kernels.exact_precision():
            columns = Columns(graph, discovery)
            for key, weight in weights.items():
                if isinstance(discovery.sites(weight.param)[0].layers[-1], paddle.nn.Embedding):
                    weight.looked_up, weight.untold = True, None
                if found[key].reason not in _CERTAIN and not weight.param.stop_gradient:
                    try:
                        findings |= dict.fromkeys(names[key], describe(weight, found[key], graph, columns, all_seen))
                    except UntoldError as reason:
                        unknown[names[key][0]] = str(reason)
    if unknown:
        name, why = next(iter(unknown.items()))
        warn(f"infer_param_infos left out {some(list(unknown))}. For {name}, {why}. Print the result for each reason.")
    return InferredMap(findings, unknown)


def _require_whole(name: str, param: Tensor) -> None:
    if param.is_dist() or tensor_split(name, param) or flat_slice(param) or not memory.has_values(param):
        raise ValueError(
            f"{name} is not whole on this process. Call infer_param_infos on an undivided model, which may have fewer "
            "layers, and use or paste that result."
        )


def _mixes_channels(param: Tensor, reason: str) -> bool:
    return reason != "depthwise convolution" and not (param.stop_gradient and reason == "vector")
