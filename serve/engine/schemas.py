"""Rewrites a JSON schema, as zod or pydantic wrote it, into one that llguidance can enforce."""

import itertools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")  # llguidance's
_NOTES = {"title", "description", "default", "examples", "format", "$comment"}
_HOLD_ONE = ("additionalProperties", "items", "additionalItems", "propertyNames")
_HOLD_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BEYOND_A_GRAMMAR = (
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else", "pattern", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
# The starts of zod's pattern for an email address and pydantic's for a decimal, and the same with no lookahead.
_LOOKAHEADS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)": r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*",
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$",
}
_MOST_BRANCHES = 256  # of a union, since each two are compared
_MOST_DEPTH = 4  # of unions within unions


def enforceable(schema: Schema) -> Schema:
    """Whatever fits the result fits `schema`. What cannot be rewritten so is left for llguidance to refuse."""
    root: Schema = json.loads(json.dumps(schema, allow_nan=False))
    nodes = list(_nodes(root))
    for node in nodes:
        if "/oneOf/" in str(node.get("$ref")):  # that path may be renamed below
            node["$ref"] = _define(root, _target(root, node["$ref"])) or node["$ref"]
        _simplify(node)
        _rewrite_names(root, node)
    for node in nodes:
        _require_tags(root, node)
    return root


def loosened(schema: Schema) -> Schema:
    """Without the keywords that a grammar may be unable to follow, so it allows more than `schema` does."""
    root = enforceable(schema)
    for node in list(_nodes(root)):
        for keyword in _BEYOND_A_GRAMMAR:
            node.pop(keyword, None)
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
    return root


def _nodes(node: Any) -> Iterator[Schema]:
    """The schema and those within it. A property's name or a constant is never taken for a keyword."""
    if not isinstance(node, dict):
        return
    yield node
    for keyword, value in node.items():
        children: Any = ()
        if keyword in _HOLD_A_LIST and isinstance(value, list):
            children = value
        elif keyword in _HOLD_BY_NAME and isinstance(value, dict):
            children = value.values()
        elif keyword in _HOLD_ONE:
            children = [value]
        for child in children:
            yield from _nodes(child)


def _target(root: Schema, reference: Any) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step)] if isinstance(node, list) else node[step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _resolved(root: Schema, node: Any) -> Any:
    if isinstance(node, dict) and node.keys() - _NOTES == {"$ref"}:
        return _target(root, node["$ref"])
    return node


def _define(root: Schema, node: Any) -> str | None:
    """A reference to it."""
    definitions = root.setdefault("$defs", {})
    if node is None or not isinstance(definitions, dict):
        return None
    name = next(name for count in itertools.count(len(definitions)) if (name := f"part{count}") not in definitions)
    definitions[name] = node
    return f"#/$defs/{name}"


def _simplify(node: Schema) -> None:
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]  # JSON Schema makes an unknown format a mere note
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if isinstance(node.get("anyOf"), list):  # zod 3 writes an optional value as "nothing, or this"
        node["anyOf"] = [False if branch == {"not": {}} else branch for branch in node["anyOf"]]
    for start, plain in _LOOKAHEADS.items():
        if isinstance(node.get("pattern"), str) and node["pattern"].startswith(start):
            node["pattern"] = plain + node["pattern"].removeprefix(start)


def _rewrite_names(root: Schema, node: Schema) -> None:
    """Says `propertyNames` with the keywords for properties."""
    names = _resolved(root, node.get("propertyNames"))
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    asked = names.keys() - _NOTES - {"type"}
    limit: Schema
    if not asked:
        del node["propertyNames"]
        return
    if asked in ({"enum"}, {"const"}):
        limit = {"properties": {name: True for name in _constants(names) if isinstance(name, str)}}
    elif asked == {"pattern"}:
        limit = {"patternProperties": {names["pattern"]: True}}
    elif asked <= {"minLength", "maxLength"}:
        length = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        limit = {"patternProperties": {length: True}}
    else:
        return  # llguidance takes no two patterns that overlap
    del node["propertyNames"]
    node["allOf"] = [*node.get("allOf", ()), limit | {"additionalProperties": False}]


def _constants(node: Any) -> list[Any]:
    if not isinstance(node, dict):
        return []
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _branches(root: Schema, union: Schema, depth: int = 0) -> Iterator[Any]:
    for given in union["oneOf"]:
        branch = _resolved(root, given)
        if isinstance(branch, dict) and branch.keys() - _NOTES - {"discriminator"} == {"oneOf"} and depth < _MOST_DEPTH:
            yield from _branches(root, branch, depth + 1)
        else:
            yield branch


def _require_tags(root: Schema, node: Schema) -> None:
    """A tag with a default is optional, and an object without it fits several branches. With it, just one."""
    if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return
    branches = list(itertools.islice(_branches(root, node), _MOST_BRANCHES + 1))
    if len(branches) > _MOST_BRANCHES or not all(_has_properties(branch) for branch in branches):
        return
    tags = [
        {name: values for name, value in branch["properties"].items() if (values := _constants(_resolved(root, value)))}
        for branch in branches
    ]
    needed: list[list[str]] = [[] for _ in branches]
    for first, second in itertools.combinations(range(len(branches)), 2):
        tag = _telling_tag(tags[first], tags[second])
        if tag is None:
            return
        needed[first].append(tag)
        needed[second].append(tag)
    del node["oneOf"]
    node.pop("discriminator", None)  # llguidance cannot follow a cycle through a union with other keys
    node["anyOf"] = alternatives = []
    for branch, names in zip(branches, needed, strict=True):
        # A copy, since the branch may also be used alone. By reference, since it may hold this union.
        tagged = {key: value for key, value in branch.items() if key != "$defs"}
        tagged["required"] = list(dict.fromkeys([*branch.get("required", ()), *names]))
        alternatives.append({"$ref": _define(root, tagged)})


def _has_properties(node: Any) -> bool:
    return isinstance(node, dict) and node.get("type") == "object" and isinstance(node.get("properties"), dict)


def _telling_tag(first: dict[str, list[Any]], second: dict[str, list[Any]]) -> str | None:
    for name, values in first.items():
        if name in second and set(values).isdisjoint(second[name]):
            return name
    return None
