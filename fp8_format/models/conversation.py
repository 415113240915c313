"""From messages in the API's form to a prompt. The server and calibration both come through here."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any

from ..errors import Fp8KitError
from .chat import Messages

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # each is some template's name for it
# For a template that asks for calls after one of these markers, but shows no earlier call.
WRITTEN_CALLS = {"<tool_call>": "<tool_call>\n{}\n</tool_call>", "<|tool_call|>": "<|tool_call|>[{}]"}

SAMPLE_ARGUMENTS = {"place": "Sample town", "days": 3}
_PROPERTIES = {"place": {"type": "string", "description": "A"}, "days": {"type": "integer", "description": "B"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["place"]}
_FUNCTION = {"name": "sample_tool", "description": "C", "parameters": _PARAMETERS}
SAMPLE_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Conversations:
    """Finds how a chat template takes tools and calls by trying it, and gives it messages in that form."""

    def __init__(self, render_chat: Callable[..., str]) -> None:
        self._render_chat = render_chat
        self.sample_prompt = self._trial([]) or ""
        self.shows_tools = "sample_tool" in self.sample_prompt
        self.written_form = next((form for marker, form in WRITTEN_CALLS.items() if marker in self.sample_prompt), "")
        # Most templates take an earlier call's arguments as a dict, some only as JSON, and some show no call at all.
        self.sample_call, self._as_json, self.parallel = "", False, True
        self.shows_only_first_call = False
        for arguments in (SAMPLE_ARGUMENTS, json.dumps(SAMPLE_ARGUMENTS)):
            call = {"id": "abcde1234", "type": "function", "function": {"name": "sample_tool", "arguments": arguments}}
            text = self._trial([call]) or ""
            if "Sample town" in text and str(SAMPLE_ARGUMENTS) not in text:
                self.sample_call, self._as_json = text, isinstance(arguments, str)
                twice = self._trial([call, call])
                self.parallel, self.shows_only_first_call = twice is not None, twice == text
                break

    def render(self, messages: Messages, reply: bool, variables: dict[str, Any], written_form: str) -> str:
        """If the template shows no calls, they go into the text in `written_form`, or are refused without one."""
        turns = [self._turn(message, written_form) for message in messages]
        for adapted in (_for_strict_templates, _with_one_text_beside_calls):
            with contextlib.suppress(Fp8KitError):
                return self._render_chat(turns, reply, **variables)
            turns = adapted(turns)
        return self._render_chat(turns, reply, **variables)

    def _trial(self, calls: list[Message]) -> str | None:
        messages: Messages = [{"role": "user", "content": "Hello"}]
        if calls:
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        with contextlib.suppress(Fp8KitError):
            return self._render_chat(messages, not calls, tools=SAMPLE_TOOLS)
        return None

    def _turn(self, message: Message, written_form: str) -> Message:
        if reasoning := reasoning_of(message):
            message = message | dict.fromkeys(REASONING_FIELDS, reasoning)
        if not (calls := message.get("tool_calls")):
            silent = message.get("content") is None and message["role"] in ("assistant", "tool")
            return message | {"content": "" if silent else _content(message.get("content"))}
        if not isinstance(calls, list):
            raise Fp8KitError("tool_calls must be a list")
        content, functions = _content(message.get("content") or ""), [_earlier_call(call) for call in calls]
        if not self.sample_call:
            return _without(message, "tool_calls") | {"content": content + _written(functions, written_form)}
        if self._as_json:
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        pairs = zip(calls, functions, strict=True)
        calls = [call | {"type": "function", "function": function} for call, function in pairs]
        return message | {"content": content, "tool_calls": calls}


def reasoning_of(message: Message) -> str:
    texts = (message.get(key) for key in REASONING_FIELDS)
    return next((text for text in texts if text and isinstance(text, str)), "")


def function_of(item: Any, what: str) -> dict[str, Any]:
    if not (
        isinstance(item, dict) and item.get("type", "function") == "function" and isinstance(item.get("function"), dict)
    ):
        raise Fp8KitError(f'{what} must be {{"type": "function", "function": {{"name": ...}}}}')
    return item["function"]


def _written(functions: list[dict[str, Any]], form: str) -> str:
    if not form:
        raise Fp8KitError("this model's chat template would drop the earlier tool_calls: pass --chat-template")
    texts = [json.dumps(function, ensure_ascii=False) for function in functions]
    return form.format(", ".join(texts)) if "[{}]" in form else "\n".join(map(form.format, texts))


def _for_strict_templates(turns: Messages) -> Messages:
    """Some take only one system message, and Mistral's only ids of nine letters and digits."""

    def short(item: Message, key: str) -> Message:
        return item | {key: hashlib.sha256(ascii(item.get(key)).encode()).hexdigest()[:9]}

    count = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    strict = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in turns[:count])}] if count else []
    for turn in turns[count:]:
        if turn["role"] == "tool":
            turn = short(turn, "tool_call_id")
        if turn.get("tool_calls"):
            turn = turn | {"tool_calls": [short(call, "id") for call in turn["tool_calls"]]}
        strict.append(turn)
    return strict


def _with_one_text_beside_calls(turns: Messages) -> Messages:
    """GPT-OSS's template takes content or reasoning there, and refuses both."""
    return [_without(turn, *REASONING_FIELDS) if turn.get("tool_calls") and turn["content"] else turn for turn in turns]


def _without(message: Message, *unwanted: str) -> Message:
    return {key: value for key, value in message.items() if key not in unwanted}


def _earlier_call(call: Any) -> dict[str, Any]:
    function = function_of(call, "each of a message's tool_calls")
    try:
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or not isinstance(function.get("name"), str):
        raise Fp8KitError("each of a message's tool_calls needs a name, and a JSON object as its arguments")
    return {"name": function["name"], "arguments": arguments}


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Fp8KitError("a message's content must be a string or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise Fp8KitError(f"content of type {str(part.get('type'))[:40]!r} is not supported: only text parts are")
    return "\n".join(part["text"] for part in content)
