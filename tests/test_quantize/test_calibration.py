"""Static scales, compensated rounding, equalisation, resuming and the report."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from conftest import ROOT, run
from fp8_format import Fp8KitError
from fp8_format.files.storage import Entry
from fp8_format.numerics import cast
from models import (
    BOS,
    FP8,
    FP8_ARITHMETIC,
    SMALL,
    TOKENS,
    assert_tight,
    config_of,
    dequantized,
    distance,
    rewrite,
    served_logits,
    tensors_of,
    transformers_logits,
)
from quantize import quantize
from quantize.algorithms.compensation import factorise, round_compensated
from quantize.algorithms.scale_search import channel_scales
from quantize.calibration.calibrator import fast_dtype


def jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def report_of(folder):
    return json.loads((folder / "fp8kit-report.json").read_text())


def shard_bytes(folder):
    return [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_static_scales_are_the_whole_models_maxima_with_no_padding(tiny, family, tmp_path):
    """Token 0, the usual padding, would stand out; the samples are 3 and 40 tokens long."""
    source = tiny(family, dtype=torch.float32)
    tensors = tensors_of(source)
    next(tensor for name, tensor in tensors.items() if "embed" in name or "wte" in name)[0, 5] = 1000
    source, texts = rewrite(source, tmp_path / "source", tensors), ["ab", "x" * 20 + "y" * 19, "cd"]
    model, seen = AutoModelForCausalLM.from_pretrained(source), {}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "c_attn", "c_fc")):
            module.register_forward_pre_hook(
                lambda _, args, name=name: seen.update({name: max(seen.get(name, 0), args[0].abs().max().item())})
            )
    for text in texts:
        model(torch.tensor([[BOS, *text.encode()]]))
    for order in (texts, texts[::-1]):
        scales = tensors_of(
            quantize(source, tmp_path / "out", "static", calibration=jsonl(tmp_path / "data.jsonl", order))
        )
        assert {name: float(scales[f"{name}.input_scale"]) * 448 for name in seen} == pytest.approx(seen, rel=1e-5)


def test_a_cpu_without_bfloat16_instructions_calibrates_in_float32(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    for native in (False, True):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        assert [fast_dtype(dtype, cpu) for dtype in (torch.bfloat16, torch.float16)] == [
            torch.bfloat16 if native else torch.float32,
            torch.float32,
        ]


@pytest.mark.parametrize("recipe", ["static", "accurate-static"])
def test_experts_that_calibration_never_reached_get_sound_scales_and_are_reported(tiny, tmp_path, recipe):
    """Channel 0 of the embedding sends `a` to experts 0 and 1, and `b` to expert 7."""
    tensors = tensors_of(tiny("mixtral"))
    tensors["model.embed_tokens.weight"][:, 0] = 8
    tensors["model.embed_tokens.weight"][ord("b"), 0] = -8
    for layer in (0, 1):
        router = tensors[f"model.layers.{layer}.block_sparse_moe.gate.weight"].zero_()
        router[:, 0] = torch.tensor([2, 1, 0, 0, 0, 0, -1, -2])
    source = rewrite(tiny("mixtral"), tmp_path / "source", tensors)
    result = run(
        "quantize",
        "--model",
        source,
        "--out",
        tmp_path / "out",
        "--config",
        recipe,
        "--calibration",
        jsonl(tmp_path / "a.jsonl", ["acdefghij"]),
    )
    assert "never reached model.layers.0.block_sparse_moe.experts.2" in result.stdout
    downs = [each for each in report_of(tmp_path / "out")["measurements"] if each["role"] == "mlp.experts.down_proj"]
    assert [each["unreached_experts"] for each in downs] == [[2, 3, 4, 5, 6, 7]] * 2
    scales = {
        float(tensors_of(tmp_path / "out")[f"model.layers.0.block_sparse_moe.experts.{expert}.w2.input_scale"])
        for expert in range(8)
    }
    assert len(scales) == 1 and min(scales) > 1e-4
    assert distance(served_logits(tmp_path / "out", list(b"bbbb")), transformers_logits(source, list(b"bbbb"))) < 0.1


def test_snap_is_the_cast():
    x = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16).float()
    x = torch.cat([x[~x.isnan()], torch.randn(10_000) * 50])
    assert torch.equal(cast.snap(x), cast.to_fp8(x).float())


def test_the_scale_search_finds_the_best_bfloat16_scale():
    weight, importance = torch.randn(8, 200).bfloat16(), torch.rand(200) ** 4

    def errors(scale):
        return ((cast.snap(weight / scale) * scale - weight).square() * importance).sum(dim=1)

    least = cast.scale_for(weight.abs().amax(dim=1, keepdim=True), torch.bfloat16)
    every = torch.stack(
        [errors((least.bfloat16().view(torch.int16) + step).view(torch.bfloat16).float()) for step in range(128)]
    )
    assert_tight(errors(channel_scales(weight, importance, torch.bfloat16)), every.amin(dim=0), 1e-3)


def test_compensation_halves_the_error_on_correlated_inputs():
    x = torch.randn(2, 5000, 20) @ torch.randn(2, 20, 200) + torch.randn(2, 5000, 200)
    weight, scale = torch.randn(2, 30, 200), torch.full((2, 30, 1), 0.01)
    codes = round_compensated(weight, scale, factorise(x.mT @ x, torch.tensor([5000.0, 5000.0])))
    compensated, nearest = (
        (x @ (each.float() * scale - weight).mT).norm(dim=(1, 2)) for each in (codes, cast.to_fp8(weight / scale))
    )
    assert (compensated < 0.5 * nearest).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize(
    ("weights", "activations"), [("channel", "dynamic"), ("tensor", "static"), ("block", "dynamic")]
)
def test_compensated_rounding_is_portable_and_closer(tiny, family, weights, activations, tmp_path):
    source, text = (
        tiny(family, hidden_size=160),
        list(b"The quick brown fox jumps over the lazy dog, and then it sleeps."),
    )
    distances = []
    for rounding in ("nearest", "compensated"):
        (tmp_path / "recipe.yaml").write_text(
            f"weights: {weights}\nactivations: {activations}\nrounding: {rounding}\nequalise: true"
        )
        out = quantize(source, tmp_path / "out", tmp_path / "recipe.yaml", samples=16, max_length=128)
        logits = served_logits(out, text, weight_only=True)
        # The median token, since a flipped routing choice says nothing of the rounding.
        distances.append((logits - transformers_logits(source, text)).norm(dim=1).median())
    assert_tight(logits, transformers_logits(dequantized(out, tmp_path / "plain"), text))
    assert distances[1] < 0.85 * distances[0]


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_equalisation_tames_an_outlier_and_keeps_the_function(tiny, family, tmp_path):
    """The same model, but with one channel of a norm, and of the MLP, 2^16 times larger and its weights smaller."""
    tensors, big = tensors_of(tiny(family)), 2.0**16
    for name, tensor in tensors.items():
        if name.endswith(("0.input_layernorm.weight", "0.ln_1.weight", "0.ln_1.bias")):
            tensor[3] *= big
        elif ".0." in name and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "c_attn.weight")):
            (tensor.T if family == "gpt2" else tensor)[:, 3] /= big
    source, original = rewrite(tiny(family), tmp_path / "source", tensors), transformers_logits(tiny(family))
    (tmp_path / "plain.yaml").write_text("weights: tensor\nactivations: static")
    equalised, plain = (
        quantize(source, tmp_path / str(index), recipe, **SMALL)
        for index, recipe in enumerate(["static", tmp_path / "plain.yaml"])
    )
    assert distance(served_logits(equalised), original) < 0.7 * distance(served_logits(plain), original)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
@torch.no_grad()
def test_a_steady_outlier_lands_on_the_static_grid_and_the_function_is_kept(tiny, family, tmp_path):
    """Channels 3 and 4 of the embedding are constant. The larger sets the scale, and the other falls between codes."""
    source = tiny(family, dtype=torch.float32)
    tensors = tensors_of(source)
    norm, gemm = ("ln_1", "attn.c_attn") if family == "gpt2" else ("input_layernorm", "self_attn.q")
    next(each for name, each in tensors.items() if "embed" in name or "wte" in name)[:, 3:5] = torch.tensor([50, -50])
    next(each for name, each in tensors.items() if name.endswith(f".0.{norm}.weight"))[3:5] = torch.tensor([4.48, 2.72])
    for name, tensor in tensors.items():
        if name.endswith(f".0.{norm}.bias"):
            tensor[3:5] = 0
    source = rewrite(source, tmp_path / "source", tensors)
    (tmp_path / "plain.yaml").write_text("weights: tensor\nactivations: static")

    def rounding_error(recipe):
        out = quantize(source, tmp_path / "out", recipe, **SMALL)
        scale = next(each for name, each in tensors_of(out).items() if f".0.{gemm}" in name and "input_scale" in name)
        model, seen = AutoModelForCausalLM.from_pretrained(dequantized(out, tmp_path / Path(recipe).stem)), []
        module = next(each for name, each in model.named_modules() if name.endswith(f".0.{norm}"))
        module.register_forward_hook(lambda _module, _args, output: seen.append(output[0, :, 3:5] / scale))
        assert distance(model(torch.tensor([TOKENS])).logits[0], transformers_logits(source)) < 0.05
        return (cast.snap(seen[0]) / seen[0] - 1).abs().max()

    assert rounding_error("static") < 0.01 < 0.04 < rounding_error(tmp_path / "plain.yaml")


@pytest.mark.parametrize("legacy", [False, True])
def test_pytorch_model_bin_gives_the_same_tensors(tiny, quantized, tmp_path, legacy):
    source = shutil.copytree(tiny("granitemoe"), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tensors_of(tiny("granitemoe")), source / "pytorch_model.bin", _use_new_zipfile_serialization=not legacy)
    out = quantize(source, tmp_path / "out", "static", **SMALL)
    assert shard_bytes(out) == shard_bytes(quantized(tiny("granitemoe"), "static")) and not list(out.glob("*.bin"))
    torch.save({"weight": Path("an object")}, source / "pytorch_model.bin")
    with pytest.raises(Fp8KitError, match="more than plain tensors"):
        quantize(source, tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_source_dtypes(tiny, quantized, dtype):
    out = quantized(tiny(dtype=dtype), "accurate")
    assert tensors_of(out)["model.layers.0.mlp.up_proj.weight_scale"].dtype == dtype
    # Much less would mean that activations were not rounded, as on a card without FP8 arithmetic.
    assert 0.1 * FP8_ARITHMETIC < distance(served_logits(out), transformers_logits(tiny(dtype=dtype))) < 0.145


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dynamic", "accurate-static"])
def test_a_killed_run_resumes_to_the_same_bytes(tiny, quantized, tmp_path, caplog, recipe):
    source, options = tiny(num_hidden_layers=4), {} if recipe == "dynamic" else SMALL | {"verify": False}
    code = f"""
