"""The rows of a JSON document, in the layouts that people, pandas and `datasets` write."""

import json
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.files.text_files import read_text

from .columns import BESIDE

_MOST_BYTES = 1 << 30  # a document is read whole, and takes several times its size in memory
_WRAPPERS = {"data", "rows", "train"}


def document_rows(path: Path, known: set[str]) -> Iterator[Any]:
    """`known` are the names of columns that hold text."""
    if path.stat().st_size > _MOST_BYTES:
        raise Fp8KitError(
            f"{path} is a JSON document of over 1 GB, which would be read whole: "
            "save it as JSONL, with one row on each line, or keep only its first rows"
        )
    document = json.loads(read_text(path), strict=False)
    if isinstance(document, dict):
        return iter(_object_rows(path, document, known))
    return iter(document if isinstance(document, list) else [document])


def _object_rows(path: Path, document: dict[str, Any], known: set[str]) -> Iterable[Any]:
    """An object wraps the rows, or is a table, or is itself one row."""
    if "columns" in document and _is_list_of(document.get("data"), list):  # pandas' split
        return (dict(zip(document["columns"], cells, strict=True)) for cells in document["data"])
    wanted = [key for key in document if key.strip().lower() in known]
    wrappers = [key for key in document if key in _WRAPPERS - known and isinstance(document[key], list)]
    for key in takewhile(lambda key: key not in wanted, document):
        if key in wrappers and _is_list_of(document[key], dict):
            return document[key]
    if wrappers and not wanted:
        return document[wrappers[0]]
    if wrappers and len(known) > 1 and {"text", "messages"}.isdisjoint(wanted):
        raise Fp8KitError(f"{path}: either {wanted[0]!r} or {wrappers[0]!r} may hold the text: give --text-column")
    return _table_rows(path, document, wanted)


def _table_rows(path: Path, document: dict[str, Any], wanted: list[str]) -> Iterable[Any]:
    names = [key for key in document if key in wanted or key.strip().lower() in BESIDE or not wanted]
    columns = [document[name] for name in names]
    has_messages = any(_is_list_of(column, dict) for column in columns)
    if all(isinstance(value, dict) for value in document.values()):
        if not wanted and all(map(str.isdecimal, document)):  # pandas' index
            return document.values()
        columns = [column.values() for column in columns]  # pandas' columns
    elif has_messages or not all(isinstance(value, list) for value in document.values()):
        return [document]
    if len({len(column) for column in columns}) > 1:
        raise Fp8KitError(f"{path} holds columns of different lengths, so its rows are unclear: save it as JSONL")
    for key, value in document.items():  # the other columns, so that they are counted as unused
        if key not in names and columns and len(value) == len(columns[0]):
            names.append(key)
            columns.append(value.values() if isinstance(value, dict) else value)
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)
