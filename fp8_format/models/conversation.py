"""From messages in the API's form to a prompt. The server and calibration both come through here."""

import contextlib
import hashlib
import json
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from ..errors import Fp8KitError
from .chat import REASONING_FIELDS, Messages
from .control import IMAGE_MARKS, ChatText, ControlTokens, image_mark, map_texts

Message = dict[str, Any]

# For a template that asks for calls after one of these markers, but shows no earlier call.
WRITTEN_CALLS = {"<tool_call>": "<tool_call>\n{}\n</tool_call>", "<|tool_call|>": "<|tool_call|>[{}]"}

_HELLO: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hello"}
_NOT_CONTINUED = {"continue_final_message": False}
SAMPLE_ARGUMENTS = {"place": "Sample town", "days": 3}
_PROPERTIES = {"place": {"type": "string", "description": "A"}, "days": {"type": "integer", "description": "B"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["place"]}
_FUNCTION = {"name": "sample_tool", "description": "C", "parameters": _PARAMETERS}
SAMPLE_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Conversations:
    """Finds how a chat template takes tools and calls by trying it, and gives it messages in that form."""

    def __init__(self, render_chat: Callable[..., str], control: ControlTokens) -> None:
        self._render_chat = render_chat
        self._control = control
        self._keeps_late_system = self._shows_late_system_in_place()
        self.needs_reasoning = self._attempt([_HELLO, _ANSWER], False) is None  # in each answer, if only an empty one
        self.sample_prompt = self._trial([]) or ""
        self.shows_tools = "sample_tool" in self.sample_prompt
        self.written_form = next((form for marker, form in WRITTEN_CALLS.items() if marker in self.sample_prompt), "")
        # Most templates take an earlier call's arguments as a dict, some only as JSON, and some show no call at all.
        self.sample_call, self.as_json, self.parallel = "", False, True
        self.shows_only_first_call = False
        for arguments in (SAMPLE_ARGUMENTS, json.dumps(SAMPLE_ARGUMENTS)):
            call = {"id": "abcde1234", "type": "function", "function": {"name": "sample_tool", "arguments": arguments}}
            text = self._trial([call]) or ""
            if "Sample town" in text and str(SAMPLE_ARGUMENTS) not in text:
                self.sample_call, self.as_json = text, isinstance(arguments, str)
                twice = self._trial([call, call])
                self.parallel, self.shows_only_first_call = twice is not None, twice == text
                break

    def render(
        self, messages: Messages, reply: bool, variables: dict[str, Any], written_form: str, placeholder: str = ""
    ) -> ChatText:
        """Each content is a string. Calls that the template would drop are put in `written_form`, or refused.

        A content has an `image_mark` for each of its images, and the template must write one `placeholder` for each.
        """
        continued = len(messages) - 1 if variables.get("continue_final_message") else None
        try:
            turns = [self._turn(message, written_form, index == continued) for index, message in enumerate(messages)]
            variables = {name: self._control.as_text(value) for name, value in variables.items()}
            turns = _with_results_in_order(turns)
            images = [int(number) for turn in turns for number in IMAGE_MARKS.findall(turn["content"])]
            if images:
                turns = self._with_results_images_shown(turns, placeholder)
            text = self._render_adapted(turns, reply, variables)
            if images and (shown := text.count(placeholder)) != len(images):
                fault = "drops" if shown < len(images) else "repeats"
                raise Fp8KitError(f"the chat template {fault} images: it shows {shown} for the {len(images)} given")
            return ChatText(text, images)
        except RecursionError:
            raise Fp8KitError("the messages, the tools or the template's variables are nested too deeply") from None
        except Fp8KitError as error:
            raise Fp8KitError(str(ChatText(str(error)))) from None  # a template may quote the marked text

    def _render_adapted(self, turns: Messages, reply: bool, variables: dict[str, Any]) -> str:
        """Changes no more than the template needs."""
        if self.shows_only_first_call or not self.parallel:
            turns = _with_one_call_a_turn(turns)
        if not self._keeps_late_system:
            turns = _with_late_system_as_text(turns)
        with contextlib.suppress(Fp8KitError):
            return self._render_chat(turns, reply, **variables)
        # The tools are judged alone, so that they read the same in each turn of a conversation.
        if variables.get("tools") and self._attempt([_HELLO], True, **variables | _NOT_CONTINUED) is None:
            variables = variables | {"tools": [_spelled_out(tool) for tool in variables["tools"]]}
        for adapted in (_for_strict_templates, _with_one_text_beside_calls, _with_late_system_as_text, _with_reasoning):
            with contextlib.suppress(Fp8KitError):
                return self._render_chat(turns, reply, **variables)
            turns = adapted(turns)
        return self._render_chat(turns, reply, **variables)

    def _with_results_images_shown(self, turns: Messages, placeholder: str) -> Messages:
        """Many templates take a tool's result only as a string. It then holds what they write for a user's image."""
        if not any(turn["role"] == "tool" and IMAGE_MARKS.search(turn["content"]) for turn in turns):
            return turns
        content = f"Sample0{image_mark(0)}Sample1"
        call = {"id": "abcde1234", "function": {"name": "sample_tool", "arguments": SAMPLE_ARGUMENTS}}
        asked = self._turn({"role": "assistant", "content": "", "tool_calls": [call]}, "{}", False)
        probe = [_HELLO, asked, {"role": "tool", "tool_call_id": call["id"], "content": content}]
        if placeholder in (self._attempt(_with_reasoning(probe), True, tools=SAMPLE_TOOLS) or ""):
            return turns
        shown = self._attempt([{"role": "user", "content": content}], True) or ""
        between = shown.partition("Sample0")[2].partition("Sample1")[0]
        written = between if placeholder in between else placeholder
        return [
            turn | {"content": written.join(IMAGE_MARKS.split(turn["content"])[::2])}
            if turn["role"] == "tool"
            else turn
            for turn in turns
        ]

    def _attempt(self, messages: Messages, reply: bool, /, **variables: Any) -> str | None:
        with contextlib.suppress(Fp8KitError):
            return self._render_chat(messages, reply, **variables)
        return None

    def _shows_late_system_in_place(self) -> bool:
        """Templates also refuse such a message, drop it, or move it to the top."""
        roles = ("system", "user", "assistant", "system", "user")
        probe = [{"role": role, "content": f"Sample{index}"} for index, role in enumerate(roles)]
        for messages in (probe, probe[1:]):
            text = self._attempt(messages, True) or ""
            if not 0 <= text.find("Sample2") < text.find("Sample3") < text.find("Sample4"):
                return False
        return True

    def _trial(self, calls: list[Message]) -> str | None:
        messages = [_HELLO]
        if calls:
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        if self.needs_reasoning:
            messages = _with_reasoning(messages)
        return self._attempt(messages, not calls, tools=SAMPLE_TOOLS)

    def _turn(self, given: Message, written_form: str, continued: bool) -> Message:
        """Strings are marked as text only once they are whole, so arguments are decoded first."""
        as_text, role, calls = self._control.as_text, given["role"], given.get("tool_calls")
        message = as_text(_without(given, "content", "tool_calls")) | {"role": role}
        if reasoning := reasoning_of(message):
            message |= dict.fromkeys(REASONING_FIELDS, reasoning)
        if role == "assistant":
            as_answer = partial(self._control.as_answer, may_think=not reasoning, continued=continued)
            content = map_texts(as_answer, given["content"])
        else:
            content = map_texts(as_text, given["content"])
        if not calls:
            return given | message | {"content": content}
        functions = as_text([_earlier_call(call) for call in calls])
        if not self.sample_call:
            return message | {"content": content + _written(functions, written_form)}
        if self.as_json:
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        pairs = zip(as_text(calls), functions, strict=True)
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


def _with_results_in_order(turns: Messages) -> Messages:
    """That of their calls. Agents send them as they finish, but most templates show no id to pair them by."""
    ordered: Messages = []
    for role, run in groupby(turns, itemgetter("role")):
        group = list(run)
        if role == "tool" and ordered:
            places = {str(call.get("id")): index for index, call in enumerate(ordered[-1].get("tool_calls") or [])}
            if all(str(result.get("tool_call_id")) in places for result in group):
                group.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += group
    return ordered


def _with_one_call_a_turn(turns: Messages) -> Messages:
    """For templates that refuse a second call or drop it. Each further call goes just before its own result."""
    single: Messages = []
    rest = deque(turns)
    while rest:
        turn = rest.popleft()
        calls = turn.get("tool_calls") or []
        if len(calls) < 2:
            single.append(turn)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        for index, call in enumerate(calls):
            speaker = {"role": "assistant", "content": ""} if index else turn
            single += [speaker | {"tool_calls": [call]}, *results[index : index + 1]]
        single += results[len(calls) :]
    return single


def _with_one_text_beside_calls(turns: Messages) -> Messages:
    """GPT-OSS's template refuses content and reasoning together there, and shows either as reasoning."""

    def joined(turn: Message) -> Message:
        if not (turn.get("tool_calls") and turn["content"] and reasoning_of(turn)):
            return turn
        return turn | dict.fromkeys(REASONING_FIELDS, f"{reasoning_of(turn)}\n\n{turn['content']}") | {"content": ""}

    return [joined(turn) for turn in turns]


def _with_reasoning(turns: Messages) -> Messages:
    """A template may demand the field of every answer, even if it is empty."""
    return [dict.fromkeys(REASONING_FIELDS, "") | turn if turn["role"] == "assistant" else turn for turn in turns]


def _with_late_system_as_text(turns: Messages) -> Messages:
    """Each system message after the opening ones joins the user's or tool's message beside it, and so keeps its place.

    A user's turn of its own would break the alternation of roles, and make templates drop a tool loop's reasoning.
    """
    placed: Messages = []
    waiting: list[str] = []  # those that follow an answer
    for role, run in groupby(turns, itemgetter("role")):
        if role == "system" and placed:
            text = "\n\n".join(f"System: {turn['content']}" for turn in run)
            if placed[-1]["role"] in ("user", "tool"):
                placed[-1] = placed[-1] | {"content": f"{placed[-1]['content']}\n\n{text}"}
            else:
                waiting.append(text)
            continue
        turn, *others = run
        if waiting and role in ("user", "tool"):
            turn = turn | {"content": "\n\n".join([*waiting, turn["content"]])}
        elif waiting:
            placed.append({"role": "user", "content": "\n\n".join(waiting)})
        placed += [turn, *others]
        waiting = []
    if waiting:
        placed.append({"role": "user", "content": "\n\n".join(waiting)})
    return placed


def _spelled_out(tool: Any) -> Any:
    """With the optional fields that some templates take for granted."""
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        return tool
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties") or {}, dict):
        described = {
            name: value | {"description": value.get("description") or ""} if isinstance(value, dict) else value
            for name, value in properties.items()
        }
        parameters = parameters | {"properties": described, "required": parameters.get("required") or []}
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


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
