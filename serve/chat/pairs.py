"""Arguments that a model writes as tagged pairs of text. Only the tool's schema tells that `2` is a number."""

import contextlib
import json
import re
from functools import reduce
from typing import Any

_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them, and so as models learn them


def read_pairs(text: str, pattern: str, schema: dict[str, Any]) -> dict[str, Any]:
    """`pattern` has the groups `key` and `value`, and `string` if the format says which values are strings."""
    if re.sub(pattern, "", text, flags=re.DOTALL).strip():
        raise ValueError("some of the call is no pair")
    arguments = {}
    for pair in (found.groupdict() for found in re.finditer(pattern, text, re.DOTALL)):
        stated = {"true": {"string"}, "false": {*_TYPES.values()}}.get(pair.get("string") or "")
        types = stated or _types(schema.get("properties", {}).get(pair["key"], {}), schema)
        arguments[pair["key"]] = _typed(pair["value"], types)
    return arguments


def _typed(text: str, types: set[str]) -> Any:
    with contextlib.suppress(ValueError):
        value = json.loads(_PYTHON.get(text.strip(), text))
        kind = _TYPES[type(value)]
        if kind != "string" and (kind in types or not types or (kind == "integer" and "number" in types)):
            return value
    return text


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Empty if it says nothing of them."""
    if not isinstance(schema, dict):
        return set()
    stated, values = schema.get("type", []), schema.get("enum", [schema["const"]] if "const" in schema else [])
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    inner += [reduce(dict.get, schema["$ref"].split("/")[1:], root)] if "$ref" in schema else []  # type: ignore[arg-type]
    own = {*([stated] if isinstance(stated, str) else stated), *(_TYPES[type(value)] for value in values)}
    return own.union(*(_types(each, root) for each in inner))
