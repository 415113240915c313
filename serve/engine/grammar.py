"""A request's schema, regex, choices or forced calls as a grammar, which llguidance turns into masks."""

import json
import logging
import re
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fp8_format.errors import Fp8KitError, first_line, require
from fp8_format.models.tokenizer import Tokenizer

from ..params import StructuredOutputs
from .schemas import enforceable, loosened

logger = logging.getLogger(__name__)

MAX_GRAMMAR_CHARACTERS = 1 << 18
_MOST_BLANKS = 20  # between two parts of JSON: enough to indent, but a model cannot idle there
_BLANKS = b" \n\t"


class Shape(NamedTuple):
    """What a chat adds to the grammar."""

    thinking: tuple[str, str] | None = None  # the markers of reasoning, which may come first
    begun: bool = False  # the prompt has opened it
    forced: Sequence[dict[str, Any]] = ()  # the tools of calls that must fit their schemas
    parallel: bool = True
    marker: str = ""  # if given, such calls follow it, and the structured answer may take their place
    label: str = ""  # may open what follows the reasoning


class BlankLimit:
    """Bounds a run of whitespace between two parts of JSON. llguidance 1.7 lets one bounded run follow another."""

    def __init__(self, pieces: list[bytes]) -> None:
        """`pieces` are the bytes of each token."""
        self._pieces = pieces
        leading = np.array([len(piece) - len(piece.lstrip(_BLANKS)) for piece in pieces])
        self._too_long = [np.flatnonzero(leading + run > _MOST_BLANKS) for run in range(_MOST_BLANKS + 1)]
        self._breaks = [token for token, piece in enumerate(pieces) if piece in (b"\n", b"\t")]
        self._free_text = [token for token, piece in enumerate(pieces) if piece == b"~"]

    def run_after(self, run: int, token: int) -> int:
        piece = self._pieces[token]
        rest = piece.rstrip(_BLANKS)
        return len(piece) - len(rest) if rest else run + len(piece)

    def applied(self, allowed: np.ndarray, run: int) -> np.ndarray:
        """A JSON string allows no line break, and reasoning allows any text. Neither is bounded."""
        if not allowed[self._breaks].any() or allowed[self._free_text].any():
            return allowed
        bounded = allowed.copy()
        bounded[self._too_long[min(run, _MOST_BLANKS)]] = 0
        return bounded if bounded.any() else allowed  # a regex beside the tools may demand more


class Grammar(NamedTuple):
    matcher: Any  # of which each answer takes a copy
    blanks: BlankLimit | None  # None if it holds no JSON


