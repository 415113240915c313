"""What steps need beside the weights and the cache: measured on a GPU, and worked out on a CPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8_format.errors import Fp8KitError
from fp8_kernels.operands import PAGE, PIECE, WIDEST_CONTEXT, Batch, ceil_div

from ..model.caches import Caches
from ..model.forwards.states import States
from ..model.images.memory import estimated_bytes, largest_image
from ..model.model import Model
from ..parallel.step import StepShape
from .batches import SequenceTable, make_batch
from .sequence import SCORED_ROWS, Chunk

# Estimates of what torch's statistics leave out: the driver's copy of a graph, and the allocator's rounding.
_GRAPH_BYTES = 8 << 20
_SLACK_BYTES = 256 << 20
_SAMPLING_COPIES = 5  # the most rows of float32 logits that the sampler holds at once, for each that it is given
# Attention in plain torch, in float32 values. On a CPU a trial at a long context would take minutes.
_SCORE_COPIES = 5  # for each head, query and key: the product, a bias or a scale, the mask, the softmax and its cast
_KEY_COPIES = 6  # for each token of context: one layer's keys and values, appended to, expanded and made contiguous
_LEAST_SCORE_BYTES = 64 << 20  # or pieces would be so short that reading the weights took most of the time


def working_bytes(
    model: Model, table: SequenceTable, dtype: torch.dtype, sequences: int, tokens: int, graphs: int
) -> int:
    """On the largest batches of padding. Our own attention needs no more at any context."""
    rows = min(sequences + SCORED_ROWS, tokens)
    caches = model.spec.caches.allocate(model.ops, 1, 1, dtype)
    logits = torch.empty(rows, model.spec.vocabulary, dtype=torch.float32, device=model.ops.device)
    forward = 0
    for shape, decode in (
        (StepShape(tokens, sequences, rows), False),
        (StepShape(sequences, sequences, sequences), True),
    ):
        batch, wanted = table.advance(table.describe([]), shape, decode)
        forward = max(forward, _peak(model, batch, caches, wanted, logits[: shape.logits]))
        _forget_states(model)
    # An eager step's logits; then either a draw's copies of them, or the two that logprobs take.
    sampling = (rows + max(_SAMPLING_COPIES * sequences, 2 * rows)) * model.spec.vocabulary * 4
    # The graphs share a pool that eager steps cannot use.
    return forward * (1 + bool(graphs)) + sampling + graphs * _GRAPH_BYTES + _SLACK_BYTES


def image_bytes(model: Model, config: Mapping[str, Any], length: int, step_tokens: int) -> int:
    """What images add: a step's rows, as sent and as placed, and on the leader the tower's work on the largest."""
    layout, ops = model.spec.images, model.ops
    if layout is None:
        return 0
    rows = step_tokens * layout.width * (len(layout.inner) + 3) * torch.float32.itemsize
    if model.encoder is None:
        return rows
    image = largest_image(model.encoder.processor, length)
    if ops.device.type == "cpu":
        return rows + estimated_bytes(config, image, ops.dtype)
    torch.cuda.reset_peak_memory_stats(ops.device)
    before = torch.cuda.memory_allocated(ops.device)
    try:
        model.encoder.encode(image)
    except torch.OutOfMemoryError:
        raise Fp8KitError(
            "the tower has no memory for a large image: use --language-model-only, or more GPUs"
        ) from None
    return rows + torch.cuda.max_memory_allocated(ops.device) - before


def plain_attention_bytes(model: Model, dtype: torch.dtype, length: int) -> tuple[int, int]:
    """What attention in plain torch adds to that: at once, and for each token of context.

    Its scores are at their most at WIDEST_CONTEXT. Beyond that only its copies of keys and values grow, and
    no faster than the context does. One token there shows them.
    """
    context = min(length, WIDEST_CONTEXT)
    caches = model.spec.caches.allocate(model.ops, 1, 1, dtype)
    groups = len(model.spec.caches.groups)
    blocks = [0] * ceil_div(context + 1, PAGE) * groups

    def peak(start: int, count: int) -> int:
        batch, wanted = make_batch([Chunk([0] * count, start, blocks, 1)], 0, model.ops.device, groups)
        return _peak(model, batch, caches, wanted, None)

    at_once = peak(0, context)
    per_token = ceil_div(peak(context, 1), context) if length > context else 0
    _forget_states(model)
    return at_once, per_token


def cpu_attention_bytes(states: States, room: int) -> tuple[int, int, int]:
    """The same for a per-sequence model on a CPU, and the `narrowing` that holds its scores to a quarter of `room`."""
    unnarrowed = states.heads * PIECE * WIDEST_CONTEXT * _SCORE_COPIES * 4
    narrowing = ceil_div(unnarrowed, max(room // 4, _LEAST_SCORE_BYTES))
    return unnarrowed // narrowing, states.width * _KEY_COPIES * 4, narrowing


def _peak(model: Model, batch: Batch, caches: Caches, wanted: Tensor | None, out: Tensor | None) -> int:
    device = model.ops.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    model.forward(batch, caches, wanted, out)
    return torch.cuda.max_memory_allocated(device) - before


def _forget_states(model: Model) -> None:
    if model.states:
        model.states.retain(())
