"""Messages and tools as dicts in OpenAI's form, which Python's callers give and chat templates take."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.models.control import image_mark
from fp8_format.models.conversation import REASONING_FIELDS, function_of, reasoning_of

from ..outputs import ToolCall
from .events import Reasoning, Text
from .images.parts import read_image
from .messages import Conversation, Image, Media, Message, Part, Shown, Tool, ToolResult

MAX_TOOLS = 256
_TYPED_KEYS = ("role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS)
_BAD_CONTENT = "a message's content must be a string or a list of parts"


def read_conversation(
    messages: Any,
    name: str = "messages",
    local: bool = False,
    /,
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool = True,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Conversation:
    """`name` is that of the messages, for errors. Only the images of a `local` caller may be files."""
    if not messages or not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in messages):
        raise Fp8KitError("a conversation is a list of one or more messages, each with a role and content")
    only_tool = None
    if tool_choice not in (None, "auto", "none", "required"):
        only_tool = str(function_of(tool_choice, "a tool_choice other than none, auto or required").get("name"))
        tool_choice = "required"
    if not isinstance(tools, list | tuple | None):
        raise Fp8KitError(f"tools must be a list of up to {MAX_TOOLS} tools")
    return Conversation(
        messages=tuple(_read_message(turn, f"{name}[{index}]", local) for index, turn in enumerate(messages)),
        tools=read_tools(function_of(tool, "each of the tools") for tool in tools or ()),
        tool_choice=tool_choice or "auto",
        only_tool=only_tool,
        parallel_calls=parallel_tool_calls,
        reply=add_generation_prompt,
        continues=continue_final_message,
        variables=chat_template_kwargs or {},
    )


def read_tools(functions: Iterable[Mapping[str, Any]]) -> tuple[Tool, ...]:
    tools = tuple(map(Tool, functions))
    if len(tools) > MAX_TOOLS:
        raise Fp8KitError(f"tools must be a list of up to {MAX_TOOLS} tools")
    names = [tool.function.get("name") for tool in tools]
    plain = all(isinstance(name, str) and re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII) for name in names)
    if not plain or len(set(names)) < len(names):
        raise Fp8KitError("tools need different names, each of up to 128 letters, digits, dots, dashes and underscores")
    if not all(isinstance(tool.parameters, dict) for tool in tools):
        raise Fp8KitError("the parameters of each of the tools must be a JSON schema")
    return tools


def _read_message(turn: dict[str, Any], place: str, local: bool) -> Message:
    extra = {key: value for key, value in turn.items() if key not in _TYPED_KEYS}
    calls = turn.get("tool_calls") or []
    if not isinstance(calls, list):
        raise Fp8KitError("tool_calls must be a list")
    content = turn.get("content")
    if content is None and turn["role"] in ("assistant", "tool"):
        content = []
    shown = _read_content(content, f"{place}.content", local)
    if turn["role"] == "tool":
        return Message("tool", (ToolResult(turn.get("tool_call_id"), shown),), extra)
    parts: list[Part] = [*shown, *map(_read_call, calls)]
    if reasoning := reasoning_of(turn):
        parts.insert(0, Reasoning(reasoning))
    return Message(turn["role"], tuple(parts), extra)


def _read_content(content: Any, place: str, local: bool) -> tuple[Shown, ...]:
    if isinstance(content, str):
        return (Text(content),)
    if not isinstance(content, list):
        raise Fp8KitError(_BAD_CONTENT)
    return tuple(_read_part(part, f"{place}[{index}]", local) for index, part in enumerate(content))


def _read_part(part: Any, place: str, local: bool) -> Shown:
    if image := read_image(part, place, local):
        return image
    if not isinstance(part, dict):
        raise Fp8KitError(_BAD_CONTENT)
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        return Text(part["text"])
    return Media(str(part.get("type")))


def _read_call(call: Any) -> ToolCall:
    function = function_of(call, "each of a message's tool_calls")
    if not isinstance(function.get("name"), str):
        raise Fp8KitError("each of a message's tool_calls needs a name, and a JSON object as its arguments")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(str(call.get("id") or ""), function["name"], whole_arguments(arguments))


def whole_arguments(text: str) -> str:
    """An agent sends back a call that broke, beside its own error. To refuse that would end the conversation."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return "{}" if text.lstrip()[:1] in ("", "{") else text  # any other text is no call of ours, and is refused
    return text


def spell_tool(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": dict(tool.function)}


def spell_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def spell_message(message: Message, image_numbers: Iterator[int]) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": "", **message.extra}
    thoughts = [part.text for part in message.parts if isinstance(part, Reasoning)]
    if thoughts:
        turn["reasoning"] = "".join(thoughts)
    shown: list[Shown] = []
    for part in message.parts:
        match part:
            case ToolCall():
                turn.setdefault("tool_calls", []).append(spell_call(part))
            case ToolResult(call_id, parts):
                shown += parts
                if call_id is not None:
                    turn["tool_call_id"] = call_id
            case Text() | Image() | Media():
                shown.append(part)
    turn["content"] = _content_of(shown, image_numbers)
    return turn


def _content_of(parts: list[Shown], image_numbers: Iterator[int]) -> str:
    """A line break parts two texts. What stands around an image is the template's choice."""
    pieces = []
    for index, part in enumerate(parts):
        if isinstance(part, Media):
            raise Fp8KitError(f"content of type {part.kind[:40]!r} is not supported: only text and images are")
        if isinstance(part, Image):
            pieces.append(image_mark(next(image_numbers)))
        elif index and isinstance(parts[index - 1], Text):
            pieces += ["\n", part.text]
        else:
            pieces.append(part.text)
    return "".join(pieces)
