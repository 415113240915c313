"""A model's tokenizer and chat template, applied alike in calibration and in serving."""

import inspect
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..errors import Fp8KitError, first_line
from ..files.source import PROCESSOR_FILES, VOCABULARIES, Source, template_in
from ..files.text_files import read_json_object
from .chat import ChatTemplate
from .control import ChatText, ControlTokens
from .conversation import Conversations
from .ranks import find_ranks, from_ranks

logger = logging.getLogger(__name__)


def find_vocabulary(source: Source) -> Path | None:
    return next(filter(None, map(source.find, VOCABULARIES)), None)


class Tokenizer:
    def __init__(self, source: Source, chat_template: str | None = None) -> None:
        from tokenizers.decoders import ByteLevel

        self.backend = load_backend(source)
        self.backend.chat_template = chat_template or _choose_template(source, self.backend.chat_template)
        self._chat: ChatTemplate | None = None
        self._no_chat = "this model has no chat template"
        if self.backend.chat_template:
            try:
                self._chat = ChatTemplate(self.backend)
            except Fp8KitError as error:
                self._no_chat = f"this model's chat template is unusable ({error})"
                logger.warning("%s: only plain text can be given to it", self._no_chat)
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
        """One that a message is known to get through."""
        return self._chat is not None

    @cached_property
    def conversations(self) -> Conversations:
        return Conversations(self.render_chat, self._control)

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self.backend, self.control_tokens)

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The added tokens that are special, or that look like markup."""
        added = self.backend.added_tokens_decoder.items()
        return {
            index: token.content
            for index, token in added
            if token.special or re.fullmatch(r"[<\[].+[>\]]", token.content)
        }

    @cached_property
    def leading_tokens(self) -> list[int]:
        """What encoding puts before a text: BOS, or the like, or nothing."""
        ids, (first, *_) = self.encode("a"), self.encode("a", special_tokens=False)
        return ids[: ids.index(first)]

    @cached_property
    def reserved_variables(self) -> set[str]:
        """Names that would steer the rendering, instead of reaching the chat template."""
        from transformers.utils.chat_template_utils import render_jinja_template

        functions = self.backend.apply_chat_template, render_jinja_template, self.render_chat
        return {"self", *(name for function in functions for name in inspect.signature(function).parameters)} - {
            "documents"
        }

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Text that already starts with BOS does not get a second one."""
        try:
            text.encode()
        except UnicodeError:
            raise Fp8KitError("the text is not valid Unicode: it holds a lone surrogate") from None
        ids: list[int]
        if isinstance(text, ChatText) and self._control.is_imitated(text):
            ids = self._control.encode(text)
            if special_tokens:
                ids = self.leading_tokens + ids
        else:
            ids = self.backend.encode(str(text), add_special_tokens=special_tokens, verbose=False)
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

    def render_chat(self, messages: list[dict[str, Any]], reply: bool = True, **variables: Any) -> str:
        """For messages of our own: a client's go through `conversations`. Encode it with no special tokens."""
        if self._chat is None:
            raise Fp8KitError(f"{self._no_chat}: use a completion, or pass --chat-template")
        return self._chat.render(messages, reply, variables)

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        return self._decode(ids, skip_special)


