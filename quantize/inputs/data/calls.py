"""Tools and calls of them, from the forms that datasets have to the one that chat templates take."""

import json
from typing import Any

from fp8_format.errors import Fp8KitError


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


def _parsed(value: Any) -> Any:
    """Without nulls, since Arrow gives each object every key that any other in its column has."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        return json.loads(text, strict=False, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None})
    except (ValueError, TypeError, RecursionError):
        raise Fp8KitError("its tools, tool calls or their arguments are not valid JSON") from None
