"""The body of Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from ...chat.dicts import read_tools
from ...chat.events import Reasoning, Text
from ...chat.messages import Conversation, Message, Part, Request, Shown, ToolResult
from ...outputs import ToolCall
from ...params import SamplingParams, StructuredOutputs
from ..errors import ApiError
from .blocks import as_turns, read_blocks, read_part, read_parts, read_string
from .body import Body, Fields
from .chat import effort_variables
from .exchange import Json

# Claude Code begins its system prompt with this line, whose hash changes with each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: str | None = None


class MessagesBody(Body):
    unimplemented = {"mcp_servers": ([],), "container": (), "thread": (), "resumption": ()}  # noqa: RUF012

    messages: Any
    system: Any = ""
    tools: list[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for output_config.format
    chat_template_kwargs: Json = Field(default_factory=dict)
    metadata: Metadata = Metadata()
    cache_salt: str | None = None
    max_tokens: int | None = None  # cut to fit, since agents ask for as many as Claude can write
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    def request(self) -> Request:
        conversation = self.conversation()
        form = self.output_config.format or self.output_format
        if conversation.continues and (form or conversation.tool_choice == "required"):
            raise ApiError(400, "a last message of the assistant cannot go on under a schema or a forced tool")
        params = SamplingParams(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            structured_outputs=StructuredOutputs(json=form.json_schema) if form else None,
        )
        return Request(params=params, conversation=conversation, owner=self.owner)

    @property
    def owner(self) -> tuple[str | None, ...]:
        return self.metadata.user_id, self.cache_salt

    def conversation(self) -> Conversation:
        given = self.messages
        if not isinstance(given, list) or not given or not all(isinstance(message, dict) for message in given):
            raise ApiError(400, "messages must be a list of one or more objects with a role and content", "messages")
        messages = _read_system(self.system, "system", "system")
        for index, message in enumerate(given):
            messages += _read_message(message, f"messages[{index}].content")
        turns = as_turns(messages, ("user", "assistant"), "messages")
        prefilled = turns[-1].role == "assistant" and isinstance(turns[-1].parts[-1], Text)
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise ApiError(400, "a tool_choice of type tool needs a name", "tool_choice")
        return Conversation(
            messages=turns,
            tools=read_tools(_function(tool) for tool in self.tools if _is_clients_own(tool)),
            tool_choice=_CHOICES[choice.type],
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            reply=not prefilled,
            continues=prefilled,
            variables=self._variables(),
        )

    def _variables(self) -> Json:
        variables = effort_variables(self.output_config.effort)
        if self.thinking:  # templates have two names for the switch
            variables |= dict.fromkeys(("enable_thinking", "thinking"), self.thinking.type != "disabled")
        return variables | self.chat_template_kwargs


def _is_clients_own(tool: Json) -> bool:
    """A tool of any other type runs on Anthropic's servers, or has a schema that only Claude knows."""
    return tool.get("type") in (None, "custom")


def _function(tool: Json) -> Json:
    if not isinstance(tool.get("input_schema"), dict):
        raise ApiError(400, "each of the tools needs a JSON schema as its input_schema", "tools")
    function = {"name": tool.get("name"), "description": tool.get("description"), "parameters": tool["input_schema"]}
    return {key: value for key, value in function.items() if value is not None}


def _read_system(content: Any, field: str, place: str) -> list[Message]:
    parts = []
    for part in read_parts(content, field, place):
        if isinstance(part, Text):
            part = Text(_BILLING_LINE.sub("", part.text))
        if part != Text(""):
            parts.append(part)
    return [Message("system", tuple(parts))] if parts else []


def _read_message(message: Json, place: str) -> list[Message]:
    role = message.get("role")
    if role == "system":
        return _read_system(message.get("content"), "messages", place)
    blocks = _placed_blocks(message.get("content"), place)
    if role == "user":
        return list(_read_user(blocks))
    if role == "assistant":
        parts = [_read_assistant_block(block, at) for block, at in blocks if block.get("type") != "redacted_thinking"]
        return [Message("assistant", (part,)) for part in parts if part != Text("")]
    raise ApiError(400, f"the role {str(role)[:40]!r} is not supported: use user, assistant or system", "messages")


def _placed_blocks(content: Any, place: str) -> list[tuple[Json, str]]:
    return [(block, f"{place}[{index}]") for index, block in enumerate(read_blocks(content, "messages"))]


def _read_user(blocks: list[tuple[Json, str]]) -> Iterator[Message]:
    for block, place in blocks:
        if block.get("type") == "tool_result":
            yield Message("tool", (_read_result(block, place),))
        else:
            yield Message("user", (read_part(block, "messages", place),))


def _read_result(block: Json, place: str) -> ToolResult:
    blocks = _placed_blocks(block.get("content") or [], f"{place}.content")
    parts = [_read_result_block(inner, at) for inner, at in blocks]
    if block.get("is_error"):  # no template has a field for it
        parts.insert(0, Text("Error:"))
    return ToolResult(read_string(block, "tool_use_id", "messages"), tuple(parts))


def _read_result_block(block: Json, place: str) -> Shown:
    if block.get("type") == "tool_reference":  # found by a search among tools, all of which the model is shown
        return Text(read_string(block, "tool_name", "messages"))
    return read_part(block, "messages", place)


def _read_assistant_block(block: Json, place: str) -> Part:
    match block.get("type"):
        case "thinking":
            return Reasoning(read_string(block, "thinking", "messages"))
        case "tool_use":
            if not isinstance(block.get("input"), dict):
                raise ApiError(400, "each 'tool_use' in messages needs an object as its input", "messages")
            call_id = read_string(block, "id", "messages")
            return ToolCall(call_id, read_string(block, "name", "messages"), json.dumps(block["input"]))
    return read_part(block, "messages", place)
