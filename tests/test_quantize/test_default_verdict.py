"""The verdict that nobody asked for, where its error comes from, and what --max-kl does alone."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from conftest import run
from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from models import SMALL, rewrite, tensors_of
from quantize import quantize
from quantize.job import prepare
from quantize.quality import allowance, ranking
from quantize.quality.allowance import allowed_seconds, allowed_tokens
from quantize.quality.verdict import Judge
from quantize.recipe import load_recipe

SECONDS = "FP8KIT_VERDICT_SECONDS"


@pytest.fixture(autouse=True)
def _as_users_have_it(monkeypatch):
    monkeypatch.delenv(SECONDS)


def report_of(folder):
    return json.loads((folder / "fp8kit-report.json").read_text())


def test_the_default_has_a_verdict_and_the_same_weights_as_without(tiny, quantized, tmp_path):
    out, plain = quantize(tiny(), tmp_path / "out"), quantized(tiny(), verify=False)
    report = report_of(out)
    assert report["verdict"]["tokens"] >= 4000 and 0 < report["verdict"]["kl"] < 0.05
    assert sum(source["weights"] + source["activations"] for source in report["sources"]) == pytest.approx(1)
    assert "unseen tokens" in (out / "README.md").read_text() and report_of(plain)["verdict"] is None
    shard = "model-00001-of-00001.safetensors"
    assert (out / shard).read_bytes() == (plain / shard).read_bytes()


@pytest.mark.parametrize(
    ("billions", "device", "tokens"),
    [(0.135, "cpu", 4096), (0.35, "cpu", 2048), (3, "cpu", 512), (8, "cpu", 0), (4, "cuda", 4096), (70, "cuda", 0)],
)
def test_a_larger_model_gets_fewer_tokens_and_then_none(tiny, billions, device, tokens):
    inventory = open_checkpoint(tiny()).inventory
    head = replace(inventory.head, rows=int(billions * 1e6), columns=1000)
    assert allowed_tokens(replace(inventory, head=head), device, allowed_seconds()) == tokens


@pytest.mark.slow
def test_where_it_would_take_too_long_the_printed_command_gives_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv(SECONDS, "0.001")
    out = tmp_path / "my out"
    summary = run("quantize", tiny(), "--out", out, "--ignore", "down_proj").stdout
    assert report_of(out)["verdict"] is None
    _, _, module, *arguments = shlex.split(summary.split("Measure it with:\n")[1].splitlines()[0])
    assert "Measure it with" not in run(module, *arguments).stdout
    assert report_of(out)["verdict"]["tokens"] >= 4000 and report_of(out)["ignored"]


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_a_bad_time_is_named(monkeypatch, value):
    monkeypatch.setenv(SECONDS, value)
    with pytest.raises(Fp8KitError, match=SECONDS):
        allowed_seconds()


def test_a_model_with_no_tokenizer_is_still_written(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "not measured: the model has no tokenizer" in (quantize(source, tmp_path / "out") / "README.md").read_text()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("cannot open /home/u/private")])
def test_a_model_that_cannot_be_run_is_still_written(tiny, tmp_path, monkeypatch, caplog, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("quantize.streaming.streamer.LayerStreamer.states", fail)
    out = quantize(tiny(), tmp_path / "out")
    card = (out / "README.md").read_text()
    assert "not measured: the model could not be run" in card and "private" not in card
    assert open_checkpoint(out).quant and "there is no verdict" in caplog.text


def test_the_report_finds_the_group_that_causes_the_error(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv(SECONDS, "0.02")
    source, unit = tiny(dtype=torch.float32), "model.layers.1.mlp.down_proj"
    tensors = tensors_of(source)
    tensors |= {name: 0.05 * tensors[name] for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight"))}
    tensors[f"{unit}.weight"] *= 200
    loud = rewrite(source, tmp_path / "loud", tensors)
    out = quantize(loud, tmp_path / "out", ignore=["layers.1.mlp.up_proj"])
    report = report_of(out)
    first = report["sources"][0]
    without = report_of(quantize(loud, tmp_path / "without", ignore=["layers.1.mlp"]))["verdict"]["kl"]
    assert first["unit"] == unit and report["verdict"]["tokens"] < 4000
    assert first["weights"] + first["activations"] == pytest.approx(1 - without / report["verdict"]["kl"], abs=0.15)
    assert f"<tr><th>{unit}<td>" in (out / "fp8kit-report.html").read_text()


def test_the_ranking_is_the_same_however_few_logits_it_takes_at_a_time(census, tmp_path, monkeypatch):
    """Gemma 2 caps its logits after the head."""
    job = prepare(census("gemma2", dtype=torch.float32), tmp_path / "out", load_recipe("dynamic", verify=True))
    samples, rows, draw = [job.texts.ranking[0][:40]], [], ranking._draw
    whole = ranking.predict_effects(job.plan, samples, torch.device("cpu"))
    monkeypatch.setattr(allowance, "_LOGITS", 16 * job.plan.inventory.head.rows)
    monkeypatch.setattr(ranking, "_draw", lambda random, odds: rows.append(len(odds)) or draw(random, odds))
    assert ranking.predict_effects(job.plan, samples, torch.device("cpu")) == pytest.approx(whole, rel=1e-3)
    assert rows == [16, 16, 8]


def test_a_budget_compensates_unless_the_recipe_names_a_rounding(tmp_path):
    (tmp_path / "saved.yaml").write_text("weights: channel\nactivations: dynamic\nrounding: nearest\nverify: true\n")
    assert load_recipe("dynamic", max_kl=0.01) == load_recipe("accurate", max_kl=0.01)
    assert load_recipe(tmp_path / "saved.yaml", max_kl=0.01).rounding == load_recipe("dynamic").rounding == "nearest"


@pytest.mark.slow
@pytest.mark.parametrize(("share", "warned"), [(3, False), (0.1, True)])
def test_a_budget_measures_each_choice_once_and_warns_of_little_fp8(tiny, tmp_path, monkeypatch, share, warned):
    source, choices, measure = tiny(dtype=torch.float32), [], Judge.measure
    kl = report_of(quantize(source, tmp_path / "plain", "accurate", **SMALL))["verdict"]["kl"]

    def counting(judge, written, spared, ignored):
        choices.append((frozenset(spared), frozenset(ignored)))
        return measure(judge, written, spared, ignored)

    monkeypatch.setattr(Judge, "measure", counting)
    out = quantize(source, tmp_path / "out", max_kl=share * kl, **SMALL)
    assert len(choices) == len({*choices}) and (warned or len(choices) == 1)
    assert ("of the arithmetic is still in FP8" in (out / "README.md").read_text()) == warned


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "llama4_text", "qwen3_5_moe"])
def test_every_group_of_other_kinds_of_model_has_a_share(census, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(allowance, "TOKENS", 512)
    sources = report_of(quantize(census(kind), tmp_path / "out"))["sources"]
    assert {source["unit"] for source in sources} == {*open_checkpoint(census(kind)).inventory.units}
    assert all(source["weights"] > 0 and source["activations"] > 0 for source in sources)
