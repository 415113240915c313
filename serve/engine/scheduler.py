"""Chooses each step's tokens: first come, first served, with chunked prefill and preemption.

Every running sequence gets a token. Of what is left, the oldest prompt gets half and the rest goes to
the shortest first, so a short request passes a long prefill and cannot starve it. Only the youngest
sequence is ever preempted, and the cache holds at least one whole context, so the oldest always advances.
"""

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from ..runtime.sequence import PENDING, SCORED_ROWS, Chunk, Sequence
from .blocks import BlockManager

_MOST_WEIGHT = 16  # or chunks would be too short to multiply well
_LEAST_PACE = 1  # tokens beyond the first: two take about as long to multiply as the weights take to read
_LONG_PROMPT = 128  # tokens still to go
_LINGER = 16  # steps for which the pace outlasts the others, since a client's next request often follows at once
_LOOKAHEAD = 2048  # waiting sequences among which a short one is sought

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(self, blocks: BlockManager, max_sequences: int, max_tokens: int, depth: int = sys.maxsize) -> None:
        """A prompt's token counts once more for each `depth` tokens before it, as its attention costs that much."""
        self.blocks, self.max_tokens, self._depth = blocks, max_tokens, depth
        self.max_sequences = min(max_sequences, max_tokens)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # the oldest first
        self.paced = False  # whether a long prompt is held to about as many tokens a step as the others take
        self._steps_alone = _LINGER
        self.preemptions = 0
        self.admitted_tokens = self.reused_tokens = 0

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Whether it has finished, failed or been abandoned; harmless if it is already gone."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.blocks.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt(self, sequence: S) -> None:
        """Give up its blocks. It is first in line to be computed again."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def schedule(self) -> list[tuple[S, Chunk]]:
        block_tokens = self.blocks.block_tokens
        for sequence in [each for each in self.running if each.computed == len(each.blocks) * block_tokens]:
            while sequence.blocks and not self.blocks.grow(sequence):
                self.preempt(self.running[-1])
        prompts = [sequence for sequence in self.running if sequence.computed < len(sequence.tokens) - 1]
        self._admit_waiting(prompts)
        extra, step = self._share(prompts), []
        for sequence in self.running:
            start = sequence.computed
            if sequence in extra:
                tokens = sequence.tokens[start : start + 1 + extra[sequence]]
                first_wanted = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
                logits = max(start + len(tokens) - first_wanted, 0)
            else:
                tokens, logits = sequence.tokens[start:] or [PENDING], 1
            place = sequence.long_context, sequence.row, sequence.sent, sequence.rewound
            step.append((sequence, Chunk(tokens, start, sequence.blocks, logits, *place)))
        return step

    def _admit_waiting(self, prompts: list[S]) -> None:
        """Only those that this step has tokens for: one that waits may find its prefix cached. They join `prompts`."""
        rows, demand = self._free_rows(), sum(map(self._cost, prompts))
        while self.waiting and demand < self._spare:
            if not self._admit(self.waiting[0], rows):
                return  # nobody passes one that is waiting for room
            prompts.append(self.running[-1])
            demand += self._cost(prompts[-1])
        if not (prompts and self.waiting) or len(self.running) == self.max_sequences:
            return
        short = max(map(_remaining, prompts)) // 2
        passing = (each for each in itertools.islice(self.waiting, _LOOKAHEAD) if len(each.tokens) <= short)
        for sequence in sorted(passing, key=_remaining):
            ahead = sum(self._cost(each) + 1 for each in prompts[1:] if _remaining(each) <= _remaining(sequence))
            if ahead >= self._spare // 2 or not self._admit(sequence, rows):
                return
            prompts.append(sequence)

    def _share(self, prompts: list[S]) -> dict[S, int]:
        """Each prompt's tokens beyond its first."""
        extra, spare, scorable = dict.fromkeys(prompts, 0), self._spare, SCORED_ROWS
        short = max(_LONG_PROMPT, max(map(_remaining, prompts), default=0) // 2)  # as those that may pass
        long = {sequence for sequence in prompts if self.paced and _remaining(sequence) > short}
        others = len(self.running) - len(long)
        self._steps_alone = 0 if others else self._steps_alone + 1
        # Each prompt that is waiting brings its own share, so a burst of them still gets full steps.
        pace = max(others, _LEAST_PACE * (len(long) + len(self.waiting))) if self._steps_alone < _LINGER else spare
        for turn, sequence in enumerate(prompts[:1] + sorted(prompts, key=_remaining)):
            part, weight = 1 if turn else 2, self._weight(sequence)
            more = min(_remaining(sequence) - extra[sequence], spare // part // weight)
            if sequence in long:
                more = min(more, pace // part // weight)
                pace -= more * weight
            if sequence.unscored:
                more = min(more, scorable // part)
                scorable -= more
            extra[sequence] += more
            spare -= more * weight
        return extra

    @property
    def _spare(self) -> int:
        return self.max_tokens - len(self.running)

    def _weight(self, sequence: S) -> int:
        return min(1 + sequence.computed // self._depth, _MOST_WEIGHT)

    def _cost(self, sequence: S) -> int:
        return _remaining(sequence) * self._weight(sequence)

    def _admit(self, sequence: S, rows: Iterator[int]) -> bool:
        """A preempted sequence waits for its pending token, which stayed behind in its old row."""
        if sequence.pending or len(self.running) == self.max_sequences or not self.blocks.admit(sequence):
            return False
        sequence.row = next(rows)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.admitted_tokens += len(sequence.tokens)
        self.reused_tokens += sequence.computed
        if sequence.cached_tokens is None:  # after a preemption it finds its own blocks
            sequence.cached_tokens = sequence.computed
        return True

    def _free_rows(self) -> Iterator[int]:
        """Worked out only when one is needed."""
        yield from sorted(set(range(self.max_sequences)) - {sequence.row for sequence in self.running})


def _remaining(sequence: Sequence) -> int:
    """Its tokens still to compute, beyond the one that every step gives it."""
    return len(sequence.tokens) - sequence.computed - 1
