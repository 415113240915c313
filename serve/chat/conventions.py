"""Finds how a model writes tool calls and reasoning, by trying its chat template."""

import contextlib
import json
import re
from typing import Any

from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.tokenizer import Tokenizer

from .formats import THINKING, TOOL_FORMATS, Thinking, ToolFormat
from .reader import REASONING_FIELDS, Reader, Reading, Template, read_whole

_ARGUMENTS = {"place": "Sample town", "days": 3}
_PROPERTIES = {"place": {"type": "string", "description": "A"}, "days": {"type": "integer", "description": "B"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["place"]}
_TOOLS = [{"type": "function", "function": {"name": "sample_tool", "description": "C", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "Hello"}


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
        prompt = self._render([_QUESTION], True) or ""
        self.shows_tools = "sample_tool" in prompt
        # Most templates take an earlier call's arguments as a dict, some only as JSON, and some show no call at all.
        self.arguments_as: type | None = None
        written, self.parallel = "", True
        for kind, arguments in ((dict, _ARGUMENTS), (str, json.dumps(_ARGUMENTS))):
            call = {"id": "abcde1234", "type": "function", "function": {"name": "sample_tool", "arguments": arguments}}
            text = self._render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], False) or ""
            if "Sample town" in text and str(_ARGUMENTS) not in text:
                self.arguments_as, written = kind, _answer_in(text, prompt, tokenizer)
                twice = {"role": "assistant", "content": "", "tool_calls": [call, call]}
                self.parallel = self._render([_QUESTION, twice], False) is not None
                break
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

    def _render(self, messages: list[dict[str, Any]], reply: bool) -> str | None:
        with contextlib.suppress(Fp8KitError):
            return self._tokenizer.render_chat(messages, reply, tools=_TOOLS)
        return None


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
        (each, read_whole(Reading(template_for(each, None), "", _TOOLS), written)) for each in TOOL_FORMATS.values()
    ]
    right = [
        (each, piece) for each, piece in read if [json.loads(call.arguments) for call in piece.calls] == [_ARGUMENTS]
    ]
    return min(right, key=lambda found: len(found[1].content), default=(None,))[0]
