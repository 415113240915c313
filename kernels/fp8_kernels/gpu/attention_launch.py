"""Launches RoPE and attention: their grids, tiles and context splits."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from triton import next_power_of_2

from ..operands import PAGE, Attention, Batch, KVCache, ceil_div
from .attention import attention_kernel, merge_splits_kernel, rope_and_cache_kernel

if TYPE_CHECKING:
    from .backend import TritonBackend

_BUSY_PROGRAMS = 256  # about two for each multiprocessor of a large card


def rope_and_cache(ops: "TritonBackend", qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
    norms = (
        (spec.q_norm.weight, spec.k_norm.weight, spec.q_norm.eps) if spec.q_norm and spec.k_norm else (None, None, 0.0)
    )
    ops.launch(
        rope_and_cache_kernel,
        (len(qkv), ceil_div(spec.heads + 2 * spec.kv_heads, 8)),
        *(qkv, *map(ops.writable, cache), batch.slots, batch.angles, spec.rotary),
        *(*norms, spec.k_scale, spec.v_scale),
        **_head_sizes(spec),
        HALF=0 if spec.rotary is None else spec.rotary.shape[1] // 2,
        BLOCK_H=8,
    )


def attention(ops: "TritonBackend", qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Tensor:
    tokens, sequences, group, sizes = len(qkv), len(batch.table_rows), spec.heads // spec.kv_heads, _head_sizes(spec)
    decode = batch.longest_run == 1
    # A few sequences cannot fill the card, so their contexts are split. The batch's shape alone decides.
    splits = min(next_power_of_2(ceil_div(_BUSY_PROGRAMS, sequences * spec.kv_heads)), 16) if decode else 1
    splits = min(splits, 4) if ops.interpreted else splits
    block_m = 16 if decode or qkv.itemsize == 4 else 64
    out = parts = ops.empty(tokens, spec.heads * spec.head_dim)
    log_sums = None
    if splits > 1:
        parts = ops.empty(tokens * spec.heads * splits, spec.head_dim, dtype=torch.float32)
        log_sums = ops.empty(tokens * spec.heads * splits, dtype=torch.float32)
    k_scale, v_scale = (
        scale * ops.fp8_gain if cache.keys.itemsize == 1 else 1.0 for scale in (spec.k_scale, spec.v_scale)
    )
    spills_with_four_warps = not decode and cache.keys.itemsize == 1 and ops.target.name == "sm_80"
    ops.launch(
        attention_kernel,
        (tokens * group // block_m + sequences, spec.kv_heads, splits),
        *(
            qkv,
            *map(ops.readable, cache),
            batch.positions,
            batch.starts,
            batch.table_rows,
            batch.tables,
            parts,
            log_sums,
        ),
        *(sequences, batch.tables.stride(0), spec.scale * k_scale * math.log2(math.e), v_scale),
        **sizes,
        WINDOW=spec.window,
        BLOCK_M=block_m,
        BLOCK_N=64 if sizes["BLOCK_D"] * qkv.itemsize <= 256 and not ops.target.operands_in_registers else 32,
        num_stages=2,
        num_warps=8 if spills_with_four_warps else 4,
        **({"maxnreg": 255} if ops.target.capability else {}),  # or ptxas spills a little to gain occupancy
    )
    if splits > 1:
        merging = {"SPLITS": splits, "DIM": spec.head_dim, "BLOCK_D": sizes["BLOCK_D"]}
        ops.launch(merge_splits_kernel, (tokens * spec.heads,), parts, log_sums, out, **merging)
    return out


def _head_sizes(spec: Attention) -> dict[str, int]:
    sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "DIM": spec.head_dim, "PAGE": PAGE}
    return sizes | {"BLOCK_D": max(next_power_of_2(spec.head_dim), 16)}
