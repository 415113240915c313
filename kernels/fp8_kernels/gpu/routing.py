"""Kernels that look rows up: embeddings, and expert routing that never leaves the device."""

import triton
import triton.language as tl


@triton.jit
def embed_kernel(
    ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    multiplier: float,
    first: int,
    rows: int,
    width: int,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = (tl.load(ids + token) - first).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(table + row * stride + column, mask=(column < width) & (row >= 0) & (row < rows), other=0.0)
    tl.store(
        out + token * width + column, (x.to(tl.float32) * multiplier).to(out.dtype.element_ty), mask=column < width
    )


@triton.jit
def _first_best(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(x == tl.max(x), tl.arange(0, BLOCK), BLOCK))


@triton.jit
def _in_best_groups(
    x: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    expert = tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), float("-inf"), tl.float32)  # each expert holds its group's
    for group in range(GROUPS):
        members = tl.where(expert // SIZE == group, x, float("-inf"))
        total = tl.max(members)
        if GROUP_TOP == 2:
            total += tl.max(tl.where(expert == _first_best(members, BLOCK), float("-inf"), members))
        sums = tl.where(expert // SIZE == group, total, sums)
    for _ in range(TOP_GROUPS):
        sums = tl.where(expert // SIZE == _first_best(sums, BLOCK) // SIZE, float("-inf"), sums)
    return sums == float("-inf")


@triton.jit
def choose_experts_kernel(
    logits: tl.tensor,
    bias: tl.tensor,  # [EXPERTS] or None
    weights: tl.tensor,
    chosen: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    x = tl.load(logits + token * EXPERTS + expert, mask=real, other=0.0).to(tl.float32)
    x = tl.where(real, tl.where(x > -1e30, x, -1e30), float("-inf"))  # even NaN must choose real experts
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    biased = scores
    if bias is not None:
        biased += tl.load(bias + expert, mask=real, other=0.0)
    biased = tl.where(real, tl.where(biased > -1e30, biased, -1e30), float("-inf"))
    if bias is not None:  # otherwise the logits choose: they still differ where scores round to one value
        x = biased
    if GROUPS > 1:
        x = tl.where(_in_best_groups(biased, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, GROUP_TOP, BLOCK), x, float("-inf"))
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for slot in range(TOP_K):
        best = _first_best(x, BLOCK)
        rank = tl.where(expert == best, slot, rank)
        x = tl.where(expert == best, float("-inf"), x)
    taken = rank < TOP_K
    if RENORMALISE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    tl.store(weights + token * TOP_K + rank, scores * scale, mask=taken)
    tl.store(chosen + token * TOP_K + rank, expert, mask=taken)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs_kernel(chosen: tl.tensor, order: tl.tensor, starts: tl.tensor, pairs: int, BLOCK: tl.constexpr) -> None:
    """One program per expert, and one more for the end of the last run. Stable, with no atomics."""
    expert = tl.program_id(0)
    filled = expert * 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        filled += tl.sum((tl.load(chosen + pair, mask=pair < pairs, other=expert) < expert).to(tl.int32))
    tl.store(starts + expert, filled)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + pair, mask=pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + filled + tl.cumsum(mine, 0) - 1, pair, mask=mine > 0)
        filled += tl.sum(mine)


@triton.jit
def combine_kernel(
    pairs: tl.tensor, weights: tl.tensor, out: tl.tensor, width: int, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total += tl.load(pairs + pair * width + column, mask=column < width, other=0.0).to(tl.float32) * tl.load(
            weights + pair
        )
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=column < width)
