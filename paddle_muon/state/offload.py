"""Stores that keep state off the device, and bring in one batch while they fetch the next."""

from __future__ import annotations

import errno
import itertools
import mmap
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import memory
from ..core.device import Device
from ..core.notices import warn
from ..core.validation import require_choice
from .store import Sizes, State, StateRange, Store

_MIB = 1 << 20


def default_group_bytes(offload: str | None, device: Device) -> int:
    """Offload holds two batches of state, so they must be small. A GPU needs larger ones to stay busy."""
    if offload is None:
        return 256 * _MIB
    if device.is_cpu:
        return 4 * _MIB
    return 32 * _MIB


def make_store(offload: str | None, directory: Any, device: Device) -> Store:
    require_choice("offload", offload, (None, "host", "disk"))
    if (offload == "disk") != (directory is not None):
        raise ValueError('offload="disk" and offload_dir go together. Give both, or neither.')
    if offload == "disk":
        return DiskStore(os.fspath(directory), device)
    if offload is None:
        return Store()
    if device.is_cpu:
        warn('offload="host" has nothing to gain on CPU, where state is in host memory already. See offload="disk".')
        return Store()
    return HostStore(device)


class _OffloadedStore(Store):
    _arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy.deepcopy`: the copy gets a stream or a file of its own."""
        return type(self), self._arguments, [(key, self.home(key)) for key in self._homes] or None

    def __setstate__(self, homes: list[tuple[Hashable, State]]) -> None:
        self.add(
            {key: {slot: (x.shape[0], memory.dtype_name(x.dtype)) for slot, x in state.items()} for key, state in homes}
        )
        for key, state in homes:
            for slot, home in self.home(key).items():
                memory.write(home, state[slot])


class HostStore(_OffloadedStore):
    """State in host memory. Two device buffers take turns: one is lent while a second stream refills the other."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device, self._arguments = device, (device,)
        try:
            self._stream = paddle.device.Stream(device.place)
        except (TypeError, RuntimeError, OSError) as error:
            raise NotImplementedError(
                f'offload="host" copies on a second stream, which Paddle {paddle.__version__} cannot make on '
                f'{device.name}. Use offload="disk".'
            ) from error
        # Recorded again and again: on a plug-in device, dropping an event makes the host wait for it.
        self._computed, self._copied = device.new_event(), device.new_event()
        weakref.finalize(self, self._stream.synchronize)  # Before the memory that copies may still write to is freed.

    def add(self, sizes: dict[Hashable, Sizes]) -> None:
        try:
            super().add(sizes)
        except (MemoryError, OSError) as error:
            cause = str(error).rstrip(".")
        else:
            return
        # Outside the handler, whose traceback would keep the memory that was found.
        needed = sum(_bytes(slots)[1] for slots in sizes.values())
        raise MemoryError(
            f'offload="host" needs {needed / _MIB:,.1f} MiB of pinned host memory on this rank, and there is not so '
            f'much ({cause}). Nothing was updated. Make room, or use offload="disk" or momentum_dtype="bfloat16".'
        )

    def _zeros(self, length: int, dtype: str) -> Tensor:
        return self._device.host_zeros(length, dtype)

    def home(self, key: Hashable) -> State:
        self.synchronize()
        # As CPU tensors: Paddle's operators would move pinned ones to the card instead of writing to them.
        return {slot: memory.as_cpu_tensor(vector) for slot, vector in self._homes[key].items()}

    def synchronize(self) -> None:
        self._stream.synchronize()

    def clear(self) -> None:
        self.synchronize()  # Copies in flight still write to the host memory.
        super().clear()

    def lend(self, ranges: Sequence[StateRange], *, write: bool = True) -> Generator[State, None, None]:
        if not ranges:
            return
        computing, longest = paddle.device.current_stream(self._device.place), Counter[str]()
        for part in ranges:
            longest |= _end_to_end(part.sizes)[1]
        buffers = [{dtype: paddle.empty([length], dtype) for dtype, length in longest.items()} for _ in ranges[:2]]

        def lent(number: int) -> State:
            sizes, own = ranges[number].sizes, buffers[number % 2]
            return {
                slot: memory.span(own[sizes[slot][1]], at, at + sizes[slot][0])
                for slot, at in _end_to_end(sizes)[0].items()
            }

        def copy(number: int, inwards: bool) -> None:
            """Queues it behind earlier copies and all computation so far."""
            state, part = lent(number), ranges[number]
            self._stream.wait_event(computing.record_event(self._computed))
            with paddle.device.stream_guard(self._stream):
                for slot, home in part.of(self._homes[part.key]).items():
                    memory.transfer(*((state[slot], home) if inwards else (home, state[slot])), blocking=False)

        try:
            copy(0, inwards=True)
            self._stream.record_event(self._copied)
            for number in range(len(ranges)):
                computing.wait_event(self._copied)
                if number + 1 < len(ranges):  # Copies keep their order, so this follows that buffer's write-back.
                    copy(number + 1, inwards=True)
                    self._stream.record_event(self._copied)
                yield lent(number)
                if write:
                    copy(number, inwards=False)
        finally:  # Only then may the allocator give the buffers to someone else.
            computing.wait_event(self._stream.record_event(self._copied))


def _padded(length: int) -> int:
    return -(-length // 256) * 256  # GPU kernels read aligned vectors faster.


def _end_to_end(sizes: Sizes) -> tuple[dict[str, int], Counter[str]]:
    """Where each vector starts in a buffer for its dtype, and the lengths of those buffers."""
    starts, ends = {}, Counter[str]()
    for slot, (length, dtype) in sizes.items():
        starts[slot] = ends[dtype]
        ends[dtype] += _padded(length)
    return starts, ends


def _bytes(sizes: Sizes) -> tuple[dict[str, int], int]:
    """Where each vector starts in one buffer of bytes, and its length."""
    lengths = (_padded(length * memory.numpy_dtype(dtype).itemsize) for length, dtype in sizes.values())
    *starts, end = itertools.accumulate(lengths, initial=0)
    return dict(zip(sizes, starts)), end


def _arrays(buffer: np.ndarray, sizes: Sizes) -> dict[str, np.ndarray]:
    starts = _bytes(sizes)[0]
    return {
        slot: np.frombuffer(buffer, memory.numpy_dtype(dtype), n, starts[slot]) for slot, (n, dtype) in sizes.items()
    }


class DiskStore(_OffloadedStore):
    """State in a scratch file. The file has no name, so jobs cannot collide and nothing is left after a kill."""

    on_disk = True

    def __init__(self, directory: str, device: Device) -> None:
        super().__init__()
        self._directory = os.path.expanduser(directory)
        self._device, self._arguments = device, (directory, device)
        self._open()

    def _open(self) -> None:
        try:
            os.makedirs(self._directory, exist_ok=True)
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            message = f"Cannot write to offload_dir={self._directory!r} ({error.strerror}). Choose another directory."
            raise OSError(error.errno, message) from None
        self._records: dict[Hashable, tuple[int, Sizes]] = {}
        self._end = 0
        self._mapped: np.ndarray | None = None

    def clear(self) -> None:
        super().clear()
        self._file.close()
        self._open()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def add(self, sizes: dict[Hashable, Sizes]) -> None:
        records, end = {}, self._end
        for key, slots in sizes.items():
            records[key] = (end, slots)
            end += -(-_bytes(slots)[1] // mmap.PAGESIZE) * mmap.PAGESIZE
        try:  # Reserving the blocks now finds a full disk before any weight changes.
            _reserve(self._file.fileno(), self._end, end - self._end)
        except OSError as error:
            self._file.truncate(self._end)
            raise OSError(
                error.errno,
                f"offload_dir={self._directory!r} has no room for {(end - self._end) / _MIB:,.1f} MiB of optimizer "
                f"state ({error.strerror}). Free some space, or choose another directory.",
            ) from None
        self._records |= records
        self._homes |= {key: {} for key in records}  # `home` maps them when they are asked for.
        self._end, self._mapped = end, None

    def home(self, key: Hashable) -> State:
        if self._mapped is None:
            self._mapped = np.frombuffer(mmap.mmap(self._file.fileno(), self._end), np.uint8)
        offset, sizes = self._records[key]
        return {slot: memory.from_numpy(array) for slot, array in _arrays(self._mapped[offset:], sizes).items()}

    def _transfer(self, call: Any, part: StateRange, buffer: np.ndarray) -> None:
        record, sizes = self._records[part.key]
        in_file = _bytes(sizes)[0]
        for slot, array in _arrays(buffer, part.sizes).items():
            offset, left = record + in_file[slot] + array.itemsize * part.starts[slot], array.data.cast("B")
            while left:
                done = call(self._file.fileno(), [left], offset)
                if not done:
                    raise OSError(errno.EIO, f"The scratch file in {self._directory!r} ends early.")
                left, offset = left[done:], offset + done

    def lend(self, ranges: Sequence[StateRange], *, write: bool = True) -> Generator[State, None, None]:
        if not ranges:
            return
        buffers = [np.empty(max(_bytes(part.sizes)[1] for part in ranges), np.uint8) for _ in ranges[:2]]
        # One thread, so a buffer's write-back ends before its next read begins.
        with ThreadPoolExecutor(1) as disk:
            arriving = disk.submit(self._transfer, os.preadv, ranges[0], buffers[0])
            writes = []
            for number, part in enumerate(ranges):
                arriving.result()
                if number + 1 < len(ranges):
                    arriving = disk.submit(self._transfer, os.preadv, ranges[number + 1], buffers[1 - number % 2])
                host = {slot: memory.from_numpy(x) for slot, x in _arrays(buffers[number % 2], part.sizes).items()}
                lent = {slot: self._device.fetch(vector) for slot, vector in host.items()}
                yield lent
                if write:
                    if not self._device.is_cpu:
                        for slot, vector in host.items():
                            memory.write(vector, lent[slot])
                    writes.append(disk.submit(self._transfer, os.pwritev, part, buffers[number % 2]))
            for written in writes:
                written.result()


def _reserve(descriptor: int, start: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, size)
        return
    for offset in range(start, start + size, _MIB):
        os.pwrite(descriptor, bytes(min(_MIB, start + size - offset)), offset)
