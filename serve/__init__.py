"""Serves FP8 and 16-bit checkpoints: `LLM` from Python, `python -m serve` over HTTP."""

from .llm import LLM
from .outputs import CompletionOutput, RequestOutput, TokenLogprobs
from .params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "TokenLogprobs"]
