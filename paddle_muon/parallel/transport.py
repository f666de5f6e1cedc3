"""Every collective that the package uses. The same calls run on gloo and on NCCL."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from .. import internals


class Pending:
    """Collectives in flight. Their tensors must not be read or written before `wait()`."""

    def __init__(self, tasks: Sequence[Any] = ()) -> None:
        self._tasks = list(tasks)

    def add(self, other: Pending) -> None:
        self._tasks += other._tasks

    def wait(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.wait()


class Transport:
    """Collectives within one group. Ranks are counted within the group. With no group, a rank is alone."""

    def __init__(self, group: Any = None) -> None:
        self._group = group if group is not None and group.nranks > 1 else None
        self.ranks: tuple[int, ...] = tuple(group.ranks) if self._group else (dist.get_rank(),)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(dist.get_rank())

    def _start(self, collective: Any, *arguments: Any, **options: Any) -> Pending:
        if self._group is None:
            return Pending()
        return Pending([collective(*arguments, group=self._group, sync_op=False, **options)])

    def part(self, vector: Tensor, rank: int) -> Tensor:
        length = vector.shape[0] // self.size
        return internals.span(vector, rank * length, (rank + 1) * length)

    def reduce(self, vector: Tensor, owner: int) -> Pending:
        """Sums into the owner's vector. The others may be left with partial sums."""
        return self._start(dist.stream.reduce, vector, dst=self.ranks[owner])

    def reduce_scatter(self, vector: Tensor) -> Pending:
        """`reduce` of each rank's equal part to that rank."""
        if has_reduce_scatter(self._group):
            return self._start(dist.stream.reduce_scatter, self.part(vector, self.rank), vector)
        pending = Pending()
        for owner in range(self.size):
            pending.add(self.reduce(self.part(vector, owner), owner))
        return pending

    def broadcast(self, vector: Tensor, owner: int) -> Pending:
        return self._start(dist.stream.broadcast, vector, src=self.ranks[owner])

    def all_gather(self, vector: Tensor) -> Pending:
        """`broadcast` of each rank's equal part from that rank."""
        return self._start(dist.stream.all_gather, vector, self.part(vector, self.rank))

    def all_reduce(self, tensor: Tensor, *, maximum: bool = False) -> Pending:
        return self._start(dist.stream.all_reduce, tensor, op=dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM)

    def gather(self, tensor: Tensor, into: list[Tensor] | None, root: int) -> Pending:
        return self._start(dist.stream.gather, tensor, into, dst=self.ranks[root])

    def scatter(self, tensor: Tensor, source: list[Tensor] | None, root: int) -> Pending:
        return self._start(dist.stream.scatter, tensor, source, src=self.ranks[root])

    def share(self, value: Any) -> list[Any]:
        """Every rank's small Python value. It waits for the device, so a routine step never calls it."""
        if self._group is None:
            return [value]
        values: list[Any] = []
        dist.all_gather_object(values, value, group=self._group)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            kind = next(kind for kind in (FileNotFoundError, OSError, ValueError, Exception) if isinstance(error, kind))
            self.share((RuntimeError if kind is Exception else kind, str(error)))
            raise
        for rank, failure in zip(self.ranks, self.share(None)):
            if failure:
                raise failure[0](f"On rank {rank}: {failure[1]}")


def has_reduce_scatter(group: Any) -> bool:
    return group is not None and group.backend.upper() != "GLOO"


@dataclass(frozen=True)
class Topology:
    """This rank's groups."""

    world: Transport
    sharding: Transport
    data: Transport
    tensor: Transport
    stages: int = 1
    stage: int = 0

    @classmethod
    def alone(cls) -> Topology:
        return cls(Transport(), Transport(), Transport(), Transport())

    @classmethod
    def of(cls, hcg: Any) -> Topology:
        if hcg is None or dist.get_world_size() == 1:
            return cls.alone()
        for kind in ("sep", "context"):
            if getattr(hcg, f"get_{kind}_parallel_world_size", lambda: 1)() > 1:
                raise NotImplementedError(
                    f"Muon does not support {kind} parallelism. Use data, sharding, tensor or pipeline parallelism."
                )
        return cls(
            Transport(dist.get_group(0)),
            Transport(hcg.get_sharding_parallel_group()),
            Transport(hcg.get_data_parallel_group()),
            Transport(hcg.get_model_parallel_group()),
            hcg.get_pipe_parallel_world_size(),
            hcg.get_stage_id(),
        )
