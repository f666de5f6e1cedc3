"""Finds attention in a graph: two products with a softmax between them, or one fused kernel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from .graph import PRODUCT, Graph, Node, Weight, reach, sources

KERNEL = re.compile(r"Attn|Attention")


def reached(source: Tensor, mask: np.ndarray | None, weights: Sequence[Weight]) -> list[np.ndarray]:
    """For each weight, the elements that the masked elements of `source` depend on.

    The gradient that is sent back is NaN, which passes through zero weights, zero inputs and dropout too.
    """
    marks = np.where(np.ones(source.shape, bool) if mask is None else mask, np.float32("nan"), np.float32(0))
    probe = paddle.to_tensor(marks, place=source.place).astype(source.dtype)
    grads = paddle.grad([source], [each.copy for each in weights], [probe], retain_graph=True, allow_unused=True)
    return [np.zeros(each.copy.shape, bool) if grad is None else _marked(grad) for each, grad in zip(weights, grads)]


def _marked(grad: Tensor) -> np.ndarray:
    return grad.astype("float32").numpy() != 0


def first_element(tensor: Tensor) -> np.ndarray:
    mask = np.zeros(tensor.shape, bool)
    mask.flat[:1] = True
    return mask


def feeding(node: Node) -> list[Weight]:
    """The nearest weights that an activation comes from."""
    found = sorted(sources(node), key=lambda each: each.order)
    return list(dict.fromkeys(weight for each in found for weight in each.matrices if weight.products))


def is_product_of_activations(node: Node) -> bool:
    return bool(PRODUCT.search(node.kind)) and len(node.activations) > 1 and not node.matrices


@dataclass(eq=False)
class Attention:
    nodes: tuple[Node, ...]
    """Those that take Q, K and V."""
    operands: dict[str, Tensor]
    producers: dict[str, Node]
    first_head: dict[str, np.ndarray]
    """Masks of the Q and K that one query of one head reads."""


def find_attention(graph: Graph) -> list[Attention]:
    found = (
        _around_softmax(graph, node) if "Softmax" in node.kind else _in_kernel(graph, node)
        for node in graph.nodes
        if "Softmax" in node.kind or (KERNEL.search(node.kind) and len(node.activations) > 2 and not node.matrices)
    )
    return [each for each in found if each]


def _in_kernel(graph: Graph, node: Node) -> Attention | None:
    """Paddle's kernels take Q, K and V first, each as [..., heads, width]."""
    operands = graph.operands(node, 3)
    if operands is None or any(each.ndim < 3 for each in operands) or operands[0].shape[-1] != operands[1].shape[-1]:
        return None
    masks = {role: np.zeros(each.shape, bool) for role, each in zip("qk", operands)}
    for mask in masks.values():
        mask[(0,) * (mask.ndim - 1)] = True
    return Attention((node,), dict(zip("qkv", operands)), dict(zip("qkv", node.activations)), masks)


def _around_softmax(graph: Graph, softmax: Node) -> Attention | None:
    def passes(node: Node) -> bool:
        return node is softmax or not (node.matrices or is_product_of_activations(node) or "Softmax" in node.kind)

    before = set(reach([softmax], lambda node: node.activations if passes(node) else ()))
    after = set(reach([softmax], lambda node: node.users if passes(node) else ()))
    # Relative positions add products of their own to the scores, with a table.
    scores = [n for n in before if is_product_of_activations(n) and all(map(feeding, n.activations))]
    mixing = [n for n in after if is_product_of_activations(n)]
    if len(scores) != 1 or len(mixing) != 1:
        return None
    pair, mixed, weights = graph.operands(scores[0]), graph.operands(mixing[0]), graph.result(softmax)
    values = [number for number, each in enumerate(mixing[0].activations) if each not in after]
    if pair is None or mixed is None or weights is None or (len(pair), len(mixed), len(values)) != (2, 2, 1):
        return None
    # Through hooks, since `paddle.grad` fails for a tensor that is one of several results of an operator.
    masks = [np.zeros(each.shape, bool) for each in pair]
    hooks = [each.register_hook(lambda grad, to=mask: np.copyto(to, _marked(grad))) for each, mask in zip(pair, masks)]
    reached(weights, first_element(weights), list({w: 0 for each in scores[0].activations for w in feeding(each)}))
    for hook in hooks:
        hook.remove()
    roles = "kq" if masks[0].sum() > masks[1].sum() else "qk"  # A row of scores reads one query, and all the keys.
    return Attention(
        (scores[0], mixing[0]),
        dict(zip(roles, pair), v=mixed[values[0]]),
        dict(zip(roles, scores[0].activations), v=mixing[0].activations[values[0]]),
        dict(zip(roles, masks)),
    )
