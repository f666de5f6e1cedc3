"""How a slot of the state rests between steps. While it is lent it is fp32, or bf16 for the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import paddle
from paddle import Tensor

from .._paddle import kernels, memory
from ..backends.base import TINY, StateKernels
from ..backends.paddle_ops import read_blocks, write_blocks
from ..core.device import Device
from ..core.layout import BlockView, Layout
from ..core.options import Options
from ..params.specs import ParamSpec
from ..rules.base import Slot
from .store import State

MASTER = "master"
Weights = Callable[[], Tensor]
"""Gives the batch's weights as one vector."""

_SLACK = 1e-4  # Well above the rounding error of a number up to 127.
_SCALED_TOGETHER = 256  # The most elements that share one scale, which so costs 1.6% of their bytes.


class Encoding:
    """A plain array: fp32, as the rules use it, or rounded to a narrower dtype."""

    def __init__(self, slot: Slot, dtype: str = "float32") -> None:
        self.slots = [replace(slot, dtype=dtype)]
        """What is stored."""

    def decode(self, stored: State, weights: Weights, fused: StateKernels | None) -> Tensor:
        """`fused` is given only in a step, whose kernels take a plain array as it is."""
        return stored[self.slots[0].name] if fused else memory.fp32(stored[self.slots[0].name])

    def encode(self, values: Tensor, stored: State, weights: Weights, fused: StateKernels | None) -> None:
        """Encoding what was just decoded changes nothing, so checkpoints can hold fp32 and still resume exactly."""
        if values is not stored[self.slots[0].name]:
            memory.write(stored[self.slots[0].name], values)


class Int8(Encoding):
    """Integers from -127 to 127, times a scale for each short chunk that follows from its largest magnitude.

    A chunk lies within one of Muon's blocks. Each of those is normalised alone, so beside a larger neighbour one
    would lose its momentum.
    """

    def __init__(self, slot: Slot, layout: Layout) -> None:
        self._layout = layout
        self.slots = [replace(slot, name=f"{slot.name}_int8", dtype="int8")]
        for number, view in enumerate(layout.views):
            scales = view.shape[0] * _chunks(view)[0]
            self.slots.append(Slot(f"{slot.name}_scales{number}", scales, (layout.units, scales), None))

    def _views(self, stored: State) -> Iterator[tuple[BlockView, Tensor]]:
        """Over the whole batch, each with its scales as a column."""
        units = stored[self.slots[0].name].shape[0] // self._layout.unit_size
        for view, slot in zip(self._layout.views, self.slots[1:]):
            yield (
                view.repeated(units, self._layout.unit_size),
                memory.shaped(stored[slot.name], [units * slot.unit_size, 1]),
            )

    def decode(self, stored: State, weights: Weights, fused: StateKernels | None) -> Tensor:
        if fused:
            return self._by_kernel(paddle.empty(stored[self.slots[0].name].shape, "float32"), stored, fused, None)
        values = stored[self.slots[0].name].astype("float32")
        for view, scales in self._views(stored):
            _write_chunks(values, view, _read_chunks(values, view) * scales)
        return values

    def encode(self, values: Tensor, stored: State, weights: Weights, fused: StateKernels | None) -> None:
        if fused:
            self._by_kernel(values, stored, fused, _SLACK)
            return
        integers, before = paddle.empty_like(values), stored[self.slots[0].name].astype("float32")
        for view, scales in self._views(stored):
            chunks, old = _read_chunks(values, view), (_read_chunks(before, view) * scales).abs_()
            exact = kernels.row_norms(chunks, float("inf")) * (1 / 127)
            # With 8 fewer bits, a scale's multiples are exact, and so give the same scale again.
            rounded = paddle.bitwise_and(_bits(exact) + _integer(128), _integer(-256))
            memory.write(scales, rounded.view("float32"))
            divisors = paddle.maximum(scales, paddle.full([], TINY, "float32"))
            _write_chunks(integers, view, _rounded(chunks / divisors, old.divide_(divisors)))
        memory.write(stored[self.slots[0].name], integers)

    def _by_kernel(self, values: Tensor, stored: State, fused: StateKernels, slack: float | None) -> Tensor:
        for view, scales in self._views(stored):
            fused.int8(values, stored[self.slots[0].name], scales, view, _chunks(view)[1], slack)
        return values


