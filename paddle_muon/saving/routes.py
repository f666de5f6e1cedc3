"""Records each parameter's rule and layout, so that better discovery never strands saved state."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..checks import require_choice, require_count, warn
from ..params.entries import Entry, Route, lay_out, share_segments_with_biases
from ..params.forms import Form
from ..params.infos import Blocks, CallbackInfo, FFNInfo, HeadsInfo, MLAInfo, QKVInfo
from ..step.holdings import Holdings

_INFOS = {kind.__name__: kind for kind in (QKVInfo, FFNInfo, MLAInfo, HeadsInfo, Blocks)}


def record(route: Route) -> dict[str, Any]:
    layout: dict[str, Any] | None = None
    if isinstance(route.info, CallbackInfo):
        layout = {"type": "split_concat_func"}
    elif route.info is not None:
        layout = {"type": type(route.info).__name__, **dataclasses.asdict(route.info)}  # type: ignore[call-overload]
    return {"rule": route.rule, "form": dataclasses.asdict(route.form), "layout": layout, "mode": route.mode}


def describe_state(holdings: Holdings, entry: Entry) -> dict[str, Any]:
    """What both formats keep about a parameter, beside its tensors."""
    powers = holdings.powers[entry.index].tolist()
    return {"slots": list(holdings.slots(entry)), "powers": powers, **record(entry.route)}


def _describe(route: Route) -> str:
    if route.rule == "adamw":
        return "AdamW"
    groups = f" in {route.form.groups} groups" if route.form.groups > 1 else ""
    return f"Muon{groups} with {f'{route.info!r}, mode {route.mode}' if route.info else 'no layout'}"


def restore(entry: Entry, saved: Mapping[str, Any]) -> Entry | None:
    """The entry under its saved route, if that differs. A declaration that contradicts it is an error."""
    require_choice(f"The saved rule of {entry.name}", saved["rule"], ("muon", "adamw"))
    require_choice(f"The saved mode of {entry.name}", saved["mode"], ("per_head", "qkv_sep", "full"))
    require_choice(f"The saved form of {entry.name}", saved["form"]["kind"], ("in_out", "out_in", "transposed_conv"))
    require_count(f"The saved groups of {entry.name}", saved["form"]["groups"])
    fields = dict(saved["layout"] or {})
    kind = fields.pop("type", None)
    if kind == "split_concat_func" and not isinstance(entry.route.info, CallbackInfo):
        raise ValueError(f"{entry.name} was saved with a split_concat_func. Declare it in muon_param_info_map again.")
    info = entry.route.info if kind == "split_concat_func" else _INFOS[kind](**fields) if kind else None
    now = entry.route
    route = replace(now, rule=saved["rule"], form=Form(**saved["form"]), info=info, mode=saved["mode"])
    if route == now:
        return None
    layout, split = lay_out(entry.name, entry.param, route)
    if (route.rule, layout, split) == (now.rule, entry.layout, entry.split):
        return None
    if now.rule_declared if route.rule != now.rule else now.layout_declared:
        raise ValueError(
            f"{entry.name} was saved as {_describe(route)}, but is now declared as {_describe(now)} "
            f"({now.reason}). Declare it as it was saved, or load the model's weights alone."
        )
    return replace(entry, route=replace(route, reason="as saved"), layout=layout, split=split)


def adopt(holdings: Holdings, restored: Mapping[Entry, Entry]) -> None:
    """Switches entries to their saved routes, and drops the state, which no longer fits."""
    holdings.reset()
    for entry, saved in restored.items():
        entry.route, entry.layout, entry.split = saved.route, saved.layout, saved.split
    share_segments_with_biases(holdings.entries)


def announce(restored: Mapping[Entry, Entry]) -> None:
    if restored:
        entry = next(iter(restored))
        warn(
            f"{len(restored)} parameters keep the rule or layout that they were saved with, not the one that this "
            f"optimizer chose. For example {entry.name}: {_describe(entry.route)}. See optimizer.summary()."
        )
