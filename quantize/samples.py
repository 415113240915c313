"""From calibration data to token ids. Samples are cut, never padded."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8_format.architecture import Architecture
from fp8_format.errors import Fp8KitError
from fp8_format.tokenizer import Tokenizer

from .recipe import Recipe
from .rows import SUFFIXES, dataset_rows, file_rows, text_pieces

CORPUS = Path(__file__).with_name("corpus.jsonl")  # model-written for this project

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "article", "document", "sentence")
_PROMPTS = ("prompt", "instruction", "question", "input")
_RESPONSES = ("response", "completion", "output", "answer")
_CHAT_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_CHARACTERS_PER_TOKEN = 32  # more than any tokenizer averages: longer text is cut before tokenizing

Chat = list[dict[str, Any]]


def load_samples(recipe: Recipe, tokenizer: Tokenizer, architecture: Architecture) -> tuple[list[list[int]], list[str]]:
    """The first `recipe.samples` samples, and a note if the data ran out."""
    name, length = recipe.calibration or str(CORPUS), min(recipe.max_length, architecture.context)
    path, column = Path(os.path.expanduser(name)), recipe.text_column and recipe.text_column.strip().lower()
    if path.is_file() and (recipe.calibration_split or recipe.calibration_config):
        raise Fp8KitError("--calibration-split and --calibration-config apply to a dataset, not to a file")
    if not path.exists() and (path.suffix.lower() in SUFFIXES or name.startswith((".", "/", "~"))):
        raise Fp8KitError(f"the calibration file {name} does not exist")
    if path.is_file() and path.suffix.lower() in (".txt", ".md", ".raw"):
        if column:
            raise Fp8KitError(f"--text-column does not apply to {name}, which is plain text")
        encoded = _windows(text_pieces(path), tokenizer, length, recipe.samples)
    else:
        known = {column} if column else {*_CHATS, *_TEXTS, *_PROMPTS, *_RESPONSES}
        if path.is_file():
            rows = file_rows(path, known)
        else:
            dataset = str(path) if path.is_dir() else name
            rows = dataset_rows(dataset, recipe.calibration_config, recipe.calibration_split, known)
        encoded = _encode_rows(_blanking_bare(rows, known), column, tokenizer, length, name)
    samples = list(itertools.islice(encoded, recipe.samples))
    if not samples:
        raise Fp8KitError(f"the calibration data {name} holds no text")
    if max(map(max, samples)) >= architecture.vocab:
        raise Fp8KitError(f"the tokenizer gives ids beyond the model's vocabulary of {architecture.vocab}")
    if len(samples) < recipe.samples:
        return samples, [f"the calibration data gave {len(samples)} of the {recipe.samples} samples asked for"]
    return samples, []


def _windows(pieces: Iterator[str], tokenizer: Tokenizer, length: int, count: int) -> Iterator[list[int]]:
    """Running text, cut into windows that each start as a prompt would."""
    bos = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.backend.bos_token_id]
    room = length - len(bos)
    ids = tokenizer.encode_start(pieces, room * count)
    return (bos + ids[start : start + room] for start in range(0, len(ids), room))


def _encode_rows(
    rows: Iterator[Any], column: str | None, tokenizer: Tokenizer, length: int, name: str
) -> Iterator[list[int]]:
    most = length * _CHARACTERS_PER_TOKEN
    for number, row in enumerate(rows, 1):
        try:
            content = _content(row, column)
            if isinstance(content, list) and content and tokenizer.has_chat_template:
                turns = [turn | {"content": turn["content"][:most]} for turn in content]
                yield tokenizer.encode_chat(turns, reply=turns[-1]["role"] == "user")[:length]
            elif content:
                text = content if isinstance(content, str) else "\n\n".join(turn["content"] for turn in content)
                yield from filter(None, [tokenizer.encode(text[:most])[:length]])
        except Fp8KitError as error:
            raise Fp8KitError(f"{name}, row {number}: {error}") from None


def _blanking_bare(rows: Iterator[Any], known: set[str]) -> Iterator[Any]:
    """Lower-cases the keys. After a row with a known column, one without any has merely left out an empty cell."""
    recognised = False
    for row in rows:
        if isinstance(row, dict):
            row = {str(key).strip().lower(): value for key, value in row.items()}
            if not known.isdisjoint(row):
                recognised = True
            elif recognised:
                row = {}
        yield row


def _content(row: Any, column: str | None) -> str | Chat:
    """A row's text or conversation; empty if it has none."""
    if not isinstance(row, dict):
        return _cell(row, chat=isinstance(row, list))
    filled = {key: value for key, value in row.items() if not _empty(value)}
    if column in row or not filled:
        value = filled.get(column or "")
        return _cell(value, chat=column in _CHATS or bool(isinstance(value, str) and _CHAT_AS_JSON.match(value)))
    if column:
        raise Fp8KitError(f"there is no column {column!r}; the columns are {', '.join(row)}")
    if chat := next((key for key in _CHATS if key in filled), None):
        return _cell(filled[chat], chat=True)
    texts = [key for key in _TEXTS if key in row]
    if "text" in filled:
        return _cell(filled["text"])
    prompts, responses = ([filled[key] for key in keys if key in filled] for keys in (_PROMPTS, _RESPONSES))
    if prompts and all(isinstance(part, list) for part in prompts + responses):
        return _cell([turn for part in prompts + responses[:1] for turn in part], chat=True)
    if prompts and (responses or not texts):
        question = "\n\n".join(filter(None, map(_text, [*prompts, filled.get("context")])))
        return _cell(
            [{"role": "user", "content": question}, *({"role": "assistant", "content": r} for r in responses[:1])], True
        )
    if not texts and any(key in row for key in (*_CHATS, *_PROMPTS)):
        return ""
    # A lone column needs no known name, unless that name is a whole header that was not split.
    candidates = texts or [key for key in row if len(row) == 1 and isinstance(row[key], str) and not {*key} & {*";\t|"}]
    if len(candidates) != 1 and "text" not in row:
        raise Fp8KitError(f"it is not clear which column holds the text: give --text-column one of {', '.join(row)}")
    return _cell(filled.get(candidates[0]))


def _cell(value: Any, chat: bool = False) -> str | Chat:
    if chat and isinstance(value, str):  # a table holds a conversation as JSON
        try:
            value = json.loads(value)
        except json.JSONDecodeError:
            raise Fp8KitError("the conversation is not valid JSON") from None
    if not chat and not isinstance(value, list):
        return _text(value)
    if not value:
        return ""
    if not chat and not any(isinstance(each, dict) for each in value):
        raise Fp8KitError(
            "expected text or a conversation, but found a list: token ids and lists of lines are not read"
        )
    turns = []
    for turn in value if isinstance(value, list) else [value]:
        turn = {str(key).strip().lower(): part for key, part in turn.items()} if isinstance(turn, dict) else {}
        role = str(turn.get("role") or turn.get("from") or "").strip().lower()
        if not role:
            raise Fp8KitError("each message needs a role and content, or from and value")
        turns.append(
            {"role": _ROLES.get(role, role), "content": _text(turn.get("content")) or _text(turn.get("value"))}
        )
    return turns if any(turn["content"] for turn in turns) else ""


def _text(value: Any) -> str:
    if isinstance(value, list):  # content parts
        return "\n".join(_text(part.get("text")) for part in value if isinstance(part, dict) and part.get("text"))
    if isinstance(value, dict | bytes):
        raise Fp8KitError(f"expected text, but found a {type(value).__name__}")
    return "" if _empty(value) else str(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def _empty(value: Any) -> bool:
    """pandas saves an empty cell as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))
