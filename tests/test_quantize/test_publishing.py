"""An output folder can be uploaded as it is."""

import json
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard

from conftest import download, run
from fp8_format import Fp8KitError
from models import REVISIONS, SMOLLM2, config_of
from quantize import quantize
from quantize.recipe import Recipe

PRIVATE = ["train.jsonl", "trainer_state.json", "run.log", "SHA256SUMS", "train.py", "all_results.json"]
PRIVATE += ["license_plates_train.jsonl", "NOTICES.log", "optimizer.pt"]
LEGAL = ["LICENSE", "USAGE_POLICY", "MODEL_LICENSE", "ACCEPTABLE_USE_POLICY.md", "THIRD_PARTY_NOTICES.txt", "Notice"]


@pytest.fixture
def trained(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "my | model")
    for name in (*PRIVATE, *LEGAL):
        (source / name).write_text('{"text": "a secret row"}\n')
    (source / "checkpoint-9").mkdir()
    (source / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense: mit\r\nlanguage: [no]\r\ndatasets: [secret]\r\n---\r\n"
    )
    for name, key in (
        ("config.json", "_name_or_path"),
        ("config.json", "mm_vision_tower"),
        ("tokenizer_config.json", "special_tokens_map_file"),
    ):
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | {key: str(tmp_path / "base")}))
    return source


def test_only_what_the_model_needs_is_published_with_no_path_and_the_rest_is_listed(trained, tmp_path):
    out = tmp_path / "out"
    summary = run(
        "quantize",
        trained,
        "--out",
        out,
        "--config",
        "static",
        "--calibration",
        trained / "train.jsonl",
        "--max-length",
        32,
    )
    assert f"Left behind  {', '.join(sorted([*PRIVATE, 'checkpoint-9/'])[:8])}" in summary.stdout
    names = {path.name for path in out.iterdir()}
    assert (
        not names & {*PRIVATE} and {*LEGAL, "tokenizer.json", "chat_template.jinja", "generation_config.json"} <= names
    )
    assert not [path.name for path in out.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]
    assert yaml.safe_load((out / "fp8kit-recipe.yaml").read_text())["calibration"] == "./train.jsonl"
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.language, card.data.datasets, card.data.base_model) == (
        "mit",
        ["no"],
        None,
        None,
    )
    assert all(
        words in card.text
        for words in (
            r"my \| model",
            "mit, ACCEPTABLE_USE_POLICY.md, LICENSE",
            "static activations",
            "KL 0.0",
            "fp8kit serve",
        )
    )


def test_a_hub_models_card_names_its_base_and_licence(quantized):
    download(SMOLLM2)
    data = ModelCard.load(quantized(SMOLLM2, revision=REVISIONS[SMOLLM2]) / "README.md").data
    assert (data.base_model, data.base_model_relation, data.license) == (SMOLLM2, "quantized", "apache-2.0")


def test_code_is_kept_only_if_a_config_names_it(trained, tmp_path):
    (trained / "own.py").write_text("from .rope import turn\nfrom . import (\n    cache,\n)\nimport train")
    (trained / "rope.py").write_text("def turn():\n    from .own import Own")
    (trained / "cache.py").write_text("")
    (trained / "config.json").write_text(json.dumps(config_of(trained) | {"auto_map": {"AutoModel": "own.Own"}}))
    assert {path.stem for path in quantize(trained, tmp_path / "out").glob("*.py")} == {"own", "rope", "cache"}


def test_an_edited_card_outlives_every_rerun_and_an_untouched_one_is_renewed(trained, tiny, tmp_path):
    out = tmp_path / "out"
    quantize(trained, out)
    assert "unquantized activations" in (quantize(trained, out, "weight-only") / "README.md").read_text()
    (out / "README.md").write_text("Mine")
    for source, overwrite in ((trained, False), (trained, False), (tiny(), True)):
        quantize(source, out, overwrite=overwrite)
        assert (out / "README.md").read_text() == "Mine" and "per-token" in (out / "fp8kit-card.md").read_text()
    (out / "fp8kit-card.md").write_text("Mine too")
    for _ in range(2):
        assert (quantize(tiny(), out) / "fp8kit-card.md").read_text() == "Mine too"


def test_two_folders_of_one_name_are_two_models(trained, tmp_path):
    quantize(trained, tmp_path / "out")
    with pytest.raises(Fp8KitError, match="holds another model"):
        quantize(shutil.copytree(trained, tmp_path / "elsewhere" / trained.name), tmp_path / "out")


def test_a_local_fine_tunes_card_keeps_its_base_and_a_converted_one_has_no_dead_link(trained, tmp_path):
    (trained / "README.md").write_text("---\nbase_model: [org/base, /home/base]\n---\n")
    card = ModelCard.load(quantize(trained, tmp_path / "out") / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("org/base", "finetune") and "](" in card.text
    assert run("quantize.convert", tmp_path / "out", "--out", tmp_path / "converted").returncode == 0
    assert "](" not in (text := (tmp_path / "converted/README.md").read_text()) and "org/base" in text


def test_a_saved_recipe_never_turns_local_data_into_a_hub_id(tiny, tmp_path):
    (tmp_path / "data/wikitext").mkdir(parents=True)
    for recipe in (Recipe(calibration=str(tmp_path / "data/wikitext"), verify=True), Recipe(rows=["a"], verify=True)):
        (tmp_path / "saved.yaml").write_text(yaml.safe_dump(recipe.as_file()))
        with pytest.raises(Fp8KitError, match=r"file \./\S+ does not exist"):
            quantize(tiny(), tmp_path / "out", tmp_path / "saved.yaml")
