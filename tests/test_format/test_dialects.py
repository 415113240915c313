"""Other tools' checkpoints are read to the right values, as they are and once converted."""

import json

import pytest
import torch

from foreign import (
    AUTOFP8,
    BLOCKS,
    DIALECTS,
    DYNAMIC,
    PROJECTIONS,
    as_ultravox,
    compressed,
    dialect,
    foreign,
    round_matrix,
)
from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels import scaled_mm
from fp8_kernels.backends import create_backend
from fp8_kernels.gpu.backend import to_fnuz
from mending import RAGGED, WEIGHT_ONLY, WIDE, assert_mended, converted, refusing
from models import (
    FP8,
    assert_distance,
    assert_tight,
    config_of,
    distance,
    rewrite,
    runner_for,
    served_logits,
    tensors_of,
    transformers_logits,
)
from serve import LLM, SamplingParams
from serve.model.calls import Calls
from serve.model.loader import Loader
from serve.model.split import Split


def assert_serves(fp8, exact, measured=0.097, routed=False):
    """`measured` is how far rounding the activations moves the logits; None if they stay as they are."""
    expected = transformers_logits(exact)
    assert_tight(served_logits(fp8, weight_only=True), expected)
    logits = served_logits(fp8)
    assert distance(logits, expected) < 0.15
    if measured:
        assert_distance(logits, expected, measured, routed)
    else:
        assert_tight(logits, expected)


def loader_for(folder):
    return Loader(open_checkpoint(folder), Calls(create_backend("reference", torch.device("cpu")), Split()), ())


def down_quantizer(folder):
    down = next(iter(loader_for(folder).linears.values()))[-1]
    down.load(Split())
    return down.quantizer


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_is_served(tiny, name, tmp_path):
    fp8, exact = dialect(tiny(**RAGGED), tmp_path, name)
    assert not open_checkpoint(fp8).warnings
    assert_serves(fp8, exact, None if name in WEIGHT_ONLY else 0.083)
    quantizer = down_quantizer(fp8)
    if name in WEIGHT_ONLY:
        assert quantizer is None
    else:
        assert (quantizer.scale is not None, quantizer.group) == (
            "inputs" in DIALECTS[name][1],
            128 * ("block" in name),
        )
        assert (quantizer.limit == 1200) == (name == "fbgemm")


# The five public reports.


def test_mixtral_with_a_quantized_router(tiny, tmp_path):
    fp8, exact = foreign(tiny("mixtral"), tmp_path, AUTOFP8, inputs="input_scale", modules=rf"{PROJECTIONS}|\.gate$")
    assert "model.layers.0.block_sparse_moe.gate.weight_scale" in tensors_of(fp8)
    assert_serves(fp8, exact, 0.129, routed=True)
    assert "vllm" in refusing(fp8)
    assert tensors_of(assert_mended(fp8))["model.layers.0.block_sparse_moe.gate.weight"].dtype == torch.bfloat16


def test_autofp8s_zero_dimensional_scales_are_fused(tiny, tmp_path):
    fp8, exact = dialect(tiny(), tmp_path, "autofp8 static")
    assert {tensor.dim() for name, tensor in tensors_of(fp8).items() if "scale" in name} == {0}
    assert_serves(fp8, exact)


@pytest.mark.parametrize("config", [AUTOFP8, DYNAMIC], ids=["static", "dynamic"])
def test_ultravox_whose_text_model_has_input_scales(tiny, config, tmp_path, caplog):
    text_model, exact = foreign(tiny(), tmp_path, config, inputs="input_scale")
    wrapper = as_ultravox(text_model, tmp_path / "ultravox")
    assert_serves(wrapper, exact)
    assert float(down_quantizer(wrapper).scale) == pytest.approx(24 / 448)
    assert ("under a dynamic config" in caplog.text) == (config is DYNAMIC)
    assert "vllm" in refusing(wrapper)
    assert torch.equal(served_logits(assert_mended(wrapper)), served_logits(text_model))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_granite_20b_with_one_scale_for_c_attn_and_a_ragged_batch(tiny, backend, tmp_path):
    fp8, exact = dialect(tiny("gpt_bigcode"), tmp_path, "autofp8 dynamic")
    assert tensors_of(fp8)["transformer.h.0.attn.c_attn.weight"].shape == (64 + 2 * 16, 64)
    tokens = list(range(17))
    assert_tight(served_logits(fp8, tokens, backend=backend, weight_only=True), transformers_logits(exact, tokens))
    assert_distance(served_logits(fp8, tokens, backend=backend), transformers_logits(exact, tokens), 0.056)


