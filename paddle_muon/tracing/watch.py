"""Learns an optimizer's rules and layouts from the model's first training pass, and settles them at its first step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from paddle import nn

from .._paddle import parallel, sublayers
from ..checkpoint.state_dict import some
from ..core.notices import warn
from ..distributed.distributor import Gradients
from ..distributed.transport import Transport
from ..params.discovery import Discovery
from ..params.findings import Finding, with_finding
from ..params.specs import ParamSpec, chosen_again
from ..state.manager import StateManager, find_state
from ..state.rechoosing import is_blank, rechoose
from . import listening
from .fitting import UntoldError
from .graph import Graph
from .roles import HEAD, UNSEEN, Roles, can_be_told
from .siblings import from_siblings
from .trace import Call

DECLARE_IT = "If it is an output head, or fuses several matrices, declare it in muon_param_info_map."


class _Report(NamedTuple):
    """What one rank tells the others."""

    stage: int
    findings: dict[Hashable, Finding]
    is_blank: bool


class LayoutWatch:
    def __init__(self, state: StateManager, model: nn.Layer | None, without_pass: Callable[[], None]) -> None:
        """`without_pass` is called if the step comes and no pass was seen."""
        self._state, self._model, self._without_pass = state, model, without_pass
        self._begin()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_state", "_model", "_without_pass")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def _begin(self) -> None:
        self._findings: dict[int, Finding] = {}
        """By the `id` of the parameter, like `_untold`."""
        self._untold: dict[int, str] = {}
        self._layers: dict[int, nn.Layer] = {}
        self._has_heard = False
        self._failure: str | None = None
        try:
            listening.wait_for_pass(self)
        except Exception as error:
            self.fail(error)

    def has_parameter(self, key: int) -> bool:
        return "parameters" in vars(self._state) and key in self._state.parameters.by_id

    @property
    def _specs(self) -> list[ParamSpec]:
        return [*self._state.specs, *self._state.other_specs]

    def _discovery(self) -> Discovery:
        """Without `model=`, the model is what was called."""
        layers = list(self._layers.values())
        if self._model is not None or not layers:
            return Discovery(self._model)
        return Discovery(layers[0] if len(layers) == 1 else nn.LayerList(layers))

    # Hearing of passes.

    def hear(self, calls: Sequence[Call], ends_in_loss: bool) -> bool:
        """It goes on waiting while a matrix that is trained has not been seen, as another micro-batch may reach it."""
        own = self._state.parameters.by_id
        used = {value.call for call in calls if call.has_gradient for value in call.inputs}
        leaves = [call for call in calls if call.parameter is not None and id(call.parameter) in own]
        if not any(call in used and not call.parameter.stop_gradient for call in leaves):  # type: ignore[union-attr]
            return False
        self._has_heard = True
        for call in leaves:
            self._note_callers([layer for reference in call.callers if (layer := reference()) is not None])
        params = [call.parameter for call in calls if call.parameter is not None]
        if new := list(filter(self._is_news, params)):
            # An earlier pass may have ended in a hidden layer, as one for a penalty on features does.
            heads = [param for param in params if self._findings.get(id(param)) == HEAD]
            self._read(Graph(calls), new + heads, ends_in_loss)
        if not any(self._is_news(spec.param) and not spec.param.stop_gradient for spec in self._state.specs):
            listening.stop_waiting(self)
        return True

    def _note_callers(self, layers: Sequence[nn.Layer]) -> None:
        if layers:
            model = sublayers.unwrap(layers[0])
            self._layers[id(model)] = model

    def _is_news(self, param: Any) -> bool:
        return param.ndim > 1 and id(param) not in self._findings and id(param) not in self._untold

    def _read(self, graph: Graph, params: Sequence[Any], ends_in_loss: bool) -> None:
        discovery = self._discovery()
        roles = Roles(graph, discovery, ends_in_loss=ends_in_loss, is_later_stage=self._state.topology.stage > 0)
        wanted = {id(spec.param) for spec in self._specs}
        for param in params:
            try:
                is_wanted = id(param) in wanted and can_be_told(param, discovery)
                self._findings[id(param)] = roles.of(param) if is_wanted else Finding()
            except UntoldError as reason:
                self._untold[id(param)] = str(reason)
            except Exception as error:
                self._untold[id(param)] = f"reading the pass failed with {error!r}"

    def fail(self, error: Exception) -> None:
        self._failure = repr(error)
        listening.stop_waiting(self)

    # The first step.

    def settle(self, local: Gradients) -> None:
        """Gives the parameters their new specs, in `local` too. Every rank must call it."""
        listening.stop_waiting(self)
        state, discovery = self._state, self._discovery()
        peers = state.topology.world
        if peers.size == 1:
            peers = Transport(parallel.data_parallel_group(state.parameters.by_id))
        findings, afresh = self._shared_with(peers)
        seen = findings.keys() | self._untold.keys()
        missed = (spec.param for spec in self._specs if id(spec.param) not in seen and len(spec.shape) > 1)
        findings |= from_siblings(missed, findings, discovery)
        specs = [spec for spec in self._specs if afresh or self._has_no_state(spec)]
        changed = []
        if not (findings or self._has_heard or self._failure):
            if afresh or any(not spec.param.stop_gradient for spec in specs):
                self._without_pass()
        else:
            changed = [again for spec in specs if (again := self._chosen(spec, discovery, findings)) is not spec]
            self._report([spec for spec in specs if can_be_told(spec.param, discovery)], findings, discovery)
        if findings and state.views.watched and not (afresh or state.counts.updates):
            warn("Names decide each weight's rule and layout, since the script holds sharded_state_dict()'s views.")
        differs = any(self.has_parameter(id(spec.param)) for spec in changed)
        rechoose(state, changed, local, afresh=afresh and any(peers.share(differs)))

    def _shared_with(self, peers: Transport) -> tuple[dict[int, Finding], bool]:
        """What the ranks of this stage agree on, and whether every rank's state is blank."""
        stage, keys = self._state.topology.stage, {id(spec.param): _key(spec) for spec in self._specs}
        own = {keys[key]: finding for key, finding in self._findings.items() if key in keys}
        reports = peers.share(_Report(stage, own, is_blank(self._state)))
        agreed = _agreed([report.findings for report in reports if report.stage == stage])
        self._untold |= {key: "the ranks' passes disagree" for key in keys if agreed.get(keys[key], True) is None}
        findings = {key: finding for key in keys if (finding := agreed.get(keys[key])) is not None}
        return findings, all(report.is_blank for report in reports)

    def _has_no_state(self, spec: ParamSpec) -> bool:
        """Under one of Paddle's sharders, a trained parameter's state may be on another rank."""
        is_here = spec.param.stop_gradient or self._state.parameters.stepped_here([spec])
        return spec not in self._state.params and bool(is_here)

    def _chosen(self, spec: ParamSpec, discovery: Discovery, findings: dict[int, Finding]) -> ParamSpec:
        by_name, finding = discovery.find(spec.param), findings.get(id(spec.param), Finding())
        try:
            seen = with_finding(by_name, finding, spec.shape, spec.split)
            return chosen_again(spec, by_name, seen, self._state.options)
        except ValueError as error:
            self._untold[id(spec.param)] = str(error)
            findings.pop(id(spec.param), None)
            return spec

    def _report(self, specs: Sequence[ParamSpec], findings: Mapping[int, Finding], discovery: Discovery) -> None:
        reasons = {}
        for spec in specs:
            finding, found = findings.get(id(spec.param)), discovery.find(spec.param)
            if spec.param.stop_gradient or spec.declared or not self.has_parameter(id(spec.param)):
                continue
            if finding is None and not (spec.choice.rule_declared and not spec.is_muon):
                reason = self._untold.get(id(spec.param), UNSEEN)
                reasons[spec.name] = f"the pass could not be watched: {self._failure}" if self._failure else reason
            elif finding == Finding() and found.looks_fused and spec.is_muon:
                reasons[spec.name] = "its name says that it is fused, but the pass does not show its parts"
        if reasons:
            name, why = next(iter(reasons.items()))
            warn(f"Names decide the rule and layout of {some(list(reasons))}. For {name}, {why}. {DECLARE_IT}")


def when_settled(optimizer: Any, call: Callable[[], None]) -> None:
    """Calls it once the rules and layouts are final: now, or in the first step."""
    state = find_state(optimizer)
    if state.watch:
        state.when_settled.append(call)
    else:
        call()


def _key(spec: ParamSpec) -> Hashable:
    """The same on all ranks that hold the parameter. Without `model=`, they may have called different layers."""
    return spec.name if spec.in_model else spec.index, *spec.shape


def _agreed(reports: Sequence[Mapping[Hashable, Finding]]) -> dict[Hashable, Finding | None]:
    """None where two ranks have seen different things."""
    agreed: dict[Hashable, Finding | None] = {}
    for findings in reports:
        for key, finding in findings.items():
            agreed[key] = finding if agreed.get(key, finding) == finding else None
    return agreed
