"""Has a chat template write known thoughts, answers and calls, and derives the model's format from them."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.models.conversation import REASONING_FIELDS
from fp8_format.models.tokenizer import Tokenizer

from ..events import CallArguments, CallStart, Event, Text
from ..formats import FIRST_CALL, SAMPLE_ID, SECOND_CALL
from .alphabet import Alphabet
from .answer import Reading, read_whole
from .derive import call_syntax
from .markers import Atoms, after, atoms, before, is_tag, shared, without_end
from .syntax import CallSyntax, Format, Thinking

Call = tuple[str, dict[str, Any]]

_QUESTION, _THOUGHT, _ANSWER = "Samplequestion", "Samplethought", "Sampleanswer"
_TYPES = {"place": "string", "size": "integer", "stops": "array"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A"} for key, kind in _TYPES.items()},
    "required": ["place"],
}
SCHEMAS = {FIRST_CALL[0]: _SCHEMA, SECOND_CALL[0]: _SCHEMA}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "B", "parameters": _SCHEMA}} for name in SCHEMAS
]
_NESTED: Call = (FIRST_CALL[0], {"place": "Two words", "stops": [{"at": "A"}, 2]})
_SWITCHES = ("enable_thinking", "thinking")  # of reasoning, in different templates


class Trial:
    def __init__(self, tokenizer: Tokenizer, alphabet: Alphabet) -> None:
        self._tokenizer = tokenizer
        self._alphabet = alphabet
        self._prompt = self._render(None)
        self._plain = self._turn(_ANSWER)
        self._calls_after_thought = self._turn("", _THOUGHT, [FIRST_CALL])
        self._thoughtful = self._turn(_ANSWER, _THOUGHT)
        shown = [text for text in (self._thoughtful, self._calls_after_thought) if _THOUGHT in text]
        self.shows_thought = bool(shown)
        # What every turn begins with is the prompt's, and the rest is the model's to write.
        self._header = atoms(self._prompt)
        for text in (*shown, self._plain):
            if text:
                self._header = shared(self._header, atoms(text))
        # With reasoning off, some templates also add to the question. That says nothing of the header.
        self._header = shared(self._header, atoms(self._render(None, think=False))) or self._header
        self._opening = shown[0].partition(_THOUGHT)[0] if shown else ""

    def thinking(self) -> Thinking | None:
        opening = self._own(self._opening).strip() or self._own(self._prompt).strip()
        if not opening and self._header and is_tag(self._header[-1]):  # the prompt always opens it
            opening = self._header[-1]
        to_answer = self._thoughtful.partition(_THOUGHT)[2].partition(_ANSWER)[0]
        to_call = self._calls_after_thought.partition(_THOUGHT)[2]
        close = atoms(to_answer)
        label = atoms(self._own(self._plain).partition(_ANSWER)[0])
        if not close:
            close = atoms(to_call)[:1]
        elif label and without_end(close, label) not in (close, ()):
            close = without_end(close, label)
        elif to_call:
            close = shared(close, atoms(to_call))
        if not (self.shows_thought and opening and any(map(is_tag, close))):
            return None
        return Thinking(opening, before(to_answer or to_call, len(close)))

    def labels(self, thinking: Thinking | None) -> tuple[str, ...]:
        if _ANSWER not in self._plain:
            return ()
        label = self._past_thought(self._plain, thinking).partition(_ANSWER)[0].strip()
        return (label,) if label else ()

    def ending(self) -> Atoms:
        ending = atoms(self._plain.partition(_ANSWER)[2])
        return ending if ending and is_tag(ending[0]) else ()

    def calls(self, around: Format) -> CallSyntax | None:
        """Only a syntax that reads other calls back too, with nothing left over."""
        text = self.written([FIRST_CALL, SECOND_CALL], around) or self.written([FIRST_CALL], around)
        escapes = "\\n" in self.written([(FIRST_CALL[0], {"place": "a\nb"})], around)
        syntax = call_syntax(text, self.ending(), escapes)
        if not syntax:
            return None
        reading = Reading(self._alphabet, Format(calls=(syntax,), ending=around.ending), SCHEMAS)
        for call in (FIRST_CALL, _NESTED):
            if not _is_only(call, read_whole(reading, self.written([call], around))):
                return None
        return syntax

    def written(self, calls: Sequence[Call], around: Format) -> str:
        text = self._past_thought(self._turn("", "", calls), around.thinking)
        for label in around.labels:  # of the empty content
            text = _past(text, label)
        return _past(text, around.thinking.close) if around.thinking else text

    def _own(self, text: str) -> str:
        return after(text, len(shared(self._header, atoms(text))))

    def _past_thought(self, text: str, thinking: Thinking | None) -> str:
        text = self._own(text)
        return _past(_past(text, thinking.open), thinking.close) if thinking else text

    def _turn(self, content: str, thought: str = "", calls: Sequence[Call] = ()) -> str:
        conversations = self._tokenizer.conversations
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if thought or conversations.needs_reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, thought)
        if calls and not conversations.sample_call:
            return ""
        for index, (name, values) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(values) if conversations.as_json else values}
            call = {"id": f"{SAMPLE_ID}{index}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return self._render(message)

    def _render(self, answer: dict[str, Any] | None, think: bool = True) -> str:
        """What follows the question. It is empty if the template refuses."""
        messages = [{"role": "user", "content": _QUESTION}, *([answer] if answer else [])]
        with contextlib.suppress(Fp8KitError):
            text = self._tokenizer.render_chat(messages, not answer, tools=TOOLS, **dict.fromkeys(_SWITCHES, think))
            return self._alphabet.encode(text.rpartition(_QUESTION)[2])
        return ""


def _past(text: str, marker: str) -> str:
    start = atoms(marker)
    return after(text, len(start)) if atoms(text)[: len(start)] == start else text


def _is_only(call: Call, events: list[Event]) -> bool:
    names = [event.name for event in events if isinstance(event, CallStart)]
    if names != [call[0]] or any(isinstance(event, Text) and event.text.strip() for event in events):
        return False
    return bool(json.loads("".join(event.text for event in events if isinstance(event, CallArguments))) == call[1])
