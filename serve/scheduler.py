"""Chooses each step's tokens: first come, first served, with chunked prefill and preemption.

Only the youngest sequence is ever preempted, and the cache holds at least one whole context, so
the oldest always advances and nothing starves.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from .blocks import BlockManager
from .sequence import PENDING, Chunk, Sequence

SCORED_ROWS = 256  # prompt tokens that get logits in one step: each is a row of the whole vocabulary

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(self, blocks: BlockManager, max_sequences: int, max_tokens: int) -> None:
        self.blocks, self.max_tokens = blocks, max_tokens
        self.max_sequences = min(max_sequences, max_tokens)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # the oldest first
        self.preemptions = 0
        self.reused_tokens = 0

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
        # Every running sequence gets a token; prompts share what is left, in order of arrival.
        spare, scorable = self.max_tokens - len(self.running), SCORED_ROWS
        step: list[tuple[S, Chunk]] = []
        free_rows = self._free_rows()
        while True:
            for sequence in self.running[len(step) :]:
                start = sequence.computed
                if start >= len(sequence.tokens) - 1:  # it is decoding
                    tokens, logits = sequence.tokens[start:] or [PENDING], 1
                else:
                    tokens, logits = _prefill(sequence, 1 + (min(spare, scorable) if sequence.unscored else spare))
                    spare, scorable = spare - len(tokens) + 1, max(scorable - logits, 0)
                chunk = Chunk(
                    tokens, start, sequence.blocks, logits, sequence.long_context, sequence.row, sequence.sent
                )
                step.append((sequence, chunk))
            if not (spare and self._admit()):
                return step
            self.running[-1].row, spare = next(free_rows), spare - 1

    def _admit(self) -> bool:
        """A preempted sequence waits for its pending token, which stayed behind in its old row."""
        if not self.waiting or self.waiting[0].pending or len(self.running) >= self.max_sequences:
            return False
        if not self.blocks.admit(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        self.reused_tokens += self.running[-1].computed
        return True

    def _free_rows(self) -> Iterator[int]:
        """Worked out when the first is needed, which is after its sequence has joined the others."""
        yield from sorted(set(range(self.max_sequences)) - {sequence.row for sequence in self.running[:-1]})


def _prefill(sequence: Sequence, most: int) -> tuple[list[int], int]:
    """Its next tokens, and how many of them need logits."""
    tokens = sequence.tokens[sequence.computed : sequence.computed + most]
    first_wanted = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
    return tokens, max(sequence.computed + len(tokens) - first_wanted, 0)
