"""How many KV cache blocks to allocate, and the longest context that they hold."""

import logging

import torch

from fp8_format.errors import Fp8KitError
from fp8_kernels.operands import PAGE, ceil_div

from ..model.decoder import Decoder
from ..parallel.step import Shape
from ..settings import Settings
from .batches import SequenceTable
from .resources import available_memory
from .sequence import SCORED_ROWS

_CPU_DEFAULT_BYTES = 4 << 30  # unless one context needs more
# Estimates of what torch's statistics leave out: the driver's copy of a graph, and the allocator's rounding.
_GRAPH_BYTES = 8 << 20
_SLACK_BYTES = 256 << 20
_SAMPLING_COPIES = 5  # the most rows of float32 logits that the sampler holds at once, for each that it is given

logger = logging.getLogger(__name__)


def block_bytes(decoder: Decoder, fp8: bool) -> int:
    spec = decoder.layers[0].attention
    return len(decoder.layers) * 2 * PAGE * spec.kv_heads * spec.head_dim * (1 if fp8 else decoder.ops.dtype.itemsize)


def cpu_budget(context_bytes: int, sharers: int) -> tuple[int, int]:
    """The bytes that are free, and those that the cache may take. `sharers` are the ranks on this machine."""
    free = available_memory() // sharers
    return free, min(free // 2, max(_CPU_DEFAULT_BYTES, context_bytes))


def gpu_budget(device: torch.device, settings: Settings, working: int) -> tuple[int, int]:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free, int(free - total * (1 - settings.gpu_memory_utilization)) - working


def working_bytes(decoder: Decoder, table: SequenceTable, fp8: bool, sequences: int, tokens: int, graphs: int) -> int:
    """What steps need on a GPU beside the cache. The forward pass is measured, on the largest batches of padding."""
    device, rows = decoder.ops.device, min(sequences + SCORED_ROWS, tokens)
    caches = [decoder.ops.new_cache(1, decoder.layers[0].attention, fp8)] * len(decoder.layers)
    logits = torch.empty(rows, decoder.head.rows, dtype=torch.float32, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    for shape, decode in ((Shape(tokens, sequences, rows), False), (Shape(sequences, sequences, sequences), True)):
        batch, wanted = table.advance(table.describe([]), shape, decode)
        decoder.forward(batch, caches, wanted, logits[: shape.logits])
    forward = torch.cuda.max_memory_allocated(device) - before
    # An eager step's logits; then either a draw's copies of them, or the two that logprobs take.
    sampling = (rows + max(_SAMPLING_COPIES * sequences, 2 * rows)) * decoder.architecture.vocab * 4
    # The graphs share a pool that eager steps cannot use.
    return forward * (1 + bool(graphs)) + sampling + graphs * _GRAPH_BYTES + _SLACK_BYTES


def affordable_blocks(free: int, budget: int, bytes_per_block: int, length: int, settings: Settings) -> int:
    if settings.kv_cache_memory_bytes is None:
        return min(max(budget, 0) // bytes_per_block, settings.max_num_seqs * ceil_div(length, PAGE) * 2)
    if settings.kv_cache_memory_bytes > free:
        raise Fp8KitError(f"--kv-cache-memory-bytes asks for more than the {free:,} bytes that are free")
    return settings.kv_cache_memory_bytes // bytes_per_block


def fitting_length(blocks: int, bytes_per_block: int, length: int, settings: Settings) -> int:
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
