"""Answers in a terminal: one to a prompt, or one to each line of a conversation."""

import os
import sys
from pathlib import Path
from typing import TextIO

from fp8_format.errors import Fp8KitError, printable
from fp8_format.models.pictures import decode_picture, file_bytes

from ..engine.core import Engine
from ..params import SamplingParams
from .events import Reasoning, Text
from .frontend import Frontend
from .messages import Conversation, Image, Message, Request


def answer_once(frontend: Frontend, engine: Engine, prompt: str, params: SamplingParams) -> None:
    """As a chat, if the model has a template."""
    request = Request(params=params, prompts=[prompt])
    if frontend.tokenizer.has_chat_template:
        request = Request(params=params, conversation=Conversation(messages=(_said("user", prompt),)))
    _print_answer(frontend, engine, request)


def converse(frontend: Frontend, engine: Engine, system_prompt: str | None, params: SamplingParams) -> None:
    start: tuple[Message, ...] = (_said("system", system_prompt),) if system_prompt else ()
    frontend.render(Conversation(messages=(*start, _said("user", "Hello"))))  # raises if it cannot chat
    messages = start
    images: list[Image] = []  # for the next message
    while line := _read_line():
        command, _, argument = line.strip().partition(" ")
        if line.strip() == "/clear":
            messages, images = start, []
        elif command == "/image":
            try:
                images.append(_read_image(frontend, argument.strip()))
            except Fp8KitError as error:
                print(f"error: {error}", file=sys.stderr)
        elif line.strip():
            asked = (*messages, Message("user", (*images, Text(line.strip()))))
            images = []
            try:
                text = _print_answer(
                    frontend, engine, Request(params=params, conversation=Conversation(messages=asked))
                )
            except Fp8KitError as error:
                print(f"error: {printable(str(error))}; /clear starts again", file=sys.stderr)
            else:
                messages = (*asked, _said("assistant", text))


def _said(role: str, text: str) -> Message:
    return Message(role, (Text(text),))


def _read_image(frontend: Frontend, typed: str) -> Image:
    """At once, so that a fault shows at once and a later change to the file does not rewrite the conversation."""
    frontend.images.require()
    if not typed:
        raise Fp8KitError("give a file, as in /image photo.jpg")
    path = Path(os.path.expanduser(typed))
    if not os.path.exists(path):  # a terminal quotes a file that is dropped on it
        path = Path(os.path.expanduser(typed.strip("'\"").replace("\\ ", " ")))
    try:
        content = file_bytes(path)
        decode_picture(content)
    except Fp8KitError as error:
        raise Fp8KitError(f"the image at {path} {error}") from None
    return Image(content, str(path))


def _read_line() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()


def _print_answer(frontend: Frontend, engine: Engine, request: Request) -> str:
    """Reasoning goes to stderr. Returns the rest."""
    (answer,) = frontend.prepare(request)
    engine.add(answer.generation)
    texts = []
    while engine.busy:
        for update in engine.step():
            if update.error:
                raise Fp8KitError(update.error)
            for event in answer.read([update]):
                if isinstance(event, Reasoning):
                    _write(event.text, sys.stderr)
                elif isinstance(event, Text):
                    _write(event.text, sys.stdout)
                    texts.append(event.text)
    print(flush=True)
    return "".join(texts)


def _write(text: str, file: TextIO) -> None:
    shown = (character if character in "\n\t" else printable(character) for character in text)
    print("".join(shown), end="", file=file, flush=True)
