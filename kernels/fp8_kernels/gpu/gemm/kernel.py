"""The scaled GEMM, dense or grouped by expert."""

import triton
import triton.language as tl

from ..codes import pin, widen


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


@triton.jit
def _operand(
    source: tl.tuple, step: tl.tensor, K: int, STEP: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor:
    """One step's columns of a tile's rows, with zeros outside the matrix."""
    if TMA:
        descriptor, first_row = source
        block = descriptor.load([first_row, step * STEP])
    else:
        rows, real = source
        k = tl.arange(0, BLOCK_K)
        real_k = (k < STEP) & (k < K - step * STEP)
        block = tl.load(rows[:, None] + k[None, :] + step * STEP, mask=real[:, None] & real_k[None, :], other=0.0)
    return block


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, SWAP: tl.constexpr, OVERLAP: tl.constexpr) -> tl.tensor:
    """a . b^T from zero. FP8 tensor cores keep about 14 bits, so no sum stays in them past 128 columns."""
    b = widen(b, a.dtype)
    if SWAP:
        left, right = b, tl.trans(a)
    else:
        left, right = a, tl.trans(b)
    if not a.dtype.is_fp8():
        sums = tl.dot(left, right, input_precision="ieee")
    elif OVERLAP:  # a dot that is told to promote is awaited at once
        tl.static_assert(a.shape[1] <= 128)
        sums = tl.dot(left, right)
    else:
        sums = tl.dot(left, right, max_num_imprecise_acc=a.shape[1] if a.shape[1] < 128 else 128)
    return sums


@triton.jit
def _scale(source: tl.tuple, group: tl.tensor) -> tl.tensor:
    """A group's scale for each row. Past the last group it repeats, so one scale can span a row."""
    at, real, groups = source
    return tl.load(at + tl.minimum(group, groups - 1), mask=real)


