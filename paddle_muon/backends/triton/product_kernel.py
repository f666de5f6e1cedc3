"""The batched matrix product, which for a symmetric result computes one triangle and mirrors it.

Every entry is accumulated in the same order whatever the tile, so tuning never changes a result.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _triangle_tile(index: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The corner of a tile. Squares of side COLS cover the lower triangle, row by row, and tiles cut them."""
    square = index // (COLS // ROWS)
    i = ((tl.sqrt(8.0 * square + 1.0) - 1.0) * 0.5).to(tl.int32)
    # The root is approximate, so it may be off by one at either end of a row.
    i = tl.where(i * (i + 1) // 2 > square, i - 1, i)
    i = tl.where((i + 1) * (i + 2) // 2 <= square, i + 1, i)
    return i * COLS + index % (COLS // ROWS) * ROWS, (square - i * (i + 1) // 2) * COLS


@triton.jit
def _rectangle_tile(
    index: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The corner of a tile. Going down bands of 16 tiles lets concurrent programs share operands in L2."""
    per_band = 16 * tl.cdiv(cols, COLS)
    top = index // per_band * 16
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, 16)
    return (top + index % per_band % height) * ROWS, index % per_band // height * COLS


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
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out = alpha A B + beta C, where C may be None. There are `tiles` programs for each block.

    With DESCRIBED, `a` and `b` are tensor descriptors, which Hopper's copy engine reads.
    """
    block, index = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if MIRROR:
        top, left = _triangle_tile(index, ROWS, COLS)
    else:
        top, left = _rectangle_tile(index, rows, cols, ROWS, COLS)

    total = tl.zeros((ROWS, COLS), tl.float32)
    for k in range(0, depth, DEPTH):
        if TRANSPOSE_A:
            x = _read(a, block, k, top, depth, rows, DEPTH, ROWS, DESCRIBED).T
        else:
            x = _read(a, block, top, k, rows, depth, ROWS, DEPTH, DESCRIBED)
        if TRANSPOSE_B:
            y = _read(b, block, left, k, cols, depth, COLS, DEPTH, DESCRIBED).T
        else:
            y = _read(b, block, k, left, depth, cols, DEPTH, COLS, DESCRIBED)
        # Three tf32 products recover fp32's accuracy. Half-precision operands ignore this.
        total = tl.dot(x, y, total, input_precision="tf32x3")

    offsets, inside = _locate(block, top, left, rows, cols, ROWS, COLS)
    total *= alpha
    if c is not None:
        total = tl.fma(tl.load(c + offsets, inside, 0.0).to(tl.float32), beta, total)
    result = total.to(out.dtype.element_ty)
    if MIRROR:
        across, inside_across = _locate(block, left, top, cols, rows, COLS, ROWS)
        if top >= left + COLS:
            tl.store(out + offsets, result, inside)
            tl.store(out + across, result.T, inside_across)
        else:
            # These masks rule out wide stores, so only tiles that meet the diagonal take them.
            i, j = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
            tl.store(out + offsets, result, inside & (i[:, None] >= j[None, :]))
            tl.store(out + across, result.T, inside_across & (i[None, :] > j[:, None]))
    else:
        tl.store(out + offsets, result, inside)
