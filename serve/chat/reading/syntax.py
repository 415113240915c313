"""A model's format, as data. All text here is in the reader's alphabet."""

from dataclasses import dataclass
from functools import cached_property

from .alphabet import tokens_in
from .markers import END, GAP, NAME, Atoms, any_start, either, is_tag, pattern


@dataclass(frozen=True)
class Envelope:
    """The call is one JSON object, which holds its name and its arguments."""

    name_key: str
    arguments_key: str
    other_keys: tuple[str, ...]


@dataclass(frozen=True)
class Literal:
    """The arguments are an object as in JSON, in Python or in a Python call."""

    bracket: str = "{"
    raw_quote: str = ""  # encloses a string in which nothing is escaped


@dataclass(frozen=True)
class Pairs:
    """Each argument is a key and a text between tags."""

    key_open: Atoms
    value_open: str  # a pattern, whose group `stated` may give the type
    value_close: Atoms
    padding: tuple[str, str]  # the whitespace that the template puts before and after a value
    stated_string: str  # what `stated` is for a string


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `first arguments close (again arguments close)* last`."""

    first: Atoms
    arguments: Envelope | Literal | Pairs
    close: Atoms
    again: Atoms | None  # None if the template shows one call at a time
    last: Atoms
    marker: str  # the first tag, if it begins with one

    @cached_property
    def opening(self) -> str:
        return GAP + self._before_arguments(self.first)

    @cached_property
    def tagged_opening(self) -> str:
        """What opens a call in the midst of text. Models leave out outer tags, so it may begin at any tag."""
        starts = [self.first[at:] for at, atom in enumerate(self.first) if is_tag(atom) or atom == "<"]
        named = isinstance(self.arguments, Envelope)
        return GAP + either(self._before_arguments(start) for start in starts if named or NAME in start)

    @cached_property
    def next_opening(self) -> str:
        """Calls that no tag parts are also joined by a semicolon or a comma."""
        openings = [self.tagged_opening, f"{GAP}[;,]?{self.opening}"]
        if self.again is not None:
            openings.insert(0, GAP + self._before_arguments(self.again))
        return either(openings)

    @cached_property
    def closing(self) -> str:
        """As far as its first tag, it is needed."""
        needed = next((at for at, atom in enumerate(self.close) if is_tag(atom)), len(self.close) - 1) + 1
        return f"{GAP}{pattern(self.close[:needed])}(?:{GAP}{any_start(self.close[needed:])})?"

    @cached_property
    def ending(self) -> str:
        return f"(?:{GAP}{any_start(self.last)})?(?:{GAP}{END})?"

    def _before_arguments(self, marker: Atoms) -> str:
        if isinstance(self.arguments, Pairs):
            return pattern(marker)
        bracket = self.arguments.bracket if isinstance(self.arguments, Literal) else "{"
        return pattern(marker) + (GAP if marker else "") + f"(?=\\{bracket})"


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str


@dataclass(frozen=True)
class Format:
    thinking: Thinking | None = None
    calls: tuple[CallSyntax, ...] = ()
    labels: tuple[str, ...] = ()  # any of these may open the content
    ending: Atoms = ()  # follows the content, up to the end of the turn

    @cached_property
    def control_tokens(self) -> set[int]:
        texts = [*self.labels, *self.ending]
        if self.thinking:
            texts += self.thinking.open, self.thinking.close
        for call in self.calls:
            texts += *call.first, *call.close, *(call.again or ()), *call.last
            if isinstance(call.arguments, Pairs):
                texts += *call.arguments.key_open, call.arguments.value_open, *call.arguments.value_close
            elif isinstance(call.arguments, Literal):
                texts.append(call.arguments.raw_quote)
        return tokens_in("".join(texts))
