"""Quantize a Hugging Face language model to FP8, and serve it. A name is imported when it is first used."""

from typing import TYPE_CHECKING, Any

from fp8_format import Fp8KitError, __version__
from fp8_format.process.packages import load

if TYPE_CHECKING:
    from quantize import quantize
    from serve import LLM, SamplingParams

__all__ = ["LLM", "Fp8KitError", "SamplingParams", "__version__", "quantize"]

_HOMES = {"quantize": "quantize.api", "LLM": "serve.llm", "SamplingParams": "serve.params"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(load(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
