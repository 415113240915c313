"""Rows whose text could be lost or cut in silence."""

import json

import pytest
from test_calibration_tables import CHAT, read, saved

from fp8_format import Fp8KitError


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": CHAT[:1], "completion": "Because."}, "Why?\n\nBecause."),
        ({"prompt": "Why?", "completion": CHAT[1:]}, "Why?\n\nBecause."),
        ({"messages": [{"role": "user", "content": ["Why", "so?"]}]}, "Why\nso?"),
        ({"question": "Where?", "answer": ["Paris"]}, "Where?\n\nParis"),
        ({"question": "Where?", "context": ["Here", "there"], "answer": "So"}, "Where?\n\nHere\nthere\n\nSo"),
    ],
)
def test_no_words_of_a_conversation_are_dropped(tmp_path, row, text):
    assert read(saved(tmp_path, "a.jsonl", json.dumps(row))) == ([text], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps({"text": ["a", "b"], "data": [{"source": "web"}, {"source": "book"}]})),
        ("a.json", json.dumps([{"text": text, "hash": 2**64 - 5} for text in "ab"])),
        ("a.csv", 'text;"price, net, EUR"\na;1\nb;2\n'),
    ],
)
def test_the_text_is_found(tmp_path, name, content):
    assert read(saved(tmp_path, name, content)) == (["a", "b"], [])


def test_tab_indented_code_in_a_quoted_tsv_is_one_cell(tmp_path):
    code = "def f():\n\treturn 1\n\tpass"
    assert read(saved(tmp_path, "a.tsv", f'id\ttext\n1\t"{code}"\n')) == ([code], [])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", json.dumps({"instruction": "Use these", "data": ["a", "b"]}), "give --text-column"),
        ("a.tsv", '"id"\t"text"\n1\t"He said \\"hi\\" to me\nand left"\n', "check the quotes"),
        ("a.jsonl", '[{"text": "a"},\n{"text": "b"}]', "name a JSON document .json"),
        (
            "a.jsonl",
            "\n".join(json.dumps({"text": text}, indent=1) for text in "ab"),
            "Each line must hold a whole row",
        ),
        ("a.tsv", 'text\n"Great" is the word.\n', "check the quotes"),
        ("a.csv", "id,text,label\n1,Hello, world,\n", "more cells than the header"),
        ("a.csv", 'text\n"Great" is the word.\n', "the end of the line expected"),
    ],
)
def test_what_could_be_misread_is_named(tmp_path, name, content, words):
    with pytest.raises(Fp8KitError, match=words):
        read(saved(tmp_path, name, content))
