"""Tells what a weight is: a table, a router, an output head or a hidden matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..params.discovery import Discovered
from ..params.infos import Blocks, HeadsInfo, LayoutInfo, MuonParamInfo
from .attention import is_product_of_activations
from .columns import Columns
from .fitting import UntoldError
from .graph import LOOKUP, Flow, Graph, Weight, comes_before, sources


class Finding(NamedTuple):
    value: MuonParamInfo | LayoutInfo
    what: str


def describe(weight: Weight, found: Discovered, graph: Graph, columns: Columns, all_seen: bool) -> Finding | None:
    """None if there is nothing to declare. `found` is what discovery makes of it, by layer types and names."""
    if weight.unknown_operator:
        raise UntoldError(f"it goes into a {weight.unknown_operator}, which shows nothing of its use")
    if weight.is_table:
        return Finding(MuonParamInfo(False), "table")
    if not weight.products:
        raise UntoldError("no gradient reaches it: it is unused, or under no_grad, recompute or to_static")
    flow = Flow.of(weight)
    if _routes(weight, flow):
        return Finding(MuonParamInfo(False), "router")
    if not (flow.next_matrices or flow.joins_residual or columns.attention_fed_by(flow)):
        hiding = (node for node in flow.nodes if "PyLayer" in node.kind or "RunProgram" in node.kind)
        if not all_seen and (node := next(hiding, None)):
            raise UntoldError(f"its output goes through {node.kind}, which may hide later matrices")
        return Finding(MuonParamInfo(False), "output head")
    if not (found.use_muon or found.reason in _BY_NAME) or max(weight.param.shape) == math.prod(weight.param.shape):
        return None
    layout = columns.layout(weight, flow)
    if layout and (found.form.groups > 1 or found.form.kind == "transposed_conv"):
        raise UntoldError("it is fused, but a grouped or transposed convolution takes no layout")
    if experts := _flattened_experts(weight, graph, layout):
        return Finding(MuonParamInfo(layout=layout, num_experts=experts), "experts")
    if layout and not (isinstance(layout, HeadsInfo) and layout == found.info):
        return Finding(layout, "")
    return None if found.use_muon else Finding(MuonParamInfo(), f"hidden matrix, not {found.reason}")


_BY_NAME = ("output head", "embedding", "not a linear map", "router")


def _routes(weight: Weight, flow: Flow) -> bool:
    """Whether its scores, once chosen among or normalised, are what other matrices' outputs are weighted by."""
    inside, experts = set(flow.nodes), set()
    mixes = [
        node
        for node in flow.nodes
        if (node.kind == "Multiply" or is_product_of_activations(node)) and set(node.activations) - inside
    ]
    choices = [node for node in flow.nodes if node.kind in ("Topk", "Softmax", "Max") or LOOKUP.search(node.kind)]
    if not mixes or weight.param.ndim != 2 or not comes_before(choices, mixes[0]):
        return False
    for node in mixes:
        for each in set(node.activations) - inside:
            experts |= {matrix for source in sources(each) for matrix in source.matrices}
    kinds = {node.kind for node in choices if node.order < mixes[0].order}
    count = sum(math.prod(each.param.shape[:-2]) if each.param.ndim == 3 else 1 for each in experts)
    return "Topk" in kinds or (count in weight.param.shape if kinds == {"Softmax"} else count > 1)


def _flattened_experts(weight: Weight, graph: Graph, layout: LayoutInfo | None) -> int | None:
    """How many equal stretches of its rows are multiplied apart, if more than one."""
    shape, counts = weight.param.shape, set()
    if len(shape) != 2 or (isinstance(layout, Blocks) and layout.axis == 0):
        return None
    for product in weight.products:
        factor = next(each for each in product.inputs if each and weight in (each.made_of or ()))
        if "Conv" in product.kind or not any(factor.inputs):
            return None
        used = next(
            (x for x, n in zip(graph.operands(product) or (), filter(None, product.inputs)) if n is factor), None
        )
        if used is None or used.ndim < 2 or used.shape[-1] != shape[1] or shape[0] % used.shape[-2]:
            return None
        if used.shape[-2:] == shape[::-1]:
            return None
        counts.add(shape[0] // used.shape[-2])
    return count if len(counts) == 1 and (count := counts.pop()) > 1 else None
