"""From a conversation, its tools and its schema to a prompt, a grammar and a way to read the answers."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError
from fp8_format.models.conversation import Message, function_of
from fp8_format.models.tokenizer import Tokenizer

from ..engine.grammar import Shape
from .conventions import ChatConventions, template_for
from .formats import bound_after
from .reader import Reading

MAX_TOOLS = 256


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """All but the messages. The names are the API's."""

    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class Chat(NamedTuple):
    text: str  # the prompt
    shape: Shape
    reading: Reading | None  # None if an answer is all content


def prepare_chat(
    tokenizer: Tokenizer, conventions: ChatConventions, messages: list[Message], options: ChatOptions, structured: bool
) -> Chat:
    """`structured` says that the answer has a schema or the like."""
    tools = _checked_tools(options.tools or [])
    callable_tools, forced = _chosen(tools, options.tool_choice)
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
    text = _render(tokenizer, conventions, messages, tools, options)

    thinking, tail = conventions.thinking, text.rstrip()
    begun = bool(thinking and tail.endswith(thinking.open.strip()))
    if thinking and not begun and (tail.endswith(thinking.close) or options.continue_final_message):
        thinking = None
    reading, prefix = None, thinking.open if thinking and begun else ""
    if conventions.own and not (forced or structured):
        reading = Reading(conventions.own, text, callable_tools)
        reading = reading if free else reading.without_calls()
    elif thinking or callable_tools:
        form = None if not free else bound_after(marker) if structured else conventions.tools
        reading = Reading(template_for(form, thinking), prefix, callable_tools, forced)
    parallel = options.parallel_tool_calls and conventions.parallel and not isinstance(options.tool_choice, dict)
    shape = Shape(thinking, begun, callable_tools if forced or structured else [], parallel, marker)
    return Chat(text, shape, reading and reading._replace(parallel=parallel))


def _render(
    tokenizer: Tokenizer, conventions: ChatConventions, messages: list[Message], tools: list[Any], options: ChatOptions
) -> str:
    if not messages or not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in messages):
        raise Fp8KitError("a conversation is a list of one or more messages, each with a role and content")
    if options.add_generation_prompt and options.continue_final_message:
        raise Fp8KitError("continue_final_message needs add_generation_prompt to be false")
    if taken := options.chat_template_kwargs.keys() & tokenizer.reserved_variables:
        raise Fp8KitError(f"chat_template_kwargs cannot set {min(taken)!r}")
    variables = options.chat_template_kwargs | ({"tools": tools} if tools else {})
    variables |= {"continue_final_message": True} if options.continue_final_message else {}
    written_form = conventions.tools.written if conventions.tools else ""
    return tokenizer.conversations.render(messages, options.add_generation_prompt, variables, written_form)


def _checked_tools(tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise Fp8KitError(f"tools must be a list of up to {MAX_TOOLS} tools")
    names = [function_of(tool, "each of the tools").get("name") for tool in tools]
    if not all(isinstance(name, str) and re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII) for name in names) or len(
        {*names}
    ) < len(names):
        raise Fp8KitError("tools need different names, each of up to 128 letters, digits, dots, dashes and underscores")
    if not all(isinstance(tool["function"].get("parameters") or {}, dict) for tool in tools):
        raise Fp8KitError("the parameters of each of the tools must be a JSON schema")
    return [*tools]


def _chosen(tools: list[dict[str, Any]], choice: Any) -> tuple[list[dict[str, Any]], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else tools, False
    if choice != "required":
        name = function_of(choice, "a tool_choice other than none, auto or required").get("name")
        tools = [tool for tool in tools if tool["function"]["name"] == name]
    if not tools:
        raise Fp8KitError("tool_choice asks for a tool that is not in tools")
    return tools, True
