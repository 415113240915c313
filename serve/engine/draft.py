"""Checks a step's guesses: one forward pass, then an ordinary draw for each token that follows a right one."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..runtime.sequence import Chunk
from ..runtime.transfers import upload
from .generation import NOT_FINITE, Generation, Work
from .speculation import Speculator


class Draft:
    def __init__(self, speculator: Speculator, work: Work, guesses: dict[Generation, list[int]]) -> None:
        self._speculator = speculator
        self._guesses = guesses
        self.depth = 0  # guesses that each sequence which is still drawing has had right
        self._logits: Tensor | None = None
        self._chunks: list[Chunk] = []
        self._first_row: dict[Generation, int] = {}  # of the logits
        rows = 0
        for generation, chunk in work:
            guessed = guesses.get(generation, [])
            self._chunks.append(chunk._replace(tokens=chunk.tokens + guessed, logits=chunk.logits + len(guessed)))
            self._first_row[generation] = rows
            rows += chunk.logits + len(guessed)

    def logits(self, work: Work, forward: Callable[[list[Chunk]], Tensor]) -> Tensor:
        """What a step of `work` without guesses would give. Only the first call computes."""
        if self._logits is None:
            self._logits = forward(self._chunks)
            if self._logits[:, 0].isnan().any():  # from a guess, attention spreads it to the rows before
                raise FloatingPointError(NOT_FINITE)
        rows: list[int] = []
        for generation, chunk in work:
            first = self._first_row[generation] + self.depth
            rows += range(first, first + chunk.logits)
        if rows[-1] - rows[0] < len(rows):  # without gaps they need no copy
            return self._logits[rows[0] : rows[-1] + 1]
        (index,) = upload(self._logits.device, np.array(rows, np.int32))
        return self._logits[index]

    def accept(self, work: Work) -> Work:
        """After a draw: the next chunk of each sequence that drew what was guessed."""
        following = []
        for generation, chunk in work:
            guessed = self._guesses.get(generation)
            if guessed is None:
                continue
            generation.rewound = True
            if self.depth == len(guessed) or guessed[self.depth] != generation.tokens[-1]:
                continue
            self._speculator.accepted += 1
            if not generation.ended:
                following.append((generation, chunk._replace(tokens=generation.tokens[-1:], start=generation.computed)))
        self.depth += 1
        return following

    def give_up(self) -> None:
        self._speculator.give_up(self._guesses)
        self._guesses = {}
