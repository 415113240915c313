"""Every causal type of the installed transformers is quantized, served and proved, or refused by name."""

import pytest
import transformers

from census import MOST_WANTED, Unbuildable
from census_proof import TYPES, Row, prove, published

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


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in DOZEN else pytest.mark.slow) for kind in TYPES]
)
def test_a_type_is_proved_as_the_docs_say(kind, tmp_path):
    """On any version of transformers. If a new one changes a row, find out why, and then run `make census`."""
    try:
        row = prove(kind, tmp_path)
    except Unbuildable:
        row = Row(f"`{kind}`", "not tried")
    assert row == published().get(kind), f"with transformers {transformers.__version__}"


def test_enough_types_make_the_round_trip_and_the_most_wanted_are_among_them():
    """The test above proves each row."""
    quantized = {kind for kind, row in published().items() if row.quantized.startswith("yes") and kind in TYPES}
    assert len(quantized) >= 125 and quantized >= {*MOST_WANTED}
    served = {kind: published()[kind].served for kind in quantized if published()[kind].served != "refused"}
    assert len(served) >= 120 and served.keys() >= {*MOST_WANTED}
    assert sum("packed" in mode for mode in served.values()) >= 90
