"""Follows a tokenizer's own `response_template`, with transformers' parser, where the chat template shows otherwise.

Text streams until a call begins. The rest is read at the end, so that a malformed call can come back as content.
"""

import contextlib
import json
from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.conversation import REASONING_FIELDS

from ...engine.generation import Update
from ...engine.text import MarkedText
from ..events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from .alphabet import Alphabet
from .calls import new_call_id
from .syntax import Thinking

_TEXT_FIELDS = ("content", *REASONING_FIELDS)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_DEFUSED = "\ufdd2"  # a noncharacter, put into text that only spells a control token

Call = tuple[str, dict[str, Any]]
Found = list[dict[str, Any]]  # the parser's events


class OwnTemplate:
    def __init__(self, template: dict[str, Any], alphabet: Alphabet) -> None:
        self._template = template
        self._alphabet = alphabet
        try:
            self.parser("", [], with_calls=True)
        except (ValueError, TypeError) as error:
            remedy = "name a --tool-call-parser or --reasoning-parser in its place"
            raise Fp8KitError(f"the response_template cannot be read ({first_line(error)}): {remedy}") from None
        fields = template["fields"]
        reasoning: dict[str, Any] = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        markers = [reasoning[end].strip() for end in ("open", "close") if isinstance(reasoning.get(end), str)]
        self.thinking = Thinking(*map(alphabet.encode, markers)) if len(markers) == 2 and all(markers) else None
        self.has_reasoning = bool(reasoning)
        self.has_calls = "tool_calls" in fields
        patterns = str(fields).replace("\\", "")
        self.delimiters = {token: text for token, text in alphabet.spellings.items() if text in patterns}

    def parser(self, prefix: str, tools: list[dict[str, Any]], with_calls: bool) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        template = self._template
        if not with_calls:
            fields = {name: field for name, field in template["fields"].items() if name in _TEXT_FIELDS}
            template = template | {"fields": fields or {"content": {}}}
        return ResponseParser(template, prefix, tools=tools)

    def reads(self, written: str, call: Call) -> bool:
        with contextlib.suppress(*_UNREADABLE):
            found = _read_all(self.parser("", [], with_calls=True), self._alphabet.spell(written))
            return [(name, list(arguments)) for name, arguments in _calls(found)] == [(call[0], list(call[1]))]
        return False


class OwnReading(NamedTuple):
    template: OwnTemplate
    prompt: str
    tools: list[dict[str, Any]]
    parallel: bool


class OwnReader:
    def __init__(self, reading: OwnReading) -> None:
        self.reasoning_tokens = 0
        self._reading = reading
        self._parser = self._new_parser(bool(reading.tools))
        self._raw: list[str] = []
        self._recent = ""
        self._holding = False
        self._sent = {Reasoning: 0, Text: 0}  # characters, as the parser gave them
        self._begun: set[type] = set()

    def push(self, update: Update) -> list[Event]:
        self._raw.append(self._defused(update.text))
        found: Found = []
        if not self._holding:
            try:
                found = self._parser.feed(self._raw[-1]) + (self._parser.finalize()[1] if update.finish_reason else [])
            except _UNREADABLE:
                self._holding = True
        count = next((index for index, event in enumerate(found) if event["field"] not in _TEXT_FIELDS), None)
        self._holding |= count is not None
        events = self._text(found[:count], dict.fromkeys(self._sent, 0))
        if update.finish_reason and self._holding:
            events += self._rest(cut=update.finish_reason == "length")
        self.reasoning_tokens += any(isinstance(event, Reasoning) for event in events)
        return events

    def _new_parser(self, with_calls: bool) -> Any:
        return self._reading.template.parser(self._reading.prompt, self._reading.tools, with_calls)

    def _defused(self, new: str) -> str:
        """Only a spelling's last character is marked, so nothing need be held back."""
        spellings = self._reading.template.delimiters.values()
        if isinstance(new, MarkedText) or not spellings:
            self._recent = ""
            return new
        text = self._recent + new
        for spelling in spellings:
            text = text.replace(spelling, spelling[:-1] + _DEFUSED + spelling[-1])
        new = text[len(self._recent) :]
        self._recent = text[-max(map(len, spellings)) :]
        return new

    def _text(self, found: Found, sent_before: dict[Any, int]) -> list[Event]:
        events: list[Event] = []
        for kind in (Reasoning, Text):
            fields = REASONING_FIELDS if kind is Reasoning else ("content",)
            text = "".join(event.get("text", "") for event in found if event["field"] in fields)[sent_before[kind] :]
            self._sent[kind] += len(text)
            if kind not in self._begun and self._sent[Reasoning]:  # the blank lines after a reasoning marker
                text = text.lstrip("\n")
            if text:
                self._begun.add(kind)
                events.append(kind(text.replace(_DEFUSED, "")))
        return events

    def _rest(self, cut: bool) -> list[Event]:
        """If any call is malformed, names no tool or was `cut` short, they all stay in the content."""
        text = "".join(self._raw)
        names = {tool["function"]["name"] for tool in self._reading.tools}
        with contextlib.suppress(*_UNREADABLE):
            found = _read_all(self._new_parser(with_calls=True), text)
            calls = [(name, json.dumps(values, ensure_ascii=False, allow_nan=False)) for name, values in _calls(found)]
            if calls and not cut and all(name in names for name, _ in calls):
                events = self._text(found, dict(self._sent))
                for name, arguments in calls if self._reading.parallel else calls[:1]:
                    events += CallStart(new_call_id(), name), CallArguments(arguments.replace(_DEFUSED, ""))
                    events.append(CallEnd(whole=True))
                return events
        return self._text(_read_all(self._new_parser(with_calls=False), text), dict(self._sent))


def _read_all(parser: Any, text: str) -> Found:
    return [*parser.feed(text), *parser.finalize()[1]]


def _calls(found: Found) -> list[Call]:
    calls = []
    for event in found:
        if event["type"] != "region_close" or event["field"] in _TEXT_FIELDS:
            continue
        for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
            function = call.get("function", call)
            arguments = function.get("arguments", function.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError("its arguments are no object")
            calls.append((function["name"], arguments))
    return calls
