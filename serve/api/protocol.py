"""Request bodies. A field that we do not implement is refused by name, unless its value asks for nothing."""

import json
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..params import MAX_LISTED_TOKENS, SamplingParams
from .errors import ApiError
from .limits import MAX_MESSAGES, MAX_SEQUENCES, check_values

# These have no effect on the answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "service_tier": ("auto", "default"),
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(_Strict):
    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    # Passed to SamplingParams as they are.
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @classmethod
    def parse(cls, raw: bytearray) -> Self:
        check_values(raw)
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError):
            raise ApiError(400, "the body is not valid JSON") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in _LABELS and value not in _HARMLESS.get(name, ())
        }
        if unknown := next((name for name in fields if name not in cls.model_fields), None):
            raise ApiError(400, f"{unknown[:100]!r} is not supported by this server", unknown, "unsupported_parameter")
        for name, value in fields.items():  # validation makes a record of every item that is wrong
            if name not in ("prompt", "messages") and isinstance(value, list | dict) and len(value) > MAX_LISTED_TOKENS:
                raise ApiError(400, f"{name} takes up to {MAX_LISTED_TOKENS} items, and has {len(value)}", name)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = str(next(iter(first["loc"]), "body"))
            raise ApiError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}", name) from None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _params(self, **more: Any) -> SamplingParams:
        shared = {
            name: getattr(self, name) for name in Body.model_fields if name in SamplingParams.__dataclass_fields__
        }
        shared["max_tokens"] = self.default_max_tokens if self.asked_tokens is None else self.asked_tokens
        return SamplingParams(**shared | more)


class CompletionBody(Body):
    default_max_tokens = 16

    prompt: Any
    echo: bool = False
    logprobs: int | None = None

    def prompts(self) -> list[str | list[int]]:
        one = not isinstance(self.prompt, list) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if one else self.prompt
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise ApiError(400, f"a request may ask for {MAX_SEQUENCES} completions at most, prompts times n", "prompt")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of either", "prompt")
        return prompts

    @cached_property
    def params(self) -> SamplingParams:
        return self._params(logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None)


class ChatBody(Body):
    messages: Any
    logprobs: bool = False
    top_logprobs: int | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] = {}

    def turns(self) -> list[dict[str, Any]]:
        if not isinstance(self.messages, list) or not 0 < len(self.messages) <= MAX_MESSAGES:
            raise ApiError(400, f"messages must be a list of 1 to {MAX_MESSAGES} messages", "messages")
        turns = []
        for message in self.messages:
            if not isinstance(message, dict):
                raise ApiError(400, "each message must be an object with a role and content", "messages")
            role = message.get("role")
            if role not in ("system", "developer", "user", "assistant"):
                raise ApiError(
                    400, f"the role {str(role)[:40]!r} is not supported: use system, user or assistant", "messages"
                )
            if feature := next((key for key in ("tool_calls", "function_call", "audio") if message.get(key)), None):
                raise ApiError(400, f"{feature!r} is not supported by this server", "messages", "unsupported_parameter")
            turn = {"role": "system" if role == "developer" else role, "content": message.get("content")}
            turns.append(turn | ({"name": message["name"]} if isinstance(message.get("name"), str) else {}))
        return turns

    @cached_property
    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self._params(logprobs=(self.top_logprobs or 0) if self.logprobs else None)
