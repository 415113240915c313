"""Chooses every row's next token at once, without the host reading anything.

A row's choice depends on its own logits, settings and seed alone.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8_kernels.interface import Backend

from ..runtime.transfers import upload
from .generation import Generation
from .sampling_state import NO_FILTERS, NO_PENALTIES


class Drawn(NamedTuple):
    rows: Tensor  # each generation's row of the device's tables
    tokens: Tensor  # always within the vocabulary,
    highest: Tensor  # but meaningless where this, the row's highest logit, is not finite
    penalised: bool  # whether any row has penalties


class Sampler:
    def __init__(self, ops: Backend, counts: Tensor) -> None:
        """`counts` [rows, vocabulary] is as `ops.penalise` reads it. Only a sequence with penalties uses its row."""
        self._ops, self._counts, self._vocabulary = ops, counts, counts.shape[1]

    def enter(self, generation: Generation) -> None:
        """Count the tokens of a sequence that has just been given its row."""
        if generation.sampling.penalties != NO_PENALTIES:
            generated = np.array(generation.tokens[len(generation.prompt) :], np.int32)
            counts = 2 * np.bincount(generated, minlength=self._vocabulary)
            counts[generation.prompt] += 1
            self._counts[generation.row].copy_(upload(self._ops.device, counts.astype(np.int32))[0])

    def draw(self, logits: Tensor, generations: list[Generation]) -> Drawn:
        """`logits` has a row for each generation, and is left as it is."""
        states = [generation.sampling for generation in generations]
        warm = [index for index, state in enumerate(states) if state.temperature]
        biased = [index for index, state in enumerate(states) if state.biased]
        penalty_list = [state.penalties for state in states]
        filter_list = [states[index].filters for index in warm]
        penalised = penalty_list.count(NO_PENALTIES) < len(states)
        filtered = filter_list.count(NO_FILTERS) < len(warm)
        rows, penalties, warm_rows, filters, draws, *bias = upload(
            self._ops.device,
            np.array([generation.row for generation in generations], np.int32),
            _matrix(penalty_list if penalised else []),
            np.array(warm, np.int32),
            _matrix(filter_list if filtered else []),
            _matrix([(states[index].temperature, *states[index].uniforms) for index in warm]),
            *_bias_columns(generations, biased),
        )
        if penalised:
            logits = self._ops.penalise(logits, self._counts, rows, penalties)
        if biased:
            bias_rows, bias_tokens, biases = bias
            logits = logits.index_put((bias_rows, bias_tokens), logits[bias_rows, bias_tokens] + biases)
        if bound := [index for index, generation in enumerate(generations) if generation.constraint]:
            logits = self._masked(logits, bound, [generations[index].allowed() for index in bound])
        highest, tokens = _best(logits)
        if warm:
            logits = logits if len(warm) == len(generations) else logits[warm_rows]
            tokens[warm_rows] = self._ops.draw(logits, draws, filters if filtered else None)
        return Drawn(rows, tokens, highest, penalised)

    def count(self, drawn: Drawn) -> None:
        if drawn.penalised:
            cells = drawn.rows.long() * self._vocabulary + drawn.tokens
            self._counts.view(-1).index_add_(0, cells, torch.full_like(drawn.rows, 2))

    def _masked(self, logits: Tensor, rows: list[int], masks: list[np.ndarray]) -> Tensor:
        """The masks' bytes travel four to a word."""
        words = np.zeros((len(rows), -(-self._vocabulary // 4)), np.int32)
        for row, mask in zip(words.view(np.uint8), masks, strict=True):
            row[: self._vocabulary] = mask[: self._vocabulary]
        index, sent = upload(self._ops.device, np.array(rows, np.int32), words)
        banned = sent.view(torch.uint8)[:, : self._vocabulary] == 0
        return logits.index_put((index,), logits[index].masked_fill_(banned, -torch.inf))


def _matrix(triples: list[Any]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(triples), np.float32, 3 * len(triples)).reshape(-1, 3)


def _bias_columns(generations: list[Generation], biased: list[int]) -> list[np.ndarray]:
    """The row, token and value of every logit bias."""
    if not biased:
        return []
    tokens, values = zip(*(generations[row].bias for row in biased), strict=True)
    return [np.array(biased, np.int32).repeat(list(map(len, tokens))), np.concatenate(tokens), np.concatenate(values)]


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest logit and its token. NaN counts as the highest."""
    if logits.is_cuda:
        return logits.max(dim=1)
    values = logits.numpy()  # NumPy's argmax is vectorised and torch's is not
    tokens = values.argmax(axis=1)
    return torch.from_numpy(values[np.arange(len(values)), tokens]), torch.from_numpy(tokens)
