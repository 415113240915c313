"""From a request to generations that cannot upset a batch, each with the reader of its answer."""

import hashlib
import json
import operator
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fp8_format.checkpoint.validation import Checkpoint, open_checkpoint
from fp8_format.errors import ContextOverflow, Fp8KitError
from fp8_format.files.text_files import read_json_object, read_text
from fp8_format.models.config import text_config
from fp8_format.models.tokenizer import Tokenizer

from ..engine.core import Engine
from ..engine.generation import Generation
from ..engine.grammar import Constraint, Grammars, Shape
from ..engine.text import TextStream
from ..model.images.encoded import EncodedImage, PlacedImage
from ..parallel.ranks import Ranks
from ..params import SamplingParams, with_defaults
from ..settings import Settings
from .answers import Answer
from .conventions import ChatConventions
from .images.placing import find_runs
from .images.reader import ImageReader, Measured
from .messages import Conversation, Request
from .prompt import PromptEncoder
from .requests import Chat, prepare_chat


class Conventions(NamedTuple):
    """What a model's folder says of its text."""

    tokenizer: Tokenizer
    defaults: dict[str, Any]  # generation_config.json
    eos: set[int]
    chat: ChatConventions
    variables: dict[str, Any]  # for the template, unless a request sets them


def open_model(settings: Settings, ranks: Ranks | None = None, streaming: bool = False) -> "tuple[Frontend, Engine]":
    checkpoint = open_checkpoint(settings.model, settings.revision)
    conventions = read_conventions(checkpoint, settings)  # a fault here should not cost a model load
    engine = Engine(checkpoint, settings, ranks, streaming)
    images = ImageReader(engine, checkpoint.inventory.model_type, conventions.tokenizer.control_tokens, settings)
    return Frontend(conventions, images, engine.vocabulary, engine.max_length, settings.seed), engine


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
    chat = ChatConventions(tokenizer, settings.tool_call_parser, settings.reasoning_parser)
    variables = settings.template_variables()
    if taken := variables.keys() & tokenizer.reserved_variables:
        raise Fp8KitError(f"default_chat_template_kwargs cannot set {min(taken)!r}")
    return Conventions(tokenizer, settings.sampling_defaults(defaults), eos - {None}, chat, variables)


