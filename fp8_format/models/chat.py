"""Renders a conversation through a model's chat template, and refuses one that the template would lose words of."""

import contextlib
import itertools
import json
import re
from functools import partial
from typing import Any

from ..errors import Fp8KitError, first_line
from .control import IMAGE_MARKS, map_texts

Messages = list[dict[str, Any]]

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # each is some template's name for it
_ROLES = ("user", "system", "assistant")
_PROBES = (("user",), ("system", "user"), ("user", "assistant", "user"))
# Stands in for a message's text. It is all digits, so that no filter of a template changes it.
_MARK = "90817{:09}71809"
_MARKS = re.compile(r"90817\d{9}71809")


class ChatTemplate:
    def __init__(self, backend: Any) -> None:
        """`backend` is a transformers tokenizer, whose sandbox does the rendering."""
        self._backend = backend
        # Vision models' templates take some roles' text only as a list of parts. A tie goes to plain strings.
        self._as_parts: tuple[str, ...] = ()
        self._thinks_in_parts = False
        most = 0
        for roles in (roles for count in range(4) for roles in itertools.combinations(_ROLES, count)):
            if (passed := self._probes_passed(roles)) > most:
                self._as_parts, most = roles, passed
            if most == len(_PROBES):
                break
        if not most:
            self.render([{"role": "user", "content": "Hello"}], True, {})  # raises the reason
        # Ministral's takes reasoning only as a part of the content.
        part = {"type": "thinking", "thinking": "Sample thought"}
        as_part = self._with_answer({"content": [part, {"type": "text", "text": "Hello"}]})
        if "Sample thought" in as_part and str(part) not in as_part and json.dumps(part) not in as_part:
            fields = dict.fromkeys(REASONING_FIELDS, "Sample thought") | {"content": "Hello"}
            self._thinks_in_parts = "Sample thought" not in self._with_answer(fields)

    def render(self, messages: Messages, reply: bool, variables: dict[str, Any]) -> str:
        self._check(messages, self._as_parts, reply, variables)
        return self._apply(messages, self._as_parts, reply, variables)

    def _with_answer(self, fields: dict[str, Any]) -> str:
        with contextlib.suppress(Fp8KitError):
            messages = [{"role": "user", "content": "Hello"}, {"role": "assistant"} | fields]
            return self._apply(messages, self._as_parts, False, {})
        return ""

    def _probes_passed(self, as_parts: tuple[str, ...]) -> int:
        passed = 0
        for roles in _PROBES:
            with contextlib.suppress(Fp8KitError):
                self._check([{"role": role, "content": "Hello"} for role in roles], as_parts, True, {})
                passed += 1
        return passed

    def _check(self, messages: Messages, as_parts: tuple[str, ...], reply: bool, variables: dict[str, Any]) -> None:
        """With marks, since a template may rightly edit the real text: trim it, or cut an earlier turn's reasoning."""
        marks: dict[str, int] = {}  # with the index of each one's message

        def new_mark(index: int, _text: str) -> str:
            mark = _MARK.format(len(marks))
            marks[mark] = index
            return mark

        marked = list(messages)
        for index, turn in enumerate(messages):
            if turn.get("content") and not turn.get("tool_calls"):  # some drop the words beside a call, by design
                marked[index] = turn | {"content": map_texts(partial(new_mark, index), str(turn["content"]))}
        found = set(_MARKS.findall(self._apply(marked, as_parts, reply, variables)))
        for mark, index in marks.items():
            if mark not in found:
                role = str(messages[index].get("role"))[:40]
                raise Fp8KitError(f"the chat template leaves message {index + 1} (role {role!r}) out of the prompt")

    def _apply(self, messages: Messages, as_parts: tuple[str, ...], reply: bool, variables: dict[str, Any]) -> str:
        def shaped(message: dict[str, Any]) -> dict[str, Any]:
            role, content = message.get("role"), message.get("content")
            if self._thinks_in_parts and role == "assistant" and message.get("thinking"):
                thought = {"type": "thinking", "thinking": message["thinking"]}
                return message | {"content": [thought, *_parts(content or "")]}
            takes_parts = (role if role in _ROLES else "user") in as_parts
            if isinstance(content, str) and (takes_parts or IMAGE_MARKS.search(content)):
                return message | {"content": _parts(content)}
            return message

        try:
            text: str = self._backend.apply_chat_template(
                [*map(shaped, messages)], tokenize=False, add_generation_prompt=reply, **variables
            )
        except Exception as error:  # a template may raise anything
            raise Fp8KitError(f"the chat template refused these messages: {first_line(error)}") from None
        return text


def _parts(content: str) -> list[dict[str, str]]:
    texts = IMAGE_MARKS.split(content)[::2]
    parts = []
    for index, text in enumerate(texts):
        if index:
            parts.append({"type": "image"})
        if text or len(texts) == 1:
            parts.append({"type": "text", "text": text})
    return parts
