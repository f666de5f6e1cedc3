"""Describes each parameter: Muon or AdamW, and its layout. What the user declares wins over what is discovered."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import paddle
from paddle import Tensor, nn
from paddle.regularizer import L1Decay, L2Decay

from .._paddle import memory, optimizers, parallel, sublayers
from ..core import bounds
from ..core.device import common_device
from ..core.layout import BlockView, Callback, Layout
from ..core.options import Options
from .discovery import Discovered, Discovery
from .forms import Split, WeightFormat, build_layout
from .groups import Group, unlisted
from .infos import CallbackInfo, FFNInfo, LayoutInfo, MuonParamInfo
from .models import Models, unwrap
from .patterns import Declared, Matcher, as_param_info
from .storage import FlatSlice, OwnedCopy, elements_of, storage


@dataclass(frozen=True)
class RuleChoice:
    """Whether a parameter takes Muon or AdamW, how it is cut into blocks, and why."""

    rule: Literal["muon", "adamw"]
    form: WeightFormat
    info: LayoutInfo | None
    mode: str
    reason: str
    hyperball: bool = False
    rule_declared: bool = False
    layout_declared: bool = False
    looks_fused: bool = False
    """By its name, though nobody has said how to cut it."""
    sized: bool = False
    """Whether it takes Muon with `update_size="like_adamw"`."""

    def record(self) -> dict[str, Any]:
        """As state dicts and checkpoints keep it, so the declarations' class and field names must stay."""
        layout: dict[str, Any] | None = None
        if isinstance(self.info, CallbackInfo):
            layout = {"type": "split_concat_func"}
        elif self.info is not None:
            layout = {"type": type(self.info).__name__, **dataclasses.asdict(self.info)}  # type: ignore[call-overload]
        record = {"rule": self.rule, "form": dataclasses.asdict(self.form), "layout": layout, "mode": self.mode}
        return record | ({"update_size": "like_adamw"} if self.sized else {})


@dataclass(frozen=True, eq=False)
class ParamSpec:
    """A parameter and all that the optimizer knows about it. Another rule or layout makes a new one."""

    index: int
    param: Tensor
    name: str
    """Its name in messages: the structured name, else `param.name`."""
    shape: list[int]
    group: Group
    choice: RuleChoice
    layout: Layout
    """For AdamW, each element is a unit."""
    split: Split | None
    in_model: bool
    """Whether `model=` holds it, so that its layer is known."""
    bias: Tensor | None = None
    """The bias of the layer whose weight this is."""
    pipeline_copy: Literal["first", "later", None] = None
    """Which copy this is of a weight that several pipeline stages hold."""
    position: int = 0
    """Among the parameters that the user has listed."""
    problem: str | None = None
    """Why it cannot be trained. That is no error while it is frozen."""
    declared: Declared | None = None
    excluded: str | None = None
    """The pattern that sends it to AdamW."""
    flat_slice: FlatSlice | None = None
    """Under "p_g_os", all that this rank stores of it."""
    even_slice: FlatSlice | None = None
    """Under the even layout. The parameter itself is whole."""
    owned_copy: OwnedCopy = field(default_factory=OwnedCopy)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def is_muon(self) -> bool:
        return self.choice.rule == "muon"

    @functools.cached_property
    def state_slice(self) -> FlatSlice | None:
        """This rank's, if the matrices must be put together from the ranks' flat slices."""
        return (self.flat_slice or self.even_slice) if self.is_muon else None

    @property
    def unit_size(self) -> int:
        return self.state_slice.length if self.state_slice else self.layout.unit_size

    @property
    def storage(self) -> Tensor:
        if self.owned_copy.values is not None:
            return self.owned_copy.values
        return storage(self.param) if self.flat_slice else self.param

    def elements(self, start: int, stop: int) -> Tensor:
        """A flat view of some that this rank updates."""
        copy = self.owned_copy
        if copy.values is not None:
            return memory.span(copy.values, start - copy.start, stop - copy.start)
        return elements_of(self.param, start, stop)

    @property
    def need_clip(self) -> bool:
        return getattr(self.param, "need_clip", True)

    @property
    def regularizer(self) -> Any:
        """From `ParamAttr(regularizer=)`, unless it adds nothing."""
        regularizer = getattr(self.param, "regularizer", None)
        return regularizer if optimizers.coefficient(regularizer) else None

    def fit_gradient(self, grad: Tensor) -> Tensor:
        """The gradient in the parameter's shape. It may come flat, or sparse."""
        shape = [grad.get_selected_rows().height(), *grad.shape[1:]] if grad.is_selected_rows() else list(grad.shape)
        if shape not in (self.shape, [self.size], list(self.param.shape)) or math.prod(shape) != self.size:
            raise ValueError(
                f"The gradient of {self.name} has shape {shape}, but the optimizer was built for {self.shape}. "
                "Nothing was updated. Pair each parameter with its own gradient, and after a resize build a new Muon."
            )
        return grad if grad.is_selected_rows() else memory.shaped(memory.flat(grad), self.shape)


