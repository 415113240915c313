"""The two ops of a recurrent mixer. A program owns a part of one sequence's state, and walks that sequence's run."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from ..operands import Batch, Recurrence, ceil_div
from .launcher import Launcher

_RUNS = ["starts", "positions", "table_rows", "state_rows"]  # views of one upload, at any offset
# One warp holds a tile of the state in registers, so that a token's sums need no barrier.
# These count a tile's values. Tokens take turns, so only narrow tiles spread a lone prompt over the card.
_DECODE_TILE, _PREFILL_TILE = 2048, 1024
_LEAST_TILE = 256  # heads are joined to reach it


def convolve(
    ops: Launcher, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool, state: Tensor, batch: Batch
) -> Tensor:
    out, (width, columns) = ops.empty(*x.shape), taps.shape
    block_t, block_c = (1, 512) if batch.longest_run == 1 else (16, 64)
    ops.launch(
        convolve_kernel,
        (ceil_div(columns, block_c), len(batch.table_rows)),
        *(x, taps, bias, out, x.stride(0)),
        *_runs(state, batch),
        COLUMNS=columns,
        HISTORY=width - 1,
        SILU=silu,
        BLOCK_T=block_t,
        BLOCK_C=block_c,
        BLOCK_HISTORY=next_power_of_2(max(width - 1, 1)),
        **ops.target.warp_options(4),
    )
    return out


def recur(
    ops: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    spec: Recurrence,
    state: Tensor,
    batch: Batch,
) -> Tensor:
    out, (_, heads, keys, values) = ops.empty(*v.shape), state.shape
    block_k = next_power_of_2(keys)
    tile = _DECODE_TILE if batch.longest_run == 1 else _PREFILL_TILE
    block_v = min(next_power_of_2(values), ceil_div(tile, block_k))
    block_h = min(next_power_of_2(heads), ceil_div(_LEAST_TILE, block_k * block_v))
    inputs = (q, k, v, log_decay, beta)
    ops.launch(
        recur_kernel,
        (ceil_div(heads, block_h) * ceil_div(values, block_v), len(batch.table_rows)),
        *inputs,
        *(x.stride(0) for x in inputs),
        out,
        float(spec.scale),
        *_runs(state, batch),
        HEADS=heads,
        KEY_HEADS=k.shape[1],
        KEYS=keys,
        VALUES=values,
        PER_KEY=log_decay.dim() == 3,
        DELTA=spec.delta,
        NORMALISE=spec.normalise,
        BLOCK_H=block_h,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        **ops.target.warp_options(1),
    )
    return out


def _runs(state: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    return state, state.stride(0), batch.starts, batch.positions, batch.table_rows, batch.state_rows


@triton.jit
def _inputs_at(
    x: tl.tensor,
    x_stride: int,
    old: tl.tensor,
    continues: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Tokens are counted from `x`, the run's first. Those before it are in the state, which ends at `old`."""
    new = tl.load(x + at.to(tl.int64) * x_stride, mask=mask & (at >= 0), other=0.0).to(tl.float32)
    return tl.where(at >= 0, new, tl.load(old + at * COLUMNS, mask=mask & (at < 0) & continues, other=0.0))


