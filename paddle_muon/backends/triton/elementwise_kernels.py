"""The passes over whole matrices that come before and after the products.

Each program takes one tile. ROWS and COLS are a view's (size, stride) pairs. They are compile-time constants because a
model has few layouts, and the compiler can then prove which accesses are contiguous. `table` says where each block
starts in two arrays, so that one launch reaches all of a batch's tensors.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _offset(index: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """Where element `index` of an axis lies."""
    offset = tl.zeros(index.shape, tl.int64)
    for d in tl.static_range(len(DIMS) - 1, 0, -1):
        offset += (index % DIMS[d][0]).to(tl.int64) * DIMS[d][1]
        index = index // DIMS[d][0]
    return offset + index.to(tl.int64) * DIMS[0][1]


@triton.jit
def _tile(
    ROWS: tl.constexpr, COLS: tl.constexpr, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets within its block and in contiguous blocks of SHAPE, and which of them exist."""
    down: tl.constexpr = (SHAPE[0] + TILE[0] - 1) // TILE[0]
    across: tl.constexpr = (SHAPE[1] + TILE[1] - 1) // TILE[1]
    program = tl.program_id(0)
    block = _block(SHAPE, TILE)
    i = program // across % down * TILE[0] + tl.arange(0, TILE[0])
    j = program % across * TILE[1] + tl.arange(0, TILE[1])
    strided = _offset(i, ROWS)[:, None] + _offset(j, COLS)[None, :]
    packed = (block.to(tl.int64) * SHAPE[0] + i[:, None]) * SHAPE[1] + j[None, :]
    return strided, packed, (i[:, None] < SHAPE[0]) & (j[None, :] < SHAPE[1])


