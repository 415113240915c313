"""Finds how a model writes tool calls and reasoning, by trying its chat template."""

import logging
import re
from dataclasses import replace

from fp8_format.errors import Fp8KitError
from fp8_format.models.conversation import WRITTEN_CALLS
from fp8_format.models.tokenizer import Tokenizer

from .formats import FIRST_CALL, FORCED_SAMPLE, LABELS, REASONING_PARSERS, SAMPLES, THOUGHTS, TOOL_PARSERS
from .reading.alphabet import Alphabet
from .reading.derive import call_syntax
from .reading.markers import atoms
from .reading.own import OwnTemplate
from .reading.syntax import CallSyntax, Envelope, Format, Thinking
from .reading.trial import Trial

logger = logging.getLogger(__name__)

UNREAD_CALLS = "this model's format for tool calls is not known: name a --tool-call-parser, or set tool_choice"
UNREAD_REASONING = (
    "this model's reasoning cannot be told from its answer: name a --reasoning-parser, or none to get both as content"
)


class ChatConventions:
    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> None:
        """A parser that is named comes first, then the tokenizer's own response template, then what a trial shows."""
        _check_name("tool_call_parser", tool_parser, TOOL_PARSERS)
        _check_name("reasoning_parser", reasoning_parser, REASONING_PARSERS)
        self.alphabet = Alphabet(tokenizer.control_tokens)
        self.shows_tools = tokenizer.conversations.shows_tools
        self.parallel = tokenizer.conversations.parallel
        self._source = str(tokenizer.backend.chat_template)
        trial = Trial(tokenizer, self.alphabet)

        shown = self._around_content(trial, trial.thinking() or self._mentioned_thinking())
        derived = trial.calls(shown)
        calls = self._named_calls(tool_parser)
        if derived:
            calls = (*calls, derived, *self._relatives(derived))
        elif not calls and not tokenizer.conversations.sample_call:
            calls = self._mentioned_calls(tokenizer.conversations.sample_prompt)
        self.format = replace(shown, calls=tuple(dict.fromkeys(calls)))
        if reasoning_parser == "none":
            self.format = Format(calls=self.format.calls)
        elif reasoning_parser in THOUGHTS:
            self.format = replace(
                self.format, thinking=Thinking(*map(self.alphabet.encode, THOUGHTS[reasoning_parser]))
            )

        self.own: OwnTemplate | None = None
        template = getattr(tokenizer.backend, "response_template", None)
        if template and not (tool_parser in SAMPLES or reasoning_parser in (*THOUGHTS, "none")):
            self._follow(OwnTemplate(template, self.alphabet), trial.written([FIRST_CALL], shown) if derived else "")

        self.reads_calls = self.own.has_calls if self.own else bool(self.format.calls)
        self.reads_reasoning = bool(self.format.thinking or self.own or reasoning_parser == "none")
        self.reads_reasoning |= not trial.shows_thought
        if self.shows_tools and not self.reads_calls:
            logger.warning(UNREAD_CALLS)
        if not self.reads_reasoning:
            logger.warning(UNREAD_REASONING)

    @property
    def written_form(self) -> str:
        """A call's JSON goes in here, for a template that has no way to show earlier calls."""
        calls = self.format.calls
        if not calls or not isinstance(calls[0].arguments, Envelope):
            return ""
        return WRITTEN_CALLS.get(self.alphabet.spell(calls[0].marker), "")

    def forced_calls(self, marker: str) -> CallSyntax:
        """As the grammar has them written, whatever the model's own format."""
        syntax = call_syntax(marker + FORCED_SAMPLE)
        assert syntax is not None
        return syntax

    def _follow(self, own: OwnTemplate, sample_call: str) -> None:
        """Where it agrees with the trial, the derived format stays, since its calls stream."""
        thinking = own.thinking or self.format.thinking
        self.format = replace(self.format, thinking=thinking)
        if not (sample_call and own.reads(sample_call, FIRST_CALL) and (thinking or not own.has_reasoning)):
            self.own = own

    def _around_content(self, trial: Trial, thinking: Thinking | None) -> Format:
        labels, ending = trial.labels(thinking), trial.ending()
        for cue, (more, end) in LABELS.items():
            if cue in self._source:
                labels = tuple(dict.fromkeys((*labels, *map(self.alphabet.encode, more))))
                ending = atoms(self.alphabet.encode(end)) + ending
        return Format(thinking, (), labels, ending)

    def _mentioned_thinking(self) -> Thinking | None:
        """Many templates show no earlier reasoning, but open it or cut it out."""
        tags = [(f"<{name}>", f"</{name}>") for name in re.findall(r"</([\w:|]*think[\w:|]*)>", self._source)]
        for markers in (*THOUGHTS.values(), *tags):
            if markers[0] in self._source or (markers[1] in self._source and len(atoms(markers[1])) == 1):
                return Thinking(*map(self.alphabet.encode, markers))
        return None

    def _named_calls(self, name: str | None) -> tuple[CallSyntax, ...]:
        found = (call_syntax(self.alphabet.encode(sample)) for sample in SAMPLES.get(name or "", ()))
        return tuple(filter(None, found))

    def _relatives(self, syntax: CallSyntax) -> tuple[CallSyntax, ...]:
        """The other ways in which models of this format are known to write calls."""
        for name, samples in SAMPLES.items():
            family = self._named_calls(name) if len(samples) > 1 else ()
            if any(member.first == syntax.first for member in family):
                return tuple(member for member in family if member.first != syntax.first)
        return ()

    def _mentioned_calls(self, prompt: str) -> tuple[CallSyntax, ...]:
        """For a template that shows no call: the format that its prompt asks for, or else whose marker it holds."""
        for text in (prompt, self._source):
            for name in SAMPLES:
                family = self._named_calls(name)
                marker = self.alphabet.spell(family[0].marker) if family else ""
                if marker and marker in text:
                    return family
        return ()


def _check_name(setting: str, name: str | None, known: tuple[str, ...]) -> None:
    if name is not None and name not in known:
        raise Fp8KitError(f"{setting} cannot be {name!r}: choose from {', '.join(known)}")
