"""Splits an answer, as it arrives, into reasoning, content and calls. What it finds does not depend on the cuts."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ...engine.generation import Update
from ...engine.text import MarkedText
from ..events import Event, Reasoning, Text
from .alphabet import Alphabet, symbol
from .calls import CallReader, Schemas
from .markers import END, GAP, NEVER, any_start, atoms, either, is_tag, pattern
from .scanner import Paused, Scanner
from .syntax import CallSyntax, Format

_BLANK_LINES = r"(?:[ \t]{0,16}\r?\n){0,16}"


@dataclass(frozen=True)
class Reading:
    """How one request's answers are read."""

    alphabet: Alphabet
    format: Format
    tools: Schemas
    begun: bool = False  # the prompt has opened the reasoning
    parallel: bool = True


class _Patterns(NamedTuple):
    start: str  # of a message
    in_content: str
    boundary: str  # between two messages of one answer
    thought_close: str


@lru_cache(maxsize=64)
def _patterns(form: Format) -> _Patterns:
    thought_open = thought_close = boundary = NEVER
    if form.thinking:
        close = atoms(form.thinking.close)
        thought_open = pattern(atoms(form.thinking.open))
        thought_close = rf"\n{{0,2}}{pattern(close)}"
        if sum(map(is_tag, close)) > 1:  # it ends one message, and heads the next
            boundary = pattern(close)
            thought_close += f"|{any_start(close)}{END}"
    labels = either(pattern(atoms(label)) + (r"(?=\n)" if label[-1].isalnum() else "") for label in form.labels)
    start = [f"{GAP}(?P<thought>{thought_open})", f"{GAP}(?P<label>{labels})"]
    start += [f"(?P<call{index}>{call.opening})" for index, call in enumerate(form.calls)]
    in_content = [f"(?P<call{index}>{call.tagged_opening})" for index, call in enumerate(form.calls)]
    if boundary != NEVER:
        in_content.append(f"(?P<boundary>{boundary})")
    if form.ending:
        in_content.append(f"{any_start(form.ending)}{GAP}{END}")
    return _Patterns(either(start), either(in_content), boundary, thought_close)


