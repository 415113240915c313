"""Spells the engine's updates as OpenAI's choices. A stream's chunks and a whole answer use the same code.

Logprobs become JSON a token at a time, as they arrive. That text is smaller than their
objects, and no long call into the encoder keeps the other threads from the interpreter.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

from fp8_format.models.tokenizer import Tokenizer

from ..chat.reader import Piece
from ..engine.generation import Generation, Update
from ..engine.text import TextStream, token_bytes
from ..outputs import TokenLogprobs

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Choice(ABC):
    id_prefix: str
    whole: str  # the names of the objects that hold it
    chunk: str
    columns: tuple[str, ...]  # the lists of its logprobs

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.generation, self._tokenizer = index, generation, tokenizer
        self._texts: list[str] = []
        self._columns: list[list[str]] = [[] for _ in self.columns]
        self._finish_reason: str | None = None

    def cost(self, updates: Sequence[Update]) -> int:
        """The logprobs that `add` would spell."""
        alternatives = self.generation.params.logprobs
        return 0 if alternatives is None else len(updates) * (1 + alternatives)

    def add(self, updates: Sequence[Update]) -> None:
        self._texts.append("".join(update.text for update in updates))
        self._finish_reason = updates[-1].finish_reason
        for update in updates:
            if update.logprobs:
                self._add_logprobs(update.logprobs.token_id, update.logprobs)

    def take(self, streamed: bool) -> str:
        """As JSON, all that has been added since the last time."""
        logprobs = "null"
        if self.generation.params.logprobs is not None:
            lists = (f'"{name}": [{", ".join(cells)}]' for name, cells in zip(self.columns, self._columns, strict=True))
            logprobs = f"{{{', '.join(lists)}}}"
        fields = {"index": self.index, **self._content("".join(self._texts), streamed)}
        self._texts, self._columns = [], [[] for _ in self.columns]
        return (
            f'{json.dumps(fields)[:-1]}, "logprobs": {logprobs}, "finish_reason": {json.dumps(self._finish_reason)}}}'
        )

    @abstractmethod
    def _add_logprobs(self, token: int, scored: TokenLogprobs | None) -> None:
        """Appends one token's cell to each column."""

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> dict[str, object]:
        """The fields that carry the text."""


class ChatChoice(Choice):
    id_prefix, whole, chunk, columns = "chatcmpl", "chat.completion", "chat.completion.chunk", ("content",)

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        super().__init__(index, generation, tokenizer)
        self._begun, self._pieces, self.reasoning_tokens = False, list[Piece](), 0

    def add(self, updates: Sequence[Update]) -> None:
        super().add(updates)
        pieces = [self.generation.read(update.text, update.finish_reason) for update in updates]
        self.reasoning_tokens += sum(bool(piece.reasoning) for piece in pieces)
        self._pieces += pieces
        if pieces[-1].calls:
            self._finish_reason = "tool_calls"

    def take_piece(self) -> Piece:
        """All that has been read since the last time."""
        (reasoning, content, calls), self._pieces = zip(*self._pieces, strict=True), []
        return Piece("".join(reasoning), "".join(content), calls[-1])

    def _content(self, text: str, streamed: bool) -> dict[str, object]:
        piece = self.take_piece()
        message: dict[str, object] = {"content": piece.content or (None if piece.calls or piece.reasoning else "")}
        message |= ({} if self._begun else {"role": "assistant"}) | (
            {"reasoning": piece.reasoning} if piece.reasoning else {}
        )
        self._begun = True
        if piece.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": index} if streamed else {})
                for index, call in enumerate(piece.calls)
            ]
        return {"delta" if streamed else "message": message}

    def _add_logprobs(self, token: int, scored: TokenLogprobs | None) -> None:
        assert scored is not None
        top = ", ".join(f"{{{self._fields(*pair)}}}" for pair in scored.top.items())
        self._columns[0].append(f'{{{self._fields(token, scored.logprob)}, "top_logprobs": [{top}]}}')

    def _fields(self, token: int, logprob: float) -> str:
        text, raw = _spelling(self._tokenizer, token)
        return f'"token": {text}, "logprob": {max(logprob, _LEAST_LOGPROB)}, "bytes": {raw}'


class TextChoice(Choice):
    id_prefix, whole, chunk = "cmpl", "text_completion", "text_completion"
    columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer, echo: str | None) -> None:
        super().__init__(index, generation, tokenizer)
        self._echo = echo  # until it has been added
        self._offset = 0  # of the next token, in the text
        context = generation.prompt if echo is None else []
        self._spelled = TextStream(tokenizer, context, [], generation.params.skip_special_tokens)

    def cost(self, updates: Sequence[Update]) -> int:
        echoed = 0 if self._echo is None else len(self.generation.prompt_logprobs)
        return super().cost(updates) + echoed * (1 + (self.generation.params.logprobs or 0))

    def add(self, updates: Sequence[Update]) -> None:
        generation = self.generation
        if self._echo is not None:
            self._texts.append(self._echo)
            if generation.params.logprobs is not None:
                for token, scored in zip(generation.prompt, generation.prompt_logprobs, strict=True):
                    before = self._offset
                    self._add_logprobs(token, scored)
                    if self._offset == before:  # perhaps a special token that the prompt spells out
                        typed = token_bytes(self._tokenizer, token).decode(errors="replace")
                        if self._echo.startswith(typed, before) and "\ufffd" not in typed:
                            self._offset += len(typed)
            self._echo, generation.prompt_logprobs = None, []
        super().add(updates)

    def _content(self, text: str, streamed: bool) -> dict[str, object]:
        return {"text": text}

    def _add_logprobs(self, token: int, scored: TokenLogprobs | None) -> None:
        """Nothing scores a prompt's first token."""
        values = (str(max(scored.logprob, _LEAST_LOGPROB)), self._alternatives(scored)) if scored else ("null", "null")
        cells = _spelling(self._tokenizer, token)[0], *values, str(self._offset)
        for column, cell in zip(self._columns, cells, strict=True):
            column.append(cell)
        self._offset += len(self._spelled.push(token, last=False))

    def _alternatives(self, chosen: TokenLogprobs) -> str:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token, logprob in (chosen.top | {chosen.token_id: chosen.logprob}).items():
            alternatives.setdefault(_spelling(self._tokenizer, token)[0], max(logprob, _LEAST_LOGPROB))
        return f"{{{', '.join(f'{text}: {logprob}' for text, logprob in alternatives.items())}}}"


@lru_cache(maxsize=1 << 16)
def _spelling(tokenizer: Tokenizer, token: int) -> tuple[str, str]:
    """A token's text and its bytes, as JSON."""
    raw = token_bytes(tokenizer, token)
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
    return json.dumps(text), json.dumps(list(raw))
