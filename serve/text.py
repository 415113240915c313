"""Turns generated tokens into text that is safe to send: whole characters, and no part of a stop string."""

from fp8_format.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    def __init__(self, tokenizer: Tokenizer, context: list[int], stops: list[str], skip_special: bool) -> None:
        """`context` is the text that this continues: it decides whether the first word keeps its space."""
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        tails = (context[-count:] for count in (4, 5, 6, 7))
        self._context = next((tail for tail in tails if _BROKEN not in self._decode(tail)), [])
        self._pending: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop string
        self.stopped = False

    def push(self, token: int | None, last: bool) -> str:
        """The text that can now be released. With `last`, nothing is held back."""
        self._pending += [] if token is None else [token]
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        new = after[len(before) :] if after.startswith(before) else self._decode(self._pending)
        whole = last or not new.endswith(_BROKEN)
        text = self._held + (new if whole else new.rstrip(_BROKEN))
        if found := [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)[1]]
        if not whole:
            return ""
        if new or not before:  # a decoder drops the first space of a text, and must drop it only once
            self._context = self._pending if new else (self._context + self._pending)[-8:]
        self._pending = []
        held = 0 if last else max((_overlap(text, stop) for stop in self._stops), default=0)
        released, self._held = text[: len(text) - held], text[len(text) - held :]
        return released

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip_special)


def _overlap(text: str, stop: str) -> int:
    return next((size for size in range(min(len(stop) - 1, len(text)), 0, -1) if text.endswith(stop[:size])), 0)
