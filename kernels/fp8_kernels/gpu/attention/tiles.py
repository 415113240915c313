"""Attention tile sizes: the built-in choice, and the others that the tuner times."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ...operands import Attention, Batch, KVCache
from ..target import Target

KEY_PREFIX = "attention "


@dataclass(frozen=True)
class AttentionTile:
    m: int  # (token, head) rows
    n: int  # cached tokens in one step of the loop
    warps: int
    stages: int  # shared between the page lookup and the copy that needs it: two buffers take 5
    programs: int = 256  # that split contexts are shared over: about two for each multiprocessor of a large card


class Problem(NamedTuple):
    decode: bool
    heads: int
    kv_heads: int
    head_dim: int
    value_width: int
    window: int
    capped: bool
    latent: bool
    query_bytes: int
    cache_bytes: int
    converted: bool  # the cache has another type than the queries

    @property
    def key(self) -> str:
        """Among tuned tiles."""
        shape = f"{self.heads}x{self.kv_heads}x{self.head_dim} window {self.window}"
        shape += f" values {self.value_width}" * (self.value_width != self.head_dim) + " capped" * self.capped
        if self.latent:
            shape += " latent"
        return f"{KEY_PREFIX}{'decode' if self.decode else 'mixed'} {shape} bytes {self.query_bytes} {self.cache_bytes}"


def problem(qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch, absorbed: Tensor | None = None) -> Problem:
    sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.value_width, spec.window, bool(spec.softcap)
    types = qkv.itemsize, cache.keys.itemsize, qkv.dtype != cache.keys.dtype
    return Problem(batch.longest_run == 1, *sizes, absorbed is not None, *types)


def default(problem: Problem, target: Target) -> AttentionTile:
    """The largest tile that neither spills nor outgrows shared memory."""
    width = max(problem.head_dim, problem.value_width)
    wide, stages = width > 128, 5 if target.capability else 2
    if problem.query_bytes == 4:  # with no tensor cores, each thread holds its operands in registers
        if width > 256:
            return AttentionTile(16, 16, 8 if target.capability else 4, 1)
        fp8 = problem.cache_bytes == 1
        pipelined = not fp8 and not (wide and problem.converted)
        return AttentionTile(16, 16 if fp8 or width > 64 else 32, 8, stages if pipelined else 1)
    few_rows = problem.decode and problem.heads <= 16 * problem.kv_heads
    if width > 256 or problem.latent:  # wgmma needs 64 rows, which spill at this width
        if problem.cache_bytes == 4:
            return AttentionTile(16, 16, 8, 1)
        if problem.latent and not target.operands_in_registers:  # its keys are narrow, which leaves room
            return AttentionTile(16 if few_rows else 32, 32, 8, stages)
        return AttentionTile(16, 16, 4 if problem.latent and not target.capability else 8, stages)
    # Unaligned rows are copied in small pieces, each with its own address.
    unaligned = problem.head_dim % 16 or problem.value_width % 16
    n = 32 if wide or unaligned or target.operands_in_registers else 64
    if problem.cache_bytes == 4:
        n //= 2
    if few_rows:
        return AttentionTile(16, n, 4, stages)
    crowded = target.operands_in_registers or (problem.converted and problem.cache_bytes == 2)
    return AttentionTile(32 if wide and crowded else 64, n, 8 if wide else 4, stages)


def candidates(problem: Problem, target: Target) -> list[AttentionTile]:
    """The default, then its neighbours. Some may not fit the card."""
    tile = default(problem, target)
    others = [replace(tile, programs=programs) for programs in (128, 512, 1024)]
    if problem.query_bytes == 2:  # larger float32 tiles spill, and take minutes to compile
        others += [replace(tile, n=n) for n in (max(tile.n // 2, 16), tile.n * 2)]
        others += [replace(tile, stages=stages) for stages in ((3, 7) if target.capability else (1,))]
        others += [replace(tile, warps=8 if tile.warps == 4 else 4)]
        if problem.latent:  # in decode too, all of a token's heads could share one pass over the cache
            others += [replace(tile, m=m) for m in (16, 32, 64)]
        elif not problem.decode:
            others += [replace(tile, m=128, n=n, warps=8) for n in (tile.n, tile.n * 2)]
    return [tile, *others]