@triton.jit
def _scales(
    x_scales: tl.tuple, w_scales: tl.tuple, group: tl.tensor, SWAP: tl.constexpr, QUANTIZED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two factors that broadcast over the accumulator. The second is 1 where one is enough."""
    per_output = _scale(w_scales, group)
    if len(per_output.shape) == 0:  # the whole tile lies in one block
        if QUANTIZED:
            factors = tl.expand_dims(_scale(x_scales, group) * per_output, 0 if SWAP else 1), 1.0
        else:
            factors = per_output, 1.0
    elif QUANTIZED:
        factors = _outer(_scale(x_scales, group), per_output, SWAP)
    else:
        factors = tl.expand_dims(per_output, 1 if SWAP else 0), 1.0
    return factors


@triton.jit
def _sum_splits(
    acc: tl.tensor, at: tl.tensor, real: tl.tensor, stride: tl.tensor, counter: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Publish this split's sums. The last program to do so adds all of them, always in the same order.

    Returns the total, and whether this program is that one. No program waits for another.
    """
    tl.store(at + tl.program_id(1) * stride, acc, mask=real)
    tl.debug_barrier()  # one thread counts, and its release must cover every thread's stores
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == tl.num_programs(1) - 1
    if last:
        tl.store(counter, 0)  # for the next launch, or the next replay of a graph
        acc = tl.zeros_like(acc)
        for split in range(tl.num_programs(1)):
            acc += tl.load(at + split * stride, mask=real, other=0.0, cache_modifier=".cg")  # L1 is not coherent
    return acc, last


@triton.jit(do_not_specialize=["pairs", "pairs_per_row", "row_tiles", "x_groups", "w_groups"])
def scaled_mm_kernel(
    x: tl.tensor,  # [rows, K]; with TMA, a descriptor
    x_scale: tl.tensor,  # [rows, x_groups], or None when x is not FP8
    w: tl.tensor,  # [EXPERTS, N, w_stride]; with TMA, a descriptor of the one matrix
    w_scale: tl.tensor,  # [EXPERTS, N / SCALE_ROWS, w_groups]
    bias: tl.tensor,  # [EXPERTS, N] or None
    out: tl.tensor,  # [pairs, N]
    order: tl.tensor,  # None when dense
    starts: tl.tensor,
    partials: tl.tensor,  # [splits, pairs, N] float32, or None when this tile never splits K
    counters: tl.tensor,  # one per tile, zero between launches
    pairs: int,
    pairs_per_row: int,
    row_tiles: int,
    x_groups: int,
    w_groups: int,
    N: int,
    K: int,
    x_stride: int,
    w_stride: int,
    EXPERTS: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    GROUP: tl.constexpr,  # columns per scale, a power of two; 0 when scales span the row
    SCALE_ROWS: tl.constexpr,  # 1, or a multiple of BLOCK_N
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,  # compute W . x^T: FP8 tensor cores need 64 rows on the left
    TMA: tl.constexpr,
    OVERLAP: tl.constexpr,  # take steps in pairs, and promote the first while the second is multiplied
) -> None:
    """The grid is (row tiles x output tiles, splits of K)."""
    # Programs run down bands of 8 row tiles, so that neighbours share operands in the L2 cache.
    band_programs = 8 * tl.cdiv(N, BLOCK_N)
    band_start = tl.program_id(0) // band_programs * 8
    band_rows = tl.minimum(row_tiles - band_start, 8)
    row_tile = band_start + tl.program_id(0) % band_programs % band_rows
    first_output = tl.program_id(0) % band_programs // band_rows * BLOCK_N

    if order is None:
        expert, first, end = row_tile * 0, row_tile * BLOCK_M, pairs
    else:
        expert, first, end = _expert_tile(starts, row_tile, EXPERTS, EXPERT_SLOTS, BLOCK_M)
        if first >= end:
            return
    m, n = first + tl.arange(0, BLOCK_M), first_output + tl.arange(0, BLOCK_N)
    real_m, real_n = m < end, n < N
    if order is None:
        pair = m
        x_row = pair.to(tl.int64)
    else:
        pair = tl.load(order + m, mask=real_m, other=0)
        x_row = (pair // pairs_per_row).to(tl.int64)
    expert = expert.to(tl.int64)
    if TMA:
        xs, ws = (x, first), (w, first_output)
    else:
        xs, ws = (x + x_row * x_stride, real_m), (w + (expert * N + n) * w_stride, real_n)
    QUANTIZED: tl.constexpr = x_scale is not None
    if not GROUP:  # known strides spare an address for every scale
        x_groups, w_groups = 1, 1
    scale_row = expert * tl.cdiv(N, SCALE_ROWS) + (n if SCALE_ROWS == 1 else first_output // SCALE_ROWS)
    # Block scales need no mask. With one, ptxas promotes most sums before it starts the next dot.
    w_scales = w_scale + scale_row * w_groups, real_n if SCALE_ROWS == 1 else None, w_groups
    x_scales = (x_scale + tl.where(real_m, x_row, 0) * x_groups, None, x_groups) if QUANTIZED else None

    STEP: tl.constexpr = GROUP if GROUP > 0 and GROUP < BLOCK_K else BLOCK_K
    TURN: tl.constexpr = 2 if OVERLAP else 1  # steps in one turn of the loop
    tl.static_assert(not OVERLAP or GROUP <= STEP)
    turns, split, splits = tl.cdiv(K, STEP * TURN), tl.program_id(1), tl.num_programs(1)
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    first_turn, end_turn = turns * split // splits, turns * (split + 1) // splits
    late = acc  # the sums that are in flight from one turn to the next
    for turn in range(first_turn, end_turn):
        step = turn * TURN
        if GROUP:  # ahead of the dot, which hides the loads
            scales = _scales(x_scales, w_scales, step // (GROUP // STEP), SWAP, QUANTIZED)
            if OVERLAP:
                late_scales = _scales(x_scales, w_scales, tl.maximum(step - 1, 0), SWAP, QUANTIZED)
        a, b = _operand(xs, step, K, STEP, BLOCK_K, TMA), _operand(ws, step, K, STEP, BLOCK_K, TMA)
        sums = _product(a, b, SWAP, OVERLAP)
        if OVERLAP:
            # Unpinned, LLVM moves this sum below the next dot, and ptxas then waits after every instruction.
            acc = pin(acc + (late * late_scales[0] * late_scales[1] if GROUP else late))
            a, b = _operand(xs, step + 1, K, STEP, BLOCK_K, TMA), _operand(ws, step + 1, K, STEP, BLOCK_K, TMA)
            late = _product(a, b, SWAP, OVERLAP)
        acc += sums * scales[0] * scales[1] if GROUP else sums
    if OVERLAP:
        if GROUP:
            last_scales = _scales(x_scales, w_scales, end_turn * TURN - 1, SWAP, QUANTIZED)
            late = late * last_scales[0] * last_scales[1]
        acc += late
    if not GROUP:
        row_scales = _scales(x_scales, w_scales, 0, SWAP, QUANTIZED)
        acc = acc * row_scales[0] * row_scales[1]

    rows, outputs = _outer(pair.to(tl.int64) * N, n, SWAP)
    real_rows, real_outputs = _outer(real_m, real_n, SWAP)
    real = real_rows & real_outputs
    if partials is not None:  # noqa: SIM102 (settled when compiling, unlike the next)
        if splits > 1:
            stride = tl.cast(pairs, tl.int64) * N
            acc, last = _sum_splits(acc, partials + rows + outputs, real, stride, counters + tl.program_id(0))
            if not last:
                return
    if bias is not None:
        acc += tl.load(bias + expert * N + outputs, mask=real_outputs, other=0.0)
    tl.store(out + rows + outputs, acc.to(out.dtype.element_ty), mask=real)
