"""Lets a parser be written as if it had the whole text: its generators pause until there is enough to decide."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

from .markers import compiled

_Result = TypeVar("_Result")
Paused = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Malformed(Exception):
    """What began as a call is none."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet taken
        self.ended = False
        self.cut_short = False  # it was ended by a limit, and not by the model
        self.taken: list[str] | None = None  # if a list, it records what is taken

    def take(self, count: int) -> str:
        text = self.text[:count]
        self.text = self.text[count:]
        if self.taken is not None:
            self.taken.append(text)
        return text

    def peek(self, source: str) -> Paused[regex.Match[str] | None]:
        """The pattern's match at this place."""
        whole, undecided = compiled(source)
        while not self.ended and (not self.text or undecided.match(self.text, partial=True)):
            yield
        return whole.match(self.text)

    def accept(self, source: str) -> Paused[regex.Match[str] | None]:
        found = yield from self.peek(source)
        if found:
            self.take(found.end())
        return found

    def expect(self, source: str) -> Paused[regex.Match[str]]:
        found = yield from self.accept(source)
        if not found:
            raise Malformed
        return found

    def until(self, source: str, sink: Sink) -> Paused[regex.Match[str] | None]:
        """Hands on the text before the pattern as it comes. The match is not taken, and is None at the end."""
        whole, undecided = compiled(source)
        while True:
            found = whole.search(self.text)
            safe = found.start() if found else len(self.text)
            if not self.ended:
                for at in range(safe + bool(found)):
                    if undecided.match(self.text, at, partial=True):
                        found, safe = None, at
                        break
            if safe:
                sink(self.take(safe))
            if found or self.ended:
                return found
            yield

    def through(self, source: str, sink: Sink) -> Paused[regex.Match[str]]:
        """The same for a pattern that must come, and is taken."""
        found = yield from self.until(source, sink)
        if not found:
            raise Malformed
        self.take(len(found[0]))
        return found
