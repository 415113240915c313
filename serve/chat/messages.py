"""A conversation in typed parts. Every protocol is parsed into this, and the prompt is made from this alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..outputs import ToolCall
from ..params import SamplingParams
from .events import Reasoning, Text

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Media:
    """An image, a sound, a file or the like. It is refused by this name."""

    kind: str


@dataclass(frozen=True)
class ToolResult:
    call_id: str | None
    parts: tuple[Text | Media, ...]


Part = Text | Media | Reasoning | ToolCall | ToolResult


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool; from Python, any that the template knows
    parts: tuple[Part, ...]  # a tool's message has one ToolResult
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the template as they are, such as `name`


@dataclass(frozen=True)
class Tool:
    function: Mapping[str, Any]  # a name, and perhaps a description and parameters, in the client's order

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def parameters(self) -> Mapping[str, Any]:
        """A JSON schema."""
        return self.function.get("parameters") or {}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None  # with "required", the name of the one that must be called
    parallel_calls: bool = True
    reply: bool = True  # the template opens the assistant's turn
    continues: bool = False  # the answer goes on from the last message
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is asked, whatever the protocol: raw prompts to continue, or a conversation to answer."""

    params: SamplingParams
    prompts: Sequence[Prompt] = ()
    conversation: Conversation | None = None
    owner: tuple[str | None, ...] = ()  # whatever names its client. Nothing cached is shared with another's
    tell_cached: bool = False  # only if strangers do not share its `owner`: they could test guesses at its prompt
    keep_stop_string: bool = False
    hide_reasoning: bool = False  # its text and its logprobs. It is still counted
