"""One cell of a row, as text or as messages."""

import ast
import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.models.conversation import REASONING_FIELDS

from .calls import read_calls
from .parts import PIECES, Slot, is_image_part, slot_of

_CHAT_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|reasoning_content|tool_calls)["']""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {"developer": "system"}  # as in the server
_THOUGHTS = ("thinking", "reasoning")  # types of content parts
UNREAD = "unread"  # a message's key for the types of its parts that have no text

Chat = list[dict[str, Any]]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(part, dict) and "type" not in part for part in value)


def restored(value: Any, chat: bool = False) -> Any:
    """A table holds a conversation as JSON, as Python prints it, or as NumPy does, without commas."""
    if not isinstance(value, str) or not (chat or _CHAT_AS_TEXT.match(value)):
        return value
    if not chat and not value.lstrip().startswith("["):  # one message, or else an answer that is JSON
        with contextlib.suppress(Fp8KitError):
            message = python_or_json(value)
            if isinstance(message, dict) and (message.get("role") or message.get("from")) in ("assistant", "gpt"):
                return [message]
        return value
    return python_or_json(value, "the conversation")


def python_or_json(value: Any, what: str = "the list of tools") -> Any:
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    try:
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ",", value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise Fp8KitError(f"{what} is neither JSON nor a Python list") from None


def read_cell(value: Any, chat: bool = False) -> str | Chat:
    if not chat and not isinstance(value, list):
        return text_of(value)
    if not value:
        return ""
    if not chat and not any(isinstance(item, dict) for item in value):
        raise Fp8KitError(
            "expected text or a conversation, but found a list: token ids and lists of lines are not read"
        )
    turns = [*map(_turn, value if isinstance(value, list) else [value])]
    return turns if has_text(turns) or any(PIECES in turn for turn in turns) else ""


def has_text(turns: Chat) -> bool:
    return any(turn["content"] or "tool_calls" in turn or "reasoning" in turn for turn in turns)


def _turn(given: Any) -> dict[str, Any]:
    given = {str(key).strip().lower(): part for key, part in given.items()} if isinstance(given, dict) else {}
    role = str(given.get("role") or given.get("from") or "").strip().lower()
    if not role:
        raise Fp8KitError(
            "a list of objects is a conversation, and each message needs a role and content, or from and value"
        )
    role, said, calls = _ROLES.get(role, role), given.get("content"), given.get("tool_calls")
    if role == "tool" and isinstance(said, dict):
        said = json.dumps(said, ensure_ascii=False, default=str)
    text = text_of(said) or text_of(given.get("value"))
    if role == "function_call":  # as ShareGPT files have it
        role, text, calls = "assistant", "", text
    turn: dict[str, Any] = {"role": role, "content": text}
    turn |= {key: given[key] for key in ("name", "tool_call_id") if isinstance(given.get(key), str)}
    parts = [*_typed_parts(said), *_typed_parts(given.get("value"))]
    thoughts = [part.get(part["type"]) or part.get("text") for part in parts if part["type"] in _THOUGHTS]
    candidates = (text_of(value) for value in (*map(given.get, REASONING_FIELDS), thoughts))
    if reasoning := next(filter(None, candidates), ""):
        turn["reasoning"] = reasoning
    turn[UNREAD] = [part["type"] for part in parts if part["type"] not in ("text", *_THOUGHTS) and not part.get("text")]
    if any(map(is_image_part, parts)):
        turn[PIECES] = [*_pieces(said or given.get("value"))]
    return turn if is_empty(calls) or not (calls := read_calls(calls)) else turn | {"tool_calls": calls}


def _pieces(content: Any) -> Iterator[str | Slot]:
    for are_images, run in itertools.groupby(content, is_image_part):
        if are_images:
            yield from map(slot_of, run)
        else:
            yield text_of([*run])


def _typed_parts(content: Any) -> Iterator[dict[str, Any]]:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and isinstance(part.get("type"), str):
            yield part


def text_of(value: Any) -> str:
    if isinstance(value, list):  # content parts, of which pictures and sound have no text; or lines
        value = [part for part in value if not (isinstance(part, dict) and part.get("type") in _THOUGHTS)]
        parts = [part.get("text") if isinstance(part, dict) and {"type", "text"} & {*part} else part for part in value]
        if any(isinstance(part, int) for part in parts):
            raise Fp8KitError("expected text, but found a list of numbers: token ids are not read")
        return "\n".join(filter(None, map(text_of, parts)))
    if isinstance(value, dict | bytes):
        raise Fp8KitError(f"expected text, but found a {type(value).__name__}")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise Fp8KitError("the text holds half a character (a lone surrogate)")
    return "" if is_empty(value) else str(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def is_empty(value: Any) -> bool:
    """pandas saves an empty cell as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))
