import pytest
import yaml

from fp8_format import Fp8KitError
from quantize.recipe import built_in_recipes, load_recipe

TEXT = "weights: tensor\nactivations: static\nsamples: 5\nignore:\n  - down_proj\n"


def test_every_built_in_recipe_loads():
    assert {"dynamic", "static", "block", "weight-only"} <= set(built_in_recipes())
    assert len({load_recipe(name) for name in built_in_recipes()}) == len(built_in_recipes())


def test_flags_override_the_file(tmp_path):
    (tmp_path / "r.yaml").write_text(TEXT + "calibration: data.txt\n")
    (tmp_path / "data.txt").touch()
    recipe = load_recipe(tmp_path / "r.yaml", samples=7, ignore=["o_proj"], max_length=None)
    assert (recipe.weights, recipe.samples, recipe.ignore, recipe.max_length) == ("tensor", 7, ("o_proj",), 512)
    assert recipe.calibration == str(tmp_path / "data.txt")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.replace("  -", "\t-").encode(),
        TEXT.replace("weights: tensor", "Weights: Tensor ").replace("5", '"5"').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(TEXT)
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert load_recipe(tmp_path / "saved.yaml") == load_recipe(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wieghts: tensor", "did you mean weights"),
        ("weights: chanel", "did you mean channel"),
        ("weights: tensor\nweights: block", "twice"),
        ("activations: null", "did you mean none"),
        ("weights: [", "not valid YAML"),
        ("activations: static\nsamples: 1:30", "whole number.*'1:30'"),
        ("activations: static\nsamples: 0x40", "whole number.*'0x40'"),
        ("max-length: 8\nMax_Length: 9", "twice"),
        ("", "must hold lines"),
        ("activations: static\nsamples: 0", "at least 1"),
        ("kv_cache: maybe", "true or false"),
        ("ignore: {a: b}", "must be a list"),
        ("weights: block\nactivations: static", "no engine runs"),
        ("format: fp8", "no per-channel form: use --format compressed-tensors"),
        ("format: fp8\nweights: tensor\nactivations: none", "no weight-only form"),
        ("calibration: a.txt", "--calibration would not be used"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(Fp8KitError, match=message):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("samples", "064", 64),
        ("max_length", "0100", 100),
        ("calibration_config", "no", "no"),
        ("calibration_config", "1.10", "1.10"),
        ("calibration_split", "2024-01-31", "2024-01-31"),
        ("text_column", "1", "1"),
        ("ignore", "[1.10]", ("1.10",)),
        ("kv_cache", "yes", True),
        ("equalise", "Off", False),
        ("text_column", "~", None),
    ],
)
def test_a_value_means_what_was_typed_and_survives_saving(tmp_path, key, written, meant):
    (tmp_path / "r.yaml").write_text(f"activations: static\n{key}: {written}\n")
    recipe = load_recipe(tmp_path / "r.yaml")
    assert getattr(recipe, key) == meant
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe.as_file()))
    assert load_recipe(tmp_path / "r.yaml") == recipe
