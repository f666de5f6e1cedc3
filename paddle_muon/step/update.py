"""The one update path: each batch borrows its state, takes its rule, and hands its weights on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import internals
from ..options import Options
from ..parallel.tensor_parallel import TensorPeers
from ..params.entries import Entry
from ..rules import Rules, Settings, hyperball_as_adamw
from ..state.store import State
from .gate import Clipping
from .holdings import Holdings
from .operands import MuonJob, Opened, adamw_jobs, muon_jobs, opened
from .pieces import Batch, Piece
from .placement import Gradients


def settings_for(entry: Entry, options: Options, lr: float) -> Settings:
    """Read at every step, as Paddle reads them, so that callbacks and groups may change."""
    param, group = entry.param, entry.group
    lr *= group.get("learning_rate", 1.0) * (getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0)
    if options.lr_ratio:
        lr *= float(options.lr_ratio(param))
    own_decay = None if entry.is_muon else options.adam_weight_decay
    decay = group.get("weight_decay", options.weight_decay if own_decay is None else own_decay)
    if options.apply_decay_param_fun and not options.apply_decay_param_fun(param.name):
        decay = 0.0
    if entry.is_muon:
        return Settings(lr, decay, group.get("momentum", options.momentum), entry.route.hyperball)
    return Settings(lr * options.adam_lr_ratio, decay, hyperball=entry.route.hyperball)


class Update:
    """One step's update. Building it runs the user's callbacks, and changes nothing."""

    def __init__(self, holdings: Holdings, grads: Gradients, clipping: Clipping, lr: float) -> None:
        self._holdings = holdings
        self._grads = grads
        self._clipping = clipping
        self._rules = Rules(holdings.options, holdings.ortho)
        self._backend = holdings.ortho.backend
        self._peers = TensorPeers(holdings.placement.topology.tensor, holdings.ortho)
        self._settings = {entry: settings_for(entry, holdings.options, lr) for entry in grads}
        for entry in grads:
            if not entry.is_muon:
                powers = tuple(holdings.powers[entry.index].tolist())
                self._settings[entry] = replace(self._settings[entry], powers=powers)

    def run(self, column_scales: dict[Entry, Tensor]) -> None:
        """`column_scales` multiplies some parameters' last axis once they are updated."""
        holdings = self._holdings
        self._resolve_adamw_hyperball()
        busy = self._batches_with(lambda entry: entry in self._grads or entry in column_scales)
        holdings.placement.updated([p for batch in set(holdings.batches) - set(busy) for p in batch.pieces])
        for batch, state in holdings.lend(busy):
            for settings, scale, position, pieces in self._runs(batch):
                with self._open(batch, state, position, pieces) as runs:
                    self._apply(pieces[0].entry, runs, settings, scale)
            for piece, position in batch.placed() if column_scales else ():
                if piece.entry in column_scales:
                    master = batch.share(state, position, piece.units).get("master")
                    _scale_columns(piece, master, column_scales[piece.entry])
            holdings.placement.updated(batch.pieces)
        stepped = [entry.index for entry in self._grads if not entry.is_muon]
        holdings.powers[stepped] *= np.array([holdings.options.adam_beta1, holdings.options.adam_beta2], np.float32)

    def _batches_with(self, wanted: Callable[[Entry], bool]) -> list[Batch]:
        return [batch for batch in self._holdings.batches if any(wanted(p.entry) for p in batch.pieces)]

    def _runs(self, batch: Batch) -> Iterator[tuple[Settings, Any, int, list[Piece]]]:
        """The longest runs of a batch's pieces that have a gradient and take the same step."""

        def step_of(placed: tuple[Piece, int]) -> object:
            entry = placed[0].entry
            return self._settings.get(entry), id(self._clipping.scales.get(entry))

        for _, group in itertools.groupby(batch.placed(), step_of):
            pieces, positions = zip(*group)
            entry = pieces[0].entry
            if entry in self._settings:
                yield self._settings[entry], self._clipping.scales.get(entry), positions[0], list(pieces)

    def _open(
        self, batch: Batch, state: State, position: int, pieces: Sequence[Piece]
    ) -> AbstractContextManager[list[Opened]]:
        return opened(self._backend, batch, state, position, pieces, lambda p: self._clipping.gradient(p, self._grads))

    def _apply(self, entry: Entry, runs: list[Opened], settings: Settings, scale: Any) -> None:
        backend, rules, layout = self._backend, self._rules, entry.layout
        if not entry.is_muon:
            backend.run(lambda job: rules.adamw(job, settings, scale), adamw_jobs(runs, 8 * backend.job_elements))
            return

        def work(job: MuonJob) -> None:
            if layout.callback:
                rules.muon_by_callback(job.parts[0], layout.callback, settings, scale)
            else:
                rules.muon(job.parts, job.neurons, settings, scale, self._peers)

        # Collectives must keep their order, and a user's callback must stay on the caller's thread.
        in_turn = bool(layout.callback) or any(stack.split for stack in layout.stacks)
        # Tensor-parallel peers must also cut the same jobs, whatever threads each of them has.
        size = backend.job_elements if in_turn else backend.job_size(sum(run.units for run in runs) * layout.unit_size)
        jobs = muon_jobs(layout, runs, min(size, self._holdings.options.max_elements))
        backend.run(work, jobs, in_turn=in_turn, side=max(map(min, layout.unit_blocks()), default=0))

    def _resolve_adamw_hyperball(self) -> None:
        """Its norms span the whole tensor, whose pieces may lie in other batches and on other ranks."""
        entries = [entry for entry in self._grads if entry.route.hyperball and not entry.is_muon]
        if not entries:
            return
        wanted = set(entries)
        sums: dict[Entry, Tensor] = {}
        for batch, state in self._holdings.lend(self._batches_with(wanted.__contains__), write=False):
            for piece, position in batch.placed():
                entry = piece.entry
                if entry in wanted:
                    with self._open(batch, state, position, [piece]) as (run,):
                        scale = self._clipping.scales.get(entry)
                        dots = self._rules.preview_adamw(run.operands, self._settings[entry], scale)
                    sums[entry] = paddle.concat([self._backend.tensor(dot) for dot in dots]) + sums.get(entry, 0.0)
        totals = self._holdings.placement.totals(entries, sums, 3, "float64")
        for entry, dots in zip(entries, paddle.stack([totals[entry] for entry in entries]).tolist()):
            self._settings[entry] = hyperball_as_adamw(self._settings[entry], *dots)


def _scale_columns(piece: Piece, master: Tensor | None, scales: Tensor) -> None:
    weight, columns = piece.weight(), scales.shape[0]
    values = weight.astype("float32") if master is None else master
    if piece.entry.is_muon:
        scaled = values.reshape([-1, columns]) * scales
    else:  # A range of elements may begin and end within a row.
        scaled = values * paddle.gather(scales, paddle.arange(piece.first, piece.last) % columns)
    for target in (weight,) if master is None else (master, weight):
        internals.write(target, scaled)