@triton.jit(do_not_specialize_on_alignment=_RUNS)
def convolve_kernel(
    x: tl.tensor,  # [tokens, COLUMNS]
    taps: tl.tensor,  # [HISTORY + 1, COLUMNS]
    bias: tl.tensor,  # [COLUMNS] or None
    out: tl.tensor,
    x_stride: int,
    state: tl.tensor,  # [rows, HISTORY, COLUMNS]
    state_stride: int,
    starts: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    state_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    HISTORY: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    first = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - first
    if length <= 0:
        return
    column = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    real = column < COLUMNS
    continues = tl.load(positions + first) > 0
    old = state + tl.load(table_rows + sequence).to(tl.int64) * state_stride + HISTORY * COLUMNS + column
    inputs = x + first.to(tl.int64) * x_stride + column
    for done in range(0, length, BLOCK_T):
        token = done + tl.arange(0, BLOCK_T)[:, None]
        mask = real & (token < length)
        y = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        if bias is not None:
            y += tl.load(bias + column, mask=real, other=0.0)
        for tap in tl.static_range(HISTORY + 1):
            seen = _inputs_at(inputs, x_stride, old, continues, token - HISTORY + tap, mask, COLUMNS)
            y += seen * tl.load(taps + tap * COLUMNS + column, mask=real, other=0.0)
        if SILU:
            y = y / (1 + tl.exp(-y))
        tl.store(out + (first + token).to(tl.int64) * COLUMNS + column, y.to(out.dtype.element_ty), mask=mask)
    state_row = tl.load(state_rows + sequence).to(tl.int64)
    if state_row >= 0:
        slot = tl.arange(0, BLOCK_HISTORY)[:, None]
        kept = real & (slot < HISTORY)
        last = _inputs_at(inputs, x_stride, old, continues, length - HISTORY + slot, kept, COLUMNS)
        tl.debug_barrier()  # other threads read what this one overwrites
        tl.store(state + state_row * state_stride + slot * COLUMNS + column, last, mask=kept)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit(do_not_specialize_on_alignment=_RUNS)
def recur_kernel(
    q: tl.tensor,  # [tokens, KEY_HEADS, KEYS]
    k: tl.tensor,
    v: tl.tensor,  # [tokens, HEADS, VALUES]
    log_decay: tl.tensor,  # [tokens, HEADS], or [tokens, HEADS, KEYS] if PER_KEY
    beta: tl.tensor,  # [tokens, HEADS]
    q_stride: int,
    k_stride: int,
    v_stride: int,
    decay_stride: int,
    beta_stride: int,
    out: tl.tensor,
    scale: float,
    state: tl.tensor,  # [rows, HEADS, KEYS, VALUES]
    state_stride: int,
    starts: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    state_rows: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PER_KEY: tl.constexpr,
    DELTA: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,  # holds all the keys
    BLOCK_V: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    first = tl.load(starts + sequence).to(tl.int64)
    end = tl.load(starts + sequence + 1).to(tl.int64)
    if first >= end:
        return
    strips = (VALUES + BLOCK_V - 1) // BLOCK_V
    head = tl.program_id(0) // strips * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    row = tl.arange(0, BLOCK_K)[None, :, None]
    column = tl.program_id(0) % strips * BLOCK_V + tl.arange(0, BLOCK_V)[None, None, :]
    is_head = head < HEADS
    is_key, is_value = is_head & (row < KEYS), is_head & (column < VALUES)
    key_at, value_at = head // (HEADS // KEY_HEADS) * KEYS + row, head * VALUES + column
    if PER_KEY:
        decay_at, is_decay = head * KEYS + row, is_key
    else:
        decay_at, is_decay = head, is_head
    cell = (head * KEYS + row) * VALUES + column
    old = state + tl.load(table_rows + sequence).to(tl.int64) * state_stride
    memory = tl.load(old + cell, mask=is_key & is_value & (tl.load(positions + first) > 0), other=0.0)

    # Each token's inputs are asked for a turn early: nothing else hides the wait for them.
    next_q = tl.load(q + first * q_stride + key_at, mask=is_key, other=0.0)
    next_k = tl.load(k + first * k_stride + key_at, mask=is_key, other=0.0)
    next_v = tl.load(v + first * v_stride + value_at, mask=is_value, other=0.0)
    next_decay = tl.load(log_decay + first * decay_stride + decay_at, mask=is_decay, other=0.0)
    next_beta = tl.load(beta + first * beta_stride + head, mask=is_head, other=0.0)
    for token in range(first, end):
        query, key, value = next_q.to(tl.float32), next_k.to(tl.float32), next_v.to(tl.float32)
        decay, strength = tl.exp(next_decay), next_beta.to(tl.float32)
        ahead = tl.minimum(token + 1, end - 1)
        next_q = tl.load(q + ahead * q_stride + key_at, mask=is_key, other=0.0)
        next_k = tl.load(k + ahead * k_stride + key_at, mask=is_key, other=0.0)
        next_v = tl.load(v + ahead * v_stride + value_at, mask=is_value, other=0.0)
        next_decay = tl.load(log_decay + ahead * decay_stride + decay_at, mask=is_decay, other=0.0)
        next_beta = tl.load(beta + ahead * beta_stride + head, mask=is_head, other=0.0)
        if NORMALISE:
            query, key = _unit(query), _unit(key)
        memory *= decay
        if DELTA:
            value -= tl.sum(memory * key, 1, keep_dims=True)
        memory += key * (value * strength)
        y = tl.sum(memory * query, 1, keep_dims=True) * scale
        tl.store(out + token * (HEADS * VALUES) + value_at, y.to(out.dtype.element_ty), mask=is_value)
    state_row = tl.load(state_rows + sequence).to(tl.int64)
    if state_row >= 0:
        tl.store(state + state_row * state_stride + cell, memory, mask=is_key & is_value)