import os, signal
from fp8_format.checkpoint.shards import Shards
from quantize import quantize
write = Shards.write
Shards.write = lambda self, name, *rest: os.kill(os.getpid(), 9) if "2.mlp.down" in name else write(self, name, *rest)
quantize({str(source)!r}, {str(tmp_path / "out")!r}, {recipe!r}, **{options})
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    assert [path.name[:13] for path in tmp_path.iterdir()] == [".out.partial-"]
    caplog.set_level("INFO")
    out, whole = quantize(source, tmp_path / "out", recipe, **options), quantized(source, recipe)
    assert "resuming after layer" in caplog.text
    assert shard_bytes(out) == shard_bytes(whole) and report_of(out) == report_of(whole)
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in whole.iterdir())


def test_keep_worst_finds_a_planted_weak_spot_and_the_report_reproduces_the_run(tiny, tmp_path):
    tensors = tensors_of(tiny())
    for part in "qk":  # sharp attention magnifies any error in the queries and keys
        tensors[f"model.layers.0.self_attn.{part}_proj.weight"] *= 6
    source = rewrite(tiny(), tmp_path / "<b>model & co", tensors)
    first = quantize(source, tmp_path / "first", "accurate", **SMALL)
    assert next(iter(report_of(first)["worst"])) == "model.layers.0.self_attn.qkv_proj"
    page = (first / "fp8kit-report.html").read_text()
    assert "&lt;b&gt;model &amp; co" in page and not any(part in page for part in ("<b>", "http", "<script", "src="))
    assert all(f"<th>model.layers.{layer}.self_attn.qkv_proj<td>" in page for layer in (0, 1))

    kept = quantize(source, tmp_path / "kept", keep_worst=1, **SMALL)
    assert config_of(kept)["quantization_config"]["ignore"] == [
        "lm_head",
        *(f"model.layers.0.self_attn.{part}_proj" for part in "qkv"),
    ]
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(kept).values()) == 11
    renamed = {"DIR": tmp_path / "again", source.name: source, "fp8kit-recipe.yaml": kept / "fp8kit-recipe.yaml"}
    again = run(*(renamed.get(word, word) for word in shlex.split(report_of(kept)["command"])[2:]))
    assert shard_bytes(tmp_path / "again") == shard_bytes(kept)
    assert "--ignore" not in again.stdout  # it is close now
    plain = run("quantize", source, "--out", tmp_path / "plain", "--verify", "--max-length", 64)
    assert "--ignore model.layers.0.self_attn.qkv_proj" in plain.stdout
    with pytest.raises(Fp8KitError, match="there are 8 fused groups"):
        quantize(source, tmp_path / "none", keep_worst=8, **SMALL)


