"""No config value that changes the math is ignored: we give transformers' logits, or refuse and name the key."""

import copy
import dataclasses
import inspect
import re
import sys
from typing import get_type_hints

import pytest
import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.files.source import open_source
from fp8_format.models import families
from fp8_format.models.architecture import parse_architecture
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
from quantize.quality.evaluate import load_reference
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
    "hidden_act": ["gelu", "gelu_new", "relu", "relu2"],
    "activation_function": ["gelu", "silu", "gelu_fast", "quick_gelu"],
    "layer_types": [["sliding_attention", "full_attention"], ["chunked_attention"] * 2],
    "mlp_only_layers": [[1], []],
    "max_window_layers": [0, 2],
    "dtype": ["float16"],
    "torch_dtype": ["float16"],
    "rope_theta": [500.0],
    "rope_parameters": [YARN, {"full_attention": YARN, "sliding_attention": {"rope_theta": 500.0}}],
    "rope_scaling": [{"type": "linear", "factor": 2.0, "rope_theta": 500.0}],
    "partial_rotary_factor": [0.25],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "is_causal": [False],
    "rms_norm_eps": [0.1],
    "layer_norm_epsilon": [0.1],
}
ABSENT = object()


def keys_of(family):
    """The class's fields and aliases, and whatever else its model reads from the config."""
    kind = CONFIG_MAPPING[family]
    code = inspect.getsource(sys.modules[MODEL_FOR_CAUSAL_LM_MAPPING[kind].__module__])
    read = re.findall(r'config(?:\.|, ")([a-z]\w+)', code)
    return {*(field.name for field in dataclasses.fields(kind)), *kind.attribute_map, *read}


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
        logits = served_logits(folder, TOKENS[: parse_architecture(config).context])
    except Fp8KitError as error:
        assert expected is None or key in str(error), f"{key} in {config}"
        return False
    if expected is not None:
        assert distance(logits, expected[: len(logits)]) < 2e-5, f"{key} in {config}"
    return expected is not None


def saved_model(tiny, family):
    source = tiny("mistral" if family == "ministral" else family)
    return source, config_of(source) | {"model_type": family} | (ALTERNATING if family == "ministral" else {})


@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_key_changed_in_turn(tiny, family, tmp_path):
    """Its own keys are also made null and left out. Another family's keys must do what they do in transformers."""
    source, config = saved_model(tiny, family)
    own, parsed = keys_of(family), AutoConfig.for_model(**copy.deepcopy(config))
    foreign = {key for other in families.FAMILIES for key in keys_of(other)} - own | OTHER_VALUES.keys()
    compared = 0
    for key in sorted(own | foreign):
        values = other_values(key, getattr(parsed, key, None))
        for value in [*values, None, *[ABSENT] * (key in config)] if key in own else values[:1]:
            compared += compare(source, tmp_path, changed(config, key, value), key)
    assert compared > len(own)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["default", *ROPE_INIT_FUNCTIONS])
def test_each_rope_key_changed_in_turn(tiny, kind, tmp_path):
    rope = SCALINGS.get(kind, {"factor": 2.0}) | {"rope_type": kind, "rope_theta": 500.0}
    config = config_of(tiny()) | {"rope_parameters": rope}
    assert compare(tiny(), tmp_path, config, kind) == (kind in SCALINGS)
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
        ("gpt2", {"hidden_act": "relu", "rms_norm_eps": 0.1, "intermediate_size": 8}),
        ("mixtral", {"num_experts": 8, "num_local_experts": 4}),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 128}),
        ("llama", {"rope_parameters": YARN | {"truncate": None}}),
    ],
    ids=["layer_types", "ministral", "another family's keys", "an alias wins", "outer original context", "null"],
)
def test_a_value_means_what_it_does_in_transformers(tiny, family, change, tmp_path):
    folder = rewrite(tiny(family), tmp_path, config=config_of(tiny(family)) | change)
    assert_tight(served_logits(folder), transformers_logits(folder))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"full_attention": YARN}}, "rope_parameters.*full_attention"),
        ({"rope_scaling": YARN | {"beta_fast": "32"}}, "beta_fast"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"is_causal": None}, "is_causal"),
        ({"layer_types": 2}, "layer_types"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers"),
        ({"model_type": "gpt2", "n_head": 0}, "n_head"),
        ({"model_type": "gpt2", "activation_function": "mish"}, "activation_function"),
    ],
)
def test_a_refusal_names_the_key_as_the_file_spells_it(change, named):
    with pytest.raises(Fp8KitError, match=named):
        parse_architecture({"model_type": "qwen2"} | change)


def test_a_wrappers_own_values_count():
    nested = {"dtype": None, "tie_word_embeddings": False}
    a = parse_architecture({"model_type": "mistral3", "dtype": "float16", "text_config": nested})
    assert (a.dtype, a.tied) == ("float16", True)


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
    assert_tight(load_reference(open_source(folder))(torch.tensor([TOKENS])).logits[0].detach(), served_logits(folder))


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_only_transformers_cache_would_apply_is_named(tiny, tmp_path, caplog, key):
    for window in (256, 8):
        open_checkpoint(rewrite(tiny(), tmp_path, config=config_of(tiny()) | {key: window}))
        assert (f"this family has no {key}" in caplog.text) == (window == 8)
