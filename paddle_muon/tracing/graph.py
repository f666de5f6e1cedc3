"""The autograd graph of one forward pass, with its weights' products marked.

Paddle's nodes tell only an operator's name and where its inputs came from. Its operands are found among the tensors
that were saved for the backward pass, and all the rest by sending gradients back from those.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from .._paddle import memory

PRODUCT = re.compile(r"Matmul|Bmm|Mv$|Einsum|Addmm|Baddbmm|^Linear|Gemm|Conv")
ELEMENTWISE = re.compile(
    r"(Add|AddN|Subtract|Multiply|Divide|Maximum|Minimum|Where|Concat|Stack|Lerp|Prelu|\w*Norm|\w*Pow|SetValue\w*"
    r"|Scatter\w*|Index(Put|Add|ElementwisePut\w*))$"
)
LOOKUP = re.compile(r"Embedding|Gather|IndexSelect|IndexElementwiseGet|TakeAlongAxis|IndexSample|Lookup")
_PASSES_A_WEIGHT = re.compile(r"(Reshape|Transpose|Flatten|Squeeze|Unsqueeze|Expand|Tile|Cast|Scale|Sum|Multiply)$")
_REDUCTION = re.compile(
    r"(Mean\w*|Sum|Max|Min|PNorm|FrobeniusNorm|SquaredL2Norm|Logsumexp|\w*(Loss|Entropy|Softmax)\w*)$"
)


@dataclass(eq=False)
class Weight:
    """A parameter of two or more dimensions."""

    param: Tensor
    copy: Tensor
    """What stood in for it."""
    mixes_channels: bool
    """Not so for a depthwise convolution, or for a frozen vector that only takes a weighted sum."""
    products: list[Node] = field(default_factory=list)
    looked_up: bool = False
    meets_elements: bool = False
    """Whether it meets activations element by element."""
    untold: str | None = None
    """Why the graph does not show its use."""
    escaped: bool = False
    """Whether the pass used the parameter itself, which the model holds outside its layers too."""


@dataclass(eq=False)
class Node:
    kind: str
    address: int
    inputs: list[Node | None] = field(default_factory=list)
    """None stands for an operand that needs no gradient."""
    users: list[Node] = field(default_factory=list)
    order: int = -1
    """Inputs come before their users."""
    is_parameter: bool = False
    made_of: list[Weight] | None = None
    """If it is computed from parameters alone, the weights among them. Otherwise it is an activation."""
    matrices: list[Weight] = field(default_factory=list)
    """The weights that it multiplies by, or may."""

    @property
    def activations(self) -> list[Node]:
        return [each for each in self.inputs if each and each.made_of is None]


def reach(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    seen = set(waiting := list(dict.fromkeys(start)))
    while waiting:
        yield (node := waiting.pop())
        new = [each for each in dict.fromkeys(step(node)) if each not in seen]
        seen.update(new)
        waiting += new


def address_of(tensor: Tensor) -> int | None:
    return None if tensor.stop_gradient or tensor.grad_fn is None else tensor.grad_fn.node_ptr()


class Graph:
    def __init__(
        self, outputs: Sequence[Tensor], calls: Sequence[Sequence[Tensor]], leaves: Mapping[int | None, list[Weight]]
    ) -> None:
        """`leaves` has the address of every parameter's node, with its `Weight` if it has one."""
        self.nodes: list[Node] = []
        self._read([each.grad_fn for each in outputs])
        for node in self.nodes:
            node.made_of, node.is_parameter = leaves.get(node.address), node.address in leaves
        for node in self.nodes:
            if any(node.inputs):
                _mark(node)
        self._saved: dict[int | None, list[tuple[Sequence[Tensor], int]]] = {}
        for call in calls:
            tracked = [tensor for tensor in call if address_of(tensor)]
            for position, tensor in enumerate(tracked):
                self._saved.setdefault(address_of(tensor), []).append((tracked, position))

    def _read(self, roots: Sequence[Any]) -> None:
        found: dict[int, Node] = {}
        waiting = [(each, False) for each in roots]
        while waiting:
            function, inputs_read = waiting.pop()
            if inputs_read:
                node = found[function.node_ptr()]
                node.inputs = [each and found[each.node_ptr()] for each in function.next_functions]
                for each in filter(None, node.inputs):
                    each.users.append(node)
                node.order = len(self.nodes)
                self.nodes.append(node)
            elif function.node_ptr() not in found:
                found[function.node_ptr()] = Node(re.sub(r"GradNode(Final)?", "", function.name()), function.node_ptr())
                waiting += [(function, True), *((each, False) for each in function.next_functions if each)]

    def operands(self, node: Node, count: int | None = None) -> list[Tensor] | None:
        """The first `count` that need a gradient. None if they were not saved, or look like another call's."""
        wanted = [each.address for each in node.inputs if each][:count]
        windows = (call[at : at + len(wanted)] for call, at in self._saved.get(wanted[0], ()) if at % len(wanted) == 0)
        fitting = [list(each) for each in windows if list(map(address_of, each)) == wanted]
        if len(fitting) > 1 and len(node.inputs) == 2 and node.inputs[1] and node.inputs[1].inputs == node.inputs[:1]:
            del fitting[0]  # In up * silu(gate), where one split gives both, silu has saved such a pair before.
        same = all(memory.is_same_tensor(a, b) for each in fitting for a, b in zip(each, fitting[0]))
        return fitting[0] if fitting and same else None

    def result(self, node: Node) -> Tensor | None:
        """Not one that it saved beside its own inputs: a gradient sent to a norm's mean would crash Paddle."""
        inputs = {each.address for each in node.inputs if each}
        saved = self._saved.get(node.address, ())
        return next((call[at] for call, at in saved if inputs.isdisjoint(map(address_of, call))), None)


