"""Anthropic's /v1/messages: an answer as content blocks."""

import json
import uuid
from functools import partial
from typing import Any

from ...chat.answers import Whole
from ...chat.events import CallArguments, CallEnd, CallStart, Done, Event, Reasoning, Text, Usage
from ...chat.frontend import Frontend
from ...chat.messages import Request
from ...outputs import ToolCall
from ..errors import ApiError, Overflow
from ..limits import MAX_TOKENIZED
from .exchange import Context, Exchange, Frame, FromPrompt, Json
from .messages_body import MessagesBody

# Clients send back only the thinking that has a signature. They are trusted with their own history, so none is checked.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class Messages(Exchange):
    body_type = MessagesBody

    def __init__(self, body: MessagesBody, context: Context) -> None:
        super().__init__(body, context)
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": context.model,
        }
        self._begun = False
        self._index = -1  # of the latest block
        self._open_type: str | None = None

    @staticmethod
    def parse(body: MessagesBody) -> Request:
        return body.request()

    @staticmethod
    def error(error: ApiError) -> Json:
        message = str(error)
        if isinstance(error, Overflow):  # by these words, agents know to compact the conversation, and by how much
            message = f"prompt is too long: {error.prompt} tokens > {error.longest_prompt} maximum"
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole(self, answers: list[Whole]) -> Json:
        (answer,) = answers
        assert answer.done is not None
        content = [_block(part) for part in answer.parts]
        return self._envelope | {"content": content, **_stop(answer.done), "usage": _usage(answer.done.usage)}

    def chunk(self, index: int, events: list[Event]) -> list[Frame]:
        frames = []
        if not self._begun:
            self._begun = True
            usage = _usage(self.context.answers[index].usage)
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            frames.append(_event("message_start", message=self._envelope | empty))
        for event in events:
            match event:
                case Text(text):
                    frames += self._enter({"type": "text", "text": ""})
                    frames.append(self._delta("text_delta", text=text))
                case Reasoning(text):
                    frames += self._enter({"type": "thinking", "thinking": "", "signature": ""})
                    frames.append(self._delta("thinking_delta", thinking=text))
                case CallStart(call_id, name):
                    frames += self._enter(_block(ToolCall(call_id, name, "{}")))
                case CallArguments(text):
                    frames.append(self._delta("input_json_delta", partial_json=text))
                case CallEnd(whole=True):
                    frames += self._close()
                case CallEnd():
                    self._open_type = None  # its block never stops, since agents run a call as soon as it does
                case Done():
                    frames += self._close()
                    frames.append(_event("message_delta", delta=_stop(event), usage=_usage(event.usage)))
        return frames

    def closing(self, error: ApiError | None) -> list[Frame]:
        if error:
            return [Frame(self.error(error), "error")]
        return [_event("message_stop")]

    def _enter(self, block: Json) -> list[Frame]:
        """Starts the block, unless one of its type is open."""
        if self._open_type == block["type"]:
            return []
        frames = self._close()
        self._index += 1
        self._open_type = block["type"]
        return [*frames, _event("content_block_start", index=self._index, content_block=block)]

    def _close(self) -> list[Frame]:
        frames = []
        if self._open_type == "thinking":
            frames.append(self._delta("signature_delta", signature=_SIGNATURE))
        if self._open_type:
            frames.append(_event("content_block_stop", index=self._index))
        self._open_type = None
        return frames

    def _delta(self, kind: str, **fields: str) -> Frame:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def count_tokens(frontend: Frontend, body: MessagesBody) -> FromPrompt:
    """Also of a prompt that is too long for the context."""
    return FromPrompt(body.conversation(), partial(_count, frontend), body.owner)


def _count(frontend: Frontend, text: str) -> Json:
    if len(text) > MAX_TOKENIZED:
        raise ApiError(400, f"up to {MAX_TOKENIZED} characters can be tokenized at once", "messages")
    return {"input_tokens": len(frontend.tokenizer.encode(text, special_tokens=False))}


def _event(kind: str, **fields: Any) -> Frame:
    return Frame({"type": kind, **fields}, kind)


def _block(part: Text | Reasoning | ToolCall) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}


def _stop(done: Done) -> Json:
    reason = "stop_sequence" if done.stop_string else _STOP_REASONS[done.reason]
    return {"stop_reason": reason, "stop_sequence": done.stop_string}


def _usage(usage: Usage) -> Json:
    """Here the input tokens are those that were not cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
