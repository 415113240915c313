"""Models of any kind: what stays in 16 bits, stacked experts, refusals, check and convert."""

import json
import re

import pytest
import torch
from transformers import AutoConfig

from census_proof import ROUNDING, assert_transformers_loads, decoded
from conftest import run
from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import FormatError
from models import FP8, config_of, distance, rewrite, tensors_of
from quantize import quantize


@pytest.mark.slow
def test_a_dry_run_gives_each_reason(census):
    result = run("quantize", "--model", census("qwen3_5_moe"), "--dry-run")
    reasons = {line.split(": ")[-1]: line for line in result.stdout.splitlines() if line.startswith("16 bits")}
    expected = {
        "embed_tokens": "looked up",
        "lm_head": "reach the logits",
        "mlp.gate": "which experts",
        "shared_expert_gate": "small gate",
        "in_proj_a": "small gate",
        "conv1d": "convolution",
        "visual": "not part of the language model",
    }
    for name, words in expected.items():
        assert any(words in reason and name in line for reason, line in reasons.items()), (name, result.stdout)


@pytest.mark.parametrize(("kind", "name"), [("mamba", "dt_proj"), ("deepseek_v32", "indexer.weights_proj")])
def test_a_matrix_that_the_model_reads_directly_stays(census, quantized, kind, name):
    kept = [tensor for each, tensor in tensors_of(quantized(census(kind))).items() if each.endswith(f"{name}.weight")]
    assert kept and all(tensor.dtype == torch.float32 for tensor in kept)


def test_inputs_are_shared_as_the_model_shares_them(census):
    groups = open_checkpoint(census("deepseek_v3")).inventory.layers[0].groups
    assert [[member.name.rpartition(".")[2] for member in group.members] for group in groups] == [
        ["q_a_proj", "kv_a_proj_with_mqa"], ["q_b_proj"], ["kv_b_proj"], ["o_proj"],
        ["gate_proj", "up_proj"], ["down_proj"]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "turned", "interleaved"),
    [("gpt_oss", True, True), ("llama4", True, False), ("gemma4", False, False)],
)
def test_stacked_experts_get_the_right_names(census, quantized, kind, turned, interleaved):
    """The layouts are those of each model's forward in transformers."""
    before, after = tensors_of(census(kind)), decoded(tensors_of(quantized(census(kind))))
    block = next(name for name in before if name.endswith("gate_up_proj")).rpartition(".")[0]
    both, down = (before[f"{block}.{leaf}"][5] for leaf in ("gate_up_proj", "down_proj"))
    both, down = (both.T, down.T) if turned else (both, down)
    gate, up = (both[0::2], both[1::2]) if interleaved else both.chunk(2)
    for leaf, matrix in {"gate": gate, "up": up, "down": down}.items():
        assert distance(after[f"{block}.5.{leaf}_proj.weight"][0], matrix) < ROUNDING


def test_where_transformers_cannot_load_the_experts_both_commands_say_so_and_the_remedy_works(census, tmp_path):
    source = census("gpt_oss")
    for result in run("quantize", "--model", source, "--out", tmp_path / "a"), run("quantize.check", tmp_path / "a"):
        said = r"transformers \S+ +WILL NOT WORK: it stops with an error\n +it cannot load FP8 .*--ignore experts"
        assert re.search(said, result.stdout)
    assert_transformers_loads(source, quantize(source, tmp_path / "b", ignore=["experts.gate_up_proj"]))


