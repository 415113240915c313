"""Which columns of a row make its text or its conversation."""

import contextlib
import itertools
from collections.abc import Iterator
from numbers import Number
from typing import Any

from fp8_format.errors import Fp8KitError, some
from fp8_format.models.conversation import REASONING_FIELDS

from .calls import read_tools
from .cells import Chat, is_chat, is_empty, python_or_json, read_cell, restored, text_of
from .parts import is_image_part, slots, with_images

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "article", "document", "sentence")
_PROMPTS = ("prompt", "instruction", "question", "input")
_CHOSEN = ("chosen", "chosen_response")  # the better answer of a preference pair
_RESPONSES = ("response", "completion", "output", "answer", *_CHOSEN)
_SYSTEMS = ("system", "system_prompt", "system_message")
_HISTORIES = ("history", "chat_history")
_IMAGES = ("images", "image", "image_path")
KNOWN = {*_CHATS, *_TEXTS, *_PROMPTS, *_RESPONSES}
BESIDE = {"context", "tools", *_SYSTEMS, *_HISTORIES, *REASONING_FIELDS}  # add to a conversation, but make none


def named_rows(rows: Iterator[Any], known: set[str], patience: int) -> Iterator[Any]:
    """Lower-cases the keys. Among rows with a known column, one without any has merely left out an empty cell."""
    rows, ahead = itertools.tee(map(_named, rows))
    recognised = any(isinstance(row, dict) and known & {*row} for row in itertools.islice(ahead, patience))
    del ahead  # or it would keep every row
    for row in rows:
        yield {} if recognised and isinstance(row, dict) and known.isdisjoint(row) else row


