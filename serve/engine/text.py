"""Turns generated tokens into text that is safe to send: whole characters, and no part of a stop string.

Each token costs the same however long the text is, and whatever it holds.
"""

import codecs
import contextlib
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self

from fp8_format.models.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"

# Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Control(NamedTuple):
    """Where a text has a control token, and not merely its spelling."""

    start: int
    end: int
    token: int
    skippable: bool  # the request asks for such tokens to be left out

    def moved(self, by: int) -> "Control":
        return self._replace(start=self.start + by, end=self.end + by)


class MarkedText(str):
    controls: list[Control]

    def __new__(cls, text: str, controls: list[Control]) -> Self:
        marked = super().__new__(cls, text)
        marked.controls = controls
        return marked

    def __add__(self, more: str) -> str:
        return _joined(self, more)

    def __radd__(self, start: str) -> str:
        return _joined(start, self)


def _joined(first: str, second: str) -> MarkedText:
    later = [control.moved(len(first)) for control in getattr(second, "controls", ())]
    return MarkedText("".join((first, second)), [*getattr(first, "controls", ()), *later])


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: list[int],
        stops: list[str],
        skip_special: bool,
        delimiters: Mapping[int, str] | None = None,
    ) -> None:
        """`context` is the text that this continues: it decides whether the first word keeps its space.

        `delimiters` are control tokens that a reader of the text looks for. They are marked, and never skipped.
        """
        self._delimiters = delimiters or {}
        self._controls: list[Control] = []  # in the text that is held
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        self._context = tuple(context[-4:])
        if _BROKEN in _decode_few(tokenizer, skip_special, *self._context):
            self._context = _any_word(tokenizer)
        self._unfinished = b""  # the start of a character
        self._held = ""  # text that may be the start of a stop string
        self.stopped: str | None = None  # the stop string that was found

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        """The text that can now be released. With `last`, nothing is held back."""
        tokenizer = self._tokenizer
        delimiter = self._delimiters.get(token) if token is not None else None
        new = "" if token is None else delimiter or _decode_few(tokenizer, self._skip_special, token)
        if token is not None and _BROKEN in new:  # it may be part of a character, so its bytes decide
            raw, self._context = self._unfinished + token_bytes(tokenizer, token), _any_word(tokenizer)
            new, used = codecs.utf_8_decode(raw, "replace", last)
            self._unfinished = raw[used:]
        else:
            if token is not None and not (delimiter or tokenizer.context_free):
                new = self._decode_in_context(token, new)
            if self._unfinished and (new or last):
                new, self._unfinished = self._unfinished.decode(errors="replace") + new, b""
        if delimiter and token is not None:
            end = len(self._held) + len(new)
            skippable = not _decode_few(tokenizer, self._skip_special, token)
            self._controls.append(Control(end - len(delimiter), end, token, skippable))
        if self._stops and may_stop:
            new = self._release(self._held + new, last)
        return self._marked(new) if self._controls else new

    def _marked(self, released: str) -> str:
        """With the delimiters that lie in it. The others are held back, or are cut by a stop string."""
        count = len(released)
        inside = [control for control in self._controls if control.end <= count]
        self._controls = [control.moved(-count) for control in self._controls[len(inside) :]]
        return MarkedText(released, inside) if inside else released

    def _decode_in_context(self, token: int, alone: str) -> str:
        before = _decode_few(self._tokenizer, self._skip_special, *self._context)
        after = self._tokenizer.decode([*self._context, token], self._skip_special)
        new = after[len(before) :] if after.startswith(before) else alone
        if new or not before:  # a decoder drops the first space of a text, and must drop it only once
            self._context = (token,) if new else (*self._context[-7:], token)
        return new

    def _release(self, text: str, last: bool) -> str:
        if found := [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]:
            end, start = min(found)
            inside = [
                control.moved(-start) for control in self._controls if start <= control.start < control.end <= end
            ]
            self.stopped = MarkedText(text[start:end], inside) if inside else text[start:end]
            return text[:start]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if last else next(doubtful, len(text))
        safe = next((control.start for control in self._controls if control.start < safe < control.end), safe)
        self._held = text[safe:]
        return text[:safe]


@lru_cache(maxsize=1 << 16)
def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What one token adds to a text, even where that is part of a character."""
    text, piece = tokenizer.decode([token], False), tokenizer.backend.convert_ids_to_tokens(token) or ""
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes([int(piece[3:5], 16)])
    if _BROKEN in text:
        with contextlib.suppress(KeyError):
            return bytes(_BYTE_OF[character] for character in piece)
    return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()


@lru_cache(maxsize=1 << 15)
def _decode_few(tokenizer: Tokenizer, skip_special: bool, *tokens: int) -> str:
    """Nearly always a single token."""
    return tokenizer.decode(list(tokens), skip_special)


@lru_cache(maxsize=4)
def _any_word(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Stands for earlier text whose tokens cannot be decoded apart from it."""
    return tuple(tokenizer.encode("a", special_tokens=False))
