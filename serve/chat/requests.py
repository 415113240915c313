"""From a conversation, its tools and its schema to a prompt, a grammar and a way to read the answers."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError
from fp8_format.models.tokenizer import Tokenizer

from ..engine.grammar import Shape
from .conventions import ChatConventions, template_for
from .formats import bound_after
from .reader import Reading

MAX_TOOLS = 256
Message = dict[str, Any]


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
    turns = [_turn(message, conventions) for message in messages]
    try:
        return tokenizer.render_chat(turns, options.add_generation_prompt, **variables)
    except Fp8KitError:
        return tokenizer.render_chat(_for_strict_templates(turns), options.add_generation_prompt, **variables)


def _for_strict_templates(turns: list[Message]) -> list[Message]:
    """Some take only one system message, and Mistral's only ids of nine letters and digits."""

    def short(item: Message, key: str) -> Message:
        return item | {key: hashlib.sha256(ascii(item[key]).encode()).hexdigest()[:9]} if key in item else item

    count = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    system = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in turns[:count])}] * bool(count)
    return system + [
        short(turn, "tool_call_id")
        | ({"tool_calls": [short(call, "id") for call in turn["tool_calls"]]} if turn.get("tool_calls") else {})
        for turn in turns[count:]
    ]


def _checked_tools(tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise Fp8KitError(f"tools must be a list of up to {MAX_TOOLS} tools")
    names = [_function(tool, "each of the tools").get("name") for tool in tools]
    if not all(isinstance(name, str) and re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII) for name in names) or len(
        {*names}
    ) < len(names):
        raise Fp8KitError("tools need different names, each of up to 128 letters, digits, dots, dashes and underscores")
    if not all(isinstance(tool["function"].get("parameters") or {}, dict) for tool in tools):
        raise Fp8KitError("the parameters of each of the tools must be a JSON schema")
    return [*tools]


def _function(item: Any, what: str) -> dict[str, Any]:
    if not (
        isinstance(item, dict) and item.get("type", "function") == "function" and isinstance(item.get("function"), dict)
    ):
        raise Fp8KitError(f'{what} must be {{"type": "function", "function": {{"name": ...}}}}')
    return item["function"]


def _chosen(tools: list[dict[str, Any]], choice: Any) -> tuple[list[dict[str, Any]], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else tools, False
    if choice != "required":
        name = _function(choice, "a tool_choice other than none, auto or required").get("name")
        tools = [tool for tool in tools if tool["function"]["name"] == name]
    if not tools:
        raise Fp8KitError("tool_choice asks for a tool that is not in tools")
    return tools, True


def _turn(message: Message, conventions: ChatConventions) -> Message:
    if not (calls := message.get("tool_calls")):
        silent = message.get("content") is None and message["role"] in ("assistant", "tool")
        return message | {"content": "" if silent else _content(message.get("content"))}
    if not isinstance(calls, list):
        raise Fp8KitError("tool_calls must be a list")
    content, functions = _content(message.get("content") or ""), [_earlier_call(call) for call in calls]
    if conventions.arguments_as is None:
        if not (conventions.tools and conventions.tools.written):
            raise Fp8KitError("this model's chat template would drop the earlier tool_calls: pass --chat-template")
        texts = [json.dumps(function, ensure_ascii=False) for function in functions]
        form = conventions.tools.written
        written = form.format(", ".join(texts)) if "[{}]" in form else "\n".join(map(form.format, texts))
        return {"role": message["role"], "content": content + written}
    if conventions.arguments_as is str:
        functions = [each | {"arguments": json.dumps(each["arguments"], ensure_ascii=False)} for each in functions]
    calls = [call | {"type": "function", "function": each} for call, each in zip(calls, functions, strict=True)]
    return message | {"content": content, "tool_calls": calls}


def _earlier_call(call: Any) -> dict[str, Any]:
    function = _function(call, "each of a message's tool_calls")
    try:
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or not isinstance(function.get("name"), str):
        raise Fp8KitError("each of a message's tool_calls needs a name, and a JSON object as its arguments")
    return {"name": function["name"], "arguments": arguments}


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Fp8KitError("a message's content must be a string or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise Fp8KitError(f"content of type {str(part.get('type'))[:40]!r} is not supported: only text parts are")
    return "\n".join(part["text"] for part in content)
