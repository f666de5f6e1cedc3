"""The batched matrix product, which for a symmetric result computes one triangle and mirrors it.

Every entry is accumulated in the same order whatever the tile, so tuning never changes a result.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _triangle_tile(index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column, counting along the rows of the lower triangle."""
    i = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    # The root is approximate, so it may be off by one at either end of a row.
    i = tl.where(i * (i + 1) // 2 > index, i - 1, i)
    i = tl.where((i + 1) * (i + 2) // 2 <= index, i + 1, i)
    return i, index - i * (i + 1) // 2


@triton.jit
def _rectangle_tile(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Going down bands of 16 rows lets concurrent programs share operands in L2."""
    first, within = index // (16 * across) * 16, index % (16 * across)
    height = tl.minimum(down - first, 16)
    return first + within % height, within // height


@triton.jit
def _locate(
    block: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tile in contiguous [blocks, rows, cols], and which of them exist."""
    i, j = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
    return (block.to(tl.int64) * rows + i) * cols + j, (i < rows) & (j < cols)


@triton.jit
def _read(
    source: tl.tensor,
    block: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> tl.tensor:
    """A tile, with zeros past the block's edges."""
    if DESCRIBED:
        tile = source.load([block, top, left]).reshape(ROWS, COLS)
    else:
        offsets, inside = _locate(block, top, left, rows, cols, ROWS, COLS)
        tile = tl.load(source + offsets, inside, 0.0)
    return tile


@triton.jit
def _write(
    target: tl.tensor,
    tile: tl.tensor,
    block: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    SIDE: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> None:
    if DESCRIBED:
        target.store([block, top, left], tile.reshape(1, SIDE, SIDE))
    else:
        offsets, inside = _locate(block, top, left, rows, cols, SIDE, SIDE)
        tl.store(target + offsets, tile, inside)


@triton.jit(do_not_specialize=["tiles"])
def product(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    alpha: tl.float32,
    beta: tl.float32,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    tiles: tl.tensor,
    TRANSPOSE_A: tl.constexpr,
    TRANSPOSE_B: tl.constexpr,
    MIRROR: tl.constexpr,
    DESCRIBED: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out = alpha A B + beta C, where C may be None. There are `tiles` programs for each block.

    With DESCRIBED, the matrices are tensor descriptors, which Hopper's copy engine reads and writes.
    """
    block, index = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if MIRROR:
        i, j = _triangle_tile(index)
    else:
        i, j = _rectangle_tile(index, tl.cdiv(rows, SIDE), tl.cdiv(cols, SIDE))
    top, left = i * SIDE, j * SIDE

    total = tl.zeros((SIDE, SIDE), tl.float32)
    for k in range(0, depth, DEPTH):
        if TRANSPOSE_A:
            x = _read(a, block, k, top, depth, rows, DEPTH, SIDE, DESCRIBED).T
        else:
            x = _read(a, block, top, k, rows, depth, SIDE, DEPTH, DESCRIBED)
        if TRANSPOSE_B:
            y = _read(b, block, left, k, cols, depth, SIDE, DEPTH, DESCRIBED).T
        else:
            y = _read(b, block, k, left, depth, cols, DEPTH, SIDE, DESCRIBED)
        # Three tf32 products recover fp32's accuracy. Half-precision operands ignore this.
        total = tl.dot(x, y, total, input_precision="tf32x3")

    total *= alpha
    if c is not None:
        total = tl.fma(_read(c, block, top, left, rows, cols, SIDE, SIDE, DESCRIBED).to(tl.float32), beta, total)
    result = total.to(out.dtype if DESCRIBED else out.dtype.element_ty)
    if not MIRROR:
        _write(out, result, block, top, left, rows, cols, SIDE, DESCRIBED)
    elif i > j:
        _write(out, result, block, top, left, rows, cols, SIDE, DESCRIBED)
        _write(out, result.T, block, left, top, rows, cols, SIDE, DESCRIBED)
    else:
        lower = tl.arange(0, SIDE)[:, None] >= tl.arange(0, SIDE)[None, :]
        _write(out, tl.where(lower, result, result.T), block, top, left, rows, cols, SIDE, DESCRIBED)
