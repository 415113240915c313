"""What generation returns. The names are vLLM's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TokenLogprobs:
    """Of the model's own distribution, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    reasoning: str = ""  # of a chat, whose `text` is then the rest
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestOutput:
    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # nothing predicts the first token
