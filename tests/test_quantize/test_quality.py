"""The verdict and the budget, against the server and transformers on the same text."""

import json
import random
import re
import string
import weakref

import pytest
import torch

from census import load_plain, weights_in_transformers
from conftest import assert_one_line_error, run
from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.models.tokenizer import Tokenizer
from fp8_kernels.cpu.backend import CpuBackend
from models import DEVICE, FP8, SMALL, TOKENS, assert_tight, config_of, distance, rewrite, runner_for, tensors_of
from quantize import quantize
from quantize.algorithms.statistics import InputStatistics
from quantize.budget import Budget
from quantize.compat.engines import findings
from quantize.job import prepare
from quantize.layers import LayerQuantizer
from quantize.quality.distance import summarise, window_sums
from quantize.quality.outcome import Verdict
from quantize.quality.ranking import predict_effects
from quantize.quality.verdict import Judge
from quantize.recipe import Recipe, load_recipe
from quantize.streaming.weights import PlainWeights
from serve.tools.windows import window_logits

CPU = torch.device("cpu")


def report_of(folder):
    return json.loads((folder / "fp8kit-report.json").read_text())


def job_for(source, folder, recipe="dynamic", **options):
    return prepare(source, folder / "unused", load_recipe(recipe, **options))


@torch.no_grad()
def evaluated(source, out, windows):
    runner, original = runner_for(out), load_plain(source)[0]
    sums = [
        window_sums(window_logits(runner, each), original(input_ids=torch.tensor([each])).logits[0], each)
        for each in windows
    ]
    return summarise(torch.stack(sums).sum(dim=0), windows)


@pytest.mark.parametrize(
    ("kind", "recipe", "options"),
    [
        ("llama", "static", {"kv_cache": True}),
        ("mixtral", "dynamic", {"verify": True}),
        pytest.param("gemma4", "static", {"kv_cache": True}, marks=pytest.mark.slow),
    ],
)
def test_the_verdict_is_what_the_server_gives_on_text_that_calibration_never_saw(
    census, tmp_path, kind, recipe, options
):
    source, options = census(kind), SMALL | options
    job, out = job_for(source, tmp_path, recipe, **options), quantize(source, tmp_path / "out", recipe, **options)
    verdict, expected = report_of(out)["verdict"], evaluated(source, out, job.texts.held_out)
    assert not any(window in job.samples for window in job.texts.held_out) and verdict["tokens"] > 2000
    assert verdict["reference_perplexity"] == pytest.approx(expected["reference_perplexity"], rel=1e-4)
    assert {key: verdict[key] for key in expected} == pytest.approx(expected, rel=0.05)
    assert 0 < verdict["kl_error"] < 0.2 * verdict["kl"]


def test_windows_of_unequal_length_are_judged_as_if_alone(tiny, quantized):
    out, windows = quantized(tiny(), "weight-only"), [TOKENS, TOKENS[5:9], TOKENS[::-1] * 4]
    verdict = Judge(open_checkpoint(tiny()), windows, CPU).measure(open_checkpoint(out))
    assert verdict.kl == pytest.approx(evaluated(tiny(), out, windows)["kl"], rel=1e-3)


def test_data_with_no_spare_rows_is_judged_on_the_built_in_text(tiny, tmp_path):
    (tmp_path / "few.jsonl").write_text('{"text": "one row"}\n' * 20)
    texts = job_for(tiny(), tmp_path, "static", calibration=tmp_path / "few.jsonl", samples=2).texts
    assert texts.origin == "the built-in held-out text" and len(texts.held_out) > 4


@pytest.mark.parametrize("rows", [["five tokens"], [f"row {index % 3} " * 30 for index in range(70)]])
def test_a_verdict_never_rests_on_a_few_tokens_or_on_repeats(tiny, tmp_path, rows):
    job = job_for(tiny(), tmp_path, verify=True, rows=["", *rows], max_length=64)
    assert job.texts.origin == "the built-in held-out text" and sum(map(len, job.texts.held_out)) > 1000
    assert "new tokens to spare" in job.notes[-1] and "skipped 1 of" in job.notes[0]