@dataclass(frozen=True)
class ParamSlice:
    """Units `first` to `last` of a parameter: a matrix, some experts or a flat slice; or AdamW elements."""

    spec: ParamSpec
    first: int
    last: int

    @functools.cached_property
    def units(self) -> int:
        return self.last - self.first

    @functools.cached_property
    def size(self) -> int:
        return self.units * self.spec.unit_size

    @property
    def is_whole(self) -> bool:
        spec = self.spec
        return self.units == spec.layout.units and not (spec.flat_slice or spec.state_slice or spec.owned_copy)

    @functools.cached_property
    def elements(self) -> tuple[int, int]:
        """Where it starts and stops in the flattened parameter."""
        return self.first * self.spec.unit_size, self.last * self.spec.unit_size

    @functools.cached_property
    def padding(self) -> int:
        """How far it reaches past the end of the parameter's memory."""
        return min(self.size, max(0, self.elements[1] - self.spec.size)) if self.spec.even_slice else 0

    def weight(self) -> Tensor:
        """A view. With `padding` it is a copy, and `put_back` must follow a change."""
        start, stop = self.elements
        if not self.padding:
            return self.spec.elements(start, stop)
        zeros = memory.moved(paddle.zeros([self.padding], self.spec.param.dtype), self.spec.param.place)
        return paddle.concat([self.spec.elements(start, self.spec.size), zeros]) if start < self.spec.size else zeros

    def put_back(self, weight: Tensor) -> None:
        if 0 < self.padding < self.size:
            start, length = self.elements[0], self.size - self.padding
            memory.write(self.spec.elements(start, start + length), memory.span(weight, 0, length))

    def weight_here(self) -> Tensor:
        """On the state's device, to be read. A model may be saved while it is parked elsewhere."""
        return memory.moved(self.weight(), memory.default_place())


def make_specs(
    groups: Sequence[Group],
    model: nn.Layer | None,
    exclude_patterns: Iterable[str] | None,
    info_map: Mapping[str, Any] | None,
    options: Options,
) -> tuple[list[ParamSpec], list[ParamSpec]]:
    """Those of the groups' parameters; and of the model's others, whose layouts a checkpoint needs."""
    discovery = Discovery(model)
    members = [(param, group) for group in groups for param in group["params"]]
    if model is not None and not any(discovery.sites(param) for param, _ in members):
        raise ValueError("None of parameters belongs to model. Pass the model that holds them, or leave one out.")
    count, own = len(members), {id(param) for param, _ in members}
    members += [(param, {}) for param in discovery.parameters if id(param) not in own]
    matcher = Matcher([param for param, _ in members], discovery)
    excluded, declared = matcher.excluded(exclude_patterns), matcher.declared(info_map)
    copies, not_listed = _pipeline_copies(model), unlisted(groups)
    specs: dict[int, ParamSpec] = {}
    position = 0
    for index, (param, group) in enumerate(members):
        sites = discovery.sites(param)
        name = sites[0].name if sites else param.name
        if id(param) in specs:
            raise ValueError(f"{name} is listed twice in parameters. List each parameter once, tied ones too.")
        problem = matcher.conflicts.get(index)
        try:
            choice = _choice(discovery.find(param), declared.get(index), excluded.get(index), group, options)
            choice, layout, split = _checked(name, param, choice, declared.get(index))
        except ValueError as error:
            problem = problem or str(error)
            choice, layout, split = RuleChoice("adamw", WeightFormat(), None, "full", problem), _elements(param), None
        if problem and index < count and not param.stop_gradient:
            raise ValueError(problem)
        is_weight = sites and sites[0].path[-1] == "weight"
        bias = sublayers.own_parameters(sites[0].layers[-1]).get("bias") if is_weight else None
        marked = getattr(param, "is_firstly_shared", None)
        copy: Any = copies.get(id(param)) or (None if marked is None else "first" if marked else "later")
        specs[id(param)] = ParamSpec(
            index,
            param,
            name,
            list(param.shape),
            group,
            choice,
            layout,
            split,
            bool(sites),
            bias,
            copy,
            position,
            problem,
            declared.get(index),
            excluded.get(index),
        )
        position += id(param) not in not_listed
    found = with_bias_segments(list(specs.values()))
    return found[:count], [spec for spec in found[count:] if not spec.problem]


