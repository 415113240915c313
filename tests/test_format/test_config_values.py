"""No config value that changes the math is ignored: we give transformers' logits, or refuse and name the key."""

from typing import get_type_hints

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.files.source import open_source
from fp8_format.models.choice import read_limits
from models import (
    TOKENS,
    assert_tight,
    config_of,
    dequantized,
    distance,
    randomise,
    rewrite,
    runner_for,
    served_logits,
    tensors_of,
    transformers_logits,
)
from quantize.compat.engines import findings
from quantize.quality.evaluate import Reference
from serve import LLM, SamplingParams

ALTERNATING = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "yarn": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "llama3": YARN | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": YARN | {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8},
}
# Where the present value does not suggest another one.
OTHER_VALUES = {
    "rope_theta": [500.0],
    "partial_rotary_factor": [0.25],
}
ABSENT = object()


def other_values(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, list):
        return [value[::-1] + value[:1], [2.0] * len(value)]
    return [value * 2 or type(value)(1)] if isinstance(value, int | float) else [8, 0.5, True]


def changed(config, key, value):
    return {name: each for name, each in (config | {key: value}).items() if each is not ABSENT}


@torch.no_grad()
def compare(source, folder, config, key):
    """Weights are made to fit the config. Returns whether there were logits to compare."""
    try:
        parsed = AutoConfig.from_pretrained(rewrite(source, folder, config=config))
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(parsed).num_parameters() > 5e6:
                return False  # a default of full size
        randomise(AutoModelForCausalLM.from_config(parsed, dtype=torch.float32)).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(
            rewrite(folder, folder, config=config), dtype=torch.float32, experts_implementation="eager"
        )
        expected = model(torch.tensor([TOKENS]), use_cache=False, return_dict=True).logits[0]
    except Exception:  # transformers has no such model, so ours must only not crash
        expected = None
    try:
        logits = served_logits(folder, TOKENS[: read_limits(config).context])
    except Fp8KitError as error:
        assert expected is None or key in str(error), f"{key} in {config}"
        return False
    if expected is not None:
        assert distance(logits, expected[: len(logits)]) < 2e-5, f"{key} in {config}"
    return expected is not None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["default", *ROPE_INIT_FUNCTIONS])
def test_each_rope_key_changed_in_turn(tiny, kind, tmp_path):
    rope = SCALINGS.get(kind, {"factor": 2.0}) | {"rope_type": kind, "rope_theta": 500.0}
    config = config_of(tiny()) | {"rope_parameters": rope}
    assert compare(tiny(), tmp_path, config, kind)
    if kind not in SCALINGS:
        return
    for key in sorted({*get_type_hints(RopeParameters), *rope, "truncate"} - {"rope_type"}):
        for value in [*other_values(key, rope.get(key)), None, ABSENT]:
            compare(tiny(), tmp_path, config | {"rope_parameters": changed(rope, key, value)}, key)
        compare(tiny(), tmp_path, config | {key: other_values(key, rope.get(key))[0]}, key)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mistral", ALTERNATING),
        ("mistral", ALTERNATING | {"model_type": "ministral"}),
        ("llama", {"hidden_act": "mish"}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("gpt2", {"hidden_act": "relu", "rms_norm_eps": 0.1, "intermediate_size": 8}),
        ("mixtral", {"num_experts": 8, "num_local_experts": 4}),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 128}),
        ("llama", {"rope_parameters": YARN | {"truncate": None}}),
    ],
    ids=[
        "layer_types",
        "ministral",
        "mish",
        "dynamic",
        "another family's keys",
        "an alias wins",
        "outer original context",
        "null",
    ],
)
def test_a_value_means_what_it_does_in_transformers(tiny, family, change, tmp_path):
    folder = rewrite(tiny(family), tmp_path, config=config_of(tiny(family)) | change)
    assert_tight(served_logits(folder), transformers_logits(folder))


