"""The layer streamer gives the logits of a model that transformers itself has loaded whole."""

import pytest
import torch

from fp8_format.files.source import open_source
from models import assert_tight, transformers_logits
from quantize.quality.evaluate import Reference

WINDOW = [(7 * at + 3) % 200 for at in range(40)]
SLOW = ["gpt_oss", "gemma4_text", "deepseek_v3", "granitemoehybrid", "cohere", "phi"]


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gemma2", "mixtral", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)]
)
def test_evaluates_reference_is_transformers_in_float32(census, kind):
    reference = Reference(open_source(census(kind)))
    with torch.no_grad():
        for window in (WINDOW, WINDOW[5:20]):
            assert_tight(reference.logits(window), transformers_logits(census(kind), window))
