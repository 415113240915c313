"""RoPE with the cache write, and paged attention for prefill and decode alike."""

import math

import triton
import triton.language as tl

from ..codes import encode, widen
from .splits import JOBS, PARTS, SPLITS, owner, planned

_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOAT16_MAX = tl.constexpr(65504.0)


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
        if cache.dtype.element_ty == tl.float16:  # one infinity would spoil every later token
            x = tl.clamp(x, -_FLOAT16_MAX, _FLOAT16_MAX, propagate_nan=tl.PropagateNan.ALL)
        tl.store(cache + at, x.to(cache.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rope_and_cache_kernel(
    qkv: tl.tensor,  # [tokens, (HEADS + KV_HEADS) * DIM + KV_HEADS * V_DIM]
    keys: tl.tensor,  # [blocks, KV_HEADS, PAGE, DIM]
    values: tl.tensor,  # [blocks, KV_HEADS, PAGE, V_DIM]
    slots: tl.tensor,
    angles: tl.tensor,
    rotary: tl.tensor,  # [rows, 2 * HALF] or None
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: float,
    key_stride: int,  # elements from one block to the next
    value_stride: int,
    k_scale: float,
    v_scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,  # holds a head of either width
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    is_k = (head >= HEADS) & (head < HEADS + KV_HEADS)
    real = (head < HEADS + 2 * KV_HEADS) & (dim < (DIM if V_DIM == DIM else tl.where(is_v, V_DIM, DIM)))
    row = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    if V_DIM != DIM:  # for each value head that lies before this one
        row += (token * KV_HEADS + tl.maximum(head - HEADS - KV_HEADS, 0)) * (V_DIM - DIM)
    x = tl.load(row + dim, mask=real, other=0.0).to(tl.float32)
    if q_norm is not None:
        gain = tl.where(is_v, 1.0, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps))
        x *= gain * _norm_weights(q_norm, k_norm, dim, is_q, is_k, DIM)
    if rotary is not None:
        turns = dim < 2 * HALF
        if INTERLEAVED:
            leads, twin, angle = dim % 2 == 0, dim ^ 1, dim // 2
        else:
            leads, twin, angle = dim < HALF, tl.where(dim < HALF, dim + HALF, dim - HALF), dim % HALF
        other = tl.load(row + twin, mask=(is_q | is_k) & turns, other=0.0).to(tl.float32)
        if q_norm is not None:
            other *= gain * _norm_weights(q_norm, k_norm, twin, is_q, is_k, DIM)
        table = rotary + tl.load(angles + token).to(tl.int64) * 2 * HALF + angle
        cos, sin = tl.load(table, mask=turns, other=1.0), tl.load(table + HALF, mask=turns, other=0.0)
        x = tl.where(is_v, x, x * cos + tl.where(leads, -other, other) * sin)
        tl.debug_barrier()  # every twin is read before any query is overwritten
    tl.store(row + dim, x.to(qkv.dtype.element_ty), mask=real & is_q)

    slot = tl.load(slots + token).to(tl.int64)
    kv_head = tl.maximum(head - HEADS, 0) % KV_HEADS
    block, at = slot // PAGE, kv_head * PAGE + slot % PAGE
    _store_cache(keys, block * key_stride + at * DIM + dim, x, k_scale, real & is_k & (slot >= 0))
    _store_cache(values, block * value_stride + at * V_DIM + dim, x, v_scale, real & is_v & (slot >= 0))


@triton.jit
def _as_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows of bfloat16 as float16, and the power of two that each was divided by so as to fit."""
    q = q.to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(q), 1), 1e-20) * (1 / 256)
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (q * (1 / unit)[:, None]).to(tl.float16), unit


@triton.jit
def _oldest_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    return position // WINDOW * WINDOW if CHUNKED else position - WINDOW + 1


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the quotient cancels, so a series takes over."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 1 / 64, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit(
    do_not_specialize=["sequences", "table_stride"],
    do_not_specialize_on_alignment=["positions", "horizons", "starts", "table_rows", "tables"],
)
def attention_kernel(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,  # the last position that each token sees
    starts: tl.tensor,
    table_rows: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    sinks: tl.tensor,  # [HEADS] or None
    absorbed: tl.tensor,  # [tokens, HEADS, V_DIM] or None: second queries, which score the values
    out: tl.tensor,  # [tokens, HEADS, V_DIM]
    parts: tl.tensor,  # [parts, HEADS, V_DIM] float32: takes the place of `out` where the context is split
    log_sums: tl.tensor,  # [parts, HEADS]
    sequences: int,
    table_stride: int,
    key_stride: int,
    value_stride: int,
    scale: float,  # of q . k, with the keys' scale. It gives the scores in base 2, or under a cap tanh's argument
    absorbed_scale: float,  # likewise of absorbed . v, with the values' scale
    softcap: float | None,  # in base 2
    v_scale: float,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # (token, head) rows: the heads that share a KV head read it together
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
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
    dim, v_dim = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    query = qkv + token * ((HEADS + KV_HEADS) * DIM + KV_HEADS * V_DIM) + head * DIM
    q = tl.load(query[:, None] + dim, mask=dim < DIM, other=0.0)
    if absorbed is not None:
        wide_q = tl.load(absorbed + ((token * HEADS + head) * V_DIM)[:, None] + v_dim, mask=v_dim < V_DIM, other=0.0)
    # Two codes become float16 in one instruction, and bfloat16 in four. A float16 cache needs none.
    CACHED: tl.constexpr = keys.dtype.element_ty
    if q.dtype == tl.bfloat16 and (CACHED.primitive_bitwidth == 8 or CACHED.is_fp16()):
        q, unit = _as_float16(q)
        scale = scale * unit[:, None]
        if absorbed is not None:
            wide_q, unit = _as_float16(wide_q)
            absorbed_scale = absorbed_scale * unit[:, None]
    position, horizon = tl.load(positions + token), tl.load(horizons + token)
    oldest = tl.maximum(_oldest_seen(tl.min(position), WINDOW, CHUNKED), 0) if WINDOW else job * 0
    end = tl.max(horizon) + 1
    steps = tl.cdiv(end - oldest, BLOCK_N)
    low = oldest + split * steps // splits * BLOCK_N
    high = tl.minimum(oldest + (split + 1) * steps // splits * BLOCK_N, end)

    table = tables + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    top = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    for first in range(low, high, BLOCK_N):
        seen = first + tl.arange(0, BLOCK_N)
        block = tl.load(table + seen // PAGE, mask=seen < high, other=0).to(tl.int64)
        at = kv_head * PAGE + seen % PAGE
        key_rows, value_rows = (block * key_stride + at * DIM)[:, None], (block * value_stride + at * V_DIM)[:, None]
        written = (seen < high)[:, None]  # other slots may hold anything, NaN included
        k = widen(tl.load(keys + (key_rows + dim), mask=written & (dim < DIM), other=0.0), q.dtype)
        value_at, value_mask = values + (value_rows + v_dim), written & (v_dim < V_DIM)
        v = widen(tl.load(value_at, mask=value_mask, other=0.0), q.dtype)
        visible = seen[None, :] <= horizon[:, None]
        if WINDOW:
            visible &= seen[None, :] >= _oldest_seen(position, WINDOW, CHUNKED)[:, None]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if absorbed is not None:
            scored = v
            if CACHED.primitive_bitwidth == 8 and q.dtype != tl.float32:
                # Triton prefetches no codes that two dots lay out differently. The hint keeps this a load of its own.
                scored = widen(tl.load(value_at, mask=value_mask, other=0.0, eviction_policy="evict_last"), q.dtype)
            scores += tl.dot(wide_q, tl.trans(scored), input_precision="ieee") * absorbed_scale
        if softcap is not None:
            scores = softcap * _tanh(scores)
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), v, acc * decay[:, None], input_precision="ieee")
        top = new_top

    if sinks is not None:  # the first split takes it, so the merge counts it once
        sink = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, float("-inf"))
        new_top = tl.maximum(top, sink)
        decay = tl.exp2(top - new_top)
        top, total, v_scale = new_top, total * decay + tl.exp2(sink - new_top), v_scale * decay
    total = tl.maximum(total, 1e-30)  # a row may see nothing in this split
    mixed = acc * (v_scale / total)[:, None]
    real = first_row + tl.arange(0, BLOCK_M) < rows
    stored = real[:, None] & (v_dim < V_DIM)
    if splits == 1:
        tl.store(out + ((token * HEADS + head) * V_DIM)[:, None] + v_dim, mixed.to(out.dtype.element_ty), mask=stored)
    else:
        part = (planned(plan, sequences, PARTS, sequence) + row // GROUP * splits + split) * HEADS + head
        tl.store(parts + part[:, None] * V_DIM + v_dim, mixed, mask=stored)
        tl.store(log_sums + part, top + tl.log2(total), mask=real)
