"""Tools and their calls reach the chat template, from files and from Python, in calibration and in evaluation."""

import json

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from conftest import ROOT, run
from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer
from models import BOS, TEMPLATE
from quantize import quantize
from quantize.calibration.samples import CORPUS, load_samples
from quantize.inputs.data.reader import Reader
from quantize.quality.evaluate import read_windows
from quantize.recipe import Recipe
from serve.chat.conventions import ChatConventions
from serve.chat.dicts import read_conversation
from serve.chat.requests import prepare_chat

WITH_TOOLS = (
    "{% for t in tools or [] %}<tool>{{ t | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}ARGUMENTS{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
AS_DICT = WITH_TOOLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")


def row(name="rain", arguments=None):
    arguments = arguments or {"mm": 1.5}
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Wet?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "yes", "tool_call_id": "1"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": name}}]}


EXPECTED = (
    '<tool>{"type": "function", "function": {"name": "rain"}}'
    '[user]Wet?[assistant]<call>rain{"mm": 1.5}[tool]yes[assistant]'
)


@pytest.fixture(scope="module")
def read(tiny):
    def read(template=AS_DICT, **options):
        tokenizer = Tokenizer(open_source(tiny()), template)
        samples, notes = load_samples(Recipe(**options), tokenizer, Limits(512, 256))
        return [*map(tokenizer.decode, samples)], [note for note in notes if "asked for" not in note]

    return read


@pytest.mark.parametrize("written", ["| tojson", "", "+ ''"])
@pytest.mark.parametrize("arguments", [{"mm": 1.5}, '{"mm": 1.5}'])
def test_arguments_take_the_form_that_the_template_wants(read, written, arguments):
    template = WITH_TOOLS.replace("ARGUMENTS", f"{{{{ c.function.arguments {written} }}}}")
    assert read(template, rows=[row(arguments=arguments)]) == ([EXPECTED], [])


@pytest.mark.parametrize("name", ["a.jsonl", "records.json", "columns.json", "a.csv", "a.parquet"])
def test_every_file_keeps_tools_and_calls(read, tmp_path, name):
    rows, path = [row(), row("sun", {"hours": "3"})], tmp_path / name
    if name == "a.parquet":  # which gives each call the other's arguments, as nulls
        Dataset.from_list(rows).to_parquet(path)
    elif name == "a.csv":
        pd.DataFrame(rows).to_csv(path)
    else:
        pd.DataFrame(rows).to_json(path, orient="columns" if "columns" in name else "records", lines=name[-1] == "l")
    texts, notes = read(calibration=str(path))
    assert (texts[0], len(texts), notes) == (EXPECTED, 2, [])


def test_sharegpt_calls_are_read(read):
    turns = [("human", "Wet?"), ("function_call", '{"name": "rain", "arguments": {"mm": 1.5}}'), ("observation", "yes")]
    rows = [{"conversations": [{"from": who, "value": said} for who, said in turns], "tools": '[{"name": "rain"}]'}]
    assert read(rows=rows) == ([EXPECTED], [])


def test_a_template_without_tools_keeps_the_calls_as_text_and_says_so(read):
    (text,), (note,) = read(TEMPLATE, rows=[row()])
    assert '[assistant]{"name": "rain", "arguments": {"mm": 1.5}}\n[tool]yes' in text and "tools" in note


@pytest.mark.parametrize("bad", [row(arguments="{oops"), row() | {"tools": [{"type": "web"}]}, row() | {"tools": 3}])
def test_a_damaged_call_or_tool_skips_its_row_with_a_note(read, bad):
    texts, (note,) = read(rows=[bad, row()])
    assert texts == [EXPECTED] and "row 1" in note and "tool" in note


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def thinking(field):
    return AS_DICT.replace(
        "{{ m.content }}", f"{{% if m.{field} %}}({{{{ m.{field} }}}}){{% endif %}}{{{{ m.content }}}}"
    )


SYSTEM, ASKED, ANSWERED = said("system", "S"), said("user", "Q"), said("assistant", "A")
BEFORE = [said("user", "q"), said("assistant", "a")]
WHOLE = "[system]S[user]q[assistant]a[user]Q[assistant]A"
LAYOUTS = [
    {"system": "S", "history": [["q", "a"]], "instruction": "Q", "output": "A"},
    {"system_prompt": "S", "history": BEFORE, "question": "Q", "response": "A"},
    {"system": "S", "messages": [*BEFORE, ASKED, ANSWERED]},
    {"system": "S", "history": [["q", "a"]], "prompt": "Q", "chosen": "A"},
    {"prompt": [SYSTEM, *BEFORE, ASKED], "chosen": [ANSWERED]},
    {"prompt": "Q", "chosen": [SYSTEM, *BEFORE, ASKED, ANSWERED]},
    {"chosen": [SYSTEM, *BEFORE, ASKED, ANSWERED]},
    {"conversations": [said("developer", "S"), *BEFORE, ASKED], "chosen": {"from": "gpt", "value": "A"}},
]


@pytest.mark.parametrize("name", ["a.jsonl", "columns.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_of_a_row_is_used_and_the_other_columns_are_counted(read, tmp_path, layout, name):
    table, path = pd.DataFrame([layout | {"rejected": "B", "score": 0.5}] * 2), tmp_path / name
    if name == "a.parquet":
        table.to_parquet(path)
    elif name == "a.csv":
        table.to_csv(path)
    else:
        table.to_json(path, orient="columns" if "columns" in name else "records", lines=name == "a.jsonl")
    note = "columns of the calibration rows that were not used: 'rejected' in 2"
    assert read(calibration=str(path)) == ([WHOLE] * 2, [note])


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_the_template_under_the_name_that_it_reads(read, field):
    names = ("reasoning_content", "reasoning", "thinking")
    rows = [[ASKED, ANSWERED | {name: "hm"}] for name in names]
    rows += [{"prompt": "Q", "answer": "A", name: "hm"} for name in names]
    rows += [[ASKED, said("assistant", [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A"}])]]
    assert read(thinking(field), rows=rows) == (["[user]Q[assistant](hm)A"] * 7, [])


def test_what_is_left_out_is_counted_in_the_rows_that_were_used(read):
    picture = said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}])
    rows = [[picture, ANSWERED | {"thinking": "hm"}], [picture, said("assistant", "<think>hm</think>A")]] * 2
    texts, notes = read(AS_DICT.replace("m.content", "m.content.split('</think>')[-1]"), rows=rows, samples=3)
    assert texts == ["[user]Q[assistant]A"] * 3
    assert notes == [
        "left out of 3 of the calibration rows: content of type 'image_url'",
        "left out of 2 of the calibration rows: reasoning that the chat template drops",
        "left out of 1 of the calibration rows: text that the chat template cuts from an answer",
    ]


def test_a_template_that_takes_one_text_and_one_call_is_shown_all_of_the_row(read):
    refusal = "{% if m.content and m.thinking %}{{ raise_exception('one text') }}{% endif %}"
    template = AS_DICT.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]").replace(
        "[{{ m.role", refusal + "[{{ m.role"
    )
    given = row()
    given["messages"][1] |= {"content": "Wait.", "reasoning": "hm"}
    given["messages"][1]["tool_calls"] *= 2
    texts, notes = read(template.replace(refusal, refusal + "{{ m.thinking }}"), rows=[given])
    call = EXPECTED[EXPECTED.index("[assistant]<call>") : EXPECTED.index("[tool]")]
    first, last = EXPECTED.replace(call, f"hm\n\nWait.{call}").rsplit("[assistant]", 1)
    assert texts == [f"{first}{call}[assistant]{last}"] and not notes


ASKS_FOR_CALLS = "{{ (tools or []) | tojson }} Call in <tool_call>." + TEMPLATE


@pytest.mark.parametrize(
    "template", [thinking("thinking"), WITH_TOOLS.replace("ARGUMENTS", "{{ c.function.arguments }}"), ASKS_FOR_CALLS]
)
def test_a_sample_is_the_servers_prompt(tiny, template):
    given, tokenizer = row(), Tokenizer(open_source(tiny()), template)
    given["messages"][1] |= {"content": "Wait.", "reasoning_content": "hm"}
    conversation = read_conversation(given["messages"], tools=given["tools"], tool_choice="none")
    chat = prepare_chat(tokenizer, ChatConventions(tokenizer, None, "none"), conversation, False)
    samples = load_samples(Recipe(rows=[given]), tokenizer, Limits(512, 512))[0]
    assert "1.5" in chat.text and samples == [tokenizer.encode(chat.text, special_tokens=False)]


def test_a_system_prompt_that_fills_the_samples_is_noted(read):
    system = {"role": "system", "content": "Be brief. " * 8}
    rows = [[system, {"role": "user", "content": f"{index}?"}] for index in range(8)]
    (note,) = read(rows=rows, max_length=64)[1]
    assert "7 of the 8" in note and "--max-length" in note and "system prompt" in note
    assert read(rows=rows, max_length=128)[1] == []


def test_pythons_rows_give_the_same_checkpoint_as_their_file(tiny, tmp_path):
    texts = [f"Sample number {index}." for index in range(3)]
    (tmp_path / "a.json").write_text(json.dumps(texts))
    dataset, made = Dataset.from_dict({"text": texts}), set()
    for index, data in enumerate([tmp_path / "a.json", texts, dataset, dataset.to_iterable_dataset()]):
        out = quantize(tiny(), tmp_path / str(index), "static", calibration=data, verify=False)
        made.add(next(out.glob("*.safetensors")).read_bytes())
    assert len(made) == 1


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ("dynamic", {"calibration": ["a"]}, "would not be used"),
        ("static", {"calibration": []}, "holds no text"),
        ("static", {"calibration": [[1, 2, 3]]}, "row 1"),
        ("static", {"calibration": iter(["a"])}, "list of rows"),
        ("static", {"calibration": pd.DataFrame({"text": ["a"]})}, "DataFrame"),
        ("static", {"calibration": DatasetDict()}, "one split"),
        ("static", {"calibration": ["a"], "calibration_split": "test"}, "calibration-split"),
    ],
)
def test_rows_that_cannot_be_used_are_refused(tiny, tmp_path, config, options, words):
    with pytest.raises(Fp8KitError, match=words):
        quantize(tiny(), tmp_path / "out", config, **options)


