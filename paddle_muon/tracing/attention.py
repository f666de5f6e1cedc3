"""Finds attention in a graph: two products with a softmax between them, or one fused kernel."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from .graph import Graph, Node, Weight, reach, sources
from .lineage import Followed
from .products import Factor
from .trace import Value

KERNEL = re.compile(r"att(n|ention)", re.IGNORECASE)


class Operand(NamedTuple):
    value: Value
    producer: Node
    width_axis: int

    @property
    def first_head(self) -> tuple[int | slice, ...]:
        """The index of one head of one token."""
        return tuple(slice(None) if axis == self.width_axis else 0 for axis in range(len(self.value.shape)))


@dataclass(eq=False)
class Attention:
    nodes: tuple[Node, ...]
    """Those that take Q, K and V."""
    operands: dict[str, Operand]


def feeding(node: Node) -> list[Weight]:
    """The nearest weights that an activation comes from."""
    found = sorted(sources(node), key=lambda source: source.order)
    return list(dict.fromkeys(weight for source in found for weight in source.matrices if weight.products))


def find_attention(graph: Graph) -> list[Attention]:
    found = []
    for node in graph.nodes:
        if "softmax" in node.kind and node.activations:
            found.append(_around_softmax(node))
        elif len(node.activations) > 2 and not node.matrices and KERNEL.search(node.kind):
            found.append(_in_kernel(node))
    return [attention for attention in found if attention]


def _in_kernel(node: Node) -> Attention | None:
    """Paddle's kernels take Q, K and V first, each as [..., heads, width]."""
    values = [value for value in node.call.inputs if node.is_activation(value)][:3]
    if any(len(value.shape) < 3 for value in values) or values[0].shape[-1] != values[1].shape[-1]:
        return None
    operands = (Operand(value, node.input(value), len(value.shape) - 1) for value in values)
    return Attention((node,), dict(zip("qkv", operands)))


def _around_softmax(softmax: Node) -> Attention | None:
    def passes(node: Node) -> bool:
        return node is softmax or not (node.matrices or node.is_product_of_activations or "softmax" in node.kind)

    before = set(reach([softmax], lambda node: node.activations if passes(node) else ()))
    # Relative positions add products of their own to the scores, with a table.
    scores = [node for node in before if node.is_product_of_activations and all(map(feeding, node.activations))]
    if len(scores) != 1 or len(scores[0].factors) != 2:
        return None
    after = set(reach([softmax], lambda node: node.users if passes(node) else ()))
    mixing = [node for node in after if node.is_product_of_activations]
    values = [factor for node in mixing for factor in node.factors if node.input(factor.value) not in after]
    if len(mixing) != 1 or len(values) != 1 or any(None not in factor.axes for factor in scores[0].factors):
        return None
    query, key = scores[0].factors
    if _softmax_runs_over(query, key, scores[0], before - {scores[0]}, softmax):
        query, key = key, query
    operands = {
        role: Operand(factor.value, node.input(factor.value), factor.axes.index(None) if role != "v" else -1)
        for role, factor, node in zip("qkv", (query, key, values[0]), (scores[0], scores[0], mixing[0]))
    }
    return Attention((scores[0], mixing[0]), operands)


def _softmax_runs_over(factor: Factor, other: Factor, scores: Node, between: set[Node], softmax: Node) -> bool:
    """Whether it normalises over tokens that only this factor has, which are then the keys."""
    axis = softmax.call.argument(1, "axis", "dim")
    for own in set(factor.axes) - {None, *other.axes}:
        followed = Followed(scores.call, own)  # type: ignore[arg-type]
        followed.follow_what_can_be(between - {softmax})
        labels = followed.labels(softmax.call.inputs[0])
        if labels is not None:
            largest = labels.max(axis if isinstance(axis, int) else -1, keepdims=True)
            if ((labels > 0) & (labels < largest)).any():  # An attention sink has no label.
                return True
    return False
