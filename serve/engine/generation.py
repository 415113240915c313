"""One answer in the making, and what each step adds to it."""

import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..outputs import TokenLogprobs
from ..params import SamplingParams
from ..runtime.sequence import Sequence
from .grammar import Constraint
from .text import TextStream

NO_PENALTIES = (1.0, 0.0, 0.0)  # repetition, presence, frequency
NO_FILTERS = (0, 1.0, 0.0)  # top-k, top-p, min-p
NOT_FINITE = "the model's output is not finite"
_GREEDY_BELOW = 1e-5
_BELOW_ONE = 1 - 2**-23  # in float32 too


class Generation(Sequence):
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        index: int,
        text: TextStream,
        stop_tokens: set[int],
        limit: int,
        vocabulary: int,
        constraint: Constraint | None = None,
        scope: bytes = b"",
    ) -> None:
        """`params` has the model's defaults filled in, and `limit` is the tokens that it may generate."""
        super().__init__(list(prompt), range(0 if params.prompt_logprobs is None else len(prompt) - 1), scope=scope)
        self.prompt, self.params, self.index, self.text, self.stop_tokens = prompt, params, index, text, stop_tokens
        self.unspelled = stop_tokens  # those of them that add no text
        self.limit, self.full_length = limit, len(prompt) + limit
        self.prompt_logprobs: list[TokenLogprobs | None] = [None]
        self.ended = False  # then whatever the device still returns for it is dropped
        self.constraint = constraint
        self.fetch_pending: Callable[[], int] | None = None  # waits for the token that the device has drawn last

        # The settings, as the sampler takes them.
        self.temperature = params.temperature if (params.temperature or 0) >= _GREEDY_BELOW else 0
        self.penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        self.filters = (params.top_k if 0 < (params.top_k or 0) < vocabulary else 0, params.top_p, params.min_p)
        self._bias = _columns(params.logit_bias or {})
        self._early_bias = params.min_tokens and _columns(
            {**(params.logit_bias or {}), **dict.fromkeys(stop_tokens, -np.inf)}
        )
        self.steered = bool(params.logit_bias or params.min_tokens)
        self._random = random.Random(None if params.seed is None else f"{params.seed} {index}").random
        self.roll()

    @property
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, and what is added to their logits in the next draw."""
        early = len(self.tokens) + self.pending - len(self.prompt) < self.params.min_tokens
        return self._early_bias if early and self._early_bias else self._bias

    def allowed(self) -> np.ndarray:
        """The grammar's mask for the next draw. With overlap, the device has its next step while this waits."""
        assert self.constraint is not None
        if self.pending and self.fetch_pending:
            self.constraint.consume(len(self.tokens), self.fetch_pending())
        return self.constraint.allowed()

    def roll(self) -> None:
        """The next draw's randomness. It changes only once a draw has been launched, so a step can be retried."""
        self.uniforms = min(self._random(), _BELOW_ONE), min(self._random(), _BELOW_ONE)

    def append(self, token: int | None, logprobs: TokenLogprobs | None) -> "Update":
        if token is None:
            raise FloatingPointError(NOT_FINITE)
        if not self.limit:  # only its prompt was wanted
            return Update(self, finish_reason="length")
        if self.constraint:
            self.constraint.consume(len(self.tokens), token)
        self.tokens.append(token)
        stop, full = token in self.stop_tokens, len(self.tokens) >= self.full_length
        over = stop or bool(self.constraint and self.constraint.complete)
        may_stop = len(self.tokens) - len(self.prompt) > self.params.min_tokens
        text = self.text.push(None if token in self.unspelled else token, over or full, may_stop)
        reason = None
        if over or self.text.stopped:
            reason = "stop"
        elif full:
            reason = "length"
        return Update(self, text, token, logprobs, reason, stop_string=self.text.stopped)


def _columns(bias: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    return np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)


class Update(NamedTuple):
    """A generation's last update has a finish reason or an error."""

    generation: Generation
    text: str = ""
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    finish_reason: str | None = None
    error: str | None = None
    stop_string: str | None = None  # that ended it, and that `text` leaves out

    @property
    def last(self) -> bool:
        return bool(self.finish_reason or self.error)
