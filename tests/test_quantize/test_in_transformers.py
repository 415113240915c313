"""transformers loads what we write to the right values, or stops. The census tries the default on every type."""

import pytest
import torch

from census import load_plain, weights_in_transformers
from fp8_format.checkpoint.in_transformers import STOP, STOP_KEYS
from fp8_format.checkpoint.validation import open_checkpoint
from models import FP8, TOKENS, config_of, distance, rewrite, served_logits, tensors_of
from quantize import quantize
from quantize.compat.engines import findings
from quantize.compat.finding import MISREADS, REFUSES, WORKS, verdict
from quantize.convert.rewrite import convert, portable_plan

WIDE = {"hidden_size": 256, "intermediate_size": 256}


@torch.no_grad()
def off_by(folder):
    ids = torch.tensor([TOKENS])
    return distance(load_plain(folder)[0](input_ids=ids).logits, weights_in_transformers(folder).eval()(ids).logits)


def said(folder):
    return verdict("transformers", findings(open_checkpoint(folder)))


def without(keys, folder, into):
    """As a release that had none of these keys wrote it."""
    config = config_of(folder)
    for key in keys:
        config["quantization_config"].pop(key, None)
    return rewrite(folder, into, tensors_of(folder), config)


@pytest.mark.parametrize("recipe", ["dynamic", "weight-only", "static"])
def test_conv1d_layers_load_to_the_right_values(census, quantized, recipe, tmp_path):
    out = quantized(census("gpt2"), recipe)  # float32: transformers multiplies in the scales' dtype
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(out).values()) == 8
    assert off_by(out) < 1e-5 and said(out) == WORKS
    old = without(["dequantize"], out, tmp_path)
    assert off_by(old) > 0.5 and said(old) == MISREADS


def test_converting_keeps_conv1d_layers_loadable(tiny, quantized, tmp_path):
    old = without(["dequantize"], quantized(tiny("gpt2")), tmp_path / "old")
    convert(portable_plan(open_checkpoint(old))[0], tmp_path / "new", False)
    assert off_by(tmp_path / "new") < 1e-5


@pytest.mark.parametrize(
    ("family", "sizes", "recipe"),
    [
        ("granitemoe", {}, "weights: channel"),
        ("granitemoe", WIDE, "weights: block"),
        ("gpt2", {}, "weights: channel"),
        ("llama", {}, "weights: tensor\nformat: fp8"),
        ("llama", {"hidden_size": 256, "intermediate_size": 192}, "weights: block\nformat: fp8"),
    ],
)
def test_what_it_would_misread_stops_it(tiny, family, sizes, recipe, tmp_path):
    (tmp_path / "recipe.yaml").write_text(recipe)
    out = quantize(tiny(family, **sizes), tmp_path / "out", tmp_path / "recipe.yaml", verify=False)
    with pytest.raises(ValueError, match=STOP):
        load_plain(out)
    assert said(out) == REFUSES
    checkpoint = open_checkpoint(out)
    assert all(checkpoint.stored[matrix.name].scheme for matrix in checkpoint.inventory.projections)

    old = without(STOP_KEYS.values(), out, tmp_path / "old")
    assert off_by(old) > 0.01 and said(old) == MISREADS
    assert torch.equal(served_logits(old), served_logits(out))


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text", "qwen3_vl_moe"])
def test_experts_that_it_keeps_stacked_stop_it(census, quantized, kind):
    with pytest.raises(ValueError, match=STOP):
        load_plain(quantized(census(kind)))


def test_nothing_stops_it_where_it_is_right(tiny, quantized):
    out = quantized(tiny("granitemoe"), "weight-only", ignore=["experts"])
    assert off_by(out) < 1e-5 and said(out) == WORKS
