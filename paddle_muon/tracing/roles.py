"""Tells what a weight is: a table, a router, an output head or a hidden matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..params.discovery import Discovered
from ..params.infos import Blocks, HeadsInfo, LayoutInfo, MuonParamInfo
from .attention import is_product_of_activations
from .columns import Columns
from .fitting import UntoldError
from .graph import LOOKUP, Flow, Graph, Node, Weight, comes_before, sources


class Finding(NamedTuple):
    value: MuonParamInfo | LayoutInfo
    what: str


def describe(weight: Weight, found: Discovered, graph: Graph, columns: Columns, all_seen: bool) -> Finding | None:
    """None if there is nothing to declare. `found` is what discovery makes of it, by layer types and names."""
    if weight.untold:
        raise UntoldError(weight.untold)
    if weight.looked_up or (weight.meets_elements and not weight.products):
        return Finding(MuonParamInfo(False), "table")
    if not weight.products:
        raise UntoldError("no gradient reaches it: it is unused, or under no_grad or recompute")
    flow = Flow.of(weight)
    if _routes(weight, flow, graph, columns):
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
    if found.use_muon:
        return None
    is_fed_back = comes_before(weight.products[:1], weight.products[-1])
    if (found.reason == "output head" and (is_fed_back or not flow.next_matrices)) or (
        found.reason != "output head" and _mixes(flow)
    ):
        raise UntoldError(f"its name says {found.reason}, and its use neither shows that nor rules it out")
    return Finding(MuonParamInfo(), f"hidden matrix, not {found.reason}")


_BY_NAME = ("output head", "embedding", "not a linear map", "router")


def _mixes(flow: Flow) -> list[Node]:
    """Where the weight's output multiplies other activations."""
    inside = set(flow.nodes)
    products = (node for node in flow.nodes if node.kind == "Multiply" or is_product_of_activations(node))
    return [node for node in products if set(node.activations) - inside]


def _routes(weight: Weight, flow: Flow, graph: Graph, columns: Columns) -> bool:
    """Whether each of its scores is one number by which another matrix's whole output is weighted."""
    inside, mixes = set(flow.nodes), _mixes(flow)
    if not mixes or weight.param.ndim != 2 or columns.attention_fed_by(flow):
        return False
    first = mixes[0]
    choices = (node for node in flow.nodes if node.kind in ("Topk", "Softmax", "Max") or LOOKUP.search(node.kind))
    kinds = {node.kind for node in choices if comes_before([node], first)}
    operands = graph.operands(first) if first.kind == "Multiply" else None
    if operands is None:
        weights_rows = bool(kinds & {"Topk", "Softmax"})
    else:
        scores, outputs = operands if first.activations[0] in inside else operands[::-1]
        weights_rows = list(scores.shape[-1:]) in ([], [1])
        if not weights_rows and math.prod(scores.shape) >= math.prod(outputs.shape):
            return False
    others = (each for node in mixes for each in set(node.activations) - inside)
    experts = {matrix for each in others for source in sources(each) for matrix in source.matrices}
    count = sum(math.prod(each.param.shape[:-2]) if each.param.ndim == 3 else 1 for each in experts)
    if "Topk" in kinds or (weights_rows and count > 1 and kinds - {"Softmax"}):  # The batch need not reach all experts.
        return True
    return (weights_rows or "Softmax" in kinds) and count >= max(2, weight.param.shape[columns.output_axis(weight)])


def _flattened_experts(weight: Weight, graph: Graph, layout: LayoutInfo | None) -> int | None:
    """How many equal ranges of its rows are multiplied apart, if more than one."""
    shape, counts, ranges = weight.param.shape, set(), 0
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
        ranges += math.prod(used.shape[:-2])
    if len(counts) != 1 or (count := counts.pop()) == 1:
        return None
    if ranges < count:
        raise UntoldError("only some ranges of its rows were multiplied, which may or may not be experts")
    return count
