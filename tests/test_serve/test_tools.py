"""Tool calls and reasoning: through the engine, with a tiny model that recites its answers."""

import json
from functools import cache

import jsonschema
import pytest

from fp8_format import Fp8KitError
from scripted import CALLS, FORMATS, TOOLS, WEATHER, recite, speaking, written
from serve import LLM, SamplingParams
from serve.chat.dicts import read_conversation

ASK = [{"role": "user", "content": "Go"}]
LONG = SamplingParams(temperature=0, max_tokens=600)


@pytest.fixture(scope="module")
def speaker(tiny, tmp_path_factory):
    source = tiny(max_position_embeddings=1024)
    return cache(
        lambda name="hermes", thinking="": LLM(speaking(source, tmp_path_factory.mktemp("chat"), name, thinking))
    )


def said(llm, text, params=LONG, spelled=False, **options):
    recite(llm._engine, [*text.encode()] if spelled else llm._frontend.tokenizer.encode(text, special_tokens=False))
    return llm.chat(ASK, params, **{"tools": TOOLS} | options)[0].outputs[0]


def calls_of(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def script(llm, name):
    calls = CALLS[:1] if name == "llama3_json" else CALLS
    lead = "" if name == "llama3_json" else "One moment."
    return lead, calls, lead + written(llm._frontend.tokenizer, name, calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_found_and_its_calls_are_read(speaker, name):
    llm = speaker(name, "free")
    lead, calls, text = script(llm, name)
    text = f"<think>\nHm.</think>\n\n{text}"
    answer = said(llm, text)
    assert (answer.reasoning, answer.text, calls_of(answer.tool_calls), answer.finish_reason) == (
        "Hm.",
        lead,
        calls,
        "tool_calls",
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_short_or_names_no_tool_is_content(speaker, name):
    llm = speaker(name, "free")
    text = script(llm, name)[2]
    misnamed = text.replace("weather", "whether").replace("tides", "tidies")
    odd = said(llm, misnamed)
    assert (odd.text, odd.tool_calls, odd.finish_reason) == (misnamed, [], "stop")
    count = len(llm._frontend.tokenizer.encode(text[: text.index("days")], special_tokens=False))
    short = said(llm, text, SamplingParams(temperature=0, max_tokens=count))
    assert (short.text, short.tool_calls, short.finish_reason) == (text[: text.index("days")], [], "length")


@pytest.mark.parametrize(
    "body",
    [
        "{oops",
        "[]",
        "7",
        '{"name": "tides", "arguments": 3}',
        '{"name": "tides", "arguments": {"a": NaN}}',
        '{"name": []}',
    ],
)
def test_a_malformed_call_is_content(speaker, body):
    text = f"Look: <tool_call>{body}</tool_call> done"
    assert said(speaker(), text).text == text


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name not in ("llama3_json", "deepseek_v32", "deepseek_v4", "qwen3_coder")]
)
def test_text_that_only_spells_control_tokens_stays_text(speaker, name):
    llm = speaker(name, "free")
    text = "<think>a</think>" + script(llm, name)[2]
    answer = said(llm, text, spelled=True)
    assert (answer.reasoning, answer.text, answer.tool_calls) == ("", text, [])


def test_none_leaves_calls_as_text_and_one_call_is_kept_if_asked(speaker):
    text = script(speaker(), "hermes")[2]
    assert said(speaker(), text, tool_choice="none").text == text
    assert calls_of(said(speaker(), text, parallel_tool_calls=False).tool_calls) == CALLS[:1]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "tides"}}])
def test_a_forced_call_fits_its_schema_after_the_reasoning(speaker, choice):
    params = SamplingParams(temperature=1, seed=0, n=6, max_tokens=600, logit_bias={ord("]"): 5})
    llm = speaker("granite", "opened")
    recite(llm._engine, llm._frontend.tokenizer.encode("Hm</think>", special_tokens=False))
    for answer in llm.chat(ASK, params, tools=TOOLS, tool_choice=choice)[0].outputs:
        assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm", "", "tool_calls")
        assert choice == "required" or [call.name for call in answer.tool_calls] == ["tides"]
        for _, arguments in calls_of(answer.tool_calls):
            jsonschema.validate(arguments, WEATHER)


@pytest.mark.parametrize(
    ("thinking", "text"), [("free", "<think>{[</think>\n"), ("opened", "{[</think>"), ("free", "")]
)
def test_a_schema_applies_after_the_reasoning(speaker, thinking, text):
    params = SamplingParams(temperature=0, structured_outputs={"choice": ["yes", "no"]})
    answer = said(speaker("hermes", thinking), f"{text}nope", params, tools=None)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("{[" if text else "", "no", "stop")


def test_a_regex_may_begin_with_an_indent_after_the_reasoning(speaker):
    params = SamplingParams(temperature=0, structured_outputs={"regex": "    return 1"}, max_tokens=30)
    answer = said(speaker("hermes", "opened"), "Hm</think>\n\n    return 1", params, tools=None)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm", "    return 1", "stop")


def test_with_tools_and_a_schema_the_model_may_give_either(speaker):
    params = SamplingParams(temperature=0, structured_outputs={"choice": ["yes", "no"]}, max_tokens=600)
    calls = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS], ensure_ascii=False)
    assert calls_of(said(speaker(), f"<tool_call>{calls}", params).tool_calls) == CALLS
    assert said(speaker(), "nope", params).text == "no"


