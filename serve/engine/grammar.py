"""A request's schema, regex, choices or forced calls as a grammar, which llguidance turns into masks."""

import json
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8_format.errors import Fp8KitError, first_line, require
from fp8_format.models.tokenizer import Tokenizer

from ..params import StructuredOutputs

MAX_GRAMMAR_CHARACTERS = 1 << 18
_WHITESPACE = r"[ \n\t]{1,20}"  # between two parts of JSON: enough to indent, but a model cannot idle in it


class Shape(NamedTuple):
    """What a chat adds to the grammar."""

    thinking: tuple[str, str] | None = None  # the markers of reasoning, which may come first
    begun: bool = False  # the prompt has opened it
    forced: Sequence[dict[str, Any]] = ()  # the tools of calls that must fit their schemas
    parallel: bool = True
    marker: str = ""  # if given, such calls follow it, and the structured answer may take their place


class Constraint:
    """One answer's place in a grammar."""

    def __init__(self, matcher: Any, start: int) -> None:
        """`start` is the position of the answer's first token."""
        self._matcher, self._next = matcher, start

    def consume(self, position: int, token: int) -> None:
        """A token may be given twice: when the next draw needs it, and when it is appended."""
        if position == self._next:
            self._matcher.consume_token(token)
            self._next += 1

    def allowed(self) -> np.ndarray:
        """A byte for each token, which is 0 if it may not come next."""
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)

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
        self._lock = threading.Lock()

    def compile(self, structured: StructuredOutputs | None, shape: Shape) -> Any:
        """A matcher, of which each answer takes a copy."""
        require("structured output or a forced tool call", "llguidance")
        import llguidance

        with self._lock:
            self._tokens = self._tokens or self._read_tokens()
        try:
            grammar = self._lark(structured, shape)
            grammar.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise Fp8KitError(f"the schema is not valid JSON: {first_line(error)}") from None
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise Fp8KitError(
                f"a request's schemas, regex or choices may have {MAX_GRAMMAR_CHARACTERS} characters in all"
            )
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(
            self._tokens, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits
        )
        matcher.compute_bitmask()  # the first is the costliest, and its work is kept
        if matcher.is_error():
            cause = re.split(r"\n +\d+ \||\. Enable ", re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()))[0]
            raise Fp8KitError(f"the schema or regex cannot be used: {' '.join(cause.split())[:300]}")
        return matcher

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
        if not shape.thinking:
            return "\n".join(["start: either", *rules])
        opening, closing = map(self._spelled, shape.thinking)
        # Text never matches a control token, but may well spell a plain marker.
        rules.append(f"thought{'[lazy]' * closing.startswith(chr(34))}: /(?s:.*)/ {closing}")
        thought = r"thought /\s{1,4}/?"
        return "\n".join([f"start: {thought if shape.begun else f'({opening} {thought})?'} either", *rules])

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
        rules += [f'call{index}: {head} arguments{index} "}}"', f"arguments{index}: {_json(schema)}"]
    return "\n".join(rules)


def _structured(structured: StructuredOutputs | None) -> str:
    from llguidance import regex_to_lark

    assert structured is not None
    if structured.choice is not None:
        return "answer: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in structured.choice)
    if structured.regex is not None:
        return f"answer: /{regex_to_lark(structured.regex)}/"
    schema = json.loads(structured.json) if isinstance(structured.json, str) else structured.json
    return f"answer: {_json({'type': 'object'} if schema is None else {**schema})}"


def _json(schema: dict[str, Any]) -> str:
    """A schema's own options for llguidance are replaced, since they could let an invalid answer through."""
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False, allow_nan=False)}"
