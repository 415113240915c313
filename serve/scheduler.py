"""Chooses each step's tokens: first come, first served, with chunked prefill and preemption.

Only the youngest sequence is ever preempted, and the cache holds at least one whole context, so
the oldest always advances and nothing starves.
"""

from collections import deque
from typing import Generic, TypeVar

from .blocks import BlockManager
from .sequence import Chunk, Sequence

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
        for sequence in list(self.running):
            while sequence.blocks and not self.blocks.grow(sequence):
                self.preempt(self.running[-1])
        # Every running sequence gets a token; prompts share what is left, in order of arrival.
        spare, scorable = self.max_tokens - len(self.running), SCORED_ROWS
        step: list[tuple[S, Chunk]] = []
        while True:
            if len(step) == len(self.running):
                if not (spare and self._admit()):
                    return step
                spare -= 1
            sequence = self.running[len(step)]
            most = 1 + (min(spare, scorable) if sequence.unscored else spare)
            chunk = _next_chunk(sequence, most)
            spare, scorable = spare - len(chunk.tokens) + 1, max(scorable - chunk.logits, 0)
            step.append((sequence, chunk))

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_sequences or not self.blocks.admit(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        self.reused_tokens += self.running[-1].computed
        return True


def _next_chunk(sequence: Sequence, most: int) -> Chunk:
    start = sequence.computed
    tokens = sequence.tokens[start : start + most]
    first_wanted = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
    return Chunk(tokens, start, sequence.blocks, max(start + len(tokens) - first_wanted, 0), sequence.long_context)
