"""Records each parameter's rule and layout, so that better discovery never strands saved state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.notices import warn
from ..core.validation import require_choice, require_count
from ..params.findings import SEEN
from ..params.forms import WeightFormat
from ..params.infos import Blocks, CallbackInfo, FFNInfo, HeadsInfo, MLAInfo, QKVInfo
from ..params.specs import ParamSpec, RuleChoice, lay_out
from ..state.manager import StateManager

_INFOS = {kind.__name__: kind for kind in (QKVInfo, FFNInfo, MLAInfo, HeadsInfo, Blocks)}


def describe_state(state: StateManager, spec: ParamSpec) -> dict[str, Any]:
    """What both formats keep about a parameter, beside its tensors."""
    return {
        "slots": list(state.params[spec].slots),
        "powers": state.powers[spec.index].tolist(),
        **record(spec.choice),
    }


def record(choice: RuleChoice) -> dict[str, Any]:
    return choice.record() | ({"seen": True} if choice.reason.endswith(SEEN) else {})


def _describe(choice: RuleChoice) -> str:
    if choice.rule == "adamw":
        return "AdamW"
    size = ', update_size="like_adamw"' if choice.sized else ', update_size="fixed"'
    groups = f" in {choice.form.groups} groups" if choice.form.groups > 1 else ""
    return f"Muon{groups} with {f'{choice.info!r}, mode {choice.mode}' if choice.info else 'no layout'}{size}"


def saved_choice(name: str, saved: Mapping[str, Any], now: RuleChoice | None = None) -> RuleChoice:
    """From a record. A `split_concat_func` is not recorded: it comes from `now`, or else is left out."""
    require_choice(f"The saved rule of {name}", saved["rule"], ("muon", "adamw"))
    require_choice(f"The saved mode of {name}", saved["mode"], ("per_head", "qkv_sep", "full"))
    require_choice(f"The saved form of {name}", saved["form"]["kind"], ("in_out", "out_in", "transposed_conv"))
    require_count(f"The saved groups of {name}", saved["form"]["groups"])
    fields = dict(saved["layout"] or {})
    kind = fields.pop("type", None)
    if kind == "split_concat_func" and now and not isinstance(now.info, CallbackInfo):
        raise ValueError(f"{name} was saved with a split_concat_func. Declare it in muon_param_info_map again.")
    info = (now.info if now else None) if kind == "split_concat_func" else _INFOS[kind](**fields) if kind else None
    found = {"rule": saved["rule"], "form": WeightFormat(**saved["form"]), "info": info, "mode": saved["mode"]}
    found["sized"] = saved.get("update_size") == "like_adamw"
    return replace(now, **found) if now else RuleChoice(**found, reason="as saved")


def restore(spec: ParamSpec, saved: Mapping[str, Any]) -> ParamSpec | None:
    """The spec under its saved choice, if that differs. A declaration that contradicts it is an error."""
    now = spec.choice
    choice = saved_choice(spec.name, saved, now)
    if choice == now:
        return None
    layout, split = lay_out(spec.name, spec.param, choice)
    is_cut_alike = (choice.rule, layout, split) == (now.rule, spec.layout, spec.split)
    if is_cut_alike and choice.sized == now.sized:
        return None
    if not is_cut_alike and (now.rule_declared if choice.rule != now.rule else now.layout_declared):
        raise ValueError(
            f"{spec.name} was saved as {_describe(choice)}, but is now declared as {_describe(now)} "
            f"({now.reason}). Declare it as it was saved, or load the model's weights alone."
        )
    has_other_size = choice.rule == now.rule and choice.sized != now.sized
    reason = f"as saved, {SEEN}" if saved.get("seen") and not has_other_size else "as saved"
    return replace(spec, choice=replace(choice, reason=reason, looks_fused=False), layout=layout, split=split)


def announce(as_saved: Sequence[ParamSpec]) -> None:
    """What a pass had shown is no news: this optimizer has yet to see one."""
    if as_saved := [spec for spec in as_saved if not spec.choice.reason.endswith(SEEN)]:
        spec = as_saved[0]
        warn(
            f"{len(as_saved)} parameters keep the rule, layout or update size that they were saved with, not the "
            f"one that this optimizer chose. For example {spec.name}: {_describe(spec.choice)}."
        )
