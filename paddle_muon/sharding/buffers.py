"""Flat buffers: weights and gradients are views of them, so a bucket travels without a copy."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from .. import internals
from ..parallel.transport import Pending, Transport
from ..params.entries import Entry
from ..step.pieces import Piece
from .plan import Bucket, overlaps


class FlatBuffer:
    """Some parameters of one dtype, end to end, and their fp32 gradients likewise."""

    def __init__(self, entries: list[Entry], buckets: Sequence[Bucket], transport: Transport) -> None:
        self.entries = entries
        self.transport = transport
        sizes = [entry.size for entry in entries]
        self._length = sum(sizes)
        self._offsets = dict(zip(entries, itertools.accumulate(sizes, initial=0)))
        self._weights: Tensor | None = None
        self._grads: Tensor | None = None
        self._attached = False
        self.parcels = [Parcel(self, bucket) for bucket in buckets]
        for number, member, _, _ in overlaps(sizes, [(bucket.start, bucket.stop) for bucket in buckets]):
            self.parcels[number].entries.append(entries[member])
        for number, member, start, stop in overlaps(sizes, [parcel.owned for parcel in self.parcels]):
            unit = entries[member].layout.unit_size
            self.parcels[number].pieces.append(Piece(entries[member], start // unit, stop // unit))

    def _home(self, vector: Tensor, entry: Entry) -> Tensor:
        return internals.span(vector, self._offsets[entry], self._offsets[entry] + entry.size)

    def _is_home(self, tensor: Tensor, vector: Tensor | None, entry: Entry) -> bool:
        if vector is None or tensor.is_selected_rows() or not tensor.is_contiguous():
            return False
        return tensor.data_ptr() == vector.data_ptr() + self._offsets[entry] * vector.element_size()

    @property
    def weights(self) -> Tensor:
        if self._weights is None:
            self._weights = paddle.empty([self._length], self.entries[0].param.dtype)
        return self._weights

    @property
    def grads(self) -> Tensor:
        if self._grads is None:
            self._grads = paddle.zeros([self._length], "float32")
        return self._grads

    def gather_weights(self, *, copy: bool = True) -> None:
        """Moves in any parameter that is not a view of the buffer."""
        for entry in self.entries:
            if not (copy and self._is_home(entry.param, self._weights, entry)):
                home = self._home(self.weights, entry)
                if copy:
                    paddle.assign(internals.flat(entry.param), home)
                internals.rehome(entry.param, home)

    def release_weights(self) -> None:
        for entry in self.entries:
            internals.release(entry.param)
        self._weights = None

    def gradient(self, entry: Entry) -> Tensor:
        return self._home(self.grads, entry)

    def take_gradient(self, entry: Entry, grad: Tensor | None) -> None:
        """Puts this rank's gradient, or zeros, in the buffer."""
        if grad is None:
            self.gradient(entry).zero_()
        elif not self._is_home(grad, self._grads, entry):
            internals.write(self.gradient(entry), internals.densify(grad, entry.param.shape))
            self.attach(entry)

    def attach(self, entry: Entry) -> None:
        """Lets later backward passes write to the buffer directly, where the gradient is to be fp32 and dense."""
        param, grad = entry.param, internals.gradient(entry.param)
        if hasattr(param, "main_grad") and param._grad_ivar() is None:
            fits = grad is None or grad.dtype == paddle.float32
        else:
            # master_grad turns a half-precision gradient into a new fp32 one, unless it finds that done.
            is_fp32 = (param if grad is None else grad).dtype == paddle.float32 or internals.uses_master_grad()
            fits = is_fp32 and not hasattr(param, "main_grad")
        if fits and (grad is None or not grad.is_selected_rows()):
            internals.attach_gradient(param, self.gradient(entry))
            self._attached = True

    def holds_gradient(self, entry: Entry) -> bool:
        grad = internals.gradient(entry.param)
        return grad is not None and self._is_home(grad, self._grads, entry)

    def end_step(self) -> None:
        """Leaves the gradients so that another backward pass and reduction would add to them correctly."""
        if not self._attached:
            self._grads = None
            return
        for parcel in self.parcels:
            start, stop = parcel.owned
            # A reduction leaves this rank's own share, or partial sums, in the parts that others own.
            for lo, hi in ((parcel.bucket.start, start), (stop, parcel.bucket.stop)):
                if lo < hi:
                    internals.span(self.grads, lo, hi).zero_()

    def clear_gradients(self, set_to_zero: bool) -> None:
        if not set_to_zero:
            self._grads, self._attached = None, False
        elif self._grads is not None:
            self._grads.zero_()


@dataclass(eq=False)
class Parcel:
    """One bucket of one buffer."""

    buffer: FlatBuffer
    bucket: Bucket
    entries: list[Entry] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    """This rank's."""

    @property
    def owned(self) -> tuple[int, int]:
        return self.bucket.owned(self.buffer.transport.rank, self.buffer.transport.size)

    def owned_gradient(self) -> Tensor:
        return internals.span(self.buffer.grads, *self.owned)

    def reduce_gradients(self) -> Pending:
        transport, owner = self.buffer.transport, self.bucket.owner
        vector = internals.span(self.buffer.grads, self.bucket.start, self.bucket.stop)
        return transport.reduce_scatter(vector) if owner is None else transport.reduce(vector, owner)

    def send_weights(self) -> Pending:
        transport, owner = self.buffer.transport, self.bucket.owner
        vector = internals.span(self.buffer.weights, self.bucket.start, self.bucket.stop)
        return transport.all_gather(vector) if owner is None else transport.broadcast(vector, owner)
