import pytest

from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from models import FP8, config_of, tensors_of
from quantize import quantize
from quantize.ignore import resolve_ignore

QKV = {f"model.layers.0.self_attn.{part}_proj" for part in "qkv"}


def resolve(folder, *patterns):
    checkpoint = open_checkpoint(folder)
    return resolve_ignore(patterns, checkpoint.inventory, list(checkpoint.entries))


def test_whole_components_spare_gate_proj_and_layer_10(tiny, quantized):
    out = quantized(tiny("qwen3_moe", num_hidden_layers=12), ignore=["mlp.gate", "model.layers.1"])
    matrices = {name: tensor for name, tensor in tensors_of(out).items() if tensor.dim() == 2 and "scale" not in name}
    for name, tensor in matrices.items():
        spared = name.startswith(("model.layers.1.", "lm_head", "model.embed")) or name.endswith("mlp.gate.weight")
        assert (tensor.dtype != FP8) == spared, name
    assert matrices["model.layers.0.mlp.gate_proj.weight"].dtype == FP8


def test_a_fused_name_and_one_member_both_ignore_the_group(tiny):
    assert resolve(tiny(), "layers.0.self_attn.qkv_proj") == (QKV, [])
    ignored, notes = resolve(tiny(), "layers.0.self_attn.q_proj")
    assert ignored == QKV
    assert len(notes) == 1 and "widened" in notes[0] and "layers.0.self_attn.qkv_proj" in notes[0]


@pytest.mark.parametrize(
    "pattern",
    [
        "down_proj",
        "mlp.down_proj",
        "*.down_proj",
        "down_*",
        "model.layers.*.mlp.down_proj",
        "re:.*down_proj$",
        "down_proj.weight",
    ],
)
def test_names_globs_and_expressions(tiny, pattern):
    assert resolve(tiny(), pattern) == ({f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)}, [])


def test_one_expert_widens_to_its_layers_experts(tiny):
    ignored, notes = resolve(tiny("mixtral"), "layers.0.block_sparse_moe.experts.3.w2")
    assert len(ignored) == 24 and "layers.0.block_sparse_moe.experts" in notes[0]


def test_modules_that_are_never_quantized_count_as_present(tiny):
    assert resolve(tiny("qwen3"), "lm_head", "embed_tokens", "re:.*norm$") == (set(), [])  # this head is tied
    assert resolve(tiny("mixtral"), "re:.*gate$") == (set(), [])


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("lmhead", "did you mean lm_head"),
        ("re:.*gaet$", "did you mean gate"),
        ("proj", "matches nothing"),
        ("re:(", "not a regular"),
    ],
)
def test_a_pattern_that_matches_nothing_stops_before_any_work(tiny, tmp_path, pattern, hint):
    with pytest.raises(Fp8KitError, match=hint) as caught:
        quantize(tiny("mixtral"), tmp_path / "out", ignore=[pattern])
    assert repr(pattern) in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_ignoring_everything_is_an_error(tiny, tmp_path):
    with pytest.raises(Fp8KitError, match="nothing to quantize"):
        quantize(tiny(), tmp_path / "out", ignore=["layers"])


def test_the_file_lists_full_names(tiny, quantized):
    config = config_of(quantized(tiny(), "block", ignore=["0.self_attn.k_proj"]))["quantization_config"]
    assert set(config["ignored_layers"]) == set(config["modules_to_not_convert"]) == QKV | {"lm_head"}
