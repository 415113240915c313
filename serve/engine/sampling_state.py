"""One answer's sampling settings as the sampler takes them, and its randomness."""

import random
from collections.abc import Mapping

import numpy as np

from fp8_kernels.operands import MOST_LEADING

from ..params import SamplingParams

NO_PENALTIES = (1.0, 0.0, 0.0)  # repetition, presence, frequency
NO_FILTERS = (0, 1.0, 0.0)  # top-k, top-p, min-p
_GREEDY_BELOW = 1e-5
_BELOW_ONE = 1 - 2**-23  # in float32 too

Bias = tuple[np.ndarray, np.ndarray]  # tokens, and what is added to their logits


class SamplingState:
    def __init__(self, params: SamplingParams, index: int, stop_tokens: set[int], vocabulary: int) -> None:
        """`index` tells the answers of one request apart."""
        self.temperature = params.temperature or 0.0
        if self.temperature < _GREEDY_BELOW:
            self.temperature = 0.0
        self.penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        top_k = params.top_k or 0
        if not 0 < top_k < vocabulary:
            top_k = 0
        self.filters = (top_k, params.top_p, params.min_p)

        bias = params.logit_bias or {}
        self.biased = bool(bias or params.min_tokens)
        self._min_tokens = params.min_tokens
        self._bias = self._early_bias = _columns(bias)
        if params.min_tokens:
            self._early_bias = _columns({**bias, **dict.fromkeys(stop_tokens, -np.inf)})

        seed = None if params.seed is None else f"{params.seed} {index}"
        self._random = random.Random(seed).random
        self.roll()

    @property
    def leading(self) -> int:
        """How many of the highest logits decide its draws, or 0 if any can."""
        if self.biased or self.penalties != NO_PENALTIES:
            return 0
        if not self.temperature:
            return 1
        top_k = self.filters[0]
        return top_k if top_k <= MOST_LEADING else 0

    def bias(self, generated: int) -> Bias:
        """For the draw that follows so many tokens."""
        return self._early_bias if generated < self._min_tokens else self._bias

    def roll(self) -> None:
        """The next draw's randomness. It changes only once a draw has been launched, so a step can be retried."""
        self.uniforms = min(self._random(), _BELOW_ONE), min(self._random(), _BELOW_ONE)


def _columns(bias: Mapping[int, float]) -> Bias:
    return np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)
