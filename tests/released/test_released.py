"""What has been released keeps working. Add to these tests; do not change them."""

import dataclasses
import json
import shutil
from pathlib import Path

import promises
import pytest
import torch

from conftest import ROOT, run
from fp8_format.checkpoint.validation import open_checkpoint
from live import live_server
from quantize.recipe import load_recipe

# Each holds checkpoints as that commit wrote them, the values that it gave, and its interface: see promises.py.
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/values.json"))
CHECKPOINTS = [path.parent for release in RELEASES for path in sorted(release.glob("*/config.json"))]
RECIPE = """
weights: tensor
activations: static
rounding: compensated
equalise: true
kv_cache: true
keep_worst: 1
ignore: [down_proj]
format: fp8
calibration: owner/dataset
calibration_split: train
calibration_config: default
samples: 8
max_length: 64
text_column: text
"""


def frozen(checkpoint):
    return json.loads((checkpoint.parent / "values.json").read_text())[checkpoint.name]


def short_name(path):
    return str(path.relative_to(Path(__file__).parent))


def test_the_first_release_is_whole():
    assert {f"180779b/{name}" for name in promises.CHECKPOINTS} <= set(map(short_name, CHECKPOINTS))


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=short_name)
@pytest.mark.parametrize("mode", ["weight-only", "fp8"])
def test_a_released_checkpoint_gives_its_values(checkpoint, mode):
    actual = torch.tensor(promises.logprobs(checkpoint, mode == "weight-only"))
    expected = {name: torch.tensor(frozen(checkpoint)[name]) for name in ("weight-only", "fp8")}
    errors = (actual - expected[mode]).abs().amax(dim=1)
    # On another processor, a value that is rounded to FP8 may rarely fall on the other side of a tie.
    rounds = mode == "fp8" or frozen(checkpoint)["recipe"]["kv_cache"]
    assert (errors > 1e-4).sum() <= 3 * rounds and errors.max() < 0.3
    assert ((expected["fp8"] - expected["weight-only"]).abs().amax(dim=1) > 1e-3).all()  # so the modes are told apart
    assert not open_checkpoint(checkpoint).warnings


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=short_name)
def test_a_released_recipe_means_the_same(checkpoint):
    recipe = json.loads(json.dumps(dataclasses.asdict(load_recipe(checkpoint / "fp8kit-recipe.yaml"))))
    assert frozen(checkpoint)["recipe"].items() <= recipe.items()


@pytest.mark.parametrize("release", RELEASES, ids=short_name)
def test_a_released_folder_can_be_converted_and_replaced(release, tmp_path):
    out = shutil.copytree(release / "block", tmp_path / "out")
    result = run("quantize.convert", release / "dynamic", "--out", out, "--overwrite")
    assert result.returncode == 0, result.stderr
    assert promises.logprobs(out, True) == promises.logprobs(release / "dynamic", True)


@pytest.mark.parametrize("release", RELEASES, ids=short_name)
@pytest.mark.parametrize("kind", ["python", "commands", "http"])
def test_the_released_interface_is_kept(release, kind, monkeypatch):
    monkeypatch.chdir(ROOT)
    if kind == "http":
        with live_server(release / "dynamic") as live:
            kept = promises.http_promises(live.http)
    else:
        kept = promises.python_promises() if kind == "python" else promises.command_promises()
    promised = (release / f"{kind}.txt").read_text().splitlines()
    assert len(promised) > 80 and [line for line in promised if line not in kept] == []


def test_a_recipe_with_every_key_opens(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    assert len(load_recipe(tmp_path / "recipe.yaml").as_file()) >= 14
