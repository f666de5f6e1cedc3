"""Flat buffers: weights and gradients are views of them, so a bucket travels without a copy."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence

import paddle
from paddle import Tensor

from .. import internals
from ..params.specs import ParamSlice, ParamSpec
from .assignment import OwnedRange, overlaps, stretches
from .transport import Transport


class FlatBuffer:
    """Some parameters of one dtype, end to end, and their fp32 gradients likewise."""

    def __init__(
        self, specs: list[ParamSpec], ranges: Sequence[OwnedRange], transport: Transport, color: Hashable
    ) -> None:
        self.specs, self.ranges = specs, tuple(ranges)
        self.transport, self.color = transport, color
        sizes = [spec.size for spec in specs]
        self._length = sum(sizes)
        self._offsets = dict(zip(specs, itertools.accumulate(sizes, initial=0)))
        self._weights: Tensor | None = None
        self._grads: Tensor | None = None
        self._attached = False
        self._owned = [each.owned(transport.rank, transport.size) for each in ranges]
        self.slices: list[ParamSlice] = []
        """This rank's, at most one of each parameter."""
        for _, member, start, stop in overlaps(sizes, self._owned):
            spec, unit = specs[member], specs[member].layout.unit_size
            first = self.slices.pop().first if self.slices and self.slices[-1].spec is spec else start // unit
            self.slices.append(ParamSlice(spec, first, stop // unit))

    def _home(self, vector: Tensor, spec: ParamSpec) -> Tensor:
        return internals.span(vector, self._offsets[spec], self._offsets[spec] + spec.size)

    def stretches(self) -> Iterator[tuple[ParamSpec, int, int, int]]:
        """What every rank owns, in the buffer's order: a parameter, its elements' start and stop, and the owner."""
        for member, start, stop, owner in stretches(
            [spec.size for spec in self.specs], self.ranges, self.transport.size
        ):
            yield self.specs[member], start, stop, owner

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

    def owned_gradients(self) -> list[Tensor]:
        return [internals.span(self.grads, start, stop) for start, stop in self._owned if start < stop]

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
        # A reduction leaves this rank's own share, or partial sums, in the parts that others own.
        edges = [0, *(edge for start, stop in self._owned if start < stop for edge in (start, stop)), self._length]
        for start, stop in zip(edges[::2], edges[1::2]):
            if start < stop:
                internals.span(self.grads, start, stop).zero_()

    def clear_gradients(self, set_to_zero: bool) -> None:
        if not set_to_zero:
            self._grads, self._attached = None, False
        elif self._grads is not None:
            self._grads.zero_()
