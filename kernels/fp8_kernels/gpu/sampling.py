"""The parts of sampling that torch would do in a dozen passes, or with a sort, over the vocabulary."""

import triton
import triton.language as tl

_STAGES = tl.constexpr(4)  # one program walks a row alone, and would otherwise wait for each block in turn


@triton.jit
def penalise_kernel(
    logits: tl.tensor,
    counts: tl.tensor,
    count_rows: tl.tensor,
    penalties: tl.tensor,  # [rows, 3]: repetition, presence, frequency
    out: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + token, mask=token < width, other=0.0)
    seen = tl.load(counts + tl.load(count_rows + row).to(tl.int64) * width + token, mask=token < width, other=0)
    repetition, generated = tl.load(penalties + 3 * row), (seen >> 1).to(tl.float32)
    x = tl.where(seen != 0, tl.where(x > 0, x / repetition, x * repetition), x)
    x -= tl.where(generated > 0, tl.load(penalties + 3 * row + 1), 0.0) + tl.load(penalties + 3 * row + 2) * generated
    tl.store(out + row * width + token, x, mask=token < width)


@triton.jit
def _highest_level(row: tl.tensor, width: int, needed: tl.tensor, MASS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The largest value at or above which the row has `needed` tokens, or `needed` mass.

    Probabilities order as their 30 low bits do, so each pass over the row settles three bits of it.
    """
    digit, level = tl.arange(0, 8), tl.zeros((), tl.int32)
    for turn in range(10):
        shift = 27 - 3 * turn
        levels = (level + (digit << shift)).to(tl.float32, bitcast=True)
        totals = tl.zeros((8, BLOCK), tl.float32)
        for first in tl.range(0, width, BLOCK, num_stages=_STAGES):
            token = first + tl.arange(0, BLOCK)[None, :]
            p = tl.load(row + token, mask=token < width, other=-1.0)
            totals += tl.where(p >= levels[:, None], p if MASS else 1.0, 0.0)
        level += tl.max(tl.where(tl.sum(totals, 1) >= needed, digit, 0)) << shift
    return level.to(tl.float32, bitcast=True)


@triton.jit
def cutoff_kernel(
    probabilities: tl.tensor,
    filters: tl.tensor,  # [rows, 3]: top-k, top-p, min-p
    out: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, filters = probabilities + index * width, filters + 3 * index
    top_k, top_p, min_p = tl.load(filters), tl.load(filters + 1), tl.load(filters + 2)
    floor = tl.zeros((), tl.float32)
    if top_k > 0:
        floor = _highest_level(row, width, top_k, False, BLOCK)
    peaks, excess = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, width, BLOCK, num_stages=_STAGES):
        token = first + tl.arange(0, BLOCK)
        p = tl.load(row + token, mask=token < width, other=0.0)
        peaks, excess = tl.maximum(peaks, p), excess + tl.maximum(p - floor, 0.0)
    if top_p < 1:
        kept = tl.where(top_k > 0, tl.sum(excess) + top_k * floor, 1.0)  # of exactly k tokens, whatever the ties
        floor = tl.maximum(floor, _highest_level(row, width, tl.maximum(top_p * kept, 1e-30), True, BLOCK))
    tl.store(out + index, tl.maximum(floor, min_p * tl.max(peaks)))