@triton.jit
def _block(SHAPE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The number of this program's block."""
    return tl.program_id(0) // (((SHAPE[0] + TILE[0] - 1) // TILE[0]) * ((SHAPE[1] + TILE[1] - 1) // TILE[1]))


@triton.jit
def _sum_of_squares(x: tl.tensor) -> tl.tensor:
    # float64 holds the square of every fp32 number, and is free in a pass that waits for memory.
    wide = x.to(tl.float64)
    return tl.sum(wide * wide)


@triton.jit
def advance(
    grad: tl.tensor,
    moment: tl.tensor,
    direction: tl.tensor,
    squares: tl.tensor,
    grad_squares: tl.tensor,
    grad_scale: tl.tensor,
    momenta: tl.tensor,
    momentum: tl.float32,
    complement: tl.float32,
    SCALE_STRIDE: tl.constexpr,
    NESTEROV: tl.constexpr,
    table: tl.tensor,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Advances the momentum, and writes the direction and each tile's sums of its and the gradient's squares.

    `complement` is 1 - momentum, subtracted before rounding to fp32. `momenta`, unless None, replaces both block by
    block. `grad_scale` may be None, and its SCALE_STRIDE is 0 if all blocks have one value.
    """
    strided, packed, inside = _tile(ROWS, COLS, SHAPE, TILE)
    grad += tl.load(table + 2 * _block(SHAPE, TILE)) * STEP
    moment += tl.load(table + 2 * _block(SHAPE, TILE) + 1) * STEP
    if momenta is not None:
        momentum = tl.load(momenta + _block(SHAPE, TILE))
        complement = 1.0 - momentum
    if grad_scale is not None:
        complement *= tl.load(grad_scale + _block(SHAPE, TILE) * SCALE_STRIDE)
    gradient = tl.load(grad + strided, inside, 0.0).to(tl.float32)
    tl.store(grad_squares + tl.program_id(0), _sum_of_squares(gradient))
    fresh = gradient * complement
    # Explicit fma: left to itself, the compiler may fuse differently for different layouts.
    u = tl.fma(tl.load(moment + strided, inside, 0.0).to(tl.float32), momentum, fresh)
    tl.store(moment + strided, u.to(moment.dtype.element_ty), inside)
    if NESTEROV:
        u = tl.fma(u, momentum, fresh)
    tl.store(direction + packed, u, inside)
    tl.store(squares + tl.program_id(0), _sum_of_squares(u))


@triton.jit
def descend(
    weight: tl.tensor,
    rounded: tl.tensor,
    update: tl.tensor,
    keeps: tl.tensor,
    keep: tl.float32,
    rates: tl.tensor,
    rate: tl.float32,
    table: tl.tensor,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """W = keep W - rate update, and its half-precision copy unless `rounded` is None.

    `keeps` and `rates`, unless None, have a value for each block.
    """
    strided, packed, inside = _tile(ROWS, COLS, SHAPE, TILE)
    weight += tl.load(table + 2 * _block(SHAPE, TILE)) * STEP
    if keeps is not None:
        keep = tl.load(keeps + _block(SHAPE, TILE))
    if rates is not None:
        rate = tl.load(rates + _block(SHAPE, TILE))
    step = tl.load(update + packed, inside).to(tl.float32) * -rate
    w = tl.fma(tl.load(weight + strided, inside), keep, step)
    tl.store(weight + strided, w, inside)
    if rounded is not None:  # pragma: no branch (coverage cannot see an interpreted kernel return)
        rounded += tl.load(table + 2 * _block(SHAPE, TILE) + 1) * STEP
        tl.store(rounded + strided, w.to(rounded.dtype.element_ty), inside)


@triton.jit
def _run(size: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's block among contiguous ones of `size` elements, its indices there, and which exist."""
    runs = (size - 1) // RUN + 1
    program = tl.program_id(0).to(tl.int64)
    index = program % runs * RUN + tl.arange(0, RUN)
    return program // runs, index, index < size


@triton.jit
def measure(x: tl.tensor, squares: tl.tensor, size: tl.tensor, RUN: tl.constexpr) -> None:
    """Each run's sum of squares, for blocks that did not come from `advance`."""
    block, index, inside = _run(size, RUN)
    tl.store(squares + tl.program_id(0), _sum_of_squares(tl.load(x + block * size + index, inside, 0.0)))


@triton.jit
def overlap(
    x: tl.tensor, update: tl.tensor, products: tl.tensor, squares: tl.tensor, size: tl.tensor, RUN: tl.constexpr
) -> None:
    """Each run's inner product of the two, and its sum of the update's squares."""
    block, index, inside = _run(size, RUN)
    steps = tl.load(update + block * size + index, inside, 0.0).to(tl.float32)
    tl.store(products + tl.program_id(0), tl.sum(tl.load(x + block * size + index, inside, 0.0).to(tl.float32) * steps))
    tl.store(squares + tl.program_id(0), tl.sum(steps * steps))


@triton.jit
def inverse_norms(
    squares: tl.tensor, scales: tl.tensor, count: tl.tensor, FLOOR: tl.constexpr, RUN: tl.constexpr
) -> None:
    """Adds up each block's `count` sums. Unlike atomics, this adds them in the same order at every run."""
    block = tl.program_id(0).to(tl.int64)
    total = tl.zeros((RUN,), tl.float64)
    for start in range(0, count, RUN):
        index = start + tl.arange(0, RUN)
        total += tl.load(squares + block * count + index, index < count, 0.0)
    norm = tl.sqrt(tl.sum(total)) + tl.full((), FLOOR, tl.float64)
    tl.store(scales + block, (1.0 / norm).to(tl.float32))


@triton.jit
def rescale(x: tl.tensor, scales: tl.tensor, out: tl.tensor, size: tl.tensor, RUN: tl.constexpr) -> None:
    """Each block times its scale, in the dtype of `out`, which may be `x`."""
    block, index, inside = _run(size, RUN)
    scaled = tl.load(x + block * size + index, inside) * tl.load(scales + block)
    tl.store(out + block * size + index, scaled.to(out.dtype.element_ty), inside)


@triton.jit
def add_identity(
    z: tl.tensor, out: tl.tensor, value: tl.float32, side: tl.tensor, size: tl.tensor, RUN: tl.constexpr
) -> None:
    """Z + value I, for blocks of `size` = side x side elements."""
    block, index, inside = _run(size, RUN)
    entries = tl.load(z + block * size + index, inside).to(tl.float32)
    # A 64-bit remainder for every entry would cost more than the memory traffic.
    first = (tl.min(index) % (side + 1)).to(tl.int32)
    entries = tl.where((first + tl.arange(0, RUN)) % (side + 1) == 0, entries + value, entries)
    tl.store(out + block * size + index, entries.to(out.dtype.element_ty), inside)
