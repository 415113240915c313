"""One answer in the making, and what each step adds to it."""

import random
from collections import Counter
from typing import NamedTuple

from .outputs import TokenLogprobs
from .params import SamplingParams
from .sequence import Sequence
from .text import TextStream


class Generation(Sequence):
    def __init__(
        self, prompt: list[int], params: SamplingParams, index: int, text: TextStream, stop_tokens: set[int], limit: int
    ) -> None:
        super().__init__(list(prompt), range(0 if params.prompt_logprobs is None else len(prompt) - 1))
        self.prompt, self.params, self.index, self.text, self.stop_tokens = prompt, params, index, text, stop_tokens
        self.limit = limit  # tokens that it may generate
        self.random = random.Random(None if params.seed is None else f"{params.seed} {index}")
        self.counts: Counter[int] = Counter()  # of generated tokens
        self.prompt_logprobs: list[TokenLogprobs | None] = [None]

    def append(self, token: int, logprobs: TokenLogprobs | None) -> "Update":
        self.tokens.append(token)
        self.counts[token] += 1
        stop, full = token in self.stop_tokens, len(self.tokens) - len(self.prompt) >= self.limit
        text = self.text.push(None if stop else token, last=stop or full)
        return Update(self, text, token, logprobs, "stop" if stop or self.text.stopped else "length" if full else None)


class Update(NamedTuple):
    """A generation's last update has a finish reason or an error."""

    generation: Generation
    text: str = ""
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    finish_reason: str | None = None
    error: str | None = None

    @property
    def last(self) -> bool:
        return bool(self.finish_reason or self.error)
