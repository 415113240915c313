"""From a conversation, its tools and its schema to a prompt, a grammar and a way to read the answers."""

from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError
from fp8_format.models.tokenizer import Tokenizer

from ..engine.generation import Update
from ..engine.grammar import Shape
from .conventions import ChatConventions, template_for
from .dicts import spell_tool
from .events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from .formats import bound_after
from .messages import Conversation
from .prompt import render
from .reader import Reader, Reading


class AnswerReader:
    def __init__(self, reading: Reading) -> None:
        self._reader = Reader(reading)
        self.reasoning_tokens = 0

    def push(self, update: Update) -> list[Event]:
        piece = self._reader.push(update.text, update.finish_reason)
        self.reasoning_tokens += bool(piece.reasoning)
        events: list[Event] = [event for event in (Reasoning(piece.reasoning), Text(piece.content)) if event.text]  # type: ignore
        for call in piece.calls:
            events += CallStart(call.id, call.name), CallArguments(call.arguments), CallEnd(True)
        return events


class Chat(NamedTuple):
    text: str  # the prompt
    shape: Shape
    reading: Reading | None  # None if an answer is all content
    delimiters: dict[int, str]

    def reader(self) -> AnswerReader | None:
        return AnswerReader(self.reading) if self.reading else None


def prepare_chat(
    tokenizer: Tokenizer, conventions: ChatConventions, conversation: Conversation, structured: bool
) -> Chat:
    """`structured` says that the answer has a schema or the like."""
    callable_tools, forced = _chosen(conversation)
    free = bool(callable_tools) and not forced
    if callable_tools and not conventions.shows_tools:
        raise Fp8KitError("this model's chat template would drop the tools: leave them out, or pass --chat-template")
    if free and not conventions.reads_calls:
        raise Fp8KitError(
            "this model's format for tool calls is not known: name a --tool-call-parser, or set tool_choice"
        )
    marker = conventions.tools.marker if free and conventions.tools else ""
    if free and structured and not marker:
        raise Fp8KitError("this model cannot choose between tools and structured output: drop one, or set tool_choice")
    text = render(tokenizer, conversation, conventions.tools.written if conventions.tools else "")

    thinking, tail = conventions.thinking, text.rstrip()
    begun = bool(thinking and tail.endswith(thinking.open.strip()))
    if thinking and not begun and (tail.endswith(thinking.close) or conversation.continues):
        thinking = None
    reading, prefix = None, thinking.open if thinking and begun else ""
    if conventions.own and not (forced or structured):
        reading = Reading(conventions.own, text, callable_tools)
        reading = reading if free else reading.without_calls()
    elif thinking or callable_tools:
        form = None if not free else bound_after(marker) if structured else conventions.tools
        reading = Reading(template_for(form, thinking), prefix, callable_tools, forced)
    parallel = conversation.parallel_calls and conventions.parallel and not conversation.only_tool
    shape = Shape(thinking, begun, callable_tools if forced or structured else [], parallel, marker)
    patterns = str(reading.template["fields"]).replace("\\", "") if reading else ""
    delimiters = {token: spelled for token, spelled in tokenizer.control_tokens.items() if spelled in patterns}
    return Chat(text, shape, reading and reading._replace(parallel=parallel), delimiters)


def _chosen(conversation: Conversation) -> tuple[list[dict[str, Any]], bool]:
    """The tools that may be called, and whether one must be."""
    if conversation.tool_choice == "none":
        return [], False
    forced = conversation.tool_choice == "required"
    tools = [spell_tool(tool) for tool in conversation.tools if conversation.only_tool in (None, tool.name)]
    if forced and not tools:
        raise Fp8KitError("tool_choice asks for a tool that is not in tools")
    return tools, forced
