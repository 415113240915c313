"""The rows of a CSV or TSV file, below a header that names the text's column."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.files.text_files import open_text

_MOST_TITLES = 9
_OPENING_LINES = 1000
_DOUBLED_QUOTE = re.compile(r'(^|\t)"[^"]*""', re.MULTILINE)
_MOST_CELL = 1 << 26  # characters
_NO_SEPARATOR = "\x1f"  # no text holds it, so the commas in a lone column stay text
_SEPARATORS = {".csv": f"{_NO_SEPARATOR},;\t|", ".tsv": "\t,;|"}  # the first wins where there is one column
_QUOTES = "check the quotes (a cell that starts with one must end with one, and double those inside), or save as JSONL"


def table_rows(path: Path, known: set[str]) -> Iterator[Any]:
    """`known` are the names of columns that hold text."""
    csv.field_size_limit(_MOST_CELL)
    with open_text(path) as file:
        header, separator = _header(path, file, known)
        opening = list(islice(file, _OPENING_LINES))
        # TSV is also written with no quoting. Two quotation marks in its text would then join the rows between.
        may_be_unquoted = path.suffix.lower() == ".tsv" and not _DOUBLED_QUOTE.search("".join(opening))
        reader = csv.reader(chain(opening, file), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if may_be_unquoted and separator == "\t" and _could_be_rows(row):
                    raise csv.Error("a quotation spans lines that could each be a row")
                if len(row) > len(header) and any(map(str.strip, row)):
                    yield Fp8KitError(f"more cells than the header has; quote text that holds {separator!r}")
                elif row and _names(row) != header:  # joined files repeat their header
                    yield dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
        except csv.Error as error:  # where the next row starts is unknown, so this one cannot be skipped
            reason = str(error).replace(f"'{_NO_SEPARATOR}'", "the end of the line")
            raise Fp8KitError(f"{path}, {reader.line_num} lines below the header: {reason}; {_QUOTES}") from None


def _header(path: Path, file: Iterable[str], known: set[str]) -> tuple[list[str], str]:
    """The columns' names and what separates them. Titles of one cell may stand above them."""
    titles: list[str] = []
    for line in islice(filter(str.strip, file), _MOST_TITLES + 1):
        splits = {
            separator: _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            for separator in _SEPARATORS[path.suffix.lower()]
        }
        separator = max(splits, key=lambda separator: (bool(known & {*splits[separator]}), len(splits[separator])))
        header = splits[separator]
        is_wide = sum(map(bool, header)) > 1
        if known.intersection(header) and (is_wide or not titles):  # below a title, a lone word may be a row
            for name in known:
                if header.count(name) > 1:
                    raise Fp8KitError(f"{path} has two columns named {name!r}: rename one")
            return header, separator
        titles.append(line.strip())
        if is_wide:
            break
    begins = f"it begins {titles[0][:80]!r}" if titles else "it holds no text"
    remedy = "put the column names on the first line, and give --text-column"
    raise Fp8KitError(f"{path} has no header with a known column: {begins}; {remedy}")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _could_be_rows(row: list[str]) -> bool:
    lines = [line for line in "\t".join(row).split("\n") if line]
    whole = [line for line in lines if line.count("\t") + 1 == len(row) and not line.startswith("\t")]
    return len(whole) > max(1, len(lines) / 2)