def test_short_calibration_windows_are_judged_on_long_ones_that_follow_them(tiny, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(2000))))
    job = job_for(tiny(), tmp_path, "static", calibration=tmp_path / "text.txt", samples=40, max_length=32)
    tokenizer, context = Tokenizer(job.plan.checkpoint.source), config_of(tiny())["max_position_embeddings"]
    last, first = (int(tokenizer.decode(ids).split()[1]) for ids in (job.samples[-1], job.texts.held_out[0]))
    assert len(job.texts.held_out[0]) == min(context, 512) > 32 and last + 8 <= first < last + 150


def test_a_shared_start_is_not_scored(tiny, quantized, tmp_path):
    rng, out = random.Random(0), quantized(tiny())
    rows = ["Be brief. " * 6 + "".join(rng.choices(string.ascii_letters, k=30)) for _ in range(40)]
    texts = job_for(tiny(), tmp_path, "static", rows=rows, samples=4).texts
    verdict = Judge(open_checkpoint(tiny()), texts.held_out, CPU, texts.firsts).measure(open_checkpoint(out))
    assert "Python" in texts.origin and 36 * 20 < verdict.tokens <= 36 * 31
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows[4:] + rows[4:6]))
    flags = "--text", tmp_path / "rows.jsonl", "--windows", 38, "--window-length", 128, "--json"
    served = run("fp8kit", "evaluate", "--model", out, "--reference", tiny(), *flags)
    assert json.loads(served.stdout)["kl"] == pytest.approx(verdict.kl, rel=0.05) and "2 of the 38" in served.stderr


def test_the_verdict_leads_and_advice_comes_only_where_it_would_help(tiny, tmp_path):
    def summary(source, *flags):
        return run("quantize", source, "--out", tmp_path / "out", "--overwrite", *flags).stdout

    assert (
        summary(tiny()).startswith("Verdict      not measured; add --verify")
        and report_of(tmp_path / "out")["verdict"] is None
    )
    good = summary(tiny(), "--verify", "--config", "weight-only", "--max-length", 32)
    assert good.startswith("Verdict      practically the same model\nMeasured     KL 0.00") and " ± " in good
    assert "Try next" not in good and "--ignore" not in good
    page = (tmp_path / "out/fp8kit-report.html").read_text()
    assert "<strong>practically the same" in page and "By layer" in page
    sharp = rewrite(
        tiny(),
        tmp_path / "sharp",
        {name: each * (3 if "lm_head" in name else 1) for name, each in tensors_of(tiny()).items()},
    )
    bad = summary(sharp, "--config", "static", "--kv-cache", "--samples", 8, "--max-length", 32)
    assert "Try next     drop --kv-cache, or use --config accurate" in bad
    assert summary(tiny(), "--config", "static", "--no-verify", "--samples", 2).startswith("Verdict      not measured")


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches the CPU's packing")
def test_measuring_holds_one_layer_at_a_time(tiny, quantized, monkeypatch):
    alive, most, pack = weakref.WeakValueDictionary(), [], CpuBackend.pack

    def tracking(*args, **kwargs):
        alive[len(most)] = weight = pack(*args, **kwargs)
        most.append(len(alive))
        return weight

    source = tiny(num_hidden_layers=6)
    written = open_checkpoint(quantized(source))
    monkeypatch.setattr(CpuBackend, "pack", tracking)
    Judge(open_checkpoint(source), [TOKENS], CPU).measure(written)
    assert len(most) == 2 * (6 * 4 + 2) and max(most) == 4 + 2  # a layer's GEMMs, the embedding and the head


def test_the_ranking_predicts_what_each_group_and_each_kind_of_rounding_adds(tiny, quantized, tmp_path):
    source = tiny(dtype=torch.float32)
    job = job_for(source, tmp_path, max_kl=1, max_length=128)
    effects, units = predict_effects(job.plan, job.texts.ranking, CPU), job.plan.inventory.units
    judge, written = Judge(job.plan.checkpoint, job.texts.ranking, CPU), open_checkpoint(quantized(source))
    left = [judge.measure(written, {matrix.name for matrix in unit}).kl for unit in units.values()]
    assert torch.tensor([left, [effects[name, "activations"] for name in units]]).corrcoef()[0, 1] < -0.9
    weights, both = (
        evaluated(source, quantized(source, each), job.texts.ranking)["kl"] for each in ("weight-only", "dynamic")
    )
    assert sum(value for (_, kind), value in effects.items() if kind == "activations") == pytest.approx(
        both - weights, rel=0.35
    )
    assert sum(value for (_, kind), value in effects.items() if kind == "weights") == pytest.approx(weights, rel=0.5)


