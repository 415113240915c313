"""The parts `quality` and `tune` of `make gpu-check`: a verdict, a budget and tuning, on the card."""

import contextlib
import json

import pytest
import torch

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels.gpu import tuning
from models import distance
from quantize import quantize
from quantize.job import prepare
from quantize.quality.verdict import Judge
from quantize.recipe import load_recipe
from serve.settings import Settings
from serve.tools.tune import graph_timer, tune_model
from simulated_cuda import CPU, CUDA, on_device, simulated_cuda
from test_card import logits_of, no_fallback, on_the_card  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_fallback")]

SHORT = {"samples": 4, "max_length": 16}


@pytest.fixture(autouse=True)
def _card():
    """It does not start CUDA: `quantize` must do that itself, wherever it first needs it."""
    with contextlib.nullcontext() if torch.cuda.is_available() else simulated_cuda():
        yield


def report_of(folder):
    return json.loads((folder / "fp8kit-report.json").read_text())


def assert_the_cpu_agrees(source, out, recipe, **options):
    """Returns the card's KL."""
    texts = prepare(source, out.with_name("unused"), load_recipe(recipe, **options)).texts
    expected = Judge(open_checkpoint(source), texts.held_out, CPU).measure(open_checkpoint(out))
    verdict = report_of(out)["verdict"]
    assert verdict, "there is no verdict: see the warning"
    assert verdict["reference_perplexity"] == pytest.approx(expected.reference_perplexity, rel=1e-3)
    assert verdict["kl"] == pytest.approx(expected.kl, rel=0.1)  # ties round either way
    return verdict["kl"]


def test_a_verdict(tiny, tmp_path):
    out = quantize(tiny(), tmp_path / "out", "static", device="cuda", **SHORT)
    assert assert_the_cpu_agrees(tiny(), out, "static", **SHORT) > 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_budget(tiny, tmp_path, dtype):
    source = tiny(dtype=getattr(torch, dtype))
    whole = quantize(source, tmp_path / "whole", verify=True, device="cpu", max_length=16)
    options = {"max_kl": 0.7 * report_of(whole)["verdict"]["kl"], "max_length": 16}
    out = quantize(source, tmp_path / "out", device="cuda", **options)
    assert 0.4 * options["max_kl"] < assert_the_cpu_agrees(source, out, "dynamic", **options) <= options["max_kl"]
    assert 0 < report_of(out)["budget"]["chosen"]["fp8_activations"] < 1


def test_tuning_keeps_tiles_that_serve_the_right_values(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    out, exact = on_the_card(tiny(num_hidden_layers=1), tmp_path, "dynamic")
    settings = Settings(model=str(out), backend="triton")
    before = distance(logits_of(out), exact)
    if on_device(torch.empty(1, device=CUDA)):  # the simulated device has no streams to time, and is slow
        tune_model(settings, lambda run: 1.0, most_rows=1)
    else:
        tune_model(settings, graph_timer)
    assert tuning.cache_path(CUDA).is_relative_to(tmp_path)
    assert {key.startswith("attention") for key in tuning.load(CUDA)} == {False, True}
    assert distance(logits_of(out), exact) < min(1.25 * before, 0.2)
