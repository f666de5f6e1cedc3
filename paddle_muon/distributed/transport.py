"""Every collective that the package uses. The same calls run on the CPU's gloo, and on a card's NCCL or the like."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._paddle import memory, parallel
from ..core.device import Device


class Pending:
    """Collectives in flight. Their tensors must not be read or written before `wait()`."""

    def __init__(self, calls: Sequence[tuple[Any, Any]] = ()) -> None:
        # Each task with its tensors: Paddle does not keep all of them from being freed and reused meanwhile.
        self._calls = list(calls)

    def add(self, other: Pending) -> None:
        self._calls += other._calls

    def tasks(self) -> list[Any]:
        return [task for task, _ in self._calls]

    def wait(self) -> None:
        calls, self._calls = self._calls, []
        for task, _ in calls:
            task.wait()


class InFlight:
    """Calls that have started, oldest first. On a card it is the stream that waits for them, and not the host."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Pending, int, Callable[[], None] | None]] = deque()
        self._ended = 0
        self._staged = 0
        self._last_call: dict[Hashable, int] = {}

    def add(
        self, pending: Pending, staged: int = 0, then: Callable[[], None] | None = None, keys: Iterable[Hashable] = ()
    ) -> None:
        """A call holds `staged` elements of staging buffers, which `then` empties. `keys` name what it carries."""
        self._calls.append((pending, staged, then))
        self._staged += staged
        self._last_call.update(dict.fromkeys(keys, self._ended + len(self._calls)))

    def wait(self, keys: Iterable[Hashable] | None = None) -> None:
        """For the calls that carry these, or for all."""
        if keys is None:
            last = self._ended + len(self._calls)
        else:
            last = max((self._last_call.get(key, 0) for key in keys), default=0)
        while self._ended < last:
            self._end_oldest()

    def make_room(self, wanted: int, room: int) -> None:
        """Waits until `wanted` more elements can be staged within `room`."""
        while self._staged and self._staged + wanted > room:
            self._end_oldest()

    def _end_oldest(self) -> None:
        pending, staged, then = self._calls.popleft()
        self._ended += 1
        self._staged -= staged
        pending.wait()
        if then:
            then()


class Transport:
    """Collectives within one group. Ranks are counted within the group. With no group, a rank is alone."""

    def __init__(self, group: Any = None) -> None:
        self._group = group if group is not None and group.nranks > 1 else None
        self.ranks: tuple[int, ...] = tuple(group.ranks) if self._group else (dist.get_rank(),)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(dist.get_rank())
        self.backend: str | None = group.backend.lower() if self._group else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transport) and self.ranks == other.ranks

    def __hash__(self) -> int:
        return hash(self.ranks)

    def __deepcopy__(self, memo: Any) -> Transport:
        return self

    def _start(self, collective: Any, *arguments: Any, **options: Any) -> Pending:
        if self._group is None:
            return Pending()
        return Pending([(collective(*arguments, group=self._group, sync_op=False, **options), arguments)])

    def part(self, vector: Tensor, rank: int) -> Tensor:
        length = vector.shape[0] // self.size
        return memory.span(vector, rank * length, (rank + 1) * length)

    def reduce(self, vector: Tensor, owner: int) -> Pending:
        """Sums into the owner's vector. The others may be left with partial sums."""
        return self._start(dist.stream.reduce, vector, dst=self.ranks[owner])

    def reduce_scatter(self, vector: Tensor) -> Pending:
        """`reduce` of each rank's equal part to that rank."""
        if self.backend != "gloo":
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

    def reduce_to_owners(self, parts: Sequence[tuple[Tensor, int | None]]) -> Pending:
        """For each (vector, owner) a `reduce`, or with None for the owner a `reduce_scatter`, all in one call."""
        return self._in_one_call(parts, self.reduce, self.reduce_scatter)

    def send_from_owners(self, parts: Sequence[tuple[Tensor, int | None]]) -> Pending:
        """Likewise with `broadcast` and `all_gather`."""
        return self._in_one_call(parts, self.broadcast, self.all_gather)

    def _in_one_call(
        self,
        parts: Sequence[tuple[Tensor, int | None]],
        owned: Callable[[Tensor, int], Pending],
        shared: Callable[[Tensor], Pending],
    ) -> Pending:
        """Only NCCL groups them. Paddle ignores the request for a plug-in, and XPU's groups may not take them."""
        pending = Pending()
        with contextlib.ExitStack() as group:
            if self.backend == "nccl" and len(parts) > 1:
                group.enter_context(parallel.grouped_collectives(self._group, pending.tasks))
            for vector, owner in parts:
                pending.add(shared(vector) if owner is None else owned(vector, owner))
        return pending

    @property
    def machines(self) -> list[str]:
        """The address of each rank's machine, as the launcher gave it."""
        endpoints = dist.ParallelEnv().trainer_endpoints
        return [endpoints[rank].rpartition(":")[0] if rank < len(endpoints) else "" for rank in self.ranks]

    def all_reduce(self, tensor: Tensor, *, maximum: bool = False) -> Pending:
        return self._start(dist.stream.all_reduce, tensor, op=dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM)

    def all_to_all(self, incoming: Tensor, outgoing: Tensor) -> Pending:
        """Sends each rank its equal part of `outgoing`, and fills `incoming` with one part from each rank.

        It serves where a gather would: NCCL's gather in Paddle uses a temporary after freeing it, and XPU has none.
        """
        if self.backend != "gloo":
            return self._start(dist.stream.alltoall_single, incoming, outgoing)
        pending, parts = Pending(), [self.part(outgoing, rank) for rank in range(self.size)]
        for sender, source in enumerate(self.ranks):
            given = parts if sender == self.rank else None
            pending.add(self._start(dist.stream.scatter, self.part(incoming, sender), given, src=source))
        return pending

    @property
    def takes_unequal_parts(self) -> bool:
        """Paddle's gloo has no all-to-all, and with XPU and older plug-ins it is only known to take equal parts."""
        return self.backend == "nccl" or (self.backend == "xccl" and parallel.PLUG_INS_SPLIT_UNEQUALLY)

    def all_to_all_unequal(self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]) -> Pending:
        """With these many elements from and to each rank."""
        return self._start(dist.stream.alltoall_single, incoming, outgoing, received, sent)

    def carries(self, device: Device) -> bool:
        """Whether its collectives take tensors on that device. Given others, they crash the process."""
        return self.backend is None or device.is_cpu == (self.backend == "gloo")

    def share(self, value: Any) -> list[Any]:
        """Every rank's small Python value. It waits for the device, so a routine step never calls it."""
        if self._group is None:
            return [value]
        values: list[Any] = []
        with memory.place_guard(self._place()):  # The value travels in a tensor on the default device.
            dist.all_gather_object(values, value, group=self._group)
        return values

    def _place(self) -> Any:
        """The default place if the group can use it, else the one that the launcher gave this rank."""
        if self.carries(Device.default()):
            return Device.default().place
        if self.backend == "gloo":
            return paddle.CPUPlace()
        given = dist.ParallelEnv()
        if self.backend == "xccl":
            return paddle.CustomPlace(given.device_type, given.device_id)
        if self.backend == "bkcl":
            return paddle.XPUPlace(given.device_id)
        return paddle.CUDAPlace(given.device_id)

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
