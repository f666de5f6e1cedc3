"""NCCL's process group, after paddle/fluid/distributed/collective/process_group_nccl.cc.

Its checks are those of paddle/phi/core/distributed/check/static_check.cc, and of NCCL's own src/nccl.h.in for calls in
place. The plug-in's process group then carries the data. XPU's, in process_group_bkcl.cc, gets the same checks.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from .asking import POSE, answer, answer_property

# As ToNCCLDataType in paddle/phi/core/utils/data_type.h. It has no int16.
_DTYPES = [getattr(paddle, name) for name in "float16 bfloat16 float32 float64 int8 uint8 int32 int64 bool".split()]  # noqa: SIM905
_open_groups: dict[int, list[_Task]] = {}
"""By a process group's `id`, the collectives since `_start_coalescing`."""
GROUPS: Counter[str] = Counter()
"""How many "calls" were grouped so far, and how many "collectives" were in them."""


def _memory(tensor: paddle.Tensor) -> range:
    size = functools.reduce(int.__mul__, tensor.shape, tensor.element_size())
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"NCCL's process group: {problem}.")


def _check(name: str, tensors: tuple[paddle.Tensor, ...], group: Group) -> None:
    tensors, splits = tensors[:2], tensors[2:]
    for tensor in tensors:
        _require(tensor.place.is_custom_place(), "a tensor is not on a card")
        _require(tensor.place._equals(tensors[0].place), "the tensors are on different cards")
        _require(tensor.dtype in _DTYPES, f"it cannot send {tensor.dtype}")
        _require(tensor.dtype == tensors[0].dtype, "the tensors have different dtypes")
        _require(tensor.is_contiguous() and _memory(tensor), "a tensor is empty or not contiguous")
    if name == "alltoall_single":
        _require(not _overlap(*map(_memory, tensors)), "an all-to-all cannot work in place")
        for tensor, rows in itertools.zip_longest(tensors, splits):
            _require(rows or tensor.shape[0] % group.nranks == 0, "the rows do not divide equally")
            _require(not rows or (len(rows), sum(rows)) == (group.nranks, tensor.shape[0]), "the splits do not add up")
    elif name in ("all_gather", "reduce_scatter"):
        whole, part = map(_memory, tensors if name == "all_gather" else tensors[::-1])
        _require(len(whole) == len(part) * group.nranks, "the sizes do not match")
        in_place = part.start == whole.start + group.rank * len(part)
        _require(in_place or not _overlap(whole, part), "a call in place must use this rank's own part")


class _Task:
    """A collective within a group. It starts when the group ends, and gets its event only if it is handed in then."""

    def __init__(self, start: Callable[[], Any], tensors: tuple[paddle.Tensor, ...]) -> None:
        self.start, self.memory = start, list(map(_memory, tensors))
        self.event: Any = None

    def wait(self) -> None:
        if self.event is not None:  # Waiting for an event that was never recorded returns at once.
            self.event.wait()


def _collective(name: str, *tensors: paddle.Tensor, group: Group, **options: Any) -> Any:
    _check(name, tensors, group)
    start = functools.partial(getattr(dist.stream, name), *tensors, group=group, **options)
    if not _open_groups:
        return start()
    _require(group.id in _open_groups, "another process group is coalescing, so this call would get no event")
    _open_groups[group.id].append(_Task(start, tensors[:2]))
    return _open_groups[group.id][-1]


class _ProcessGroup:
    def __init__(self, group: Group, real: Any) -> None:
        self._id = group.id

    def _start_coalescing(self) -> None:
        _require(POSE.kind == "cuda", "only NCCL's is known to group collectives")
        _require(self._id not in _open_groups, "coalescing is on already")
        _open_groups[self._id] = []

    def _end_coalescing(self, tasks: list[_Task] | None = None) -> None:
        grouped = _open_groups.pop(self._id)
        spans = sorted((max(task.memory, key=len) for task in grouped), key=lambda span: span.start)
        _require(not any(itertools.starmap(_overlap, itertools.pairwise(spans))), "grouped calls share memory")
        events = [task.start() for task in grouped]
        GROUPS.update(calls=1, collectives=len(grouped))
        if tasks is not None and grouped:
            _require(len(tasks) == len(grouped), "the number of tasks is not that of the collectives")
            for task, event in zip(tasks, events):
                task.event = event


def _backend(group: Group, real: str) -> str:
    return {"cuda": "NCCL", "xpu": "BKCL"}[POSE.kind] if real == "XCCL" else real


def _on_cards(name: str, *arguments: Any, group: Group, **options: Any) -> Any:
    if group.backend == "XCCL":
        return _collective(name, *arguments, group=group, **options)
    return getattr(dist.stream, name)(*arguments, group=group, **options)


def install() -> None:
    answer_property(Group, "backend", _backend)
    answer_property(Group, "process_group", _ProcessGroup)
    for name in ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "alltoall_single"):
        answer(dist.stream, name, functools.partial(_on_cards, name))
