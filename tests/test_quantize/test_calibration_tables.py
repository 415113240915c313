"""Tables as pandas and `datasets` write them give one sample a row; a bad row is counted, and doubt is voiced."""

import json
import os
import random
from types import SimpleNamespace

import pandas as pd
import pytest
from datasets import Dataset

from fp8_format import Fp8KitError
from quantize.calibration.samples import load_samples
from quantize.recipe import Recipe

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
PARTS = ['"', '""', ",", "\t", "\n", "\n\n", ";", "|", "'", "\\", "} {", " ", "text", "question", "NaN", "é", "😀"]
CHARACTERS = SimpleNamespace(has_chat_template=False, encode=lambda text: [*map(ord, text)])


def read(path, **options):
    model = SimpleNamespace(context=512, vocab=1 << 21)
    samples, notes = load_samples(Recipe(calibration=str(path), **options), CHARACTERS, model)
    return ["".join(map(chr, sample)) for sample in samples], [note for note in notes if "skipped" in note]


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


WRITERS = {
    "pandas.csv": lambda frame, path: frame.to_csv(path),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, sep=";", index=False),
    "pipes.csv": lambda frame, path: frame.to_csv(path, sep="|", index=False),
    "pandas.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "pandas.parquet": lambda frame, path: frame.to_parquet(path),
    "pandas.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    **{
        f"{orient}-{indent}.json": lambda frame, path, orient=orient, indent=indent: frame.to_json(
            path, orient=orient, indent=indent
        )
        for orient in ("records", "columns", "split", "index", "table", "values")
        for indent in (0, 2)
    },
    **{
        f"datasets.{suffix}": lambda frame, path, method=method, options=options: getattr(
            Dataset.from_dict(frame.to_dict("list")), method
        )(str(path), **options)
        for suffix, method, options in [
            ("csv", "to_csv", {}),
            ("tsv", "to_csv", {"sep": "\t"}),
            ("json", "to_json", {}),
            ("jsonl", "to_json", {}),
            ("parquet", "to_parquet", {}),
            ("saved", "save_to_disk", {}),
        ]
    },
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("column", ["text", "messages"])
def test_what_a_library_wrote_is_read_back(tmp_path, name, column):
    for seed in range(6):
        rng = random.Random(seed)
        texts = [f"{''.join(rng.choices(PARTS, k=rng.randint(0, 9)))}w{rng.choice(PARTS)}".strip() for _ in range(12)]
        chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}] for text in texts]
        columns = [(column, texts if column == "text" else chats), ("id", range(12)), ("score", [0.5] * 12)]
        columns = columns[: 1 + seed % 3]
        rng.shuffle(columns)
        WRITERS[name](pd.DataFrame(dict(columns)), path := tmp_path / f"{seed}-{name}")
        assert read(path) == (texts if column == "text" else [f"{text}\n\nYes" for text in texts], []), seed


def test_a_cell_is_not_taken_for_the_header(tmp_path):
    path = saved(tmp_path, "a.csv", "id,body,type\n1,Why?,question\n2,Because.,statement\n")
    with pytest.raises(Fp8KitError, match=r"id,body,type.*--text-column"):
        read(path)
    assert read(path, text_column="body") == (["Why?", "Because."], [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"text": "Words", "data": ["a", "b", "c"]}, "Words"),
        ({"rows": ["a", "b", "c"], "text": "Words"}, "Words"),
        ({"messages": CHAT, "tags": ["a", "b"]}, "Why?\n\nBecause."),
    ],
)
def test_lists_in_a_row_are_not_taken_for_rows(tmp_path, name, count, row, text):
    assert read(saved(tmp_path, name, f"{json.dumps(row)}\n" * count)) == ([text] * count, [])


@pytest.mark.parametrize("ids", [True, False])
def test_a_quotation_does_not_swallow_the_rows_of_a_tsv(tmp_path, ids):
    lines = ["text", '"It opens', "b", "c", 'and closes"', "e"]
    path = saved(tmp_path, "a.tsv", "".join(f"{number}\t" * ids + f"{line}\n" for number, line in enumerate(lines)))
    with pytest.raises(Fp8KitError, match="could each be a row"):
        read(path)


def test_quotation_marks_inside_a_cell_are_text(tmp_path):
    texts = ['The word is "great".', 'It is 5" long']
    assert read(saved(tmp_path, "a.tsv", "text\n" + "\n".join(texts))) == (texts, [])


def test_unnamed_cells_are_rows_and_two_texts_need_a_choice(tmp_path):
    path = saved(tmp_path, "a.json", json.dumps([["x1", "One"], ["x2", "Two"]]))
    with pytest.raises(Fp8KitError, match="--text-column one of 0, 1"):
        read(path)
    assert read(path, text_column="1") == (["One", "Two"], [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "bad", [{"id": "x1"}, {"id": 1, "title": "a"}, {"text": "a \ud83d"}, {"text": "\ude00"}, {"text": float("nan")}]
)
def test_a_bad_first_row_is_skipped_and_counted(tmp_path, name, bad):
    rows = [bad, {"text": "😀 \\ud83d"}]
    path = saved(tmp_path, name, json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows)))
    texts, (note,) = read(path)
    assert texts == ["😀 \\ud83d"] and "skipped 1 " in note and "row 1" in note


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", '"a"\n{"text": oops\n"b"\n'), ("a.csv", "id,text\n1,a\n2,stray, comma\n3,b\n")]
)
def test_a_broken_line_is_skipped_and_counted(tmp_path, name, text):
    texts, (note,) = read(saved(tmp_path, name, text))
    assert texts == ["a", "b"] and "row 2" in note


def test_two_columns_of_one_name_are_refused(tmp_path):
    with pytest.raises(Fp8KitError, match="two columns named 'text'"):
        read(saved(tmp_path, "a.csv", "text,Text\na,b\n"))


def test_a_noncharacter_is_text(tmp_path):
    assert read(saved(tmp_path, "a.json", json.dumps(["a\uffffb"]))) == (["a\uffffb"], [])


def test_columns_of_different_lengths_are_refused(tmp_path):
    with pytest.raises(Fp8KitError, match="columns of different lengths"):
        read(saved(tmp_path, "a.json", json.dumps({"prompt": ["a", "b"], "response": ["c"]})))


@pytest.mark.parametrize(("head", "row"), [("[", '"a",\n'), ('{\n"data": [', '{"text": "a"},\n')])
def test_a_huge_document_is_refused_unread(tmp_path, head, row):
    (path := tmp_path / "a.json").write_bytes((head + row * 100_000).encode() + b"\xff")
    os.truncate(path, 50 << 30)
    try:
        with pytest.raises(Fp8KitError, match=r"over 1 GB.*JSONL"):
            read(path)
    finally:
        path.unlink()