@pytest.mark.parametrize(
    ("recipe", "share"),
    [("dynamic", 0.7), ("static", 0.75), pytest.param("static", 0.2, marks=pytest.mark.slow), ("dynamic", 0.2)],
)
def test_a_budget_is_met_and_its_recipe_gives_the_same_bytes(tiny, tmp_path, recipe, share):
    source = tiny(dtype=torch.float32)
    plain = quantize(source, tmp_path / "plain", {"dynamic": "accurate"}.get(recipe, recipe), verify=True, **SMALL)
    limit = share * report_of(plain)["verdict"]["kl"]
    out = quantize(source, tmp_path / "out", recipe, max_kl=limit, **SMALL)
    report, groups = report_of(out), config_of(out)["quantization_config"]["config_groups"]
    chosen, held_out = (
        report["budget"]["chosen"],
        job_for(source, tmp_path, recipe, max_kl=limit, **SMALL).texts.held_out,
    )
    assert 0.4 * limit < report["verdict"]["kl"] <= limit and evaluated(source, out, held_out)["kl"] < 1.05 * limit
    if recipe == "static":  # it equalises, so every group's activations go before any weights
        assert (chosen["fp8_weights"] == 1) == (share > 0.5) == (chosen["fp8_activations"] > 0)
    else:
        assert 0 < chosen["fp8_activations"] <= chosen["fp8_weights"] < 1
    spared = any(group["input_activations"] is None for group in groups.values())
    assert spared == (chosen["fp8_activations"] < chosen["fp8_weights"])
    assert "<polyline" in (out / "fp8kit-report.html").read_text()
    again = quantize(source, tmp_path / "again", out / "fp8kit-recipe.yaml", verify=recipe == "dynamic")
    assert config_of(again) == config_of(out) and report_of(again)["budget"] is None
    assert (report_of(again)["measurements"], report["output_bytes"]) == (
        report["measurements"],
        sum(tensor.nbytes for tensor in tensors_of(out).values()),
    )
    assert [path.read_bytes() for path in again.glob("*.safetensors")] == [
        path.read_bytes() for path in out.glob("*.safetensors")
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "out", "plain"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "gpt_oss", "llama4_text"])
def test_a_budget_compensates_once_and_its_verdict_is_that_of_the_copied_checkpoint(
    census, tmp_path, monkeypatch, kind
):
    source, layers, run_layer = census(kind), [], LayerQuantizer.run
    limit = 0.3 * report_of(quantize(source, tmp_path / "plain", "accurate", **SMALL))["verdict"]["kl"]
    monkeypatch.setattr(LayerQuantizer, "run", lambda own, pool: layers.append(own.layer.name) or run_layer(own, pool))
    out = quantize(source, tmp_path / "out", max_kl=limit, **SMALL)
    written, texts = open_checkpoint(out), job_for(source, tmp_path, max_kl=limit, **SMALL).texts
    assert report_of(out)["ignored"] and layers == [layer.name for layer in written.inventory.layers]
    verdict = Judge(open_checkpoint(source), texts.held_out, DEVICE, texts.firsts).measure(written)
    assert verdict.kl == pytest.approx(report_of(out)["verdict"]["kl"], rel=1e-4) and verdict.kl < limit
    assert not any(path.is_dir() for path in out.iterdir())


def test_a_group_is_spared_whole_only_where_its_weights_are_worth_their_bytes(tiny, tmp_path):
    job = job_for(tiny(), tmp_path, max_kl=1, **SMALL)
    whole, half = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"
    effects = {(unit, kind): 1e-3 for unit in job.plan.inventory.units for kind in ("weights", "activations")}
    effects |= {(whole, "activations"): 4.0, (whole, "weights"): 4.0, (half, "activations"): 4.0}

    def measure(spared, ignored):
        gone = {(name, "activations") for name in (*spared, *ignored)} | {(name, "weights") for name in ignored}
        return Verdict(sum(effect for key, effect in effects.items() if key not in gone), 0.0, 1.0, 1.0, 1.0, 1)

    recipe = Budget(job, effects).revise(measure).recipe
    assert (recipe.ignore, recipe.keep_activations) == ((whole,), (half,))


