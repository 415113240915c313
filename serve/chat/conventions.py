"""Finds how a model writes tool calls and reasoning, by trying its chat template."""

import json
import re
from typing import Any

from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.conversation import REASONING_FIELDS, SAMPLE_ARGUMENTS, SAMPLE_TOOLS
from fp8_format.models.tokenizer import Tokenizer

from .formats import THINKING, TOOL_FORMATS, Thinking, ToolFormat
from .reader import Reader, Reading, Template, read_whole


class ChatConventions:
    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> None:
        """A parser that is named comes first, then the tokenizer's own response template, then what a trial shows."""
        self._tokenizer = tokenizer
        named = tool_parser or reasoning_parser
        self.own: Template | None = None if named else getattr(tokenizer.backend, "response_template", None)
        if self.own:
            try:
                Reader(Reading(self.own, "", []))
            except (ValueError, TypeError) as error:
                remedy = "name a --tool-call-parser or --reasoning-parser in its place"
                raise Fp8KitError(f"the response_template cannot be read ({first_line(error)}): {remedy}") from None
        self.thinking = THINKING.get(reasoning_parser) if reasoning_parser else self._find_thinking()
        trial = tokenizer.conversations
        self.shows_tools, self.parallel, prompt = trial.shows_tools, trial.parallel, trial.sample_prompt
        written = trial.sample_call and _answer_in(trial.sample_call, prompt, tokenizer)
        self.tools = TOOL_FORMATS[tool_parser] if tool_parser else None if self.own else _find_format(written, prompt)

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools or (self.own and "tool_calls" in self.own["fields"]))

    def _find_thinking(self) -> Thinking | None:
        if self.own:
            field: Any = next((self.own["fields"][name] for name in REASONING_FIELDS if name in self.own["fields"]), {})
            markers = field.get("open"), field.get("close")
            return Thinking(*markers) if all(isinstance(each, str) for each in markers) else None
        template = str(self._tokenizer.backend.chat_template)
        return next((each for each in THINKING.values() if each.close in template or each.open in template), None)


def template_for(tools: ToolFormat | None, thinking: Thinking | None) -> Template:
    fields: dict[str, Any] = {"content": {}}
    if thinking:
        # Some models begin a call without closing their reasoning.
        close = re.escape(thinking.close) + (f"|(?={re.escape(tools.marker)})" if tools and tools.marker else "")
        fields["reasoning"] = {"open_pattern": rf"^\s{{0,8}}{re.escape(thinking.open)}", "close_pattern": close}
    start = f"(?:^|(?<={re.escape(thinking.close)}))" if thinking else "^"  # of the answer proper
    for index, field in enumerate(tools.fields if tools else ()):
        fields[f"calls {index}"] = field | {"open_pattern": field["open_pattern"].replace("^", start)}
    return {"start_anchor_pattern": "^", "fields": fields}


def _answer_in(text: str, prompt: str, tokenizer: Tokenizer) -> str:
    """What follows the prompt, from the start of the word where they part, up to the token that ends the turn."""
    start = next((at for at, pair in enumerate(zip(text, prompt, strict=False)) if pair[0] != pair[1]), len(prompt))
    start = start if start == len(prompt) else max(text.rfind(each, 0, start) + 1 for each in ">]\n")
    ends = [token for token in tokenizer.control_tokens.values() if text.rstrip().endswith(token)]
    patterns = str([each.fields for each in TOOL_FORMATS.values()]).replace("\\", "")
    return text[start:].rstrip().removesuffix(max((end for end in ends if end not in patterns), key=len, default=""))


def _find_format(written: str, prompt: str) -> ToolFormat | None:
    """That which reads the sample call back, leaving least over. With no sample, that which the prompt asks for."""
    if not written:
        return next((each for each in TOOL_FORMATS.values() if each.written and each.marker in prompt), None)
    read = [
        (each, read_whole(Reading(template_for(each, None), "", SAMPLE_TOOLS), written))
        for each in TOOL_FORMATS.values()
    ]
    right = [
        (each, piece)
        for each, piece in read
        if [json.loads(call.arguments) for call in piece.calls] == [SAMPLE_ARGUMENTS]
    ]
    return min(right, key=lambda found: len(found[1].content), default=(None,))[0]
