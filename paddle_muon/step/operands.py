"""Presents pieces to a backend as flat fp32 arrays, and cuts those into jobs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import paddle
from paddle import Tensor

from .. import internals
from ..backends.base import Array, Backend, Operands, Part
from ..layout import Layout, Stack
from ..state.store import State
from .pieces import Batch, Piece


@dataclass
class Opened:
    """Consecutive units of a batch, as a backend's arrays."""

    operands: Operands
    units: int
    neurons: list[Array]


@dataclass
class MuonJob:
    parts: list[Part] = field(default_factory=list)
    neurons: list[Array] = field(default_factory=list)
    blocks: int = 0


def _joinable(backend: Backend, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Runs of small pieces, and each large piece alone."""
    small: list[Piece] = []
    for piece in pieces:
        if piece.size < backend.join_below:
            small.append(piece)
            continue
        if small:
            yield small
        yield [piece]
        small = []
    if small:
        yield small


def _joined(vectors: list[Tensor]) -> Tensor:
    if len(vectors) == 1:
        return vectors[0]
    mixed = len({vector.dtype for vector in vectors}) > 1
    return paddle.concat([vector.astype("float32") for vector in vectors] if mixed else vectors)


@contextlib.contextmanager
def opened(
    backend: Backend,
    batch: Batch,
    state: State,
    position: int,
    pieces: Sequence[Piece],
    gradient: Callable[[Piece], Tensor],
) -> Iterator[list[Opened]]:
    """A batch's pieces from `position` on. On leaving, the parameters get what the rule did not write to them."""
    view, converts = backend.view, backend.converts and pieces[0].entry.is_muon
    runs, copies = [], []
    for joined in _joinable(backend, pieces):
        units = sum(piece.units for piece in joined)
        share = batch.share(state, position, units)
        weights, grad = [piece.weight() for piece in joined], _joined([gradient(piece) for piece in joined])
        weight = share["master"] if "master" in share else internals.fp32(_joined(weights))
        rounded = weights[0] if converts and len(weights) == 1 and weights[0].dtype in internals.HALF else None
        operands = Operands(
            view(grad if converts else internals.fp32(grad)),
            view(weight),
            view(share["moment1"]),
            view(share["moment2"]) if "moment2" in share else None,
            None if rounded is None else view(rounded),
        )
        neurons = [view(share[slot]) for slot in batch.slots if slot.startswith("neurons")]
        runs.append(Opened(operands, units, neurons))
        if weight is not weights[0] and rounded is None:
            copies.append((weight, weights))
        position += units
    yield runs
    for weight, targets in copies:
        _split_into(weight.astype(targets[0].dtype), targets)


def _split_into(vector: Tensor, targets: Sequence[Tensor]) -> None:
    start = 0
    for target in targets:
        paddle.assign(internals.span(vector, start, start + target.shape[0]), target)
        start += target.shape[0]


@functools.lru_cache(maxsize=1024)
def _chunks(stack: Stack, units: int, unit_size: int, room: int) -> tuple[Stack, ...]:
    return tuple(stack.repeated(units, unit_size).chunks(room))


def muon_jobs(layout: Layout, runs: Sequence[Opened], limit: int) -> list[MuonJob]:
    """Groups blocks of one shape into jobs of at most `limit` elements, or one block if that is more."""
    jobs: list[MuonJob] = []
    filling: dict[object, MuonJob] = {}
    for number, unit_stack in enumerate(layout.stacks):
        _, rows, cols = unit_stack.shape
        key = (rows, cols, unit_stack.split)
        room = 1 if layout.callback else max(layout.degree if unit_stack.split else 1, limit // (rows * cols))
        for run in runs:
            done = 0
            for stack in _chunks(unit_stack, run.units, layout.unit_size, room):
                count = stack.shape[0]
                if key not in filling or filling[key].blocks + count > room:
                    filling[key] = MuonJob()
                    jobs.append(filling[key])
                job = filling[key]
                job.parts.append((run.operands, stack))
                job.blocks += count
                if run.neurons:
                    job.neurons.append(run.neurons[number].reshape([-1, 1, cols])[done : done + count])
                done += count
    return jobs


def adamw_jobs(runs: Sequence[Opened], limit: int) -> list[Operands]:
    jobs = []
    for run in runs:
        if run.units <= limit:
            jobs.append(run.operands)
            continue
        arrays = {name: array for name, array in vars(run.operands).items() if array is not None}
        for lo in range(0, run.units, limit):
            jobs.append(replace(run.operands, **{name: array[lo : lo + limit] for name, array in arrays.items()}))
    return jobs
