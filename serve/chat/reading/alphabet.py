"""Text in which a control token differs from its spelling: it is its id as two surrogates, which no text holds."""

import re
from collections.abc import Mapping

CONTROL = "[\ud800-\udbff][\udc00-\udfff]"
_CONTROL = re.compile(CONTROL)


def symbol(token: int) -> str:
    return chr(0xD800 + (token >> 10)) + chr(0xDC00 + (token & 1023))


def _token(pair: str) -> int:
    return (ord(pair[0]) - 0xD800) << 10 | (ord(pair[1]) - 0xDC00)


def tokens_in(text: str) -> set[int]:
    return {_token(pair) for pair in _CONTROL.findall(text)}


class Alphabet:
    def __init__(self, control_tokens: Mapping[int, str]) -> None:
        self.spellings = {token: text for token, text in control_tokens.items() if text.strip()}

    def encode(self, text: str) -> str:
        """A template's text, in which every spelling is the token."""
        present = {spelling: token for token, spelling in self.spellings.items() if spelling in text}
        if not present:
            return text
        longest_first = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
        return re.sub(longest_first, lambda found: symbol(present[found[0]]), text)

    def spell(self, text: str, hidden: set[str] | frozenset[str] = frozenset()) -> str:
        """Plain text again, without the `hidden` symbols."""
        if text.isascii():
            return text
        return _CONTROL.sub(lambda found: "" if found[0] in hidden else self.spellings[_token(found[0])], text)
