"""What a template writes around names and values, cut into atoms, and as patterns that let the spacing vary."""

import re
from collections.abc import Iterable
from functools import lru_cache

import regex

from .alphabet import CONTROL

NAME, ID = "\ufdd0", "\ufdd1"  # stand for a tool's name and a call's id
GAP = r"\s{0,16}"  # every pattern is bounded, and so is the text that may be held back for it
END = r"\Z"
NEVER = "(?!)"
WORD = r"[\w.-]{1,128}+"
_TAG = re.compile(rf"{CONTROL}|<[^<>\n{NAME}{ID}]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|\S")

Atoms = tuple[str, ...]


def atoms(text: str) -> Atoms:
    return tuple(_ATOM.findall(text))


def is_tag(atom: str) -> bool:
    return bool(_TAG.fullmatch(atom))


def shared(first: Atoms, second: Atoms) -> Atoms:
    """What both begin with."""
    count = 0
    while count < min(len(first), len(second)) and first[count] == second[count]:
        count += 1
    return first[:count]


def without_start(marker: Atoms, start: Atoms) -> Atoms:
    return marker[len(start) :] if marker[: len(start)] == start else marker


def without_end(marker: Atoms, end: Atoms) -> Atoms:
    return without_start(marker[::-1], end[::-1])[::-1]


def after(text: str, count: int) -> str:
    """The text that follows its first `count` atoms."""
    ends = [0, *(found.end() for found in _ATOM.finditer(text))]
    return text[ends[count] :]


def before(text: str, count: int) -> str:
    return text.removesuffix(after(text, count)).strip()


def pattern(marker: Atoms) -> str:
    return GAP.join(map(_atom_pattern, marker))


def _atom_pattern(atom: str) -> str:
    if atom == NAME:
        return f"(?P<name>{WORD})"
    if atom == ID:
        return r"[\w.:-]{1,128}+"
    if atom.isdigit():  # a call's number
        return r"\d{1,9}+"
    return re.escape(atom)


def any_start(marker: Atoms) -> str:
    """One or more of its first atoms. The token that ends an answer never reaches the reader."""
    rest = f"(?:{GAP}{any_start(marker[1:])})?" if marker[1:] else ""
    return pattern(marker[:1]) + rest if marker else NEVER


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns) or NEVER})"


@lru_cache(maxsize=1024)
def compiled(source: str) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
    """The pattern, and one that can match only in part: it does wherever more text could change the outcome."""
    # Partial matching overlooks some lookaheads. Ours all stand last, so they may as well take their text.
    taking = source.replace("(?=", "(?:")
    return regex.compile(source), regex.compile(f"(?:{taking})\udfff\udfff\udfff")