def test_a_budget_that_cannot_be_met_says_what_can_and_writes_nothing(tiny, tmp_path):
    with pytest.raises(
        Fp8KitError, match=r"--max-kl 1e-09 cannot be met.* nearly all in 16 bits, or .* every weight in FP8"
    ) as refusal:
        quantize(tiny(), tmp_path / "out", max_kl=1e-9, max_length=16)
    assert not [*tmp_path.iterdir()]
    offered = float(re.findall(r"(\S+) with every weight", str(refusal.value))[0])
    met = quantize(tiny(), tmp_path / "met", max_kl=offered, max_length=16)
    assert 0.4 * offered < report_of(met)["verdict"]["kl"] <= offered
    assert re.search(r"\d+% has FP8 activations and \d+% FP8 weights", (met / "README.md").read_text())
    for flags, words in (
        (["0"], "above 0"),
        (["nan"], "above 0"),
        (["1", "--no-verify"], "drop --no-verify"),
        (["1", "--config", "block", "--format", "fp8"], "drop --format"),
    ):
        assert_one_line_error(run("quantize", tiny(), "--out", tmp_path / "out", "--max-kl", *flags), words)


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@torch.no_grad()
def test_transformers_and_convert_keep_a_mixed_checkpoints_groups(tiny, tmp_path, activations):
    source, data = tiny(dtype=torch.float32), SMALL if activations == "static" else {}
    (tmp_path / "mixed.yaml").write_text(
        f"activations: {activations}\nkeep_activations: [self_attn, layers.1, down_proj]"
    )
    out = quantize(source, tmp_path / "out", tmp_path / "mixed.yaml", verify=False, **data)
    model, info = load_plain(out)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    theirs, ids = model(torch.tensor([TOKENS])).logits[0], torch.tensor([TOKENS])
    rounding = {
        name
        for name, each in model.named_modules()
        if getattr(getattr(each, "quantization_scheme", None), "input_activations", None)
    }
    assert rounding == {"model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"}
    assert_tight(window_logits(runner_for(out, backend="reference"), TOKENS), theirs, 2e-3)
    assert distance(theirs, weights_in_transformers(out)(ids).logits[0]) > 0.01
    assert sum(each.dtype == FP8 for each in tensors_of(out).values()) == 14
    assert {engine for each in findings(open_checkpoint(out)) if each.fatal for engine in each.engines.split()} <= {
        "tgi"
    }
    assert run("quantize.convert", out, "--out", tmp_path / "converted").returncode == 0
    assert config_of(tmp_path / "converted") == config_of(out)


def test_an_expert_keeps_its_few_inputs_instead_of_a_matrix():
    x, seen = torch.randn(1200, 400).bfloat16(), InputStatistics(400, CPU, True, False)
    for count in (10, 100, 900, 1200):
        seen.observe(x[seen.tokens : count])
        assert (seen._gram is None) == (count < 800)
        assert_tight(seen.gram, x[:count].float().T @ x[:count].float())


def test_the_defaults_verify_in_full_only_where_there_is_data_anyway():
    assert [Recipe().verifies, load_recipe("static").verifies, Recipe(max_kl=1).verifies] == [False, True, True]


def test_ranking_lets_cuda_start_inside_a_layer(tiny, tmp_path, monkeypatch):
    """Where nothing has touched the card before, as for a float32 checkpoint, loading the first layer starts it."""
    loaded = PlainWeights.loaded

    def starting_cuda(weights, layer):
        if torch.is_grad_enabled():
            monkeypatch.setattr(torch.cuda, "_initialized", True)
        return loaded(weights, layer)

    monkeypatch.setattr(PlainWeights, "loaded", starting_cuda)
    monkeypatch.setattr(torch.utils.checkpoint.DefaultDeviceType, "_default_device_type", "cuda")
    out = quantize(tiny(dtype=torch.float32), tmp_path / "out", max_kl=1e-3, **SMALL)
    assert torch.cuda._initialized and config_of(out)["quantization_config"]
