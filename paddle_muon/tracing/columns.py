"""Tells the part that each of a weight's columns plays, from the operands that it reaches."""

from __future__ import annotations

import functools

import numpy as np

from ..params.discovery import Discovery
from ..params.infos import LayoutInfo, MLAInfo
from . import fitting
from .attention import KERNEL, Attention, feeding, find_attention
from .fitting import Heads, UntoldError
from .graph import Flow, Graph, Node, Weight
from .lineage import Lineage, Use

_MOST_PARTS = 8  # More are heads or experts that a loop takes one by one.


class Columns:
    def __init__(self, graph: Graph, discovery: Discovery) -> None:
        self._discovery = discovery
        self._attention = {node: attention for attention in find_attention(graph) for node in attention.nodes}
        # A weight needs those of its own layer, and no others.
        self.flow = functools.lru_cache(32)(Flow.of)
        self.lineage = functools.lru_cache(32)(self._follow)
        self._heads = functools.cache(self._count_heads)

    def _follow(self, weight: Weight) -> Lineage:
        return Lineage(weight, self.flow(weight), self._attention)

    def attention_fed_by(self, flow: Flow) -> list[Attention]:
        return list(dict.fromkeys(self._attention[node] for node in flow.nodes if node in self._attention))

    def is_plain(self, weight: Weight) -> bool:
        """Whether the pass shows that all its columns go everywhere together."""
        uses = self.lineage(weight).uses
        together = all(use.columns.all() and use.kind != "lost" for use in uses)
        return bool(uses) and together and not self.attention_fed_by(self.flow(weight))

    def layout(self, weight: Weight) -> LayoutInfo | None:
        """None if all its columns play one part. Raises `UntoldError` if that cannot be told."""
        flow, lineage = self.flow(weight), self.lineage(weight)
        labels, attentions = np.full(lineage.count, "", object), []
        for attention in self.attention_fed_by(flow):
            if any(roles := self._roles(weight, attention)):
                labels = np.where(labels == "", roles, labels)
                attentions.append(attention)
        rest = labels == ""
        uses = [use for use in lineage.uses if (use.columns & rest).any()]
        meetings = [use.columns for use in uses if use.kind in ("gate", "product")]
        is_fused = attentions or not all(columns.all() for columns in meetings)
        unexplained = rest & ~np.any(meetings, 0)
        for use in uses:
            may_split = is_fused or (_is_opaque(use.node) and not flow.residual_sums)
            if use.kind == "lost" and may_split and (use.columns & unexplained).any():
                raise UntoldError(f"its output goes through {use.node.kind}, which may split it")
        if not is_fused:
            return self._after_latent_attention(weight)
        labels[rest] = _by_use(uses, rest)
        heads = {self._heads(attention) for attention in attentions}
        is_out_in = self._discovery.find(weight.param).form.kind == "out_in"
        usual = lineage.axis == (0 if is_out_in else weight.param.ndim - 1)
        known = heads.pop() if len(heads) == 1 and usual else None
        layout = fitting.fit(labels.tolist(), known, lineage.axis, weight.param.ndim)
        if isinstance(layout, MLAInfo) and layout.param_name == "q_b_proj":
            return self._latent_query(weight, attentions[0], layout)
        return layout

    def _roles(self, weight: Weight, attention: Attention) -> np.ndarray:
        """For each column, those of "q", "k" and "v" that it reaches."""
        lineage = self.lineage(weight)
        reached = sum(lineage.columns(attention.operands[role].value) << bit for bit, role in enumerate("qkv"))
        return np.array(["", "q", "k", "qk", "v", "qv", "kv", "qkv"], object)[reached]

    def _count_heads(self, attention: Attention) -> Heads | None:
        """None unless the first head reads consecutive columns, as many as it is wide."""
        query = attention.operands["q"]
        counts, width, rope = {}, query.value.shape[query.width_axis], 0
        for role in "qk":
            operand, spans = attention.operands[role], []
            for weight in feeding(operand.producer):
                every = self._roles(weight, attention) == role
                first = self.lineage(weight).columns(operand.value, operand.first_head) & every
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
        query, key = attention.operands["q"], attention.operands["k"]
        shared = [other for other in feeding(key.producer) if "v" not in self._roles(other, attention)]
        corner = (0,) * len(key.value.shape)
        rope_first = any(self.lineage(other).columns(key.value, corner).any() for other in shared)
        stays_first = self.lineage(weight).columns(query.value, (0,) * len(query.value.shape))[0]
        return MLAInfo("q_b_proj", layout.head_num, (rope, nope) if rope_first == stays_first else (nope, rope))

    def _after_latent_attention(self, weight: Weight) -> MLAInfo | None:
        node = weight.products[0]
        while node not in self._attention and len(node.activations) == 1 and not node.activations[0].matrices:
            node = node.activations[0]
        is_usual = weight.param.ndim == 2 and self.lineage(weight).axis == 1
        heads = self._heads(self._attention[node]) if node in self._attention else None
        return MLAInfo("o_proj", heads.queries) if heads and heads.rope and is_usual else None


def _by_use(uses: list[Use], among: np.ndarray) -> np.ndarray:
    """Labels those columns. Two have the same label only if every operand has both or neither."""
    parts = np.zeros(among.sum(), np.int64)
    gated = np.zeros(len(parts), bool)
    for use in uses:
        parts = np.unique(2 * parts + use.columns[among], return_inverse=True)[1]
        gated |= use.columns[among] & (use.kind == "gate")
    if parts.max(initial=0) >= _MOST_PARTS:
        raise UntoldError(f"its columns are used in {parts.max() + 1} ways, which may be heads or parts")
    names = [f"{kind} {part}" for kind in ("part", "gate") for part in range(_MOST_PARTS)]
    return np.array(names, object)[parts + _MOST_PARTS * gated]


def _is_opaque(node: Node) -> bool:
    return node.call.is_foreign or bool(KERNEL.search(node.kind))
