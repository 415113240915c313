"""`check` says which engines refuse another tool's checkpoint, and `convert` mends it."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from conftest import run
from foreign import DIALECTS, DYNAMIC, dialect
from fp8_format.checkpoint.validation import open_checkpoint
from mending import RAGGED, WEIGHT_ONLY, WIDE, assert_mended, converted, refusing
from models import (
    FP8,
    TOKENS,
    assert_distance,
    assert_tight,
    config_of,
    distance,
    rewrite,
    served_logits,
    tensors_of,
    transformers_logits,
)
from quantize.check.examine import main as check_main
from quantize.convert.rewrite import portable_plan


@pytest.mark.parametrize("name", DIALECTS)
def test_convert_keeps_the_bytes_and_transformers_reads_the_result(tiny, name, tmp_path):
    fp8, exact = dialect(tiny(**WIDE), tmp_path, name)
    out = converted(fp8)
    assert refusing(out) == ({"tgi"} if name == "modelopt block" else set())
    before, after = tensors_of(fp8), tensors_of(out)
    assert all(
        torch.equal(tensor.view(torch.uint8), after[key].view(torch.uint8))
        for key, tensor in before.items()
        if tensor.dtype == FP8
    )
    assert torch.equal(served_logits(out), served_logits(fp8))
    theirs, expected = transformers_logits(out), transformers_logits(exact)
    if name in WEIGHT_ONLY or "block" in name:  # which transformers dequantizes on a CPU
        assert_tight(theirs, expected)
    else:
        assert_distance(theirs, expected, 0.084)


def test_convert_rounds_partial_blocks_again_and_says_so(tiny, tmp_path):
    fp8, exact = dialect(tiny(**RAGGED), tmp_path, "fp8 block")
    assert refusing(fp8) == {"vllm", "transformers"}
    assert "rounded again" in portable_plan(open_checkpoint(fp8))[1][0]
    assert_distance(served_logits(assert_mended(fp8), weight_only=True), transformers_logits(exact), 0.04)


@pytest.mark.parametrize(
    ("name", "engines"),
    [
        ("autofp8 static", "transformers"),
        ("transformers per-tensor", "vllm tgi"),
        ("fp8 block", ""),
        ("ct channel", ""),
        ("ct block", "tgi"),
        ("fbgemm", "vllm sglang tgi"),
        ("modelopt", "transformers"),
        ("modelopt channel", "sglang transformers"),
    ],
)
def test_verdicts(tiny, name, engines, tmp_path):
    assert refusing(dialect(tiny(**WIDE), tmp_path, name)[0]) == set(engines.split())


def test_our_own_outputs_warn_of_transformers_where_it_would_give_garbage(tiny, quantized):
    assert refusing(quantized(tiny("granitemoe"))) == {"tgi", "transformers"}
    for family in ("llama", "gpt2", "mixtral", "qwen3_moe", "phi3"):
        assert not refusing(quantized(tiny(family))) | refusing(quantized(tiny(family), "static"))


def test_check_exits_with_one_for_an_inconsistent_file_or_a_refusing_engine(tiny, tmp_path, monkeypatch, capsys):
    def status(*arguments):
        monkeypatch.setattr(sys, "argv", ["check", *map(str, arguments)])
        return check_main()

    fp8, _ = dialect(tiny(), tmp_path, "autofp8 static")
    assert [status(fp8), status(fp8, "--for", "vllm"), status(fp8, "--for", "transformers"), status(tiny())] == [
        0,
        0,
        1,
        0,
    ]
    text = capsys.readouterr().out
    assert all(
        part in text for part in ("per-tensor weights, static", "lm_head", "vLLM 0.36.0", "quantize.convert", "in FP8")
    )
    assert status(rewrite(fp8, tmp_path / "odd", config=config_of(fp8) | {"quantization_config": DYNAMIC})) == 1
    unknown = rewrite(fp8, tmp_path / "unknown", config=config_of(fp8) | {"model_type": "llama9", "architectures": []})
    assert [status(unknown), status(unknown, "--for", "transformers")] == [0, 1]


@pytest.mark.parametrize(
    ("where", "change", "misread"),
    [
        ("quantization_config", {}, False),
        ("quantization_config", {"quantization_status": "frozen"}, True),
        ("quantization_config", {"quant_method": "compressed_tensors"}, True),
        ("group", {"format": "dense"}, True),
        ("group", {"format": "naive-quantized"}, False),
        ("compression_config", {}, True),
    ],
)
def test_check_fails_just_the_labels_that_transformers_misreads(
    tiny, quantized, where, change, misread, tmp_path, monkeypatch
):
    config = config_of(quantized(tiny()))
    quant = config.pop("quantization_config")
    (quant["config_groups"]["group_0"] if where == "group" else quant).update(change)
    config["quantization_config" if where == "group" else where] = quant
    folder = rewrite(quantized(tiny()), tmp_path / "fp8", config=config)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    if misread:
        assert not distance(logits, transformers_logits(tiny())) < 1  # noise, or NaN
    else:
        assert_distance(logits, transformers_logits(tiny()), 0.118)
    monkeypatch.setattr(sys, "argv", ["check", str(folder), "--for", "transformers"])
    assert check_main() == misread
    assert_mended(folder)


def test_check_and_convert_run_as_commands(tiny, tmp_path):
    fp8, _ = dialect(tiny(), tmp_path, "fbgemm")
    assert "no known problem" in run("quantize.convert", fp8, "--out", tmp_path / "out").stdout
    assert run("quantize.check", tmp_path / "out", "--for", "sglang").returncode == 0
