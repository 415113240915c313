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
def choose_experts_kernel(
    logits: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(logits + token * EXPERTS + expert, mask=expert < EXPERTS, other=0.0).to(tl.float32)
    x = tl.where(expert < EXPERTS, tl.where(x > -1e30, x, -1e30), float("-inf"))  # even NaN must choose real experts
    shares = tl.exp(x - tl.max(x))
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for slot in range(TOP_K):
        best = tl.min(tl.where(x == tl.max(x), expert, BLOCK))
        rank = tl.where(expert == best, slot, rank)
        x = tl.where(expert == best, float("-inf"), x)
    taken = rank < TOP_K
    total = tl.sum(tl.where(taken, shares, 0.0) if RENORMALISE else shares)
    tl.store(weights + token * TOP_K + rank, shares / total, mask=taken)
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
