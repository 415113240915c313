"""Arguments that a model writes as bare text. Only the tool's schema tells that `2` is a number."""

import ast
import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import regex

Types = frozenset[str] | None  # None where the schema says nothing

_KINDS = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them, and so as models learn them
_MOST_STEPS = 2000  # through one schema for one argument: references may form cycles, or multiply
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def typed(text: str, types: Types) -> str:
    """JSON for the text. It is a string unless it spells a value of another type that is allowed."""
    spelled = PYTHON_WORDS.get(text.strip(), text.strip())
    with contextlib.suppress(*_UNREADABLE):
        value = _value(spelled)
        kind = _KINDS[type(value)]
        if isinstance(value, float) and types and "fraction" not in types and "string" in types:
            kind = "string"
        if kind != "string" and (types is None or kind in types):
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return json.dumps(text, ensure_ascii=False)


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    if not text.startswith(("[", "{")):
        raise ValueError("no literal")
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text)
    if not isinstance(value, list | dict):
        raise ValueError("no literal of JSON's")
    return value


class ArgumentTypes:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema
        self._steps = 0

    def of(self, key: str, earlier: Mapping[str, Any]) -> Types:
        """The `earlier` arguments may tell which branch of a union is meant."""
        self._steps = 0
        with contextlib.suppress(*_UNREADABLE, AttributeError, LookupError, regex.error, TimeoutError):
            return self._types(self._root, key, earlier)
        return None  # the schema is invalid

    def declares(self, key: str) -> bool:
        properties = self._root.get("properties")
        return isinstance(properties, Mapping) and key in properties

    def _types(self, schema: Any, key: str | None, earlier: Mapping[str, Any]) -> Types:
        """Of the schema's property `key`, or with None of the schema itself."""
        self._steps += 1
        if not isinstance(schema, Mapping) or self._steps > _MOST_STEPS:
            return None
        if key is None:
            demands = [_own_types(schema)]
        else:
            demands = [self._types(inner, None, {}) for inner in _property_schemas(schema, key)]
        demands += [self._types(inner, key, earlier) for inner in schema.get("allOf", ())]
        if "$ref" in schema:
            demands.append(self._types(self._target(schema), key, earlier))
        for union in ("anyOf", "oneOf"):
            branches = [branch for branch in schema.get(union, ()) if not self._excluded(branch, earlier)]
            options = [self._types(branch, key, earlier) for branch in branches]
            known = [option for option in options if option is not None]
            if known and (key is not None or len(known) == len(options)):
                demands.append(frozenset().union(*known))
        stated = [demand for demand in demands if demand is not None]
        if not stated:
            return None
        types = frozenset.intersection(*stated)
        return types | {"null"} if key is None and schema.get("nullable") else types

    def _target(self, schema: Mapping[str, Any]) -> Any:
        target: Any = self._root
        for step in unquote(schema["$ref"]).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target

    def _excluded(self, branch: Any, earlier: Mapping[str, Any]) -> bool:
        if not earlier or not isinstance(branch, Mapping):
            return False
        properties = (self._target(branch) if "$ref" in branch else branch).get("properties", {})
        tags = {key: _values(properties[key]) for key in earlier if isinstance(properties.get(key), Mapping)}
        return any(values and earlier[key] not in values for key, values in tags.items())


def _property_schemas(schema: Mapping[str, Any], key: str) -> Iterator[Any]:
    patterns = schema.get("patternProperties", {})
    matching = [inner for source, inner in patterns.items() if regex.search(source, key, timeout=0.05)]
    yield from matching
    if key in schema.get("properties", {}):
        yield schema["properties"][key]
    elif not matching:
        yield schema.get("additionalProperties")


def _values(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _own_types(schema: Mapping[str, Any]) -> Types:
    """An integer is a `number`, and any other number is a `fraction` too."""
    stated = schema.get("type", [])
    names = {stated} if isinstance(stated, str) else set(stated)
    if values := _values(schema):
        names = {"integer" if type(value) is int else _KINDS[type(value)] for value in values}
    if "number" in names:
        names.add("fraction")
    return frozenset("number" if name == "integer" else name for name in names) or None
