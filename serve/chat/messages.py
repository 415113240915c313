"""A conversation in typed parts. Every protocol is parsed into this, and the prompt is made from this alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from ..outputs import ToolCall
from ..params import SamplingParams
from .events import Reasoning, Text

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Prompt = str | Sequence[int]


class Base64(NamedTuple):
    text: str


# A string is a URL. No protocol makes a Path, so no client can have a file read.
ImageSource: TypeAlias = "str | Base64 | bytes | Path | Picture"


@dataclass(frozen=True, eq=False)
class Image:
    source: ImageSource = field(repr=False)
    place: str  # in the request, such as messages[0].content[1]

    @property
    def name(self) -> str:
        return f"the image at {self.place}"


@dataclass(frozen=True)
class Media:
    """A sound, a video, a file or the like. It is refused by this name."""

    kind: str


Shown = Text | Image | Media  # what a message's content holds


@dataclass(frozen=True)
class ToolResult:
    call_id: str | None
    parts: tuple[Shown, ...]


Part = Shown | Reasoning | ToolCall | ToolResult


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

    @property
    def images(self) -> list[Image]:
        """In order. An image's number is its index here."""
        images = []
        for message in self.messages:
            for part in message.parts:
                shown = part.parts if isinstance(part, ToolResult) else (part,)
                images += [inner for inner in shown if isinstance(inner, Image)]
        return images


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
