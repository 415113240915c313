"""From a step's logits to its tokens and logprobs: computed on the device, and read with one wait."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..outputs import TokenLogprobs
from ..params import MAX_LOGPROBS
from ..runtime.transfers import Download, upload
from .generation import Generation, Work
from .sampler import Sampler

# None stands for what came from logits that were not finite.
Scores = list[tuple[Generation, list[TokenLogprobs] | None]]
Draws = Iterator[tuple[Generation, int | None, TokenLogprobs | None]]


class Readout:
    def __init__(self, sampler: Sampler, work: Work, logits: Tensor) -> None:
        # Chunks that reach their sequence's last token draw the next, and the others' logits score a prompt.
        self.drawing = [generation for generation, chunk in work if chunk.logits > len(generation.unscored)]
        self.scoring = [
            (generation, _targets(generation, chunk.logits))
            for generation, chunk in work
            if generation.unscored and chunk.logits
        ]
        self._reporting = [
            index for index, generation in enumerate(self.drawing) if generation.params.logprobs is not None
        ]

        device = logits.device
        wants_logprobs = bool(self.scoring or self._reporting)
        if wants_logprobs:
            draw_rows, scored_rows = _rows(work)
            targets = [token for _, tokens in self.scoring for token in tokens]
            reported_rows = scored_rows + [draw_rows[index] for index in self._reporting]
            indices = (np.array(rows, np.int32) for rows in (draw_rows, reported_rows, targets, self._reporting))
            drawn_rows, reported, known, reporting = upload(device, *indices)
        self.drawn = None
        if self.drawing:
            self.drawn = sampler.draw(logits[drawn_rows] if self.scoring else logits, self.drawing)
            tokens, highest = self.drawn.tokens, self.drawn.highest
        else:
            tokens = highest = logits.new_empty(0, dtype=torch.long)
        logprobs: tuple[Tensor, ...] = ()
        if wants_logprobs:
            asked = any(generation.params.logprobs or generation.params.prompt_logprobs for generation, _ in work)
            logprobs = _logprobs(logits[reported], torch.cat([known.long(), tokens[reporting]]), asked)
        self._download = Download(device, tokens, highest, *logprobs)

    def token(self, index: int) -> int:
        """That of one of the drawing sequences."""
        return self._download.first()[index]

    def wait(self) -> tuple[Scores, Draws]:
        tokens, highest, *logprobs = self._download.wait()
        rows = zip(*logprobs, strict=True)  # the prompts' first
        scores: Scores = []
        for generation, targets in self.scoring:
            count = generation.params.prompt_logprobs
            scored = [
                _entry(token, count, *row)
                for token, row in zip(targets, itertools.islice(rows, len(targets)), strict=True)
            ]
            scores.append((generation, None if any(math.isnan(entry.logprob) for entry in scored) else scored))
        entries: list[TokenLogprobs | None] = [None] * len(tokens)
        for index, row in zip(self._reporting, rows, strict=True):
            entries[index] = _entry(tokens[index], self.drawing[index].params.logprobs, *row)
        valid = [token if math.isfinite(value) else None for token, value in zip(tokens, highest, strict=True)]
        return scores, zip(self.drawing, valid, entries, strict=True)


def _targets(generation: Generation, rows: int) -> list[int]:
    """The prompt's tokens that its next rows of logits score."""
    positions = generation.unscored[:rows]
    return generation.tokens[positions.start + 1 : positions.stop + 1]


def _rows(work: Work) -> tuple[list[int], list[int]]:
    """Of the step's logits: the rows that are drawn from, and those that score a prompt."""
    drawn: list[int] = []
    scored: list[int] = []
    first = 0
    for generation, chunk in work:
        rows = range(first, first + chunk.logits)
        first = rows.stop
        scored += rows[: len(generation.unscored)]
        drawn += rows[len(generation.unscored) :]
    return drawn, scored


def _logprobs(logits: Tensor, tokens: Tensor, alternatives: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's logprob, then the ids and logprobs of its row's likeliest tokens."""
    logprobs = logits.log_softmax(dim=1)
    # As many as may ever be asked for, or the order of ties would depend on the other rows' requests.
    count = min(MAX_LOGPROBS, logits.shape[1]) if alternatives else 0
    values, ids = logprobs.topk(count, dim=1)
    return logprobs.gather(1, tokens[:, None])[:, 0], ids, values


def _entry(token: int, count: int | None, logprob: float, ids: list[int], values: list[float]) -> TokenLogprobs:
    return TokenLogprobs(token, logprob, dict(zip(ids[:count], values, strict=False)))
