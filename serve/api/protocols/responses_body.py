"""The body of /v1/responses. Nothing is stored, so it holds the whole conversation."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import Field

from ...chat.dicts import read_tools, whole_arguments
from ...chat.events import Reasoning, Text
from ...chat.messages import Conversation, Message, Request, ToolResult
from ...outputs import ToolCall
from ...params import SamplingParams, StructuredOutputs
from ..errors import ApiError
from .blocks import as_turns, read_parts, read_string
from .body import Fields, OpenAIBody
from .chat import effort_variables
from .exchange import Json

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_OFFERED_TYPES = ("function", "custom")  # any other tool is hosted, or known only to OpenAI's models
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_LONGEST_NAME = 128
_FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Offered(NamedTuple):
    """One of the client's tools. Models know only functions, each with a single name."""

    name: str
    namespace: str | None
    custom: bool  # it takes free text, which the model writes as the argument `input`
    function: Json  # as the model sees it


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponsesBody(OpenAIBody):
    unimplemented = {  # noqa: RUF012
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "structured_outputs"), ()),
    }

    input: Any
    instructions: str | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default_factory=list)
    chat_template_kwargs: Json = Field(default_factory=dict)
    user: str | None = None
    cache_salt: str | None = None
    max_output_tokens: int | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_output_tokens

    @cached_property
    def offered(self) -> list[Offered]:
        tools = list(self.tools)
        for item in self._items():
            if item.get("type") == "additional_tools":
                tools += _listed_tools(item)
        return list(_offer(tools))

    def request(self) -> Request:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "logprobs are given by /v1/chat/completions only", "include", "unsupported_parameter")
        names = ResponsesBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        params = SamplingParams(
            max_tokens=self.max_output_tokens,
            structured_outputs=self._structured(),
            **{name: getattr(self, name) for name in names},
        )
        return Request(params=params, conversation=self._conversation(), owner=(self.user, self.cache_salt))

    def _structured(self) -> StructuredOutputs | None:
        match self.text.get("format"):
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return StructuredOutputs(json_object=True)
            case {"type": "json_schema", "schema": dict(schema)}:
                return StructuredOutputs(json=schema)
        raise ApiError(400, "text.format must be of type text, json_object, or json_schema with a schema", "text")

    def _items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if not isinstance(self.input, list) or not all(isinstance(item, dict) for item in self.input):
            raise ApiError(400, "input must be a string or a list of items", "input")
        return self.input

    def _conversation(self) -> Conversation:
        read = (_read_item(item, f"input[{index}]") for index, item in enumerate(self._items()))
        messages = [message for message in read if message]
        if self.instructions:
            messages.insert(0, Message("system", (Text(self.instructions),)))
        tools = read_tools(tool.function for tool in self.offered)
        choice: Any = self.tool_choice
        only_tool = None
        match choice:
            case {"type": "function" | "custom"}:
                only_tool = _model_name(choice, "tool_choice")
                choice = "required"
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode}:
                allowed = {tool.function["name"] for tool in _offer(_listed_tools(choice))}
                tools = tuple(tool for tool in tools if tool.name in allowed)
                choice = mode
            case dict():
                message = f"a tool_choice of type {str(choice.get('type'))[:40]!r} is not supported by this server"
                raise ApiError(400, message, "tool_choice", "unsupported_parameter")
        return Conversation(
            messages=as_turns(messages, ("assistant",), "input"),
            tools=tools,
            tool_choice=choice,
            only_tool=only_tool,
            parallel_calls=self.parallel_tool_calls,
            variables=effort_variables(self.reasoning.effort) | self.chat_template_kwargs,
        )


def _read_item(item: Json, place: str) -> Message | None:
    """None for an item that says nothing to the model."""
    kind = item.get("type") or "message"
    match kind:
        case "message":
            role = str(item.get("role"))
            if role not in _ROLES:
                raise ApiError(400, f"the role {role[:40]!r} is not supported: use {', '.join(_ROLES)}", "input")
            return Message(_ROLES[role], read_parts(item.get("content"), "input", f"{place}.content"))
        case "reasoning":
            parts = read_parts(item.get("content") or item.get("summary") or [], "input", place)
            thought = "\n".join(part.text for part in parts if isinstance(part, Text))
            return Message("assistant", (Reasoning(thought),)) if thought else None
        case "function_call":
            return _earlier_call(item, whole_arguments(read_string(item, "arguments", "input")))
        case "custom_tool_call":
            return _earlier_call(item, json.dumps({"input": read_string(item, "input", "input")}))
        case "function_call_output" | "custom_tool_call_output":
            call_id = read_string(item, "call_id", "input")
            return Message("tool", (ToolResult(call_id, read_parts(item.get("output"), "input", f"{place}.output")),))
        case "additional_tools" | "web_search_call":
            return None
    raise ApiError(400, f"input of type {str(kind)[:40]!r} is not supported", "input", "unsupported_parameter")


def _earlier_call(item: Json, arguments: str) -> Message:
    call = ToolCall(read_string(item, "call_id", "input"), _model_name(item, "input"), arguments)
    return Message("assistant", (call,))


def _model_name(named: Json, field: str) -> str:
    name = read_string(named, "name", field)
    if named.get("namespace"):
        name = f"{read_string(named, 'namespace', field)}__{name}"
        if len(name) > _LONGEST_NAME:  # refused at once, since each member would hold a copy
            raise ApiError(400, f"a namespace and a tool's name may have {_LONGEST_NAME - 2} characters in all", field)
    return name


def _listed_tools(holder: Json) -> list[Json]:
    tools = holder.get("tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ApiError(400, f"each {holder['type']!r} needs a list of tools", "tools")
    return tools


def _offer(tools: Iterable[Json]) -> Iterator[Offered]:
    for tool in tools:
        kind = tool.get("type")
        if not isinstance(kind, str):
            raise ApiError(400, "each of the tools needs a type", "tools")
        if kind in _OFFERED_TYPES:
            yield _as_function(tool, [])
        elif kind == "namespace":
            namespace = {"namespace": read_string(tool, "name", "tools")}
            about = _description(tool)
            for member in _listed_tools(tool):
                if member.get("type") in _OFFERED_TYPES:
                    yield _as_function(member | namespace, about)
                    about = []  # said once, beside the first member


def _as_function(tool: Json, about_namespace: list[str]) -> Offered:
    function = {key: value for key, value in tool.items() if key in _FUNCTION_KEYS and value is not None}
    function["name"] = _model_name(tool, "tools")
    paragraphs = about_namespace + _description(tool)
    custom = tool["type"] == "custom"
    if custom:
        paragraphs.append("Give this tool's whole input as the string `input`.")
        match tool.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                paragraphs.append(f"It must match this {syntax} grammar:\n{definition}")
    if paragraphs:
        function["description"] = "\n\n".join(paragraphs)
    if custom:
        function["parameters"] = _FREEFORM
    return Offered(tool["name"], tool.get("namespace"), custom, function)


def _description(tool: Json) -> list[str]:
    return [read_string(tool, "description", "tools")] if tool.get("description") else []
