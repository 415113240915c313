"""From a prompt and its settings to generations that cannot upset a batch."""

import collections.abc
import operator
import os
import random
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import ContextOverflow, Fp8KitError
from fp8_format.files.text_files import read_json_object, read_text
from fp8_format.models.architecture import text_config
from fp8_format.models.tokenizer import Tokenizer

from ..chat.conventions import ChatConventions
from ..chat.reader import Reader, Reading
from ..chat.requests import Chat, ChatOptions, prepare_chat
from ..params import SamplingParams, with_defaults
from ..settings import Settings
from .generation import Generation
from .grammar import Constraint, Grammars, Shape
from .text import TextStream

_SLICE = 1 << 14  # characters
_CUT_TOKENS = 32  # more than cutting a text in two can add
_LONGEST_TOKEN = 128  # characters, for cutting a text of which only the last tokens are wanted

Prompt = str | collections.abc.Sequence[int]


class Conventions(NamedTuple):
    """What a model's folder says of its text."""

    tokenizer: Tokenizer
    defaults: dict[str, Any]  # generation_config.json
    eos: set[int]
    chat: ChatConventions


def read_conventions(checkpoint: Checkpoint, settings: Settings) -> Conventions:
    tokenizer = Tokenizer(checkpoint.source, settings.chat_template and _template(settings.chat_template))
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
    return Conventions(
        tokenizer,
        defaults,
        eos - {None},
        ChatConventions(tokenizer, settings.tool_call_parser, settings.reasoning_parser),
    )


class Prompts:
    """Holds no state of any request, so any thread may use it."""

    def __init__(self, conventions: Conventions, vocab: int, max_length: int, seed: int | None = None) -> None:
        self.tokenizer, self._defaults, self._eos, self._chat = conventions
        self.vocab, self.max_length = vocab, max_length
        self._grammars = Grammars(self.tokenizer, vocab, self._eos)
        self._seeds = None if seed is None else random.Random(seed)

    def complete(self, prompt: Prompt, params: SamplingParams) -> list[Generation]:
        return self.generations(self.encode(prompt, params), params)

    def chat(
        self, messages: list[dict[str, Any]], params: SamplingParams, options: ChatOptions | None = None
    ) -> list[Generation]:
        chat = self.render(messages, options or ChatOptions(), params.structured_outputs is not None)
        return self.generations(self.encode(chat.text, params, special_tokens=False), params, chat)

    def render(self, messages: list[dict[str, Any]], options: ChatOptions, structured: bool = False) -> Chat:
        return prepare_chat(self.tokenizer, self._chat, messages, options, structured)

    def encode(
        self, prompt: Prompt, params: SamplingParams | None = None, special_tokens: bool = True
    ) -> collections.abc.Sequence[int]:
        keep = params.truncate_prompt_tokens if params else None
        if params and keep and not 0 < keep < self.max_length:
            keep = max(self.max_length - (params.max_tokens or 1), 1)
        if isinstance(prompt, str):
            if keep is None:
                self._check_size(prompt)
            prompt = self.tokenizer.encode(
                prompt[-(keep + _CUT_TOKENS) * _LONGEST_TOKEN :] if keep else prompt, special_tokens
            )
        return prompt[-keep:] if keep else prompt

    def generations(
        self, ids: collections.abc.Sequence[int], params: SamplingParams, chat: Chat | None = None
    ) -> list[Generation]:
        """Without a `chat`, the answer's text follows the prompt's directly."""
        if not len(ids):
            raise Fp8KitError("the prompt is empty")
        room = self.max_length - len(ids)
        if room < (params.max_tokens != 0):
            raise ContextOverflow(self.max_length, f"the prompt has {len(ids)}, which leaves none for the answer")
        prompt = self.token_ids(ids, "the prompt")
        self.token_ids(params.logit_bias or (), "logit_bias")
        stop_tokens = {
            *self.token_ids(params.stop_token_ids or (), "stop_token_ids"),
            *(() if params.ignore_eos else (token for token in self._eos if 0 <= token < self.vocab)),
        }
        params = with_defaults(params, self._defaults)
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(63))
        limit = room if params.max_tokens is None else min(params.max_tokens, room)
        shape, reading = chat[1:] if chat else (Shape(), None)
        structured: Any = params.structured_outputs
        grammar = self._grammars.compile(structured, shape) if structured or shape.forced else None
        text = (
            self.tokenizer,
            [] if chat else prompt,
            params.stop_strings,
            params.skip_special_tokens,
            self._delimiters(reading),
        )
        return [
            Generation(
                *(prompt, params, index, TextStream(*text), stop_tokens, limit, self.vocab),
                Constraint(grammar, len(prompt)) if grammar else None,
                reading and Reader(reading),
            )
            for index in range(params.n)
        ]

    def _delimiters(self, reading: Reading | None) -> dict[int, str]:
        if reading is None:
            return {}
        patterns = str(reading.template["fields"]).replace("\\", "")
        return {token: text for token, text in self.tokenizer.control_tokens.items() if text in patterns}

    def token_ids(self, values: collections.abc.Iterable[int], what: str) -> list[int]:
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
                raise ContextOverflow(self.max_length, f"the prompt has over {count}")


def _template(file_or_text: str) -> str:
    if os.path.isfile(file_or_text):
        return read_text(Path(file_or_text))
    if "{" not in file_or_text:
        raise Fp8KitError(f"the chat template {file_or_text!r} is neither a file nor Jinja text")
    return file_or_text
