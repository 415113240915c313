"""Guesses a sequence's next tokens from its own past, so that one step can check several.

Where the last few tokens have occurred before, what followed them then is the guess. The answer shows whether
that was right even if it was never checked, so each sequence learns its chances at no cost.
"""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from ..runtime.sequence import Chunk
from ..settings import Speculation
from .generation import Generation, Work
from .scheduler import Scheduler

# That a guess is right, after a match of 1, 2 to 3, 4 to 7, 8 to 15, or more tokens.
_FIRST_CHANCES = (0.15, 0.3, 0.55, 0.8, 0.93)
_BEST_CHANCE = 0.97
_LEARNING_RATE = 0.12
_FIRST_GUESS_COST = 0.1  # in tokens: a sequence that guesses at all costs the host more


class Lookup:
    """One sequence's longest recent match with its past."""

    def __init__(self, settings: Speculation) -> None:
        self._lengths = range(settings.prompt_lookup_max, settings.prompt_lookup_min - 1, -1)
        self._text = ""  # a character for each token, since strings are searched in C
        self._source = self._matched = 0  # the position of the next guess, and the tokens that match before it
        self._chances = list(_FIRST_CHANCES)

    def read(self, tokens: list[int]) -> None:
        new = "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        self._text = text = self._text + new
        for character in new:
            if not self._matched:
                break
            level = self._level(0)
            if text[self._source] == character:
                target = _BEST_CHANCE
                self._matched += 1
            else:
                target = 0.0
                self._matched = 0
            self._chances[level] += _LEARNING_RATE * (target - self._chances[level])
            self._source += 1
        if self._matched:
            return
        for length in self._lengths:
            found = text.rfind(text[-length:], 0, -1)
            if found >= 0:
                self._source = found + length
                self._matched = length
                return

    def chance(self, depth: int) -> float:
        """That the guess which follows `depth` right ones is right."""
        return self._chances[self._level(depth)] if self._matched else 0.0

    def guess(self, tokens: list[int], depth: int) -> int:
        """One that runs past the end repeats."""
        return tokens[self._source + depth % (len(tokens) - self._source)]

    def _level(self, depth: int) -> int:
        return min((self._matched + depth).bit_length(), len(self._chances)) - 1


class Guess(NamedTuple):
    chance: float  # that it and those before it are right
    generation: Generation
    token: int


class Speculator:
    def __init__(
        self, settings: Speculation, scheduler: Scheduler[Generation], free_rows: float, short_context: int
    ) -> None:
        """Multiplying `free_rows` rows takes about as long as reading the weights."""
        self._settings, self._scheduler = settings, scheduler
        self._free_rows, self._short_context = free_rows, short_context
        self._lookups: WeakKeyDictionary[Generation, Lookup] = WeakKeyDictionary()
        self._given_up: WeakSet[Generation] = WeakSet()
        self.drafts = self.guessed = self.accepted = 0

    def guess(self, work: Work) -> dict[Generation, list[int]]:
        """The likeliest guesses, for as long as each raises the step's expected tokens per second."""
        rows = sum(len(chunk.tokens) for _, chunk in work)
        expected = float(rows)
        guesses: dict[Generation, list[int]] = {}
        least = self._least_chance(expected, rows)
        if least >= _BEST_CHANCE:
            return guesses
        candidates = [guess for generation, chunk in work for guess in self._candidates(generation, chunk, least)]
        for chance, generation, token in sorted(candidates, key=lambda guess: -guess.chance):
            if rows == self._scheduler.max_tokens or chance <= self._least_chance(expected, rows):
                break
            end = len(generation.tokens) + len(guesses.get(generation, ())) + 1
            if not self._scheduler.cache.grow(generation, end):
                break
            guesses.setdefault(generation, []).append(token)
            rows += 1
            expected += chance
        self.drafts += len(guesses)
        self.guessed += sum(map(len, guesses.values()))
        return guesses

    def give_up(self, generations: Iterable[Generation]) -> None:
        """A failure that came back at each step would double the work."""
        self._given_up.update(generations)

    def _least_chance(self, expected: float, rows: int) -> float:
        """That pays for one more row. Reading and multiplying overlap, but not fully."""
        return expected * (math.hypot(self._free_rows, rows + 1) / math.hypot(self._free_rows, rows) - 1)

    def _candidates(self, generation: Generation, chunk: Chunk, least: float) -> list[Guess]:
        tokens = generation.tokens
        if chunk.start < len(tokens) - 1 or generation.unscored:  # its prompt is still being read
            return []
        if generation in self._given_up:
            return []
        if (lookup := self._lookups.get(generation)) is None:
            lookup = self._lookups[generation] = Lookup(self._settings)
        lookup.read(tokens)
        if lookup.chance(0) <= least + _FIRST_GUESS_COST:
            return []
        end = generation.full_length - 1
        if not generation.long_context:
            end = min(end, self._short_context)
        chance = 1.0
        candidates = []
        for depth in range(min(self._settings.num_speculative_tokens, end - len(tokens))):
            chance *= lookup.chance(depth)
            if chance <= least:
                break
            candidates.append(Guess(chance, generation, lookup.guess(tokens, depth)))
        return candidates
