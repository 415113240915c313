"""From a file, a dataset or Python's rows to token ids. Samples are cut, never padded."""

import itertools
import json
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Fp8KitError
from ..models.tokenizer import Tokenizer
from .calls import render, with_written_calls
from .columns import KNOWN, content, named_rows, tools_of
from .rows import READERS, dataset_rows, file_rows, text_pieces

_CHARACTERS_PER_TOKEN = 32  # more than any tokenizer averages: longer text is cut before tokenizing
_PATIENCE = 1000  # bad rows before the first good one: beyond it, the fault is the file's
_CHANCE_OVERLAP = 16  # tokens that two texts may start with and still be unrelated


@dataclass
class Reader:
    flag: str  # the one that names the data, without its dashes
    name: str  # a file, a folder or a hub id; or what to call `rows`
    column: str | None = None
    split: str | None = None
    config: str | None = None
    rows: Iterable[Any] | None = None
    _skipped: list[str] = field(default_factory=list, init=False)
    _tools_unseen: bool = field(default=False, init=False)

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
        return self.rows is None and self._path.is_file() and self._path.suffix.lower() in (".txt", ".md", ".raw")

    @property
    def notes(self) -> list[str]:
        """On what has been read."""
        notes = [
            f"skipped {len(self._skipped)} of the {self.flag} rows; the first is {row}" for row in self._skipped[:1]
        ]
        return notes + [f"the chat template has no place for the tools of the {self.flag} rows"] * self._tools_unseen

    def samples(self, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
        """The first `count`, or as many as there are, of up to `length` tokens."""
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
        bos = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.backend.bos_token_id]
        room = length - len(bos)
        ids = tokenizer.encode_start(text_pieces(self._path), room * count)
        return (bos + ids[start : start + room] for start in range(0, len(ids), room))

    def _encoded(self, tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
        """A sample for each row that has one. The others are noted, with the reason."""
        known = {self.column} if self.column else KNOWN
        for number, row in enumerate(named_rows(self._rows(known), known, _PATIENCE), 1):
            try:
                yield from filter(None, [self._encode(row, tokenizer, length * _CHARACTERS_PER_TOKEN)[:length]])
            except Fp8KitError as error:
                self._skipped.append(f"row {number}: {error}")
                if len(self._skipped) == number == _PATIENCE:
                    return

    def _rows(self, known: set[str]) -> Iterator[Any]:
        if self.rows is not None:
            return iter(self.rows)
        if self._path.is_file():
            return file_rows(self._path, known)
        name = str(self._path) if self._path.is_dir() else self.name
        return dataset_rows(name, self.config, self.split, known, f"--{self.flag}-split")

    def _encode(self, row: Any, tokenizer: Tokenizer, most: int) -> list[int]:
        found = content(row, self.column)
        if not found:
            raise Fp8KitError("it holds no text")
        if isinstance(found, str):
            return tokenizer.encode(found[:most])
        turns, tools = [turn | {"content": turn["content"][:most]} for turn in found], tools_of(row)
        if not tokenizer.has_chat_template:
            parts = [json.dumps(tool, ensure_ascii=False) for tool in tools]
            parts += [with_written_calls(turn)["content"] for turn in turns]
            return tokenizer.encode("\n\n".join(parts)[:most])
        text = render(tokenizer, turns, tools)
        self._tools_unseen |= bool(tools) and "tools" not in str(tokenizer.backend.chat_template)
        return tokenizer.encode(text, special_tokens=False)


def unseen_parts(windows: list[list[int]], seen: Sequence[list[int]] = ()) -> list[tuple[list[int], int]]:
    """Each window that holds something new, and its first position to score.

    A system prompt that all rows share would otherwise outweigh the rest, and hide the uncertainty.
    """
    parts, before = [], [*seen]
    for window in windows:
        shared = max((sum(itertools.takewhile(bool, map(operator.eq, window, each))) for each in before), default=0)
        if len(window) > max(shared, 1):
            parts.append((window, shared - 1 if shared > _CHANCE_OVERLAP else 0))
            before.append(window)
    return parts
