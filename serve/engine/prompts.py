"""From a prompt and its settings to generations that cannot upset a batch."""

import collections.abc
import operator
import os
from pathlib import Path
from typing import Any, NamedTuple

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.files.text_files import read_json_object, read_text
from fp8_format.models.architecture import text_config
from fp8_format.models.tokenizer import Tokenizer

from ..params import SamplingParams, with_defaults
from .generation import Generation
from .text import TextStream

_SLICE = 1 << 14  # characters
_CUT_TOKENS = 32  # more than cutting a text in two can add

Prompt = str | collections.abc.Sequence[int]


class Conventions(NamedTuple):
    """What a model's folder says of its text."""

    tokenizer: Tokenizer
    defaults: dict[str, Any]  # generation_config.json
    eos: set[int]


def read_conventions(checkpoint: Checkpoint, chat_template: str | None) -> Conventions:
    tokenizer = Tokenizer(checkpoint.source, chat_template and _template(chat_template))
    path = checkpoint.source.find("generation_config.json")
    defaults = read_json_object(path) if path else {}
    try:
        with_defaults(SamplingParams(), defaults)
    except Fp8KitError as error:
        raise Fp8KitError(f"{path}: {error}") from None
    eos = {tokenizer.backend.eos_token_id}
    config = text_config(checkpoint.source.config)
    for file in (defaults, config, config.get("text_config") or {}):
        named = file.get("eos_token_id")
        eos.update(named if isinstance(named, list) else [named])
    return Conventions(tokenizer, defaults, eos - {None})


class Prompts:
    """Holds no state of any request, so any thread may use it."""

    def __init__(self, conventions: Conventions, vocab: int, max_length: int) -> None:
        self.tokenizer, self._defaults, self._eos = conventions
        self.vocab, self.max_length = vocab, max_length

    def complete(self, prompt: Prompt, params: SamplingParams) -> list[Generation]:
        return self.generations(self.encode(prompt), params, continues=True)

    def chat(self, messages: list[dict[str, Any]], params: SamplingParams) -> list[Generation]:
        return self.generations(self.encode_chat(messages), params, continues=False)

    def encode(self, prompt: Prompt) -> collections.abc.Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        self._check_size(prompt)
        return self.tokenizer.encode(prompt)

    def encode_chat(self, messages: list[dict[str, Any]], **variables: Any) -> list[int]:
        if not messages or not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in messages):
            raise Fp8KitError("a conversation is a list of one or more messages, each with a role and content")
        turns = [message | {"content": _content(message.get("content"))} for message in messages]
        text = self.tokenizer.render_chat(turns, **variables)
        self._check_size(text)
        return self.tokenizer.encode(text, special_tokens=False)

    def generations(
        self, ids: collections.abc.Sequence[int], params: SamplingParams, continues: bool
    ) -> list[Generation]:
        """`continues` says that the answer's text follows the prompt's directly."""
        if not len(ids):
            raise Fp8KitError("the prompt is empty")
        room = self.max_length - len(ids)
        if room < (params.max_tokens != 0):
            raise Fp8KitError(
                f"the prompt has {len(ids)} tokens, and the context holds {self.max_length}, answer included"
            )
        prompt = self._token_ids(ids, "the prompt")
        self._token_ids(params.logit_bias or (), "logit_bias")
        stop_tokens = {
            *self._token_ids(params.stop_token_ids or (), "stop_token_ids"),
            *(() if params.ignore_eos else self._eos),
        }
        params = with_defaults(params, self._defaults)
        limit = room if params.max_tokens is None else min(params.max_tokens, room)
        text = (self.tokenizer, prompt if continues else [], params.stop_strings, params.skip_special_tokens)
        return [
            Generation(prompt, params, index, TextStream(*text), stop_tokens, limit, self.vocab)
            for index in range(params.n)
        ]

    def _token_ids(self, values: collections.abc.Iterable[int], what: str) -> list[int]:
        try:
            ids = [operator.index(value) for value in values]
        except TypeError:
            raise Fp8KitError(f"{what} must hold whole numbers as token ids") from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab:
            raise Fp8KitError(f"{what} has a token id outside the vocabulary, 0 to {self.vocab - 1}")
        return ids

    def _check_size(self, text: str) -> None:
        """Refuses what cannot fit, for no more than the cost of tokenizing one context."""
        if len(text) <= max(self.max_length // 2, _SLICE):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], special_tokens=False)) - _CUT_TOKENS
            if count > self.max_length:
                raise Fp8KitError(f"the prompt has over {count} tokens, and the context holds {self.max_length}")


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Fp8KitError("a message's content must be a string or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise Fp8KitError(f"content of type {str(part.get('type'))[:40]!r} is not supported: only text parts are")
    return "\n".join(part["text"] for part in content)


def _template(file_or_text: str) -> str:
    if os.path.isfile(file_or_text):
        return read_text(Path(file_or_text))
    if "{" not in file_or_text:
        raise Fp8KitError(f"the chat template {file_or_text!r} is neither a file nor Jinja text")
    return file_or_text
