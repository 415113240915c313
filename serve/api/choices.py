"""Spells the engine's updates as OpenAI's choices. A stream's chunks and a whole answer use the same code."""

import contextlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fp8_format.tokenizer import Tokenizer

from ..generation import Generation, Update
from ..outputs import TokenLogprobs
from ..text import TextStream

_LEAST_LOGPROB = -9999.0  # JSON has no infinity

# Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


@lru_cache(maxsize=1 << 16)
def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What one token adds to a text, even where that is part of a character."""
    text, piece = tokenizer.decode([token], skip_special=False), tokenizer.backend.convert_ids_to_tokens(token) or ""
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes([int(piece[3:5], 16)])
    if "\N{REPLACEMENT CHARACTER}" in text:
        with contextlib.suppress(KeyError):
            return bytes(_BYTE_OF[character] for character in piece)
    return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()


def token_text(tokenizer: Tokenizer, token: int) -> str:
    raw = token_bytes(tokenizer, token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatChoice:
    id_prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.generation, self._tokenizer = index, generation, tokenizer
        self._begun = False

    def render(self, updates: Sequence[Update], streamed: bool) -> dict[str, Any]:
        message = {"content": "".join(update.text for update in updates)} | (
            {} if self._begun else {"role": "assistant"}
        )
        self._begun = True
        logprobs = None
        if self.generation.params.logprobs is not None:
            logprobs = {"content": [self._with_alternatives(update.logprobs) for update in updates if update.logprobs]}
        key = "delta" if streamed else "message"
        return {"index": self.index, key: message, "logprobs": logprobs, "finish_reason": updates[-1].finish_reason}

    def _with_alternatives(self, chosen: TokenLogprobs) -> dict[str, Any]:
        return self._entry(chosen.token_id, chosen.logprob) | {
            "top_logprobs": [self._entry(*pair) for pair in chosen.top.items()]
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, raw = token_text(self._tokenizer, token), token_bytes(self._tokenizer, token)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(raw)}


class TextChoice:
    id_prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer, echo: str | None) -> None:
        self.index, self.generation, self._tokenizer, self._echo = index, generation, tokenizer, echo
        self._offset = 0  # of the next token, in the text
        self._spelled = TextStream(
            tokenizer, generation.prompt if echo is None else [], [], generation.params.skip_special_tokens
        )

    def render(self, updates: Sequence[Update], streamed: bool) -> dict[str, Any]:
        text, logprobs = (self._echo or "") + "".join(update.text for update in updates), None
        if self.generation.params.logprobs is not None:
            echoed = (
                [] if self._echo is None else zip(self.generation.prompt, self.generation.prompt_logprobs, strict=True)
            )
            scored = [*echoed, *((update.logprobs.token_id, update.logprobs) for update in updates if update.logprobs)]
            logprobs = {
                "tokens": [token_text(self._tokenizer, token) for token, _ in scored],
                "token_logprobs": [each and max(each.logprob, _LEAST_LOGPROB) for _, each in scored],
                "top_logprobs": [each and self._alternatives(each) for _, each in scored],
                "text_offset": [self._advance(token) for token, _ in scored],
            }
        self._echo = None
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": updates[-1].finish_reason}

    def _alternatives(self, chosen: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token, logprob in (chosen.top | {chosen.token_id: chosen.logprob}).items():
            alternatives.setdefault(token_text(self._tokenizer, token), max(logprob, _LEAST_LOGPROB))
        return alternatives

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._spelled.push(token, last=False))
        return start