def test_a_tokenizers_own_response_template_is_followed(tiny, tmp_path):
    call = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    own = {
        "start_anchor": "[assistant]",
        "fields": {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}},
    }
    llm = LLM(speaking(tiny(), tmp_path, response_template=own))
    answer = said(llm, '((Hm))So@tides{"city": "12", "days": 1};', SamplingParams(temperature=0, max_tokens=80))
    assert (answer.reasoning, answer.text, calls_of(answer.tool_calls)) == ("Hm", "So", CALLS[1:])
    bound = said(llm, "((Hm))nope", SamplingParams(temperature=0, structured_outputs={"choice": ["no"]}), tools=None)
    assert (bound.reasoning, bound.text) == ("Hm", "no")


@pytest.mark.parametrize("name", ["hermes", "deepseek_v3"])
def test_earlier_calls_and_results_reach_the_prompt(speaker, name):
    prompts, call = speaker(name, "free")._frontend, {"name": "tides", "arguments": json.dumps(CALLS[1][1])}
    turns = [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "content": "low"},
    ]
    assert (
        f"[assistant]{written(prompts.tokenizer, name, CALLS[1:])}</s>[tool]low</s>"
        in prompts.render(read_conversation(turns, tools=TOOLS)).text
    )


def test_parsers_can_be_named(tiny, tmp_path):
    llm = LLM(speaking(tiny(), tmp_path, "hermes", "free"), tool_call_parser="llama3_json", reasoning_parser="none")
    short = SamplingParams(temperature=0, max_tokens=60)
    assert (
        said(llm, '{"name": "tides"}', short).tool_calls
        and said(llm, "<think>a</think>", short).text == "<think>a</think>"
    )
    with pytest.raises(Fp8KitError, match="tool_call_parser cannot be 'herms': choose from hermes"):
        LLM(tmp_path, tool_call_parser="herms")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": TOOLS}, "template would drop the tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tool_choice": "any"}, "tool_choice other than"),
        ({"tools": TOOLS * 2}, "different names"),
        ({"tools": [{"type": "web_search"}]}, "each of the tools must be"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set 'chat_template'"),
        ({"continue_final_message": True}, "add_generation_prompt to be false"),
    ],
)
def test_refusals(tiny, options, words):
    with pytest.raises(Fp8KitError, match=words):
        LLM(tiny()).chat(ASK, **options)


SHIP = {"properties": {"to": {"$ref": "#/$defs/To"}, "rank": {"enum": [1, 2]}, "code": {"type": ["string", "integer"]}}}
SHIP = [{"function": {"name": "ship", "parameters": SHIP | {"$defs": {"To": {"type": "object"}}}}}]


def test_tagged_arguments_get_their_types_through_references_and_enums(speaker):
    pairs = {"to": '{"city": "Oslo"}', "rank": "2", "code": "007"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs.items())
    answer = said(
        speaker("qwen3_coder", "free"), f"<tool_call>\n<function=ship>\n{body}</function>\n</tool_call>", tools=SHIP
    )
    assert calls_of(answer.tool_calls) == [("ship", {"to": {"city": "Oslo"}, "rank": 2, "code": "007"})]
    llm, calls = speaker("deepseek_v32", "free"), [("ship", {"code": "7"}), ("ship", {"code": 7})]
    assert calls_of(said(llm, written(llm._frontend.tokenizer, "deepseek_v32", calls), tools=SHIP).tool_calls) == calls


@pytest.mark.parametrize(
    "body", ["<parameter=to>\nabc\n", '{"rank": 1}', "<parameter=to>\na\n<parameter=rank>\n1\n</parameter>"]
)
def test_tagged_arguments_are_never_lost_in_silence(speaker, body):
    text = f"<tool_call>\n<function=ship>\n{body}</function>\n</tool_call>"
    assert said(speaker("qwen3_coder", "free"), text, tools=SHIP).text == text


def test_a_call_ends_reasoning_that_was_left_open(speaker):
    llm = speaker("hermes", "opened")
    answer = said(llm, "Hm" + written(llm._frontend.tokenizer, "hermes", CALLS))
    assert (answer.reasoning, calls_of(answer.tool_calls)) == ("Hm", CALLS)


def test_a_strict_template_gets_one_system_message_short_ids_and_one_call(tiny):
    template = (
        "{{ tools }}{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}"
        "{% elif m.tool_calls %}{% if m.tool_calls | length > 1 or m.tool_calls[0].id | length != 9 %}"
        "{{ raise_exception('odd') }}{% endif %}|{{ m.tool_calls[0].id }}|{{ m.tool_calls[0].function | tojson }}"
        "{% else %}|{{ m.tool_call_id }}|{{ m.content }}{% endif %}{% endfor %}"
    )
    call = {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "call_1", "function": {"name": "tides"}}]}
    turns = [
        *({"role": "system", "content": each} for each in "ab"),
        *ASK,
        call,
        {"role": "tool", "tool_call_id": "call_1"},
    ]
    chat = LLM(tiny(), chat_template=template)._frontend.render(
        read_conversation(turns, tools=TOOLS, tool_choice="required")
    )
    parts = chat.text.split("|")
    assert parts[2] == "a\n\nb" and parts[5] == parts[7] and not chat.shape.parallel
