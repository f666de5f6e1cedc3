"""The calls that a loss was computed from, with the weights' products marked."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from paddle import Tensor

from .moves import ELEMENTWISE, REDUCTION, RESHAPES
from .products import Factor, factors_of, is_convolution
from .trace import Call, Index, Value

_LOOKUP = re.compile(r"embedding|gather|index_select|take_along_axis|index_sample|lookup")
_PASSES_A_WEIGHT = {*RESHAPES, "transpose", "expand", "tile", "cast", "scale", "sum", "multiply"}
_JOINS = ("concat", "stack", "setitem")
_SUMS = ("add", "add_n", "fused_dropout_add", "fused_bias_dropout_residual_layer_norm")
_MERGES = re.compile(r"concat|setitem|scatter\w*|index_(put|add)")
# A box head's output is added to the inverse sigmoid of an earlier box, which is no residual stream.
_ENDS_A_STREAM = re.compile(rf"{REDUCTION.pattern}|log|logit|\w*(loss|entropy|softmax)\w*")
# These two keep the time linear in depth.
_MOST_MERGES = 4
_LONGEST_SEARCH = 300


@dataclass(eq=False)
class Weight:
    """A parameter of two or more dimensions."""

    param: Tensor
    node: Node
    products: list[Node] = field(default_factory=list)
    looked_up: bool = False
    meets_elements: bool = False
    """Whether it meets activations element by element."""
    untold: str | None = None
    """Why the graph does not show its use."""


@dataclass(eq=False, slots=True)
class Node:
    call: Call
    kind: str
    order: int
    """Inputs come before their users."""
    inputs: list[Node]
    factors: list[Factor]
    users: list[Node] = field(default_factory=list)
    made_of: list[Weight] | None = None
    """If it is computed from parameters and constants alone, the weights among them. Otherwise it is an activation."""
    activations: list[Node] = field(default_factory=list)
    """Those among its inputs."""
    matrices: list[Weight] = field(default_factory=list)
    """The weights that it multiplies by, or may."""
    depth: int = 0
    """The most matrices on a way to it."""
    before_matrix: bool = False

    @property
    def is_lookup(self) -> bool:
        if self.kind == "getitem":
            index = self.call.arguments[1]
            return any(isinstance(item, Index) for item in (index if isinstance(index, tuple) else [index]))
        return bool(_LOOKUP.search(self.kind))

    @property
    def is_product_of_activations(self) -> bool:
        return bool(self.factors) and not self.matrices and all(map(self.is_activation, self.factor_values))

    @property
    def factor_values(self) -> list[Value]:
        return [factor.value for factor in self.factors]

    def input(self, value: Value) -> Node:
        return next(node for node in self.inputs if node.call is value.call)

    def is_activation(self, value: Value) -> bool:
        return self.input(value).made_of is None


def reach(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    seen = set(waiting := list(dict.fromkeys(start)))
    while waiting:
        yield (node := waiting.pop())
        new = [other for other in dict.fromkeys(step(node)) if other not in seen]
        seen.update(new)
        waiting += new


def calls_behind(outputs: Sequence[Value]) -> list[Call]:
    """In the order in which they ran."""
    found = {value.call for value in outputs}
    waiting = list(found)
    while waiting:
        new = {value.call for value in waiting.pop().inputs} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda call: call.order)


class Graph:
    def __init__(self, calls: Sequence[Call]) -> None:
        nodes: dict[Call, Node] = {}
        for call in calls:
            inputs = [nodes[value.call] for value in call.inputs]
            node = nodes[call] = Node(call, call.kind, call.order, inputs, factors_of(call))
            for earlier in dict.fromkeys(inputs):
                earlier.users.append(node)
        self.nodes = list(nodes.values())
        self.weights: dict[int, Weight] = {}
        """By the `id` of the parameter."""
        data = _model_inputs(self.nodes)
        for node in self.nodes:
            node.activations = [earlier for earlier in node.inputs if earlier.made_of is None]
            if (param := node.call.parameter) is not None and len(node.call.shapes[0]) > 1:
                node.made_of = [self.weights.setdefault(id(param), Weight(param, node))]
            elif node.kind != "unseen" and (node.inputs or node not in data):
                _mark(node, node in data)
            node.depth = max((earlier.depth + bool(earlier.matrices) for earlier in node.inputs), default=0)
        for node in reversed(self.nodes):
            node.before_matrix = any(user.matrices or user.before_matrix for user in node.users)
        for weight in self.weights.values():  # A pass for the targets shows less than the one that is trained.
            weight.products = [node for node in weight.products if node.call.has_gradient] or weight.products
        self.last_unseen = max((node.order for node in self.nodes if node.kind == "unseen"), default=-1)


def _model_inputs(nodes: Sequence[Node]) -> set[Node]:
    """The data that the first matrices multiply. All other data, such as masks and rotary angles, are constants."""
    has_parameter, has_weight, has_data, multiplied = (set[Node]() for _ in range(4))
    operands: list[Node] = []
    for node in nodes:
        if node.call.parameter is not None:
            has_parameter.add(node)
            has_weight.update([node] * (len(node.call.shapes[0]) > 1))
        elif not node.inputs:
            has_data.add(node)
        for marked in (has_parameter, has_weight, has_data, multiplied):
            if not marked.isdisjoint(node.inputs):
                marked.add(node)
        factors = [node.input(value) for value in node.factor_values]
        if weights := [factor for factor in factors if factor in has_weight and factor not in multiplied]:
            multiplied.add(node)
            weight = min(reversed(weights), key=has_data.__contains__)
            operands += [factor for factor in factors if factor is not weight]
    stem = reach(operands, lambda node: () if node in multiplied else node.inputs)
    return {node for node in stem if node not in has_parameter}


def _mark(node: Node, is_data: bool) -> None:
    weights = list(dict.fromkeys(weight for earlier in node.inputs for weight in earlier.made_of or ()))
    factors = [factor for value in node.factor_values if (factor := node.input(value)).made_of]
    if factors:
        for weight in factors[-1].made_of or ():
            weight.products.append(node)
            node.matrices += [weight] * _mixes_channels(weight, node)
        for weight in (weight for factor in factors[:-1] for weight in factor.made_of or ()):
            weight.untold = "it is multiplied by another parameter"
    elif weights and (node.call.is_foreign or node.activations) and not _is_elementwise(node):
        node.matrices = weights
        for weight in weights:
            weight.untold = f"it goes into {node.kind}, which shows nothing of its use"
    elif weights and node.activations and (product := _product_of_altered_weight(node)):
        node.matrices, product.matrices = weights, product.matrices + weights
        for weight in weights:
            weight.untold = "it is rescaled or added to before its product, as by spectral norm"
    elif node.activations or is_data:
        for weight in weights:
            weight.meets_elements = True
    elif weights and _looks_rows_up(node) and all(weight.param.ndim == 2 for weight in weights):
        for weight in weights:
            weight.looked_up = True
    else:
        node.made_of = weights


def _looks_rows_up(node: Node) -> bool:
    """A weight whose rows or columns are only put in another order is still that weight."""
    return node.is_lookup and ("embedding" in node.kind or node.call.shapes[0] != node.call.inputs[0].shape)


def _is_elementwise(node: Node) -> bool:
    return node.kind in _JOINS or bool(node.factors or ELEMENTWISE.fullmatch(node.kind))


def _mixes_channels(weight: Weight, product: Node) -> bool:
    """Not so for a depthwise convolution, or for a frozen vector that only takes a weighted sum."""
    shape = weight.node.call.shapes[0]
    if is_convolution(product.kind) and any(axis is not None for axis in product.factors[0].axes):
        return False
    return not (weight.param.stop_gradient and sum(length > 1 for length in shape) < 2)


def _product_of_altered_weight(node: Node) -> Node | None:
    """Spectral norm, modulation and merged LoRA change a weight, and then multiply activations by it."""
    other = node.activations[0]
    while len(other.activations) == 1 and other.kind in _PASSES_A_WEIGHT:
        other = other.activations[0]
    is_merged = other.matrices and not other.activations
    if node.kind not in ("multiply", "divide") and not (node.kind == "add" and is_merged):
        return None
    for user in reach(node.users, lambda later: later.users if later.kind in _PASSES_A_WEIGHT else ()):
        if user.factors and not any(_is_of_parameters(user.input(value)) for value in user.factor_values):
            return user
    return None


def _is_of_parameters(node: Node) -> bool:
    """For a node that is not marked yet: whether it is a parameter, or a view of one."""
    while len(node.inputs) == 1:
        node = node.inputs[0]
    return node.kind == "parameter"


def sources(node: Node) -> list[Node]:
    """The nearest products, tables and data that an activation is made from."""
    found = reach([node], lambda earlier: () if earlier.matrices else earlier.activations)
    return [source for source in found if source.matrices or not source.activations]


def comes_before(earlier: Iterable[Node], node: Node) -> bool:
    wanted = {other for other in earlier if other.order < node.order}
    first = min((other.order for other in wanted), default=node.order)
    found = reach([node], lambda later: (other for other in later.activations if other.order >= first))
    return any(other in wanted for other in found)


def _is_bypassed(product: Node, streams: Sequence[Node]) -> bool:
    """Whether one of `streams` carries something that `product` was computed from, through no further matrix."""
    ancestors, carried = set(product.activations), set(streams)
    waiting = [(-node.order, node) for node in ancestors | carried]
    heapq.heapify(waiting)
    open_streams = len(carried)
    for _ in range(_LONGEST_SEARCH):
        if not open_streams:
            return False
        _, node = heapq.heappop(waiting)
        if node in carried and node in ancestors:
            return True
        is_carried = node in carried
        open_streams -= is_carried
        if is_carried and (node.matrices or _ENDS_A_STREAM.fullmatch(node.kind)):
            continue
        for earlier in node.activations:
            if earlier not in carried and earlier not in ancestors:
                heapq.heappush(waiting, (-earlier.order, earlier))
            open_streams += is_carried and earlier not in carried
            (carried if is_carried else ancestors).add(earlier)
    return product.before_matrix


@dataclass
class Flow:
    """Where a weight's output goes, up to the next matrices and the residual stream."""

    nodes: list[Node]
    """In order, from the weight's own products on."""
    next_matrices: list[Node]
    residual_sums: list[Node]

    @classmethod
    def of(cls, weight: Weight) -> Flow:
        flow = cls([], [], [])
        merges: dict[Node, int] = {}
        origins: dict[Node, Node] = {}
        queued = set(weight.products)
        waiting = [(node.order, node) for node in weight.products]
        while waiting:
            _, node = heapq.heappop(waiting)
            own = [earlier for earlier in node.activations if earlier in merges]
            others = [earlier for earlier in node.activations if earlier not in merges]
            is_product = weight in node.matrices or not own
            if node.matrices and own:
                flow.next_matrices.append(node)
            if node.matrices and not is_product:
                continue
            is_sum = bool(others) and node.kind in _SUMS
            is_merge = is_sum or (bool(others) and bool(_MERGES.fullmatch(node.kind)))
            count = 0 if is_product else min(merges[earlier] for earlier in own) + is_merge
            origin = node if is_product else origins[own[0]]
            if (count > _MOST_MERGES and node.before_matrix) or (is_sum and _is_bypassed(origin, others)):
                flow.residual_sums.append(node)
                continue
            merges[node], origins[node] = count, origin
            flow.nodes.append(node)
            for user in set(node.users) - queued:
                queued.add(user)
                heapq.heappush(waiting, (user.order, user))
        return flow