class Constraint:
    """One answer's place in a grammar."""

    def __init__(self, grammar: Grammar, start: int) -> None:
        """`start` is the position of the answer's first token."""
        self._matcher, self._next = grammar.matcher.deep_copy(), start
        self._blanks, self._run = grammar.blanks, 0

    def consume(self, position: int, token: int) -> None:
        """A token may be given twice: when the next draw needs it, and when it is appended."""
        if position == self._next:
            self._matcher.consume_token(token)
            self._next += 1
            if self._blanks:
                self._run = self._blanks.run_after(self._run, token)

    def allowed(self) -> np.ndarray:
        """A byte for each token, which is 0 if it may not come next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        return self._blanks.applied(allowed, self._run) if self._blanks else allowed

    @property
    def complete(self) -> bool:
        if self._matcher.is_error():
            raise RuntimeError(f"the grammar is too complex to follow: {first_line(self._matcher.get_error())}")
        return self._matcher.is_stopped()


class Grammars:
    """Any thread may compile, and the interpreter is free meanwhile."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos: set[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos = tokenizer, vocabulary, eos
        self._tokens: Any = None
        self._blanks: BlankLimit | None = None
        self._lock = threading.Lock()

    def compile(self, structured: StructuredOutputs | None, shape: Shape) -> Grammar:
        require("structured output or a forced tool call", "llguidance")
        import llguidance

        with self._lock:
            if self._tokens is None:
                tokens = self._read_tokens()
                self._blanks = BlankLimit([tokens.decode_bytes([token]) for token in range(tokens.vocab_size)])
                self._tokens = tokens
        try:
            schemas = [structured and structured.json, *(tool["function"].get("parameters") for tool in shape.forced)]
            _check_size("".join(map(str, schemas)))  # before any work on them
            grammar = self._lark(structured, shape)
            grammar.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise Fp8KitError(f"the schema is not valid JSON or is malformed: {first_line(error)}") from None
        _check_size(grammar)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(
            self._tokens, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits
        )
        matcher.compute_bitmask()  # the first is the costliest, and its work is kept
        if matcher.is_error():
            cause = re.split(r"\n +\d+ \||\. Enable ", re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()))[0]
            raise Fp8KitError(f"the schema or regex cannot be used: {' '.join(cause.split())[:300]}")
        holds_json = shape.forced or (structured and structured.choice is None and structured.regex is None)
        return Grammar(matcher, self._blanks if holds_json else None)

    def _read_tokens(self) -> Any:
        from llguidance.hf import from_tokenizer

        try:
            size = max(self._vocabulary, len(self._tokenizer.backend))
            return from_tokenizer(self._tokenizer.backend, size, sorted(self._eos) or None)
        except ValueError as error:
            raise Fp8KitError(f"structured output does not work with this tokenizer: {first_line(error)}") from None

    def _lark(self, structured: StructuredOutputs | None, shape: Shape) -> str:
        if shape.marker:
            rules = [f"either: answer | {self._spelled(shape.marker)} calls", _structured(structured)]
        else:
            rules = ["either: calls"] if shape.forced else ["either: answer", _structured(structured)]
        rules += [forced_calls(shape.forced, shape.parallel)] if shape.forced else []
        either = f"({self._spelled(shape.label)})? either" if shape.label else "either"
        if not shape.thinking:
            return "\n".join([f"start: {either}", *rules])
        opening, closing = map(self._spelled, shape.thinking)
        # Text never matches a control token, but may well spell a plain marker.
        rules.append(f"thought{'[lazy]' * closing.startswith(chr(34))}: /(?s:.*)/ {closing}")
        thought = r"thought /\n{1,4}/?"
        return "\n".join([f"start: {thought if shape.begun else f'({opening} {thought})?'} {either}", *rules])

    def _spelled(self, marker: str) -> str:
        """As the model writes it: control tokens by their ids, and the rest as text."""
        ids = {
            text: token
            for token, text in self._tokenizer.control_tokens.items()
            if text in marker and self._tokens.is_special_token(token)
        }
        parts = re.split(f"({'|'.join(map(re.escape, ids))})", marker) if ids else [marker]
        return " ".join(
            f"<[{ids[part]}]>" if part in ids else json.dumps(part, ensure_ascii=False) for part in parts if part
        )


def forced_calls(tools: Sequence[dict[str, Any]], parallel: bool) -> str:
    """A JSON list of calls, whatever the model's own format. Each schema stands alone, and so keeps its references."""
    rules = ['calls: "[" call ' + '(", " call)* ' * parallel + '"]"']
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(tools))))
    for index, function in enumerate(tool["function"] for tool in tools):
        head = json.dumps(f'{{"name": "{function["name"]}", "arguments": ')
        schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
        exact = len(tools) == 1 or function.get("strict")
        arguments = _json(enforceable(schema)) if exact else _nearest(schema, function["name"])
        rules += [f'call{index}: {head} arguments{index} "}}"', f"arguments{index}: {arguments}"]
    return "\n".join(rules)


def _nearest(schema: dict[str, Any], tool: str) -> str:
    """As much of one tool's schema as can be enforced, so that it does not cost the request its other tools."""
    from llguidance import LLMatcher

    for rewritten in (enforceable, loosened):
        rule = _json(rewritten(schema))
        if not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {rule}")):
            break
    else:
        rule = _json({"type": "object"})
    if rewritten is loosened:
        _warn_once(tool)
    return rule


@lru_cache(maxsize=1024)
def _warn_once(tool: str) -> None:
    logger.warning("the schema of the tool %s cannot be enforced in full: send it with strict: true to see why", tool)


def _check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise Fp8KitError(f"a request's schemas, regex or choices may have {MAX_GRAMMAR_CHARACTERS} characters in all")


def _structured(structured: StructuredOutputs | None) -> str:
    from llguidance import regex_to_lark

    assert structured is not None
    if structured.choice is not None:
        return "answer: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in structured.choice)
    if structured.regex is not None:
        return f"answer: /{regex_to_lark(structured.regex)}/"
    schema = json.loads(structured.json) if isinstance(structured.json, str) else structured.json
    return f"answer: {_json({'type': 'object'} if schema is None else enforceable({**schema}))}"


def _json(schema: dict[str, Any]) -> str:
    """A schema's own options for llguidance are replaced, since they could let an invalid answer through."""
    options = {"x-guidance": {"whitespace_pattern": rf"[ \n\t]{{1,{_MOST_BLANKS}}}"}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False, allow_nan=False)}"
