"""Reads rows with the library for a file's suffix. A row that cannot be read comes as an error."""

import contextlib
import csv
import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError, first_line, require
from fp8_format.files.text_files import open_text

from .documents import document_rows

_DOUBLED_QUOTE = re.compile(r'(^|\t)"[^"]*""', re.MULTILINE)
_STRAY_QUOTE = re.compile(r'[^"\t\n ] *"[^"\t\n]')
_QUOTES = "check the quotes (a cell that starts with one must end with one, and double those inside), or save as JSONL"
_HEADER = "put the column names on the first line, and give --text-column"
_PIECE, _MAX_ROW = 1 << 16, 1 << 26  # characters


def text_pieces(path: Path, most: int = _PIECE) -> Iterator[str]:
    """The lines of a text file, without blank ones or trailing spaces. A very long line comes in parts."""
    with open_text(path) as file:
        while line := file.readline(most):
            if line.strip("\x1a").strip():
                yield line if len(line) == most and not line.endswith("\n") else line.rstrip() + "\n"


def file_rows(path: Path, known: set[str]) -> Iterator[Any]:
    if (suffix := path.suffix.lower()) not in READERS:
        raise Fp8KitError(f"{path}: calibration files must end in .txt, {', '.join(READERS)}")
    with _library_errors(f"{path} is not valid {suffix[1:].upper()}"):
        yield from READERS[suffix](path, known)


def dataset_rows(name: str, config: str | None, split: str | None, known: set[str], flag: str) -> Iterator[Any]:
    """`datasets` finds the split. A folder's tables and JSON are then read as files, which forgives more."""
    require(f"{name} is not a file, and reading it as a dataset", "datasets")
    import datasets

    def chosen(splits: Mapping[str, Any]) -> Any:
        wanted = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if wanted not in splits:
            raise Fp8KitError(f"{name} has no split {wanted!r}: give {flag} one of {', '.join(splits)}")
        return splits[wanted]

    with _library_errors(f"{name} is not a file, and cannot be loaded as a dataset"):
        if Path(name, "state.json").is_file():  # from Dataset.save_to_disk
            return (yield from datasets.load_from_disk(name))
        files = chosen(datasets.load_dataset_builder(name, config).config.data_files) if Path(name).is_dir() else []
        if files and all(Path(file).suffix.lower() in READERS for file in files):
            yield from chain.from_iterable(file_rows(Path(file), known) for file in files)
        else:
            yield from chosen(datasets.load_dataset(name, config, streaming=True))


@contextlib.contextmanager
def _library_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries have no common base for their errors
        raise error if isinstance(error, Fp8KitError) else Fp8KitError(f"{context}: {first_line(error)}") from None


def _parquet(path: Path, known: set[str]) -> Iterator[Any]:
    require("reading Parquet", "pyarrow")
    from pyarrow.parquet import ParquetFile

    return (row for batch in ParquetFile(path, buffer_size=1 << 20).iter_batches(64) for row in batch.to_pylist())


def _json_lines(path: Path, known: set[str]) -> Iterator[Any]:
    if re.fullmatch(r"\{|\[.*(?<!\])", next(text_pieces(path, _MAX_ROW), "").strip()):  # a document, over many lines
        return (yield from document_rows(path, known))
    for line in text_pieces(path, _MAX_ROW):
        if len(line) == _MAX_ROW:
            raise Fp8KitError(f"{path} does not hold a row of under 64 MB on each line: name a JSON document .json")
        try:
            row = json.loads(line.strip("\ufeff,\x1a\n"), strict=False)
        except (ValueError, RecursionError) as error:
            row = Fp8KitError(f"not valid JSON: {getattr(error, 'msg', error)}")
        several = isinstance(row, list) and all(isinstance(x, dict) and not {"role", "from"} & {*x} for x in row)
        yield from row if several else [row]


def _json(path: Path, known: set[str]) -> Iterator[Any]:
    """`datasets` writes a row on each line under this suffix too."""
    opening = [line.strip() for line in islice(text_pieces(path, _MAX_ROW), 2)]
    if len(opening) == 2 and opening[0].startswith("{") and opening[0].endswith("}"):
        return _json_lines(path, known)
    return document_rows(path, known)


def _table(path: Path, known: set[str]) -> Iterator[Any]:
    """The header, which a title may precede, names the text's column. In a lone column, commas are text."""
    csv.field_size_limit(_MAX_ROW)
    tsv, titles, header = path.suffix.lower() == ".tsv", list[str](), list[str]()
    with open_text(path) as file:
        for line in islice(filter(str.strip, file), 10):
            sep = max("\t,;|" if tsv else "\x1f,;\t|", key=re.sub('"[^"]*"', "", line).count)
            header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=sep, skipinitialspace=True))]
            if len([*filter(None, header)]) > 1 or (not titles and known.intersection(header)):
                break
            titles, header = [*titles, line], []
        if not known.intersection(header):
            begins = f"it begins {(titles or [line])[0].strip()[:80]!r}" if titles or header else "it holds no text"
            raise Fp8KitError(f"{path} has no header with a known column: {begins}; {_HEADER}")
        if twice := [name for name in known if header.count(name) > 1]:
            raise Fp8KitError(f"{path} has two columns named {twice[0]!r}: rename one")
        # TSV is written both with and without quoting. A doubled quote shows the first, and a stray one the second.
        opening = "".join(lines := list(islice(file, 1000)))
        unsure = tsv and sep == "\t" and '"' not in line and not _DOUBLED_QUOTE.search(opening)
        quoting: Any = csv.QUOTE_NONE if unsure and _STRAY_QUOTE.search(opening) else csv.QUOTE_MINIMAL
        reader = csv.reader(chain(lines, file), delimiter=sep, quoting=quoting, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                whole = [
                    line.count(sep) + 1 == len(header) and line[0] != sep for line in sep.join(row).split("\n") if line
                ]
                if unsure and sum(whole) > max(1, len(whole) / 2):
                    raise csv.Error("a quotation spans lines that could each be a row")
                if len(row) > len(header) and any(map(str.strip, row)):
                    yield Fp8KitError(f"more cells than the header has; quote text that holds {sep!r}")
                elif row and [cell.strip().lower() for cell in row] != header:  # joined files repeat their header
                    yield dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
        except csv.Error as error:  # where the next row starts is unknown, so this one cannot be skipped
            reason = str(error).replace("'\x1f'", "the end of the line")
            raise Fp8KitError(f"{path}, {reader.line_num} lines below the header: {reason}; {_QUOTES}") from None


READERS = {".jsonl": _json_lines, ".json": _json, ".csv": _table, ".tsv": _table, ".parquet": _parquet}
