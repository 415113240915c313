"""Rules about other engines that depend on the model type or on a module's name, and the limits of those rules."""

from dataclasses import replace

import pytest

from foreign import AUTOFP8, DYNAMIC, PROJECTIONS, dialect, foreign
from fp8_format.checkpoint.validation import open_checkpoint
from quantize.compat.engines import findings
from quantize.compat.finding import ENGINES, Finding
from quantize.report.summary import describe_verdicts

LAYER = "model.layers.0"
WIDE = {"hidden_size": 256, "intermediate_size": 256}


def posing(folder, model_type, wrapper=None, fp8=(), plain=(), listed=(), **config):
    """A checkpoint under another type's name, with further modules and ignore entries in its first layer."""
    checkpoint = open_checkpoint(folder)
    inventory, stored = checkpoint.inventory, checkpoint.stored
    checkpoint.inventory = replace(inventory, config={**inventory.config, "model_type": model_type})
    checkpoint.source.config.update(config, model_type=wrapper or model_type, text_config={})
    stored |= {f"{LAYER}.{name}": stored[f"{LAYER}.self_attn.o_proj"] for name in fp8}
    stored |= {f"{LAYER}.{name}": stored[inventory.embedding.name] for name in plain}
    ignore = [*checkpoint.quant.ignore, *(f"{LAYER}.{name}" for name in listed)]
    checkpoint.quant = replace(checkpoint.quant, ignore=ignore)
    return checkpoint


def saying(checkpoint, words, fatal=True):
    found = [finding for finding in findings(checkpoint) if words in finding.problem and finding.fatal == fatal]
    return {engine for finding in found for engine in finding.engines.split()}


def verdicts(found):
    return [describe_verdicts(found, [engine]).splitlines()[2][23:] for engine in ("vllm", "sglang", "tgi")]


@pytest.mark.parametrize(
    ("model_type", "wrapper", "known"),
    [
        ("llama", None, 1),
        ("llama", "llava", 1),
        ("gemma3_text", "gemma3", 1),
        ("cohere2", None, 0),
        ("cohere2", "llava", 0),
        ("llama", "aria", 0),
    ],
)
def test_a_type_that_was_not_run_gets_no_clean_verdict(tiny, quantized, model_type, wrapper, known):
    found = findings(posing(quantized(tiny()), model_type, wrapper))
    assert verdicts(found) == ["no known problem"] * known + ["not known"] * (3 - known)
    assert not any(finding.fatal for finding in found)
    assert all(sum(engine in finding.engines.split() for finding in found) <= 1 for engine in ENGINES)


def test_a_refusal_outranks_not_known_which_outranks_a_doubt():
    found = [
        Finding("vllm sglang tgi", "a doubt", fatal=False),
        Finding("vllm sglang", "not read", fatal=False, covered=False),
        Finding("vllm", "refused"),
    ]
    assert verdicts(found) == ["WILL NOT WORK: it stops with an error", "not known", "may work"]
    found.append(Finding("vllm", "misread", silent=True))
    assert verdicts(found)[0] == "WILL NOT WORK: it can give wrong values with no error"


@pytest.mark.parametrize(
    ("model_type", "family", "recipe", "words", "control"),
    [
        ("gpt_oss", "qwen3_moe", "dynamic", "experts in FP8", ("gpt_oss", "llama", "dynamic")),
        ("minimax_m2", "qwen3_moe", "dynamic", "names to end in", ("minimax_m2", "mixtral", "dynamic")),
        ("mixtral", "mixtral", "weight-only", "weight-only FP8 experts", ("llama", "llama", "weight-only")),
    ],
)
def test_experts_that_vllm_cannot_load(tiny, quantized, model_type, family, recipe, words, control):
    assert saying(posing(quantized(tiny(family), recipe), model_type), words) == {"vllm"}
    assert not saying(posing(quantized(tiny(control[1]), control[2]), control[0]), words)


def test_llama4_takes_blocks_in_the_fp8_dialect_only(tiny, tmp_path):
    for name, engines in (("ct block", {"vllm"}), ("fp8 block", set())):
        folder, _ = dialect(tiny(**WIDE), tmp_path / name, name)
        assert saying(posing(folder, "llama4_text", "llama4"), "permutes") == engines


