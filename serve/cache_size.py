"""How many KV cache blocks to allocate, and the longest context that they hold."""

import logging

import torch

from fp8_format.errors import Fp8KitError
from fp8_kernels.operands import PAGE, ceil_div

from .decoder import Decoder
from .resources import available_memory
from .scheduler import SCORED_ROWS
from .settings import Settings

_CPU_DEFAULT_BYTES = 4 << 30  # unless one context needs more

logger = logging.getLogger(__name__)


def block_bytes(decoder: Decoder, fp8: bool) -> int:
    spec = decoder.blocks[0].attention
    return len(decoder.blocks) * 2 * PAGE * spec.kv_heads * spec.head_dim * (1 if fp8 else decoder.ops.dtype.itemsize)


def affordable_blocks(
    decoder: Decoder, settings: Settings, fp8: bool, length: int, step_tokens: int, sharers: int
) -> int:
    """`sharers` are the ranks that draw on this machine's memory."""
    a, device, each = decoder.architecture, decoder.ops.device, block_bytes(decoder, fp8)
    if device.type == "cpu":
        free = available_memory() // sharers
        budget = min(free // 2, max(_CPU_DEFAULT_BYTES, ceil_div(length, PAGE) * each))
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        widest = max(block.up.weight.rows + a.hidden for block in decoder.blocks) * max(a.top_k, 1)
        # A step's activations, the sampler's copies of the logits, and room for kernels and graphs.
        working = 8 * step_tokens * widest + 32 * (settings.max_num_seqs + SCORED_ROWS) * a.vocab + (1 << 30)
        budget = int(free - total * (1 - settings.gpu_memory_utilization)) - working
    if settings.kv_cache_memory_bytes is None:
        return min(max(budget, 0) // each, settings.max_num_seqs * ceil_div(length, PAGE) * 2)
    if settings.kv_cache_memory_bytes > free:
        raise Fp8KitError(f"--kv-cache-memory-bytes asks for more than the {free:,} bytes that are free")
    return settings.kv_cache_memory_bytes // each


def fitting_length(blocks: int, each: int, length: int, settings: Settings) -> int:
    """A length that the user chose is kept or refused; the model's own is cut to fit."""
    if blocks * PAGE >= length:
        return length
    reason = (
        f"a context of {length:,} tokens needs {ceil_div(length, PAGE) * each:,} bytes of KV cache, "
        f"and there is room for {blocks * PAGE:,} tokens"
    )
    remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization, or use --kv-cache-dtype fp8"
    if settings.max_model_len or not blocks:
        raise Fp8KitError(f"{reason}: lower --max-model-len, {remedy}")
    logger.warning("%s, so that is the limit. For more, %s", reason, remedy)
    return blocks * PAGE
