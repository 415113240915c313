"""Opens text as people save it: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..errors import Fp8KitError

# Far beyond any real file, and well within what copying a value, or making a float of it, can take.
_MOST_DEPTH = 64
_MOST_DIGITS = 40


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every kind of line ending reads as a newline."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise Fp8KitError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    except OSError as error:
        raise Fp8KitError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise Fp8KitError(f"{path} must hold a JSON object")
    return value


def read_json(path: Path) -> Any:
    def integer(digits: str) -> int:
        if len(digits) > _MOST_DIGITS:
            raise Fp8KitError(f"{path} holds a number of {len(digits):,} digits, which is too large")
        return int(digits)

    too_deep = Fp8KitError(f"{path} is nested more than {_MOST_DEPTH} deep")
    try:
        value = json.loads(read_text(path), parse_int=integer)
    except json.JSONDecodeError as error:
        raise Fp8KitError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(_MOST_DEPTH):
        level = [member for parent in level for member in _containers_in(parent)]
    if level:
        raise too_deep
    return value


def _containers_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return []
    return [member for member in value if isinstance(member, dict | list)]


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