def test_llama_405b_with_row_scales_in_its_inner_mlps_only(tiny, tmp_path):
    source = tiny(num_hidden_layers=3)
    plain = [name[:-7] for name in tensors_of(source) if name.endswith("_proj.weight") and "layers.1.mlp" not in name]
    config = DIALECTS["fbgemm"][0] | {"modules_to_not_convert": [*plain, "lm_head"]}
    fp8, exact = foreign(source, tmp_path, config, "channel", modules=r"layers\.1\.mlp")
    assert not open_checkpoint(fp8).warnings
    assert_serves(fp8, exact, 0.03)
    assert len(LLM(fp8).generate([[1], [2, 3]], SamplingParams(max_tokens=3, ignore_eos=True))) == 2
    # The pair of granularities that ROCm's GEMM refused, and the conversion that it lacked.
    codes, scale, matrix = round_matrix(torch.randn(20, 30), "channel")
    x = torch.randn(3, 30).to(FP8)
    assert_tight(scaled_mm(x, codes, torch.tensor(0.5), scale), 0.5 * x.float() @ matrix.T)
    assert torch.equal(to_fnuz(codes).float() * (2 * scale), matrix)


# Other failures that users met.


def test_block_scales_under_either_name_and_rank(tiny, tmp_path):
    variants = [(name, shape) for name in ("weight_scale", "weight_scale_inv") for shape in (None, "rank 4")]
    logits = [
        served_logits(foreign(tiny(**WIDE), tmp_path / str(each), BLOCKS, "block", *each)[0]) for each in variants
    ]
    assert all(torch.equal(each, logits[0]) for each in logits)


def test_an_ignore_list_of_suffixes(tiny, tmp_path):
    config = DYNAMIC | {"ignored_layers": ["self_attn.o_proj"]}
    fp8, exact = foreign(tiny(), tmp_path, config, modules=r"(q|k|v|gate|up|down)_proj$")
    assert not open_checkpoint(fp8).warnings and "vllm" in refusing(fp8)
    assert_serves(fp8, exact, 0.08)
    assert "model.layers.1.self_attn.o_proj" in config_of(assert_mended(fp8))["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    "config",
    [
        DYNAMIC | {"ignored_layers": None, "modules_to_not_convert": [r"model\.layers\.0\..*"]},
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["model.layers.0.*"]},
        compressed("tensor", "token", ignore=[r"re:.*layers\.0"]),
        compressed("tensor", "token", targets=[r"re:.*layers\.1\."]),
    ],
)
def test_each_dialects_ignore_rules(tiny, config, tmp_path):
    fp8, _ = foreign(
        tiny(), tmp_path, config, "channel" if "quant_algo" in config else "tensor", modules=r"layers\.1\..*_proj$"
    )
    assert not open_checkpoint(fp8).warnings


def test_phi3_with_one_scale_or_one_per_member(tiny, tmp_path):
    fp8, exact = dialect(tiny("phi3"), tmp_path, "autofp8 dynamic")
    assert_serves(fp8, exact)
    tensors, plain, name = tensors_of(fp8), tensors_of(exact), "model.layers.0.self_attn.qkv_proj"
    scales = tensors[f"{name}.weight_scale"] = torch.tensor([0.001, 0.01, 0.1]) / 10
    plain[f"{name}.weight"] = (
        tensors[f"{name}.weight"].float() * scales.repeat_interleave(torch.tensor([64, 32, 32]))[:, None]
    )
    expected = transformers_logits(rewrite(exact, exact, plain))
    assert_tight(served_logits(rewrite(fp8, fp8, tensors), weight_only=True), expected)
    assert_tight(served_logits(assert_mended(fp8), weight_only=True), expected)


