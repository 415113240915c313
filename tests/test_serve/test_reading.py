"""Answers in real templates' formats, read whole, a token at a time, and cut in two at every token."""

import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest

from fp8_format import Fp8KitError
from real_templates import real_templates
from serve.chat.events import CallArguments, CallEnd, CallStart
from serve.chat.formats import REASONING_PARSERS, SAMPLES, TOOL_PARSERS
from serve.engine.grammar import Grammars
from serve.params import StructuredOutputs
from spoken import SPARE, Answer, Speaker, gathered

QWEN3, QWEN35, CODER, GLM = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder", "GLM-4.7-Flash"
OSS, GEMMA, MINIMAX = "openai-gpt-oss-120b", "google-gemma-4-31B-it", "MiniMax-M2"
LLAMA, GRANITE = "meta-llama-Llama-3.1-8B-Instruct", "ibm-granite-granite-3.3-2B-Instruct"
STRING, INTEGER = {"type": "string", "description": "A"}, {"type": "integer", "description": "A"}
PATH = {"type": "object", "properties": {"path": STRING}}
TOOLS = {"show": PATH, "erase": PATH}
SHOW = ("show", {"path": "a"})
JSON_CALL = '<tool_call>\n{"name": "show", "arguments": {"path": "a"}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>An easy sum.<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return cache(lambda name, *parsers: Speaker(real_templates()[name], tmp_path_factory.mktemp("chat"), *parsers))


def tagged(name, **arguments):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def read_at_every_cut(speaker, text, schemas=TOOLS, finish="stop", **options):
    chat, tokens = speaker.chat(schemas, **options), speaker.tokens(text)
    answer = speaker.read(chat, tokens, finish)
    for cut in range(len(tokens) + 1):
        assert speaker.read_in_two(chat, tokens, cut, finish) == answer
    return answer