class Frontend:
    """Holds no state of any request, so any thread may use it."""

    def __init__(
        self, conventions: Conventions, images: ImageReader, vocab: int, max_length: int, seed: int | None = None
    ) -> None:
        self.tokenizer, self._defaults, self._eos, self._chat, self._variables = conventions
        self.images = images
        self.vocab = vocab
        self.max_length = max_length
        self.encoder = PromptEncoder(self.tokenizer, max_length)
        self._grammars = Grammars(self.tokenizer, vocab, self._eos)
        self._seeds = None if seed is None else random.Random(seed)

    def prepare(self, request: Request) -> list[Answer]:
        """`n` answers for each prompt, in order."""
        images = self.measure(request)
        prompts = list(self.prompts(request, images))
        encoded = [self.images.encode(image) for image in images]
        return [answer for ids, chat in prompts for answer in self.answers(request, ids, chat, images, encoded)]

    def measure(self, request: Request) -> list[Measured]:
        """Its images, in order. The tower does not run."""
        images: list[Measured] = []
        for image in self.images.accept(request.conversation):
            images.append(self.images.measure(self.images.load(image, scope_of(request.owner))))
            self.check_images_fit(images)
        return images

    def check_images_fit(self, images: Sequence[Measured]) -> None:
        """So that a request's further images need not be decoded."""
        count = sum(len(image.ids) for image in images)
        if count > self.max_length:
            raise ContextOverflow(self.max_length, count, f"the prompt's images have at least {count}")

    def prompts(self, request: Request, images: Sequence[Measured] = ()) -> Iterable[tuple[Sequence[int], Chat | None]]:
        """Each is tokenized only when it is asked for, so that a caller can refuse the rest."""
        params = request.params
        if request.conversation is not None:
            chat = self.render(request.conversation, params.structured_outputs is not None, images)
            ids = self.encoder.encode(chat.text, params, rendered=True)
            if images:  # whatever would refuse it after the tower has run
                self._room(ids, params)
                self._check_uncut(ids, [images[number] for number in chat.text.images], params)
            yield ids, chat
        for prompt in request.prompts:
            yield self.encoder.encode(prompt, params), None

    def render(self, conversation: Conversation, structured: bool = False, images: Sequence[Measured] = ()) -> Chat:
        conversation = replace(conversation, variables={**self._variables, **conversation.variables})
        if not images:
            return prepare_chat(self.tokenizer, self._chat, conversation, structured)
        placeholder = self.images.placeholder
        chat = prepare_chat(self.tokenizer, self._chat, conversation, structured, placeholder)
        return chat._replace(text=chat.text.with_images(placeholder, [image.text for image in images]))

    def answers(
        self,
        request: Request,
        ids: Sequence[int],
        chat: Chat | None,
        images: Sequence[Measured] = (),
        encoded: Sequence[EncodedImage] = (),
    ) -> list[Answer]:
        placed = _placed(ids, chat.text.images, images, encoded) if chat and images else ()
        answers = []
        for generation in self.generations(ids, request.params, chat, scope_of(request.owner), placed):
            reader = chat.reader() if chat else None
            if request.keep_stop_string:
                generation.unspelled = generation.stop_tokens.difference(request.params.stop_token_ids or ())
            answers.append(Answer(generation, reader, request))
        return answers

    def generations(
        self,
        ids: Sequence[int],
        params: SamplingParams,
        chat: Chat | None = None,
        scope: bytes = b"",
        images: tuple[PlacedImage, ...] = (),
    ) -> list[Generation]:
        """Without a `chat`, the answer's text follows the prompt's directly."""
        room = self._room(ids, params)
        prompt = self.token_ids(ids, "the prompt")
        self.token_ids(params.logit_bias or (), "logit_bias")
        stop_tokens = self._stop_tokens(params)
        params = with_defaults(params, self._defaults)
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(63))
        limit = room if params.max_tokens is None else min(params.max_tokens, room)
        shape = chat.shape if chat else Shape()
        structured: Any = params.structured_outputs
        grammar = self._grammars.compile(structured, shape) if structured or shape.forced else None

        generations = []
        for index in range(params.n):
            text = self._text_stream(prompt, params, chat)
            constraint = Constraint(grammar, len(prompt)) if grammar else None
            generation = Generation(
                prompt, params, index, text, stop_tokens, limit, self.vocab, constraint, scope, images
            )
            generations.append(generation)
        return generations

    def token_ids(self, values: Iterable[int], what: str) -> list[int]:
        try:
            ids = [operator.index(value) for value in values]
        except TypeError:
            raise Fp8KitError(f"{what} must hold whole numbers as token ids") from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab:
            raise Fp8KitError(f"{what} has a token id outside the vocabulary, 0 to {self.vocab - 1}")
        return ids

    def _room(self, ids: Sequence[int], params: SamplingParams) -> int:
        """For the answer."""
        if not len(ids):
            raise Fp8KitError("the prompt is empty")
        room = self.max_length - len(ids)
        if room < (params.max_tokens != 0):
            need = f"the prompt has {len(ids)}, which leaves none for the answer"
            raise ContextOverflow(self.max_length, len(ids), need)
        return room

    def _check_uncut(self, ids: Sequence[int], images: list[Measured], params: SamplingParams) -> None:
        """`images` are in the prompt's order."""
        if params.truncate_prompt_tokens and find_runs(ids, (image.ids for image in images)) is None:
            raise Fp8KitError(f"truncate_prompt_tokens would cut {images[0].loaded.name}: raise it, or leave that out")

    def _stop_tokens(self, params: SamplingParams) -> set[int]:
        tokens = set(self.token_ids(params.stop_token_ids or (), "stop_token_ids"))
        if not params.ignore_eos:
            tokens.update(token for token in self._eos if 0 <= token < self.vocab)
        return tokens

    def _text_stream(self, prompt: list[int], params: SamplingParams, chat: Chat | None) -> TextStream:
        if chat is None:
            return TextStream(self.tokenizer, prompt, params.stop_strings, params.skip_special_tokens)
        return TextStream(self.tokenizer, [], params.stop_strings, params.skip_special_tokens, chat.delimiters)


def _placed(
    ids: Sequence[int], order: Sequence[int], images: Sequence[Measured], encoded: Sequence[EncodedImage]
) -> tuple[PlacedImage, ...]:
    starts = find_runs(ids, (encoded[number].ids for number in order))
    if starts is None:
        raise Fp8KitError("the prompt lacks an image's tokens: the model's tokenizer and its processor disagree")
    pairs = zip(starts, order, strict=True)
    return tuple(PlacedImage(start, images[number].loaded.digest, encoded[number]) for start, number in pairs)


def scope_of(owner: tuple[str | None, ...]) -> bytes:
    """Empty for a client with no name."""
    if not any(owner):
        return b""
    return hashlib.sha256(json.dumps([name or None for name in owner]).encode()).digest()


def _template(file_or_text: str) -> str:
    if os.path.isfile(file_or_text):
        return read_text(Path(file_or_text))
    if "{" not in file_or_text:
        raise Fp8KitError(f"the chat template {file_or_text!r} is neither a file nor Jinja text")
    return file_or_text
