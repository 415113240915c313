"""The scaled GEMM, dense or grouped by expert."""

import triton
import triton.language as tl

from .codes import widen


@triton.jit
def _expert_tile(
    starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, EXPERT_SLOTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which expert owns this row tile, and its run of sorted pairs. A spare tile gets an empty run."""
    slot = tl.arange(0, EXPERT_SLOTS)
    first = tl.load(starts + slot, mask=slot < EXPERTS, other=0)
    end = tl.load(starts + slot + 1, mask=slot < EXPERTS, other=0)
    tiles = (end - first + BLOCK_M - 1) // BLOCK_M
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(mine, slot, 0)),
        tl.sum(tl.where(mine, first + within * BLOCK_M, 0)),
        tl.sum(tl.where(mine, end, 0)),
    )


@triton.jit
def _outer(per_row: tl.tensor, per_output: tl.tensor, SWAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two vectors, shaped to broadcast over the accumulator."""
    if SWAP:
        rows, outputs = per_row[None, :], per_output[:, None]
    else:
        rows, outputs = per_row[:, None], per_output[None, :]
    return rows, outputs


@triton.jit(do_not_specialize=["pairs", "row_tiles"])
def scaled_mm_kernel(
    x: tl.tensor,  # [rows, K]
    x_scale: tl.tensor,  # [rows, X_GROUPS], or None when x is not FP8
    w: tl.tensor,  # [EXPERTS, N, w_stride]
    w_scale: tl.tensor,  # [EXPERTS, N, W_GROUPS]
    bias: tl.tensor,  # [N] or None
    out: tl.tensor,  # [pairs, N]
    order: tl.tensor,  # None when dense
    starts: tl.tensor,
    pairs: int,
    row_tiles: int,
    N: int,
    K: int,
    x_stride: int,
    w_stride: int,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    GROUP: tl.constexpr,  # columns per scale, at most BLOCK_K; 0 when scales span the row
    X_GROUPS: tl.constexpr,
    W_GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,  # compute W . x^T: FP8 tensor cores need 64 rows on the left
) -> None:
    # Programs run down bands of 8 row tiles, so that neighbours share operands in the L2 cache.
    band_programs = 8 * tl.cdiv(N, BLOCK_N)
    band_start = tl.program_id(0) // band_programs * 8
    band_rows = tl.minimum(row_tiles - band_start, 8)
    row_tile = band_start + tl.program_id(0) % band_programs % band_rows
    output_tile = tl.program_id(0) % band_programs // band_rows

    if order is None:
        expert, first, end = row_tile * 0, row_tile * BLOCK_M, pairs
    else:
        expert, first, end = _expert_tile(starts, row_tile, EXPERTS, EXPERT_SLOTS, BLOCK_M)
        if first >= end:
            return
    m = first + tl.arange(0, BLOCK_M)
    n = output_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    real_m, real_n = m < end, n < N
    pair = m if order is None else tl.load(order + m, mask=real_m, other=0)
    x_row = (pair // PAIRS_PER_ROW).to(tl.int64)
    w_row = expert.to(tl.int64) * N + n

    STEP: tl.constexpr = GROUP if GROUP else BLOCK_K
    k = tl.arange(0, BLOCK_K)
    x_at = x + x_row[:, None] * x_stride + k[None, :]
    w_at = w + w_row[:, None] * w_stride + k[None, :]
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, STEP)):
        real_k = (k < STEP) & (k < K - step * STEP)
        a = tl.load(x_at, mask=real_m[:, None] & real_k[None, :], other=0.0)
        b = tl.load(w_at, mask=real_n[:, None] & real_k[None, :], other=0.0)
        x_at += STEP
        w_at += STEP
        if x_scale is None:
            b = widen(b, a.dtype)
        if SWAP:
            left, right = b, tl.trans(a)
        else:
            left, right = a, tl.trans(b)
        if x_scale is None:
            partial = tl.dot(left, right, input_precision="ieee")
        else:
            # FP8 tensor cores keep about 14 bits, so their sums move to float32 every 128 columns.
            partial = tl.dot(left, right, max_num_imprecise_acc=BLOCK_K if BLOCK_K < 128 else 128)
        if GROUP:
            partial = _scaled(partial, x_scale, w_scale, x_row, w_row, real_m, real_n, step, X_GROUPS, W_GROUPS, SWAP)
        acc += partial
    if not GROUP:
        acc = _scaled(acc, x_scale, w_scale, x_row, w_row, real_m, real_n, 0, 1, 1, SWAP)

    rows, outputs = _outer(pair.to(tl.int64) * N, n, SWAP)
    real_rows, real_outputs = _outer(real_m, real_n, SWAP)
    if bias is not None:
        acc += tl.load(bias + outputs, mask=real_outputs, other=0.0)
    tl.store(out + rows + outputs, acc.to(out.dtype.element_ty), mask=real_rows & real_outputs)


@triton.jit
def _scaled(
    sums: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    x_row: tl.tensor,
    w_row: tl.tensor,
    real_m: tl.tensor,
    real_n: tl.tensor,
    group: tl.tensor,
    X_GROUPS: tl.constexpr,
    W_GROUPS: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    per_output = tl.load(w_scale + w_row * W_GROUPS + group % W_GROUPS, mask=real_n, other=0.0)
    if x_scale is None:
        per_row = tl.full(x_row.shape, 1.0, tl.float32)
    else:
        per_row = tl.load(x_scale + x_row * X_GROUPS + group % X_GROUPS, mask=real_m, other=0.0)
    rows, outputs = _outer(per_row, per_output, SWAP)
    return sums * rows * outputs