def load_backend(source: Source, quiet: bool = False) -> Any:
    """transformers' tokenizer, with the steps of the model's own files. A second copy should be `quiet`."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.utils import logging as library_logging

    model, folder = source.name, source.folder
    if not find_vocabulary(source) and not find_ranks(folder):
        raise Fp8KitError(f"{model} has no tokenizer: copy tokenizer.json and tokenizer_config.json into it")
    verbosity, file = library_logging.get_verbosity(), folder / "tokenizer.json"
    library_logging.set_verbosity_error()
    try:
        if ranks := find_ranks(folder):  # transformers would split the text by another model's pattern
            return _load_ranks(ranks)
        options = {"config": _bare_config(folder), "trust_remote_code": False, "local_files_only": True}
        backend = AutoTokenizer.from_pretrained(folder, **options)
        # A subclass takes only the vocabulary from the file, and builds the other steps its own way.
        rebuilt = isinstance(backend, PreTrainedTokenizerFast) and type(backend) is not PreTrainedTokenizerFast
        if rebuilt and file.is_file() and _restore_steps(backend.backend_tokenizer, file) and not quiet:
            logger.warning(
                "%s: text is split as tokenizer.json says; AutoTokenizer differs, since %s replaces that file's steps",
                model,
                type(backend).__name__,
            )
    except Exception as error:  # transformers raises many types for a damaged file
        raise Fp8KitError(f"the tokenizer of {model} cannot be loaded: {first_line(error)}") from None
    finally:
        library_logging.set_verbosity(verbosity)
    if len(backend) <= len(backend.added_tokens_decoder):  # a class that finds none of its files starts empty
        raise Fp8KitError(f"the tokenizer of {model} lacks the files of a {type(backend).__name__}: add tokenizer.json")
    return backend


def _load_ranks(path: Path) -> Any:
    from tokenizers.processors import ByteLevel
    from transformers import PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as scratch:
        from_ranks(path).save(str(Path(scratch, "tokenizer.json")))
        for name in ("tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"):
            if path.with_name(name).exists():
                Path(scratch, name).symlink_to(path.with_name(name).absolute())
        backend = PreTrainedTokenizerFast.from_pretrained(scratch, local_files_only=True)
    backend.backend_tokenizer.post_processor = ByteLevel()  # the maker's class adds no token, whatever the settings say
    return backend


def _bare_config(folder: Path) -> Any:
    """All that AutoTokenizer asks of a config if the tokenizer names its class. The real one may need our mending."""
    from transformers import PreTrainedConfig

    files = folder / "tokenizer_config.json", folder / "config.json"
    settings, config = (read_json_object(file) if file.is_file() else {} for file in files)
    if "auto_map" in settings or not settings.get("tokenizer_class") or "model_type" not in config:
        return None
    asked = {key: config[key] for key in ("model_type", "model_name") if key in config}
    return PreTrainedConfig(name_or_path=str(folder), **asked)


def _restore_steps(core: Any, path: Path) -> bool:
    """Whether the file splits text another way. Added and special tokens stay as tokenizer_config.json has them."""
    import tokenizers

    saved = tokenizers.Tokenizer.from_file(str(path))
    bare = saved.normalizer is None and saved.pre_tokenizer is None
    if bare or _splitting(saved) == _splitting(core):
        return False
    core.model, core.normalizer, core.pre_tokenizer = saved.model, saved.normalizer, saved.pre_tokenizer
    core.decoder = core.decoder if saved.decoder is None else saved.decoder
    return True


def _splitting(core: Any) -> list[Any]:
    """All but where spaces go, which the class rightly takes from the settings `legacy` and `add_prefix_space`."""

    def steps(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] == "Sequence":
            members = step["normalizers" if "normalizers" in step else "pretokenizers"]
            return [inner for member in members for inner in steps(member)]
        if step["type"] in ("Prepend", "Metaspace") or step.get("pattern") == {"String": " "}:
            return []
        return [{key: value for key, value in step.items() if key not in ("add_prefix_space", "trim_offsets")}]

    stages = [json.loads(stage.__getstate__()) for stage in (core.normalizer, core.pre_tokenizer) if stage is not None]
    whole_words = getattr(core.model, "ignore_merges", False)
    return [type(core.model), whole_words, *(step for stage in stages for step in steps(stage))]


def _choose_template(source: Source, own: Any) -> Any:
    """`own` is the tokenizer's. transformers prompts a model with several modalities through its processor."""
    files = source.companion_files()
    name = next((name for name in PROCESSOR_FILES if template_in(files.get(name))), None)
    if name is None or (own and "text_config" not in source.config):
        return own
    template = template_in(files[name])
    if isinstance(template, list):
        template = {named.get("name"): named.get("template") for named in template if isinstance(named, dict)}
    if own and own != template:
        logger.warning("%s has two chat templates: the one in %s is used, as its processor would", source.name, name)
    return template