DRAFT = f"Perhaps\n{tagged('erase', path='a')}"
UNFINISHED = "<tool_call>\n<function=erase>\n<parameter=path>\nno."
ANSWERS = {
    "a rejected draft": (
        QWEN35,
        f"{DRAFT}\nNo.\n</think>\n\n{tagged('show', path='a')}",
        Answer(f"{DRAFT}\nNo.", "", [SHOW]),
    ),
    "a draft that ends a closed thought": (QWEN35, f"{DRAFT}\n</think>\n\nNo.", Answer(DRAFT, "No.")),
    "an unfinished draft": (
        QWEN35,
        f"{UNFINISHED}</think>{tagged('show', path='a')}",
        Answer(UNFINISHED, "", [SHOW]),
    ),
    "a call that ends an open thought": (
        QWEN35,
        f"{DRAFT}\nNo.\n{tagged('show', path='a')}",
        Answer(f"{DRAFT}\nNo.", "", [SHOW]),
    ),
    "an indent": (QWEN35, "Hm\n</think>\n\n    return 1", Answer("Hm", "    return 1")),
    "markers in the content": (QWEN3, "Use <think> and </think>.", Answer("", "Use <think> and </think>.")),
    "channels": (OSS, f"{ANALYSIS}<|channel|>final<|message|>Nine.", Answer("An easy sum.", "Nine.")),
    "a preamble, and the recipient after the channel": (
        OSS,
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.show <|constrain|>json<|message|>{"path":"a"}',
        Answer("An easy sum.", "Wait.", [SHOW]),
    ),
    "the recipient before the channel": (
        OSS,
        ' to=functions.show<|channel|>commentary json<|message|>{"path": "a"}<|call|>',
        Answer(calls=[SHOW]),
    ),
    "an empty channel": (GEMMA, "<|channel>thought\n<channel|>Nine.", Answer("", "Nine.")),
    "quoting tokens": (GEMMA, '<|tool_call>call:show{path:<|"|>a<|"|>}<tool_call|>', Answer(calls=[SHOW])),
    "invocations": (
        MINIMAX,
        'Hm\n</think>\n\nSo.\n<minimax:tool_call>\n<invoke name="show">\n<parameter name="path">a</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
        Answer("Hm", "So.", [SHOW]),
    ),
    "a thought that words open": (
        "Apriel-1.6-15b-Thinker-fixed",
        "Hm\n[BEGIN FINAL RESPONSE]\nNine.",
        Answer("Hm", "Nine."),
    ),
    "a label": (GRANITE, "<think>Hm</think><response>Nine.</response>", Answer("Hm", "Nine.")),
    "a format that is only asked for": (
        GRANITE,
        '<|tool_call|>[{"name": "show", "arguments": {"path": "a"}}]',
        Answer(calls=[SHOW]),
    ),
    "a closing tag in a string": (
        QWEN3,
        JSON_CALL.replace('"a"', '"</tool_call>"'),
        Answer(calls=[("show", {"path": "</tool_call>"})]),
    ),
    "a special token in a string": (
        QWEN3,
        f"So{SPARE}." + JSON_CALL.replace('"a"', f'"a{SPARE}"'),
        Answer("", "So.", [("show", {"path": f"a{SPARE}"})]),
    ),
    "the name last": (
        QWEN3,
        '<tool_call>{"arguments": "{\\"path\\": \\"a\\"}", "name": "show"}</tool_call>',
        Answer(calls=[SHOW]),
    ),
    "no opening tag": (CODER, "So." + tagged("show", path="a").removeprefix("<tool_call>"), Answer("", "So.", [SHOW])),
    "a semicolon": (
        LLAMA,
        '<|python_tag|>{"name": "show", "parameters": {"path": "a"}}; {"name": "erase", "parameters": {}}',
        Answer(calls=[SHOW, ("erase", {})]),
    ),
    "JSON that is no call": (LLAMA, '{"name": "show", "age": 3}', Answer("", '{"name": "show", "age": 3}')),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_a_marker_counts_only_where_the_format_gives_it_meaning(speaker, case):
    name, text, right = ANSWERS[case]
    assert read_at_every_cut(speaker(name), text) == right
    if not right.calls and "<tool_call>" not in text and name != LLAMA:  # these need no tools to be read
        assert read_at_every_cut(speaker(name), text, {}) == right


CODE = {"properties": {"code": STRING}}
KINDS = [{"properties": {"kind": {"const": kind}, "code": code}} for kind, code in (("zip", STRING), ("pin", INTEGER))]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"additionalProperties": STRING}, "75011", "75011"),
        ({"patternProperties": {"^co": STRING}, "additionalProperties": INTEGER}, "75011", "75011"),
        ({"oneOf": [CODE, {"properties": {"other": INTEGER}}]}, "75011", "75011"),
        ({"oneOf": KINDS}, "75011", "75011"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": CODE}}, "75011", "75011"),
        ({"properties": {"code": STRING | {"nullable": True}}}, "None", None),
        ({"properties": {"code": STRING}}, "None", "None"),
        ({"properties": {"code": {"type": ["string", "integer"]}}}, "1.5", "1.5"),
        ({"properties": {"code": {"type": "array"}}}, "['a.txt', 'b.txt']", ["a.txt", "b.txt"]),
        ({"properties": {"code": {"type": "object"}}}, "{'deep': True}", {"deep": True}),
        ({"properties": {"start": {"anyOf": [STRING]}, "code": {"$ref": "#/properties/start/anyOf/0"}}}, "7", "7"),
        ({"properties": {"code": {"$ref": "#/properties/code"}}}, "7", 7),
    ],
)
def test_bare_text_is_typed_by_the_whole_schema(speaker, schema, text, value):
    answer = read_at_every_cut(speaker(CODER), tagged("ship", kind="zip", code=text), {"ship": schema})
    assert json.dumps(answer.calls) == json.dumps([("ship", {"kind": "zip", "code": value})])


@pytest.mark.parametrize(("name", "text"), [(QWEN3, JSON_CALL), (CODER, tagged("show", path="a"))])
def test_arguments_stream_and_a_call_that_then_breaks_is_text(speaker, name, text):
    model = speaker(name)
    chat, text = model.chat(TOOLS), re.sub(r"\ba\b", "x" * 50, text)
    start = text[: text.index("x") + 40]
    *steps, end = model.steps(chat, model.tokens(start), "length")
    events = [event for step in steps for event in step]
    assert isinstance(events[0], CallStart)
    assert "".join(event.text for event in events[1:]) == '{"path": "' + "x" * 40
    assert CallEnd(whole=False) in end and not any(isinstance(event, CallArguments) for event in end)
    tokens = model.tokens(text)
    for count in range(len(model.tokens(start)), len(tokens) - 2):
        assert model.read(chat, tokens[:count], "length") == Answer("", model.tokenizer.decode(tokens[:count], False))


