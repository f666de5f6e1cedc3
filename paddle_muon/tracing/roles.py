"""Tells what each weight is: a table, a router, an output head or a hidden matrix."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from ..params.discovery import Discovered, Discovery
from ..params.findings import Finding
from ..params.infos import Blocks, LayoutInfo, MuonParamInfo
from .columns import Columns
from .fitting import UntoldError
from .graph import Flow, Graph, Node, Weight, comes_before, sources

UNSEEN = "the pass did not multiply by it"
HEAD = Finding(MuonParamInfo(False), "output head")

_DEEPEST_BLOCK = 3  # Matrices in a row. A skip from the input around more spans a whole network, such as a denoiser.
_CERTAIN = ("bias", "norm", "depthwise convolution", "recurrent, by gate")
_BY_NAME = ("output head", "embedding", "not a linear map", "router")


def can_be_told(param: Tensor, discovery: Discovery) -> bool:
    """Whether a pass has anything to say of it."""
    if param.ndim < 2 or 0 in param.shape or not param.is_floating_point():
        return False
    return discovery.find(param).reason not in _CERTAIN


class Roles:
    def __init__(self, graph: Graph, discovery: Discovery, *, ends_in_loss: bool, is_later_stage: bool = False) -> None:
        """The graph of a pipeline's earlier stage ends in no loss, and so has no output head."""
        self._graph, self._discovery, self._ends_in_loss = graph, discovery, ends_in_loss
        self._columns = Columns(graph, discovery)
        matrices = (param for param in discovery.parameters if param.ndim > 1 and not param.stop_gradient)
        self._all_seen = all(id(param) in graph.weights for param in matrices)
        self._has_earlier_weights = is_later_stage or any(weight.looked_up for weight in graph.weights.values())

    def of(self, param: Tensor) -> Finding:
        """Raises `UntoldError` if the pass does not show it."""
        weight, found = self._graph.weights.get(id(param)), self._discovery.find(param)
        if weight is None:
            raise UntoldError(UNSEEN)
        sites = self._discovery.sites(param)
        if weight.looked_up or (sites and isinstance(sites[0].layers[-1], nn.Embedding)):
            return Finding(MuonParamInfo(False), "table")
        if weight.untold:
            raise UntoldError(weight.untold)
        if not weight.products:
            if weight.meets_elements:
                return Finding(MuonParamInfo(False), "table")
            raise UntoldError(UNSEEN)
        flow = self._columns.flow(weight)
        if self._routes(weight, flow):
            return Finding(MuonParamInfo(False), "router")
        if self._is_head(weight, flow):
            return HEAD
        if not (found.use_muon or found.reason in _BY_NAME) or max(param.shape) == math.prod(param.shape):
            return Finding()
        layout = self._columns.layout(weight)
        if layout and (found.form.groups > 1 or found.form.kind == "transposed_conv"):
            raise UntoldError("it is fused, but a grouped or transposed convolution takes no layout")
        if experts := _flattened_experts(weight, layout):
            return Finding(MuonParamInfo(layout=layout, num_experts=experts), "experts")
        if layout:
            return Finding(layout)
        if found.use_muon:
            return Finding(is_plain=self._columns.is_plain(weight))
        return self._against_its_name(weight, flow, found)

    def _is_head(self, weight: Weight, flow: Flow) -> bool:
        """The last matrix before the loss, unless it is the only one, or adds to a residual stream."""
        last = weight.products[-1]
        if not (self._ends_in_loss and (last.depth or self._has_earlier_weights)):
            return False
        if self._columns.attention_fed_by(flow) or not all(_adds_to_input(node, last) for node in flow.residual_sums):
            return False
        if last.before_matrix and (flow.residual_sums or not _reaches_loss(flow)):
            return False
        later = [other for node in flow.next_matrices for other in node.matrices]
        if not all(self._only_judges(other) or _comes_first(other, weight) for other in later):
            return False
        hiding = next((node.kind for node in flow.nodes if node.call.is_foreign), None)
        if self._graph.last_unseen > last.order or (hiding and not self._all_seen):
            raise UntoldError(f"{hiding or 'a part of the pass that could not be watched'} may hide later matrices")
        return bool(later) or not last.before_matrix

    def _only_judges(self, weight: Weight) -> bool:
        """Such as a perceptual loss's network."""
        return weight.param.stop_gradient and not self._discovery.sites(weight.param)

    def _against_its_name(self, weight: Weight, flow: Flow, found: Discovered) -> Finding:
        if found.reason == "output head":
            later = (other.param for node in flow.next_matrices for other in node.matrices)
            is_hidden = any(map(self._discovery.sites, later))
            if (_reaches_loss(flow) and self._ends_in_loss) or not (is_hidden or flow.residual_sums):
                return Finding()
            is_hidden &= not comes_before(weight.products[:1], weight.products[-1])
        else:
            is_hidden = not _mixes(flow) and not any(node.call.is_foreign for node in flow.nodes)
            is_hidden &= found.reason != "router" or not any(map(_chooses, flow.nodes))
        if not is_hidden:
            raise UntoldError(f"its name says {found.reason}, and its use neither shows that nor rules it out")
        return Finding(MuonParamInfo(), f"hidden matrix, not {found.reason}")

    def _routes(self, weight: Weight, flow: Flow) -> bool:
        """Whether each of its scores is one number by which another matrix's whole output is weighted."""
        if weight.param.ndim != 2 or self._columns.attention_fed_by(flow):
            return False
        if any(re.match(r"moe_(gate_dispatch|permute)", node.kind) for node in flow.nodes):
            return any(map(_chooses, flow.nodes))
        inside, mixes = set(flow.nodes), _mixes(flow)
        if not mixes:
            return False
        first = mixes[0]
        choices = (node for node in flow.nodes if _chooses(node) or node.is_lookup)
        kinds = {node.kind.partition("_with")[0] for node in choices if comes_before([node], first)}
        if first.kind == "multiply":
            scores, outputs = first.call.inputs[:: 1 if first.activations[0] in inside else -1]
            weights_rows = scores.shape[-1:] in ((), (1,))
            if not weights_rows and math.prod(scores.shape) >= math.prod(outputs.shape):
                return False
        else:
            weights_rows = bool(kinds & {"topk", "softmax"})
        if "topk" in kinds or not (weights_rows or "softmax" in kinds):
            return "topk" in kinds
        others = (other for node in mixes for other in set(node.activations) - inside)
        experts = {matrix for other in others for source in sources(other) for matrix in source.matrices}
        count = sum(expert.param.shape[0] if expert.param.ndim == 3 else 1 for expert in experts)
        if weights_rows and count > 1 and kinds - {"softmax"}:  # The batch need not reach all experts.
            return True
        return count >= max(2, self._columns.lineage(weight).count)


