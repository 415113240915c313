"""Reads calibration rows lazily, from a file as people save it or from a hub dataset."""

import contextlib
import csv
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from fp8_format.errors import Fp8KitError, first_line
from fp8_format.text_files import open_text

_ROW_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
SUFFIXES = (".txt", *_ROW_SUFFIXES)
_PIECE = 1 << 16  # characters read at a time
_MAX_ROW = 1 << 26  # characters
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def text_pieces(path: Path) -> Iterator[str]:
    """The lines of a text file, without blank ones or trailing spaces. A very long line comes in parts."""
    with open_text(path) as file:
        while line := file.readline(_PIECE):
            if line.strip("\x1a").strip():
                yield line if len(line) == _PIECE and not line.endswith("\n") else line.rstrip() + "\n"


def file_rows(path: Path, known_columns: set[str]) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        import pyarrow.parquet

        with _library_errors(f"{path} cannot be read as Parquet"):
            for batch in pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20).iter_batches(64):
                yield from batch.to_pylist()
    elif suffix in SUFFIXES:
        with open_text(path) as file:
            if suffix.endswith("sv"):
                yield from _table_rows(file, path, known_columns)
            else:
                yield from itertools.chain.from_iterable(
                    _unwrapped(each, known_columns) for each in _json_values(file, path)
                )
    else:
        raise Fp8KitError(f"{path}: calibration files must end in {', '.join(SUFFIXES)}")


def dataset_rows(name: str, config: str | None, split: str | None, known_columns: set[str]) -> Iterator[Any]:
    """`datasets` finds the split. A folder's tables and JSON are then read as files, which forgives more."""
    import datasets

    def chosen(splits: Mapping[str, Any]) -> Any:
        wanted = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if wanted not in splits:
            raise Fp8KitError(f"{name} has no split {wanted!r}: give --calibration-split one of {', '.join(splits)}")
        return splits[wanted]

    with _library_errors(f"{name} is not a file, and cannot be loaded as a dataset"):
        if Path(name, "state.json").is_file():  # from Dataset.save_to_disk
            yield from datasets.load_from_disk(name)
            return
        if Path(name).is_dir():
            files = [Path(file) for file in chosen(datasets.load_dataset_builder(name, config).config.data_files)]
            if all(file.suffix.lower() in _ROW_SUFFIXES for file in files):
                yield from itertools.chain.from_iterable(file_rows(file, known_columns) for file in files)
                return
        yield from chosen(datasets.load_dataset(name, config, streaming=True))


@contextlib.contextmanager
def _library_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Fp8KitError:
        raise
    except Exception as error:  # neither library has a common base for its errors
        raise Fp8KitError(f"{context}: {first_line(error)}") from None


def _unwrapped(value: Any, known_columns: set[str]) -> Iterable[Any]:
    """A JSON value is usually one row, but may be a whole table: wrapped, or in one of pandas' layouts."""
    if isinstance(value, list):
        chat = any(isinstance(each, dict) and {"role", "from"} & {*each} for each in value)
        return [value] if chat else value
    if not isinstance(value, dict) or not value:
        return [value]
    for key in ("data", "rows", "train"):
        if key not in known_columns and isinstance(rows := value.get(key), list):
            header = value.get("columns")
            named = isinstance(header, list) and all(isinstance(row, list) for row in rows)
            return [dict(zip(map(str, header or ()), row, strict=False)) for row in rows] if named else rows
    columns = list(value.values())
    if all(isinstance(column, dict) and all(map(str.isdecimal, column)) for column in columns):
        return [{name: column.get(index) for name, column in value.items()} for index in columns[0]]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns) and any(
        isinstance(cell, str) for column in columns for cell in column
    ):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]


def _json_values(file: TextIO, path: Path) -> Iterator[Any]:
    """Arrays, or values one after another, decoded as they are needed."""
    decoder, text, line = json.JSONDecoder(strict=False), "", 1
    in_array = None
    while True:
        gap = _BETWEEN_ROWS.match(text)
        assert gap is not None
        line, text = line + gap[0].count("\n"), text[gap.end() :]
        if in_array is None and text:
            in_array = text[0] == "[" and path.suffix.lower() == ".json"
            text = text[in_array:]
            continue
        if in_array and text.startswith("]"):
            text, in_array = text[1:], None
            continue
        try:
            value, end = decoder.raw_decode(text)
        except json.JSONDecodeError as error:
            # A fault far from the end of what has been read is real, unless a string is still open.
            cut_short = len(text) - error.pos < 16 or error.msg.startswith("Unterminated")
            if len(text) > _MAX_ROW:
                raise Fp8KitError(f"{path}, line {line}: a row is over 64 MB; save one row per line") from None
            if cut_short and (more := file.read(max(_PIECE, len(text)))):
                text += more
                continue
            if not text and not in_array:
                return
            raise Fp8KitError(f"{path}, line {line + error.lineno - 1}: not valid JSON: {error.msg}") from None
        line, text = line + text.count("\n", 0, end), text[end:]
        yield value


def _table_rows(file: TextIO, path: Path, known_columns: set[str]) -> Iterator[dict[str, str]]:
    """The header is the first of the opening lines to name a known column; it also tells the separator."""
    opening = list(itertools.islice((line for line in file if line.strip()), 1))
    opening += itertools.islice(file, 10)
    csv.field_size_limit(min(_MAX_ROW, sys.maxsize))

    def cells(line: str, separator: str) -> list[str]:
        return [
            cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]

    guesses = [(number, separator) for number in range(len(opening)) for separator in ",;\t|"]
    named = [guess for guess in guesses if known_columns.intersection(cells(opening[guess[0]], guess[1]))]
    if not guesses:
        return
    if not named:
        raise Fp8KitError(
            f"{path} has no header with the text's column: it begins {opening[0].strip()[:80]!r}; "
            "name the column `text`, or give --text-column"
        )
    start, separator = min(named, key=lambda guess: (guess[0], -len(cells(opening[guess[0]], guess[1]))))
    header = cells(opening[start], separator)
    body = itertools.chain(opening[start + 1 :], file)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                line = start + 1 + reader.line_num
                raise Fp8KitError(
                    f"{path}, line {line}: more cells than the header has; quote text that holds {separator!r}"
                )
            yield dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise Fp8KitError(
            f"{path}, line {start + 1 + reader.line_num}: {error}; check the quotes: "
            "a cell that starts with one must end with one, and double those inside"
        ) from None
