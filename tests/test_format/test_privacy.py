"""No credential or local path is published, and nothing that the model needs is lost or changed on the way."""

import json
import shutil

import pytest

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.files.source import is_legal, open_source
from models import config_of
from quantize import quantize
from quantize.convert.rewrite import convert, portable_plan
from quantize.output.companions import left_behind
from quantize.output.privacy import public_json, public_text

TOKEN = "hf_" + "Sesame" * 6
# Each secret holds "sesame", and each path the user "alibaba".
PLANTED = {
    "use_auth_token": "sesame",
    "token": "sesame",
    "wandb_token": "sesame0123456789abcdef0123",
    "remark": f"logged in with {TOKEN}",
    "storage": {"aws_secret_access_key": "sesame", "headers": [{"Authorization": "Bearer sesame"}]},
    "mirror": "https://alibaba:sesame@example.com/m?X-Amz-Signature=sesame",
    "rows": ["/home/alibaba/rows.jsonl", [{"deep": "/cluster/alibaba/my run (2)/x"}], "~alibaba/x", "/home/alibaba"],
    "run": "C:\\Users\\alibaba\\run",
    "others": ["D:/alibaba/run", "\\\\server\\alibaba\\run", "file:///x/alibaba/run", "../../alibaba/run"],
    "mixture": {"/data/alibaba/a/rows": 1, "/data/alibaba/b/rows": 2, "C:\\alibaba\\c": 3},
    "command": "train.py --data=/mnt/alibaba/rows --out 'C:\\Users\\alibaba smith\\out' local:/home/alibaba/x",
    "spare_tokens": [TOKEN],
    "training_vocab": "/home/alibaba/vocab.txt",
    "data_pattern": "/home/alibaba/*.jsonl",
    "inner": {"_name_or_path": "runs/alibaba/step-5", "vocab_file": "C:\\alibaba\\vocab.txt"},
}
LOOK_ALIKES = {
    "image_token": "/home/image",
    "eos_token": "reserved_special_token_250",
    "extra_special_tokens": {"access_token": "<access>", "cwd": "/usr/bin"},
    "added_tokens_decoder": {"7": {"content": "C:\\Users\\x"}},
    "access_token": "<|access|>",
    "chat_template": "/no_think/{{ messages }} Save files in /mnt/data/out or /home/user/out.",
    "prompts": {"query": "/search/code Find /home/user/a.py: "},
    "split_pattern": "/home/[a-z]+/",
    "splits": ["/foo/[a-z]+$", "/abc/", "\\\\d+\\s", "/think", "a/b/c", "https://example.com/home/u/x"],
    "stop_strings": ["/end/turn"],
    "audio_config": {"_name_or_path": "openai/whisper-small"},
    "name": "sk-llama-3-8b-instruct-tuned-on-slovak-news",
    "num_secrets": 3,
}


def add(path, values):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(old | values))


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    words = (b"sesame", b"alibaba", bytes(folder.parent).lower())
    return [(path.name, word) for path in files for word in words if word in path.read_bytes().lower()]


@pytest.mark.slow
def test_no_byte_of_the_output_holds_a_secret_planted_anywhere(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "alibaba/model")
    configs = ["config.json", "generation_config.json", "tokenizer_config.json", "preprocessor_config.json"]
    configs += ["processor_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"]
    for name in configs:
        add(source / name, {"training": PLANTED})
    add(source / "tokenizer_config.json", {"use_auth_token": TOKEN, "token": "sesame"})
    add(source / "config.json", {"auto_map": {"AutoModel": "own.Own"}})
    (source / "modules.json").write_text(json.dumps([{"path": "1_Pooling"} | PLANTED]))
    (source / "own.py").write_text(f"# from /home/alibaba/own.py\nTOKEN = '{TOKEN}'\nCACHE = '/tmp/cache'\n")
    with (source / "chat_template.jinja").open("a") as template:
        template.write(f"{{# {TOKEN} #}}")
    (source / "README.md").write_text(f"---\nlicense_link: /home/alibaba/terms\nlicense_name: {TOKEN}\n---\n")
    private = ["LICENSE_SERVER.env", "LICENSE_KEY", "LICENSE.key", ".env", "ranker.model", "mail.jinja", "train.py"]
    for name in (*private, "1_Pooling/notes.json", "2_Unlisted/config.json"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text('{"a": "sesame"}')
    (rows := source / "rows.jsonl").write_text('{"text": "Some words to calibrate on."}\n')

    out = quantize(source, tmp_path / "out", "static", calibration=rows, samples=1, max_length=16, verify=False)
    assert leaks(out) == []
    assert all((out / name).is_file() for name in configs) and "'/tmp/cache'" in (out / "own.py").read_text()
    assert config_of(out)["training"]["mixture"] == {"rows": 1, "rows_": 2, "c": 3}

    (out / "README.md").write_text(f"Run with {TOKEN} on /home/alibaba/rows, from C:\\Users\\alibaba\\run.")
    add(out / "tokenizer.json", PLANTED)
    add(out / "special_tokens_map.json", PLANTED)
    convert(portable_plan(open_checkpoint(out))[0], tmp_path / "converted", False)
    assert leaks(tmp_path / "converted") == []
    assert (tmp_path / "converted/README.md").read_text() == "Run with REMOVED on rows, from run."


def test_what_only_looks_private_is_unchanged():
    assert public_json(LOOK_ALIKES) == LOOK_ALIKES
    prose = "curl http://localhost:8000/v1/models, or POST /v1/chat/completions. See ./data/rows and </data>/a/b."
    assert public_text(prose) == prose


def test_all_that_the_model_needs_is_copied_byte_for_byte(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "model")
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": "/home/u/x"}, "content": "C:\\Users\\u"}
    needed = {
        "tokenizer.json": json.dumps(tokenizer),
        "vocab.json": '{"/home/u/x": 0, "token": 1, "C:\\\\Users\\\\u": 2}',
        "merges.txt": "/home/u /x",
        "tiktoken.model": "/home/u/x 0",
        "additional_chat_templates/tool_use.jinja": "Files are in /home/user/files.",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
        "1_Pooling/config.json": '{"pooling_mode_lasttoken":  true}',
        "2_Dense/config.json": "{}",
        "2_Dense/model.safetensors": "weights",
        "config_sentence_transformers.json": '{"prompts": {"query": "/find/this "}}',
        "sentence_bert_config.json": "{}",
        "video_preprocessor_config.json": json.dumps(LOOK_ALIKES),
        "LICENSES/MIT.txt": "terms",
        "tokenization_own.py": "FILES = {'vocab_file': 'ice_text.model'}",
        "ice_text.model": "pieces",
    }
    for name, text in needed.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    add(source / "config.json", {"auto_map": {"AutoModel": "own.Own"}})
    out = quantize(source, tmp_path / "out", verify=False)
    assert {name: (out / name).read_text() for name in needed} == needed
    assert left_behind(open_source(source)) == []
    assert quantize(source, out, verify=False) == out  # the folders are known as ours


def test_licences_are_told_from_licence_keys():
    terms = ["LICENSE-2.0.txt", "LICENSE.APACHE", "COPYING.LESSER", "Llama-3.1-LICENSE", "LICENSE-MODEL.adapter"]
    others = ["LICENSE.env", "LICENSE_KEY.txt", "LICENSE.lic", "LICENSE.pem", "NOTICE.yaml", "LICENSE.sh"]
    assert [name for name in terms + others if is_legal(name)] == terms