def chosen_again(spec: ParamSpec, by_name: Discovered, seen: Discovered, options: Options) -> ParamSpec:
    """The spec itself, unless the forward pass has shown something else. A plain `MuonParamInfo()` asks for names."""
    if spec.problem or not spec.size or (spec.declared and spec.declared[1] == MuonParamInfo()):
        return spec

    def spec_for(found: Discovered) -> ParamSpec:
        choice = _choice(found, spec.declared, spec.excluded, spec.group, options)
        if choice == spec.choice:
            return spec
        layout, split = lay_out(spec.name, spec.param, choice)
        return replace(spec, choice=choice, layout=layout, split=split)

    again = spec_for(seen)
    if by_name.info and seen is not by_name:  # The table also knows how the ranks' shards make up the whole.
        known = spec_for(by_name)
        if (known.choice.rule, known.layout) == (again.choice.rule, again.layout):
            return known
    return again


def _checked(
    name: str, param: Tensor, choice: RuleChoice, declared: Declared | None
) -> tuple[RuleChoice, Layout, Split | None]:
    require_usable(name, param)
    if 0 in param.shape:
        choice = RuleChoice("adamw", WeightFormat(), None, choice.mode, "empty")
    if choice.rule == "muon" and len(param.shape) < 2:
        raise ValueError(
            f"{name}, of shape {list(param.shape)}, is not a matrix, yet takes Muon: {choice.reason}. "
            "Narrow the pattern or the group, so that AdamW gets it."
        )
    layout, split = lay_out(name, param, choice)
    if declared and math.prod(param.shape):
        _require_intermediate_size(name, as_param_info(declared[1]), param, split)
    return choice, layout, split


def _elements(param: Tensor, degree: int = 1) -> Layout:
    return Layout((BlockView(0, (), (), ()),), math.prod(param.shape), degree)


def with_bias_segments(specs: Sequence[ParamSpec]) -> list[ParamSpec]:
    """Tensor parallelism deals out a fused layer's bias as it deals out the weight's columns."""
    by_param = {id(spec.param): spec for spec in specs}
    for spec in specs:
        bias = by_param.get(id(spec.bias))
        if bias and bias.split and spec.split and sum(bias.split.segments) == sum(spec.split.segments):
            by_param[id(spec.bias)] = replace(bias, split=replace(bias.split, segments=spec.split.segments))
    return list(by_param.values())


def require_usable(name: str, param: Tensor) -> None:
    regularizer = getattr(param, "regularizer", None)
    if regularizer is not None and type(regularizer).__call__ not in (L1Decay.__call__, L2Decay.__call__):
        raise ValueError(
            f"{name} has the regularizer {type(regularizer).__name__}, which would see only a part of it. Use L1Decay "
            "or L2Decay, or add the term to the loss."
        )
    if not abs(optimizers.coefficient(regularizer)) < bounds.NUMBER:
        raise ValueError(
            f"The regularizer of {name} has the coefficient {optimizers.coefficient(regularizer)}. Correct it."
        )


def _require_intermediate_size(name: str, info: MuonParamInfo, param: Tensor, split: Split | None) -> None:
    columns = (param.shape or [1])[-1] * (split.degree if split and split.axis == len(param.shape) - 1 else 1)
    if info.intermediate_size and 2 * info.intermediate_size != columns:
        raise ValueError(
            f"{name} has {columns} columns, not twice intermediate_size={info.intermediate_size}. "
            "Use layout=FFNInfo(), which takes the size from the shape."
        )


