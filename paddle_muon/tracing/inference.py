"""`infer_param_infos`: the findings of one forward pass, as a map to read or to paste."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._paddle import memory
from ..checkpoint.state_dict import some
from ..core.notices import warn
from ..params.discovery import Discovery
from ..params.findings import Finding
from ..params.infos import HeadsInfo
from ..params.models import OneOrMoreModels, as_model, unwrap
from ..params.specs import tensor_split
from ..params.storage import flat_slice
from .fitting import UntoldError
from .graph import Graph, calls_behind
from .listening import recording
from .report import InferredMap
from .roles import UNSEEN, Roles, can_be_told
from .siblings import from_siblings
from .stand_ins import kept_as_it_is
from .trace import tensors_in


def infer_param_infos(model: OneOrMoreModels, forward: Callable[[], Any]) -> dict[str, Any]:
    """Returns what `Muon` would learn from one forward pass, as a `muon_param_info_map` to read, edit or paste.

    It goes by what the pass computes, not by names. A weight that it cannot tell is left out, with a warning, and the
    result's `unknown` has the reason for each. Weights, gradients, buffers and random state stay as they were.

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
    for param in discovery.parameters:
        _require_whole(discovery.sites(param)[0].name, param)
    roles = Roles(_graph_of(model, forward), discovery, ends_in_loss=True)
    findings: dict[int, Finding] = {}
    untold: dict[int, str] = {}
    for param in discovery.parameters:
        if can_be_told(param, discovery) and not param.stop_gradient:
            try:
                findings[id(param)] = roles.of(param)
            except UntoldError as reason:
                untold[id(param)] = str(reason)
    findings |= from_siblings((p for p in discovery.parameters if untold.get(id(p)) == UNSEEN), findings, discovery)
    by_name: dict[str, Finding | None] = {}
    unknown: dict[str, str] = {}
    for param in discovery.parameters:
        names, finding = [site.name for site in discovery.sites(param)], findings.get(id(param))
        if finding is None and id(param) in untold:
            unknown[names[0]] = untold[id(param)]
        value = finding and finding.value
        is_known = isinstance(value, HeadsInfo) and value == discovery.find(param).info
        by_name |= dict.fromkeys(names, finding if value and not is_known else None)
    if unknown:
        name, why = next(iter(unknown.items()))
        warn(f"infer_param_infos left out {some(list(unknown))}. For {name}, {why}. Print the result for each reason.")
    return InferredMap(by_name, unknown)


def _graph_of(model: paddle.nn.Layer, forward: Callable[[], Any]) -> Graph:
    with kept_as_it_is(model), recording() as trace:
        outputs = [trace.value(tensor) for tensor in tensors_in(forward()) if not tensor.stop_gradient]
    trace.clear()
    if trace.failure:
        raise RuntimeError(f"The forward pass could not be watched: {trace.failure!r}") from trace.failure
    if not outputs:
        raise ValueError(
            "forward() returned no tensor that has a gradient. Return the loss or the raw outputs, alone or in a "
            "list or a dict. Run in training mode and outside no_grad, and do not call backward()."
        )
    return Graph(calls_behind(outputs))


def _require_whole(name: str, param: Tensor) -> None:
    if param.is_dist() or tensor_split(name, param) or flat_slice(param) or not memory.has_values(param):
        raise ValueError(
            f"{name} is not whole on this process. Call infer_param_infos on an undivided model, which may have fewer "
            "layers. Muon itself needs no such call."
        )
