"""What is timed, and the marks that it must reach."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    streams: int
    prompt: int  # tokens in each stream
    new_tokens: int  # with one, the rate is that of the prompt
    least_ratio: float = 0.0  # to llama.cpp
    sampling: tuple[tuple[str, Any], ...] = (("temperature", 0),)
    weight_only: bool = False

    @property
    def shape(self) -> "Case":
        """All that llama.cpp's benchmarks can be told: they do not sample."""
        return Case(self.streams, self.prompt, self.new_tokens)

    @property
    def long(self) -> bool:
        return self.streams * self.prompt >= 2048

    @property
    def bound_by_memory(self) -> bool:
        return self.streams == 1 and self.new_tokens > 1


DECODE, PREFILL = "decode", "prefill of 512"
_TOP_P = ("temperature", 0.8), ("top_p", 0.9)
CASES = {
    DECODE: Case(1, 1, 128, 1.15),
    "decode at 2,048": Case(1, 2048, 64, 1.15),
    PREFILL: Case(1, 512, 1, 1.3),
    "16 streams": Case(16, 128, 64, 1.6),
    "decode, top-p": Case(1, 1, 128, sampling=_TOP_P),
    "decode, top-p and penalties": Case(1, 1, 128, sampling=(*_TOP_P, ("repetition_penalty", 1.1))),
    "decode, weight-only": Case(1, 1, 128, weight_only=True),
    "prefill, weight-only": Case(1, 512, 1, weight_only=True),
}
SMALL_MODEL_DECODE = 1.3  # SmolLM2's mark
ENOUGH_OF_THE_LIMIT = 0.9  # a decode that takes this share of the memory's rate needs no ratio
MOST_MEMORY = 1.2  # times the checkpoint, beside the cache and the copy of the head