def test_stop_strings_neither_hide_a_token_nor_make_one_of_text(speaker):
    model = speaker(QWEN3)
    chat, stops = model.chat(TOOLS), ["</think>\n\nX", "<tool_call>!"]
    assert model.read(chat, f"<think>Hm</think>\n\n{JSON_CALL}", stops=stops) == Answer("Hm", "", [SHOW])
    assert model.read(chat, model.spelled(JSON_CALL), stops=stops) == Answer("", JSON_CALL)
    assert model.read(chat, JSON_CALL * 2, stops=["</tool_call>"]) == Answer(calls=[SHOW])


@pytest.mark.parametrize("opening", ["", "<think>", "<think><tool_call>", JSON_CALL[: JSON_CALL.index('a"}')]])
@pytest.mark.parametrize("filler", [" ", "\n", "<", "word "])
def test_what_is_scanned_for_each_token_stays_short(speaker, opening, filler):
    model = speaker(QWEN3)
    chat = model.chat(TOOLS)
    reader = chat.reader()
    for _ in model.steps(chat, model.tokens(opening + filler * 300), reader=reader):
        assert len(reader._parser.scanner.text) < 64


def test_reasoning_tokens_are_counted(speaker):
    model = speaker(QWEN3)
    chat = model.chat({})
    reader = chat.reader()
    list(model.steps(chat, model.tokens("<think>Hm</think>Nine."), reader=reader))
    assert reader.reasoning_tokens == len(model.tokens("<think>Hm</think>"))


def test_what_cannot_be_read_is_said_at_start_up_and_refused(speaker, caplog):
    with pytest.raises(Fp8KitError, match="format for tool calls is not known"):
        speaker("MiniMax-M3").chat(TOOLS)
    with pytest.raises(Fp8KitError, match="reasoning cannot be told"):
        speaker("Qwen3-ASR").chat({})
    assert "--tool-call-parser" in caplog.text and "--reasoning-parser" in caplog.text
    assert speaker("Qwen3-ASR", None, "none").chat({}).reader() is None


def test_each_named_format_reads_its_own_samples(speaker):
    model = speaker(QWEN3)
    for name, samples in SAMPLES.items():
        model.conventions, kept = type(model.conventions)(model.tokenizer, name, None), model.conventions
        chat = model.chat({"first_sample": {}, "second_sample": {}})
        model.conventions = kept
        for sample in samples:
            answer = model.read(chat, sample)
            assert (answer.content, [call[1]["size"] for call in answer.calls]) == ("", [731, 7319]), name


def test_the_parsers_names_need_neither_torch_nor_transformers():
    assert {"glm47", "deepseek_v4", "gemma4", "minimax_m2"} <= {*TOOL_PARSERS} & {*REASONING_PARSERS}
    code = "import sys, serve.settings; assert not {'torch', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_response_template_that_agrees_with_the_chat_template_lets_calls_stream(tmp_path):
    call = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "tool_calls": call, "content": {}}
    own = {"start_anchor": "assistant\n", "fields": fields}
    model = Speaker(real_templates()[QWEN3], tmp_path, response_template=own)
    *steps, end = model.steps(model.chat(TOOLS), model.tokens(JSON_CALL))
    events = [event for step in steps for event in step]
    assert isinstance(events[0], CallStart) and gathered(events + end).calls == [SHOW]


# For each kind of format, a template, and the strings that it would write ambiguously.
FORMATS = {
    QWEN3: "(?!)",
    LLAMA: "(?!)",
    OSS: "(?!)",
    "mistralai-Mistral-Nemo-Instruct-2407": "(?!)",
    "Mistral-Small-3.2-24B-Instruct-2506": "(?!)",
    "moonshotai-Kimi-K2": "(?!)",
    "Apertus-8B-Instruct": "(?!)",
    "Cohere2MoE": "(?!)",
    "trl/olmo3_instruct": "(?!)",
    "trl/gemma4": r'<\|"\|>\s*[,:}\]]',
    CODER: r"</parameter>\s*(<parameter=|</function>)|(^|\n)<parameter=",
    "ByteDance-Seed-OSS": r"</parameter>\s*(<parameter=|</function>)|\n<parameter=",
    GLM: r"</arg_value>\s*(<arg_key>|</tool_call>)|\n<arg_key>",
    MINIMAX: r"</parameter>\s*(<parameter|</invoke>)",
    "deepseek-ai-DeepSeek-V4": r"parameter>\s*<",
}
PIECES = [
    "a",
    "75011",
    "1.5",
    "true",
    "None",
    "é中🙂",
    " ",
    "\n",
    "\t",
    '"',
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "[1]",
    ",",
    ")",
]
PIECES += ["</parameter>", "</function>", "<parameter=", "</invoke>", "</think>", "<think>", "</tool_call>", SPARE]