def test_tensors_that_transformers_does_not_load_are_carried_over_and_listed(census, tmp_path):
    extra = {"model.layers.2.eh_proj.weight": torch.randn(64, 128), "mtp.0.gate_scale": torch.randn(64)}
    source = rewrite(census("glm4_moe"), tmp_path / "source", tensors_of(census("glm4_moe")) | extra)
    summary = run("quantize", "--model", source, "--out", tmp_path / "out").stdout
    assert re.search(r"Carried over +model.layers.2.eh_proj.weight(,| and) mtp.0.gate_scale", summary)
    assert all(torch.equal(tensors_of(tmp_path / "out")[name], tensor) for name, tensor in extra.items())
    assert "model.layers.2.eh_proj" in config_of(tmp_path / "out")["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "llama9"}, "'llama9' is not in transformers .* pip install --upgrade transformers"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Own"}}, "'own' .* needs remote code"),
        ({"model_type": "olmo2", "architectures": ["Own"], "auto_map": {}}, "'Own' .* needs remote code"),
        ({}, "has no model_type"),
        ({"model_type": "distilbert"}, "'distilbert' is an encoder"),
        ({"model_type": "t5"}, "'t5' is an encoder-decoder"),
        ({"model_type": "vit"}, "'vit' is no language model"),
    ],
)
def test_other_models_are_refused_by_name(tiny, tmp_path, config, words):
    with pytest.raises(Fp8KitError, match=words):
        quantize(rewrite(tiny(), tmp_path / "source", config=config | {"use_cache": True}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_or_misshapen_tensor_is_named(census, tmp_path):
    tensors = tensors_of(census("olmo2"))
    del tensors["model.layers.1.self_attn.q_norm.weight"]
    tensors["model.layers.0.mlp.up_proj.weight"] = torch.zeros(64, 64)
    with pytest.raises(FormatError, match=r"(?s)(?=.*1.self_attn.q_norm.weight: missing)(?=.*0.mlp.up_proj.weight)"):
        quantize(rewrite(census("olmo2"), tmp_path / "source", tensors), tmp_path / "out")


def test_check_admits_what_its_rules_do_not_cover_and_convert_mends_any_type(census, quantized, tmp_path):
    out = quantized(census("stablelm"))
    config = config_of(out)
    config["quantization_config"]["quantization_status"] = "frozen"
    frozen = rewrite(out, tmp_path / "frozen", config=config)
    result = run("quantize.check", frozen, "--for", "transformers")
    assert result.returncode == 1 and "'frozen'" in result.stdout
    assert run("quantize.convert", frozen, "--out", tmp_path / "mended").returncode == 0
    assert re.search(r"vLLM \S+ +not known", run("quantize.check", tmp_path / "mended").stdout)
    assert_transformers_loads(census("stablelm"), tmp_path / "mended")
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(tmp_path / "mended").values()) == 14


def test_ignored_experts_that_transformers_unstacks_are_written_one_by_one(census, tmp_path):
    out = quantize(census("llama4_text"), tmp_path / "out", ignore=["experts"])
    assert_transformers_loads(census("llama4_text"), out)
    stacked, written = (tensors_of(each) for each in (census("llama4_text"), out))
    block = "model.layers.1.feed_forward.experts"
    assert torch.equal(written[f"{block}.5.down_proj.weight"], stacked[f"{block}.down_proj"][5].T)


def test_stacked_experts_that_are_carried_over_are_in_the_ignore_list(census, tmp_path):
    extra = {"mtp.layers.0.mlp.experts.down_proj": torch.randn(8, 64, 48)}
    source = rewrite(census("olmo2"), tmp_path / "source", tensors_of(census("olmo2")) | extra)
    ignore = config_of(quantize(source, tmp_path / "out"))["quantization_config"]["ignore"]
    assert {"mtp.layers.0.mlp.experts", r"re:mtp\.layers\.0\.mlp\.experts\..*"} <= {*ignore}


def test_a_makers_own_type_is_taken_by_its_class_and_the_verdict_has_the_remedy(census, quantized, tmp_path):
    config = config_of(census("deepseek_v3")) | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Own"}}
    source = rewrite(census("deepseek_v3"), tmp_path / "source", config=config)
    assert "only as 'deepseek_v3'" in run("quantize", "--model", source, "--out", tmp_path / "out").stdout
    usual = tensors_of(quantized(census("deepseek_v3")))
    assert all(torch.equal(each.float(), usual[name].float()) for name, each in tensors_of(tmp_path / "out").items())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [("qwen2_5_omni", "thinker.model."), ("blip-2", "language_model.")])
def test_a_wrapper_whose_forward_takes_no_plain_text_has_its_language_model_found(kind, layers):
    structure = structure_of(AutoConfig.for_model(kind).to_dict())
    assert structure.towers and structure.layers and all(layer.startswith(layers) for layer in structure.layers)


def test_a_wrapper_keeps_its_processor_files(census, tmp_path):
    source = rewrite(census("idefics3"), tmp_path / "source")
    files = {"preprocessor_config.json": json.dumps({"size": 7}), "processor_config.json": json.dumps({"seq": 4})}
    for name, text in files.items():
        (source / name).write_text(text)
    out = quantize(source, tmp_path / "out")
    assert {name: (out / name).read_text() for name in files} == files
