"""Tells the part that each of a weight's columns plays, from the operands that it reaches."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from paddle import Tensor, nn

from ..params.discovery import Discovery
from ..params.infos import LayoutInfo, MLAInfo
from . import fitting
from .attention import KERNEL, Attention, feeding, find_attention, first_element, is_product_of_activations, reached
from .fitting import Heads, UntoldError
from .graph import Flow, Graph, Node, Weight, comes_before, sources


class Columns:
    def __init__(self, graph: Graph, discovery: Discovery) -> None:
        self._graph, self._discovery = graph, discovery
        self._attention = {node: each for each in find_attention(graph) for node in each.nodes}
        self._heads = functools.cache(self._count_heads)
        self.output_axis = functools.cache(self._find_output_axis)
        self._roles = functools.cache(self._attention_roles)

    def attention_fed_by(self, flow: Flow) -> list[Attention]:
        return list(dict.fromkeys(self._attention[node] for node in flow.nodes if node in self._attention))

    def layout(self, weight: Weight, flow: Flow) -> LayoutInfo | None:
        """None if all its columns play one part. Raises `UntoldError` if that cannot be told."""
        axis = self.output_axis(weight)
        labels, attentions = np.full(weight.param.shape[axis], "", object), self.attention_fed_by(flow)
        for attention in attentions:
            if not all(labels):
                labels = np.where(labels == "", self._roles(weight, attention), labels)
        self._label_the_rest(weight, flow, labels)
        if attentions and set(labels) == {"qkv"} and len(sources(attentions[0].producers["q"])) == 1:
            raise UntoldError("all its columns reach Q, K and V alike")
        if not attentions and len(set(labels)) == 1:
            if opaque := next((node for node in flow.nodes if _is_opaque(node)), None):
                raise UntoldError(f"its output goes through {opaque.kind}, which may split it")
            return self._after_latent_attention(weight)
        if not attentions:
            self._label_by_next_matrix(weight, flow, labels)
        heads = [self._heads(each) for each in attentions]
        usual = axis == (0 if self._discovery.find(weight.param).form.kind == "out_in" else weight.param.ndim - 1)
        layout = fitting.fit(labels.tolist(), heads[0] if len(heads) == 1 and usual else None, axis, weight.param.ndim)
        if isinstance(layout, MLAInfo) and layout.param_name == "q_b_proj":
            return self._latent_query(weight, attentions[0], layout)
        return layout

    def _find_output_axis(self, weight: Weight) -> int:
        """A matrix may be stored as [out, in]. One output then depends on one of its rows."""
        if "Conv" in weight.products[0].kind:
            return int("Transpose" in weight.products[0].kind)
        last = weight.param.ndim - 1
        if isinstance(self._discovery.sites(weight.param)[0].layers[-1], nn.Linear) or weight.escaped:
            return last
        for node in Flow.of(weight).nodes:
            if (after := self._graph.result(node)) is not None and int(after.size):
                (used,) = reached(after, first_element(after), [weight])
                rows, cols = (_along(used, axis).mean() for axis in (last - 1, last))
                if rows != cols:
                    return last - 1 if rows < cols else last
        return last

    def _columns(self, weight: Weight, operand: Tensor, mask: np.ndarray | None = None) -> np.ndarray:
        if weight.escaped:
            raise UntoldError("the model also holds it outside its layers, where it cannot be watched")
        return _along(reached(operand, mask, [weight])[0], self.output_axis(weight))

    def _attention_roles(self, weight: Weight, attention: Attention) -> np.ndarray:
        """For each column, those of "q", "k" and "v" that it reaches."""
        marks = [np.where(self._columns(weight, attention.operands[role]), role, "").astype(object) for role in "qkv"]
        return marks[0] + marks[1] + marks[2]

    def _label_the_rest(self, weight: Weight, flow: Flow, labels: np.ndarray) -> None:
        """By the operand that each is, where it first multiplies other columns, or enters a product of activations."""
        inside = set(flow.nodes)
        used = [node for node in flow.nodes if node in self._attention]
        for node in flow.nodes:
            own = [each in inside for each in node.activations]
            gate = node.kind == "Swiglu" or (node.kind == "Multiply" and own == [True, True])
            if all(labels) or node in self._attention or not (gate or is_product_of_activations(node)):
                continue
            sides = self._sides(weight, node, own)
            if gate and len(sides) == 2 and all(side.all() for side in sides) and _are_split_apart(node):
                raise UntoldError("it is split for a gate, but a norm before that ties all its columns together")
            if gate and (len(sides) != 2 or (sides[0] & sides[1]).any() or not all(side.any() for side in sides)):
                continue
            depth = sum(comes_before([earlier], node) for earlier in used)
            marks = sum(
                (np.where(side, str(n), "").astype(object) for n, side in enumerate(sides)), np.array("", object)
            )
            new = (labels == "") & (marks != "")
            labels[new] = (f"{'gate' if gate else 'product'} {depth} " + marks)[new]
            used += [node] * bool(new.any())

    def _label_by_next_matrix(self, weight: Weight, flow: Flow, labels: np.ndarray) -> None:
        """Columns that first pass through a matrix of their own differ from those that they later meet."""
        for number, node in enumerate(flow.next_matrices):
            if len(node.activations) == 1 and (operands := self._graph.operands(node)):
                taken = self._columns(weight, operands[[n for n in node.inputs if n].index(node.activations[0])])
                if len(set(labels[taken])) == 1 and (labels[~taken] == labels[taken][0]).any():
                    labels[taken] += f" then {number}"

    def _sides(self, weight: Weight, node: Node, own: Sequence[bool]) -> list[np.ndarray]:
        if node.kind == "Swiglu" and len(own) == 2 and not all(own):
            return []
        operands = self._graph.operands(node)
        if operands is None:
            raise UntoldError(f"the operands of a {node.kind} after it could not be told from those of another")
        if node.kind == "Swiglu" and len(operands) == 1:
            (both,) = operands
            first = np.broadcast_to(np.arange(both.shape[-1]) < both.shape[-1] // 2, both.shape)
            return [self._columns(weight, both, mask) for mask in (first, ~first)]
        return [self._columns(weight, each) for each in operands]

    def _count_heads(self, attention: Attention) -> Heads | None:
        """None unless the first head reads consecutive columns, as many as it is wide."""
        counts, width, rope = {}, int(attention.first_head["q"].sum()), 0
        for role in "qk":
            spans = []
            for weight in feeding(attention.producers[role]):
                every = self._roles(weight, attention) == role
                first = self._columns(weight, attention.operands[role], attention.first_head[role]) & every
                if first.any() and np.ptp(np.flatnonzero(first)) + 1 == first.sum():
                    spans.append((int(every.sum()), int(first.sum())))
            spans = sorted(set(spans), key=lambda span: span[0] // span[1])
            if role == "k" and len(spans) == 2 and spans[0][0] == spans[0][1] == width - spans[1][1]:
                rope = spans.pop(0)[1]  # MLA: all heads share this part of K.
            if len(spans) == 1 and spans[0][1] == width - rope and spans[0][0] % spans[0][1] == 0:
                counts[role] = spans[0][0] // spans[0][1]
        if len(counts) < 2 or counts["q"] % counts["k"]:
            return None
        return Heads(counts["q"], counts["k"], width, rope)

    def _latent_query(self, weight: Weight, attention: Attention, layout: MLAInfo) -> MLAInfo:
        """The rope part of a head is the one that meets K's shared part. It is usually the last."""
        nope, rope = layout.head_split_sizes or ()
        shared = next(w for w in feeding(attention.producers["k"]) if "kv" in self._roles(w, attention))
        firsts = {role: mask & (mask.cumsum().reshape(mask.shape) == 1) for role, mask in attention.first_head.items()}
        only_k = self._roles(shared, attention) == "k"
        rope_first = (self._columns(shared, attention.operands["k"], firsts["k"]) & only_k).any()
        stays_first = self._columns(weight, attention.operands["q"], firsts["q"])[0]
        return MLAInfo("q_b_proj", layout.head_num, (rope, nope) if rope_first == stays_first else (nope, rope))

    def _after_latent_attention(self, weight: Weight) -> MLAInfo | None:
        node = weight.products[0]
        while node not in self._attention and len(node.activations) == 1 and not node.activations[0].matrices:
            node = node.activations[0]
        heads = self._heads(self._attention[node]) if node in self._attention else None
        is_usual = weight.param.ndim == 2 and self.output_axis(weight) == 1
        return MLAInfo("o_proj", heads.queries) if heads and heads.rope and is_usual else None


def _along(used: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(used.any(tuple(other for other in range(used.ndim) if other != axis)))


def _are_split_apart(node: Node) -> bool:
    """Whether both operands come straight from one split."""
    ends = set()
    for each in node.activations:
        while not each.kind.startswith("Split") and len(each.activations) == 1 and not each.matrices:
            each = each.activations[0]
        ends.add(each)
    return len(node.activations) == 2 and len(ends) == 1 and ends.pop().kind.startswith("Split")


def _is_opaque(node: Node) -> bool:
    return "PyLayer" in node.kind or "RunProgram" in node.kind or bool(KERNEL.search(node.kind))
