"""Structured output on a random model, which would never write JSON by itself."""

import json
import random
import re

import jsonschema
import pytest

from fp8_format import Fp8KitError
from models import BOS, EOS, TOKENS
from serve import LLM, SamplingParams

WORDS = ["a", "größe", "名前", "😀", 'quo"te', "x y"]


def random_schema(rng, depth=0):
    kind = rng.choice(
        ["enum", "string", "integer", "ref", "boolean"] + ["object", "object", "array", "union"] * (depth < 3)
    )
    if kind == "object":
        names = rng.sample(WORDS, rng.randint(1, 3))
        properties = {name: random_schema(rng, depth + 1) for name in names}
        return {"type": "object", "properties": properties, "required": names[:2], "additionalProperties": False}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": 1, "maxItems": 3}
    if kind == "union":
        return {"anyOf": [random_schema(rng, depth + 1), {"type": "null"}, random_schema(rng, depth + 1)]}
    leaves = {
        "enum": {"enum": [*rng.sample(WORDS, 2), 7]},
        "string": {"type": "string", "minLength": 1, "maxLength": 6},
    }
    leaves |= {"integer": {"type": "integer", "minimum": -5, "maximum": 300}, "ref": {"$ref": "#/$defs/shared"}}
    return leaves.get(kind, {"type": "boolean"})


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny())


def test_every_answer_that_stops_is_valid_in_mixed_batches_with_overlap_and_preemption(tiny, llm):
    rng = random.Random(0)
    schemas = [
        random_schema(rng) | {"$defs": {"shared": {"type": "array", "items": {"enum": WORDS}, "maxItems": 2}}}
        for _ in range(60)
    ]
    schemas = [schema if index % 4 else None for index, schema in enumerate(schemas)]
    quiet = dict.fromkeys(b" \n\t", -3)
    params = [
        SamplingParams(
            structured_outputs=schema and {"json": schema},
            seed=index,
            max_tokens=150,
            logit_bias=quiet,
            top_p=0.95,
            n=2,
        )
        for index, schema in enumerate(schemas)
    ]
    prompts = [TOKENS[: rng.randint(1, 40)] for _ in schemas]
    cramped = LLM(tiny(), kv_cache_memory_bytes=400 << 10, speculative_config=None)  # no engine does both
    cramped._engine.overlap = True
    results, stopped = cramped.generate(prompts, params), 0
    assert cramped._engine.scheduler.preemptions and results == llm.generate(prompts, params)
    for schema, result in zip(schemas, results, strict=True):
        for answer in (each for each in result.outputs if schema and each.finish_reason == "stop"):
            jsonschema.validate(json.loads(answer.text), schema)
            stopped += 1
    assert stopped > 75


@pytest.mark.parametrize(
    ("structured", "pattern"), [({"regex": r"\d{3}/é+x"}, r"\d{3}/é+x"), ({"choice": ["ja", "😀"]}, "ja|😀")]
)
def test_regex_and_choice(llm, structured, pattern):
    answers = llm.generate("a", SamplingParams(structured_outputs=structured, n=8, seed=1, ignore_eos=True))[0].outputs
    assert all(re.fullmatch(pattern, each.text) and each.finish_reason == "stop" for each in answers)


def test_whitespace_is_bounded_whatever_the_schema_asks(llm):
    schema = {"type": "object", "additionalProperties": False, "x-guidance": {"whitespace_pattern": " +"}}
    params = SamplingParams(structured_outputs={"json": schema}, logit_bias={ord(" "): 100})
    assert llm.generate("a", params)[0].outputs[0].text == "{" + " " * 20 + "}"


@pytest.mark.parametrize(
    ("structured", "expected"),
    [
        ({"json": {"type": "array", "prefixItems": [{"const": 1}], "items": False, "minItems": 1}}, "[_1_]"),
        ({"json": {"type": "string", "maxLength": 40}}, '"__"'),
        ({"regex": r"a\s{0,40}b"}, "a__b"),
    ],
)
def test_each_gap_in_json_is_bounded_and_text_is_not(llm, structured, expected):
    params = SamplingParams(structured_outputs=structured, logit_bias={ord(" "): 100}, max_tokens=60)
    assert llm.generate("a", params)[0].outputs[0].text == expected.replace("_", " " * 20)


@pytest.mark.parametrize(
    ("structured", "words"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "strung"}}, "strung"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be used"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[1]"}, "not valid JSON"),
        ({"json": {"const": "\ud800"}}, "not valid JSON"),
        ({"json": {"enum": ["x" * (1 << 18)]}}, "262144 characters"),
        ({"regex": "(a"}, "cannot be used"),
        ({"regex": "a", "choice": ["a"]}, "takes one of"),
        ({"choice": []}, "takes one of"),
        ({"grammar": "a"}, "has no 'grammar'"),
    ],
)
def test_a_bad_or_unsupported_schema_is_refused_with_its_cause(llm, structured, words):
    with pytest.raises(Fp8KitError, match=words):
        llm.generate("a", SamplingParams(structured_outputs=structured))


@pytest.mark.parametrize("overlap", [False, True])
def test_min_tokens_holds_back_end_tokens_and_stop_strings(tiny, overlap):
    llm = LLM(tiny(), speculative_config=None if overlap else "auto")
    llm._engine.overlap, eager = overlap, {"min_tokens": 5, "temperature": 0, "stop": "x"}
    ends, stops = (
        llm.generate("a", SamplingParams(logit_bias=bias, **eager))[0].outputs[0]
        for bias in ({EOS: 100, 121: 50}, {120: 100})
    )
    assert ends.token_ids == [121] * 5 + [EOS] and stops.text == "xxxxx"


def test_truncation_keeps_the_prompts_end(llm):
    for keep, count in ((5, 5), (-1, 250)):
        (result,) = llm.generate("x" * 100_000 + "abcde", SamplingParams(truncate_prompt_tokens=keep, max_tokens=6))
        assert result.prompt_token_ids == [BOS, *(b"x" * count + b"abcde")[1 - count :]]
