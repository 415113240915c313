"""RoPE with the cache write, and paged attention for prefill and decode alike."""

import triton
import triton.language as tl

from ..codes import encode, widen
from .splits import JOBS, PARTS, SPLITS, owner, planned


@triton.jit
def _norm_weights(
    q_norm: tl.tensor, k_norm: tl.tensor, dim: tl.tensor, is_q: tl.tensor, is_k: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    q = tl.load(q_norm + dim, mask=dim < DIM, other=0.0)
    return tl.where(is_q, q, tl.where(is_k, tl.load(k_norm + dim, mask=dim < DIM, other=0.0), 1.0))


@triton.jit
def _store_cache(cache: tl.tensor, at: tl.tensor, x: tl.tensor, scale: float, mask: tl.tensor) -> None:
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        tl.store(cache + at, encode(tl.div_rn(x, scale), cache.dtype.element_ty), mask=mask)
    else:
        tl.store(cache + at, x.to(cache.dtype.element_ty), mask=mask)


@triton.jit
def rope_and_cache_kernel(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    keys: tl.tensor,  # [blocks, KV_HEADS, PAGE, DIM]
    values: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    rotary: tl.tensor,  # [rows, 2 * HALF] or None
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: float,
    k_scale: float,
    v_scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    is_k = (head >= HEADS) & (head < HEADS + KV_HEADS)
    real = (head < HEADS + 2 * KV_HEADS) & (dim < DIM)
    row = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(row + dim, mask=real, other=0.0).to(tl.float32)
    if q_norm is not None:
        gain = tl.where(is_v, 1.0, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps))
        x *= gain * _norm_weights(q_norm, k_norm, dim, is_q, is_k, DIM)
    if rotary is not None:
        turns = dim < 2 * HALF
        twin = tl.where(dim < HALF, dim + HALF, dim - HALF)
        other = tl.load(row + twin, mask=real & turns, other=0.0).to(tl.float32)
        if q_norm is not None:
            other *= gain * _norm_weights(q_norm, k_norm, twin, is_q, is_k, DIM)
        table = rotary + tl.load(angles + token).to(tl.int64) * 2 * HALF + dim % HALF
        cos, sin = tl.load(table, mask=turns, other=1.0), tl.load(table + HALF, mask=turns, other=0.0)
        x = tl.where(is_v, x, x * cos + tl.where(dim < HALF, -other, other) * sin)
        tl.debug_barrier()  # every twin is read before any query is overwritten
    tl.store(row + dim, x.to(qkv.dtype.element_ty), mask=real & is_q)

    slot = tl.load(slots + token).to(tl.int64)
    kv_head = tl.maximum(head - HEADS, 0) % KV_HEADS
    at = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM + dim
    _store_cache(keys, at, x, k_scale, real & is_k & (slot >= 0))
    _store_cache(values, at, x, v_scale, real & is_v & (slot >= 0))


@triton.jit
def _as_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows of bfloat16 as float16, and the power of two that each was divided by so as to fit."""
    q = q.to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(q), 1), 1e-20) * (1 / 256)
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (q * (1 / unit)[:, None]).to(tl.float16), unit


@triton.jit(
    do_not_specialize=["sequences", "table_stride"],
    do_not_specialize_on_alignment=["positions", "starts", "table_rows", "tables"],
)
def attention_kernel(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    table_rows: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,  # [tokens, HEADS, DIM]
    parts: tl.tensor,  # [parts, HEADS, DIM] float32: takes the place of `out` where the context is split
    log_sums: tl.tensor,  # [parts, HEADS]
    sequences: int,
    table_stride: int,
    scale: float,  # of q . k, in base 2 and with the keys' scale
    v_scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # (token, head) rows: the heads that share a KV head read it together
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    job, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if job >= planned(plan, sequences, JOBS, sequences):
        return
    sequence = owner(plan, sequences, JOBS, job)
    job = planned(plan, sequences, JOBS, sequence + 1) - 1 - job  # a run's last tiles take longest, so they start first
    splits, start = planned(plan, sequences, SPLITS, sequence), tl.load(starts + sequence)
    first_row, split = job // splits * BLOCK_M, job % splits
    rows = (tl.load(starts + sequence + 1) - start) * GROUP

    row = tl.minimum(first_row + tl.arange(0, BLOCK_M), rows - 1)  # spare rows repeat the last, and are not stored
    token, head = (start + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    dim = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(qkv + ((token * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + dim, mask=dim < DIM, other=0.0)
    if q.dtype == tl.bfloat16 and keys.dtype.element_ty.primitive_bitwidth == 8:
        q, unit = _as_float16(q)  # two codes become float16 in one instruction, and bfloat16 in four
        scale = scale * unit[:, None]
    position = tl.load(positions + token)
    oldest = tl.maximum(tl.min(position) - WINDOW + 1, 0) if WINDOW else job * 0
    end = tl.max(position) + 1
    steps = tl.cdiv(end - oldest, BLOCK_N)
    low = oldest + split * steps // splits * BLOCK_N
    high = tl.minimum(oldest + (split + 1) * steps // splits * BLOCK_N, end)

    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    top = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(low, high, BLOCK_N):
        seen = first + tl.arange(0, BLOCK_N)
        block = tl.load(table + seen // PAGE, mask=seen < high, other=0).to(tl.int64)
        at = (((block * KV_HEADS + kv_head) * PAGE + seen % PAGE) * DIM)[:, None] + dim
        written = (seen < high)[:, None] & (dim < DIM)  # other slots may hold anything, NaN included
        k = widen(tl.load(keys + at, mask=written, other=0.0), q.dtype)
        v = widen(tl.load(values + at, mask=written, other=0.0), q.dtype)
        visible = seen[None, :] <= position[:, None]
        if WINDOW:
            visible &= seen[None, :] > (position - WINDOW)[:, None]
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), v, acc * decay[:, None], input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1e-30)  # a row may see nothing in this split
    mixed = acc * (v_scale / total)[:, None]
    real = first_row + tl.arange(0, BLOCK_M) < rows
    stored = real[:, None] & (dim < DIM)
    if splits == 1:
        tl.store(out + ((token * HEADS + head) * DIM)[:, None] + dim, mixed.to(out.dtype.element_ty), mask=stored)
    else:
        part = (planned(plan, sequences, PARTS, sequence) + row // GROUP * splits + split) * HEADS + head
        tl.store(parts + part[:, None] * DIM + dim, mixed, mask=stored)
        tl.store(log_sums + part, top + tl.log2(total), mask=real)
