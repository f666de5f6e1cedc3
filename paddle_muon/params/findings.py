"""What a forward pass has shown of a weight, and how that changes what its name says."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .discovery import Discovered
from .forms import Split, WeightFormat, cut_side
from .infos import Blocks, HeadsInfo, LayoutInfo, MLAInfo, MuonParamInfo, QKVInfo
from .patterns import as_param_info

SEEN = "seen in the forward pass"


@dataclass(frozen=True)
class Finding:
    value: MuonParamInfo | LayoutInfo | None = None
    """The declaration that says it, with this rank's counts. None if it adds nothing to the name."""
    what: str = ""
    is_plain: bool = False
    """Whether all its columns were seen to play one part."""


def with_finding(found: Discovered, finding: Finding, shape: list[int], split: Split | None) -> Discovered:
    if found.is_registered:
        return found
    if finding.value is None:
        if finding.is_plain and (found.looks_fused or found.problem or _cuts_columns(found.info)):
            return Discovered(True, f"not fused, {SEEN}", found.form)
        return found
    info = as_param_info(finding.value)
    if not info.use_muon:
        return replace(found, use_muon=False, reason=f"{finding.what}, {SEEN}") if found.use_muon else found
    form = WeightFormat("in_out", info.num_experts) if info.num_experts else found.form
    layout = info.layout
    if layout and split and _is_shared(layout, shape, form, split):
        layout = _over_ranks(layout, split.degree)
    return Discovered(True, f"{finding.what or _describe(layout)}, {SEEN}", form, layout)


def _cuts_columns(info: LayoutInfo | None) -> bool:
    return info is not None and not isinstance(info, (HeadsInfo, MLAInfo))


def _describe(layout: LayoutInfo | None) -> str:
    words = {"QKVInfo": "fused attention", "FFNInfo": "gate and up", "MLAInfo": "MLA", "HeadsInfo": "attention heads"}
    return words.get(type(layout).__name__, "fused")


def _is_shared(layout: LayoutInfo, shape: list[int], form: WeightFormat, split: Split) -> bool:
    outputs = 0 if form.kind == "out_in" else len(shape) - 1
    return (cut_side(layout, shape, form) == "cols") == (split.axis == outputs)


def _over_ranks(layout: LayoutInfo, degree: int) -> LayoutInfo:
    """A declaration counts over all tensor-parallel ranks."""
    if isinstance(layout, Blocks):
        if layout.repeats:
            return replace(layout, repeats=layout.repeats * degree)
        return replace(layout, sizes=[size * degree for size in layout.sizes])
    if isinstance(layout, QKVInfo):
        # With one key-value head a rank the two orders look alike. Grouped leaves each rank's columns together.
        order = "grouped" if layout.kv_head_num == 1 else layout.order
        heads = {"head_num": layout.head_num * degree, "kv_head_num": (layout.kv_head_num or 1) * degree}
        return replace(layout, order=order, num_key_value_groups=None, **heads)  # type: ignore[arg-type]
    if isinstance(layout, MLAInfo) and layout.param_name == "kv_a_proj":
        return replace(layout, head_split_sizes=[size * degree for size in layout.head_split_sizes or ()])
    return replace(layout, head_num=layout.head_num * degree) if isinstance(layout, (HeadsInfo, MLAInfo)) else layout
