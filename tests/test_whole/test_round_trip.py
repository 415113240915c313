"""Quantize, save, reload and compare values.

Rounding activations is chaotic, so whole models are compared tightly only without it. With it,
each GEMM is compared tightly, and the model by its distance from the original.
"""

import pytest
import torch

from fp8_format.numerics import cast
from models import (
    FP8,
    FP8_GEMM_TOLERANCE,
    assert_distance,
    assert_tight,
    config_of,
    dequantized,
    distance,
    quantizes_activations,
    rewrite,
    runner_for,
    served_logits,
    tensors_of,
    transformers_logits,
)
from serve.model.calls import Calls
from serve.model.tracing.graph import calls_to

BACKENDS = ["reference", "cpu", "triton"]
RAGGED = {"hidden_size": 160, "intermediate_size": 173}  # partial blocks, and an odd width
CASES = {
    "dynamic": ("dynamic", {}),
    "static": ("static", {}),
    "static-fp8": ("static", {"format": "fp8"}),
    "block": ("block", {}),
    "block-compressed-tensors": ("block", {"format": "compressed-tensors"}),
    "weight-only": ("weight-only", {}),
    "ignoring": ("static", {"ignore": ["layers.0.mlp.up_proj", "re:.*1.self_attn.o_proj$"]}),
}
TOKENS = list(range(30, 50))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_16_bit_model_matches_transformers(tiny, backend):
    assert_tight(served_logits(tiny(**RAGGED), TOKENS, backend=backend), transformers_logits(tiny(**RAGGED), TOKENS))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_whole_models(tiny, quantized, name, backend, tmp_path):
    (recipe, options), source = CASES[name], tiny(**RAGGED)
    out = quantized(source, recipe, **options)
    exact = transformers_logits(dequantized(out, tmp_path), TOKENS)
    assert_tight(served_logits(out, TOKENS, backend=backend, weight_only=True), exact)
    logits = served_logits(out, TOKENS, backend=backend)
    original = transformers_logits(source, TOKENS)
    assert distance(logits, original) > 0.02
    assert_distance(logits, original, {"weight-only": 0.066, "ignoring": 0.095}.get(name, 0.112))
    if recipe == "weight-only" or not quantizes_activations(backend):
        assert_tight(logits, exact)
    else:
        assert_distance(logits, exact, 0.074)  # fails if activations are not quantized


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_each_gemm_matches_float64(tiny, quantized, name, backend, tmp_path):
    recipe, options = CASES[name]
    out = quantized(tiny(**RAGGED), recipe, **options)
    stored, plain, runner = tensors_of(out), tensors_of(dequantized(out, tmp_path)), runner_for(out, backend=backend)
    qkv, attention_out, up, down, *_ = (node.args[2] for node in calls_to(runner.model._forward.graph, Calls.linear))
    ops = runner.ops
    for linear, names in (
        (qkv, ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        (attention_out, ["self_attn.o_proj"]),
        (up, ["mlp.gate_proj", "mlp.up_proj"]),
        (down, ["mlp.down_proj"]),
    ):
        names = [f"model.layers.0.{name}" for name in names]
        weight, bias = (torch.cat([plain[f"{name}.{part}"] for name in names]).double() for part in ("weight", "bias"))
        rounded = x = torch.randn(5, weight.shape[1])
        if recipe != "weight-only" and quantizes_activations(backend) and stored[f"{names[0]}.weight"].dtype == FP8:
            tile = (1, 128 if recipe == "block" else x.shape[1])
            scale = (
                stored[f"{names[0]}.input_scale"].float().view(1, 1)
                if recipe == "static"
                else cast.scale_for(cast.absmax(x, tile))
            )
            rounded = cast.dequantize(cast.quantize(x, scale, tile), scale, tile)
        activations = ops.quantize(x.to(ops.device), linear.quantizer)
        assert_tight(ops.scaled_mm(activations, linear.weight), rounded.double() @ weight.T + bias, FP8_GEMM_TOLERANCE)


@pytest.mark.parametrize("backend", BACKENDS)
def test_changing_an_input_scale_changes_the_output(tiny, quantized, backend, tmp_path):
    out = quantized(tiny(**RAGGED), "static")
    tensors = tensors_of(out)
    tensors["model.layers.1.mlp.down_proj.input_scale"] /= 100
    changed = served_logits(rewrite(out, tmp_path, tensors), TOKENS, backend=backend)
    moved = distance(changed, served_logits(out, TOKENS, backend=backend))
    assert moved > 0.1 if quantizes_activations(backend) else moved == 0


@pytest.mark.parametrize(
    ("name", "method", "scale", "shape", "dtype"),
    [
        ("dynamic", "compressed-tensors", "weight_scale", (173, 1), torch.bfloat16),
        ("static", "compressed-tensors", "weight_scale", (1,), torch.bfloat16),
        ("static-fp8", "fp8", "weight_scale", (), torch.float32),
        ("block", "fp8", "weight_scale_inv", (2, 2), torch.float32),
        ("block-compressed-tensors", "compressed-tensors", "weight_scale", (2, 2), torch.bfloat16),
    ],
)
def test_names_shapes_and_dtypes_are_the_dialects(tiny, quantized, name, method, scale, shape, dtype):
    out = quantized(tiny(**RAGGED), CASES[name][0], **CASES[name][1])
    tensors, config = tensors_of(out), config_of(out)["quantization_config"]
    found = tensors[f"model.layers.0.mlp.up_proj.{scale}"]
    assert (config["quant_method"], found.shape, found.dtype) == (method, shape, dtype)
    assert config.get("ignore", config.get("ignored_layers")) == ["lm_head"]
    assert sum(tensor.dtype == FP8 for tensor in tensors.values()) == 14


def test_a_fused_group_shares_its_static_scales(tiny, quantized):
    tensors = tensors_of(quantized(tiny(**RAGGED), "static"))
    for group in (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]):
        for scale in ("weight_scale", "input_scale"):
            assert len({float(tensors[f"model.layers.1.{name}.{scale}"]) for name in group}) == 1


@pytest.mark.parametrize(
    ("name", "measured"), [("dynamic", 0.104), ("static", 0.123), ("weight-only", 0.069), ("ignoring", 0.103)]
)
def test_transformers_reads_our_files(tiny, quantized, name, measured, tmp_path):
    out = quantized(tiny(**RAGGED), CASES[name][0], **CASES[name][1])
    theirs = transformers_logits(out)
    assert_distance(theirs, transformers_logits(tiny(**RAGGED)), measured)
    if name == "weight-only":
        assert_tight(theirs, served_logits(out))


@pytest.mark.parametrize("recipe", ["dynamic", "static", "block"])
def test_zero_weights_and_activations_stay_finite(tiny, quantized, recipe, tmp_path):
    tensors = tensors_of(tiny())
    for name in ("layers.0.mlp.down_proj.weight", "layers.1.input_layernorm.weight"):
        tensors[f"model.{name}"].zero_()
    tensors["model.layers.0.self_attn.q_proj.weight"][3] = 0
    source = rewrite(tiny(), tmp_path / "source", tensors)
    out = quantized(source, recipe)
    restored = tensors_of(dequantized(out, tmp_path / "plain"))
    assert not restored["model.layers.0.mlp.down_proj.weight"].any()
    assert not restored["model.layers.0.self_attn.q_proj.weight"][3].any()
    assert_distance(served_logits(out), transformers_logits(source), 0.1)