def _choice(
    found: Discovered, declared: Declared | None, excluded: str | None, group: Group, options: Options
) -> RuleChoice:
    key, value = declared or ("", None)
    info = as_param_info(value) if value is not None else MuonParamInfo()
    use_muon, reason = found.use_muon, found.reason
    if isinstance(value, MuonParamInfo):
        use_muon, reason = value.use_muon, f"declared by {key!r}"
    elif "use_muon" in group and not (group["use_muon"] and value):
        use_muon, reason = group["use_muon"], f"its group has use_muon={group['use_muon']}"
    elif excluded is not None and "use_muon" not in group:
        use_muon, reason = False, f"excluded by {excluded!r}" if use_muon else reason
    elif value is not None:
        use_muon, reason = True, f"declared by {key!r}"
    if found.problem and use_muon and info.layout is None:
        raise ValueError(found.problem)
    layout = info.layout or found.info
    if isinstance(layout, FFNInfo):
        mode = "qkv_sep" if options.ffn_split else "full"
    elif layout and "mode" in vars(layout):
        mode = layout.mode or options.qkv_mode
        layout = replace(layout, mode=mode)  # type: ignore[type-var]
    else:
        mode = "qkv_sep"
    sized = use_muon and not info.use_hyperball and (group.get("update_size") or options.update_size) == "like_adamw"
    if sized and options.version != 3:
        raise ValueError(f'update_size="like_adamw" replaces the scale of muon_version={options.version}. Pass 3.')
    return RuleChoice(
        "muon" if use_muon else "adamw",
        WeightFormat("in_out", info.num_experts) if info.num_experts else found.form,
        layout,
        mode,
        reason,
        info.use_hyperball,
        rule_declared=value is not None or excluded is not None or "use_muon" in group,
        layout_declared=info.layout is not None or info.num_experts is not None,
        looks_fused=found.looks_fused and use_muon and value is None,
        sized=sized,
    )


def lay_out(name: str, param: Tensor, choice: RuleChoice) -> tuple[Layout, Split | None]:
    shape, split = list(param.shape), tensor_split(name, param)
    elements = _elements(param, split.degree if split else 1)
    if isinstance(choice.info, CallbackInfo):
        return (_callback_layout(name, param, choice.info, split) if choice.rule == "muon" else elements), split
    if choice.rule == "adamw":
        # AdamW ignores the layout, but a checkpoint needs it to put tensor-parallel shards in order.
        if split and choice.info and len(shape) > 1:
            _, split = build_layout(name, shape, choice.form, choice.info, choice.mode, split)
        return elements, split
    return build_layout(name, shape, choice.form, choice.info, choice.mode, split)


def tensor_split(name: str, param: Tensor) -> Split | None:
    hcg = parallel.hybrid_group()
    degree = hcg.get_model_parallel_world_size() if hcg and getattr(param, "is_distributed", False) else 1
    if degree == 1:
        return None
    if not hasattr(param, "split_axis"):
        raise ValueError(
            f"{name} is marked is_distributed under tensor parallelism, but has no split_axis. Set "
            "param.split_axis to the axis that the ranks share, or to None if each has a tensor of its own."
        )
    if param.split_axis is None or not param.shape:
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
    whole = BlockView(0, (), ((math.prod(shape[:-1]), shape[-1]),), ((shape[-1], 1),))
    return Layout((whole,), callback=Callback(info.function, tuple(shape), tuple(blocks)))


def _pipeline_copies(model: nn.Layer | None) -> dict[int, Any]:
    """Paddle 3.3 no longer sets `is_firstly_shared`, so ask the pipeline itself."""
    copies = {}
    pipelines = model.values() if isinstance(model, Models) else [unwrap(model)]
    for shared in (each for pipeline in pipelines for each in getattr(pipeline, "shared_comm", {}).values()):
        attributes = shared["weight_attr"]
        first = paddle.distributed.get_rank() == min(shared["ranks"])
        for attribute in [attributes] if isinstance(attributes, str) else attributes:
            copies[id(getattr(shared["layer"], attribute))] = "first" if first else "later"
    return copies