def test_alternating_windows_need_no_head_dim(tiny, tmp_path):
    config = config_of(tiny("mistral")) | ALTERNATING
    stated = rewrite(tiny("mistral"), tmp_path / "stated", config=config)
    derived = rewrite(tiny("mistral"), tmp_path / "derived", config=changed(config, "head_dim", ABSENT))
    assert_tight(served_logits(derived), transformers_logits(stated))


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"num_key_value_heads": 3}, "key-value heads"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"hidden_size": 2**40}, "hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": "32"}}, "beta_fast"),
        ("llama", {"hidden_act": "unheard_of"}, "unheard_of"),
        ("qwen2", {"layer_types": 2}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("gpt2", {"n_head": 0}, "n_head"),
        ("gpt2", {"n_layer": 10**9}, "n_layer"),
    ],
)
def test_a_refusal_names_the_key_as_the_file_spells_it(tiny, family, change, named, tmp_path):
    with pytest.raises(Fp8KitError, match=named):
        open_checkpoint(rewrite(tiny(family), tmp_path, config=config_of(tiny(family)) | change))


def test_calibration_sees_alternating_windows(tiny, quantized, tmp_path):
    def last_input_scale(name, change):
        source = rewrite(tiny("mistral"), tmp_path / name, config=config_of(tiny("mistral")) | ALTERNATING | change)
        return tensors_of(quantized(source, "static"))["model.layers.1.self_attn.o_proj.input_scale"]

    full = last_input_scale("full", {"layer_types": ["full_attention"] * 2})
    assert full == last_input_scale("wide", {"sliding_window": 256}) != last_input_scale("alternating", {})


def test_theta_is_kept_when_rope_scaling_is_added_beside_rope_parameters(tiny, quantized, tmp_path, caplog):
    config = config_of(tiny()) | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    added = rewrite(tiny(), tmp_path / "added", config=config | {"rope_scaling": YARN})
    meant = rewrite(tiny(), tmp_path / "meant", config=config | {"rope_parameters": YARN | {"rope_theta": 1e6}})
    assert_tight(served_logits(added), transformers_logits(meant))
    assert "rope_theta" in caplog.text
    out = quantized(added, "static")
    assert torch.equal(served_logits(out), served_logits(quantized(meant, "static")))
    assert_tight(served_logits(out, weight_only=True), transformers_logits(dequantized(out, tmp_path / "plain")))
    unmended = rewrite(out, tmp_path / "unmended", config=config_of(out) | config | {"rope_scaling": YARN})
    assert [any("rope_theta" in each.problem for each in findings(open_checkpoint(at))) for at in (out, unmended)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3", "longrope"])
def test_scaled_rope_reaches_beyond_the_context_only_when_asked(tiny, kind, tmp_path):
    change = {"max_position_embeddings": 32, "rope_parameters": SCALINGS[kind] | {"rope_type": kind}}
    folder, tokens = rewrite(tiny(), tmp_path, config=config_of(tiny()) | change), TOKENS * 3
    assert_tight(served_logits(folder, tokens, max_model_len=128), transformers_logits(folder, tokens))
    assert runner_for(folder).max_length == 32
    (answer,) = LLM(folder, max_model_len=128).generate(tokens, SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(answer.outputs[0].token_ids) == 2
    with pytest.raises(Fp8KitError, match=r"129 is beyond .* 128 tokens"):
        runner_for(folder, max_model_len=129)


def test_a_config_that_transformers_rejects_stops_calibration_with_one_line(tiny, quantized, tmp_path):
    with pytest.raises(Fp8KitError, match=r"'llama': transformers.*Padding_idx"):
        quantized(rewrite(tiny(), tmp_path, config=config_of(tiny()) | {"pad_token_id": 512}), "static")


def test_evaluates_reference_keeps_theta_beside_rope_scaling(tiny, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    config = config_of(tiny()) | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_scaling": scaling,
    }
    folder = rewrite(tiny(), tmp_path, config=config)
    assert_tight(Reference(open_source(folder)).logits(TOKENS), served_logits(folder))


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_only_transformers_cache_would_apply_is_named(tiny, tmp_path, caplog, key):
    for window in (256, 8):
        open_checkpoint(rewrite(tiny(), tmp_path, config=config_of(tiny()) | {key: window}))
        assert (f"this family has no {key}" in caplog.text) == (window == 8)
