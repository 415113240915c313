"""Finds a format in text whose name, keys, values and thought are known: what lies between them is the format."""

import contextlib
import json
import re
from typing import Any

from ..formats import FIRST_CALL, SAMPLE_ID, SECOND_CALL
from .markers import ID, NAME, Atoms, atoms, is_tag, pattern, shared, without_end, without_start
from .syntax import CallSyntax, Envelope, Literal, Pairs

Arguments = Envelope | Literal | Pairs

_NAMES = re.compile(f"{FIRST_CALL[0]}|{SECOND_CALL[0]}")
(_KEY, _VALUE), (_LAST_KEY, _LAST_VALUE) = FIRST_CALL[1].items()


def call_syntax(text: str, ending: Atoms = (), escapes: bool = True) -> CallSyntax | None:
    """`text` has the first sample call and perhaps the second, and `ending` is what ends any turn."""
    calls = [FIRST_CALL, SECOND_CALL] if SECOND_CALL[0] in text else [FIRST_CALL]
    text = re.sub(SAMPLE_ID + r"\d", ID, text)
    found = _as_json(text, calls) or _as_literal(text, escapes) or _as_pairs(text)
    if not found:
        return None
    arguments, around = found
    first, *between, last = (atoms(_NAMES.sub(NAME, piece)) for piece in around)
    if isinstance(arguments, Pairs):
        first, *between = (without_end(piece, arguments.key_open) for piece in (first, *between))
        *between, last = (without_start(piece, arguments.value_close) for piece in (*between, last))
    if NAME not in first and not isinstance(arguments, Envelope):
        return None
    close = shared(between[0], last) if between else without_end(last, ending)
    again = between[0][len(close) :] if between else None
    marker = first[0] if first and is_tag(first[0]) else ""
    return CallSyntax(first, arguments, close, again, last[len(close) :], marker)


def _outside(text: str, spans: list[tuple[int, int]]) -> list[str]:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _as_json(text: str, calls: list[tuple[str, dict[str, Any]]]) -> tuple[Arguments, list[str]] | None:
    objects = []
    for brace in re.finditer(r"\{", text):
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            objects.append((value, (brace.start(), end)))
    envelopes = [
        (value, span)
        for name, arguments in calls
        for value, span in objects
        if name in value.values() and arguments in value.values()
    ]
    if len(envelopes) == len(calls):
        fields = envelopes[0][0]
        name_key, arguments_key = (next(key for key in fields if fields[key] == part) for part in FIRST_CALL)
        others = tuple(key for key in fields if key not in (name_key, arguments_key))
        return Envelope(name_key, arguments_key, others), _outside(text, [span for _, span in envelopes])
    spans = [span for _, arguments in calls for value, span in objects if value == arguments]
    return (Literal(), _outside(text, spans)) if len(spans) == len(calls) else None


def _as_literal(text: str, escapes: bool) -> tuple[Arguments, list[str]] | None:
    literal = rf"([({{])\s*['\"]?{_KEY}['\"]?\s*[:=]\s*(\S+?){_VALUE}\2\s*,[^()]*?{_LAST_VALUE}\d?\s*[)}}]"
    found = list(re.finditer(literal, text))
    if not found:
        return None
    bracket, quote = found[0].groups()
    raw_quote = quote if is_tag(quote) or not escapes else ""
    return Literal(bracket, raw_quote), _outside(text, [call.span() for call in found])


def _as_pairs(text: str) -> tuple[Arguments, list[str]] | None:
    found = list(re.finditer(rf"(?s){_KEY}(.+?){_VALUE}(.+?){_LAST_KEY}(.+?){_LAST_VALUE}\d?", text))
    if not found:
        return None
    before_string, between, before_number = found[0].groups()
    around = _outside(text, [call.span() for call in found])
    value_close = shared(atoms(between), atoms(around[-1]))
    key_open = atoms(between)[len(value_close) :]
    for_string, for_number = atoms(before_string), atoms(before_number)
    if not (value_close and key_open and for_string) or len(for_string) != len(for_number):
        return None
    # Some formats state each value's type, in the one word that differs.
    at = len(shared(for_string, for_number))
    stated = "".join(for_string[at : at + 1])
    value_open = pattern(for_string[:at])
    if stated:
        value_open += r"(?P<stated>\w{1,16})" + pattern(for_string[at + 1 :])
    padding = before_string.removeprefix(before_string.rstrip()), between.removesuffix(between.lstrip())
    return Pairs(key_open, value_open, value_close, padding, stated), around