def test_mixed_precision(tiny, tmp_path, caplog):
    """Two schemes in one config, a fused group that is only partly FP8, and an FP8 head."""
    config = compressed("channel", "token", ignore=[r"re:.*1\.self_attn\.k_proj"])
    config["config_groups"]["mlp"] = compressed("block", "group", targets=["re:.*mlp"])["config_groups"]["group_0"]
    first, exact = foreign(
        tiny(**WIDE), tmp_path / "1", config, "channel", modules=r"[qvo]_proj$|0\.self_attn\.k_proj|lm_head"
    )
    second, exact = foreign(exact, tmp_path / "2", config, "block", modules="mlp")
    tensors = tensors_of(first) | {name: tensor for name, tensor in tensors_of(second).items() if "mlp" in name}
    assert_serves(rewrite(first, first, tensors), exact, 0.079)
    assert "fused with unquantized layers" in caplog.text and "dequantized at load: lm_head" in caplog.text
    assert_mended(first)


@pytest.mark.parametrize(
    "names", [("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj")]
)
def test_stacked_experts_with_stacked_scales(tiny, names, tmp_path):
    tensors, exact = tensors_of(tiny("granitemoe")), tensors_of(tiny("granitemoe"))
    for key in [key for key in exact if "_linear" in key]:
        codes, scales, exact[key] = map(
            torch.stack, zip(*(round_matrix(each, "channel") for each in tensors.pop(key)), strict=True)
        )
        name = key.rsplit(".", 2)[0] + "." + names["output" in key]
        tensors |= {name: codes, f"{name}_scale": scales}
    config = config_of(tiny("granitemoe")) | {
        "quantization_config": compressed("channel", "token", ignore=["lm_head", "re:.*self_attn"])
    }
    fp8 = rewrite(tiny("granitemoe"), tmp_path / "fp8", tensors, config)
    assert_serves(fp8, rewrite(tiny("granitemoe"), tmp_path / "exact", exact), 0.015, routed=True)
    assert refusing(converted(fp8)) == {"tgi", "transformers"}


@pytest.mark.parametrize("stored", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_head_is_held_once_however_it_is_stored(tiny, stored, tmp_path):
    tensors = tensors_of(tiny("qwen3"))
    table = tensors.pop("model.embed_tokens.weight")
    folder = rewrite(tiny("qwen3"), tmp_path, tensors | {f"{name}.weight": table for name in stored})
    model = loader_for(folder).model
    ((embedding, _),) = model.get_input_embeddings().forward.tables.values()
    assert model.get_output_embeddings().forward.func.__self__._linear.weight is embedding
    assert torch.equal(served_logits(folder), served_logits(tiny("qwen3")))


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": 0.5, "v_scale": [0.25], "q_scale": 1.0, "prob_output_scale": 1.0}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}, (0.5, 0.25)),
        ({"k_scale": [[[0.125]], [[0.5]]], "v_scale": [[[0.25]], [[0.125]]]}, (0.5, 0.25)),
    ],
)
def test_every_spelling_of_kv_scales(tiny, scales, expected, tmp_path, caplog):
    fp8, _ = foreign(tiny(), tmp_path, DYNAMIC | {"kv_cache_scheme": "static"})
    added = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(value)
        for layer in (0, 1)
        for name, value in scales.items()
    }
    for folder in (rewrite(fp8, fp8, tensors_of(fp8) | added), converted(fp8)):
        runner = runner_for(folder)
        attention = runner.model.spec.caches.attentions[1]
        assert runner.cache_dtype == FP8 and (attention.k_scale, attention.v_scale) == expected
    assert ("unused" in caplog.text) == ("q_scale" in scales)


def test_the_config_in_its_older_places(tiny, tmp_path):
    fp8, exact = dialect(tiny(), tmp_path, "modelopt")
    config = config_of(fp8)
    del config["quantization_config"]
    assert_serves(rewrite(fp8, fp8, config=config | {"compression_config": compressed("tensor", "tensor")}), exact)
    (fp8 / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}})
    )
    assert_serves(rewrite(fp8, fp8, config=config), exact)
    assert not (assert_mended(fp8) / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "mxfp8"}, "MXFP8"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "MXFP8"),
        (compressed("group", "group", format="mxfp8-quantized"), "MXFP8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "awq"}, "awq"),
    ],
)
def test_other_formats_are_refused_by_name(tiny, config, named, tmp_path):
    with pytest.raises(Fp8KitError, match=named):
        open_checkpoint(foreign(tiny(), tmp_path, config)[0])
