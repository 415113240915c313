"""Draws tokens by inverse transform in two levels, blocks and then one block. Only sums pass over the vocabulary."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import SAMPLING_BLOCK


def draw_with_torch(
    logits: Tensor, draws: Tensor, filters: Tensor | None, cutoff: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """As `Backend.draw`, around its `cutoff`."""
    vocabulary = logits.shape[1]
    temperature, outer, inner = draws.split(1, dim=1)
    weights = (logits / temperature).softmax(dim=1)
    if missing := -vocabulary % SAMPLING_BLOCK:
        weights = F.pad(weights, (0, missing))
    if filters is not None:
        weights *= weights >= cutoff(weights, filters)
    blocks = weights.view(len(weights), -1, SAMPLING_BLOCK)
    block = _pick(blocks.sum(dim=2), outer)
    chosen = blocks.gather(1, block[..., None].expand(-1, 1, SAMPLING_BLOCK))[:, 0]
    return (block * SAMPLING_BLOCK + _pick(chosen, inner)).clamp_(max=vocabulary - 1)[:, 0]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.cumsum(dim=1)
    return torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True).clamp_(max=weights.shape[1] - 1)
