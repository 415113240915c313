"""Keeps what a client wrote as text: only a chat template writes control tokens.

Before rendering, a mark is put into each spelling of a control token in the client's strings. The mark is all digits,
so that no filter changes it. Whatever is still spelled whole after rendering is the template's own.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

# Only its first digit is a 9, so digits beside it cannot shift where it is found.
_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(17))
# Stands for an image in a message's content, until the template is given parts. It ends with the image's number.
_IMAGE = "\0" + secrets.token_hex(12)
IMAGE_MARKS = re.compile(rf"{_IMAGE}(\d+)\0")
# Gemma has tokens for these, and was trained on them as text.
_HTML = re.compile(
    r"</?(a|b|i|u|s|em|strong|su[bp]|code|h[1-6]|blockquote|table|caption|t(head|body|foot|[rhd])"
    r"|html|body|img|span|ul|li|div|iframe|footer)>"
)
_DELETED = re.compile(r"""replace\(\s*['"](.)[^'"]*['"]\s*,\s*['"]{2}\s*\)""")  # its first character
_THOUGHTS = {"<think>": "</think>", "<seed:think>": "</seed:think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}


class ChatText(str):
    """A rendered prompt, which remembers what in it is only text. `Tokenizer.encode` heeds that."""

    marked: str
    images: tuple[int, ...]  # their numbers, in the prompt's order

    def __new__(cls, marked: str, images: Iterable[int] = ()) -> "ChatText":
        text = super().__new__(cls, marked.replace(_MARK, ""))
        text.marked, text.images = marked, tuple(images)
        return text

    def with_images(self, placeholder: str, texts: Sequence[str]) -> "ChatText":
        """Each placeholder that the template wrote gives way to its image's text. `texts` are by number."""
        first, *rest = self.marked.split(placeholder)
        pieces = [texts[number] + after for number, after in zip(self.images, rest, strict=True)]
        return ChatText(first + "".join(pieces), self.images)


def image_mark(number: int) -> str:
    """Put it in a message's content where the image stands. No client can spell it."""
    return f"{_IMAGE}{number}\0"


def map_texts(change: Callable[[str], str], content: str) -> str:
    """Changes the texts between a content's images, or the whole of one that has none."""
    pieces = IMAGE_MARKS.split(content)
    pieces[::2] = [change(text) if text else "" for text in pieces[::2]]
    pieces[1::2] = [image_mark(int(number)) for number in pieces[1::2]]
    return "".join(pieces)


def last_characters(text: str, count: int) -> str:
    """A plain slice would forget the marks."""
    return ChatText(text.marked[-count:]) if isinstance(text, ChatText) else text[-count:]


class ControlTokens:
    def __init__(self, backend: Any, spellings: Mapping[int, str]) -> None:
        """`backend` is a transformers tokenizer, and `spellings` are its control tokens by id."""
        self._backend = backend
        self._added = backend.added_tokens_decoder
        template = str(backend.chat_template)
        self._ids = {
            text: token
            for token, text in spellings.items()
            if text.strip() and (self._added[token].special or text in template or not _HTML.fullmatch(text))
        }
        self._whole = re.compile(f"{_any_of(self._ids)}(?!{_MARK})")
        # A filter may change the case. What follows a string, or a part that the template deletes, may finish a token.
        lowered = {text.lower() for text in self._ids}
        deleted = "".join(_DELETED.findall(template))
        cut = rf"(?=\s*\Z|[{re.escape(deleted)}\s])" if deleted else r"(?=\s*\Z)"
        self._begun = re.compile(_any_of(lowered, cut), re.IGNORECASE)
        # A template may also begin a token for a string to finish, or put brackets around it, as around a schema's key.
        self._ends = {text[start:] for text in lowered if not text[-1].isalnum() for start in range(1, len(text))}
        self._insides = {text[1:-1] for text in lowered} - {"", *re.findall(r"['\".](\w+)", template)}
        closers = re.escape("".join({end[-1] for end in self._ends}) or ">")
        self._head = re.compile(f"[^{closers}]{{0,{max(map(len, lowered), default=0)}}}[{closers}]")

    def as_text(self, value: Any) -> Any:
        """Marks every string in it, keys too."""
        if isinstance(value, str):
            return self._marked(value)
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(item) for item in value]
        return value

    def as_answer(self, text: str, may_think: bool, continued: bool) -> str:
        """An assistant's text keeps the markers of a thought that it starts with, which templates look for.

        One that is `continued` is in the model's own voice: it also keeps the tokens that are not special.
        """
        marked = self._marked(text)
        if continued:
            for spelling in set(self._whole.findall(text)):
                if not self._added[self._ids[spelling]].special:
                    marked = marked.replace(_with_mark(spelling), spelling)
        if not may_think:
            return marked
        for opening, closing in _THOUGHTS.items():
            opens = text.lstrip().startswith(opening)
            if opens:
                marked = marked.replace(_with_mark(opening), opening, 1)
            before, found, after = text.partition(closing)
            # Where the prompt opened the thought, only its end is in the answer.
            if found and (opens or not before or before.endswith("\n") or after.startswith("\n")):
                return marked.replace(_with_mark(closing), closing, 1)
        return marked

    def is_imitated(self, text: ChatText) -> bool:
        """Whether a client's text in it spells a control token."""
        return len(text.marked) > len(text) and self._whole.findall(text) != self._whole.findall(text.marked)

    def encode(self, text: ChatText) -> list[int]:
        if not getattr(self._backend, "is_fast", False):
            pieces = text.marked.split(_MARK)
            return [token for piece in pieces for token in self._backend.encode(piece, add_special_tokens=False)]
        twin, secret, real_ids = self._twin
        renamed = self._whole.sub(lambda found: f"{secret}{self._ids[found[0]]};", text.marked).replace(_MARK, "")
        control = set(self._ids.values()) - {self._backend.unk_token_id}
        ids = []
        for token in twin.encode(renamed, add_special_tokens=False).ids:
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in control:  # the vocabulary proper has it too, and built it from the letters
                ids += [piece.id for letter in self._added[token].content for piece in twin.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    def _marked(self, text: str) -> str:
        marked = self._begun.sub(lambda found: _with_mark(found[0]), text)
        body = text.lstrip()
        head = self._head.match(body)
        if (head and head[0].lower() in self._ends) or body.rstrip().lower() in self._insides:
            start = len(text) - len(body)
            if not marked.startswith(_MARK, start + 1):
                return marked[:start] + _with_mark(marked[start:])
        return marked

    @cached_property
    def _twin(self) -> tuple[Any, str, dict[int | None, int]]:
        """The same vocabulary and steps, but with control tokens under secret names. Also its ids for added tokens."""
        from tokenizers import AddedToken, Tokenizer

        core, secret = self._backend.backend_tokenizer, secrets.token_hex(12)
        twin = Tokenizer(core.model)  # shared, not copied
        twin.normalizer, twin.pre_tokenizer = core.normalizer, core.pre_tokenizer
        added = dict(self._added)
        for token in self._ids.values():
            real = added[token]
            added[token] = AddedToken(f"{secret}{token};", lstrip=real.lstrip, rstrip=real.rstrip, normalized=False)
        twin.add_tokens(list(added.values()))
        return twin, secret, {twin.token_to_id(entry.content): token for token, entry in added.items()}


def _with_mark(text: str) -> str:
    return text[0] + _MARK + text[1:]


def _any_of(words: Iterable[str], cut: str = "") -> str:
    """A regex for the longest of the words, or for the start of one where the lookahead `cut` holds.

    It is a tree of shared prefixes, so that thousands of reserved tokens cost no more than a few.
    """

    def tree(rests: list[str], begun: bool) -> str:
        branches = [
            re.escape(letter) + tree([rest[1:] for rest in group], begun or not letter.isalnum())
            for letter, group in itertools.groupby(filter(None, rests), key=lambda rest: rest[0])
        ]
        if "" in rests:
            branches.append("")
        elif cut and begun:  # letters alone are no sign of one
            branches.append(cut)
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"

    return tree(sorted(words), False)
