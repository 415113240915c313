"""Tools and calls of them, from the forms that datasets have to the one that chat templates take."""

import contextlib
import json
from decimal import Decimal
from typing import Any

from ..errors import Fp8KitError
from ..models.chat import Messages
from ..models.tokenizer import Tokenizer


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name": ...}}. A list, or any of its items, may be JSON text."""
    items = _parsed(value)
    tools = []
    for item in map(_parsed, items if isinstance(items, list) else [items]):
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Fp8KitError("each tool and each tool call needs a function's name")
        bare = {key: part for key, part in function.items() if key not in ("id", "type")}
        tools.append({"type": "function", "function": bare} | ({"id": item["id"]} if "id" in item else {}))
    return tools


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = read_tools(value)
    for call in calls:
        call["function"]["arguments"] = _parsed(call["function"].get("arguments") or {})
    return calls


def render(tokenizer: Tokenizer, turns: Messages, tools: list[Any]) -> str:
    """Most templates take a call's arguments as a dict, and some only as JSON. For the rest, calls become text."""
    reply, variables = turns[-1]["role"] in ("user", "tool"), {"tools": tools} if tools else {}
    if calls := [call["function"] for turn in turns for call in turn.get("tool_calls", ())]:
        for form in (turns, [*map(_with_json_arguments, turns)]):
            with contextlib.suppress(Fp8KitError):
                text = tokenizer.render_chat(form, reply, **variables)
                printed = any(call["arguments"] and str(call["arguments"]) in text for call in calls)
                if not printed and _shows_calls(tokenizer, form, reply, variables):
                    return text
    return tokenizer.render_chat([*map(with_written_calls, turns)], reply, **variables)


def with_written_calls(turn: dict[str, Any]) -> dict[str, Any]:
    written = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
    rest = {key: part for key, part in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *written]))}


def _shows_calls(tokenizer: Tokenizer, turns: Messages, reply: bool, variables: dict[str, Any]) -> bool:
    mark = "sample_tool_90817"  # a real name may also be in the list of tools
    return mark in tokenizer.render_chat([_changed(turn, "name", lambda _: mark) for turn in turns], reply, **variables)


def _with_json_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    return _changed(turn, "arguments", lambda arguments: json.dumps(arguments, ensure_ascii=False))


def _changed(turn: dict[str, Any], key: str, change: Any) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {key: change(call["function"][key])}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _parsed(value: Any) -> Any:
    """Without nulls, since Arrow gives each object every key that any other in its column has."""

    def plain(other: Any) -> Any:
        return float(other) if isinstance(other, Decimal) else str(other)

    try:
        text = value if isinstance(value, str) else json.dumps(value, default=plain)
        return json.loads(text, strict=False, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None})
    except (ValueError, TypeError, RecursionError):
        raise Fp8KitError("its tools, tool calls or their arguments are not valid JSON") from None