def random_value(draw, text, depth=0):
    """A schema, and a value that fits it."""
    kind = draw.choice(["string", "string", "integer", "number", "boolean", "null", "array", "object"][: 8 - depth])
    if kind in ("array", "object"):
        inner = {f"k{index}": random_value(draw, text, 2 * depth + 1) for index in range(draw.randrange(3))}
        values = {key: value for key, (_, value) in inner.items()}
        return {"type": kind}, values if kind == "object" else list(values.values())
    if kind == "null":
        return draw.choice([{"type": "string", "nullable": True}, {"type": "null"}]), None
    values = {"integer": draw.randint(-9, 10**12), "number": draw.gauss(0, 9), "boolean": draw.random() < 0.5}
    return {"type": kind}, text() if kind == "string" else values[kind]


def random_call(draw, text):
    schema, arguments = {"type": "object", "properties": {}, "$defs": {}, "allOf": [], "patternProperties": {}}, {}
    for key in sorted(draw.sample(["city", "code", "max_days", "name", "x"], draw.randrange(5))):
        inner, arguments[key] = random_value(draw, text)
        schema["$defs"][key] = inner
        inner = draw.choice([inner, {"$ref": f"#/$defs/{key}"}, {"oneOf": [inner]}, {"allOf": [inner, {}]}])
        match draw.randrange(3):
            case 0:
                schema["properties"][key] = inner
            case 1:
                schema["allOf"].append({"properties": {key: inner}})
            case 2:
                schema["patternProperties"][f"^{key}$"] = inner
    return schema, arguments


@pytest.mark.parametrize("count", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMATS)
def test_random_arguments_come_back_equal(speaker, name, count):
    model, draw = speaker(name), random.Random(f"{name} {count}")
    chat = model.chat({"ship": PATH})
    pieces = PIECES + sorted(model.tokenizer.control_tokens.values())
    tools = [{"type": "function", "function": {"name": "ship", "description": "A", "parameters": PATH}}]

    def text():
        while True:
            string = "".join(draw.choices(pieces, k=draw.randrange(6)))
            if not re.search(FORMATS[name], string):
                return string

    for _ in range(count):
        schema, arguments = random_call(draw, text)
        written = model.written(chat, "Hm", "", [("ship", arguments)], tools=tools)
        typed = chat._replace(reading=replace(chat.reading, tools={"ship": schema}))
        answer = model.read(typed, written)
        assert json.dumps(answer[1:]) == json.dumps(("", [("ship", arguments)])), written


@pytest.mark.parametrize(
    ("name", "start", "marker"),
    [
        (OSS, f"{ANALYSIS}<|channel|>final<|message|>", "<|channel|>"),
        (GEMMA, "<|channel>thought\nAn easy sum.<channel|>", "<|tool_call>"),
        (MINIMAX, "An easy sum.\n</think>\n\n", "<minimax:tool_call>"),
    ],
)
def test_what_the_grammar_allows_after_a_thought_is_read(speaker, name, start, marker):
    model, calls = speaker(name), '[{"name": "show", "arguments": {"path": "a"}}]'
    grammars = Grammars(model.tokenizer, 512, set(model.tokens("</s>")))
    nine = StructuredOutputs(choice=["Nine."])
    for structured, choice, text, right in [
        (None, "required", calls, ("", [SHOW])),
        (nine, "auto", "Nine.", ("Nine.", [])),
        (nine, "auto", marker + calls, ("", [SHOW])),
    ]:
        chat = model.chat(TOOLS, bool(structured), tool_choice=choice, variables={"enable_thinking": True})
        tokens = model.tokens(start + text)
        matcher = grammars.compile(structured, chat.shape).matcher
        assert matcher.consume_tokens(tokens) and matcher.is_accepting()
        assert model.read(chat, tokens) == ("An easy sum.", *right)


@pytest.mark.parametrize("name", [LLAMA, OSS])
def test_two_calls_go_back_to_a_template_that_takes_one_a_turn(speaker, name):
    calls = [{"id": key, "function": {"name": "show", "arguments": {"path": f"call {key}"}}} for key in "12"]
    results = [{"role": "tool", "tool_call_id": key, "content": f"result {key}"} for key in "21"]
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    turns += results
    prompt = speaker(name).tokenizer.conversations.render(turns, True, {}, "")
    assert re.findall(r"(?:call|result) \d", prompt) == ["call 1", "result 1", "call 2", "result 2"]
