"""One answer in the making, and what each step adds to it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..model.images.encoded import PlacedImage
from ..outputs import TokenLogprobs
from ..params import SamplingParams
from ..runtime.sequence import Chunk, Sequence
from .grammar import Constraint
from .sampling_state import Bias, SamplingState
from .text import TextStream

NOT_FINITE = "the model's output is not finite"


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
        images: tuple[PlacedImage, ...] = (),
    ) -> None:
        """`params` has the model's defaults filled in, and `limit` is the tokens that it may generate."""
        unscored = range(0 if params.prompt_logprobs is None else len(prompt) - 1)
        super().__init__(list(prompt), unscored, scope=scope, images=images)

        # What was asked for.
        self.prompt = prompt
        self.params = params
        self.index = index
        self.limit = limit
        self.full_length = len(prompt) + limit
        self.stop_tokens = stop_tokens
        self.unspelled = stop_tokens  # those of them that add no text

        # How its tokens are drawn.
        self.sampling = SamplingState(params, index, stop_tokens, vocabulary)
        self.constraint = constraint
        if constraint is None and params.logprobs is None and params.prompt_logprobs is None:
            self.leading = self.sampling.leading
        self.fetch_pending: Callable[[], int] | None = None  # waits for the token that the device has drawn last

        # What has come of it.
        self.text = text
        self.prompt_logprobs: list[TokenLogprobs | None] = [None]
        self.suspect_until = 0  # a step failed on its way to this position, so until then it runs alone
        self.ended = False  # then whatever the device still returns for it is dropped

    @property
    def bias(self) -> Bias:
        """For the next draw."""
        return self.sampling.bias(len(self.tokens) + self.pending - len(self.prompt))

    def allowed(self) -> np.ndarray:
        """The grammar's mask for the next draw. With overlap, the device has its next step while this waits."""
        assert self.constraint is not None
        if self.pending and self.fetch_pending:
            self.constraint.consume(len(self.tokens), self.fetch_pending())
        return self.constraint.allowed()

    def append(self, token: int | None, logprobs: TokenLogprobs | None) -> "Update":
        if token is None:
            raise FloatingPointError(NOT_FINITE)
        if not self.limit:  # only its prompt was wanted
            return Update(self, finish_reason="length")
        if self.constraint:
            self.constraint.consume(len(self.tokens), token)
        self.tokens.append(token)
        full = len(self.tokens) >= self.full_length
        over = token in self.stop_tokens or bool(self.constraint and self.constraint.complete)
        may_stop = len(self.tokens) - len(self.prompt) > self.params.min_tokens
        text = self.text.push(None if token in self.unspelled else token, over or full, may_stop)
        reason = None
        if over or self.text.stopped:
            reason = "stop"
        elif full:
            reason = "length"
        return Update(self, text, token, logprobs, reason, stop_string=self.text.stopped)


Work = list[tuple[Generation, Chunk]]  # a step's sequences, each with its next tokens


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
