"""An answer as it arrives, whatever the model's format and whatever the protocol."""

from dataclasses import dataclass
from typing import Literal

from ..outputs import TokenLogprobs


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Its name is a tool's. Then come its `CallArguments` and a `CallEnd`, with no text between them."""

    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of a JSON object. The closing brace comes only once the call is known to be whole."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    whole: bool  # otherwise it broke or was cut short, is no call, and follows as `Text`


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # of those


@dataclass(frozen=True, slots=True)
class Done:
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    usage: Usage


Event = Text | Reasoning | CallStart | CallArguments | CallEnd | TokenLogprobs | Done
