"""From a conversation, its tools and its schema to a prompt, a grammar and a way to read the answers."""

from dataclasses import replace
from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError
from fp8_format.models.control import ChatText
from fp8_format.models.tokenizer import Tokenizer

from ..engine.grammar import Shape
from .conventions import UNREAD_CALLS, UNREAD_REASONING, ChatConventions
from .dicts import spell_tool
from .messages import Conversation
from .prompt import render
from .reading.answer import AnswerReader, Reading
from .reading.markers import atoms
from .reading.own import OwnReader, OwnReading
from .reading.syntax import Format

_TAIL = 400  # characters at the end of a prompt, which may open or close the reasoning

ChatReader = AnswerReader | OwnReader


class Chat(NamedTuple):
    text: ChatText  # the prompt
    shape: Shape
    reading: Reading | OwnReading | None  # None if an answer is all content
    delimiters: dict[int, str]  # the control tokens that the reader must see

    def reader(self) -> ChatReader | None:
        if isinstance(self.reading, OwnReading):
            return OwnReader(self.reading)
        return AnswerReader(self.reading) if self.reading else None


def prepare_chat(
    tokenizer: Tokenizer,
    conventions: ChatConventions,
    conversation: Conversation,
    structured: bool,
    placeholder: str = "",
) -> Chat:
    """`structured` says that the answer has a schema or the like. The template writes a `placeholder` for an image."""
    tools, forced = _chosen(conversation)
    free = bool(tools) and not forced
    form, alphabet = conventions.format, conventions.alphabet
    marker = next((call.marker for call in form.calls if call.marker), "") if free and structured else ""
    _check(conventions, tools, free)
    if free and structured and not marker:
        raise Fp8KitError("this model cannot choose between tools and structured output: drop one, or set tool_choice")
    text = render(tokenizer, conversation, conventions.written_form, placeholder)

    begun, closed = _state_of_thought(conventions, text)
    bound = forced or structured
    if not begun and (conversation.continues or (closed and bound)):
        form = replace(form, thinking=None)
    if conversation.continues:
        form = replace(form, labels=())
    if not tools:
        form = replace(form, calls=())
    elif bound:
        form = replace(form, calls=(conventions.forced_calls(marker),))
    if bound:
        form = replace(form, ending=())

    parallel = conversation.parallel_calls and not conversation.only_tool
    thinking = (alphabet.spell(form.thinking.open), alphabet.spell(form.thinking.close)) if form.thinking else None
    label = alphabet.spell(form.labels[0]) if form.labels else ""
    shape = Shape(
        thinking, begun, tools if bound else [], parallel and conventions.parallel, alphabet.spell(marker), label
    )

    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    if conventions.own and not bound:
        return Chat(text, shape, OwnReading(conventions.own, text, tools, parallel), conventions.own.delimiters)
    if replace(form, ending=()) == Format():
        return Chat(text, shape, None, {})
    markers = form.control_tokens
    # Any special token may stand inside an argument.
    delimiters = alphabet.spellings if tools else {token: alphabet.spellings[token] for token in markers}
    return Chat(text, shape, Reading(alphabet, form, schemas, begun, parallel), delimiters)


def _check(conventions: ChatConventions, tools: list[dict[str, Any]], free: bool) -> None:
    if not conventions.reads_reasoning:
        raise Fp8KitError(UNREAD_REASONING)
    if tools and not conventions.shows_tools:
        raise Fp8KitError("this model's chat template would drop the tools: leave them out, or pass --chat-template")
    if free and not conventions.reads_calls:
        raise Fp8KitError(UNREAD_CALLS)


def _state_of_thought(conventions: ChatConventions, prompt: str) -> tuple[bool, bool]:
    """Whether the prompt has opened the reasoning, and whether it has closed it."""
    thinking = conventions.format.thinking
    if not thinking:
        return False, False
    tail = "".join(prompt[-_TAIL:].split())
    opening, close = ("".join(conventions.alphabet.spell(marker).split()) for marker in (thinking.open, thinking.close))
    # A close that heads the next message also ends every prompt.
    closed = tail.endswith(close) and (len(atoms(thinking.close)) == 1 or tail.endswith(opening + close))
    return tail.endswith(opening) and not closed, closed


def _chosen(conversation: Conversation) -> tuple[list[dict[str, Any]], bool]:
    """The tools that may be called, and whether one must be."""
    if conversation.tool_choice == "none":
        return [], False
    forced = conversation.tool_choice == "required"
    tools = [spell_tool(tool) for tool in conversation.tools if conversation.only_tool in (None, tool.name)]
    if forced and not tools:
        raise Fp8KitError("tool_choice asks for a tool that is not in tools")
    return tools, forced
