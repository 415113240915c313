"""What we write for vLLM's sake, and what `check` says of it. tests/test_whole/test_in_vllm.py runs vLLM itself."""

from dataclasses import replace

import pytest
import torch

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.numerics.scheme import exact_for_one
from models import config_of, tensors_of
from quantize.compat.engines import findings
from quantize.compat.finding import MAY_WORK, MISREADS, NOT_KNOWN, REFUSES, WORKS, about, verdict
from quantize.compat.quirks import VLLM_TYPES
from quantize.job import prepare
from quantize.recipe import load_recipe
from vllm_proof.tiny_models import KINDS, save_wrapped_model

RAGGED = {"hidden_size": 192, "head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1}  # as SmolLM2
WHOLE = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}


def said(folder, ranks=1):
    return verdict("vllm", findings(open_checkpoint(folder), ranks))


def test_the_known_types_are_those_that_are_run():
    assert set(VLLM_TYPES) == {kind.partition("+")[0].removesuffix("_text") for kind in KINDS}
    assert len(VLLM_TYPES) >= 35


@pytest.mark.parametrize(("inner", "expected"), [("olmo2", WORKS), ("smollm3", NOT_KNOWN), ("mistral4", REFUSES)])
def test_a_wrapper_is_known_only_as_far_as_its_language_model_is(quantized, tmp_path, inner, expected):
    assert said(quantized(save_wrapped_model(tmp_path / "source", "mistral3", inner))) == expected


@pytest.mark.parametrize(
    ("family", "config", "weights"),
    [
        ("llama", WHOLE | {"intermediate_size": 256}, "block"),
        ("llama", RAGGED | {"intermediate_size": 256}, "channel"),
        ("llama", WHOLE | {"intermediate_size": 192}, "channel"),
        ("qwen3_moe", WHOLE | {"intermediate_size": 256, "moe_intermediate_size": 192}, "channel"),
        ("gpt_bigcode", {"hidden_size": 256, "num_attention_heads": 4, "n_inner": 256}, "channel"),
        ("gpt_bigcode", {"hidden_size": 256, "num_attention_heads": 2, "n_inner": 256}, "block"),
    ],
)
def test_blocks_that_vllm_cannot_use_are_written_only_on_request(tiny, tmp_path, family, config, weights):
    job = prepare(tiny(family, **config), tmp_path / "out", load_recipe("block"))
    assert (job.plan.scheme.weights, job.recipe.weights) == (weights, weights)
    assert not job.plan.ignored
    assert any("--format fp8 writes blocks" in note for note in job.notes) == (weights == "channel")
    forced = prepare(tiny(family, **config), tmp_path / "out", load_recipe("block", format="fp8"))
    assert forced.plan.scheme.weights == "block"


@pytest.mark.parametrize(("config", "dialect"), [(RAGGED, COMPRESSED_TENSORS), (WHOLE, FP8_DIALECT)])
def test_a_recipe_file_keeps_its_blocks_in_a_form_that_is_not_misread(tiny, tmp_path, config, dialect):
    (tmp_path / "mine.yaml").write_text("weights: block")
    job = prepare(tiny(**config, intermediate_size=256), tmp_path / "out", load_recipe(tmp_path / "mine.yaml"))
    assert (job.plan.scheme.weights, job.plan.dialect) == ("block", dialect)


@pytest.mark.parametrize(("dialect", "expected"), [(FP8_DIALECT, MISREADS), (COMPRESSED_TENSORS, REFUSES)])
def test_ragged_fused_blocks_are_garbage_in_one_dialect_and_refused_in_the_other(tiny, quantized, dialect, expected):
    folder = quantized(tiny(**RAGGED, intermediate_size=256), "block", format=dialect)
    assert said(folder) == expected
    (found,) = about("vllm", findings(open_checkpoint(folder)))
    assert ("garbage with no error" in found.problem) == (expected == MISREADS)


def test_the_rules_take_the_number_of_ranks(tiny, quantized):
    source = tiny(**WHOLE, intermediate_size=384)
    assert [said(quantized(source, "block"), ranks) for ranks in (1, 2)] == [WORKS, REFUSES]
    assert [said(quantized(source), ranks) for ranks in (1, 2, 3)] == [WORKS, WORKS, REFUSES]


def test_a_wrappers_heads_must_divide_among_the_ranks(census, quantized):
    out = quantized(census("gemma3"))
    ranks = 2 * config_of(out)["text_config"]["num_attention_heads"]  # over which the KV heads could be repeated
    assert [said(out, 2), said(out, ranks)] == [WORKS, REFUSES]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config", "spared", "asked_for"),
    [
        ("granitemoehybrid", {}, "0.mamba.in_proj", "0.mixer.in_proj"),
        (
            "gemma4_text",
            {"attention_k_eq_v": True, "num_kv_shared_layers": 0},
            "1.self_attn.q_proj",
            "1.self_attn.v_proj",
        ),
    ],
)
def test_spared_modules_are_spelled_as_vllm_asks(census, quantized, tmp_path, model_type, config, spared, asked_for):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"keep_activations: [model.layers.{spared}]")
    folder = quantized(census(model_type, **config), recipe, samples=None, max_length=None)
    targets = config_of(folder)["quantization_config"]["config_groups"]["group_1"]["targets"]
    assert f"model.layers.{asked_for}" in targets
    assert said(folder) == WORKS

    unaware = open_checkpoint(folder)
    rules = [([name for name in names if asked_for not in name], scheme) for names, scheme in unaware.quant.rules]
    unaware.quant = replace(unaware.quant, rules=rules)
    assert verdict("vllm", findings(unaware)) == MISREADS


def test_gpt2_has_its_kv_scales_where_vllm_looks(tiny, quantized):
    folder = quantized(tiny("gpt2"), "static", kv_cache=True)
    assert "transformer.h.0.attn.attn.k_scale" in tensors_of(folder)
    assert said(folder) == WORKS

    earlier = open_checkpoint(folder)
    k, v = earlier.kv_scales["transformer.h.0.attn"]
    earlier.kv_scales["transformer.h.0.attn"] = replace(k, name="transformer.h.0.attn.k_scale"), v
    assert verdict("vllm", findings(earlier)) == REFUSES


def test_kv_scales_in_the_fp8_dialect_need_a_flag(tiny, quantized):
    folder = quantized(tiny(), "static", kv_cache=True, format="fp8")
    (found,) = about("vllm", findings(open_checkpoint(folder)))
    assert "--kv-cache-dtype fp8" in found.problem
    assert said(folder) == MAY_WORK
    assert said(quantized(tiny(), "static", kv_cache=True)) == WORKS


@pytest.mark.parametrize("calibrated", [1e-5, 0.0023, 0.0078125, 0.011, 0.3])
def test_latent_attention_gets_an_input_scale_that_keeps_an_identity(calibrated):
    scale = exact_for_one(calibrated)
    assert torch.tensor(1 / scale).clamp(max=448).to(torch.float8_e4m3fn).item() * scale == 1
    assert calibrated <= scale < 2 * max(calibrated, 1 / 448)
