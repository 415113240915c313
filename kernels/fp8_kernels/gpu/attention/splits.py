"""Shares a step's attention out over the card, and merges the results of the contexts that were split.

A run's (token, head) rows are cut into tiles, and each tile's context into splits. One split of one tile is
a job, which one program does for one KV head. Lengths are known only on the device, so the plan is made there.
"""

import triton
import triton.language as tl

# The plan is [4, sequences + 1] int32. Its first three rows are running totals from zero: of jobs, of the tokens
# whose context is split, and of their parts (one for each split of such a token). The last is each run's splits.
JOBS, SPLIT_TOKENS, PARTS, SPLITS = map(tl.constexpr, range(4))
_RUNS = tl.constexpr(256)  # read at a time


@triton.jit
def planned(plan: tl.tensor, sequences: int, FIELD: tl.constexpr, sequence: tl.tensor) -> tl.tensor:
    return tl.load(plan + FIELD * (sequences + 1) + sequence)


@triton.jit
def owner(plan: tl.tensor, sequences: int, FIELD: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """The sequence that has job, or split token, number `index`."""
    ended = tl.zeros((_RUNS,), tl.int32)
    for first in range(0, sequences, _RUNS):
        sequence = tl.minimum(first + tl.arange(0, _RUNS) + 1, sequences)  # the grand total is above any index
        ended += (planned(plan, sequences, FIELD, sequence) <= index).to(tl.int32)
    return tl.sum(ended)


@triton.jit
def _measure(
    positions: tl.tensor,
    starts: tl.tensor,
    sequence: tl.tensor,
    sequences: int,
    jobs: int,
    window: int,
    chunked: int,
    group: int,
    block_m: int,
    block_n: int,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each run's tokens, tiles, mean context and the most splits that pay. The context is 0 if no split does."""
    start = tl.load(starts + sequence, mask=sequence < sequences, other=0)
    run = tl.load(starts + sequence + 1, mask=sequence < sequences, other=0) - start
    tiles = tl.cdiv(run * group, block_m)
    context = tl.load(positions + start + run // 2, mask=run > 0, other=-1) + 1
    context -= chunked * (tl.maximum(context - 1, 0) // tl.maximum(window, 1) * window)
    context = tl.where(window > 0, tl.minimum(context, window), context)
    # A split writes each row in float32 for the merge to read: that must be small beside its keys and values.
    most = context // tl.maximum(block_n, 8 * tl.minimum(run * group, block_m))
    return run, tiles, tl.where((most > 1) & (2 * tiles <= jobs), context, 0).to(tl.int64), most


@triton.jit
def _accumulate(totals: tl.tensor, counts: tl.tensor, before: tl.tensor, real: tl.tensor) -> tl.tensor:
    tl.store(totals + 1, before + tl.cumsum(counts, 0), mask=real)
    return before + tl.sum(counts)


@triton.jit(
    do_not_specialize=["sequences", "jobs", "window", "chunked", "group", "block_m", "block_n"],
    do_not_specialize_on_alignment=["positions", "starts"],
)
def plan_splits_kernel(
    positions: tl.tensor,
    starts: tl.tensor,
    plan: tl.tensor,
    sequences: int,
    jobs: int,  # that fill the card. The runs that are split share at most so many, by their work
    window: int,
    chunked: int,
    group: int,
    block_m: int,
    block_n: int,
) -> None:
    work = tl.zeros((), tl.int64)
    for first in range(0, sequences, _RUNS):
        sequence = first + tl.arange(0, _RUNS)
        _, tiles, context, _ = _measure(
            positions, starts, sequence, sequences, jobs, window, chunked, group, block_m, block_n
        )
        work += tl.sum(tiles * context)

    stride = sequences + 1
    tl.store(plan + tl.arange(0, 4) * stride, 0, mask=tl.arange(0, 4) < SPLITS)
    all_jobs, all_tokens, all_parts = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for first in range(0, sequences, _RUNS):
        sequence = first + tl.arange(0, _RUNS)
        run, tiles, context, most = _measure(
            positions, starts, sequence, sequences, jobs, window, chunked, group, block_m, block_n
        )
        splits = tl.maximum(tl.minimum((context * jobs // tl.maximum(work, 1)).to(tl.int32), most), 1)
        split_tokens, real = tl.where(splits > 1, run, 0), sequence < sequences
        all_jobs = _accumulate(plan + JOBS * stride + sequence, tiles * splits, all_jobs, real)
        all_tokens = _accumulate(plan + SPLIT_TOKENS * stride + sequence, split_tokens, all_tokens, real)
        all_parts = _accumulate(plan + PARTS * stride + sequence, split_tokens * splits, all_parts, real)
        tl.store(plan + SPLITS * stride + sequence, splits, mask=real)


@triton.jit(do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["starts"])
def merge_splits_kernel(
    plan: tl.tensor,
    starts: tl.tensor,
    parts: tl.tensor,  # [parts, HEADS, DIM] float32
    log_sums: tl.tensor,  # [parts, HEADS]
    out: tl.tensor,  # [tokens, HEADS, DIM]
    sequences: int,
    tokens: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Writes the rows of `out` that attention did not: those of split contexts, and zeros for padding."""
    program, programs, dim = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_D)
    for row in range(program, planned(plan, sequences, SPLIT_TOKENS, sequences) * HEADS, programs):
        sequence, head = owner(plan, sequences, SPLIT_TOKENS, row // HEADS), row % HEADS
        offset = row // HEADS - planned(plan, sequences, SPLIT_TOKENS, sequence)
        splits = planned(plan, sequences, SPLITS, sequence)
        first_part = planned(plan, sequences, PARTS, sequence) + offset * splits
        top, total, acc = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
        for first in range(0, splits, BLOCK_S):
            split = first + tl.arange(0, BLOCK_S)
            part = (first_part + split) * HEADS + head
            logs = tl.load(log_sums + part, mask=split < splits, other=float("-inf"))
            written = (split < splits)[:, None] & (dim < DIM)[None, :]
            mixed = tl.load(parts + part[:, None] * DIM + dim[None, :], mask=written, other=0.0)
            new_top = tl.maximum(top, tl.max(logs))
            weights, decay = tl.exp2(logs - new_top), tl.exp2(top - new_top)
            total = total * decay + tl.sum(weights)
            acc = acc * decay + tl.sum(mixed * weights[:, None], 0)
            top = new_top
        token = (tl.load(starts + sequence) + offset).to(tl.int64)
        tl.store(out + (token * HEADS + head) * DIM + dim, (acc / total).to(out.dtype.element_ty), mask=dim < DIM)

    padding, BLOCK = tl.load(starts + sequences), BLOCK_S * BLOCK_D
    size = (tokens - padding) * (HEADS * DIM)
    for first in range(program * BLOCK, size, programs * BLOCK):
        at = first + tl.arange(0, BLOCK_S * BLOCK_D)
        tl.store(out + padding.to(tl.int64) * (HEADS * DIM) + at, 0.0, mask=at < size)