def _mark(node: Node) -> None:
    constant = [each for each in node.inputs if each and each.made_of is not None]
    weights = [weight for each in constant for weight in each.made_of or ()]
    if PRODUCT.search(node.kind):
        factors = [
            each
            for each in constant
            if each.made_of and not ("mm" in node.kind and each is node.inputs[0] and len(node.inputs) > 2)
        ]
        for weight in factors[-1].made_of or () if factors else ():
            weight.products.append(node)
            node.matrices += [weight] * weight.mixes_channels
        for weight in (weight for each in factors[:-1] for weight in each.made_of or ()):
            weight.untold = "it is multiplied by another parameter"
    elif node.activations and not ELEMENTWISE.match(node.kind):
        node.matrices = weights
        for weight in weights:
            weight.untold = f"it goes into {node.kind}, which shows nothing of its use"
    elif weights and node.activations and (product := _product_of_altered_weight(node)):
        node.matrices, product.matrices = weights, product.matrices + weights
        for weight in weights:
            weight.untold = "it is rescaled or added to before its product, as by spectral norm"
    elif node.activations:
        for weight in weights:
            weight.meets_elements = True
    elif LOOKUP.search(node.kind) and all(weight.param.ndim == 2 for weight in weights):
        for weight in weights:
            weight.looked_up = True
    elif "PyLayer" in node.kind and weights and not all(node.inputs):
        node.matrices = weights
        for weight in weights:
            weight.untold = f"it goes into {node.kind}, which shows nothing of its use"
    else:
        node.made_of = list(dict.fromkeys(weights))


def _product_of_altered_weight(node: Node) -> Node | None:
    """Spectral norm, modulation and merged LoRA change a weight, and then multiply activations by it."""
    is_merged = all(
        each.matrices and all(each.inputs) and not each.activations for each in sources(node.activations[0])
    )
    if node.kind not in ("Multiply", "Divide") and not (node.kind == "Add" and is_merged):
        return None
    for each in reach(node.users, lambda n: n.users if _PASSES_A_WEIGHT.match(n.kind) else ()):
        if PRODUCT.search(each.kind) and not any(map(_is_of_parameters, each.inputs[:2])):
            return each
    return None


def _is_of_parameters(node: Node | None) -> bool:
    """For a node that is not marked yet: whether it is a parameter, or a view of one."""
    while node and len(node.inputs) == 1 and node.inputs[0]:
        node = node.inputs[0]
    return bool(node and node.is_parameter)


def sources(node: Node, *, reduced_too: bool = True) -> list[Node]:
    """The nearest products, tables and data that an activation is made from."""

    def passes(each: Node) -> bool:
        return not each.matrices and (reduced_too or not _REDUCTION.match(each.kind))

    found = reach([node], lambda each: each.activations if passes(each) else ())
    return [each for each in found if each.matrices or not each.activations]


def comes_before(earlier: Iterable[Node], node: Node) -> bool:
    wanted = {each for each in earlier if each.order < node.order}
    first = min((each.order for each in wanted), default=node.order)
    return any(each in wanted for each in reach([node], lambda n: (e for e in n.activations if e.order >= first)))


@dataclass
class Flow:
    """Where a weight's output goes, up to the next matrices and the residual stream."""

    nodes: list[Node]
    """In order, from the weight's own products on."""
    next_matrices: list[Node]
    joins_residual: bool

    @classmethod
    def of(cls, weight: Weight) -> Flow:
        inside, ends, joins = set(weight.products), [], False
        waiting = {user for product in weight.products for user in product.users} - inside
        while waiting:
            waiting.remove(node := min(waiting, key=lambda each: each.order))
            others = [each for each in node.activations if each not in inside] if node.kind in ("Add", "AddN") else []
            carried = (source for each in others for source in sources(each, reduced_too=False))
            if node.matrices:
                ends.append(node)
            elif others and comes_before(carried, min(weight.products, key=lambda each: each.order)):
                joins = True
            else:
                inside.add(node)
                waiting.update(user for user in node.users if user not in inside)
        return cls(sorted(inside, key=lambda each: each.order), ends, joins)
