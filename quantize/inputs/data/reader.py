"""From a file, a dataset or Python's rows to token ids. Samples are cut, never padded."""

import itertools
import json
import operator
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError, some
from fp8_format.models.control import IMAGE_MARKS, image_mark
from fp8_format.models.conversation import reasoning_of
from fp8_format.models.tokenizer import Tokenizer

from .cells import UNREAD, Chat, has_text
from .columns import KNOWN, Row, named_rows
from .parts import IMAGE_TYPES, PIECES, Slot
from .pictures import Picture, read_picture
from .rows import READERS, dataset_rows, file_rows, text_pieces, undecoded, verbatim_pieces
from .vision import Vision, count_images, first_scored, identity

_CHARACTERS_PER_TOKEN = 32  # more than any tokenizer averages: longer text is cut before tokenizing
_PATIENCE = 1000  # bad rows before the first good one: beyond it, the fault is the file's
_CHANCE_OVERLAP = 16  # tokens that two texts may start with and still be unrelated
_TAG_OR_BREAK = re.compile(r"<[^<>]*>|\n")  # where a template may respace an answer


@dataclass
class Reader:
    flag: str  # the one that names the data, without its dashes
    name: str  # a file, a folder or a hub id; or what to call `rows`
    column: str | None = None
    split: str | None = None
    config: str | None = None
    rows: Iterable[Any] | None = None
    verbatim: bool = False  # running text keeps its blank lines and gets no BOS, and may have any suffix
    vision: Vision | None = None  # without it, images are left out
    _skipped: list[str] = field(default_factory=list, init=False)
    _left_out: Counter[str] = field(default_factory=Counter, init=False)  # rows, by what they lost
    _unused: Counter[str] = field(default_factory=Counter, init=False)  # rows, by column

    def __post_init__(self) -> None:
        self.column = self.column and self.column.strip().lower()
        self._path = path = Path(os.path.expanduser(self.name))
        if (self.split or self.config) and (self.rows is not None or path.is_file()):
            kind = "a file" if self.rows is None else "rows from Python"
            raise Fp8KitError(f"--{self.flag}-split and --{self.flag}-config apply to a dataset, not to {kind}")
        local = path.suffix.lower() in (".txt", *READERS) or self.name.startswith((".", "/", "~"))
        if self.rows is None and local and not path.exists():
            raise Fp8KitError(f"the {self.flag} file {self.name} does not exist")

    @property
    def is_running_text(self) -> bool:
        if self.rows is not None or not self._path.exists() or self._path.is_dir():
            return False
        suffix = self._path.suffix.lower()
        return suffix not in READERS if self.verbatim else suffix in (".txt", ".md", ".raw")

    @property
    def notes(self) -> list[str]:
        """On what has been read."""
        notes = [
            f"skipped {len(self._skipped)} of the {self.flag} rows; the first is {row}" for row in self._skipped[:1]
        ]
        notes += [f"left out of {count} of the {self.flag} rows: {what}" for what, count in self._left_out.items()]
        if columns := [f"{name[:40]!r} in {count}" for name, count in self._unused.most_common()]:
            notes.append(f"columns of the {self.flag} rows that were not used: {some(columns, 12)}")
        return notes

    def samples(self, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
        """The first `count`, or as many as there are, of up to `length` tokens beside those of their images."""
        encoded = self._windows(tokenizer, count, length) if self.is_running_text else self._encoded(tokenizer, length)
        if samples := list(itertools.islice(encoded, count)):
            return samples
        raise Fp8KitError(
            f"{self.name}, {self._skipped[0]}" if self._skipped else f"the {self.flag} data {self.name} holds no text"
        )

    def _windows(self, tokenizer: Tokenizer, count: int, length: int) -> Iterator[list[int]]:
        """Running text, cut into windows that each start as a prompt would."""
        if self.column:
            raise Fp8KitError(f"--text-column does not apply to {self.name}, which is plain text")
        opening, pieces = [], verbatim_pieces(self._path)
        if not self.verbatim:
            opening = tokenizer.leading_tokens[: length - 1]
            pieces = text_pieces(self._path)
        room = length - len(opening)
        ids = tokenizer.encode_start(pieces, room * count)
        return (opening + ids[start : start + room] for start in range(0, len(ids), room))

    def _encoded(self, tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
        """A sample for each row that has one. The others are noted, with the reason."""
        known = {self.column} if self.column else KNOWN
        for number, row in enumerate(named_rows(self._rows(known), known, _PATIENCE), 1):
            try:
                yield from filter(None, [self._encode(row, tokenizer, length)])
            except Fp8KitError as error:
                self._skipped.append(f"row {number}: {error}")
                if len(self._skipped) == number == _PATIENCE:
                    return

    def _rows(self, known: set[str]) -> Iterator[Any]:
        if self.rows is not None:
            return iter(undecoded(self.rows))
        if self._path.is_file():
            return file_rows(self._path, known)
        name = str(self._path) if self._path.is_dir() else self.name
        return dataset_rows(name, self.config, self.split, known, f"--{self.flag}-split")

    def _encode(self, given: Any, tokenizer: Tokenizer, length: int) -> list[int]:
        row, most = Row(given, self.column), length * _CHARACTERS_PER_TOKEN
        if not row.content:
            raise Fp8KitError("it holds no text")
        vision = self.vision if row.has_images else None
        lost: list[str] = []
        if vision and vision.takes_images:
            turns, pictures = self._with_marks(row.take_images(), most)
            ids, shown, lost = _encode_chat(turns, row.tools, tokenizer, most, vision, pictures)
            ids = vision.sample(ids, shown, length)
            if count_images([ids]) < len(pictures):
                lost.append("images that come after --max-length tokens of text, or beyond the model's context")
        elif isinstance(row.content, str):
            ids = tokenizer.encode(row.content[:most])[:length]
        elif has_text(row.content):
            turns = [turn | {"content": turn["content"][:most]} for turn in row.content]
            ids, _, lost = _encode_chat(turns, row.tools, tokenizer, most)
            ids = ids[:length]
        else:
            raise Fp8KitError("it holds no text")
        if vision and vision.obstacle:
            lost.append(f"images, which the model cannot be given: {vision.obstacle}")
        self._left_out.update(dict.fromkeys(lost, 1))
        self._unused.update(row.unused)
        return ids

    def _with_marks(self, chat: Chat, most: int) -> tuple[Chat, list[Picture]]:
        """Each content has the marks of its images, which number the pictures."""
        pictures: list[Picture] = []

        def written(piece: str | Slot) -> str:
            if isinstance(piece, str):
                return piece[:most]
            try:
                pictures.append(read_picture(piece.image, self._folder))
            except Fp8KitError as error:
                raise Fp8KitError(f"image {len(pictures) + 1} {error}") from None
            return image_mark(len(pictures) - 1)

        turns = []
        for turn in chat:
            content = "".join(map(written, turn.get(PIECES, [turn["content"]])))
            unread = [kind for kind in turn.get(UNREAD, ()) if kind not in IMAGE_TYPES]
            turns.append(turn | {"content": content, UNREAD: unread})
        return turns, pictures

    @property
    def _folder(self) -> Path | None:
        """Where the paths of images start. A dataset from the hub has none."""
        if self.rows is not None:
            return Path()
        if self._path.is_dir():
            return self._path
        return self._path.parent if self._path.exists() else None


def _encode_chat(
    chat: Chat,
    tools: list[Any],
    tokenizer: Tokenizer,
    most: int,
    vision: Vision | None = None,
    pictures: Sequence[Picture] = (),
) -> tuple[list[int], list[Picture], list[str]]:
    """The ids, the pictures in the order that they are shown, and what was lost."""
    turns = [{key: value for key, value in turn.items() if key not in (UNREAD, PIECES)} for turn in chat]
    turns = [turn | {"reasoning": turn["reasoning"][:most]} if "reasoning" in turn else turn for turn in turns]
    lost = [f"content of type {kind[:40]!r}" for turn in chat for kind in turn[UNREAD]]
    placeholder = vision.processor.placeholder if vision else ""
    texts = [vision.text(picture) for picture in pictures] if vision else []
    if not tokenizer.has_chat_template:
        plain = _as_plain_text(turns, tools)
        plain = IMAGE_MARKS.sub(lambda mark: texts[int(mark[1])], plain) if pictures else plain[:most]
        return tokenizer.encode(plain), [*pictures], lost
    conversations, reply = tokenizer.conversations, turns[-1]["role"] in ("user", "tool")
    variables = {"tools": tools} if tools else {}
    text = conversations.render(turns, reply, variables, conversations.written_form or "{}", placeholder)
    lost += _dropped(turns, text)
    if tools and not conversations.shows_tools:
        lost.append("tools, for which the chat template has no place")
    if pictures:
        text = text.with_images(placeholder, texts)
    return tokenizer.encode(text, special_tokens=False), [pictures[number] for number in text.images], lost


def _dropped(turns: Chat, prompt: str) -> Iterator[str]:
    """Most templates show only the last answer's reasoning, and some cut it out of an earlier answer's text."""

    def shown(text: str) -> bool:
        return all(piece.strip() in prompt for piece in _TAG_OR_BREAK.split(text))

    for turn in turns:
        if not shown(reasoning_of(turn)):
            yield "reasoning that the chat template drops"
        if turn["role"] == "assistant" and not all(map(shown, IMAGE_MARKS.split(turn["content"])[::2])):
            yield "text that the chat template cuts from an answer"


def _as_plain_text(turns: Chat, tools: list[Any]) -> str:
    parts = [json.dumps(tool, ensure_ascii=False) for tool in tools]
    for turn in turns:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
        parts.append("\n".join(filter(None, [reasoning_of(turn), turn["content"], *calls])))
    return "\n\n".join(parts)


def unseen_parts(windows: list[list[int]], seen: Sequence[list[int]] = ()) -> list[tuple[list[int], int]]:
    """Each window that holds something new, and its first position to score.

    A system prompt that all rows share would otherwise outweigh the rest, and hide the uncertainty.
    """
    parts, before = [], [*map(identity, seen)]
    for window in windows:
        own = identity(window)
        shared = max((_shared_start(own, other) for other in before), default=0)
        if len(window) > max(shared, first_scored(window) + 1):
            parts.append((window, max(shared - 1 if shared > _CHANCE_OVERLAP else 0, first_scored(window))))
            before.append(own)
    return parts


def _shared_start(one: list[int | str], other: list[int | str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
