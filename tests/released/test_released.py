"""What has been released keeps working. A name may go, once CHANGELOG.md has its upgrade step."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import promises
import pytest
import torch

from conftest import ROOT, run
from live import live_server
from quantize.recipe import load_recipe

# Each holds checkpoints as that commit wrote them, the values that it gave, and its names: see freeze.py.
HERE = Path(__file__).parent
RELEASES = {
    "180779b": ["block", "dynamic", "experts", "static-kv"],
    "6f51aff": ["experts", "hybrid", "mixed", "wrapper"],
}
CHECKPOINTS = [f"{release}/{name}" for release, names in RELEASES.items() for name in names]
# No value is a default.
EVERY_KEY = {
    "weights": "tensor",
    "activations": "static",
    "rounding": "compensated",
    "equalise": True,
    "kv_cache": True,
    "keep_worst": 1,
    "ignore": ["down_proj"],
    "calibration": "owner/dataset",
    "calibration_split": "test",
    "calibration_config": "english",
    "samples": 8,
    "max_length": 64,
    "text_column": "body",
}
MIXED = {"max_kl": 0.01, "keep_activations": ["o_proj"], "verify": True, "rounding": "selective"}


def frozen(checkpoint):
    release, name = checkpoint.split("/")
    return json.loads((HERE / release / "values.json").read_text())[name]


def recipe_values(path):
    return json.loads(json.dumps(dataclasses.asdict(load_recipe(path))))


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("mode", ["weight-only", "fp8"])
def test_a_released_checkpoint_gives_its_values(checkpoint, mode, caplog):
    caplog.set_level("WARNING")
    released, served = frozen(checkpoint), promises.values(HERE / checkpoint, mode == "weight-only")
    expected = {name: torch.tensor(released[name]) for name in ("weight-only", "fp8")}
    errors = (torch.tensor(served[mode]) - expected[mode]).abs().amax(dim=1)
    # On another processor, a value that is rounded to FP8 may rarely fall on the other side of a tie.
    rounds = mode == "fp8" or released["recipe"]["kv_cache"]
    assert (errors > 1e-4).sum() <= 3 * rounds and errors.max() < 0.3
    assert ((expected["fp8"] - expected["weight-only"]).abs().amax(dim=1) > 1e-3).all()  # so the modes are told apart
    if not rounds and "long" in released:
        assert served["long"] == pytest.approx(released["long"], abs=1e-4)
    warnings = [record.getMessage() for record in caplog.records if record.name.startswith(("fp8", "serve"))]
    assert [text for text in warnings if not re.search("weight-only, as asked|AutoTokenizer differs", text)] == []


@pytest.mark.parametrize("checkpoint", ["180779b/dynamic", "6f51aff/hybrid"])
def test_the_16_bit_defaults_move_its_values_far_less_than_fp8_does(checkpoint):
    released = {name: torch.tensor(frozen(checkpoint)[name]) for name in ("weight-only", "fp8")}
    served = torch.tensor(promises.values(HERE / checkpoint, True, "auto")["weight-only"])
    # By the median, since one token of the random hybrid magnifies any noise, in float32 too.
    from_16_bits, from_fp8 = ((other - released["weight-only"]).abs().median() for other in (served, released["fp8"]))
    assert 0 < from_16_bits < from_fp8 / 8


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_released_recipe_means_the_same(checkpoint):
    assert frozen(checkpoint)["recipe"].items() <= recipe_values(HERE / checkpoint / "fp8kit-recipe.yaml").items()


@pytest.mark.parametrize("keys", [EVERY_KEY | {"format": "fp8"}, EVERY_KEY | MIXED | {"format": "compressed-tensors"}])
def test_every_released_recipe_key_gives_its_value(keys, tmp_path):
    (tmp_path / "recipe.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items()))
    values = recipe_values(tmp_path / "recipe.yaml")
    assert {key: values[key] for key in keys} == keys


@pytest.mark.parametrize(("source", "old"), [("180779b/dynamic", "180779b/block"), ("6f51aff/mixed", "6f51aff/hybrid")])
def test_a_released_folder_can_be_converted_and_its_manifest_lets_it_be_replaced(source, old, tmp_path):
    out = shutil.copytree(HERE / old, tmp_path / "out")
    result = run("quantize.convert", HERE / source, "--out", out, "--overwrite")
    assert result.returncode == 0, result.stderr
    assert promises.values(out, False) == promises.values(HERE / source, False)


def upgrade_steps(changelog):
    """The names in the first column of its tables that are headed `Gone`, where the second says what to do."""
    names = set()
    for table in re.findall(r"^\| Gone \|.*\n((?:\|.*\n)+)", changelog, re.M):
        for gone, step in re.findall(r"^\|(.*?)\|(.*)\|$", table, re.M):
            if step.strip():
                names.update(re.findall(r"`(.+?)`", gone))
    return names


def is_part_of(promise, name):
    """A command's flags go with it, as do a route's fields and a function's parameters."""
    return promise.startswith((f"{name} ", f"{name}("))


def check_names(kept, belongs):
    released = {line for release in RELEASES for line in (HERE / release / "names.txt").read_text().splitlines()}
    promised = set(filter(belongs, released))
    lost = promised - set(kept)
    steps = upgrade_steps((ROOT / "CHANGELOG.md").read_text())
    unexplained = [line for line in sorted(lost) if not any(is_part_of(line, name) for name in steps)]
    assert promised
    assert unexplained == [], "keep these, or give each name a row under `Gone` in CHANGELOG.md"
    # A row for a name that still works would let it break unseen.
    listed = [name for name in steps if any(is_part_of(line, name) for line in promised)]
    assert [name for name in listed if not any(is_part_of(line, name) for line in lost)] == []


def is_http(promise):
    return promise.startswith(("/", "fp8kit_"))


def is_command(promise):
    return promise.startswith(("fp8kit ", "python ", "make "))


def test_a_route_field_or_metric_is_kept_or_has_its_upgrade_step():
    with live_server(HERE / "6f51aff/mixed") as live:
        check_names(promises.http_promises(live.http), is_http)


def test_a_command_or_flag_is_kept_or_has_its_upgrade_step(monkeypatch):
    monkeypatch.chdir(ROOT)
    result = run("tests.released.promises")
    assert result.returncode == 0, result.stderr
    check_names(promises.command_promises(result.stdout), is_command)


def test_a_python_name_is_kept_or_has_its_upgrade_step():
    check_names(promises.python_promises(), lambda promise: not is_http(promise) and not is_command(promise))


def test_only_a_row_with_a_step_lets_a_name_go():
    changelog = "- `a` is new.\n\n| Gone | Instead |\n|---|---|\n| `b`, `c --d` | use `e` |\n| `f` | |\n"
    assert upgrade_steps(changelog) == {"b", "c --d"}
    assert is_part_of("python -m serve --port | takes a value", "python -m serve")
    assert not is_part_of("python -m serve.tune | exists", "python -m serve")
    assert not is_part_of("fp8kit_num_preemptions_total | is a counter", "fp8kit_num_preemptions")
