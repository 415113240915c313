"""The tokens and the prompt are the model's own, wherever its folder keeps them."""

import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from conftest import ROOT
from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from models import config_of
from quantize import quantize

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
STALE = "stale" + PLAIN
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
CHAT = [{"role": role, "content": role[0] * 2} for role in ("system", "user", "assistant", "user")]
PROMPT = "[system]ss[user]uu[assistant]aa[user]uu"


def each_message(body):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


def put(folder, files):
    """A dict is merged into the JSON file of that name."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(value, dict):
            value = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | value)
        path.write_text(value)
    return folder


def prompt(folder, messages=CHAT):
    tokenizer = Tokenizer(open_source(folder))
    text = tokenizer.conversations.render(messages, True, {}, "")
    return tokenizer.decode(tokenizer.encode(text, special_tokens=False))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.jinja"))


NAMED = [{"name": "rag", "template": STALE}, {"name": "default", "template": PLAIN}]
PLACES = {
    "string": {"tokenizer_config.json": {"chat_template": PLAIN}},
    "named list": {"tokenizer_config.json": {"chat_template": NAMED}},
    "file": {"chat_template.jinja": PLAIN, "tokenizer_config.json": {"chat_template": STALE}},
    "additional": {"chat_template.jinja": PLAIN, "additional_chat_templates/rag.jinja": STALE},
    "processor": {"chat_template.json": {"chat_template": PLAIN}},
    "processor's config": {"processor_config.json": {"chat_template": PLAIN}},
}


@pytest.mark.parametrize("place", PLACES)
def test_the_template_is_found_and_published_wherever_it_is_kept(folder, tmp_path, place):
    assert prompt(put(folder, PLACES[place])) == PROMPT
    assert prompt(quantize(folder, tmp_path / "out")) == PROMPT


def test_the_processors_template_wins_only_for_several_modalities(folder):
    assert prompt(put(folder, {"chat_template.jinja": STALE} | PLACES["processor"])) == "stale" + PROMPT
    assert prompt(put(folder, {"config.json": {"model_type": "llava", "text_config": config_of(folder)}})) == PROMPT


@pytest.mark.parametrize("own_tokenizer", [False, True])
@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        (PLACES["string"], {}),
        (PLACES["named list"], {}),
        (PLACES["file"], {}),
        ({"chat_template.jinja": STALE}, PLACES["string"]),
        ({"chat_template.jinja": STALE}, {"chat_template.jinja": PLAIN}),
    ],
)
def test_a_wrapper_has_its_own_template_or_else_its_text_models(folder, tmp_path, inner, outer, own_tokenizer):
    wrapper = put(tmp_path / "wrapper", {"config.json": {"model_type": "ultravox", "text_model_id": str(folder)}})
    for path in folder.glob("tokenizer*") if own_tokenizer else ():
        shutil.copy(path, wrapper)
    put(folder, inner)
    assert prompt(put(wrapper, outer)) == PROMPT
    copy = put(tmp_path / "copy", {"config.json": {"model_type": "ultravox", "text_config": config_of(folder)}})
    put(copy, {name: path.read_text() for name, path in open_source(wrapper).companion_files().items()})
    assert prompt(copy) == PROMPT


@pytest.mark.parametrize(
    "body",
    [
        PARTS,
        "{{ m.content[0].text }}",
        "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}",
        "{% if m.role == 'system' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}",
    ],
)
def test_a_template_that_renders_only_parts_gets_the_words(folder, body):
    assert prompt(put(folder, {"chat_template.jinja": each_message(body)})) == PROMPT


@pytest.mark.parametrize(
    ("condition", "named"), [("m.role != 'system'", "message 1 .role 'system'"), ("loop.index != 3", "message 3")]
)
def test_a_message_that_the_template_drops_is_refused(folder, condition, named):
    put(folder, {"chat_template.jinja": each_message("{% if " + condition + " %}{{ m.content }}{% endif %}")})
    assert prompt(folder, CHAT[1:2]) == "[user]uu"
    with pytest.raises(Fp8KitError, match=named):
        prompt(folder)


def test_a_template_may_cut_an_earlier_turns_reasoning(folder):
    put(folder, {"chat_template.jinja": each_message("{{ m.content.split('</think>')[-1] | trim }}")})
    assert prompt(folder, [*CHAT[:2], {"role": "assistant", "content": "hm</think> aa"}, CHAT[3]]) == PROMPT


@pytest.mark.parametrize("template", [each_message("{{ m.value }}"), "{% broken", NAMED[:1]])
def test_an_unusable_template_is_found_at_the_start_and_costs_only_chat(folder, caplog, template):
    tokenizer = Tokenizer(open_source(put(folder, {"tokenizer_config.json": {"chat_template": template}})))
    assert "unusable" in caplog.text and not tokenizer.has_chat_template
    assert tokenizer.decode(tokenizer.encode("hi")) == "hi"
    with pytest.raises(Fp8KitError, match=r"unusable.*--chat-template"):
        tokenizer.conversations.render(CHAT, True, {}, "")


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_class_does_not_drop_the_files_steps_nor_the_file_the_configs_tokens(folder, caplog, kind):
    alphabet = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ1", "ĠĠ"])}
    saved = tokenizers.Tokenizer(models.BPE(alphabet, [("Ġ", "Ġ"), ("Ġ", "1")]))
    saved.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    saved.decoder = decoders.ByteLevel()
    saved.save(str(folder / "tokenizer.json"))
    added = {"258": {"content": "<new>", "special": True}}
    put(folder, {"tokenizer_config.json": {"tokenizer_class": kind, "added_tokens_decoder": added}})
    put(folder, {"config.json": {"model_type": "gpt2"}})
    tokenizer, text = Tokenizer(open_source(folder)), "a  1"
    assert AutoTokenizer.from_pretrained(folder).encode(text) != saved.encode(text).ids
    assert tokenizer.encode(text + "<new>") == [*saved.encode(text).ids, 258]
    assert tokenizer.context_free and caplog.text.count("AutoTokenizer differs") == 1


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "phi3", "granite", "mistral"])
@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GPT2Tokenizer", "PreTrainedTokenizerFast", None])
def test_the_class_is_the_one_that_transformers_chooses(folder, model_type, kind):
    put(folder, {"tokenizer_config.json": {"tokenizer_class": kind}, "config.json": {"model_type": model_type}})
    assert type(Tokenizer(open_source(folder)).backend) is type(AutoTokenizer.from_pretrained(folder))


def test_the_class_decides_where_spaces_go(folder, caplog):
    """Llama 2's file puts a space after every special token, and its `legacy: false` says not to."""
    pieces = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    saved = tokenizers.Tokenizer(models.BPE(pieces, [("▁", "a")], byte_fallback=True))
    saved.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    saved.add_special_tokens(["<unk>", "<s>", "</s>"])
    saved.save(str(folder / "tokenizer.json"))
    put(folder, {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "legacy": False}})
    assert Tokenizer(open_source(folder)).encode("a</s>a", False) == [5, 2, 4] != saved.encode("a</s>a").ids
    assert "differs" not in caplog.text


def test_a_sentencepiece_model_alone_is_enough(folder, tmp_path):
    lines, model = (ROOT / "tests/support/held_out.txt").read_text().splitlines(), io.BytesIO()
    as_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=400, minloglevel=2, num_threads=1, **as_llama
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    put(folder, {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}})
    tokenizer, text = Tokenizer(open_source(quantize(folder, tmp_path / "out"))), "The river ran 中"
    assert tokenizer.encode(text) == [
        1,
        *sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text),
    ]
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tokenizer.json": "{"}, "tokenizer of"),
        ({"tokenizer.model": "damaged"}, "tokenizer of"),
        ({"vocab.txt": "a", "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}, "tokenizer of"),
        ({"vocab.json": {"a": 0}, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}, "tokenizer of"),
        ({"generation_config.json": "{"}, "generation_config.json"),
    ],
)
def test_what_cannot_be_served_is_found_before_quantizing(folder, tmp_path, files, words):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(Fp8KitError, match=words):
        quantize(put(folder, files), tmp_path / "out")
