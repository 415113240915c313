"""One answer: the engine's updates as events, and its events as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ..engine.generation import Generation, Update
from ..outputs import TokenLogprobs, ToolCall
from .events import CallArguments, CallEnd, CallStart, Done, Event, Reasoning, Text, Usage
from .messages import Request
from .requests import ChatReader


class Answer:
    """It is read outside the engine's thread."""

    def __init__(self, generation: Generation, reader: ChatReader | None, request: Request) -> None:
        """With no `reader`, all of it is text."""
        self.generation = generation
        self._reader = reader
        self._keep_stop_string = request.keep_stop_string
        self.tells_cached = request.tell_cached
        self._hide_reasoning = request.hide_reasoning
        self._unplaced: list[Event] = []  # the logprobs of tokens that may yet turn out to be reasoning
        self._tokens = 0
        self._called = False
        self._broke = False

    @property
    def usage(self) -> Usage:
        """So far."""
        generation = self.generation
        cached = generation.cached_tokens if self.tells_cached else 0
        return Usage(len(generation.prompt), cached or 0, self._tokens, self._reasoning_tokens)

    @property
    def _reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    def read(self, updates: Iterable[Update]) -> list[Event]:
        """Text that runs on from one update to the next comes as one event."""
        events: list[Event] = []
        scores: list[Event] = []
        done: list[Event] = []
        for update in updates:
            self._tokens += update.token is not None
            if self._hide_reasoning:
                content, placed = self._without_reasoning(update)
                events += content
                scores += placed
            else:
                events += self._content(update)
                if update.logprobs:
                    scores.append(update.logprobs)
            if update.finish_reason:
                done.append(self._done(update))
        return _joined(events) + scores + done

    def _without_reasoning(self, update: Update) -> tuple[list[Event], list[Event]]:
        """The content, and the logprobs that are now known to be of content."""
        before = self._reasoning_tokens
        events = self._content(update)
        content: list[Event] = [event for event in events if not isinstance(event, Reasoning)]
        if self._reasoning_tokens > before or len(content) < len(events):
            self._unplaced = []
            if not content:
                return [], []
        if update.logprobs:
            self._unplaced.append(update.logprobs)
        if not content and not update.finish_reason:
            return [], []
        placed, self._unplaced = self._unplaced, []
        return content, placed

    def _content(self, update: Update) -> list[Event]:
        if update.stop_string and self._keep_stop_string:
            update = update._replace(text=update.text + update.stop_string)
        if self._reader is None:
            return [Text(update.text)] if update.text else []
        events = self._reader.push(update)
        for event in events:
            if isinstance(event, CallEnd):
                self._called |= event.whole
                self._broke |= not event.whole
        return events

    def _done(self, update: Update) -> Done:
        """A client runs every call of an answer that ends in calls, so one that broke must not be among them."""
        if update.finish_reason == "length":
            return Done("length", None, self.usage)
        if self._called and not self._broke:
            return Done("tool_calls", None, self.usage)
        return Done("stop", update.stop_string, self.usage)


def _joined(events: list[Event]) -> list[Event]:
    if len(events) < 2:
        return events
    joined: list[Event] = []
    kind: Any
    run: Any
    for kind, run in groupby(events, type):
        if kind in (Text, Reasoning, CallArguments):
            joined.append(kind("".join(event.text for event in run)))
        else:
            joined += run
    return joined


@dataclass
class Whole:
    """Gathers an answer's events."""

    logprobs: list[TokenLogprobs] = field(default_factory=list)
    done: Done | None = None
    _events: list[Event] = field(default_factory=list)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, TokenLogprobs):
                self.logprobs.append(event)
            elif isinstance(event, Done):
                self.done = event
            else:
                self._events.append(event)

    @property
    def parts(self) -> list[Text | Reasoning | ToolCall]:
        """In the order that they were written, without the calls that broke."""
        parts: list[Text | Reasoning | ToolCall] = []
        call = ToolCall("", "", "")
        for event in _joined(self._events):
            match event:
                case Text() | Reasoning():
                    parts.append(event)
                case CallStart(call_id, name):
                    call = ToolCall(call_id, name, "")
                case CallArguments(text):
                    call = ToolCall(call.id, call.name, text)
                case CallEnd(whole=True):
                    parts.append(call)
        return parts

    @property
    def text(self) -> str:
        return "".join(event.text for event in self._events if isinstance(event, Text))

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self._events if isinstance(event, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]