def test_latent_attention_loses_its_kv_scales(tiny, quantized):
    scaled = quantized(tiny(), "static", kv_cache=True)
    assert saying(posing(scaled, "deepseek_v3"), "KV scales", fatal=False) == {"vllm"}
    assert not saying(posing(scaled, "qwen3"), "KV scales", fatal=False)
    assert not saying(posing(quantized(tiny()), "deepseek_v3"), "KV scales", fatal=False)


def test_an_fp8_router_is_fatal_only_where_it_is_known_to_be_built_unquantized(tiny, tmp_path):
    folder, _ = foreign(tiny("mixtral"), tmp_path, AUTOFP8, inputs="input_scale", modules=rf"{PROJECTIONS}|\.gate$")
    engines = [saying(posing(folder, name), "routers") for name in ("mixtral", "qwen3_moe", "glm4_moe", "jamba")]
    assert engines == [{"vllm"}, set(), {"vllm"}, set()]


def test_a_gate_that_vllm_never_quantizes(tiny, quantized):
    folder, gate = quantized(tiny()), ["mlp.shared_expert_gate"]
    assert saying(posing(folder, "qwen3_next", fp8=gate), "no place for the scale") == {"vllm"}
    assert not saying(posing(folder, "qwen3_next", plain=gate), "")


def test_a_gate_that_vllm_quantizes_unless_it_is_listed(tiny, quantized):
    folder, gate = quantized(tiny()), ["linear_attn.in_proj_ba"]
    assert saying(posing(folder, "qwen3_next", plain=gate), "in_proj_ba as FP8") == {"vllm"}
    assert not saying(posing(folder, "qwen3_next", plain=gate, listed=gate), "")


@pytest.mark.parametrize(
    ("model_type", "first", "second", "engines"),
    [
        ("deepseek_v3", "self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", {"vllm"}),
        ("qwen3_5_text", "linear_attn.in_proj_qkv", "linear_attn.in_proj_z", {"vllm"}),
        ("gemma4_text", "shared.q_proj", "shared.k_proj", set()),
        ("gemma4_text", "global.k_proj", "global.v_proj", {"vllm"}),
        ("llama", "shared.q_proj", "shared.k_proj", set()),
    ],
)
def test_a_fused_pair_is_ignored_together_or_not_at_all(tiny, quantized, model_type, first, second, engines):
    found = [
        saying(posing(quantized(tiny()), model_type, fp8=[first], listed=listed), "fuses")
        for listed in ([], [first], [second], [first, second])
    ]
    assert found == [set(), engines, engines, set()]


def test_ignored_experts_of_nemotron_need_a_third_name(tiny, quantized):
    folder = quantized(tiny("qwen3_moe"), ignore=["model.layers.1.mlp.experts"])
    assert not saying(posing(folder, "qwen3_moe"), "")
    checkpoint = posing(folder, "nemotron_h")
    literal = [name for name in checkpoint.quant.ignore if not name.startswith("re:")]
    checkpoint.quant = replace(checkpoint.quant, ignore=literal)
    assert saying(checkpoint, "experts.0.None") == {"vllm"}
    checkpoint.quant = replace(checkpoint.quant, ignore=[*literal, "model.layers.1.mlp.experts.0.None"])
    assert not saying(checkpoint, "")


def test_one_entry_exempts_a_layers_experts_in_the_fp8_dialect(tiny, tmp_path):
    for layers, engines in (((0, 1), set()), ((0,), {"vllm"})):
        listed = [f"model.layers.{layer}.block_sparse_moe.experts" for layer in layers]
        config = DYNAMIC | {"ignored_layers": listed}
        folder, _ = foreign(tiny("mixtral"), tmp_path / str(len(layers)), config, modules=r"[qkvo]_proj$")
        assert saying(open_checkpoint(folder), "full names") == engines


def test_vllm_takes_an_fp8_head_from_modelopt_but_not_in_the_fp8_dialect(tiny, tmp_path):
    for name, engines in (("modelopt", set()), ("fp8", {"vllm"})):
        config = {"quant_method": name, "quant_algo": "FP8"} if name == "modelopt" else AUTOFP8 | {"ignored_layers": []}
        folder, _ = foreign(tiny(), tmp_path / name, config, inputs="input_scale", modules=f"{PROJECTIONS}|lm_head")
        assert saying(open_checkpoint(folder), "output head") == engines
