"""Rewrites a value as JSON while it arrives, whether it is spelled as in JSON, as in Python or with a quoting token."""

import json
import re

from .alphabet import CONTROL, Alphabet
from .markers import END, GAP, either, is_tag
from .scanner import Malformed, Paused, Scanner, Sink
from .types import PYTHON_WORDS

_DEEPEST = 100
_BLANKS = r"\s{0,256}+"
_SCALAR = r"-?(?:0|[1-9]\d{0,4000}+)(?:\.\d{1,400}+)?(?:[eE][-+]?\d{1,4}+)?|true|false|null|True|False|None"
_HEX = "[0-9a-fA-F]"
_PYTHON_ESCAPE = f"'|x(?P<code>{_HEX}{{2}})|U(?P<code>00(?:0{_HEX}|10){_HEX}{{4}})"
_ESCAPE = rf'\\(?:(?P<json>["\\/bfnrt]|u{_HEX}{{4}})|{_PYTHON_ESCAPE})'
_BARE_KEY = r"""[^\s"':=,(){}\[\]\ud800-\udfff][^\n"':=,(){}\[\]\ud800-\udfff]{0,255}+"""
_CLOSERS = {"{": r"\}", "(": r"\)", "[": r"\]"}


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Literals:
    def __init__(self, scanner: Scanner, alphabet: Alphabet, raw_quote: str = "") -> None:
        self._scanner = scanner
        self._alphabet = alphabet
        self._raw_quote = raw_quote
        self._quote = either(map(re.escape, filter(None, (raw_quote, '"', "'"))))

    def members(self, sink: Sink, bracket: str = "{", depth: int = 0) -> Paused[None]:
        """An object, all but its closing brace."""
        yield from self._scanner.expect(_BLANKS + re.escape(bracket))
        sink("{")
        count = 0
        while (yield from self.more(bracket, count)):
            key = yield from self.key()
            sink(f'{", " if count else ""}"{key}": ')
            yield from self.value(sink, depth + 1)
            count += 1

    def more(self, bracket: str, count: int) -> Paused[bool]:
        """Takes the closing bracket, or the comma that follows `count` items."""
        if (yield from self._scanner.accept(f"{_BLANKS}(?:,{_BLANKS})?{_CLOSERS[bracket]}")):
            return False
        if count:
            yield from self._scanner.expect(_BLANKS + ",")
        return True

    def key(self) -> Paused[str]:
        """Escaped as in JSON."""
        found = yield from self._scanner.expect(f"{_BLANKS}(?:(?P<quote>{self._quote})|(?P<bare>{_BARE_KEY}))")
        pieces: list[str] = []
        if found["quote"]:
            yield from self._string(found["quote"], pieces.append, depth=0)
        else:
            pieces.append(escaped(found["bare"].rstrip()))
        yield from self._scanner.expect(_BLANKS + "[:=]")
        return "".join(pieces)

    def value(self, sink: Sink, depth: int) -> Paused[None]:
        if depth > _DEEPEST:
            raise Malformed
        start = rf"{_BLANKS}(?:(?P<quote>{self._quote})|(?P<scalar>{_SCALAR})|(?P<list>\[)|(?=\{{))"
        found = yield from self._scanner.expect(f"(?a:{start})")
        if found["scalar"]:
            sink(PYTHON_WORDS.get(found["scalar"], found["scalar"]))
        elif found["quote"]:
            sink('"')
            yield from self._string(found["quote"], sink, depth)
            sink('"')
        elif found["list"]:
            sink("[")
            count = 0
            while (yield from self.more("[", count)):
                sink(", " if count else "")
                yield from self.value(sink, depth + 1)
                count += 1
            sink("]")
        else:
            yield from self.members(sink, "{", depth)
            sink("}")

    def _string(self, quote: str, sink: Sink, depth: int) -> Paused[None]:
        def plain(text: str) -> None:
            sink(escaped(self._alphabet.spell(text)))

        if quote == self._raw_quote and (is_tag(quote) or depth == 1):
            # Nothing is escaped, so a quote ends the string only where the structure goes on.
            in_call = rf",{GAP}[\w.-]{{1,128}}=|\){GAP}(?:,{GAP}[\w.-]{{1,128}}\(|\]{GAP}(?:{CONTROL}|<|{END})|{END})"
            goes_on = GAP + r"[,:}\]]" if is_tag(quote) else in_call
            yield from self._scanner.through(f"{re.escape(quote)}(?={goes_on})", plain)
            return
        while (found := (yield from self._scanner.through(rf"{quote}|{_ESCAPE}|(?P<bad>\\)", plain)))[0] != quote:
            if found["bad"]:
                raise Malformed
            if found["json"]:
                sink(found[0])
            else:
                sink(json.dumps(chr(int(found["code"], 16)))[1:-1] if found["code"] else "'")
