"""A vocabulary in tiktoken's format gives the tokens that tiktoken gives with the maker's pattern, or is refused."""

import base64
import json
import random
import shutil

import pytest
import tiktoken
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from conftest import ROOT
from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from models import TEMPLATE
from quantize import quantize
from serve.engine.grammar import Constraint, Grammars, Shape
from serve.params import StructuredOutputs

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = [  # Kimi K2's pattern
    r"[\p{Han}]+",
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
BITS = [
    *"中文字々〇のア한éǅʰ😀。１٣²'\t\n\r\u0301\x85\xa0\u3000\x1c",
    " ",
    "  ",
    "camel",
    "Case",
    "'S",
    "'ll",
    "12345",
    "[EOS]",
]
RNG = random.Random(0)
TEXTS = ["".join(RNG.choices(BITS, k=30)) for _ in range(300)] + ["<|reserved_token_503|> a <|im_end|>"]
TEXTS += (ROOT / "tests/support/held_out.txt").read_text().splitlines()[:40]
SIZE = 500
SPECIAL = {"[BOS]": SIZE, "[EOS]": SIZE + 1, "<|im_end|>": SIZE + 5}
CODE = """
raise SystemExit("the folder's code was run")

class TikTokenTokenizer(PreTrainedTokenizer):
    num_reserved_special_tokens = 8
    pat_str = PATTERN
"""


@pytest.fixture(scope="module")
def ranks():
    """Trained on unsplit text, so that a wrong split changes the tokens."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=[*byte_of], show_progress=False)
    core.train_from_iterator([text.replace("[EOS]", "") for text in TEXTS], trainer)
    return {bytes(map(byte_of.get, token)): rank for token, rank in core.get_vocab().items()}


@pytest.fixture
def folder(tiny, tmp_path, ranks):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    lines = [b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.get)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text(CODE.replace("PATTERN", f"'|'.join({KIMI!r})"))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {index: {"content": text, "special": True} for text, index in SPECIAL.items()},
        "additional_special_tokens": ["<|im_end|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def makers(ranks, pattern):
    reserved = {f"<|reserved_token_{index}|>": index for index in {*range(SIZE, SIZE + 8)} - {*SPECIAL.values()}}
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=SPECIAL | reserved)
    return [encoding.encode(text, allowed_special="all") for text in TEXTS]


def test_the_tokens_are_tiktokens_in_the_source_and_in_the_output(folder, tmp_path, ranks):
    expected = makers(ranks, "|".join(KIMI))
    assert expected != makers(ranks, "|".join(KIMI).replace(r"&&[^\p{Han}]", ""))
    for model in (folder, quantize(folder, tmp_path / "out", verify=False)):
        tokenizer = Tokenizer(open_source(model))
        assert [*map(tokenizer.encode, TEXTS)] == expected
        assert [tokenizer.decode(ids, skip_special=False) for ids in expected] == TEXTS
        assert (tokenizer.backend.eos_token_id, tokenizer.backend.chat_template) == (SIZE + 1, TEMPLATE)


def test_the_pattern_is_the_folders_own(folder, ranks):
    pattern = r"\p{L}+|\p{N}|\s+"  # tiktoken drops what does not match
    (folder / "tokenization_kimi.py").write_text(CODE.replace("PATTERN", repr(pattern)))
    assert [*map(Tokenizer(open_source(folder)).encode, TEXTS)] == makers(ranks, pattern)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("load_pattern()", "one plain string"),
        ("'a'\n    def __init__(self): self.pat_str += 'b'", "one plain string"),
        (repr(r"\p{N}{1,3}+"), "another way"),
        ("(", "cannot be read"),
        (None, "tokenization_kimi.py, which does, is missing"),
    ],
)
def test_a_pattern_that_is_not_known_is_refused(folder, tmp_path, pattern, words):
    (folder / "tokenization_kimi.py").unlink()
    if pattern:
        (folder / "tokenization_kimi.py").write_text(CODE.replace("PATTERN", pattern))
    with pytest.raises(Fp8KitError, match=words):
        quantize(folder, tmp_path / "out")


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model", "qwen.tiktoken"])
def test_another_class_does_not_get_transformers_default_pattern(folder, name):
    (folder / "tiktoken.model").rename(folder / name)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(Fp8KitError, match=f"{name} does not say how text is split"):
        Tokenizer(open_source(folder))


def test_structured_output_takes_these_tokens_and_bounds_a_gap_made_of_long_ones(folder):
    tokenizer = Tokenizer(open_source(folder))
    grammar = Grammars(tokenizer, 512, {SIZE + 1}).compile(StructuredOutputs(json={"type": "object"}), Shape())
    constraint, (one,), (two,) = Constraint(grammar, 0), tokenizer.encode(" "), tokenizer.encode("  ")
    for position, token in enumerate([*tokenizer.encode("{"), *[two] * 9, one]):
        assert constraint.allowed()[token]
        constraint.consume(position, token)
    assert constraint.allowed()[one] and not constraint.allowed()[two]
