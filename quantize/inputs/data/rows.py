"""Reads rows with the library for a file's suffix. A row that cannot be read comes as an error."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError, first_line, require
from fp8_format.files.text_files import open_text

from .documents import document_rows
from .tables import table_rows

_PIECE = 1 << 16  # characters
_MAX_ROW = 1 << 26
_RENAME = "name a JSON document .json"


def text_pieces(path: Path, most: int = _PIECE) -> Iterator[str]:
    """The lines of a text file, without blank ones or trailing spaces. A very long line comes in parts."""
    with open_text(path) as file:
        while line := file.readline(most):
            if not line.strip("\x1a").strip():
                continue
            goes_on = len(line) == most and not line.endswith("\n")
            yield line if goes_on else line.rstrip() + "\n"


def verbatim_pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while piece := file.read(_PIECE):
            yield piece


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
            return (yield from undecoded(datasets.load_from_disk(name)))
        files = chosen(datasets.load_dataset_builder(name, config).config.data_files) if Path(name).is_dir() else []
        if files and all(Path(file).suffix.lower() in READERS for file in files):
            yield from chain.from_iterable(file_rows(Path(file), known) for file in files)
        else:
            yield from undecoded(chosen(datasets.load_dataset(name, config, streaming=True)))


def undecoded(rows: Any) -> Any:
    """`datasets` would fetch an image's link, and stop at the first image that is broken."""
    if not (features := getattr(rows, "features", None)) or not hasattr(rows, "column_names"):
        return rows
    from datasets.features.features import require_decoding

    if not any(map(require_decoding, features.values())):
        return rows
    streamed = rows.to_iterable_dataset() if hasattr(rows, "to_iterable_dataset") else rows
    return streamed.decode(False)


@contextlib.contextmanager
def _library_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Fp8KitError:
        raise
    except Exception as error:  # the libraries have no common base for their errors
        raise Fp8KitError(f"{context}: {first_line(error)}") from None


def _parquet(path: Path, known: set[str]) -> Iterator[Any]:
    require("reading Parquet", "pyarrow")
    from pyarrow.parquet import ParquetFile

    return (row for batch in ParquetFile(path, buffer_size=1 << 20).iter_batches(64) for row in batch.to_pylist())


def _json_lines(path: Path, known: set[str]) -> Iterator[Any]:
    for number, line in enumerate(text_pieces(path, _MAX_ROW), 1):
        if len(line) == _MAX_ROW:
            raise Fp8KitError(f"{path} does not hold a row of under 64 MB on each line: {_RENAME}")
        try:
            yield json.loads(line.removeprefix("\ufeff"), strict=False)  # joined files repeat their mark
        except (ValueError, RecursionError) as error:
            reason = f"not valid JSON: {getattr(error, 'msg', error)}"
            if number == 1:  # some lines of a document would pass for rows
                raise Fp8KitError(f"{path}, row 1: {reason}. Each line must hold a whole row: {_RENAME}") from None
            yield Fp8KitError(reason)


def _json(path: Path, known: set[str]) -> Iterator[Any]:
    """`datasets` writes a row on each line under this suffix too."""
    opening = list(islice(text_pieces(path, _MAX_ROW), 2))
    if len(opening) == 2 and opening[0].startswith("{") and opening[0].endswith("}\n"):
        return _json_lines(path, known)
    return document_rows(path, known)


READERS = {".jsonl": _json_lines, ".json": _json, ".csv": table_rows, ".tsv": table_rows, ".parquet": _parquet}
