"""Splits an answer, as it arrives, into reasoning, content and tool calls.

Text streams until a call begins. The rest is read at the end, so that a malformed call can come back as content.
"""

import json
import random
import re
import string
from typing import Any, NamedTuple

from fp8_format.models.conversation import REASONING_FIELDS

from ..engine.text import DEFUSED
from ..outputs import ToolCall
from .formats import FORCED, PAIRS
from .pairs import read_pairs

TEXT_FIELDS = ("content", *REASONING_FIELDS)
_FORCED = re.compile(r'\{"name": ("[^"]*"), "arguments": ')
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Template = dict[str, Any]  # for transformers' response parser


class Piece(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


class Reading(NamedTuple):
    """How one request's answers are read."""

    template: Template
    prefix: str  # what the prompt has already written of the answer
    tools: list[dict[str, Any]]
    forced: bool = False  # the content is a list of calls, as `grammar.forced_calls` has it
    parallel: bool = True

    def without_calls(self) -> "Reading":
        fields = {name: field for name, field in self.template["fields"].items() if name in TEXT_FIELDS}
        return self._replace(template=self.template | {"fields": fields or {"content": {}}}, forced=False)


class Reader:
    def __init__(self, reading: Reading) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._reading, self._raw, self._holding = reading, list[str](), False
        self._parser = ResponseParser(reading.template, reading.prefix, tools=reading.tools)
        self._thought = any(event["field"] in REASONING_FIELDS for event in self._parser.initial_events)
        self._sent = {"reasoning": 0, "content": 0}  # characters

    def push(self, text: str, finish_reason: str | None) -> Piece:
        self._raw.append(text)
        events = []
        if not self._holding:
            try:
                events = self._parser.feed(text) + (self._parser.finalize()[1] if finish_reason else [])
            except _UNREADABLE:
                self._holding = True
        count = next((index for index, event in enumerate(events) if self._begins_call(event)), None)
        self._holding |= count is not None
        piece = self._text(events[:count])
        if not (finish_reason and self._holding):
            return piece
        whole = read_whole(self._reading, "".join(self._raw), cut=finish_reason == "length")
        reasoning, content = (getattr(piece, name) + getattr(whole, name)[sent:] for name, sent in self._sent.items())
        return Piece(reasoning, content, whole.calls)

    def _begins_call(self, event: dict[str, Any]) -> bool:
        return event["field"] not in (REASONING_FIELDS if self._reading.forced else TEXT_FIELDS)

    def _text(self, events: list[dict[str, Any]]) -> Piece:
        """The blank lines that a model puts after a reasoning marker are dropped."""
        texts = dict.fromkeys(self._sent, "")
        for event in (event for event in events if event["field"] in TEXT_FIELDS):
            name, text = "content" if event["field"] == "content" else "reasoning", event.get("text", "")
            self._thought |= name == "reasoning"
            text = (text.lstrip() if self._thought and not self._sent[name] else text).replace(DEFUSED, "")
            texts[name] += text
            self._sent[name] += len(text)
        return Piece(texts["reasoning"], texts["content"])

    def _all(self, text: str) -> tuple[Piece, list[Any]]:
        events = self._parser.feed(text) + self._parser.finalize()[1]
        closed = (event for event in events if event["type"] == "region_close" and event["field"] not in TEXT_FIELDS)
        values = [event["value"] if isinstance(event["value"], list) else [event["value"]] for event in closed]
        return self._text(events), [call for value in values for call in value]


def read_whole(reading: Reading, text: str, cut: bool = False) -> Piece:
    """If any call is malformed, names no tool or was `cut` short, they all stay in the content."""
    try:
        piece, calls = Reader(reading)._all(text)
        if reading.forced:
            piece, found = piece._replace(content=""), _forced_calls(piece.content)
        else:
            found = [each for call in calls for each in _calls(call, reading.tools)]
        if found and not cut:
            return piece._replace(calls=tuple(found if reading.parallel else found[:1]))
    except _UNREADABLE:
        pass
    return Reader(reading.without_calls())._all(text)[0]


def _calls(call: dict[str, Any], tools: list[dict[str, Any]]) -> list[ToolCall]:
    if FORCED in call:
        return _forced_calls(call[FORCED].replace(DEFUSED, ""))
    function = call.get("function", call)
    schema = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}[function["name"]]
    arguments = function.get("arguments", function.get("parameters", {}))
    if function.get("pattern") in PAIRS:
        arguments = read_pairs(function["pairs"], function["pattern"], schema)
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return [ToolCall(_new_id(), function["name"], text.replace(DEFUSED, ""))]


def _forced_calls(text: str) -> list[ToolCall]:
    """The arguments stay as they were written, since a float might not survive being parsed."""
    calls, end = [], 0
    while found := _FORCED.search(text, end):
        end = json.JSONDecoder(parse_int=str).raw_decode(text, found.end())[1]
        calls.append(ToolCall(_new_id(), json.loads(found[1]), text[found.end() : end]))
    return calls


def _new_id() -> str:
    return "".join(
        random.choices(string.ascii_letters + string.digits, k=9)
    )  # the only form that Mistral's templates take
