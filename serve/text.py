"""Turns generated tokens into text that is safe to send: whole characters, and no part of a stop string."""

from functools import lru_cache

from fp8_format.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    def __init__(self, tokenizer: Tokenizer, context: list[int], stops: list[str], skip_special: bool) -> None:
        """`context` is the text that this continues: it decides whether the first word keeps its space."""
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        tails = (context[-count:] for count in (4, 5, 6, 7))
        self._context = next((tail for tail in tails if _BROKEN not in tokenizer.decode(tail, skip_special)), [])
        self._pending: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop string
        self.stopped = False

    def push(self, token: int | None, last: bool) -> str:
        """The text that can now be released. With `last`, nothing is held back."""
        pending = self._pending
        if token is not None:
            pending.append(token)
        alone = self._tokenizer.context_free
        new = _decode_few(self._tokenizer, self._skip_special, *pending) if alone else self._decode_in_context()
        if not last and new.endswith(_BROKEN):
            return self._until_stop(self._held + new.rstrip(_BROKEN)) or ""
        if new:
            self._context = pending
        elif not _decode_few(self._tokenizer, self._skip_special, *self._context):
            self._context = (self._context + pending)[-8:]  # a decoder drops a text's first space, and must do so once
        self._pending = []
        return self._release(self._held + new, last) if self._stops else new

    def _decode_in_context(self) -> str:
        before = _decode_few(self._tokenizer, self._skip_special, *self._context)
        after = self._tokenizer.decode(self._context + self._pending, self._skip_special)
        if after.startswith(before):
            return after[len(before) :]
        return self._tokenizer.decode(self._pending, self._skip_special)

    def _release(self, text: str, last: bool) -> str:
        if (cut := self._until_stop(text)) is not None:
            return cut
        held = 0 if last else max(_overlap(text, stop) for stop in self._stops)
        released, self._held = text[: len(text) - held], text[len(text) - held :]
        return released

    def _until_stop(self, text: str) -> str | None:
        """What precedes the stop string that ends first, if there is one."""
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]
        self.stopped = bool(found)
        return text[: min(found)[1]] if found else None


@lru_cache(maxsize=1 << 15)
def _decode_few(tokenizer: Tokenizer, skip_special: bool, *tokens: int) -> str:
    """Nearly always a single token."""
    return tokenizer.decode(list(tokens), skip_special)


def _overlap(text: str, stop: str) -> int:
    return next((size for size in range(min(len(stop) - 1, len(text)), 0, -1) if text.endswith(stop[:size])), 0)
