"""Gives each parameter its route: a rule and a layout, from the user's word first and discovery second."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet

from ..device import common_device
from ..layout import Callback, Layout, Stack
from ..options import Options
from .discovery import Discovery, Finding, unwrap
from .forms import Form, Split, build_layout
from .groups import Group
from .infos import CallbackInfo, FFNInfo, LayoutInfo, MuonParamInfo
from .patterns import Declared, Matcher, as_param_info

Rule = Literal["muon", "adamw"]


@dataclass(frozen=True)
class Route:
    rule: Rule
    form: Form
    info: LayoutInfo | None
    mode: str
    reason: str
    hyperball: bool = False
    rule_declared: bool = False
    layout_declared: bool = False


@dataclass(eq=False)
class Entry:
    """A parameter and all that the optimizer knows about it."""

    index: int
    param: Tensor
    key: str
    """Its name in a state dict: the structured name, else its position."""
    name: str
    """Its name in messages: the structured name, else `param.name`."""
    group: Group
    route: Route
    layout: Layout
    """For AdamW, each element is a unit."""
    split: Split | None
    bias: Tensor | None = None
    """The bias of the layer whose weight this is."""
    pipeline_copy: Literal["first", "later", None] = None
    """Which copy this is of a weight that several pipeline stages hold."""

    @property
    def is_muon(self) -> bool:
        return self.route.rule == "muon"

    @property
    def in_model(self) -> bool:
        """Whether `model=` holds it, so that its layer is known."""
        return self.key == self.name

    @property
    def size(self) -> int:
        return self.layout.units * self.layout.unit_size


def make_entries(
    groups: Sequence[Group],
    model: nn.Layer | None,
    exclude_patterns: Iterable[str] | None,
    info_map: Mapping[str, Any] | None,
    options: Options,
) -> list[Entry]:
    discovery = Discovery(model)
    members = [(param, group) for group in groups for param in group["params"]]
    if model is not None and not any(discovery.sites(param) for param, _ in members):
        raise ValueError("None of parameters belongs to model. Pass the model that holds them, or leave one out.")
    matcher = Matcher([param for param, _ in members], discovery)
    excluded, declared = matcher.excluded(exclude_patterns), matcher.declared(info_map)
    copies = _pipeline_copies(model)
    entries: dict[int, Entry] = {}
    for index, (param, group) in enumerate(members):
        sites = discovery.sites(param)
        name = sites[0].name if sites else param.name
        if id(param) in entries:
            raise ValueError(f"{name} is listed twice in parameters. List each parameter once, tied ones too.")
        _require_usable(name, param)
        route = _route(discovery.find(param), declared.get(index), excluded.get(index), group, options)
        if route.rule == "muon" and len(param.shape) < 2:
            raise ValueError(
                f"{name}, of shape {list(param.shape)}, is not a matrix, yet takes Muon: {route.reason}. "
                "Narrow the pattern or the group, so that AdamW gets it."
            )
        layout, split = lay_out(name, param, route)
        if index in declared:
            _require_intermediate_size(name, as_param_info(declared[index][1]), param, split)
        bias = sites[0].layers[-1]._parameters.get("bias") if sites and sites[0].path[-1] == "weight" else None
        key = name if sites else f"param_{index}"
        marked = getattr(param, "is_firstly_shared", None)
        copy: Any = copies.get(id(param)) or (None if marked is None else "first" if marked else "later")
        entries[id(param)] = Entry(index, param, key, name, group, route, layout, split, bias, copy)
    share_segments_with_biases(list(entries.values()))
    return list(entries.values())


def share_segments_with_biases(entries: Sequence[Entry]) -> None:
    """Tensor parallelism deals out a fused layer's bias as it deals out the weight's columns."""
    by_param = {id(entry.param): entry for entry in entries}
    for entry in entries:
        bias = by_param.get(id(entry.bias))
        if bias and bias.split and entry.split and sum(bias.split.segments) == sum(entry.split.segments):
            bias.split = replace(bias.split, segments=entry.split.segments)


def _require_usable(name: str, param: Tensor) -> None:
    if getattr(getattr(param, "regularizer", None), "_coeff", 0):
        raise ValueError(
            f"{name} has a regularizer, which Muon does not apply. Remove it, and set weight_decay in a "
            "parameter group instead."
        )
    if param.is_dist():
        raise ValueError(f"{name} is an auto-parallel tensor, which Muon does not support. Use fleet's layers.")


def _require_intermediate_size(name: str, info: MuonParamInfo, param: Tensor, split: Split | None) -> None:
    columns = param.shape[-1] * (split.degree if split and split.axis == len(param.shape) - 1 else 1)
    if info.intermediate_size and 2 * info.intermediate_size != columns:
        raise ValueError(
            f"{name} has {columns} columns, not twice intermediate_size={info.intermediate_size}. "
            "Use layout=FFNInfo(), which takes the size from the shape."
        )


def _route(found: Finding, declared: Declared | None, excluded: str | None, group: Group, options: Options) -> Route:
    key, value = declared or ("", None)
    info = as_param_info(value) if value is not None else MuonParamInfo()
    use_muon, reason = found.use_muon, found.reason
    if isinstance(value, MuonParamInfo):
        use_muon, reason = value.use_muon, f"declared by {key!r}"
    elif "use_muon" in group and not (group["use_muon"] and value):
        use_muon, reason = group["use_muon"], f"its group has use_muon={group['use_muon']}"
    elif excluded is not None and "use_muon" not in group:
        use_muon, reason = False, f"excluded by {excluded!r}"
    elif value is not None:
        use_muon, reason = True, f"declared by {key!r}"
    if found.problem and use_muon and info.layout is None:
        raise ValueError(found.problem)
    layout = info.layout or found.info
    if isinstance(layout, FFNInfo):
        mode = "qkv_sep" if options.ffn_split else "full"
    elif layout and any(field.name == "mode" for field in dataclasses.fields(layout)):  # type: ignore[arg-type]
        mode = layout.mode or options.qkv_mode
        layout = replace(layout, mode=mode)  # type: ignore[type-var]
    else:
        mode = "qkv_sep"
    return Route(
        "muon" if use_muon else "adamw",
        Form("in_out", info.num_experts) if info.num_experts else found.form,
        layout,
        mode,
        reason,
        info.use_hyperball,
        rule_declared=value is not None or excluded is not None or "use_muon" in group,
        layout_declared=info.layout is not None or info.num_experts is not None,
    )


def lay_out(name: str, param: Tensor, route: Route) -> tuple[Layout, Split | None]:
    shape, split = list(param.shape), tensor_split(name, param)
    size, degree = math.prod(shape), split.degree if split else 1
    elements = Layout((Stack(0, (), (), ()),), size, degree)
    if isinstance(route.info, CallbackInfo):
        return (_callback_layout(name, param, route.info, split) if route.rule == "muon" else elements), split
    if route.rule == "adamw":
        # AdamW ignores the layout, but a checkpoint needs it to put tensor-parallel shards in order.
        if split and route.info and len(shape) > 1:
            _, split = build_layout(name, shape, route.form, route.info, route.mode, split)
        return elements, split
    return build_layout(name, shape, route.form, route.info, route.mode, split)


def tensor_split(name: str, param: Tensor) -> Split | None:
    hcg = getattr(fleet.fleet, "_hcg", None)
    degree = hcg.get_model_parallel_world_size() if hcg and getattr(param, "is_distributed", False) else 1
    if degree == 1:
        return None
    if not hasattr(param, "split_axis"):
        raise ValueError(
            f"{name} is marked is_distributed under tensor parallelism, but has no split_axis. Set "
            "param.split_axis to the axis that the ranks share, or to None if each has a tensor of its own."
        )
    if param.split_axis is None:
        return None
    axis = param.split_axis % len(param.shape)
    return Split(axis, degree, (param.shape[axis],))


def _callback_layout(name: str, param: Tensor, info: CallbackInfo, split: Split | None) -> Layout:
    """Runs the callback once, so that a faulty one is refused now and its blocks can be shown and costed."""
    shape = list(param.shape)
    if split or len(shape) < 2:
        what = "is split by tensor parallelism" if split else "is not a matrix"
        raise ValueError(f"{name} {what}, so it cannot take a split_concat_func. Declare a layout, or exclude it.")
    blocks: list[tuple[int, int]] = []

    def record(x: Tensor) -> Tensor:
        blocks.extend([(x.shape[-2], x.shape[-1])] * math.prod(x.shape[:-2]))
        return x

    try:
        with common_device({name: param}).plain_arithmetic():
            result = list(info.function(paddle.zeros(shape, "float32"), record).shape)
    except Exception as error:
        raise ValueError(f"split_concat_func failed on {name}, of shape {shape}: {error}") from error
    if result != shape:
        raise ValueError(f"split_concat_func turns {name}, of shape {shape}, into {result}. Join every slice.")
    whole = Stack(0, (), ((math.prod(shape[:-1]), shape[-1]),), ((shape[-1], 1),))
    return Layout((whole,), callback=Callback(info.function, tuple(shape), tuple(blocks)))


def _pipeline_copies(model: nn.Layer | None) -> dict[int, Any]:
    """Paddle 3.3 no longer sets `is_firstly_shared`, so ask the pipeline itself."""
    copies = {}
    for shared in getattr(unwrap(model), "shared_comm", {}).values():
        attributes = shared["weight_attr"]
        first = paddle.distributed.get_rank() == min(shared["ranks"])
        for attribute in [attributes] if isinstance(attributes, str) else attributes:
            copies[id(getattr(shared["layer"], attribute))] = "first" if first else "later"
    return copies
