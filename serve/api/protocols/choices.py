"""What OpenAI's chat and text completions share: their sampling fields, and the envelope around their choices."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, ClassVar, Literal

from fp8_format.models.tokenizer import Tokenizer

from ...chat.answers import Answer, Whole
from ...chat.events import Event
from ...engine.text import token_bytes
from ...params import SamplingParams, StructuredOutputs
from ..errors import ApiError
from .body import Fields, OpenAIBody
from .exchange import Context, Exchange, Frame, Json

LEAST_LOGPROB = -9999.0  # JSON has no infinity

# OpenAI's, vLLM's and llama.cpp's.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "top_logprobs": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "echo": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "documents": ([],),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "vllm_xargs": ({},),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "watermarking": (False,),
    "truncation_side": ("left",),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_prompt_text": (False,),
    "typical_p": (1,),
    "repeat_penalty": (1,),
    "mirostat": (0,),
    "n_predict": (-1,),
    **dict.fromkeys(("audio", "web_search_options", "prompt_embeds", "chat_template", "lora_request"), ()),
    **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "thinking_token_budget", "grammar", "json_schema"), ()),
    **dict.fromkeys(("moderation", "repetition_detection", "kv_transfer_params"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), ()),
}


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def structured(self) -> StructuredOutputs | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return StructuredOutputs(json_object=True)
        schema = (self.json_schema or {}).get("schema")
        if not isinstance(schema, dict):
            raise ApiError(400, "response_format.json_schema.schema must be a JSON schema", "response_format")
        return StructuredOutputs(json=schema)


class SampledBody(OpenAIBody):
    unimplemented = UNIMPLEMENTED

    user: str | int | None = None
    cache_salt: str | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    include_stop_str_in_output: bool = False
    # Passed to SamplingParams as they are.
    n: int = 1
    stop_token_ids: list[Any] | None = None
    skip_special_tokens: bool = True
    min_tokens: int = 0
    truncate_prompt_tokens: int | None = None
    structured_outputs: dict[str, Any] | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def owner(self) -> tuple[str | None, ...]:
        return None if self.user is None else str(self.user), self.cache_salt

    def params(self, default_max_tokens: int | None, **more: Any) -> SamplingParams:
        names = SampledBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        values = {name: getattr(self, name) for name in names}
        values["max_tokens"] = default_max_tokens if self.asked_tokens is None else self.asked_tokens
        if structured := self.response_format.structured():
            if self.structured_outputs is not None:
                raise ApiError(400, "give response_format or structured_outputs, not both", "response_format")
            values["structured_outputs"] = structured
        return SamplingParams(**values, **more)


class Choices(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: SampledBody, context: Context) -> None:
        super().__init__(body, context)
        self._options = body.stream_options
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": context.model,
        }
        self._counted: list[Counter[str]] = [Counter() for _ in context.answers]
        self._totals: Counter[str] = Counter()

    @abstractmethod
    def streamed_choice(self, index: int, events: list[Event]) -> Json: ...

    @abstractmethod
    def whole_choice(self, index: int, answer: Whole) -> Json: ...

    def chunk(self, index: int, events: list[Event]) -> list[Frame]:
        data = {**self._envelope, "choices": [self.streamed_choice(index, events)]}
        if self._options.include_usage:
            data["usage"] = self._running_usage(index) if self._options.continuous_usage_stats else None
        return [Frame(data)]

    def closing(self, error: ApiError | None) -> list[Frame]:
        frames = []
        if error:
            frames.append(Frame(self.error(error)))
        elif self._options.include_usage:
            frames.append(Frame({**self._envelope, "choices": [], "usage": self._usage(range(len(self._counted)))}))
        return [*frames, Frame("[DONE]")]

    def whole(self, answers: list[Whole]) -> Json:
        choices = [self.whole_choice(index, answer) for index, answer in enumerate(answers)]
        return {**self._envelope, "choices": choices, "usage": self._usage(range(len(self._counted)))}

    def _running_usage(self, index: int) -> Json:
        """After the first chunk only its own answer is counted again: a request may have a thousand."""
        return self._usage([index] if self._totals else range(len(self._counted)))

    def _usage(self, changed: Iterable[int]) -> Json:
        totals = self._totals
        for index in changed:
            totals.subtract(self._counted[index])
            self._counted[index] = _counts(self.context.answers[index])
            totals.update(self._counted[index])
        return {
            "prompt_tokens": totals["prompt"],
            "completion_tokens": totals["completion"],
            "total_tokens": totals["prompt"] + totals["completion"],
            "prompt_tokens_details": {"cached_tokens": totals["cached"]},
            "completion_tokens_details": {"reasoning_tokens": totals["reasoning"]},
        }


def _counts(answer: Answer) -> Counter[str]:
    """A prompt counts once, however many answers it has."""
    usage = answer.usage
    counts = Counter(completion=usage.completion_tokens, reasoning=usage.reasoning_tokens)
    if answer.generation.index == 0:
        counts.update(prompt=usage.prompt_tokens, cached=usage.cached_tokens)
    return counts


@lru_cache(maxsize=1 << 16)
def spelling(tokenizer: Tokenizer, token: int) -> tuple[str, list[int]]:
    """A token's text, and its bytes."""
    raw = token_bytes(tokenizer, token)
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
    return text, list(raw)
