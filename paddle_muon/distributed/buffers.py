"""Flat buffers: weights and gradients are views of them, so a bucket travels without a copy."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSlice, ParamSpec
from .assignment import BucketRange, overlaps
from .transport import Pending, Transport


class FlatBuffer:
    """Some parameters of one dtype, end to end, and their fp32 gradients likewise."""

    def __init__(self, specs: list[ParamSpec], buckets: Sequence[BucketRange], transport: Transport) -> None:
        self.specs = specs
        self.transport = transport
        sizes = [spec.size for spec in specs]
        self._length = sum(sizes)
        self._offsets = dict(zip(specs, itertools.accumulate(sizes, initial=0)))
        self._weights: Tensor | None = None
        self._grads: Tensor | None = None
        self._attached = False
        self.buckets = [CommBucket(self, bucket) for bucket in buckets]
        for number, member, _, _ in overlaps(sizes, [(bucket.start, bucket.stop) for bucket in buckets]):
            self.buckets[number].specs.append(specs[member])
        for number, member, start, stop in overlaps(sizes, [bucket.owned for bucket in self.buckets]):
            unit = specs[member].layout.unit_size
            self.buckets[number].slices.append(ParamSlice(specs[member], start // unit, stop // unit))

    def _home(self, vector: Tensor, spec: ParamSpec) -> Tensor:
        return internals.span(vector, self._offsets[spec], self._offsets[spec] + spec.size)

    def stretches(self) -> Iterator[tuple[ParamSpec, int, int, int]]:
        """What every rank owns, in the buffer's order: a parameter, its elements' start and stop, and the owner."""
        ranks = self.transport.size
        owners = [
            (b.range, r) for b in self.buckets for r in (range(ranks) if b.range.owner is None else [b.range.owner])
        ]
        ranges = [bucket.owned(rank, ranks) for bucket, rank in owners]
        for number, member, start, stop in overlaps([spec.size for spec in self.specs], ranges):
            yield self.specs[member], start, stop, owners[number][1]

    def _is_home(self, tensor: Tensor, vector: Tensor | None, spec: ParamSpec) -> bool:
        if vector is None or tensor.is_selected_rows() or not tensor.is_contiguous():
            return False
        return tensor.data_ptr() == vector.data_ptr() + self._offsets[spec] * vector.element_size()

    @property
    def weights(self) -> Tensor:
        if self._weights is None:
            self._weights = paddle.empty([self._length], self.specs[0].param.dtype)
        return self._weights

    @property
    def grads(self) -> Tensor:
        if self._grads is None:
            self._grads = paddle.zeros([self._length], "float32")
        return self._grads

    def gather_weights(self, *, copy: bool = True) -> None:
        """Moves in any parameter that is not a view of the buffer."""
        for spec in self.specs:
            if not (copy and self._is_home(spec.param, self._weights, spec)):
                home = self._home(self.weights, spec)
                if copy:
                    paddle.assign(internals.flat(spec.param), home)
                internals.rehome(spec.param, home)

    def release_weights(self) -> None:
        for spec in self.specs:
            internals.release(spec.param)
        self._weights = None

    def gradient(self, spec: ParamSpec) -> Tensor:
        return internals.shaped(self._home(self.grads, spec), spec.shape)

    def take_gradient(self, spec: ParamSpec, grad: Tensor | None) -> None:
        """Puts this rank's gradient, or zeros, in the buffer."""
        if grad is None:
            self.gradient(spec).zero_()
        elif not self._is_home(grad, self._grads, spec):
            internals.write(self.gradient(spec), internals.densify(grad, spec.shape))
            self.attach(spec)

    def attach(self, spec: ParamSpec) -> None:
        """Lets later backward passes write to the buffer directly, where the gradient is to be fp32 and dense."""
        param, grad = spec.param, internals.gradient(spec.param)
        if hasattr(param, "main_grad") and not internals.has_plain_gradient(param):
            fits = grad is None or grad.dtype == paddle.float32
        else:
            # master_grad turns a half-precision gradient into a new fp32 one, unless it finds that done.
            is_fp32 = (param if grad is None else grad).dtype == paddle.float32 or internals.uses_master_grad()
            fits = is_fp32 and not hasattr(param, "main_grad")
        if fits and (grad is None or not grad.is_selected_rows()):
            internals.attach_gradient(param, self.gradient(spec))
            self._attached = True

    def holds_gradient(self, spec: ParamSpec) -> bool:
        grad = internals.gradient(spec.param)
        return grad is not None and self._is_home(grad, self._grads, spec)

    def end_step(self) -> None:
        """Leaves the gradients so that another backward pass and reduction would add to them correctly."""
        if not self._attached:
            self._grads = None
            return
        for bucket in self.buckets:
            start, stop = bucket.owned
            # A reduction leaves this rank's own share, or partial sums, in the parts that others own.
            for lo, hi in ((bucket.range.start, start), (stop, bucket.range.stop)):
                if lo < hi:
                    internals.span(self.grads, lo, hi).zero_()

    def clear_gradients(self, set_to_zero: bool) -> None:
        if not set_to_zero:
            self._grads, self._attached = None, False
        elif self._grads is not None:
            self._grads.zero_()


@dataclass(eq=False)
class CommBucket:
    """A stretch of a flat buffer that travels in one collective."""

    buffer: FlatBuffer
    range: BucketRange
    specs: list[ParamSpec] = field(default_factory=list)
    slices: list[ParamSlice] = field(default_factory=list)
    """This rank's."""

    @property
    def owned(self) -> tuple[int, int]:
        return self.range.owned(self.buffer.transport.rank, self.buffer.transport.size)

    def owned_gradient(self) -> Tensor:
        return internals.span(self.buffer.grads, *self.owned)

    def reduce_gradients(self) -> Pending:
        transport, owner = self.buffer.transport, self.range.owner
        vector = internals.span(self.buffer.grads, self.range.start, self.range.stop)
        return transport.reduce_scatter(vector) if owner is None else transport.reduce(vector, owner)

    def send_weights(self) -> Pending:
        transport, owner = self.buffer.transport, self.range.owner
        vector = internals.span(self.buffer.weights, self.range.start, self.range.stop)
        return transport.all_gather(vector) if owner is None else transport.broadcast(vector, owner)
