"""What a request may ask of sampling, and the model's own defaults."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fp8_format.errors import Fp8KitError

MAX_N = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024

_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_N),
    "max_tokens": (int, 0, math.inf),
    "min_tokens": (int, 0, math.inf),
    "truncate_prompt_tokens": (int, -1, math.inf),
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, math.inf),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """What an answer must be. Give one."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool = False  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None

    def __post_init__(self) -> None:
        choices = isinstance(self.choice, list | tuple) and all(isinstance(each, str) for each in self.choice)
        given = [self.json, self.json_object or None, self.regex, self.choice]
        sound = (
            isinstance(self.json, Mapping | str)
            or self.json_object is True
            or isinstance(self.regex, str)
            or (choices and self.choice)
        )
        if given.count(None) != 3 or not sound:
            raise Fp8KitError(
                "structured_outputs takes one of json (a schema), json_object, regex and choice (a list of strings)"
            )


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """For the five values from `temperature` on, None follows the model's generation_config.json."""

    n: int = 1
    max_tokens: int | None = 256  # None runs to the end of the context
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 keeps every token
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # alternatives to report beside each generated token
    prompt_logprobs: int | None = None
    min_tokens: int = 0  # before these, no end token or stop string counts
    truncate_prompt_tokens: int | None = None  # keep only this many of the last; -1 is as many as fit
    structured_outputs: StructuredOutputs | Mapping[str, Any] | None = None  # a mapping holds the same keywords

    def __post_init__(self) -> None:
        if not isinstance(structured := self.structured_outputs, StructuredOutputs | None):
            given = (
                {key: value for key, value in structured.items() if value is not None and value is not False}
                if isinstance(structured, Mapping)
                else {}
            )
            if odd := given.keys() - StructuredOutputs.__dataclass_fields__.keys():
                raise Fp8KitError(
                    f"structured_outputs has no {str(min(odd))[:40]!r}: use json, json_object, regex or choice"
                )
            object.__setattr__(self, "structured_outputs", StructuredOutputs(**given))
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name in ("n", "min_tokens", "presence_penalty", "frequency_penalty"):
                _check_range(name, value, kind, least, most)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise Fp8KitError(f"min_tokens is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}")
        if self.truncate_prompt_tokens == 0:
            raise Fp8KitError("truncate_prompt_tokens cannot be 0")
        if max(len(self.logit_bias or ()), len(self.stop_token_ids or ())) > MAX_LISTED_TOKENS:
            raise Fp8KitError(f"logit_bias and stop_token_ids take up to {MAX_LISTED_TOKENS} tokens each")
        for bias in (self.logit_bias or {}).values():
            _check_range("each logit_bias", bias, float, -100, 100)
        stops = self.stop_strings
        if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise Fp8KitError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop != ""]


def _check_range(name: str, value: Any, kind: type, least: float, most: float) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, float) if kind is float else int)
        or not least <= value <= most
    ):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise Fp8KitError(f"{name} must be a {'whole ' * (kind is int)}number {bounds}, not {value!r}")


def with_defaults(params: SamplingParams, generation_config: Mapping[str, Any]) -> SamplingParams:
    own = {key: value for key in _NEUTRAL if (value := generation_config.get(key)) is not None}
    if generation_config.get("do_sample") is False:
        own["temperature"] = 0.0
    return replace(params, **{key: value for key, value in (_NEUTRAL | own).items() if getattr(params, key) is None})
