"""Chooses each row's next token. A row's choice depends on its own logits, settings and seed alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .generation import Generation
from .outputs import TokenLogprobs

_GREEDY_BELOW = 1e-5
_BLOCK = 64
_FIRST_CANDIDATES = 64  # most nuclei are small, and a full sort costs more than the step


def sample(logits: Tensor, generations: list[Generation]) -> list[int | None]:
    """None for a row whose logits are not finite. `logits` is left as it is."""
    logits = _penalised(logits, generations)
    if logits.device.type == "cpu":  # NumPy's argmax is vectorised and torch's is not
        values = logits.numpy()
        best = values.argmax(axis=1).tolist()
        highest = [float(row[token]) for row, token in zip(values, best, strict=True)]
    else:
        highest, best = (each.tolist() for each in logits.max(dim=1))
    # NaN counts as the highest value.
    tokens = [token if math.isfinite(value) else None for token, value in zip(best, highest, strict=True)]
    warm = (row for row, each in enumerate(generations) if (each.params.temperature or 0) >= _GREEDY_BELOW)
    if rows := [row for row in warm if tokens[row] is not None]:
        chosen = logits if len(rows) == len(logits) else logits[rows]
        for row, token in zip(rows, _draw(chosen, [generations[row] for row in rows]), strict=True):
            tokens[row] = token
    return tokens


def logprobs_of(logits: Tensor, tokens: list[int], alternatives: int) -> list[TokenLogprobs]:
    logprobs = logits.log_softmax(dim=1)
    chosen = logprobs[range(len(tokens)), tokens]
    if chosen.isnan().any():
        raise FloatingPointError("the model's output is not finite")
    values, ids = logprobs.topk(min(alternatives, logits.shape[1]), dim=1)
    rows = zip(tokens, chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [TokenLogprobs(token, value, dict(zip(top, scores, strict=True))) for token, value, top, scores in rows]


def _penalised(logits: Tensor, generations: list[Generation]) -> Tensor:
    original = logits
    for row, generation in enumerate(generations):
        params = generation.params
        offsets = dict(params.logit_bias or {})
        if params.presence_penalty or params.frequency_penalty:
            for token, count in generation.counts.items():
                offsets[token] = offsets.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        repetition = params.repetition_penalty or 1
        if logits is original and (offsets or repetition != 1):
            logits = logits.clone()
        if repetition != 1:
            seen = torch.tensor(list(set(generation.tokens)), device=logits.device)
            scores = logits[row, seen]
            logits[row, seen] = torch.where(scores > 0, scores / repetition, scores * repetition)
        if offsets:
            logits[row, list(offsets)] += logits.new_tensor(list(offsets.values()))
    return logits


def _draw(logits: Tensor, generations: list[Generation]) -> list[int]:
    """By inverse transform in two levels, blocks and then one block, so that only sums pass over the vocabulary."""
    rows, vocabulary = logits.shape
    settings = []
    for generation in generations:
        params = generation.params
        top_k = params.top_k if params.top_k and 0 < params.top_k < vocabulary else 0
        uniforms = (min(generation.random.random(), 1 - 2**-23) for _ in range(2))  # still below 1 in float32
        settings.append((params.temperature, top_k, params.top_p, params.min_p, *uniforms))
    temperature, top_k_column, top_p, min_p, outer, inner = logits.new_tensor(settings).split(1, dim=1)
    blocks = F.pad((logits / temperature).softmax(dim=1), (0, -vocabulary % _BLOCK)).view(rows, -1, _BLOCK)
    if any(k or p != 1 or least for _, k, p, least, *_ in settings):
        floor = _floor(blocks, top_k_column.long(), top_p, min_p)
        blocks *= (blocks - floor[..., None]).sign_().add_(1).clamp_(max=1)  # a comparison's mask is slower
    block = _pick(blocks.sum(dim=2), outer)
    return (block * _BLOCK + _pick(blocks[range(rows), block], inner)).tolist()


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.cumsum(dim=1)
    return torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)[:, 0]


def _floor(blocks: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """[rows, 1]: the least probability that survives top-k, then top-p of what is left, then min-p."""
    vocabulary, count = blocks[0].numel(), max(int(top_k.max()), _FIRST_CANDIDATES)
    peaks = blocks.amax(dim=2)
    last_k = (top_k - 1).clamp(min=0)
    while True:
        # The `count` likeliest tokens lie in the `count` blocks with the highest peaks.
        best = peaks.topk(min(count, peaks.shape[1]), dim=1, sorted=False).indices
        leading = (
            blocks.gather(1, best[..., None].expand(-1, -1, _BLOCK)).flatten(1).topk(min(count, vocabulary)).values
        )
        mass = leading.cumsum(dim=1)
        needed = top_p * torch.where(top_k > 0, mass.gather(1, last_k), 1)
        by_min_p = min_p * leading[:, :1]
        settled = (mass[:, -1:] >= needed) | (top_p == 1) | (leading[:, -1:] < by_min_p)
        if count >= vocabulary or settled.all():
            break
        count *= 16
    last_p = torch.searchsorted(mass, needed).clamp(max=leading.shape[1] - 1)
    by_top_p = leading.gather(1, last_p) * (top_p < 1)
    return torch.maximum(torch.maximum(leading.gather(1, last_k) * (top_k > 0), by_top_p), by_min_p)