def test_evaluation_reads_a_row_into_each_window_and_plain_text_as_it_is(tiny, tmp_path):
    tokenizer = Tokenizer(open_source(tiny()), AS_DICT)

    def windows(name, count, length):
        return read_windows(Reader("text", str(tmp_path / name), verbatim=True), tokenizer, count, length)

    (tmp_path / "a.jsonl").write_text(json.dumps(row()) + '\n{"text": "Hi"}\n')
    assert windows("a.jsonl", 2, 100) == [[*EXPECTED[:100].encode()], [BOS, *b"Hi"]]
    with pytest.raises(Fp8KitError, match=r"2 usable rows.*--windows"):
        windows("a.jsonl", 3, 100)
    for name in ("a.txt", "a.tokens"):
        (tmp_path / name).write_text("a \n\nbcd")
        assert windows(name, 2, 3) == [[*b"a \n"], [*b"\nbc"]]
        with pytest.raises(Fp8KitError, match="7 tokens, short of 3 windows"):
            windows(name, 3, 3)


def test_the_command_evaluates_a_split_of_a_dataset(tiny, quantized, tmp_path):
    rows = Dataset.from_dict({"body": ["A short one.", "And a rather longer one."], "id": ["a", "b"]})
    DatasetDict(train=rows.select([0]), test=rows).save_to_disk(tmp_path / "data")
    options = "--text", tmp_path / "data", "--text-split", "test", "--text-column", "body", "--windows", 2, "--json"
    result = run(
        "fp8kit", "evaluate", "--model", quantized(tiny()), "--reference", tiny(), "--window-length", 64, *options
    )
    assert result.returncode == 0, result.stderr
    assert 0 < json.loads(result.stdout)["kl"] < 0.05


def test_the_held_out_text_shares_no_phrase_with_the_corpus():
    def phrases(path):
        words = path.read_text().split()
        return {phrase for at in range(len(words)) if '":' not in (phrase := " ".join(words[at : at + 7]))}

    assert not phrases(ROOT / "quantize/quality/held_out.jsonl") & phrases(CORPUS)
