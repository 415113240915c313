"""/v1/responses, stateless: a request becomes a chat, and its answer is spelled as output items."""

import json
import time
import uuid
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from ..chat.reader import Piece
from .answer import Answer, Updates
from .choices import ChatChoice
from .errors import ApiError
from .protocol import ChatBody, Parsed

Json = dict[str, Any]
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponsesBody(Parsed):
    input: Any
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    reasoning: dict[Literal["effort", "summary"], str | None] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)
    # Nothing is stored, so nothing can be included later.
    store: bool = False
    include: list[Literal["reasoning.encrypted_content"]] = Field(default_factory=list)
    truncation: Literal["disabled"] = "disabled"

    @property
    def has_grammar(self) -> bool:
        return self.chat.has_grammar

    @cached_property
    def chat(self) -> ChatBody:
        form = self.text.get("format") or {"type": "text"}
        if (
            not isinstance(form, dict)
            or self.text.get("verbosity") not in (None, "medium")
            or self.text.keys() - {"format", "verbosity"}
        ):
            raise ApiError(400, "text takes a format, and no verbosity but medium", "text", "unsupported_parameter")
        fields = self.model_dump(
            include={"model", "stream", "temperature", "top_p", "parallel_tool_calls", "chat_template_kwargs"}
        )
        fields |= {
            "messages": [{"role": "system", "content": self.instructions}] * bool(self.instructions) + self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [*map(_nested, self.tools)],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else _nested(self.tool_choice),
            "response_format": {"type": form.get("type")} | ({"json_schema": form} if "schema" in form else {}),
            "reasoning_effort": self.reasoning.get("effort"),
        }
        return ChatBody.checked(fields)

    def _messages(self) -> list[Json]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ApiError(400, "input must be a string or a list of items", "input")
        messages: list[Json] = []
        for item in items:
            kind = item.get("type", "message")
            if kind == "message":
                messages.append({"role": item.get("role"), "content": _parts(item.get("content"))})
            elif kind == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {"id": item.get("call_id"), "function": {key: item.get(key) for key in ("name", "arguments")}}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": _parts(item.get("output"))}
                )
            elif kind != "reasoning":  # templates leave earlier reasoning out
                raise ApiError(
                    400, f"input of type {str(kind)[:40]!r} is not supported", "input", "unsupported_parameter"
                )
        return messages


def _nested(tool: Json) -> Json:
    return {
        "type": tool.get("type"),
        "function": {key: value for key, value in tool.items() if key != "type" and value is not None},
    }


def _parts(content: Any) -> Any:
    def plain(part: Any) -> Any:
        return (
            part | {"type": "text"}
            if isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
            else part
        )

    return [*map(plain, content)] if isinstance(content, list) else content


class ResponsesAnswer(Answer):
    """A whole answer is the response that a stream's last event would hold."""

    def begin(self, body: ResponsesBody) -> "ResponsesAnswer":
        echoed = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "text",
        }
        self._response: Json = body.model_dump(include=echoed) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._envelope["model"],
            "status": "in_progress",
            "output": [],
            "store": False,
        }
        self._number, self._texts = 0, list[str]()  # the next event's number; the open item's text
        return self

    def _add(self, updates: Updates) -> None:
        self._events(updates)

    def _document(self) -> list[bytes]:
        return [json.dumps(self._response).encode()]

    def _events(self, updates: Updates) -> list[bytes]:
        ((generation, new),) = updates.items()
        choice, events = self._choices[generation], []
        assert isinstance(choice, ChatChoice)
        if not self._number:
            events += [
                self._event(name, response=self._response) for name in ("response.created", "response.in_progress")
            ]
        choice.add(new)
        events += self._grow(choice.take_piece())
        if reason := new[-1].finish_reason:
            status, usage = "incomplete" if reason == "length" else "completed", self._usage()
            events += self._close_item(status)
            self._response |= {
                "status": status,
                "usage": _usage(usage, generation.cached_tokens, choice.reasoning_tokens),
            }
            self._response |= {"incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None}
            events.append(self._event(f"response.{status}", response=self._response))
        return events

    def _closing(self, error: ApiError | None) -> bytes:
        if error is None:
            return b""
        fault = {"code": "server_error", "message": str(error)}
        return self._event("response.failed", response=self._response | {"status": "failed", "error": fault})

    def _grow(self, piece: Piece) -> Iterator[bytes]:
        output = self._response["output"]
        for kind, text in (("reasoning", piece.reasoning), ("message", piece.content)):
            if text and (not output or output[-1]["type"] != kind):
                own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
                yield from self._open_item({"type": kind, "content": []} | own)
                yield self._about_item("content_part.added", content_index=0, part=_part(kind, ""))
            if text:
                self._texts.append(text)
                yield self._about_item(f"{_PARTS[kind]}.delta", content_index=0, delta=text, logprobs=[])
        for call in piece.calls:
            yield from self._open_item(
                {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
            )
            self._texts.append(call.arguments)
            yield self._about_item("function_call_arguments.delta", delta=call.arguments)

    def _open_item(self, item: Json) -> Iterator[bytes]:
        yield from self._close_item("completed")
        self._response["output"].append(item := item | {"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"})
        yield self._about_item("output_item.added", item=item)

    def _close_item(self, status: str) -> Iterator[bytes]:
        if not self._texts:
            return
        item, text, self._texts = self._response["output"][-1], "".join(self._texts), []
        if (kind := item["type"]) == "function_call":
            item["arguments"] = text
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["content"] = [_part(kind, text)]
            yield self._about_item(f"{_PARTS[kind]}.done", content_index=0, text=text, logprobs=[])
            yield self._about_item("content_part.done", content_index=0, part=item["content"][0])
        item["status"] = status
        yield self._about_item("output_item.done", item=item)

    def _about_item(self, event: str, **fields: Any) -> bytes:
        output = self._response["output"]
        return self._event(f"response.{event}", output_index=len(output) - 1, item_id=output[-1]["id"], **fields)

    def _event(self, event: str, **fields: Any) -> bytes:
        self._number += 1
        data = json.dumps({"type": event, "sequence_number": self._number - 1} | fields)
        return f"event: {event}\ndata: {data}\n\n".encode()


def _part(kind: str, text: str) -> Json:
    return {"type": _PARTS[kind], "text": text} | ({"annotations": []} if kind == "message" else {})


def _usage(usage: dict[str, int], cached: int, reasoning: int) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage["total_tokens"],
    }
