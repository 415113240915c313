"""Which column of a row holds the text or the conversation."""

import ast
import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from numbers import Number
from typing import Any

from ..errors import Fp8KitError, some
from .calls import read_calls, read_tools

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "article", "document", "sentence")
_PROMPTS = ("prompt", "instruction", "question", "input")
_RESPONSES = ("response", "completion", "output", "answer")
KNOWN = {*_CHATS, *_TEXTS, *_PROMPTS, *_RESPONSES}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}

Chat = list[dict[str, Any]]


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


def content(row: Any, column: str | None) -> str | Chat:
    """A row's text or conversation; empty if it has none."""
    if isinstance(row, Fp8KitError):
        raise row
    if not isinstance(row, dict):
        return _cell(row, chat=isinstance(row, list))
    filled = {key: value for key, value in row.items() if not _empty(value)}
    if column in row or not filled:
        value = filled.get(column or "")
        return _cell(_restored(value, column in _CHATS), chat=column in _CHATS)
    columns = some([name[:40] for name in row], 20)
    if column:
        raise Fp8KitError(f"there is no column {column!r}; the columns are {columns}")
    if chat := next((key for key in _CHATS if key in filled), None):
        return _cell(_restored(filled[chat], chat=True), chat=True)
    texts = [key for key in _TEXTS if key in row]
    if "text" in filled:
        return _cell(filled["text"])
    prompts, responses = ([_restored(filled[key]) for key in keys if key in filled] for keys in (_PROMPTS, _RESPONSES))
    if prompts and (responses or not texts or any(map(_is_chat, prompts))):
        plain = [part for part in (*prompts, filled.get("context")) if not _is_chat(part)]
        turns = [turn for part in prompts if _is_chat(part) for turn in part]
        if question := "\n\n".join(filter(None, map(_text, plain))):
            turns.append({"role": "user", "content": question})
        for response in responses[:1]:
            turns += response if _is_chat(response) else [{"role": "assistant", "content": response}]
        return _cell(turns, chat=True)
    if not texts and any(key in row for key in (*_CHATS, *_PROMPTS)):
        return ""
    # A lone column needs no known name, unless that name is a whole header that was not split.
    candidates = texts or [key for key in row if len(row) == 1 and isinstance(row[key], str) and not {*key} & {*";\t|"}]
    if all(map(str.isdecimal, row)):  # without names, the text is the one cell that is not a number
        candidates = [key for key in row if not isinstance(row[key], Number)]
    if len(candidates) != 1 and "text" not in row:
        raise Fp8KitError(f"it is not clear which column holds the text: give --text-column one of {columns}")
    return _cell(filled.get(candidates[0]))


def tools_of(row: Any) -> list[dict[str, Any]]:
    tools = row.get("tools") if isinstance(row, dict) else None
    return [] if _empty(tools) else read_tools(_python_or_json(tools) or [])


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(part, dict) and "type" not in part for part in value)


def _restored(value: Any, chat: bool = False) -> Any:
    """A table holds a conversation as JSON, as Python prints it, or as NumPy does, without commas."""
    if not isinstance(value, str) or not (chat or _CHAT_AS_TEXT.match(value)):
        return value
    return _python_or_json(value, "the conversation")


def _python_or_json(value: Any, what: str = "the list of tools") -> Any:
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    try:
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ",", value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise Fp8KitError(f"{what} is neither JSON nor a Python list") from None


def _cell(value: Any, chat: bool = False) -> str | Chat:
    if not chat and not isinstance(value, list):
        return _text(value)
    if not value:
        return ""
    if not chat and not any(isinstance(item, dict) for item in value):
        raise Fp8KitError(
            "expected text or a conversation, but found a list: token ids and lists of lines are not read"
        )
    turns = [*map(_turn, value if isinstance(value, list) else [value])]
    return turns if any(turn["content"] or "tool_calls" in turn for turn in turns) else ""


def _turn(given: Any) -> dict[str, Any]:
    given = {str(key).strip().lower(): part for key, part in given.items()} if isinstance(given, dict) else {}
    role = str(given.get("role") or given.get("from") or "").strip().lower()
    if not role:
        raise Fp8KitError("each message needs a role and content, or from and value")
    role, said, calls = _ROLES.get(role, role), given.get("content"), given.get("tool_calls")
    if role == "tool" and isinstance(said, dict):
        said = json.dumps(said, ensure_ascii=False, default=str)
    text = _text(said) or _text(given.get("value"))
    if role == "function_call":  # as ShareGPT files have it
        role, text, calls = "assistant", "", text
    turn: dict[str, Any] = {"role": role, "content": text}
    turn |= {key: given[key] for key in ("name", "tool_call_id") if isinstance(given.get(key), str)}
    return turn if _empty(calls) or not (calls := read_calls(calls)) else turn | {"tool_calls": calls}


def _text(value: Any) -> str:
    if isinstance(value, list):  # content parts, of which pictures and sound have no text; or lines
        parts = [part.get("text") if isinstance(part, dict) and {"type", "text"} & {*part} else part for part in value]
        if any(isinstance(part, int) for part in parts):
            raise Fp8KitError("expected text, but found a list of numbers: token ids are not read")
        return "\n".join(filter(None, map(_text, parts)))
    if isinstance(value, dict | bytes):
        raise Fp8KitError(f"expected text, but found a {type(value).__name__}")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise Fp8KitError("the text holds half a character (a lone surrogate)")
    return "" if _empty(value) else str(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def _empty(value: Any) -> bool:
    """pandas saves an empty cell as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))
