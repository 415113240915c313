"""Request bodies. A field that we do not implement is refused by name, unless its value asks for nothing."""

import json
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fp8_format.models.conversation import reasoning_of

from ..chat.requests import ChatOptions
from ..params import MAX_LISTED_TOKENS, SamplingParams, StructuredOutputs
from .errors import ApiError
from .limits import MAX_MESSAGES, MAX_SEQUENCES, check_values

# These have no effect on the answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "background": (False,),
    "top_logprobs": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "service_tier": ("auto", "default"),
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Parsed(_Strict):
    model: str | None = None

    @property
    def has_grammar(self) -> bool:
        return False

    @classmethod
    def parse(cls, raw: bytearray) -> Self:
        check_values(raw)
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError):
            raise ApiError(400, "the body is not valid JSON") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        return cls.checked(fields)

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        fields = {
            name: value
            for name, value in given.items()
            if value is not None
            and name not in _LABELS
            and (name in cls.model_fields or value not in _HARMLESS.get(name, ()))
        }
        if unknown := next((name for name in fields if name not in cls.model_fields), None):
            raise ApiError(400, f"{unknown[:100]!r} is not supported by this server", unknown, "unsupported_parameter")
        for name, value in fields.items():  # validation makes a record of every item that is wrong
            if (
                name not in ("prompt", "messages", "input", "tokens")
                and isinstance(value, list | dict)
                and len(value) > MAX_LISTED_TOKENS
            ):
                raise ApiError(400, f"{name} takes up to {MAX_LISTED_TOKENS} items, and has {len(value)}", name)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = str(next(iter(first["loc"]), "body"))
            raise ApiError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}", name) from None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def structured(self) -> StructuredOutputs | None:
        if self.type != "json_schema":
            return StructuredOutputs(json_object=True) if self.type == "json_object" else None
        if not isinstance(schema := (self.json_schema or {}).get("schema"), dict):
            raise ApiError(400, "response_format.json_schema.schema must be a JSON schema", "response_format")
        return StructuredOutputs(json=schema)


class Body(Parsed):
    default_max_tokens: ClassVar[int | None] = None

    response_format: ResponseFormat = ResponseFormat(type="text")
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
    min_tokens: int = 0
    truncate_prompt_tokens: int | None = None
    structured_outputs: dict[str, Any] | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def has_grammar(self) -> bool:
        return self.response_format.type != "text" or self.structured_outputs is not None

    def _params(self, **more: Any) -> SamplingParams:
        shared = {
            name: getattr(self, name) for name in Body.model_fields if name in SamplingParams.__dataclass_fields__
        }
        shared["max_tokens"] = self.default_max_tokens if self.asked_tokens is None else self.asked_tokens
        if structured := self.response_format.structured():
            if self.structured_outputs is not None:
                raise ApiError(400, "give response_format or structured_outputs, not both", "response_format")
            shared["structured_outputs"] = structured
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


class Conversation(Parsed):
    messages: Any = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None

    @property
    def options(self) -> ChatOptions:
        options = {name: getattr(self, name) for name in ChatOptions.__dataclass_fields__}
        effort: dict[str, Any] = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        effort |= {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        options["chat_template_kwargs"] = effort | self.chat_template_kwargs
        return ChatOptions(**options)

    def turns(self) -> list[dict[str, Any]]:
        if not isinstance(self.messages, list) or not 0 < len(self.messages) <= MAX_MESSAGES:
            raise ApiError(400, f"messages must be a list of 1 to {MAX_MESSAGES} messages", "messages")
        return [*map(_turn, self.messages)]


def _turn(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ApiError(400, "each message must be an object with a role and content", "messages")
    role = message.get("role")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ApiError(
            400, f"the role {str(role)[:40]!r} is not supported: use system, user, assistant or tool", "messages"
        )
    if feature := next((key for key in ("function_call", "audio") if message.get(key)), None):
        raise ApiError(400, f"{feature!r} is not supported by this server", "messages", "unsupported_parameter")
    turn = {"role": "system" if role == "developer" else role, "content": message.get("content")}
    turn |= {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
    if reasoning := reasoning_of(message):
        turn |= {"reasoning": reasoning, "content": turn["content"] or ""}
    return turn | ({"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {})


class ChatBody(Body, Conversation):
    logprobs: bool = False
    top_logprobs: int | None = None

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or self.tool_choice not in (None, "none", "auto")

    @cached_property
    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self._params(logprobs=(self.top_logprobs or 0) if self.logprobs else None)


class TokenizeBody(Conversation):
    """With a prompt, or with messages."""

    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default, only for a prompt
    return_token_strs: bool = False


class DetokenizeBody(Parsed):
    tokens: Any
