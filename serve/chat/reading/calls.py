"""Reads one call, from the end of its opening to the end of its closing, and tells of it as it goes."""

import json
import random
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

from ..events import CallArguments, CallEnd, CallStart, Event
from .alphabet import Alphabet
from .literals import Literals, escaped
from .markers import END, GAP, pattern
from .scanner import Malformed, Paused, Scanner
from .syntax import CallSyntax, Envelope, Literal, Pairs
from .types import ArgumentTypes, Types, typed

Schemas = Mapping[str, Mapping[str, Any]]  # of the tools that may be called, by name

_KEY = r'(?P<key>[^\n<>"\ud800-\udfff]{1,256}+)'
_WORDLIKE = {"string", "null", "boolean"}  # with only these types, any long text is a string
_LONGEST_WORD = 16
_NOT_STRINGS = frozenset({"object", "array", "number", "fraction", "boolean", "null"})


def new_call_id() -> str:
    """In the only form that Mistral's templates take."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


class CallReader:
    def __init__(
        self, scanner: Scanner, alphabet: Alphabet, syntax: CallSyntax, tools: Schemas, emit: Callable[[Event], object]
    ) -> None:
        self._scanner = scanner
        self._alphabet = alphabet
        self._syntax = syntax
        self._tools = tools
        self._emit = emit
        self._name: str | None = None  # once it has been announced

    def read(self, name: str | None, boundary: str) -> Paused[bool]:
        """Whether it was a whole call. `name` is from the opening, and `boundary` parts an answer's messages."""
        arguments = self._syntax.arguments
        try:
            if isinstance(arguments, Envelope):
                yield from self._envelope(arguments)
            elif isinstance(arguments, Literal):
                self._start(name)
                literals = Literals(self._scanner, self._alphabet, arguments.raw_quote)
                yield from literals.members(self._write, arguments.bracket)
            else:
                self._start(name)
                yield from self._pairs(arguments)
            yield from self._close(boundary)
        except Malformed:
            if self._name:
                self._emit(CallEnd(whole=False))
            return False
        self._write("}")
        self._emit(CallEnd(whole=True))
        return True

    def _start(self, name: Any) -> None:
        if self._name or not isinstance(name, str) or name not in self._tools:
            raise Malformed
        self._name = name
        self._emit(CallStart(new_call_id(), name))

    def _write(self, text: str) -> None:
        if text:
            self._emit(CallArguments(text))

    def _close(self, boundary: str) -> Paused[None]:
        """Arguments in brackets are known to be whole, so the model may also end its answer after them."""
        syntax, scanner = self._syntax, self._scanner
        if syntax.close and (yield from scanner.accept(syntax.closing)):
            return
        if isinstance(syntax.arguments, Pairs):
            raise Malformed
        follows = f"(?P<end>{GAP}{END})|{boundary}"
        if not syntax.close:
            follows += f"|{syntax.next_opening}"
        if not syntax.close and syntax.last:
            follows += f"|{GAP}{pattern(syntax.last[:1])}"
        found = yield from scanner.peek(follows)
        if not found or (found["end"] is not None and scanner.cut_short):
            raise Malformed

    def _envelope(self, envelope: Envelope) -> Paused[None]:
        literals = Literals(self._scanner, self._alphabet)
        yield from self._scanner.expect(r"\{")
        unsent = "{"  # arguments that came before the name, or in a string
        has_arguments = False
        count = 0
        while (yield from literals.more("{", count)):
            count += 1
            key = yield from literals.key()
            pieces: list[str] = []
            if key in (envelope.name_key, "type", "id", *envelope.other_keys):
                yield from literals.value(pieces.append, 1)
                if key == envelope.name_key:
                    self._start(_parsed("".join(pieces)))
                continue
            if has_arguments or key not in (envelope.arguments_key, "arguments", "parameters"):
                raise Malformed
            has_arguments = True
            if self._name and (yield from self._scanner.peek(GAP + r"\{")):
                yield from literals.members(self._write)
                unsent = ""
            else:
                yield from literals.value(pieces.append, 1)
                unsent = _object_text("".join(pieces))[:-1]
        if not self._name:
            raise Malformed
        self._write(unsent)

    def _pairs(self, pairs: Pairs) -> Paused[None]:
        types = ArgumentTypes(self._tools[self._name or ""])
        key_open = GAP + pattern(pairs.key_open)
        opening = f"{key_open}{_KEY}{pairs.value_open}(?:{re.escape(pairs.padding[0])})?"
        # A closing tag ends the value only where the structure goes on.
        close = f"(?:{re.escape(pairs.padding[1])})?{pattern(pairs.value_close)}(?={key_open}|{self._syntax.closing})"
        end = f"(?P<close>{close})|\n(?={pattern(pairs.key_open)}{_KEY}{pairs.value_open})"
        earlier: dict[str, Any] = {}
        self._write("{")
        while found := (yield from self._scanner.accept(opening)):
            key = self._alphabet.spell(found["key"])
            self._write(f'{", " if earlier else ""}"{escaped(key)}": ')
            allowed = types.of(key, earlier)
            if pairs.stated_string:
                allowed = frozenset({"string"}) if found["stated"] == pairs.stated_string else _NOT_STRINGS
            earlier[key] = yield from self._tagged_value(end, allowed, types)

    def _tagged_value(self, end: str, allowed: Types, types: ArgumentTypes) -> Paused[Any]:
        """The value. It streams once it can only be a string."""
        held: list[str] = []
        length = 0
        streaming = False
        wordlike = allowed is not None and "string" in allowed and allowed <= _WORDLIKE
        patience = 0 if allowed == {"string"} else _LONGEST_WORD

        def add(symbols: str) -> None:
            nonlocal length, streaming
            text = self._alphabet.spell(symbols)
            held.append(text)
            length += len(text)
            if streaming:
                self._write(escaped(text))
            elif wordlike and length > patience:
                streaming = True
                self._write('"' + escaped("".join(held)))

        while not (found := (yield from self._scanner.through(end, add)))["close"]:
            if types.declares(found["key"]):  # the model has left a closing tag out
                raise Malformed
            add(found[0])
        if streaming:
            self._write('"')
            return "".join(held)
        written = typed("".join(held), allowed)
        self._write(written)
        return _parsed(written)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed from None


def _object_text(text: str) -> str:
    """An object's JSON, which some models put inside a string."""
    value = _parsed(text)
    if isinstance(value, str):
        value = _parsed(value)
    if not isinstance(value, dict):
        raise Malformed
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        raise Malformed from None
