"""Every causal type of the installed transformers is quantized, served and proved, or refused by name."""

import contextlib

import pytest
import transformers

from census import MOST_WANTED, Unbuildable
from census_proof import TYPES, WITH_IMAGES, Row, prove, published
from census_sight import image_cell, image_runner
from census_towers import NEED_EXTRA, TOWERS
from census_vision import INSTALLED, SITE, cells_with_vision

DOZEN = [
    "gemma3",
    "gemma4",
    "deepseek_v3",
    "qwen3_5_moe",
    "llama4",
    "gpt_oss",
    "nemotron_h",
    "olmo2",
    "mamba",
    "gpt_neox",
    "qwen3_vl",
    "bert",
]
# Cells that differ on the oldest transformers, where Nemotron-H's own forward also clamps its time steps.
ON_5_17 = {"nemotron_h": {"torch_ops": "0 / 14"}} if transformers.__version__.startswith("5.17.") else {}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in DOZEN else pytest.mark.slow) for kind in TYPES]
)
def test_a_type_is_proved_as_the_docs_say(kind, tmp_path):
    """On any version of transformers. If a new one changes a row, find out why, and then run `make census`."""
    try:
        row = prove(kind, tmp_path)
    except Unbuildable:
        row = Row(f"`{kind}`", "not tried")
    expected = published()[kind]._replace(images="", **ON_5_17.get(kind, {}))
    assert row == expected, f"with transformers {transformers.__version__}"


def test_enough_types_make_the_round_trip_and_the_most_wanted_are_among_them():
    """The test above proves each row."""
    quantized = {kind for kind, row in published().items() if row.quantized.startswith("yes") and kind in TYPES}
    assert len(quantized) >= 125 and quantized >= {*MOST_WANTED}
    served = {kind: published()[kind].served for kind in quantized if published()[kind].served != "refused"}
    assert len(served) >= 120 and served.keys() >= {*MOST_WANTED}
    assert sum("packed" in mode for mode in served.values()) >= 90


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind == "qwen3_vl" else pytest.mark.slow)
        for kind in WITH_IMAGES
        if kind not in NEED_EXTRA
    ],
)
def test_a_type_takes_images_or_refuses_them_as_the_docs_say(kind, tmp_path):
    assert image_cell(kind, tmp_path) == published()[kind].images


@pytest.mark.slow
@pytest.mark.skipif(not SITE.exists(), reason="make census or make test-all installs the extra beside the environment")
def test_the_types_that_need_the_extra_take_images_with_it_and_ask_for_it_without(tmp_path):
    kinds = sorted(NEED_EXTRA & {*TYPES})
    assert cells_with_vision(kinds, tmp_path) == {kind: published()[kind].images for kind in kinds}
    for kind in () if INSTALLED else kinds:
        with contextlib.closing(image_runner(tmp_path / kind / "out")) as runner:
            assert "install 'fp8kit[vision]'" in runner.model.spec.no_images, kind


def test_enough_types_take_images_and_the_most_wanted_are_among_them():
    """The tests above prove each cell."""
    taking = {kind for kind, row in published().items() if row.images.startswith("yes")}
    assert taking <= {*TOWERS}
    assert len(taking) >= 25
    assert taking >= {"qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma3", "gemma4", "llama4", "mistral3"}
    assert not [row for row in published().values() if "FAILED" in str(row)]
