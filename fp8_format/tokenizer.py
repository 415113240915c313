"""A model's tokenizer and chat template, applied alike in calibration and in serving."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .errors import Fp8KitError, first_line
from .source import Source

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def find_vocabulary(source: Source) -> Path | None:
    return next(filter(None, map(source.find, _VOCABULARIES)), None)


class Tokenizer:
    def __init__(self, source: Source, chat_template: str | None = None) -> None:
        from tokenizers.decoders import ByteLevel
        from transformers import AutoTokenizer
        from transformers.utils import logging

        found = find_vocabulary(source)
        if found is None:
            raise Fp8KitError(f"{source.name} has no tokenizer: copy tokenizer.json and tokenizer_config.json into it")
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            self.backend = AutoTokenizer.from_pretrained(found.parent, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # transformers raises many types for a damaged file
            raise Fp8KitError(f"the tokenizer of {source.name} cannot be loaded: {first_line(error)}") from None
        finally:
            logging.set_verbosity(verbosity)
        if chat_template is not None:
            self.backend.chat_template = chat_template
        # transformers' wrapper costs several times the decoding of a token, which the server does for each.
        core = self.backend.backend_tokenizer if getattr(self.backend, "is_fast", False) else None
        self._decode: Callable[..., str] = (
            core.decode if core else partial(self.backend.decode, clean_up_tokenization_spaces=False)
        )
        # Whether whole characters read the same whatever precedes them.
        self.context_free = core is not None and isinstance(core.decoder, ByteLevel)
        self.encode("")  # the first call resets truncation and padding, which threads must not race to do

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Text that already starts with BOS does not get a second one."""
        try:
            text.encode()
        except UnicodeError:
            raise Fp8KitError("the text is not valid Unicode: it holds a lone surrogate") from None
        ids: list[int] = self.backend.encode(text, add_special_tokens=special_tokens, verbose=False)
        return ids[1:] if special_tokens and ids[:2] == [self.backend.bos_token_id] * 2 else ids

    def encode_start(self, pieces: Iterator[str], count: int) -> list[int]:
        """The first `count` tokens of a running text, with no special tokens. It reads little more than it needs."""
        text, ids = "", list[int]()
        while len(ids) < count + 64:  # a margin, so that where reading stops changes no token
            before = len(text)
            for piece in pieces:
                text += piece
                if len(text) > max(2 * before, 4 * count):
                    break
            if len(text) == before:
                break
            ids = self.encode(text, special_tokens=False)
        return ids[:count]

    def encode_chat(self, messages: list[dict[str, Any]], reply: bool = True, **variables: Any) -> list[int]:
        """The template writes every special token, so the tokenizer adds none."""
        if not self.has_chat_template:
            raise Fp8KitError("this model has no chat template: use a completion, or pass --chat-template")
        try:
            text = self.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **variables)
        except Exception as error:  # a template may raise anything
            raise Fp8KitError(f"the chat template refused these messages: {first_line(error)}") from None
        return self.encode(text, special_tokens=False)

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        return self._decode(ids, skip_special)
