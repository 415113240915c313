"""What a model keeps of a sequence: pages of keys and values in one pool of blocks, and a row of recurrent states.

Layers that look equally far back form *groups*. A sequence has a table of blocks for each group, and a block holds
one page for each layer of its group, so a group can give up the blocks behind its window for any other to use.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8_kernels.interface import Backend
from fp8_kernels.operands import Attention, KVCache, round_up

from .groups import CacheGroup

_STATE_ALIGNMENT = 16  # float32 values: a cache line


@dataclass(frozen=True, eq=False)
class Caches:
    paged: list[KVCache]
    rows: Tensor  # [rows, values] float32: all of a sequence's states, so that one copy moves them
    states: list[Tensor]  # each call's view of that


@dataclass(frozen=True)
class CacheSpec:
    """Of one rank. It holds no cache itself."""

    attentions: tuple[Attention, ...] = ()  # one for each paged cache, with its group
    states: tuple[tuple[int, ...], ...] = ()  # the shape of each that a sequence has

    @property
    def groups(self) -> list[CacheGroup]:
        """There is always one, since blocks also count the tokens of a model with no pages."""
        found = {spec.group: CacheGroup(spec.window, spec.chunked) for spec in self.attentions}
        return [found[index] for index in sorted(found)] or [CacheGroup()]

    @property
    def state_bytes(self) -> int:
        return sum(map(_state_values, self.states)) * torch.float32.itemsize

    def allocate(self, ops: Backend, blocks: int, rows: int, dtype: torch.dtype | None = None) -> Caches:
        """`dtype` is that of the pages."""
        paged = ops.new_caches(blocks, self.attentions, dtype)
        if not self.states:
            return Caches(paged, torch.empty(rows, 0, device=ops.device), [])
        widths = [_state_values(shape) for shape in self.states]
        whole = ops.reserve((rows, sum(widths)), torch.float32)
        parts = zip(whole.split_with_sizes(widths, dim=1), self.states, strict=True)
        return Caches(paged, whole, [part[:, : math.prod(shape)].unflatten(1, shape) for part, shape in parts])


def grouped(attentions: list[Attention], length: int) -> list[Attention]:
    """The same, each in a group. A window that no sequence of `length` tokens can pass is dropped.

    A block is as large as the layers that reach farthest need, so none is wasted where the cache grows.
    """
    attentions = [replace(spec, window=0, chunked=False) if spec.window >= length else spec for spec in attentions]
    totals = Counter[CacheGroup]()
    for spec in attentions:
        totals[CacheGroup(spec.window, spec.chunked)] += _token_values(spec)
    if not totals:
        return []
    farthest = max(totals, key=lambda kind: kind.window or length)
    capacity = max(totals[farthest], *map(_token_values, attentions))
    filling: dict[CacheGroup, int] = {}  # the latest group of each kind
    filled: list[int] = []
    placed = []
    for spec in attentions:
        kind = CacheGroup(spec.window, spec.chunked)
        if kind not in filling or filled[filling[kind]] + _token_values(spec) > capacity:
            filling[kind] = len(filled)
            filled.append(0)
        filled[filling[kind]] += _token_values(spec)
        placed.append(replace(spec, group=filling[kind]))
    return placed


def spread(pages: list[int] | range, groups: int) -> list[int]:
    """Blocks for a chunk that no manager serves: each of these numbers stands for one in every group."""
    return [page * groups + group for page in pages for group in range(groups)]


def _token_values(spec: Attention) -> int:
    return spec.kv_heads * (spec.head_dim + spec.value_width)


def _state_values(shape: tuple[int, ...]) -> int:
    return round_up(math.prod(shape), _STATE_ALIGNMENT)
