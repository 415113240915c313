"""Schemas as zod and pydantic write them. Answers are random walks through the masks, judged by the schema as given."""

import json
import random
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from models import EOS
from serve.engine.grammar import Constraint, Grammars, Shape
from serve.params import StructuredOutputs


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool = True


class Box(BaseModel):
    kind: Literal["box", "crate"] = "box"
    inside: "Annotated[Cat | Box, Field(discriminator='kind')] | None" = None


def of(kind):
    return TypeAdapter(kind).json_schema()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}}


TAGGED = of(Annotated[Cat | Box, Field(discriminator="kind")])
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
INLINE = [{"type": "object", "properties": {"k": {"const": tag, "default": tag}}} for tag in "ab"]
# Each schema, and an answer that must be possible.
SCHEMAS = {
    "record": (record({"type": "string"}), {"a": True, "b": False}),
    "record by pattern": (record({"type": "string", "pattern": "^[ab]+$"}), {"ab": True}),
    "dict by literal": (of(dict[Literal["a", "b"], bool]), {"a": True, "b": False}),
    "dict by length": (of(dict[Annotated[str, Field(min_length=2)], bool]), {"abc": True}),
    "format": (of(Path), "a/b"),
    "keywords as names": ({"properties": {"format": {"const": {"format": "a"}}}}, {"format": {"format": "a"}}),
    "tagged": (TAGGED, {"kind": "crate", "inside": {"kind": "cat"}}),
    "into a union": (
        {"type": "array", "prefixItems": [{"oneOf": INLINE}], "items": {"$ref": "#/prefixItems/0/oneOf/1"}},
        [{"k": "a"}, {}],
    ),
    "email": ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@c.org"),
    "decimal": (of(Decimal), "-1.50"),
    "optional": ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True),
}


@pytest.fixture(scope="module")
def grammars(tiny):
    return Grammars(Tokenizer(open_source(tiny())), 260, {EOS})


def allows(grammar, value):
    constraint = Constraint(grammar, 0)
    for position, token in enumerate(json.dumps(value).encode()):
        if not constraint.allowed()[token]:
            return False
        constraint.consume(position, token)
    return bool(constraint.allowed()[EOS])


def walk(grammar, rng):
    constraint, text = Constraint(grammar, 0), b""
    while len(text) < 300:
        allowed = constraint.allowed()
        if allowed[EOS]:
            return json.loads(text)
        tokens = np.flatnonzero(allowed[:256]).tolist()
        (token,) = rng.choices(tokens, [20 if token in b'"}]@.' else 0.01 if token > 126 else 1 for token in tokens])
        constraint.consume(len(text), token)
        text += bytes([token])
    return ...


@pytest.mark.parametrize("name", SCHEMAS)
def test_answers_fit_the_schema_as_it_was_given(grammars, name):
    (schema, example), rng = SCHEMAS[name], random.Random(0)
    before = json.dumps(schema)
    grammar = grammars.compile(StructuredOutputs(json=schema), Shape())
    assert json.dumps(schema) == before and allows(grammar, example)
    answers = [answer for _ in range(20) if (answer := walk(grammar, rng)) is not ...]
    assert len(answers) >= 10
    for answer in answers:
        jsonschema.validate(answer, schema)


def test_a_union_whose_branches_overlap_is_still_refused(grammars):
    with pytest.raises(Fp8KitError, match="oneOf"):
        grammars.compile(StructuredOutputs(json={"oneOf": [INLINE[0], INLINE[0]]}), Shape())


def test_one_odd_tool_does_not_spoil_the_others_unless_it_is_strict(grammars, caplog):
    def tool(name, value, **more):
        parameters = {"type": "object", "properties": {"x": value}, "required": ["x"]}
        return {"type": "function", "function": {"name": name, "parameters": parameters} | more}

    def call(name, value):
        return [{"name": name, "arguments": {"x": value}}]

    tools = [tool("note", record({"type": "string"})), tool("tag", of(set[int])), tool("odd", {"type": "strung"})]
    grammar = grammars.compile(None, Shape(forced=tools))
    assert allows(grammar, call("note", {"a": True})) and not allows(grammar, call("note", {"a": 1}))
    assert allows(grammar, call("tag", [1, 2])) and not allows(grammar, call("tag", ["a"]))
    assert allows(grammar, call("odd", 1))
    assert "tool tag cannot be enforced" in caplog.text and "tool note" not in caplog.text
    with pytest.raises(Fp8KitError, match="uniqueItems"):
        grammars.compile(None, Shape(forced=[tools[0], tool("tag", of(set[int]), strict=True)]))
