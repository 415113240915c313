"""Chooses each row's next token. A row's choice depends on its own logits, settings and seed alone."""

import torch
from torch import Tensor

from .generation import Generation
from .outputs import TokenLogprobs

_GREEDY_BELOW = 1e-5
_FIRST_CANDIDATES = 64  # most nuclei are small, and a full sort costs more than the step


def sample(logits: Tensor, generations: list[Generation]) -> list[int | None]:
    """None for a row whose logits are not finite. `logits` is left as it is."""
    logits = _penalised(logits, generations)
    if logits.device.type == "cpu":  # NumPy's argmax is vectorised and torch's is not
        best = torch.from_numpy(logits.numpy().argmax(axis=1))
    else:
        best = logits.argmax(dim=1)
    highest = logits.gather(1, best[:, None])  # NaN counts as the highest
    tokens: list[int | None] = torch.where(highest[:, 0].isfinite(), best, -1).tolist()
    rows = [
        row
        for row, each in enumerate(generations)
        if (each.params.temperature or 0) >= _GREEDY_BELOW and tokens[row] != -1
    ]
    if rows:
        shifted = logits - highest if len(rows) == len(logits) else logits[rows] - highest[rows]
        for row, token in zip(rows, _draw(shifted, [generations[row] for row in rows]), strict=True):
            tokens[row] = token
    return [None if token == -1 else token for token in tokens]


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


def _draw(shifted: Tensor, generations: list[Generation]) -> list[int]:
    """`shifted` are logits with each row's highest at zero."""
    vocabulary = shifted.shape[1]
    settings = []
    for generation in generations:
        params = generation.params
        top_k = params.top_k if params.top_k and 0 < params.top_k < vocabulary else 0
        uniform = min(generation.random.random(), 1 - 2**-23)  # still below 1 in float32
        settings.append((params.temperature, top_k, params.top_p, params.min_p, uniform))
    temperature, top_k_column, top_p, min_p, uniforms = shifted.new_tensor(settings).split(1, dim=1)
    probabilities = shifted.div_(temperature).softmax(dim=1)
    if any(k or p != 1 or least for _, k, p, least, _ in settings):
        floor = _floor(probabilities, top_k_column.long(), top_p, min_p)
        probabilities.masked_fill_(probabilities < floor, 0)
    cumulative = probabilities.cumsum(dim=1)
    drawn = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp(max=vocabulary - 1).tolist()


def _floor(probabilities: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """[rows, 1]: the least probability that survives top-k, then top-p of what is left, then min-p."""
    vocabulary, count = probabilities.shape[1], max(int(top_k.max()), _FIRST_CANDIDATES)
    last_k = (top_k - 1).clamp(min=0)
    while True:
        leading = probabilities.topk(min(count, vocabulary), dim=1).values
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
