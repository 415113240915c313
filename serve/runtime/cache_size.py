"""How many KV cache blocks to allocate, and the longest context that they hold."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from fp8_format.errors import Fp8KitError
from fp8_kernels.operands import PAGE, ceil_div

from ..model.model import Model
from ..settings import Settings
from .resources import available_memory

_CPU_DEFAULT_BYTES = 4 << 30  # unless one context needs more

logger = logging.getLogger(__name__)


class Budget(NamedTuple):
    """In bytes."""

    free: int
    default: int  # what the cache takes unless the user names a size
    per_block: int


class CacheSize(NamedTuple):
    sequences: int  # that may run at once
    blocks: int
    length: int  # the most tokens in a sequence


def size_cache(
    budget: Budget, state_bytes: int, sequences: int, length: int, settings: Settings, least: Callable[[int], int]
) -> CacheSize:
    """`least` is over the ranks, which must all come to the same sizes."""
    room = _chosen_budget(budget.free, budget.default, settings)
    sequences = least(_affordable_states(room, state_bytes, sequences))
    room -= sequences * state_bytes
    blocks = least(_affordable_blocks(room, budget.per_block, length, settings))
    return CacheSize(sequences, blocks, _fitting_length(blocks, budget.per_block, length, settings))


def block_bytes(model: Model, dtype: torch.dtype) -> int:
    """Blocks also count what transformers' own cache grows by. A purely recurrent model's cost next to nothing."""
    return max(model.ops.block_bytes(model.spec.caches.attentions, dtype) + PAGE * model.spec.token_bytes, PAGE)


def cpu_budget(per_block: int, length: int, sharers: int) -> Budget:
    """`sharers` are the ranks on this machine."""
    free = available_memory() // sharers
    context_bytes = ceil_div(length, PAGE) * per_block
    return Budget(free, min(free // 2, max(_CPU_DEFAULT_BYTES, context_bytes)), per_block)


def gpu_budget(per_block: int, device: torch.device, settings: Settings, working: int) -> Budget:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return Budget(free, int(free - total * (1 - settings.gpu_memory_utilization)) - working, per_block)


def _chosen_budget(free: int, default: int, settings: Settings) -> int:
    if (settings.kv_cache_memory_bytes or 0) > free:
        raise Fp8KitError(f"--kv-cache-memory-bytes asks for more than the {free:,} bytes that are free")
    return settings.kv_cache_memory_bytes or max(default, 0)


def _affordable_states(budget: int, state_bytes: int, sequences: int) -> int:
    """How many sequences may run at once. Their own states get half of the budget at most."""
    if state_bytes > budget // 2:
        remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization"
        raise Fp8KitError(
            f"a sequence's state needs {state_bytes:,} bytes, over half of the cache's {budget:,}: {remedy}"
        )
    if sequences * state_bytes <= budget // 2:
        return sequences
    sequences = budget // 2 // state_bytes
    logger.warning("each sequence keeps %s bytes of state, so %d run at once", f"{state_bytes:,}", sequences)
    return sequences


def _affordable_blocks(budget: int, bytes_per_block: int, length: int, settings: Settings) -> int:
    useful = settings.max_num_seqs * ceil_div(length, PAGE) * 2
    return budget // bytes_per_block if settings.kv_cache_memory_bytes else min(budget // bytes_per_block, useful)


def _fitting_length(blocks: int, bytes_per_block: int, length: int, settings: Settings) -> int:
    """A length that the user chose is kept or refused; the model's own is cut to fit."""
    if blocks * PAGE >= length:
        return length
    reason = (
        f"a context of {length:,} tokens needs {ceil_div(length, PAGE) * bytes_per_block:,} bytes of KV cache, "
        f"and there is room for {blocks * PAGE:,} tokens"
    )
    remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization, or use --kv-cache-dtype fp8"
    if settings.max_model_len or not blocks:
        raise Fp8KitError(f"{reason}: lower --max-model-len, {remedy}")
    logger.warning("%s, so that is the limit. For more, %s", reason, remedy)
    return blocks * PAGE