def _reaches_loss(flow: Flow) -> bool:
    """Through no further matrix."""
    return any(not node.users for node in flow.nodes)


def _comes_first(other: Weight, weight: Weight) -> bool:
    """Then an output that goes into it is fed back, as in a rollout."""
    return bool(other.products) and other.products[0].order < weight.products[0].order


def _adds_to_input(residual: Node, product: Node) -> bool:
    is_input = (not (node.depth or node.matrices) for node in residual.activations)
    return product.depth >= _DEEPEST_BLOCK and any(is_input) and not residual.before_matrix


def _chooses(node: Node) -> bool:
    return node.kind in ("topk", "softmax", "max", "max_with_index")


def _mixes(flow: Flow) -> list[Node]:
    """Where the weight's output multiplies other activations."""
    inside = set(flow.nodes)
    products = (node for node in flow.nodes if node.kind == "multiply" or node.is_product_of_activations)
    return [node for node in products if set(node.activations) - inside]


def _flattened_experts(weight: Weight, layout: LayoutInfo | None) -> int | None:
    """How many equal ranges of its rows are multiplied apart, if more than one."""
    shape, counts, ranges = weight.node.call.shapes[0], set(), 0
    if len(shape) != 2 or (isinstance(layout, Blocks) and layout.axis == 0):
        return None
    for product in weight.products:
        used: Sequence[Any] = next(v.shape for v in product.factor_values if weight in (product.input(v).made_of or ()))
        if len(used) < 2 or used[-1] != shape[1] or shape[0] % used[-2] or used[-2:] == shape[::-1]:
            return None
        counts.add(shape[0] // used[-2])
        ranges += math.prod(used[:-2])
    if len(counts) != 1 or (count := counts.pop()) == 1:
        return None
    if ranges < count:
        raise UntoldError("only some ranges of its rows were multiplied, which may or may not be experts")
    return count
