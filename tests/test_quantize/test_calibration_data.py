"""Calibration data as people have it gives the same tokens as a clean file, or a message that names the cause."""

import csv
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.models.choice import read_limits
from fp8_format.models.tokenizer import Tokenizer
from models import BOS
from quantize import quantize
from quantize.calibration.samples import load_samples
from quantize.job import prepare
from quantize.recipe import load_recipe
from quantize.report.summary import describe_plan
from serve import LLM, SamplingParams

TEXTS = ["Plain words.", 'Commas, "quotes"; and\ntwo lines', "Grüße, 世界"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def table(separator=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


@pytest.fixture(scope="module")
def load(tiny, tmp_path_factory):
    checkpoint, folder = open_checkpoint(tiny()), tmp_path_factory.mktemp("data")
    tokenizer = Tokenizer(checkpoint.source)

    def load(name, content=None, **options):
        if content is not None:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        limits = read_limits(checkpoint.source.config)
        return load_samples(load_recipe("static", calibration=folder / name, **options), tokenizer, limits)[0]

    load.folder = folder
    return load


EXPECTED = [[BOS, *text.encode()] for text in TEXTS]
FILES = {
    "a.jsonl": LINES,
    "blank.jsonl": "\n" + LINES.replace("}\n", '}\n\n{"id": 9, "text": " "}\n{"id": 9, "text": null}\n'),
    "case.JSONL": LINES.replace('"text"', '"Text"'),
    "array.json": json.dumps(ROWS, indent=1),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "strings.json": json.dumps(TEXTS),
    "bare.jsonl": LINES.replace("}\n", '}\n{"id": "row-9"}\n{"id": 9}\n{"id": 9, "text": NaN}\n'),
    "split.json": json.dumps({"train": ROWS}),
    "lists.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}),
    "pandas.json": json.dumps({"id": dict(enumerate(range(3))), "text": dict(enumerate(TEXTS))}),
    "pandas-split.json": json.dumps({"columns": ["id", "text"], "index": [0, 1, 2], "data": list(enumerate(TEXTS))}),
    "short-rows.csv": table().replace("text\n", "text\nrow-9\n"),
    "a.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";", ("ID", " TEXT ")),
    "title.csv": "Exported on Monday\n\n" + table() + ",\n7,\n\n",
    "pipes.csv": table("|"),
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_form_gives_the_same_tokens(load, encoding, newline):
    for name, text in FILES.items():
        assert load(name, text.replace("\n", newline).encode(encoding)) == EXPECTED, name
    saved = "one two \n\n\nthree four\n".replace("\n", newline).encode(encoding)
    assert load("a.txt", saved, max_length=11) == [[BOS, *b"one two\nth"], [BOS, *b"ree four\n"]]


def test_parquet_and_a_dataset_with_configs_and_splits(load):
    pq.write_table(pa.Table.from_pylist(ROWS), load.folder / "a.parquet")
    assert load("a.parquet") == EXPECTED
    (load.folder / "set").mkdir()
    (load.folder / "set/ours.jsonl").write_text(LINES)
    (load.folder / "set/other.jsonl").write_text('{"id": 0, "text": "x"}\n')
    configs = [
        {"config_name": "first", "data_files": [{"split": "train", "path": "other.jsonl"}]},
        {
            "config_name": "second",
            "data_files": [{"split": "train", "path": "other.jsonl"}, {"split": "dev", "path": "ours.jsonl"}],
        },
    ]
    (load.folder / "set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert load("set", calibration_config="second", calibration_split="dev") == EXPECTED
    with pytest.raises(Fp8KitError, match="one of train, dev"):
        load("set", calibration_config="second", calibration_split="test")


def test_a_folder_reads_as_its_files_do(load):
    from datasets import Dataset, DatasetDict

    (load.folder / "tables").mkdir()
    (load.folder / "tables/train.csv").write_bytes(table(";", ("id", "Text")).encode("utf-16"))
    Dataset.from_list(ROWS).save_to_disk(load.folder / "saved")
    DatasetDict(train=Dataset.from_list(ROWS)).save_to_disk(load.folder / "saved-splits")
    assert load("tables") == load("saved") == load("saved-splits") == EXPECTED


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": "a copy of the question"},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
        {"prompt": "Why?", "response": "Because."},
        {"instruction": "Why?", "input": "", "output": "Because."},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_conversations_go_through_the_template_with_one_bos(load, row):
    assert load("chat.jsonl", json.dumps(row)) == [[BOS, *b"[user]Why?\n[assistant]Because.\n"]]


def test_calibration_and_chat_see_the_same_tokens(load, tiny):
    (result,) = LLM(tiny()).chat(CHAT[:1], SamplingParams(max_tokens=1))
    assert load("chat.jsonl", json.dumps({"messages": CHAT[:1]})) == [result.prompt_token_ids]


def test_context_joins_the_question_and_a_column_can_be_named(load):
    (sample,) = load("dolly.jsonl", json.dumps({"instruction": "Q", "context": "C", "response": "R"}))
    assert bytes(sample[1:]) == b"[user]Q\n\nC\n[assistant]R\n"
    assert load("named.csv", table(header=("id", "Body")), text_column="body") == EXPECTED
    as_json = load("dialog.jsonl", json.dumps({"dialog": json.dumps(CHAT)}), text_column="dialog")
    assert as_json == load("chat.jsonl", json.dumps({"messages": CHAT}))
    assert load("zero.jsonl", '{"question": "1-1", "answer": 0}') == [[BOS, *b"[user]1-1\n[assistant]0\n"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "does not exist"),
        ("empty.txt", "\n \n", "holds no text"),
        ("empty.jsonl", "", "holds no text"),
        ("header.csv", "id,text\n", "holds no text"),
        ("latin.txt", "Grüße aus Köln".encode("latin-1"), "not UTF-8"),
        ("broken.jsonl", '{"text": oops}\n', "row 1: not valid JSON"),
        ("array.jsonl", json.dumps(ROWS), "a list of objects is a conversation"),
        ("indented.jsonl", json.dumps(TEXTS, indent=1), "name a JSON document .json"),
        ("arrays.json", json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]), "not valid JSON: Extra data: line 2"),
        ("cut.json", json.dumps(ROWS)[:-1], "not valid JSON"),
        ("two.jsonl", '{"title": "a", "body": "b"}', "--text-column one of title, body"),
        ("ids.jsonl", '{"id": "abc", "input_ids": [1, 2]}', "--text-column"),
        ("tokens.jsonl", '{"text": [1, 2]}', "token ids"),
        ("unsplit.jsonl", '{"id;text": "1;a"}', "--text-column"),
        ("headless.csv", "First sentence\nSecond sentence\n", "no header"),
        ("comma.csv", "id,text\n1,a, b\n", "row 1: more cells"),
        ("quote.csv", 'id,text\n1,"open\n2,b\n', "check the quotes"),
        ("fake.parquet", "text", "not valid PARQUET"),
        ("a.xlsx", "text", "must end in"),
    ],
)
def test_bad_data_is_named_before_any_weight_is_read(tiny, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (tmp_path / "weightless").mkdir()
    for path in tiny().glob("*.json"):
        (tmp_path / "weightless" / path.name).symlink_to(path)
    with pytest.raises(Fp8KitError, match=message) as caught:
        quantize(tmp_path / "weightless", tmp_path / "out", "static", calibration=tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        ("huge.txt", "", "some words\n"),
        ("huge.jsonl", "", LINES),
        ("huge.json", "", LINES),
        ("huge.csv", "text\n", "row\n"),
    ],
)
def test_only_the_start_of_a_huge_file_is_read(load, name, head, row):
    """Reading on would reach bytes that are not text, and then 50 GB of holes."""
    path = load.folder / name
    path.write_bytes((head + row * 100_000).encode() + b"\xff")
    os.truncate(path, 50 << 30)
    try:
        assert len(load(name, samples=5, max_length=32)) == 5
    finally:
        path.unlink()


def test_the_summary_shows_the_first_sample_escaped_and_the_notes_do_not(tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "secret\x1b[2J\u202e\nline " + "x" * 400}))
    recipe = load_recipe("static", calibration=tmp_path / "a.jsonl")
    job = prepare(str(tiny()), tmp_path / "out", recipe, None, "cpu", False)
    assert r"secret\x1b[2J\u202e\nline xx" in describe_plan(job, whole=False)
    assert "x" * 400 not in describe_plan(job, whole=False) and "secret" not in str(job.notes)
