"""The passes around the update: over many tensors at once, and over small state, as `state/encodings.py` has it."""

from __future__ import annotations

import triton
import triton.language as tl

from .elementwise_kernels import _offset, _run, _sum_of_squares


@triton.jit
def measure_many(
    x: tl.tensor, squares: tl.tensor, table: tl.tensor, STEP: tl.constexpr, size: tl.tensor, RUN: tl.constexpr
) -> None:
    """Each run's sum of squares, in tensors of one size."""
    tensor, index, inside = _run(size, RUN)
    values = tl.load(x + tl.load(table + tensor) * STEP + index, inside, 0.0).to(tl.float32)
    tl.store(squares + tl.program_id(0), _sum_of_squares(values))


@triton.jit
def checksum(
    x: tl.tensor, sums: tl.tensor, table: tl.tensor, STEP: tl.constexpr, size: tl.tensor, RUN: tl.constexpr
) -> None:
    """Each run's sum of its elements' bits, each times an odd hash of its place in the batch."""
    tensor, index, inside = _run(size, RUN)
    values = tl.load(x + tl.load(table + 2 * tensor) * STEP + index, inside, 0.0)
    mixed = (tl.load(table + 2 * tensor + 1) * STEP + index).to(tl.int32) * 0x2C1B3C6D
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x297A2D39
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) | 1
    tl.store(sums + tl.program_id(0), tl.sum(values.to(tl.int16, bitcast=True).to(tl.int64) * mixed.to(tl.int64)))


@triton.jit
def copy_many(
    targets: tl.tensor, source: tl.tensor, table: tl.tensor, STEP: tl.constexpr, size: tl.tensor, RUN: tl.constexpr
) -> None:
    tensor, index, inside = _run(size, RUN)
    values = tl.load(source + tl.load(table + 2 * tensor + 1) * STEP + index, inside)
    tl.store(targets + tl.load(table + 2 * tensor) * STEP + index, values, inside)


@triton.jit
def _wide_bits(weight: tl.tensor) -> tl.tensor:
    return weight.to(tl.int16, bitcast=True).to(tl.int32) << 16


@triton.jit
def decode_remainders(
    master: tl.tensor, weight: tl.tensor, remainder: tl.tensor, size: tl.tensor, RUN: tl.constexpr
) -> None:
    _, index, inside = _run(size, RUN)
    bits = _wide_bits(tl.load(weight + index, inside)) + tl.load(remainder + index, inside).to(tl.int32)
    tl.store(master + index, bits.to(tl.float32, bitcast=True), inside)


@triton.jit
def encode_remainders(
    master: tl.tensor, weight: tl.tensor, remainder: tl.tensor, size: tl.tensor, RUN: tl.constexpr
) -> None:
    _, index, inside = _run(size, RUN)
    difference = tl.load(master + index, inside).to(tl.int32, bitcast=True) - _wide_bits(
        tl.load(weight + index, inside)
    )
    tl.store(remainder + index, tl.minimum(tl.maximum(difference, -32767), 32767).to(tl.int16), inside)


@triton.jit
def _chunks(
    total: tl.tensor, BATCH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, CUT: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's chunks, their elements' offsets, and which exist. CUT is (rows, columns, chunks, length)."""
    number = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    within = tl.arange(0, TILE[1])[None, :]
    element = (number % CUT[2])[:, None] * CUT[3] + within
    inside = (number < total)[:, None] & (within < CUT[3]) & (element < CUT[0] * CUT[1])
    blocks = _offset(number // CUT[2], BATCH)[:, None]
    return number, blocks + _offset(element // CUT[1], ROWS) + _offset(element % CUT[1], COLS), inside


@triton.jit
def decode_int8(
    values: tl.tensor,
    integers: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    number, at, inside = _chunks(total, BATCH, ROWS, COLS, CUT, TILE)
    scale = tl.load(scales + number, number < total)[:, None]
    tl.store(values + at, tl.load(integers + at, inside).to(tl.float32) * scale, inside)


@triton.jit
def encode_int8(
    values: tl.tensor,
    integers: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CUT: tl.constexpr,
    TILE: tl.constexpr,
    FLOOR: tl.constexpr,
    SLACK: tl.constexpr,
) -> None:
    number, at, inside = _chunks(total, BATCH, ROWS, COLS, CUT, TILE)
    value = tl.load(values + at, inside, 0.0)
    old = tl.load(integers + at, inside, 0).to(tl.float32) * tl.load(scales + number, number < total, 0.0)[:, None]
    exact = tl.max(tl.abs(value), 1) * (1 / 127)
    scale = ((exact.to(tl.int32, bitcast=True) + 128) & -256).to(tl.float32, bitcast=True)
    divisor = tl.maximum(scale, tl.full((), FLOOR, tl.float32))[:, None]
    magnitude, old = tl.abs(value) / divisor, tl.abs(old) / divisor
    nearest = tl.floor(magnitude + 0.5)
    held_up = (magnitude + SLACK < old) & (nearest + SLACK >= old) & (magnitude + SLACK < nearest)
    nearest -= held_up.to(tl.float32)
    tl.debug_barrier()  # Other threads have then read the old scale.
    tl.store(scales + number, scale, number < total)
    tl.store(integers + at, tl.where(value < 0, -nearest, nearest).to(tl.int8), inside)
