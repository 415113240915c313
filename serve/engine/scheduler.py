"""Chooses each step's tokens: first come, first served, with chunked prefill and preemption.

Every running sequence gets a token. Of what is left, the oldest prompt gets half and the rest goes to
the shortest first, so a short request passes a long prefill and cannot starve it. Only the youngest
sequence is ever preempted, and the cache holds the longest at its peak, so the oldest always advances.
"""

import itertools
import sys
from collections import deque
from typing import Generic, TypeVar

from ..runtime.sequence import PENDING, SCORED_ROWS, Chunk, Sequence
from .cache.manager import CacheManager

_MOST_WEIGHT = 16  # or chunks would be too short to multiply well
_LEAST_PACE = 1  # tokens beyond the first: two take about as long to multiply as the weights take to read
_LONG_PROMPT = 128  # tokens still to go
_LINGER = 16  # steps for which the pace outlasts the others, since a client's next request often follows at once
_LOOKAHEAD = 2048  # waiting sequences among which a short one is sought

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(
        self, cache: CacheManager, max_sequences: int, max_tokens: int, depth: int = sys.maxsize, paced: bool = False
    ) -> None:
        """A prompt's token counts once more for each `depth` tokens before it, as its attention costs that much.

        If `paced`, a long prompt is held to about as many tokens a step as the others take.
        """
        self.cache = cache
        self.max_tokens = max_tokens
        self.max_sequences = min(max_sequences, max_tokens)
        self._depth = depth
        self._paced = paced
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # the oldest first
        self._rows: dict[int, S] = {}  # the same, by their rows
        self._steps_alone = _LINGER
        self.preemptions = 0
        self.admitted_tokens = self.reused_tokens = 0

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Whether it has finished, failed or been abandoned; harmless if it is already gone."""
        if self._rows.get(sequence.row) is sequence:
            del self._rows[sequence.row]
            self.running.remove(sequence)
            self.cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt(self, sequence: S) -> None:
        """Give up its blocks. It is first in line to be computed again."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def schedule(self) -> list[tuple[S, Chunk]]:
        self._grow_running()
        prompts = [sequence for sequence in self.running if sequence.computed < len(sequence.tokens) - 1]
        self._admit_waiting(prompts)
        ends = self._grow_prompts(self._share(prompts))
        step = []
        for sequence in self.running:
            start = sequence.computed
            if ends.get(sequence) == start:  # it waits for a step with room for its image
                continue
            if sequence in ends:
                tokens = sequence.tokens[start : ends[sequence]]
                first_wanted = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
                logits = max(start + len(tokens) - first_wanted, 0)
            else:
                tokens = sequence.tokens[start:] or [PENDING]
                logits = 1
            place = sequence.long_context, sequence.row, sequence.sent, sequence.rewound
            chunk = Chunk(tokens, start, sequence.blocks, logits, *place, sequence.images, sequence.leading)
            step.append((sequence, chunk))
        return step

    def _grow_running(self) -> None:
        for sequence in self.cache.filled(self.running):
            self._grow(sequence, sequence.computed + 1)

    def _grow_prompts(self, extra: dict[S, int]) -> dict[S, int]:
        """Where each prompt's chunk ends."""
        ends = {}
        for sequence, more in extra.items():
            most = sequence.computed + 1 + more
            ends[sequence] = self.cache.chunk_end(sequence, most)
            if run := sequence.two_way_run(ends[sequence]):
                ends[sequence] = run.stop if run.stop <= most else run.start
            self._grow(sequence, ends[sequence])
        return ends

    def _grow(self, sequence: S, end: int) -> None:
        """At the cost of the youngest if need be, which may be itself."""
        while self._rows.get(sequence.row) is sequence and not self.cache.grow(sequence, end):
            self.preempt(self.running[-1])

    def _admit_waiting(self, prompts: list[S]) -> None:
        """Only those that this step has tokens for: one that waits may find its prefix cached. They join `prompts`."""
        demand = sum(map(self._cost, prompts))
        while self.waiting and demand < self._spare:
            sequence = self.waiting[0]
            if not self._admit(sequence):
                return  # nobody passes one that is waiting for room
            prompts.append(sequence)
            demand += self._cost(sequence)
        if prompts and self.waiting and len(self.running) < self.max_sequences:
            self._admit_short(prompts)

    def _admit_short(self, prompts: list[S]) -> None:
        """Those that may pass a long prompt, while the shorter ones ahead leave them some of the step."""
        short = max(map(_remaining, prompts)) // 2
        near = itertools.islice(self.waiting, _LOOKAHEAD)
        passing = [sequence for sequence in near if len(sequence.tokens) <= short]
        for sequence in sorted(passing, key=_remaining):
            ahead = [prompt for prompt in prompts[1:] if _remaining(prompt) <= _remaining(sequence)]
            if sum(self._cost(prompt) + 1 for prompt in ahead) >= self._spare // 2:
                return
            if not self._admit(sequence):
                return
            prompts.append(sequence)

    def _share(self, prompts: list[S]) -> dict[S, int]:
        """Each prompt's tokens beyond its first."""
        held = self._held_back(prompts)
        pace = self._pace(len(held))
        spare = self._spare
        scorable = SCORED_ROWS
        # The oldest may take a half of each allowance. Then each may take what is left, the shortest first.
        turns = [(sequence, 2) for sequence in prompts[:1]]
        turns += [(sequence, 1) for sequence in sorted(prompts, key=_remaining)]
        extra = dict.fromkeys(prompts, 0)
        # An image whose tokens see each other comes whole. The oldest such never waits, even if the step is full.
        for sequence in prompts:
            run = sequence.two_way_run(sequence.computed + 1)
            if run and (len(run) - 1 <= spare or not any(extra.values())):
                extra[sequence] = len(run) - 1
                spare = max(spare - extra[sequence], 0)
        for sequence, parts in turns:
            weight = self._weight(sequence)
            wanted = _remaining(sequence) - extra[sequence]
            affordable = spare // parts // weight
            more = min(wanted, affordable)
            if sequence in held:
                more = min(more, pace // parts // weight)
                pace -= more * weight
            if sequence.unscored:
                more = min(more, scorable // parts)
                scorable -= more
            extra[sequence] += more
            spare -= more * weight
        return extra

    def _held_back(self, prompts: list[S]) -> set[S]:
        """The long prompts, which keep to the pace."""
        if not (self._paced and prompts):
            return set()
        short = max(_LONG_PROMPT, max(map(_remaining, prompts)) // 2)  # as those that may pass
        return {sequence for sequence in prompts if _remaining(sequence) > short}

    def _pace(self, held: int) -> int:
        """The tokens that the `held` prompts share in this step. It is asked once a step."""
        others = len(self.running) - held
        if others:
            self._steps_alone = 0
        else:
            self._steps_alone += 1
        if self._steps_alone >= _LINGER:
            return self._spare
        # Each prompt that is waiting brings its own share, so a burst of them still gets full steps.
        return max(others, _LEAST_PACE * (held + len(self.waiting)))

    @property
    def _spare(self) -> int:
        return self.max_tokens - len(self.running)

    def _weight(self, sequence: S) -> int:
        return min(1 + sequence.computed // self._depth, _MOST_WEIGHT)

    def _cost(self, sequence: S) -> int:
        return _remaining(sequence) * self._weight(sequence)

    def _admit(self, sequence: S) -> bool:
        """A preempted sequence waits for its pending token, which stayed behind in its old row."""
        if sequence.pending or len(self.running) == self.max_sequences:
            return False
        row = next(itertools.filterfalse(self._rows.__contains__, itertools.count()))
        if not self.cache.admit(sequence, row):
            return False
        self._rows[row] = sequence
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.admitted_tokens += len(sequence.tokens)
        self.reused_tokens += sequence.computed
        if sequence.cached_tokens is None:  # after a preemption it finds its own blocks
            sequence.cached_tokens = sequence.computed
        return True


def _remaining(sequence: Sequence) -> int:
    """Its tokens still to compute, beyond the one that every step gives it."""
    return len(sequence.tokens) - sequence.computed - 1