def _named(row: Any) -> Any:
    """Cells without names are numbered, as pandas does. A list of messages is one cell."""
    if isinstance(row, list) and not all(isinstance(item, dict) for item in row):
        row = dict(enumerate(row))
    return {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else row


class Row:
    """Gives `content`, which is text or a conversation and may be empty, and a conversation's `tools`."""

    def __init__(self, row: Any, column: str | None) -> None:
        if isinstance(row, Fp8KitError):
            raise row
        cells = row if isinstance(row, dict) else {}
        self._left = {key: value for key, value in cells.items() if not is_empty(value)}  # not used so far
        self.tools: list[dict[str, Any]] = []
        self.content = self._main(row, column) if row is cells else read_cell(row, chat=isinstance(row, list))
        if self.content and isinstance(self.content, list):
            self.content = self._with_system(self._with_history(self._with_reasoning(self.content)))
            self.tools = read_tools(python_or_json(self._left.pop("tools", None)) or [])

    @property
    def has_images(self) -> bool:
        return bool(self._first(_IMAGES) or (isinstance(self.content, list) and slots(self.content)))

    def take_images(self) -> Chat:
        """The conversation, with a column's images in their places. Plain text becomes a user's message."""
        turns = self.content if isinstance(self.content, list) else [{"role": "user", "content": self.content}]
        given = slots(turns)
        if given and all(slot.image is not None for slot in given):
            return turns
        cell = self._left.pop(self._first(_IMAGES), [])
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            cell = python_or_json(cell, "the list of images")
        return with_images(turns, [*cell] if isinstance(cell, list | tuple) else [cell])

    @property
    def unused(self) -> list[str]:
        """The columns that hold more than a number, and are no part of the sample."""
        return [key for key, value in self._left.items() if key and not _is_scalar(value)]

    def _main(self, row: dict[str, Any], column: str | None) -> str | Chat:
        left = self._left
        if column in row or not left:
            return read_cell(restored(left.pop(column or "", None), column in _CHATS), chat=column in _CHATS)
        columns = some([name[:40] for name in row], 20)
        if column:
            raise Fp8KitError(f"there is no column {column!r}; the columns are {columns}")
        if key := self._first(_CHATS):
            turns = _chat(restored(left.pop(key), chat=True))
            return self._answered(turns) if turns and turns[-1]["role"] != "assistant" else turns
        if "text" in left:
            return read_cell(left.pop("text"))
        texts = [key for key in _TEXTS if key in row]
        prompts = {key: restored(left[key]) for key in _PROMPTS if key in left}
        if prompts and (self._response() or not texts or any(map(is_chat, prompts.values()))):
            for key in prompts:
                del left[key]
            plain = [part for part in (*prompts.values(), left.pop("context", None)) if not is_chat(part)]
            turns = [turn for part in prompts.values() if is_chat(part) for turn in part]
            question = "\n\n".join(filter(None, map(text_of, plain)))
            images = [part for parts in plain if isinstance(parts, list) for part in parts if is_image_part(part)]
            if question or images:
                turns.append({"role": "user", "content": [*images, question]})
            return self._answered(_chat(turns))
        if not texts and (key := self._response()) in _CHOSEN:  # the prompt is a part of it
            return read_cell(restored(left.pop(key)))
        if not texts and any(key in row for key in (*_CHATS, *_PROMPTS)):
            return ""
        # A lone column needs no known name, unless that name is a whole header that was not split.
        lone = [key for key in row if len(row) == 1 and isinstance(row[key], str) and not {*key} & {*";\t|"}]
        candidates = texts or lone
        if all(map(str.isdecimal, row)):  # without names, the text is the one cell that is not a number
            candidates = [key for key in row if not isinstance(row[key], Number)]
        if len(candidates) != 1 and "text" not in row:
            raise Fp8KitError(f"it is not clear which column holds the text: give --text-column one of {columns}")
        return read_cell(left.pop(candidates[0], None))

    def _first(self, keys: tuple[str, ...]) -> str:
        return next((key for key in keys if key in self._left), "")

    def _response(self) -> str:
        """A number under `chosen` only says which answer won."""
        return self._first(
            tuple(key for key in _RESPONSES if key not in _CHOSEN or not _is_scalar(self._left.get(key)))
        )

    def _answered(self, prompt: Chat) -> Chat:
        """The answer may be text, one message, those that follow the prompt, or the whole conversation again."""
        if not (key := self._response()):
            return prompt
        value = restored(self._left.pop(key))
        answer = _chat(
            value if is_chat(value) or isinstance(value, dict) else [{"role": "assistant", "content": value}]
        )
        asked = {turn["content"] for turn in prompt if turn["role"] == "user"}
        opening = (
            [turn for turn in answer if turn["role"] == "user"] if answer and answer[0]["role"] != "assistant" else []
        )
        if asked.isdisjoint(turn["content"] for turn in opening):
            return prompt + answer
        return answer if answer[0]["role"] == "system" else _system_turns(prompt) + answer

    def _with_reasoning(self, turns: Chat) -> Chat:
        key, last = self._first(REASONING_FIELDS), turns[-1]
        if not key or last["role"] != "assistant" or "reasoning" in last:
            return turns
        if not isinstance(self._left[key], str) or _is_scalar(self._left[key]):  # a switch, or a score
            return turns
        return [*turns[:-1], last | {"reasoning": text_of(self._left.pop(key))}]

    def _with_history(self, turns: Chat) -> Chat:
        """Messages, or pairs of a question and its answer. Anything else under that name is no history of a chat."""
        key = self._first(_HISTORIES)
        history = self._left.get(key)
        if isinstance(history, str) and history.lstrip().startswith("["):
            history = python_or_json(history, "the history")
        if not isinstance(history, list | tuple):
            return turns
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            roles = itertools.cycle(("user", "assistant"))
            history = [{"role": next(roles), "content": said} for pair in history for said in pair]
        elif not is_chat(history):
            return turns
        del self._left[key]
        system = _system_turns(turns)
        return system + _chat(history) + turns[len(system) :]

    def _with_system(self, turns: Chat) -> Chat:
        """A conversation's own system message wins."""
        if not (key := self._first(_SYSTEMS)) or isinstance(self._left[key], dict) or is_chat(self._left[key]):
            return turns
        system = _chat([{"role": "system", "content": self._left[key]}])
        if turns[0]["role"] != "system":
            turns = system + turns
        if system and turns[0]["content"] == system[0]["content"]:
            del self._left[key]
        return turns


def _chat(value: Any) -> Chat:
    turns = read_cell(value, chat=True)
    return turns if isinstance(turns, list) else []


def _system_turns(turns: Chat) -> Chat:
    return [*itertools.takewhile(lambda turn: turn["role"] == "system", turns)]


def _is_scalar(value: Any) -> bool:
    """A number or a truth value, also as a table spells it."""
    if not isinstance(value, str):
        return isinstance(value, Number)
    with contextlib.suppress(ValueError):
        float(value)
        return True
    return value.strip().lower() in ("true", "false")
