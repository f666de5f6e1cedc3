"""NorMuon: Muon, with each output neuron's update evened out by a running average of its squares."""

from __future__ import annotations

from ..backends.base import TINY, Array
from ..params.forms import Split
from ..params.specs import ParamSpec
from .base import Slot, Work
from .muon import Job, MuonRule, unshared


class NorMuonRule(MuonRule):
    def applies_to(self, spec: ParamSpec) -> bool:
        return spec.is_muon and self.options.normuon_beta is not None

    def require_workable(self, spec: ParamSpec) -> None:
        if spec.layout.callback:
            raise ValueError(
                f"{spec.name} has a split_concat_func, which hides its blocks from NorMuon. "
                "Declare its layout with QKVInfo, FFNInfo, MLAInfo or Blocks."
            )
        super().require_workable(spec)

    def slots(self, spec: ParamSpec) -> list[Slot]:
        """For each of the layout's views, an average for each column of each block: [experts, blocks, columns]."""
        slots, split = super().slots(spec), spec.split
        for number, view in enumerate(spec.layout.views):
            blocks, _, cols = view.shape
            shape, shared = (spec.layout.units, blocks, cols), None
            if split and view.split != "rows":
                between_experts = spec.choice.form.kind == "in_out" and split.axis < len(spec.shape) - 2
                axis = 2 if view.split else 0 if between_experts else 1
                whole = axis == 2 and cols == sum(split.segments)
                shared = Split(axis, split.degree, split.segments if whole else (shape[axis],))
            slots.append(Slot(f"neurons{number}", blocks * cols, shape, shared, view=number))
        return slots

    def refine(self, update: Array, job: Job, work: Work) -> Array:
        """Neurons are columns. Each block keeps its norm."""
        backend, beta, peers = self.ortho.backend, self.options.normuon_beta or 0.0, work.peers
        update, split = backend.cast(update, "float32"), job.ranges[0].view.split
        _, rows, cols = update.shape
        squares = backend.sum(update * update, (1,))
        if split == "rows":
            squares, rows = peers.total(squares), rows * peers.degree
        states = []
        for each in job.ranges:
            state = work.segments[each.segment].state[f"neurons{each.view_number}"]
            states.append(state.reshape([-1, 1, cols])[each.first : each.first + each.view.shape[0]])
        average = squares * ((1 - beta) / rows) + backend.joined(states) * beta
        backend.scatter(average, states)
        gain = (average**0.5 + 1e-8) ** -1.0
        total = peers.total if split == "cols" else unshared
        before, after = (total(backend.sum(x, (2,))) for x in (squares, squares * gain * gain))
        return update * (gain * (before / backend.at_least(after, TINY)) ** 0.5)
