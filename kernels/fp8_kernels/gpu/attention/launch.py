"""Launches RoPE and attention. Grids and scratch depend on shapes alone, so a graph can replay them."""

import math

import torch
from torch import Tensor
from triton import next_power_of_2

from ...operands import PAGE, Attention, Batch, KVCache, ceil_div
from ..launcher import Launcher
from . import tiles
from .kernel import attention_kernel, rope_and_cache_kernel
from .splits import merge_splits_kernel, plan_splits_kernel

_MERGE_PROGRAMS = 1024  # about as many as a large card runs at once


def rope_and_cache(ops: Launcher, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
    norms = (
        (spec.q_norm.weight, spec.k_norm.weight, spec.q_norm.eps) if spec.q_norm and spec.k_norm else (None, None, 0.0)
    )
    ops.launch(
        rope_and_cache_kernel,
        (len(qkv), ceil_div(spec.heads + 2 * spec.kv_heads, 8)),
        *(qkv, *map(ops.writable, cache), batch.slots[spec.group], batch.angles, spec.rotary),
        *(*norms, cache.keys.stride(0), cache.values.stride(0), spec.k_scale, spec.v_scale),
        **_head_sizes(spec),
        HALF=0 if spec.rotary is None else spec.rotary.shape[1] // 2,
        INTERLEAVED=spec.interleaved,
        BLOCK_H=8,
        BLOCK_D=_block(max(spec.head_dim, spec.value_width)),
        **(ops.target.warp_options(4) if spec.value_width != spec.head_dim else {}),  # or it spills on sm_120
    )


def attention(
    ops: Launcher, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch, absorbed: Tensor | None
) -> Tensor:
    tokens, sequences, group = len(qkv), len(batch.table_rows), spec.heads // spec.kv_heads
    tables = batch.tables[spec.group]
    problem = tiles.problem(qkv, spec, cache, batch, absorbed)
    tile = ops.tuned.get(problem.key) or tiles.default(problem, ops.target)
    # The most that the plan can ask for. Each run may end in a part-filled tile, and a split is at least one step.
    row_tiles = min((tokens * group + sequences * (tile.m - 1)) // tile.m, tokens * ceil_div(group, tile.m))
    splits = max(min(tables.shape[1] * PAGE, spec.window or 2**31) // tile.n, 1)
    split_jobs = ceil_div(tile.programs, spec.kv_heads)
    jobs = min(row_tiles * splits, row_tiles + split_jobs)
    part_count = min(tokens * splits, ceil_div(split_jobs * tile.m, group))

    plan = ops.empty(4, sequences + 1, dtype=torch.int32)
    out = ops.empty(tokens, spec.heads * spec.value_width)
    parts = ops.empty(part_count, spec.heads, spec.value_width, dtype=torch.float32)
    log_sums = ops.empty(part_count, spec.heads, dtype=torch.float32)
    k_scale, v_scale = (
        scale * ops.fp8_gain if cache.keys.itemsize == 1 else 1.0 for scale in (spec.k_scale, spec.v_scale)
    )
    base_2 = math.log2(math.e)
    scale, softcap = (spec.scale / spec.softcap, spec.softcap * base_2) if spec.softcap else (spec.scale * base_2, None)
    scoring = (scale * k_scale, scale * v_scale, softcap)
    planning = (sequences, split_jobs, spec.window, int(spec.chunked), group, tile.m, tile.n)
    ops.launch(plan_splits_kernel, (1,), batch.positions, batch.starts, plan, *planning)
    ops.launch(
        attention_kernel,
        (jobs * spec.kv_heads,),
        *(qkv, *map(ops.readable, cache), batch.positions, batch.last_seen, batch.starts, batch.table_rows, tables),
        *(plan, spec.sinks, absorbed, out, parts, log_sums),
        *(sequences, tables.stride(0), cache.keys.stride(0), cache.values.stride(0), *scoring, v_scale),
        **_head_sizes(spec),
        WINDOW=spec.window,
        CHUNKED=spec.chunked,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_D=_block(spec.head_dim),
        BLOCK_V=_block(spec.value_width),
        num_stages=tile.stages,
        **ops.target.warp_options(tile.warps),
    )
    ops.launch(
        merge_splits_kernel,
        (min(tokens * spec.heads, 3 if ops.interpreted else _MERGE_PROGRAMS),),  # each loops over its share
        *(plan, batch.starts, parts, log_sums, out, sequences, tokens),
        HEADS=spec.heads,
        DIM=spec.value_width,
        BLOCK_S=32,
        BLOCK_D=_block(spec.value_width),
    )
    return out


def _head_sizes(spec: Attention) -> dict[str, int]:
    return {
        "HEADS": spec.heads,
        "KV_HEADS": spec.kv_heads,
        "DIM": spec.head_dim,
        "V_DIM": spec.value_width,
        "PAGE": PAGE,
    }


def _block(width: int) -> int:
    return max(next_power_of_2(width), 16)
