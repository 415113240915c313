"""/v1/responses: an answer as output items."""

import json
import time
import uuid
from typing import Any

from pydantic_core import from_json

from ...chat.answers import Whole
from ...chat.events import CallArguments, CallEnd, CallStart, Done, Event, Reasoning, Text
from ...chat.messages import Request
from ...outputs import ToolCall
from ..errors import ApiError
from .exchange import Context, Exchange, Frame, Json
from .responses_body import ResponsesBody

_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice", "parallel_tool_calls")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_BEFORE_INPUT = '{"input": "'  # as the readers spell it, whatever the model's format


class Responses(Exchange):
    body_type = ResponsesBody

    def __init__(self, body: ResponsesBody, context: Context) -> None:
        super().__init__(body, context)
        self._tools = {tool.function["name"]: tool for tool in body.offered}
        self._envelope = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "text": body.text,
            **{name: getattr(body, name) for name in _ECHOED},
        }
        self._output: list[Json] = []  # the finished items
        self._sent = 0  # events
        self._opened = 0  # items, with the calls that broke
        self._item: Json = {}  # the open one, as it was announced
        self._pieces: list[str] = []  # of its text or arguments
        self._input_sent = 0  # characters, if it calls a custom tool
        self._unread = ""  # that call's arguments, without those characters

    @staticmethod
    def parse(body: ResponsesBody) -> Request:
        return body.request()

    def whole(self, answers: list[Whole]) -> Json:
        (answer,) = answers
        assert answer.done is not None
        for part in answer.parts:
            if isinstance(part, ToolCall):
                self._output.append(_filled(self._call_item(part.id, part.name), part.arguments, "completed"))
            else:
                self._output.append(_filled(_text_item(_item_type(part)), part.text, "completed"))
        if self._output and self._output[-1]["type"] in _PART_TYPES:
            self._output[-1]["status"] = _status(answer.done)
        return self._finished(answer.done)

    def chunk(self, index: int, events: list[Event]) -> list[Frame]:
        frames = self._opening()
        for event in events:
            match event:
                case Text(text) | Reasoning(text):
                    frames += self._add_text(_item_type(event), text)
                case CallStart(call_id, name):
                    frames += self._open(self._call_item(call_id, name))
                case CallArguments(text):
                    frames += self._add_arguments(text)
                case CallEnd(whole=True):
                    frames += self._close("completed")
                case CallEnd():
                    frames.append(self._abandon())
                case Done():
                    frames += self._close(_status(event))
                    frames.append(self._event(_status(event), response=self._finished(event)))
        return frames

    def closing(self, error: ApiError | None) -> list[Frame]:
        if error is None:
            return []
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return [*self._opening(), self._event("failed", response=failed)]

    def _response(self, status: str) -> Json:
        return self._envelope | {"status": status, "output": list(self._output)}

    def _finished(self, done: Done) -> Json:
        response, usage = self._response(_status(done)), done.usage
        if done.reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response

    def _call_item(self, call_id: str, name: str) -> Json:
        tool = self._tools[name]
        kind = "custom_tool_call" if tool.custom else "function_call"
        item = _new_item(kind) | {"call_id": call_id, "name": tool.name, _CALL_FIELDS[kind]: ""}
        if tool.namespace:
            item["namespace"] = tool.namespace
        return item

    def _opening(self) -> list[Frame]:
        if self._sent:
            return []
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def _open(self, item: Json) -> list[Frame]:
        frames = self._close("completed")
        self._item = item
        self._pieces = []
        self._input_sent = 0
        self._unread = ""
        self._opened += 1
        return [*frames, self._about_item("output_item.added", item=item)]

    def _add_text(self, kind: str, text: str) -> list[Frame]:
        frames = []
        if self._item.get("type") != kind:
            frames += self._open(_text_item(kind))
            frames.append(self._about_item("content_part.added", content_index=0, part=_part(kind, "")))
        self._pieces.append(text)
        return [*frames, self._about_item(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, logprobs=[])]

    def _add_arguments(self, text: str) -> list[Frame]:
        self._pieces.append(text)
        if self._item["type"] == "function_call":
            return [self._about_item("function_call_arguments.delta", delta=text)]
        return self._input_delta(self._more_input(text))

    def _more_input(self, arguments: str) -> str:
        """Only what is new is decoded, since a patch may be long. What cannot be is sent when the call ends."""
        self._unread += arguments
        if not self._unread.startswith(_BEFORE_INPUT):
            return ""
        try:
            text: str = from_json(f'"{self._unread.removeprefix(_BEFORE_INPUT)}"')
        except ValueError:  # it ends in half of a character, or the string has ended
            return ""
        self._unread = _BEFORE_INPUT
        return text

    def _input_delta(self, delta: str) -> list[Frame]:
        self._input_sent += len(delta)
        return [self._about_item("custom_tool_call_input.delta", delta=delta)] if delta else []

    def _close(self, status: str) -> list[Frame]:
        if not self._item:
            return []
        text = "".join(self._pieces)
        item = _filled(self._item, text, status)
        if item["type"] == "function_call":
            frames = [self._about_item("function_call_arguments.done", name=item["name"], arguments=text)]
        elif item["type"] == "custom_tool_call":
            frames = self._input_delta(item["input"][self._input_sent :])
            frames.append(self._about_item("custom_tool_call_input.done", input=item["input"]))
        else:
            frames = [
                self._about_item(f"{_PART_TYPES[item['type']]}.done", content_index=0, text=text, logprobs=[]),
                self._about_item("content_part.done", content_index=0, part=item["content"][0]),
            ]
        frames.append(self._about_item("output_item.done", item=item))
        self._output.append(item)
        self._item = {}
        return frames

    def _abandon(self) -> Frame:
        """The openai package needs every item done, but agents run a call whatever its status.

        So it is left with nothing that could run, and is not in the response.
        """
        item = self._item | {"status": "incomplete"}
        if item["type"] == "function_call":
            item["arguments"] = "".join(self._pieces) or "{"  # never JSON, whereas "" would pass for no arguments
        frame = self._about_item("output_item.done", item=item)
        self._item = {}
        return frame

    def _about_item(self, event: str, /, **fields: Any) -> Frame:
        return self._event(event, output_index=self._opened - 1, item_id=self._item["id"], **fields)

    def _event(self, event: str, /, **fields: Any) -> Frame:
        data = {"type": f"response.{event}", "sequence_number": self._sent, **fields}
        self._sent += 1
        return Frame(data, f"response.{event}")


def _status(done: Done) -> str:
    return "incomplete" if done.reason == "length" else "completed"


def _item_type(part: Text | Reasoning) -> str:
    return "message" if isinstance(part, Text) else "reasoning"


def _new_item(kind: str) -> Json:
    return {"id": f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}


def _text_item(kind: str) -> Json:
    if kind == "message":
        return _new_item(kind) | {"role": "assistant", "content": []}
    return _new_item(kind) | {"summary": [], "content": []}


def _part(kind: str, text: str) -> Json:
    part: Json = {"type": _PART_TYPES[kind], "text": text}
    if kind == "message":
        part["annotations"] = []
    return part


def _filled(item: Json, text: str, status: str) -> Json:
    """A copy of an announced item, with its text or arguments."""
    kind = item["type"]
    if kind in _PART_TYPES:
        return item | {"status": status, "content": [_part(kind, text)]}
    if kind == "custom_tool_call":
        given = json.loads(text).get("input")
        if isinstance(given, str):  # otherwise the tool gets the arguments, and can tell the model what is wrong
            text = given
    return item | {"status": status, _CALL_FIELDS[kind]: text}
