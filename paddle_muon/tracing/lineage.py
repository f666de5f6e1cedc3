"""Follows each of a weight's columns through a graph, up to where it first meets other columns or activations."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .graph import Flow, Node, Weight, reach
from .moves import Labels, Move, along
from .trace import Call, Value


class Use(NamedTuple):
    """Some of the columns, as one operand."""

    kind: Literal["gate", "product", "other", "lost"]
    """"gate" multiplies the weight's other columns. "lost" goes into an operator that cannot be followed."""
    node: Node
    columns: np.ndarray


class Sets:
    """Numbers sets of columns. 0 is the empty one, and 1 to `count` are the single columns."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._size = count + 1
        self._unions: list[tuple[int, np.ndarray]] = []

    def union(self, arrays: Sequence[Labels]) -> Labels:
        arrays = np.broadcast_arrays(*arrays)
        if all(np.array_equal(labels, arrays[0]) for labels in arrays[1:]):
            return arrays[0]
        first, self._size = self._size, self._size + arrays[0].size
        self._unions.append((first, np.stack([labels.ravel() for labels in arrays], 1)))
        return np.arange(first, self._size, dtype=np.int32).reshape(arrays[0].shape)

    def columns(self, labels: Labels) -> np.ndarray:
        """A mask of those that are in any of the sets."""
        found = np.zeros(self._size, bool)
        found[labels] = True
        for first, members in reversed(self._unions):
            found[members[found[first : first + len(members)]]] = True
        return found[1 : self.count + 1]


class Followed:
    """The labels of the tensors that are computed from one whose places along an axis were numbered."""

    def __init__(self, call: Call, axis: int) -> None:
        self.sets = Sets(call.shapes[0][axis])
        self._labels: dict[tuple[Call, int], Labels] = {(call, 0): along(axis, call.shapes[0])}

    def labels(self, value: Value) -> Labels | None:
        return self._labels.get((value.call, value.position))

    def inputs_of(self, node: Node) -> dict[Value, Labels]:
        return {value: labels for value in node.call.inputs if (labels := self.labels(value)) is not None}

    def follow(self, node: Node, inputs: Mapping[Value, Labels]) -> None:
        """Raises a `LookupError` if it cannot."""
        if inputs and 0 not in node.call.shapes[0]:
            results = enumerate(Move(node.call, inputs, self.sets.union).results())
            self._labels |= {(node.call, position): labels for position, labels in results if labels is not None}

    def follow_what_can_be(self, nodes: Collection[Node]) -> None:
        for node in sorted(nodes, key=lambda node: node.order):
            with contextlib.suppress(LookupError):
                self.follow(node, self.inputs_of(node))


class Lineage:
    def __init__(self, weight: Weight, flow: Flow, attention: Collection[Node]) -> None:
        self.axis, self._followed = _up_to_products(weight)
        """The weight's axis of outputs."""
        self.count = self._followed.sets.count
        self.uses: list[Use] = []
        self._inside = set(flow.nodes)
        self._mixed: set[Node] = set()
        for node in flow.nodes:
            if node in weight.products:
                inputs = self._followed.inputs_of(node)
                self._follow(node, {value: inputs[value] for value in inputs if not node.is_activation(value)})
            elif node in attention or self._meets(node):
                self._mixed.add(node)
            else:
                self._mixed.update([node] * (not self._mixed.isdisjoint(node.activations)))
                self._follow(node, self._followed.inputs_of(node))
        for node in (*flow.next_matrices, *flow.residual_sums):
            self._note("other", node, [value for value in node.call.inputs if node.is_activation(value)])

    def columns(self, value: Value, index: tuple[int | slice, ...] = ()) -> np.ndarray:
        """A mask of those that these elements of a tensor come from."""
        labels = self._followed.labels(value)
        return self._followed.sets.columns(np.zeros((), np.int32) if labels is None else labels[index])

    def _follow(self, node: Node, inputs: Mapping[Value, Labels]) -> None:
        try:
            self._followed.follow(node, inputs)
        except LookupError:
            self._note("lost", node, list(inputs))

    def _note(self, kind: Literal["gate", "product", "other", "lost"], node: Node, values: Sequence[Value]) -> None:
        self.uses += [Use(kind, node, columns) for value in values if (columns := self.columns(value)).any()]

    def _meets(self, node: Node) -> bool:
        """Notes the operands of a product or a gate, and says whether their columns end there."""
        values = node.call.inputs
        if node.is_product_of_activations:
            self._note("product", node, node.factor_values)
            return True
        if node.kind == "swiglu" and len(values) == 1:
            half = values[0].shape[-1] // 2
            for part in (slice(half), slice(half, None)):
                index = (*[slice(None)] * (len(values[0].shape) - 1), part)
                self.uses.append(Use("gate", node, self.columns(values[0], index)))
            return True
        if node.kind not in ("multiply", "swiglu") or len(node.activations) != 2:
            return False
        if not self._inside.issuperset(node.activations):
            self._note("other", node, values)
            return node.kind == "swiglu"
        is_statistic = (self._followed.labels(v) is None and node.input(v) not in self._mixed for v in values)
        if any(is_statistic) or (self.columns(values[0]) & self.columns(values[1])).any():
            return node.kind == "swiglu"
        self._note("gate", node, values)
        return True


def _up_to_products(weight: Weight) -> tuple[int, Followed]:
    """A matrix may be stored as [out, in], or be transposed before its product."""
    views = list(reach(weight.node.users, lambda node: node.users if node.made_of else ()))
    product, last = weight.products[0], weight.param.ndim - 1
    tried = []
    for axis in (0, 1) if "conv" in product.kind else (last, last - 1):
        followed = Followed(weight.node.call, axis)
        followed.follow_what_can_be([node for node in views if node.made_of])
        tried.append((axis, followed))
        for value, axes in product.factors:
            labels = followed.labels(value)
            if labels is not None and all(length == 1 for length, kept in zip(labels.shape, axes) if kept is None):
                return axis, followed
    return tried[0]
