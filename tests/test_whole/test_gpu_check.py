"""`make gpu-check` itself, on the simulated device. test_gpu_host.py runs all of it for sm_90."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial

import pytest
import torch

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import matching
from benchmarks.gpu_check.gemm import layer_shapes, time_gemms
from benchmarks.gpu_check.idle import idle_share
from benchmarks.gpu_check.isolation import Failure, isolated
from benchmarks.gpu_check.mixers import time_mixers
from benchmarks.gpu_check.parts import PARTS, plan, simulated
from benchmarks.gpu_check.sizes import FULL, TOY
from benchmarks.gpu_check.tables import DECODING, judged
from benchmarks.random_model import LLAMA_8B, save_random_model
from conftest import ROOT
from fp8_format.discovery.blank import blank_model
from fp8_kernels.gpu.backend import TritonBackend
from models import DEVICE, tensors_of, transformers_logits
from serve.runtime import model_runner

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU: run `make gpu-check`")


def gpu_check(arguments):
    words = [sys.executable, "-m", "benchmarks.gpu_check", *arguments.split()]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_a_weight_only_card_passes():
    result = gpu_check("--simulate sm_80 --only tests --only gemm --only decode")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"{part}: passed" in result.stdout for part in ("tests", "gemm", "decode"))
    assert "SKIPPED" not in result.stdout and "idle share of a step" in result.stdout
    assert "this card is weight-only" in result.stdout and "CUT to 1 of 2 layers" in result.stdout


@pytest.mark.slow
def test_an_empty_selection_fails_and_the_next_part_still_runs():
    result = gpu_check("--toy --only tests --only gemm -k no_such_test")
    assert result.returncode == 1, result.stdout + result.stderr
    outcomes = ("tests: FAILED: no test matches", "70 x 256 x 64", "gemm: passed", "decode: not asked for")
    assert all(outcome in result.stdout for outcome in outcomes), result.stdout


def test_a_job_that_crashes_or_raises_loses_no_other(capfd):
    """In new processes, as on a card."""
    jobs = {
        "killed": partial(signal.raise_signal, signal.SIGKILL),
        "exits": partial(os._exit, 3),
        "raises": partial(int, "x"),
        "sound": partial(print, "a result"),
    }
    run = partial(isolated, seconds=60, start_method="spawn")
    assert command.check({"first": jobs, "second": {"sound": int}}, ["first", "second"], run) == 1
    output = capfd.readouterr().out
    assert "first: FAILED: its process died of SIGKILL (killed); its process exited with status 3 (exits); " in output
    assert "'x' (raises)\nsecond: passed" in output and "a result" in output


def test_a_job_that_hangs_is_stopped():
    assert isolated(partial(time.sleep, 600), 0.5, "spawn") == "it was stopped after 0.5 s"


def test_a_job_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert isolated(tempfile.mkdtemp, 60, "spawn") is None
    assert not [*tmp_path.iterdir()]


def test_every_job_can_be_sent_to_a_new_process():
    assert tuple(pickle.loads(pickle.dumps(plan(FULL)))) == PARTS


def test_a_wrong_gemm_is_not_timed_and_the_others_are(monkeypatch, capsys):
    def wrong(ops, x, weight):
        return scaled_mm(ops, x, weight) * (1.05 if len(x.values) == 1 else 1)

    scaled_mm = TritonBackend.scaled_mm
    monkeypatch.setattr(TritonBackend, "scaled_mm", wrong)
    with simulated("sm_90"), pytest.raises(Failure, match="wrong at 4 shapes"):
        time_gemms("a toy Llama", TOY._replace(rows=[1, 2]))
    output = capsys.readouterr().out
    assert "| 1 x 128 x 64 | WRONG" in output and "| 2 x 64 x 128 | 0 |" in output


def test_a_recurrence_that_keeps_a_wrong_state_is_not_timed_and_the_convolution_is(monkeypatch, capsys):
    def wrong(ops, *operands):
        out = recur(ops, *operands)
        operands[-2].mul_(1.05)
        return out

    recur = TritonBackend.recur
    monkeypatch.setattr(TritonBackend, "recur", wrong)
    with simulated("sm_90"), pytest.raises(Failure, match="wrong at 2 shapes"):
        time_mixers(TOY)
    output = capsys.readouterr().out
    assert "| toy: recur | 2 x 1 | WRONG" in output and output.count("toy: convolve") == output.count("WRONG") == 2


def test_the_gemms_are_a_llamas():
    assert layer_shapes(LLAMA_8B) == [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


@pytest.mark.slow
def test_a_model_that_is_served_wrongly_is_not_timed(monkeypatch, capsys):
    def wrong(ops, *step):
        return attention(ops, *step) * 1.1

    attention = TritonBackend.attention
    monkeypatch.setattr(TritonBackend, "attention", wrong)
    monkeypatch.setattr(model_runner, "check_kernels", lambda *_: [])
    with simulated("sm_90"), pytest.raises(Failure, match="does not match"):
        plan(TOY)["decode"]["toy Llama"]()
    assert "Ours" not in capsys.readouterr().out


@pytest.mark.parametrize("fault", [torch.nan, -1])
def test_a_fault_that_the_reference_shares_is_no_match(fault):
    exact = torch.randn(4, 8)
    with pytest.raises(Failure, match="does not match"):
        matching.match(exact * fault, exact * fault, exact)


@pytest.mark.parametrize("part", TOY.models)
def test_a_random_model_loads_in_transformers_and_no_two_matrices_are_alike(tmp_path, part):
    folder = save_random_model(tmp_path / "model", TOY.models[part].config)
    assert 0.5 < transformers_logits(folder).std() < 2
    matrices = [tuple(tensor.flatten()[:8].tolist()) for tensor in tensors_of(folder).values() if tensor.dim() > 1]
    assert len(set(matrices)) == len(matrices)


@pytest.mark.parametrize(("part", "billions"), [("decode", 8.0), ("windowed", 11.8), ("hybrid", 9.0)])
def test_the_timed_models_have_their_real_sizes_and_keep_each_kind_of_layer(part, billions):
    model = FULL.models[part]
    whole, cut = blank_model(model.config), blank_model(model.config | {"num_hidden_layers": model.layers})
    assert round(whole.num_parameters() / 1e9, 1) == billions
    assert {*getattr(cut.config, "layer_types", ())} == {*getattr(whole.config, "layer_types", ())}
    assert model.prompt > model.config.get("sliding_window", 0)


def test_the_idle_share_counts_gaps_in_the_middle_half():
    spans = [(80, 100), (0, 5), (20, 40), (30, 35), (42, 70)]  # one inside another, and gaps of 15, 2 and 10
    assert idle_share(spans) == (2 + 5) / 50
    assert idle_share(spans, least_gap=2) == 5 / 50


def test_a_ratio_is_judged_against_both_marks():
    verdicts = [judged(ratio, DECODING) for ratio in (1.39, 1.4, 1.8)]
    assert verdicts == ["1.39x (MISSES 1.4x)", "1.40x (reaches 1.4x)", "1.80x (reaches the aim, 1.8x)"]
