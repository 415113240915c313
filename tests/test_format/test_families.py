"""The most common families, by value against transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from foreign import as_ultravox
from models import (
    FAMILIES,
    FP8,
    TOKENS,
    assert_distance,
    assert_tight,
    config_of,
    dequantized,
    quantizes_activations,
    randomise,
    rewrite,
    save_tokenizer,
    served_logits,
    tensors_of,
    tiny_config,
    transformers_logits,
)
from serve import LLM, SamplingParams

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 3.0, 5.0, 8.0]}
ORIGINAL = {"original_max_position_embeddings": 32}
# Measured distances of the served logits: from the original's, and from those of the dequantized weights.
DISTANCES = {
    "llama": {"dynamic": (0.117, 0.092), "static": (0.143, 0.107)},
    "mistral": {"dynamic": (0.121, 0.091), "static": (0.153, 0.093)},
    "qwen2": {"dynamic": (0.112, 0.087), "static": (0.162, 0.108)},
    "qwen3": {"dynamic": (0.112, 0.088), "static": (0.125, 0.083)},
    "phi3": {"dynamic": (0.131, 0.100), "static": (0.155, 0.113)},
    "granite": {"dynamic": (0.087, 0.067), "static": (0.103, 0.076)},
    "gpt2": {"dynamic": (0.089, 0.062), "static": (0.097, 0.064)},
    "gpt_bigcode": {"dynamic": (0.083, 0.064), "static": (0.099, 0.067)},
    "mixtral": {"dynamic": (0.154, 0.140), "static": (0.161, 0.139)},
    "qwen3_moe": {"dynamic": (0.106, 0.078), "static": (0.122, 0.090)},
    "granitemoe": {"dynamic": (0.079, 0.058), "static": (0.075, 0.055)},
}


def routed(family):
    return "num_local_experts" in FAMILIES[family]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_16_bit_model(tiny, family, backend):
    assert_tight(served_logits(tiny(family), backend=backend), transformers_logits(tiny(family)))


@pytest.mark.parametrize("recipe", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_round_trip(tiny, quantized, family, recipe, tmp_path):
    out = quantized(tiny(family), recipe)
    matrices = {name: tensor for name, tensor in tensors_of(out).items() if tensor.dim() > 1 and "scale" not in name}
    spared = ("embed_tokens", "lm_head", "wte", "wpe", "gate", "layer")
    assert all((tensor.dtype == FP8) != (name.split(".")[-2] in spared) for name, tensor in matrices.items())
    exact = transformers_logits(dequantized(out, tmp_path))
    assert_tight(served_logits(out, weight_only=True), exact)
    logits, (from_original, from_exact) = served_logits(out), DISTANCES[family][recipe]
    assert_distance(logits, transformers_logits(tiny(family)), from_original, routed(family))
    if quantizes_activations():
        assert_distance(logits, exact, from_exact, routed(family))
    else:
        assert_tight(logits, exact)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                }
                | ORIGINAL
            },
        ),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
        (
            "qwen2",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 8.0,
                    "mscale": 1.0,
                    "mscale_all_dim": 0.5,
                    "truncate": False,
                }
                | ORIGINAL
            },
        ),
        ("gpt_bigcode", {"multi_query": False, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu", "n_inner": 100}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("llama", {"dtype": torch.float16}),
    ],
)
def test_variants(tiny, family, overrides):
    assert_tight(served_logits(tiny(family, **overrides)), transformers_logits(tiny(family, **overrides)))


def test_longrope_switches_its_factors_as_a_sequence_outgrows_the_original_context(tiny):
    folder = tiny("phi3", rope_parameters=dict(LONGROPE), **ORIGINAL)
    for length in (32, 33):
        assert_tight(served_logits(folder, TOKENS[:length]), transformers_logits(folder, TOKENS[:length]))
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
    (output,) = LLM(folder, dtype="float32").generate(TOKENS[:30], params)[0].outputs
    tokens = TOKENS[:30] + output.token_ids
    expected = [transformers_logits(folder, tokens[:end])[-1].log_softmax(0)[tokens[end]] for end in range(30, 36)]
    assert_tight(torch.tensor([each.logprob for each in output.logprobs]), torch.stack(expected))


def test_gpt2_as_the_stock_file_has_it(tiny, quantized, tmp_path):
    """No `transformer.` prefix, and mask buffers."""
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors_of(tiny("gpt2")).items()}
    source = rewrite(tiny("gpt2"), tmp_path, tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    assert torch.equal(served_logits(quantized(source, "static")), served_logits(quantized(tiny("gpt2"), "static")))


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_fp8_and_ignored_experts_on_every_backend(tiny, quantized, family, backend, tmp_path):
    out = quantized(tiny(family), "block", ignore=["layers.0.*.experts"])
    assert not any(tensor.dtype == FP8 for name, tensor in tensors_of(out).items() if "layers.0.block" in name)
    exact = transformers_logits(dequantized(out, tmp_path), TOKENS[:12])
    assert_tight(served_logits(out, TOKENS[:12], backend=backend, weight_only=True), exact)
    logits = served_logits(out, TOKENS[:12], backend=backend)
    if quantizes_activations(backend):
        assert_distance(logits, exact, {"mixtral": 0.126, "granitemoe": 0.053}[family], routed=True)
    else:
        assert_tight(logits, exact)


@pytest.mark.parametrize(
    ("family", "ignore", "measured"),
    [("mixtral", [], 0.135), ("qwen3_moe", [], 0.109), ("granitemoe", ["experts"], 0.065), ("phi3", [], 0.126)],
)
def test_transformers_reads_what_the_verdict_says_it_can(tiny, quantized, family, ignore, measured):
    out = quantized(tiny(family), ignore=ignore)
    with torch.no_grad():  # in the checkpoint's own dtype: transformers 5.17 would leave the routers in it anyway
        logits = AutoModelForCausalLM.from_pretrained(out)(torch.tensor([TOKENS])).logits[0].float()
    assert_distance(logits, transformers_logits(tiny(family)), measured, routed(family))


@pytest.mark.parametrize(
    ("wrapper", "text", "tower", "measured"),
    [("llava", "llama", "clip_vision_model", 0.133), ("mistral3", "mistral", "pixtral", 0.155)],
)
def test_the_text_of_a_multimodal_model(quantized, wrapper, text, tower, measured, tmp_path):
    vision = {
        "model_type": tower,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        wrapper,
        text_config=tiny_config(text).to_dict(),
        vision_config=vision | {"image_size": 16, "patch_size": 8},
        tie_word_embeddings=False,
    )
    source = tmp_path / "source"
    randomise(AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(source)
    save_tokenizer(source)
    original = transformers_logits(source, kind=AutoModelForImageTextToText)
    assert_tight(served_logits(source), original)

    out = quantized(source, "static")
    before, after = tensors_of(source), tensors_of(out)
    towers = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert towers and all(torch.equal(before[name], after[name]) for name in towers)
    assert {"multi_modal_projector.linear_1", "model.multi_modal_projector.linear_1"} < set(
        config_of(out)["quantization_config"]["ignore"]
    )
    assert_distance(served_logits(out), original, measured)
    assert_distance(transformers_logits(out, kind=AutoModelForImageTextToText), original, measured)

    nested = config_of(out)
    nested["text_config"]["quantization_config"] = nested.pop("quantization_config")
    assert torch.equal(served_logits(rewrite(out, tmp_path / "nested", config=nested)), served_logits(out))


def test_ultravox_is_quantized_into_one_complete_folder(tiny, quantized, tmp_path):
    out = quantized(as_ultravox(tiny(), tmp_path), "static")
    assert (
        config_of(out)["text_model_id"] is None
        and "audio_tower.layers.0.fc1" in config_of(out)["quantization_config"]["ignore"]
    )
    assert torch.equal(
        tensors_of(out)["audio_tower.layers.0.fc1.weight"], tensors_of(tmp_path)["audio_tower.layers.0.fc1.weight"]
    )
    assert torch.equal(served_logits(out), served_logits(quantized(tiny(), "static")))