class _Parser:
    def __init__(self, reading: Reading, hidden: set[str], drafts: bool = False) -> None:
        """With `drafts` the text is a thought, in which calls count only if they end the answer."""
        self.scanner = Scanner()
        self.events: list[Event] = []
        self.thinking = reading.begun
        self._reading = reading
        self._hidden = hidden
        self._drafts = drafts
        self._patterns = _patterns(reading.format)
        self._draft_events: list[Event] = []
        self._draft_text: list[str] = []
        self._called = False
        self._steps = self._thought_with_calls() if drafts else self._answer()

    def feed(self, text: str, ended: bool = False, cut_short: bool = False) -> list[Event]:
        self.scanner.text += text
        self.scanner.ended = ended
        self.scanner.cut_short = cut_short
        next(self._steps, None)
        events = self.events.copy()
        self.events.clear()  # a call's reader holds this very list
        return events

    def _answer(self) -> Paused[None]:
        scanner = self.scanner
        if self._reading.begun:
            yield from self._thought()
        while True:
            found = yield from scanner.peek(self._patterns.start)
            if found and found["thought"]:
                scanner.take(found.end())
                yield from self._thought()
                continue
            if found and found["label"]:
                scanner.take(found.end())
                yield from scanner.accept(_BLANK_LINES)
                found = yield from scanner.peek(self._patterns.start)
            if found and not (found["thought"] or found["label"]):
                syntax = self._syntax_of(found.groupdict())
                yield from self._calls(syntax, syntax.opening)
            if not (yield from self._content()):
                return

    def _content(self) -> Paused[bool]:
        """Whether another message follows."""
        while found := (yield from self.scanner.until(self._patterns.in_content, self._say)):
            groups = found.groupdict()
            if any(name.startswith("call") and text is not None for name, text in groups.items()):
                syntax = self._syntax_of(groups)
                yield from self._calls(syntax, syntax.tagged_opening)
                continue
            self.scanner.take(len(found[0]))
            if groups.get("boundary"):
                return True
        return False

    def _thought(self) -> Paused[None]:
        scanner = self.scanner
        self.thinking = True
        yield from scanner.accept(GAP)
        calls = self._reading.format.calls
        if calls:
            inner = _Parser(replace(self._reading, format=Format(calls=calls)), self._hidden, drafts=True)
            ending = self._patterns.thought_close
            close = yield from scanner.until(ending, lambda text: self.events.extend(inner.feed(text)))
            self.events += inner.feed("", ended=True, cut_short=bool(close) or scanner.cut_short)
        else:
            close = yield from scanner.until(self._patterns.thought_close, self._say)
        if close:
            scanner.take(len(close[0]))
            self.thinking = False
            yield from scanner.accept(_BLANK_LINES)

    def _thought_with_calls(self) -> Paused[None]:
        self.thinking = True
        yield from self._content()
        if self.scanner.cut_short:
            self._say("")
        self.events += self._draft_events

    def _calls(self, syntax: CallSyntax, opening: str) -> Paused[None]:
        """A run of them, from its opening on."""
        scanner = self.scanner
        scanner.taken = []
        while found := (yield from scanner.accept(opening)):
            events = self._draft_events if self._drafts else self.events
            if self._called and not self._reading.parallel:
                events = []  # it is read, and dropped
            call = CallReader(scanner, self._reading.alphabet, syntax, self._reading.tools, events.append)
            if not (yield from call.read(found.groupdict().get("name"), self._patterns.boundary)):
                self._say("".join(scanner.taken))
                scanner.taken = None
                return
            self._called = True
            self._keep_draft()
            opening = syntax.next_opening
        yield from scanner.accept(syntax.ending)
        self._keep_draft()
        scanner.taken = None

    def _keep_draft(self) -> None:
        if self._drafts:
            self._draft_text += self.scanner.taken or ()
        self.scanner.taken = []

    def _syntax_of(self, groups: dict[str, str | None]) -> CallSyntax:
        calls = enumerate(self._reading.format.calls)
        return next(syntax for index, syntax in calls if groups[f"call{index}"] is not None)

    def _say(self, symbols: str) -> None:
        if self._drafts:  # the thought goes on, so the calls before were only considered
            symbols = "".join(self._draft_text) + symbols
            self._draft_text.clear()
            self._draft_events.clear()
            self._called = False
        text = self._reading.alphabet.spell(symbols, self._hidden)
        if text:
            self.events.append(Reasoning(text) if self.thinking else Text(text))


class AnswerReader:
    def __init__(self, reading: Reading) -> None:
        self.reasoning_tokens = 0
        self._tokens = 0
        self._markers = reading.format.control_tokens  # these are text where they mean nothing
        self._hidden: set[str] = set()  # special tokens that are skipped, except inside an argument
        self._parser = _Parser(reading, self._hidden)

    def push(self, update: Update) -> list[Event]:
        text = self._symbols(update.text) if isinstance(update.text, MarkedText) else update.text
        events = self._parser.feed(text, bool(update.finish_reason), update.finish_reason == "length")
        self._tokens += update.token is not None
        if self._parser.thinking:
            self.reasoning_tokens = self._tokens
        return events

    def _symbols(self, text: MarkedText) -> str:
        pieces, at = [], 0
        for start, end, token, skippable in text.controls:
            pieces += [text[at:start], symbol(token)]
            at = end
            if skippable and token not in self._markers:
                self._hidden.add(symbol(token))
        return "".join(pieces) + text[at:]


def read_whole(reading: Reading, symbols: str) -> list[Event]:
    return _Parser(reading, set()).feed(symbols, ended=True)