def _rounded(values: Tensor, old: Tensor) -> Tensor:
    """To the nearest integer, but a magnitude that has fallen below `old` never back up to it.

    Otherwise 0.95 times a small integer would round to itself, and a momentum with no gradient would never decay.
    """
    magnitudes = values.abs()
    nearest = magnitudes.round()
    held_up = paddle.logical_and(magnitudes + _SLACK < old, nearest + _SLACK >= old)
    held_up = paddle.logical_and(held_up, magnitudes + _SLACK < nearest)
    return nearest.subtract_(held_up.astype("float32")).multiply_(values.sign())


def _chunks(view: BlockView) -> tuple[int, int]:
    """How many each block has, and their length. The last is filled up with zeros."""
    size = view.shape[1] * view.shape[2]
    count = -(-size // _SCALED_TOGETHER)
    return count, -(-size // count)


def _read_chunks(vector: Tensor, view: BlockView) -> Tensor:
    (blocks, rows, cols), (count, length) = view.shape, _chunks(view)
    flat = memory.shaped(read_blocks(vector, view), [blocks, rows * cols])
    if count * length > rows * cols:
        flat = paddle.concat([flat, paddle.zeros([blocks, count * length - rows * cols], "float32")], 1)
    return memory.shaped(flat, [blocks * count, length])


def _write_chunks(vector: Tensor, view: BlockView, chunks: Tensor) -> None:
    (blocks, rows, cols), (count, length) = view.shape, _chunks(view)
    unpadded = memory.strided(memory.flat(chunks), 0, ((blocks, count * length), (rows * cols, 1)))
    write_blocks(vector, view, unpadded.contiguous())


class Remainder(Encoding):
    """A bf16 weight's master, as the difference between its fp32 bits and the weight's."""

    def __init__(self, slot: Slot) -> None:
        self.slots = [replace(slot, name=f"{MASTER}_remainder", dtype="int16")]

    def decode(self, stored: State, weights: Weights, fused: StateKernels | None) -> Tensor:
        if fused:
            master = paddle.empty(stored[self.slots[0].name].shape, "float32")
            fused.remainders(master, weights(), stored[self.slots[0].name], encode=False)
            return master
        bits = _bits(weights().astype("float32")) + stored[self.slots[0].name].astype("int32")
        return memory.flat(bits.view("float32"))

    def encode(self, values: Tensor, stored: State, weights: Weights, fused: StateKernels | None) -> None:
        """The weights must be `values`, rounded. A value halfway between two of them loses its last bit."""
        if fused:
            fused.remainders(values, weights(), stored[self.slots[0].name], encode=True)
            return
        difference = _bits(values) - _bits(weights().astype("float32"))
        memory.write(
            stored[self.slots[0].name], paddle.minimum(paddle.maximum(difference, _integer(-32767)), _integer(32767))
        )


def _bits(values: Tensor) -> Tensor:
    """Of fp32 values. Paddle keeps a slice's offset only in a view whose dtype is as wide."""
    return values.view("int32")


def _integer(value: int) -> Tensor:
    return paddle.full([], value, "int32")


def encoding_for(spec: ParamSpec, slot: Slot, options: Options) -> Encoding:
    if slot.name == MASTER and options.compact_master:
        if spec.param.dtype != paddle.bfloat16:
            raise ValueError(
                f"{spec.name} is float16, which is not the upper half of a float32. Train in bfloat16, or leave out "
                "compact_master."
            )
        return Remainder(slot)
    if slot.name != "moment1" or not spec.is_muon:
        return Encoding(slot)
    if options.momentum_dtype != "int8":
        return Encoding(slot, options.momentum_dtype)
    if spec.layout.callback:
        raise ValueError(
            f'{spec.name} has a split_concat_func, which hides its blocks from momentum_dtype="int8". Declare its '
            'layout with QKVInfo, FFNInfo, MLAInfo or Blocks, or use "bfloat16".'
        )
    if cut := spec.state_slice:  # Each cell of the slice stands for a block.
        width = spec.layout.cell_width(cut.length)
        return Int8(slot, Layout((BlockView(0, ((cut.length // width, width),), (), ((width, 1),)),), cut.ranks))
    return Int8(slot, spec.layout)


def require_encodable(options: Options, device: Device) -> None:
    needs = {
        "momentum_dtype": options.momentum_dtype,
        "compact_master": "int16" if options.compact_master else "float32",
    }
    for name, dtype in needs.items():
        if dtype != "float32" and not device.has_kernel("cast", dtype):
            raise NotImplementedError(f"{name} needs {dtype}, which Paddle cannot cast on {device.name}. Leave it out.")
    if options.compact_master and not device.rounds_to_nearest:
        raise NotImplementedError(
            f"compact_master needs bfloat16 to round to nearest, and on {device.name} it does not."
        )