@pytest.mark.parametrize(("ignore", "damaged"), [([], False), (["gate_up_proj"], True)])
def test_the_ranking_counts_a_static_scale_only_where_equalisation_cannot_mend_it(tiny, tmp_path, ignore, damaged):
    """One input of a down projection is huge, and has no effect."""
    tensors = tensors_of(tiny())
    tensors["model.layers.0.mlp.up_proj.weight"][3] *= 2.0**16
    tensors["model.layers.0.mlp.down_proj.weight"][:, 3] = 0
    out = quantize(rewrite(tiny(), tmp_path / "source", tensors), tmp_path / "out", "static", ignore=ignore, **SMALL)
    report = report_of(out)
    shares = {source["unit"]: source["activations"] for source in report["sources"]}
    assert (shares["model.layers.0.mlp.down_proj"] > 0.5) == damaged, shares
    assert (next(iter(report["worst"])) == "model.layers.0.mlp.down_proj") == damaged


@pytest.mark.parametrize("recipe", ["dynamic", "accurate-static"])
def test_no_layers_weights_outlive_it(tiny, tmp_path, monkeypatch, recipe):
    """So memory is set by one layer, whatever the depth. benchmarks/depth.py measures it."""
    alive, held = weakref.WeakValueDictionary(), set()
    read = Entry.tensor

    def tracking(entry):
        held.add(len({name.split(".")[2] for name, _ in alive if ".layers." in name}))
        tensor = read(entry)
        alive[entry.name, id(tensor)] = tensor.untyped_storage()
        return tensor

    monkeypatch.setattr(Entry, "tensor", tracking)
    quantize(
        tiny("mixtral", dtype=torch.float32, num_hidden_layers=5),
        tmp_path / "out",
        recipe,
        **({} if recipe == "dynamic" else SMALL),
    )
    assert max(held) == 1
