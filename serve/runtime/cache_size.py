"""What a sequence needs of the cache, and how a budget is shared out. Nothing here needs a loaded model."""

import bisect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8_format.errors import Fp8KitError
from fp8_kernels.interface import Backend
from fp8_kernels.operands import PAGE

from ..model.groups import CacheGroup, peak_blocks
from ..model.model import ModelSpec
from ..settings import Settings

_CPU_DEFAULT_BYTES = 4 << 30  # unless one context needs more
_FEW_SNAPSHOTS = 32  # are worth having however few sequences run at once, since users take turns

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Footprint:
    """What sequences cost one rank."""

    groups: list[CacheGroup]
    block_bytes: int
    state_bytes: int  # of one sequence, whatever its length
    step_tokens: int
    snapshots: bool  # whether copies of states are kept, so that prefixes can be reused

    @classmethod
    def of(cls, spec: ModelSpec, ops: Backend, settings: Settings, dtype: torch.dtype) -> "Footprint":
        """`dtype` is that of the pages. A purely recurrent model's blocks only count tokens, at next to no cost."""
        block_bytes = ops.block_bytes(spec.caches.attentions, dtype)
        if not spec.packed:  # its blocks count what transformers' own cache grows by
            block_bytes = PAGE * spec.token_bytes
        return cls(
            groups=spec.caches.groups,
            block_bytes=max(block_bytes, PAGE),
            state_bytes=spec.state_bytes,
            step_tokens=step_tokens(ops, settings),
            snapshots=bool(spec.caches.states) and settings.enable_prefix_caching,
        )

    def blocks(self, length: int) -> int:
        return peak_blocks(self.groups, length, self.step_tokens, PAGE)

    def sequence_bytes(self, length: int) -> int:
        """At its peak, with its states."""
        return self.blocks(length) * self.block_bytes + self.state_bytes


class Budget(NamedTuple):
    """In bytes."""

    free: int
    default: int  # what the cache takes unless the user names a size


class CacheSize(NamedTuple):
    sequences: int  # that may run at once, each with a row of states
    snapshots: int  # further rows
    blocks: int
    length: int  # the most tokens in a sequence


def step_tokens(ops: Backend, settings: Settings) -> int:
    return settings.max_num_batched_tokens or ops.costs.step_tokens


def cpu_budget(footprint: Footprint, length: int, free: int) -> Budget:
    context = footprint.sequence_bytes(length)
    if footprint.state_bytes:  # states may take half
        context *= 2
    return Budget(free, min(free // 2, max(_CPU_DEFAULT_BYTES, context)))


def gpu_budget(free: int, total: int, working: int, settings: Settings) -> Budget:
    """`free` is what the weights leave of the card's `total`, and a step takes `working` of that."""
    return Budget(free, int(free - total * (1 - settings.gpu_memory_utilization)) - working)


def size_cache(
    footprint: Footprint, budget: Budget, length: int, settings: Settings, least: Callable[[int], int] = int
) -> CacheSize:
    """`least` is over the ranks, which must all come to the same sizes."""
    room = _chosen_budget(budget, settings)
    sequences = least(_affordable_sequences(footprint, room, settings))
    snapshots = least(_affordable_snapshots(footprint, room, sequences, settings))
    room -= (sequences + snapshots) * footprint.state_bytes
    blocks = least(_affordable_blocks(footprint, room, length, settings))
    return CacheSize(sequences, snapshots, blocks, _fitting_length(footprint, blocks, length, settings))


def _chosen_budget(budget: Budget, settings: Settings) -> int:
    if (settings.kv_cache_memory_bytes or 0) > budget.free:
        raise Fp8KitError(f"--kv-cache-memory-bytes asks for more than the {budget.free:,} bytes that are free")
    return settings.kv_cache_memory_bytes or max(budget.default, 0)


def _affordable_sequences(footprint: Footprint, room: int, settings: Settings) -> int:
    """States get half of the room at most, and a third of that is left for snapshots."""
    asked = min(settings.max_num_seqs, footprint.step_tokens)
    state_bytes = footprint.state_bytes
    if not state_bytes:
        return asked
    rows = room // 2 // state_bytes
    if not rows:
        remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization"
        raise Fp8KitError(
            f"a sequence's state needs {state_bytes:,} bytes, over half of the cache's {room:,}: {remedy}"
        )
    if footprint.snapshots:
        rows -= rows // 3
    if rows < asked:
        logger.warning("each sequence keeps %s bytes of state, so %d run at once", f"{state_bytes:,}", rows)
    return min(rows, asked)


def _affordable_snapshots(footprint: Footprint, room: int, sequences: int, settings: Settings) -> int:
    """They give way to a length that the user chose."""
    if not footprint.snapshots:
        return 0
    for_states = room // 2
    if settings.max_model_len:
        for_states = min(for_states, room - footprint.blocks(settings.max_model_len) * footprint.block_bytes)
    spare = max(for_states // footprint.state_bytes - sequences, 0)
    return min(spare, max(2 * sequences, _FEW_SNAPSHOTS))


def _affordable_blocks(footprint: Footprint, room: int, length: int, settings: Settings) -> int:
    affordable = room // footprint.block_bytes
    if settings.kv_cache_memory_bytes:
        return affordable
    return min(affordable, 2 * settings.max_num_seqs * footprint.blocks(length))


def _fitting_length(footprint: Footprint, blocks: int, length: int, settings: Settings) -> int:
    """A length that the user chose is kept or refused; the model's own is cut to fit."""
    fitting = bisect.bisect_right(range(1, length + 1), blocks, key=footprint.blocks)
    if fitting == length:
        return length
    needed = footprint.blocks(length) * footprint.block_bytes
    reason = (
        f"a context of {length:,} tokens needs {needed:,} bytes of KV cache, and there is room for {fitting:,} tokens"
    )
    remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization, or use --kv-cache-dtype fp8"
    if settings.max_model_len or not fitting:
        raise Fp8KitError(f"{reason}: lower --max-model-len, {remedy}")
    logger.warning("%s, so that is the limit. For more, %s", reason, remedy)
    return fitting
